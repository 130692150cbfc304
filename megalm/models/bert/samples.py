"""BERT's rows: `[CLS] text [SEP]`, or `[CLS] A [SEP] B [SEP]` for the sentence-order head.

A corpus is cut into rows once. Each pass shuffles them anew, and each draw masks anew.
"""

from dataclasses import dataclass

import numpy as np
from megatron.core.datasets.helpers import build_mapping

from megalm.data.corpus import Corpus
from megalm.data.spans import Spans
from megalm.errors import UserError
from megalm.models.bert.masking import Masker

_LONGEST_SENTENCE = 512  # Megatron's helper passes over documents that have a longer one


@dataclass(frozen=True)
class BertRow:
    ids: np.ndarray
    token_types: np.ndarray
    masked_at: np.ndarray
    targets: np.ndarray
    swapped: bool


class Passages:
    """A row for each document. A long document gives several, so that no token is lost."""

    notes = ()

    def __init__(self, corpus: Corpus, documents: Spans, length: int, masker: Masker) -> None:
        self._corpus, self._masker = corpus, masker
        self._starts = corpus.derived("passages", [length], lambda: _passages(corpus, length - 2))
        tokens = documents.map(corpus.document_starts.take)
        self._rows = tokens.map(self._starts.searchsorted)

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, item: int, pass_seed: int, row_seed: int) -> BertRow:
        at = self._rows[item]
        text = _read(self._corpus, self._starts[at], self._starts[at + 1], self._masker)
        return _row([text], False, self._masker, np.random.default_rng(row_seed))


class SentencePairs:
    """Sentences of one document, gathered to the row's length by Megatron's helper.

    Each draw cuts them in two at a random sentence end, and swaps the halves half the time.
    """

    def __init__(
        self,
        corpus: Corpus,
        documents: Spans,
        length: int,
        masker: Masker,
        short_share: float,
        seed: int,
    ) -> None:
        self._corpus, self._masker = corpus, masker
        seed = 1 + seed % 2**30 if short_share else 1  # the helper wants a positive int32
        self._table = corpus.derived(
            "pairs",
            [length, short_share, seed],
            lambda: _pairs(corpus, length - 3, short_share, seed),
        )
        if not self._table.size:
            raise UserError(
                f"The sentence-order head needs documents of two or more sentences, and "
                f"{corpus.name} has none. Set model.sentence_order=false, or index the text "
                "with --split-sentences."
            )
        *_, self._document_of = self._table
        self._rows = documents.map(self._document_of.searchsorted)
        self._documents = len(documents)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def notes(self) -> list[str]:
        used = kept = gathered = 0
        for start, end in self._rows.edges:
            first, last, target, document = self._table[:, start:end]
            tokens = self._corpus.sequence_starts(last) - self._corpus.sequence_starts(first)
            used += 1 + int(np.count_nonzero(np.diff(document)))
            kept, gathered = kept + np.minimum(tokens, target).sum(), gathered + tokens.sum()
        notes = []
        if skipped := self._documents - used:
            notes.append(
                f"{skipped:,} of {self._documents:,} documents skipped: fewer than two sentences"
            )
        if kept < gathered:
            notes.append(f"{1 - kept / gathered:.1%} of the tokens are trimmed to fit the rows")
        return notes

    def row(self, item: int, pass_seed: int, row_seed: int) -> BertRow:
        rng = np.random.default_rng(row_seed)
        first, last, target, _ = self._table[:, self._rows[item]].tolist()
        cut, swapped = rng.integers(first + 1, last), bool(rng.random() < 0.5)
        start, middle, end = self._corpus.sequence_starts(np.array([first, cut, last]))
        a = _read(self._corpus, start, middle, self._masker)
        b = _read(self._corpus, middle, end, self._masker)
        if swapped:
            a, b = b, a
        # The longer half gives way first, and B on a tie.
        keep_a = min(len(a), max((target + 1) // 2, target - len(b)))
        halves = [_trimmed(a, keep_a, rng), _trimmed(b, target - keep_a, rng)]
        return _row(halves, swapped, self._masker, rng)


def _passages(corpus: Corpus, room: int) -> np.ndarray:
    """The token at which each row starts, and after them the token count."""
    starts = corpus.document_starts
    rows = -(-np.diff(starts) // room)
    nth = np.arange(rows.sum()) - (np.cumsum(rows) - rows).repeat(rows)
    return np.append(starts[:-1].repeat(rows) + nth * room, corpus.tokens)


def _pairs(corpus: Corpus, room: int, short_share: float, seed: int) -> np.ndarray:
    """[4, rows] in file order: first sentence, end sentence, tokens to keep, document."""
    documents = corpus.first_sequences()
    lengths = np.minimum(corpus.sequence_lengths(), _LONGEST_SENTENCE)
    passes, most_rows, verbose, fewest_sentences = 1, 2**62, False, 2
    rows = build_mapping(
        documents, lengths, passes, most_rows, room, short_share, seed, verbose, fewest_sentences
    ).astype(np.int64)
    rows = rows[rows[:, 0].argsort()]
    table = np.vstack([rows.T, documents.searchsorted(rows[:, 0], side="right") - 1])
    return np.ascontiguousarray(table)


def _read(corpus: Corpus, start: int, end: int, masker: Masker) -> np.ndarray:
    """Megatron-LM's preprocessing stores [CLS] and [SEP] around each sentence by default."""
    tokens = corpus.read(start, end)
    return tokens[(tokens != masker.cls) & (tokens != masker.sep)]


def _trimmed(tokens: np.ndarray, keep: int, rng: np.random.Generator) -> np.ndarray:
    """Each token too many goes from the front or the back, at random."""
    front = rng.binomial(max(len(tokens) - keep, 0), 0.5)
    return tokens[front : front + keep]


def _row(
    parts: list[np.ndarray], swapped: bool, masker: Masker, rng: np.random.Generator
) -> BertRow:
    closed = (piece for part in parts for piece in (part, [masker.sep]))
    ids = np.concatenate([[masker.cls], *closed], dtype=np.int32)
    token_types = np.arange(len(ids)) >= len(parts[0]) + 2
    hidden, masked_at = masker.mask(ids, rng)
    return BertRow(hidden, token_types, masked_at, ids[masked_at], swapped)
