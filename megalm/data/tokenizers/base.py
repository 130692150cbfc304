"""The `Tokenizer` interface, and its implementation on the `tokenizers` library.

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
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tokenizers

from megalm.data.cache import digest
from megalm.data.tokenizers import quick_bpe, smiles, word_rules
from megalm.data.tokenizers.dropped_characters import DroppedCharacters, may_drop_characters
from megalm.errors import UserError

if TYPE_CHECKING:
    from megalm.data.tokenizers.word_cache import WordCache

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
_PROBE_TEXT = "The Quick brown fox åt 12 Éclairs, didn't he? CC(=O)Cl"

# A longer text is encoded in chunks, since `tokenizers` needs over 100 bytes for each character.
_LONG_TEXT_CHARACTERS = 1 << 16
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=\w)[ \n](?=\w)")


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
            piece = _first_present([declared_roles.get(role), *usual_spellings], ids)
            if piece is not None:
                self.special[role] = ids[piece]

        declared_bos = declared_roles.get("bos")
        bos_piece = _first_present([declared_bos, *_USUAL_BOS_SPELLINGS], ids)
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
        (ids,) = self.encode([_PROBE_TEXT])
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


def _first_present(spellings: Iterable[str | None], pieces: Container[str]) -> str | None:
    """Return the first of the spellings that is among the pieces, or None."""
    for spelling in spellings:
        if spelling and spelling in pieces:
            return spelling
    return None


class FastTokenizer(Tokenizer):
    """A tokenizer that runs on Hugging Face's `tokenizers` library, which is its backend."""

    def __init__(
        self, name: str, backend: tokenizers.Tokenizer, declared_roles: Mapping[str, str]
    ) -> None:
        # Published files often have the length limit of a downstream task, which would lose text.
        backend.no_truncation()
        backend.no_padding()
        # BPE dropout would give a text other ids each time.
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        self._backend = backend

        piece_by_id = {token: piece for piece, token in backend.get_vocab().items()}
        size = max(piece_by_id, default=-1) + 1
        pieces = [piece_by_id.get(token, "") for token in range(size)]

        # For a role that is not declared, added tokens come before ordinary pieces. A vocabulary
        # may end its texts with </s>, and have <|endoftext|> as an ordinary piece.
        added_pieces = set(self.added_tokens().values())
        roles = {}
        for role, usual_spellings in USUAL_SPELLINGS.items():
            piece = _first_present(usual_spellings, added_pieces)
            if piece is not None:
                roles[role] = piece
        roles |= {role: piece for role, piece in declared_roles.items() if piece}
        super().__init__(name, pieces, roles)

    def update_settings(self, settings: Mapping[str, Any]) -> None:
        """Add or replace settings, and have the backend follow `split_special_tokens`."""
        super().update_settings(settings)
        self._backend.encode_special_tokens = not self.parses_special_tokens

    def encode(self, texts: Sequence[str], *, add_special: bool = False) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special)
        return [encoding.ids for encoding in encodings]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return a text's ids without the template, and the range of characters of each."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_packed(self, texts: Sequence[str]) -> list[bytes]:
        """Return the ids of each text as int32 bytes.

        `QuickBpe` or `WordCache` encodes the texts that it can. The backend encodes the other short
        texts in one batch, and each long one in chunks.
        """
        quick_results: list[bytes | None] = [None] * len(texts)
        if quick_encoder := self._quick_bpe or self._word_cache:
            quick_results = quick_encoder.encode_packed(texts)
        pairs = list(zip(texts, quick_results, strict=True))
        short_texts = [
            text for text, ids in pairs if ids is None and len(text) <= _LONG_TEXT_CHARACTERS
        ]
        short_results = iter(self.encode(short_texts))

        results = []
        for text, ids in pairs:
            if ids is not None:
                results.append(ids)
            elif len(text) <= _LONG_TEXT_CHARACTERS:
                results.append(pack_ids(next(short_results)))
            else:
                chunks = self._split_long_text(text)
                results.append(b"".join(pack_ids(self.encode([chunk])[0]) for chunk in chunks))
        return results

    @cached_property
    def _quick_bpe(self) -> quick_bpe.QuickBpe | None:
        """The faster encoder of byte-level BPE, or None for any other kind of tokenizer."""
        if not quick_bpe.is_supported(self._backend):
            return None
        return quick_bpe.QuickBpe(self._backend)

    @cached_property
    def _word_cache(self) -> "WordCache | None":
        """The encoder that remembers words, or None if a word's ids may depend on its context."""
        if not word_rules.has_independent_words(self._backend):
            return None
        from megalm.data.tokenizers.word_cache import WordCache  # pyarrow is slow to import

        return WordCache(self._backend)

    def _split_long_text(self, text: str) -> Iterator[str]:
        """Yield chunks that end between words, or the whole text if chunks could change its ids."""
        begin = 0
        if self._encodes_words_independently():
            while space := _SPACE_BETWEEN_WORDS.search(text, begin + _LONG_TEXT_CHARACTERS):
                yield text[begin : space.start()]
                begin = space.start()
        yield text[begin:]

    def _encodes_words_independently(self) -> bool:
        """Return whether splitting a text before a space between two words keeps its ids."""
        backend = self._backend
        for token in backend.get_added_tokens_decoder().values():
            if " " in token.content or token.rstrip:  # `rstrip`: it takes in the space after it
                return False
        if self._quick_bpe:
            return True
        if not isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.BertPreTokenizer):
            return False
        return isinstance(backend.normalizer, tokenizers.normalizers.BertNormalizer | None)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids))

    def template_ids(self) -> tuple[list[int], list[int]]:
        """Return the ids that the backend puts before a text, and those that it puts after."""
        encoding = self._backend.encode(_PROBE_TEXT)
        # A token of the template belongs to no sequence.
        text_positions = [
            position
            for position, sequence in enumerate(encoding.sequence_ids)
            if sequence is not None
        ]
        return encoding.ids[: text_positions[0]], encoding.ids[text_positions[-1] + 1 :]

    def added_tokens(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {token: entry.content for token, entry in added.items()}

    @property
    def parses_special_tokens(self) -> bool:
        return not self.settings.get("split_special_tokens")

    @property
    def bert_normalization(self) -> BertNormalization | None:
        """The settings for case and accents, or None if the backend lacks BERT's normalizer."""
        normalizer = self._backend.normalizer
        if not isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
            return None
        strip_accents = normalizer.strip_accents
        if strip_accents is None:
            strip_accents = normalizer.lowercase
        return BertNormalization(normalizer.lowercase, strip_accents)

    @cached_property
    def is_smiles(self) -> bool:
        return smiles.is_smiles(self._backend)

    def count_dropped_characters(self, texts: Sequence[str]) -> int:
        if self.is_smiles:
            return sum(map(smiles.count_dropped_characters, texts))
        if self._dropped_characters:
            return sum(map(self._dropped_characters.count, texts))
        return 0

    @cached_property
    def _dropped_characters(self) -> DroppedCharacters | None:
        """The counter of dropped characters, or None if this tokenizer cannot drop any."""
        if not may_drop_characters(self._backend):
            return None
        return DroppedCharacters(self._backend)

    def serialize(self) -> bytes:
        return self._backend.to_str().encode()

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_bytes(self.serialize())
        self._save_settings(folder, "PreTrainedTokenizerFast")
