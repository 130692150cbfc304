"""A subset of the integers, stored as runs."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np


class Spans:
    """Numbers the members of some `[start, end)` runs from 0, in order.

    A split of a corpus is spans of documents. Mapping their edges gives the same split in tokens
    or in samples, so a split in file order stays one run, however large the corpus.
    """

    def __init__(self, edges: np.ndarray) -> None:
        edges = np.asarray(edges, dtype=np.int64).reshape(-1, 2)
        self.edges = edges[edges[:, 0] < edges[:, 1]]
        self._counts = np.concatenate([[0], np.cumsum(self.edges[:, 1] - self.edges[:, 0])])

    def __len__(self) -> int:
        return int(self._counts[-1])

    def __getitem__(self, index: int) -> int:
        return self._run_from(index)[0]

    def take(self, indices: Sequence[int]) -> np.ndarray:
        if min(indices) < 0 or max(indices) >= len(self):
            raise IndexError(indices)
        at = np.array(indices)
        runs = self._counts.searchsorted(at, side="right") - 1
        return self.edges[runs, 0] + at - self._counts[runs]

    def map(self, edge: Callable[[np.ndarray], np.ndarray]) -> "Spans":
        """`edge` must never decrease."""
        return Spans(edge(self.edges))

    def runs(self, index: int, count: int) -> Iterator[tuple[int, int]]:
        """The runs that hold `count` members from `index` on, going round at the end."""
        while count > 0:
            start, end = self._run_from(index % len(self))
            taken = min(count, end - start)
            yield start, start + taken
            index, count = index + taken, count - taken

    def _run_from(self, index: int) -> tuple[int, int]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        run = self._counts.searchsorted(index, side="right") - 1
        start, end = self.edges[run].tolist()
        return start + index - int(self._counts[run]), end
