"""BLT's rows: patched documents end to end, cut every `seq_length` patches."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megalm.data.corpus import Corpus
from megalm.data.patches.rules import ends_of
from megalm.data.spans import Spans

_MARK_EVERY = 1024  # patches
_SCAN_PATCHES = _MARK_EVERY << 12
_SURVEYED_ROWS = 256


@dataclass(frozen=True)
class BltRow:
    ids: np.ndarray
    targets: np.ndarray
    ends: np.ndarray  # for each id, whether it is the last of its patch; the first always is
    dropped: int = 0  # tokens that were cut for this row, and did not fit


def packed_row(tokens: np.ndarray, lengths: np.ndarray, most_bytes: int) -> BltRow:
    """The first token becomes a patch of its own, at the cost of the last patch. What is beyond
    `most_bytes` inputs is cut off, and need not be in `tokens`."""
    cut = int(lengths.sum())
    kept = min(cut - (int(lengths[-1]) if lengths[0] > 1 else 0), most_bytes + 1)
    ends = ends_of(lengths, kept - 1)
    ends[0] = True
    return BltRow(tokens[: kept - 1], tokens[1:kept], ends, cut - kept)


class _Rows:
    def __init__(
        self, text: Corpus, patches: Corpus, documents: Spans, length: int, most_bytes: int
    ) -> None:
        self._text, self._patches, self._documents = text, patches, documents
        self._length, self._most_bytes = length, most_bytes
        self._own_patches = documents.map(patches.document_starts.take)
        self._own_tokens = documents.map(text.document_starts.take)

    def _patch_lengths(self, first: int, count: int) -> np.ndarray:
        runs = self._own_patches.runs(first, count)
        return np.concatenate([self._patches.read(start, end) for start, end in runs])


class TrainingRows(_Rows):
    """The patches are a ring, whose cuts move with each pass."""

    def __init__(
        self, text: Corpus, patches: Corpus, documents: Spans, length: int, most_bytes: int
    ) -> None:
        super().__init__(text, patches, documents, length, most_bytes)
        self._marks = patches.derived("marks", [_MARK_EVERY], self._mark_tokens)

    def __len__(self) -> int:
        return -(-len(self._own_patches) // self._length)

    @cached_property
    def notes(self) -> list[str]:
        if not len(self):
            return []
        items = range(0, len(self), -(-len(self) // _SURVEYED_ROWS))
        rows = [self.row(item, 0, 0) for item in items]
        dropped, kept = sum(row.dropped for row in rows), sum(len(row.ids) + 1 for row in rows)
        full = sum(len(row.ids) == self._most_bytes and row.dropped > 0 for row in rows)
        note = (
            f"{len(self._own_tokens) / len(self._own_patches):.2f} bytes to a patch; "
            f"packing drops about {dropped / (dropped + kept):.1%} of the bytes"
        )
        if full:
            note += f" ({full / len(rows):.0%} of the rows are cut off at model.row_bytes)"
        return [note]

    def row(self, item: int, pass_seed: int, row_seed: int) -> BltRow:
        first = item * self._length + pass_seed % len(self._own_patches)
        tokens, lengths, room = [], [], self._most_bytes + 1
        for start, end in self._own_patches.runs(first, self._length):
            mark, skipped = divmod(start, _MARK_EVERY)
            run = self._patches.read(start - skipped, end)
            at = self._marks[mark] + run[:skipped].sum()
            lengths.append(run[skipped:])
            tokens.append(self._text.read(at, at + min(lengths[-1].sum(), room)))
            room -= len(tokens[-1])
        return packed_row(np.concatenate(tokens), np.concatenate(lengths), self._most_bytes)

    def _mark_tokens(self) -> np.ndarray:
        """The token at which every `_MARK_EVERY`th patch starts."""
        total, sums = self._patches.tokens, [np.zeros(1, dtype=np.int64)]
        for at in range(0, total, _SCAN_PATCHES):
            lengths = self._patches.read(at, min(at + _SCAN_PATCHES, total))
            marks = np.arange(0, len(lengths), _MARK_EVERY)
            sums.append(np.add.reduceat(lengths, marks, dtype=np.int64))
        return np.cumsum(np.concatenate(sums))


class ScoredRows(_Rows):
    """For evaluation, where every token but the first is a target once, as it is for GPT.

    A row starts with the last token of the row before it, as a patch of its own.
    """

    notes = ()

    def __init__(
        self, text: Corpus, patches: Corpus, documents: Spans, length: int, most_bytes: int
    ) -> None:
        super().__init__(text, patches, documents, length, most_bytes)
        key = [hashlib.sha256(documents.edges.tobytes()).hexdigest(), length, most_bytes]
        self._cuts = patches.derived("scored-rows", key, self._find_cuts)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def row(self, item: int, pass_seed: int, row_seed: int) -> BltRow:
        (token, patch, taken), (stop, _, _) = self._cuts[item : item + 2].tolist()
        runs = self._own_tokens.runs(token, stop - token + 1)
        tokens = np.concatenate([self._text.read(start, end) for start, end in runs])
        lengths = np.concatenate([[1], self._lengths_ahead(patch, taken)])
        return BltRow(tokens[:-1], tokens[1:], ends_of(lengths, len(tokens) - 1))

    def _lengths_ahead(self, patch: int, taken: int) -> np.ndarray:
        lengths = self._patch_lengths(patch, min(self._length - 1, len(self._own_patches) - patch))
        lengths[0] -= taken
        return lengths

    def _find_cuts(self) -> np.ndarray:
        """For each row: its first token, the patch after it, and how much of that is used up."""
        patch = taken = token = 0
        if len(self._own_patches):
            patch, taken = (1, 0) if self._patch_lengths(0, 1)[0] == 1 else (0, 1)
        cuts = [(token, patch, taken)]
        while patch < len(self._own_patches):
            through = np.cumsum(self._lengths_ahead(patch, taken))
            targets = min(int(through[-1]), self._most_bytes)
            whole = int(through.searchsorted(targets, side="right"))
            taken = targets - int(through[whole - 1]) if whole else taken + targets
            token, patch = token + targets, patch + whole
            cuts.append((token, patch, taken))
        return np.array(cuts, dtype=np.int64)
