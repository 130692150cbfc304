"""The `Tokenizer` interface. `fast` implements it on the `tokenizers` library.

A piece is an entry of the vocabulary, as text. A role is the job of a special token, named as in
`transformers`: the role `eos` is that of its `eos_token`. An added token is one that is matched
whole before the text is split. The template is the special tokens that go around an encoded text.
"""

import hashlib
import json
import re
import string
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalm.data.cache import digest
from megalm.errors import UserError

# The pieces that are tried for each role, in order, if the tokenizer's files declare none.
USUAL_SPELLINGS = {
    "cls": ("[CLS]", "<cls>", "<s>", "<bos>"),
    "sep": ("[SEP]", "<sep>", "</s>", "<eos>"),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<eod>", "[SEP]"),
}
_USUAL_BOS_SPELLINGS = ("<s>", "<bos>", "<|begin_of_text|>")
ROLES = (*USUAL_SPELLINGS, "bos")

# The key in tokenizer_config.json that says how many of the last pieces `with_mask_tokens` added.
MASK_TOKEN_COUNT_KEY = "megalm_gained_tokens"

# Sidecars store a hash of this text's ids, so the text must not change.
PROBE_TEXT = "The Quick brown fox åt 12 Éclairs, didn't he? CC(=O)Cl"


def pack_ids(ids: Sequence[int]) -> bytes:
    """Return the ids as the bytes of an int32 array."""
    return array("i", ids).tobytes()


class BertNormalization(NamedTuple):
    """The changes that a WordPiece tokenizer makes to letters before it looks for pieces."""

    lowercase: bool
    strip_accents: bool


class Tokenizer(ABC):
    """A vocabulary, the rules that turn text into its ids, and the settings that go with both.

    Attributes:
        name: What messages call the tokenizer.
        pieces: The piece of each id.
        declared_roles: The piece that the tokenizer's files name for each role.
        special: The id of each role that the tokenizer has, other than `bos`.
        bos: The id of the BOS token, or None.
        settings: The entries of tokenizer_config.json that are saved with the tokenizer.
        generation_eos_ids: The ids at which the model that came with the tokenizer stops.
        generation_config: That model's other settings for generating.
        find_sentencepiece_files: The function that gives `sentencepiece_files` on first use.
    """

    # If this is set, every indexed document begins with this id and ends with EOS.
    document_bos: int | None = None
    # If this is true, indexing appends no EOS to a text that already ends with one.
    avoids_double_eos = False
    # The vocab.txt, if no setting said whether to lower-case and that was guessed from its pieces.
    vocabulary_file: Path | None = None

    def __init__(self, name: str, pieces: list[str], declared_roles: Mapping[str, str]) -> None:
        self.name = name
        self.pieces = pieces
        self.declared_roles = declared_roles
        self.settings: dict[str, Any] = {}
        self.generation_eos_ids: list[int] = []
        self.generation_config: dict[str, Any] = {}
        self.find_sentencepiece_files: Callable[[], dict[str, bytes]] = dict

        ids = {piece: token for token, piece in enumerate(pieces)}
        self.special: dict[str, int] = {}
        for role, usual_spellings in USUAL_SPELLINGS.items():
            piece = first_present([declared_roles.get(role), *usual_spellings], ids)
            if piece is not None:
                self.special[role] = ids[piece]

        declared_bos = declared_roles.get("bos")
        bos_piece = first_present([declared_bos, *_USUAL_BOS_SPELLINGS], ids)
        self.bos = None if bos_piece is None else ids[bos_piece]
        if declared_bos and declared_bos in ids:
            self.settings["bos_token"] = declared_bos

    def __len__(self) -> int:
        return len(self.pieces)

    def update_settings(self, settings: Mapping[str, Any]) -> None:
        """Add or replace entries of tokenizer_config.json."""
        self.settings |= settings

    # Encoding and decoding

    @abstractmethod
    def encode(self, texts: Sequence[str], *, add_special: bool = False) -> list[list[int]]:
        """Return the ids of each text. With `add_special`, `template_ids` surround them."""

    def encode_packed(self, texts: Sequence[str]) -> list[bytes]:
        """Return the ids of each text as int32 bytes, without the template, in the fastest way."""
        return [pack_ids(ids) for ids in self.encode(texts)]

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, without special tokens."""

    def decode_with_special_tokens(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, with the special tokens that end documents and turns."""
        special_ids = {*self.special.values(), *self.added_tokens()}
        texts = []
        for is_special, group in groupby(ids, special_ids.__contains__):
            if is_special:
                texts += [self.pieces[token] for token in group]
            else:
                texts.append(self.decode(list(group)))
        return "".join(texts)

    # Special tokens

    def template_ids(self) -> tuple[list[int], list[int]]:
        """Return the ids that `add_special` puts before a text, and those that it puts after."""
        return [], []

    def added_tokens(self) -> dict[int, str]:
        """Return the piece of each added or special token, by id."""
        return {token: self.pieces[token] for token in self.special.values()}

    @property
    def parses_special_tokens(self) -> bool:
        """Whether a special token that is written out in a text is encoded as that token."""
        return False

    def require_token(self, role: str, purpose: str) -> int:
        """Return the id of a role, or raise a `UserError` that says `purpose` needs the role."""
        if role not in self.special:
            raise UserError(
                f"The tokenizer {self.name} has no {role} token, which {purpose} needs. "
                f"Use one that has {' or '.join(USUAL_SPELLINGS[role][:2])}."
            )
        return self.special[role]

    def stop_ids(self) -> list[int]:
        """Return the ids at which a model that was trained with this tokenizer stops generating.

        They are EOS, and those `generation_eos_ids` that are added tokens, such as a turn's end.
        """
        ids = [self.special["eos"]] if "eos" in self.special else []
        added_tokens = self.added_tokens()
        ids += [token for token in self.generation_eos_ids if token in added_tokens]
        return list(dict.fromkeys(ids))

    def with_mask_tokens(self) -> "Tokenizer":
        """Return a tokenizer that has the special tokens of masked language modelling.

        Only SentencePiece models are extended. Any other tokenizer is returned as it is.
        """
        return self

    # Text that the tokenizer loses

    @property
    def is_smiles(self) -> bool:
        """Whether text is read as molecules in SMILES notation, and split into atoms and bonds."""
        return False

    def count_dropped_characters(self, texts: Sequence[str]) -> int:
        """Return how many characters encoding leaves out without giving an unknown token."""
        return 0

    def count_unknown(self, ids: np.ndarray) -> int:
        """Return how many of the ids are the unknown token."""
        unknown = self._unknown_id()
        if unknown is None:
            return 0
        return int((ids == unknown).sum())

    def count_literal_unknown(self, texts: Sequence[str]) -> int:
        """Return how often the texts write the unknown token out, as WikiText does `<unk>`."""
        unknown = self._unknown_id()
        if unknown is None or not self.parses_special_tokens:
            return 0
        return sum(text.count(self.pieces[unknown]) for text in texts)

    def _unknown_id(self) -> int | None:
        """Return the unknown token's id, or None if there is none.

        Some tokenizers lack one and name EOS for the role, which gives None too.
        """
        unknown = self.special.get("unk")
        return None if unknown == self.special.get("eos") else unknown

    # Properties of each id

    def word_continuations(self) -> list[bool]:
        """Return, for each id, whether it continues the word before it."""
        word_prefix = self._word_prefix()
        if word_prefix == "##":
            return [piece.startswith("##") for piece in self.pieces]
        # The other kinds begin a word with their sign for a space. Ċ is byte-level BPE's newline,
        # and a piece such as <0xC3> is a single byte, which is taken to continue a word.
        word_openers = (word_prefix, "Ċ", *string.punctuation)
        return [
            piece.startswith("<0x") or not piece.startswith(word_openers) for piece in self.pieces
        ]

    def byte_lengths(self) -> list[int]:
        """Return how many bytes of text each id stands for. A token with a role counts as 1."""
        is_byte_level = self._word_prefix() == "Ġ"

        def utf8_length(piece: str) -> int:
            return len(piece.replace("▁", " ").encode())

        lengths = []
        for piece in self.pieces:
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                lengths.append(1)
            elif is_byte_level:
                lengths.append(len(piece))  # each character of the piece spells one byte
            else:
                lengths.append(utf8_length(piece))

        # An added token's piece is plain text, even in byte-level BPE.
        role_ids = set(self.special.values())
        for token, piece in self.added_tokens().items():
            lengths[token] = 1 if token in role_ids else utf8_length(piece)
        return lengths

    def added_spaces(self) -> list[bool]:
        """Return, for each id, whether it has a space too many when it is a text's first token.

        SentencePiece, for one, puts a space before each text, which is no byte of the text. Under
        such a tokenizer the answer is true for each piece that begins with a space. Under any
        other, it is false for all.
        """
        word_prefix = self._word_prefix()
        (ids,) = self.encode(["a"])
        adds_space = bool(ids) and self.pieces[ids[0]].startswith(word_prefix)
        return [adds_space and piece.startswith(word_prefix) for piece in self.pieces]

    def _word_prefix(self) -> str:
        """Return the prefix with which the vocabulary shows where words begin or continue.

        It is `##` for WordPiece, `▁` for SentencePiece and `Ġ` for byte-level BPE. A vocabulary
        with none of the three gets `##`.
        """

        def count_pieces(prefix: str) -> int:
            return sum(piece.startswith(prefix) for piece in self.pieces)

        return max(("##", "▁", "Ġ"), key=count_pieces)

    # Comparing tokenizers

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the vocabulary, which is equal for tokenizers whose ids mean the same.

        It does not depend on the files that were read, or on what `with_mask_tokens` added.
        """
        original_size = len(self) - self.settings.get(MASK_TOKEN_COUNT_KEY, 0)
        return digest(self.pieces[:original_size])

    @cached_property
    def rules_fingerprint(self) -> str:
        """The hash of a fixed text's ids, which stands for the tokenization rules.

        It tells apart most tokenizers that share a vocabulary, such as cased and lower-cased ones.
        """
        (ids,) = self.encode([PROBE_TEXT])
        return hashlib.sha256(pack_ids(ids)).hexdigest()[:16]

    def cache_key(self) -> list[object]:
        """Return all that decides which ids a document is indexed with, as part of a cache key."""
        key: list[object] = [hashlib.sha256(self.serialize()).hexdigest(), self.special]
        if self.avoids_double_eos:
            key.append("ends once")  # existing caches have this spelling
        return key

    # Saving

    @abstractmethod
    def serialize(self) -> bytes:
        """Return the vocabulary and all tokenization rules, in the library's file format."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write files that `load_tokenizer` reads back from `folder`."""

    @cached_property
    def sentencepiece_files(self) -> dict[str, bytes]:
        """The SentencePiece models that are saved with the tokenizer, by file name.

        llama.cpp needs their scores. Reading a large one is slow, and only saving needs it.
        """
        return self.find_sentencepiece_files()

    def save_sentencepiece_files(self, folder: Path) -> None:
        for name, content in self.sentencepiece_files.items():
            (folder / name).write_bytes(content)

    def _save_settings(self, folder: Path, tokenizer_class: str | None) -> None:
        """Write tokenizer_config.json, and any generation config and SentencePiece models."""
        settings = {f"{role}_token": self.pieces[token] for role, token in self.special.items()}
        if "<bos>" in settings.values():  # as in SMILES vocabularies, where it has the role `cls`
            settings["bos_token"] = "<bos>"
        if tokenizer_class:
            settings["tokenizer_class"] = tokenizer_class
        text = json.dumps(settings | self.settings, indent=1)
        (folder / "tokenizer_config.json").write_text(text)

        stop_ids = self.stop_ids()
        if len(stop_ids) > 1 or self.generation_config:
            generation_config = self.generation_config | {"eos_token_id": stop_ids}
            (folder / "generation_config.json").write_text(json.dumps(generation_config))
        self.save_sentencepiece_files(folder)


def first_present(spellings: Iterable[str | None], pieces: Container[str]) -> str | None:
    """Return the first of the spellings that is among the pieces, or None."""
    for spelling in spellings:
        if spelling and spelling in pieces:
            return spelling
    return None
