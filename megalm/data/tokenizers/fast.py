"""`FastTokenizer`, which implements the `Tokenizer` interface on the `tokenizers` library."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from megalm.data.tokenizers import quick_bpe, smiles, word_rules
from megalm.data.tokenizers.base import (
    PROBE_TEXT,
    USUAL_SPELLINGS,
    BertNormalization,
    Tokenizer,
    first_present,
    pack_ids,
)
from megalm.data.tokenizers.dropped_characters import DroppedCharacters, may_drop_characters

if TYPE_CHECKING:
    from megalm.data.tokenizers.word_cache import WordCache

# A longer text is encoded in chunks, since `tokenizers` needs over 100 bytes for each character.
_LONG_TEXT_CHARACTERS = 1 << 16
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=\w)[ \n](?=\w)")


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
            piece = first_present(usual_spellings, added_pieces)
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
        encoding = self._backend.encode(PROBE_TEXT)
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
