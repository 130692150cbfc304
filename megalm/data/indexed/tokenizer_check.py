"""Judging from a dataset's token ids whether a given tokenizer made it.

This is for datasets that have no sidecar file to record their tokenizer, as Megatron-LM's have
none. A piece is an entry of the vocabulary, and a cased piece has a capital or an accent.
"""

import unicodedata
from collections import Counter
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import chain, groupby

import numpy as np

from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import evenly_spaced
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.errors import UserError

_SAMPLED_SEQUENCES = 512
_EXCERPT_TOKENS = 256  # from the beginning of each sampled sequence
# Fewer distinct excerpts or fewer tokens than these prove nothing.
_MIN_SEQUENCES = 20
_MIN_TOKENS = 200
# This is low because even a wrong tokenizer gives most ids back: with a large vocabulary, most ids
# decode to whole words, which encode to the same ids again.
_MAX_MISMATCH_PERCENT = 1
_EDGE_TOKENS = 3  # ignored at both ends of a text, where a word or a character may be incomplete
_MIN_DISPERSION = 3  # variance / mean of the ids' frequencies in text; that of random ids is 1
_MIN_CASED_SHARE = 0.02  # of the vocabulary; with fewer cased pieces, real text may use none
_MIN_FIRST_ID_SHARE = 0.9  # of the documents
_WHITESPACE_SYMBOLS = "▁ĠĊĉ"  # how SentencePiece and byte-level BPE spell spaces, newlines and tabs
_NO_ID = -1


@dataclass(frozen=True)
class TokenizerEvidence:
    """Measurements on excerpts of a dataset. The cache stores the fields in this order."""

    tokens: int  # in all excerpts
    mismatch_percent: int  # of the tokens, which decoding and encoding again does not give back
    foreign_eos_id: int  # an ordinary token that ends every sequence and is nowhere else; or -1
    cased_tokens: int  # tokens with a capital or an accent
    common_first_id: int  # the token that nearly all documents begin with; or -1


class TokenizerCheck:
    """A comparison of one tokenizer with the token ids of datasets."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def check(self, corpus: Corpus, key: str) -> None:
        """Raise `UserError` if the ids show that another tokenizer made the corpus.

        Under BLT's byte tokenizer, every corpus passes. `key` is the config key or flag that named
        the corpus.
        """
        _, highest_id = corpus.id_range()
        if isinstance(self._tokenizer, ByteTokenizer):
            return
        if reason := self._find_mismatch(corpus, highest_id):
            raise UserError(
                f"{key}: {corpus.name} was not made with the tokenizer {self._tokenizer.name}: "
                f"{reason}. Set tokenizer.name to the one that made it, or preprocess again."
            )

    def evidence(self, corpus: Corpus) -> TokenizerEvidence:
        """Return the measurements on a corpus, from the cache if it has them."""
        fields = corpus.cached_array(
            "signs", self._cache_key, lambda: np.array(astuple(self._measure(corpus)))
        )
        return TokenizerEvidence(*fields.tolist())

    def looks_lower_cased(self, datasets: list[TokenizerEvidence]) -> bool:
        """Return whether the datasets use no cased piece, though cased text surely would."""
        has_many_cased_pieces = len(self.cased_ids) >= _MIN_CASED_SHARE * len(self._tokenizer)
        has_enough_tokens = sum(evidence.tokens for evidence in datasets) >= _MIN_TOKENS
        uses_cased_pieces = any(evidence.cased_tokens for evidence in datasets)
        return has_many_cased_pieces and has_enough_tokens and not uses_cased_pieces

    @cached_property
    def cased_ids(self) -> set[int]:
        """The ids that this WordPiece can give, and Megatron's BertWordPieceLowerCase never would.

        Their pieces have a capital or an accent. Other kinds of tokenizer have no such ids.
        """
        tokenizer = self._tokenizer
        if not (isinstance(tokenizer, FastTokenizer) and tokenizer.bert_normalization):
            return set()
        lower_cases, strips_accents = tokenizer.bert_normalization

        def is_cased_and_reachable(piece: str) -> bool:
            if piece.startswith(("[", "<")):  # a special token, such as [CLS]
                return False
            if piece != piece.lower():
                return not lower_cases
            return not strips_accents and _has_accent(piece)

        return {
            token for token, piece in enumerate(tokenizer.pieces) if is_cased_and_reachable(piece)
        }

    @cached_property
    def _cache_key(self) -> list[object]:
        return self._tokenizer.cache_key()

    @cached_property
    def _special_ids(self) -> set[int]:
        """The ids of the added and the special tokens."""
        return {*self._tokenizer.added_tokens(), *self._tokenizer.special.values()}

    def _find_mismatch(self, corpus: Corpus, highest_id: int) -> str | None:
        """Return why the tokenizer cannot have made the corpus, or None if it may have."""
        vocab_size = len(self._tokenizer)
        if highest_id >= vocab_size:
            return f"it holds the id {highest_id}, and the tokenizer has {vocab_size} ids"
        evidence = self.evidence(corpus)
        if evidence.mismatch_percent > _MAX_MISMATCH_PERCENT:
            return (
                f"{evidence.mismatch_percent}% of its tokens are not what the tokenizer gives for "
                "their text"
            )
        # Together, these two suggest a smaller vocabulary, whose EOS has an ordinary piece's id.
        has_foreign_eos = evidence.foreign_eos_id != _NO_ID
        leaves_upper_half_unused = 2 * highest_id < vocab_size
        if has_foreign_eos and leaves_upper_half_unused:
            piece = self._tokenizer.pieces[evidence.foreign_eos_id]
            return (
                f"its ids end at {highest_id} of {vocab_size}, and each of its sequences ends "
                f"with {piece!r}, which is no special token"
            )
        return None

    def _measure(self, corpus: Corpus) -> TokenizerEvidence:
        """Read evenly spaced sequences of the corpus, and take all measurements on them."""
        sequence_count = int(corpus.first_sequences()[-1])
        sequences = np.array(evenly_spaced(sequence_count, _SAMPLED_SEQUENCES))
        edges = corpus.sequence_starts(np.stack([sequences, sequences + 1]))  # [2, sequences]
        starts, ends = edges[:, edges[0] < edges[1]]  # without empty sequences
        excerpt_ends = ends.clip(max=starts + _EXCERPT_TOKENS)
        excerpts = [ids.tolist() for ids in corpus.read_ranges(starts, excerpt_ends)]
        last_ids = {ids.item() for ids in corpus.read_ranges(ends - 1, ends)}
        frequencies = Counter(chain(*excerpts))

        mismatch_percent = 0
        if self._looks_like_text(frequencies) and max(frequencies) < len(self._tokenizer):
            mismatch_percent = self._mismatch_percent(excerpts)
        return TokenizerEvidence(
            tokens=frequencies.total(),
            mismatch_percent=mismatch_percent,
            foreign_eos_id=self._foreign_eos_id(excerpts, last_ids),
            cased_tokens=sum(frequencies[token] for token in self.cased_ids),
            common_first_id=_common_first_id(corpus),
        )

    def _looks_like_text(self, frequencies: Counter[int]) -> bool:
        """Return whether the ids are as uneven as text. Random ids, as for a benchmark, are not."""
        counts = np.array(
            [count for token, count in frequencies.items() if token not in self._special_ids]
        )
        if counts.sum() < _MIN_TOKENS:
            return False
        return bool(counts.var() > _MIN_DISPERSION * counts.mean())

    def _foreign_eos_id(self, excerpts: list[list[int]], last_ids: set[int]) -> int:
        """Return the id that acts as EOS in the data but is an ordinary piece here, or else -1.

        `last_ids` are the ids with which the sampled sequences end.
        """
        distinct_excerpts = {tuple(ids) for ids in excerpts}
        if len(last_ids) != 1 or len(distinct_excerpts) < _MIN_SEQUENCES:
            return _NO_ID
        (last_id,) = last_ids
        occurs_elsewhere = any(last_id in ids[:-1] for ids in excerpts)
        return _NO_ID if last_id in self._special_ids or occurs_elsewhere else last_id

    def _mismatch_percent(self, excerpts: list[list[int]]) -> int:
        """Return the percentage of tokens that decoding and encoding again does not give back.

        Not every tokenizer gives back its own output, so the share that is lost in a second round
        trip is subtracted.
        """
        reencoded, lost_share = self._round_trip(excerpts)
        _, baseline_share = self._round_trip(reencoded)
        return int(100 * (lost_share - baseline_share))

    def _round_trip(self, excerpts: list[list[int]]) -> tuple[list[list[int]], float]:
        """Decode each run of ids between special tokens, and encode its text again.

        Return the new ids of each run, and the share of the old tokens that did not come back.
        White space does not count, as the libraries that read one vocabulary differ on it. Nor do
        the `_EDGE_TOKENS` at each end of a run.
        """
        tokenizer = self._tokenizer
        texts = []
        for excerpt in excerpts:
            for is_special, ids in groupby(excerpt, lambda token: token in self._special_ids):
                if not is_special:
                    texts.append(list(ids))
        reencoded = tokenizer.encode([tokenizer.decode(ids) for ids in texts])

        compared_tokens = 0
        lost: Counter[int] = Counter()
        for old_ids, new_ids in zip(texts, reencoded, strict=True):
            inner_ids = old_ids[_EDGE_TOKENS:-_EDGE_TOKENS]
            compared_tokens += len(inner_ids)
            lost.update(Counter(inner_ids) - Counter(new_ids))
        lost_tokens = sum(
            count
            for token, count in lost.items()
            if tokenizer.pieces[token].strip(_WHITESPACE_SYMBOLS)
        )
        return reencoded, lost_tokens / max(compared_tokens, _MIN_TOKENS)


def _common_first_id(corpus: Corpus) -> int:
    """Return the id that nearly all sampled documents begin with, or else -1."""
    starts = corpus.document_starts[evenly_spaced(corpus.documents, _SAMPLED_SEQUENCES)]
    starts = starts[starts < corpus.tokens]
    first_ids = Counter(ids.item() for ids in corpus.read_ranges(starts, starts + 1))
    for token, count in first_ids.items():
        if count > _MIN_FIRST_ID_SHARE * first_ids.total():
            return int(token)
    return _NO_ID


def _has_accent(piece: str) -> bool:
    decomposed = unicodedata.normalize("NFD", piece)
    return any(unicodedata.category(character) == "Mn" for character in decomposed)
