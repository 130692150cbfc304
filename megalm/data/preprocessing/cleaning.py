"""Leaving duplicates and short documents out of a dataset as it is written, and counting them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.duplicates import Duplicates, HashedBlock, count_duplicates
from megalm.data.indexed.hashes import HashSet
from megalm.data.indexed.statistics import DatasetStatistics


@dataclass(frozen=True)
class Cleaning:
    """The values of `--dedup` and `--min-tokens`."""

    dedup: bool = False
    min_tokens: int = 0

    @property
    def is_on(self) -> bool:
        return self != Cleaning()

    def judge(self, documents: HashedBlock, seen: HashSet) -> "Verdicts":
        """Return the verdicts on some documents. With `dedup`, add their hashes to `seen`."""
        is_short = documents.lengths < self.min_tokens
        is_duplicate = np.zeros_like(is_short)
        if self.dedup:
            is_duplicate[~is_short] = ~seen.add(documents.hashes[~is_short])
        return Verdicts(is_short, is_duplicate)


class Verdicts(NamedTuple):
    """Why each of some documents is to be left out. At most one of the two is true of each."""

    is_short: np.ndarray
    is_duplicate: np.ndarray

    @property
    def is_kept(self) -> np.ndarray:
        return ~(self.is_short | self.is_duplicate)


class Cleaner:
    """Decides which documents a writer gets, and puts the figures on that into `statistics`.

    The hash of each document that is long enough goes to a spool file of the writer. So a resumed
    job knows what it has seen, and the duplicates can be counted at the end, with `--dedup` or not.
    """

    def __init__(
        self, cleaning: Cleaning, writer: BinIdxWriter, statistics: DatasetStatistics
    ) -> None:
        self._cleaning = cleaning
        self._writer = writer
        self._statistics = statistics
        self._seen = HashSet()
        if cleaning.dedup:
            for block in self._recorded_blocks():
                self._seen.add(block.hashes)

    def judge(self, documents: HashedBlock) -> Verdicts:
        """Return the verdicts on the next documents, which from now on count as seen."""
        return self._cleaning.judge(documents, self._seen)

    def record(self, documents: HashedBlock, verdicts: Verdicts, count: int) -> None:
        """Count the first `count` of the documents that were judged. Any others go unread."""
        hashes, lengths = (values[:count] for values in documents)
        is_short, is_duplicate = (values[:count] for values in verdicts)
        self._writer.add_hashes(hashes[~is_short], lengths[~is_short])
        self._statistics.removed_short += int(is_short.sum())
        self._statistics.removed_duplicates += int(is_duplicate.sum())
        self._statistics.removed_tokens += int(lengths[is_short | is_duplicate].sum())

    def finish(self) -> None:
        """Count the duplicates, once all documents are written."""
        self._seen = HashSet()  # which frees its memory for the counting
        found = count_duplicates(self._recorded_blocks, as_deduplicated=self._cleaning.dedup)
        if self._cleaning.dedup:
            self._statistics.duplicates = Duplicates()
            self._statistics.removed_now = found
        else:
            self._statistics.duplicates = found

    def _recorded_blocks(self) -> Iterator[HashedBlock]:
        for hashes, lengths in self._writer.read_hashes():
            yield HashedBlock(hashes, lengths)
