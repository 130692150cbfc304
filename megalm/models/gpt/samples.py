"""GPT's rows: documents end to end, cut every `seq_length` tokens."""

from dataclasses import dataclass

import numpy as np

from megalm.data.corpus import Corpus
from megalm.data.spans import Spans
from megalm.models.family import NO_TARGET


@dataclass(frozen=True)
class GptRow:
    ids: np.ndarray
    targets: np.ndarray
    lengths: list[int]  # of the segments that attention and positions stay within


class Windows:
    """One pass has every token as a target.

    For training the text is a ring, whose cuts move with each pass, so that all rows are full.
    For evaluation the cuts stay, and the last row is short.
    """

    notes = ()

    def __init__(
        self, corpus: Corpus, documents: Spans, length: int, isolate: bool, training: bool
    ) -> None:
        self._corpus, self._length = corpus, length
        self._isolate, self._training = isolate, training
        self._tokens = documents.map(corpus.document_starts.take)
        self._targets = len(self._tokens) if training else max(len(self._tokens) - 1, 0)

    def __len__(self) -> int:
        return -(-self._targets // self._length)

    def row(self, item: int, pass_seed: int, row_seed: int) -> GptRow:
        first = item * self._length
        if self._training:
            runs = list(self._tokens.runs(first + pass_seed % self._targets, self._length + 1))
        else:
            runs = list(self._tokens.runs(first, min(self._length, self._targets - first) + 1))
        tokens = np.concatenate([self._corpus.read(start, end) for start, end in runs])
        ids, targets = tokens[:-1], tokens[1:].copy()
        if not self._isolate:
            return GptRow(ids, targets, [len(ids)])
        starts = self._document_starts(runs)
        targets[starts - 1] = NO_TARGET  # nothing that is visible there foretells the next document
        return GptRow(ids, targets, np.diff(np.union1d(starts, [0, len(ids)])).tolist())

    def _document_starts(self, runs: list[tuple[int, int]]) -> np.ndarray:
        """Where documents begin among the runs' tokens, other than at the very first."""
        everywhere, found, taken = self._corpus.document_starts, [], 0
        for start, end in runs:
            first, last = everywhere.searchsorted([start, end])
            found.append(everywhere[first:last] - start + taken)
            taken += end - start
        starts = np.concatenate(found)
        return starts[starts > 0]
