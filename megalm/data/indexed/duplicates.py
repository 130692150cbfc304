"""Counting a corpus's duplicates, which are the documents that are exact copies of an earlier one.

Indexing, merging, `data info`, `check` and `plan` all count and describe them here.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.hashes import differs_from_previous
from megalm.data.tokenizers.base import Tokenizer

_MOST_REPEATED = 3  # how many documents are listed
_SHOWN_TOKENS = 64
_SHOWN_CHARACTERS = 60
_SHOWN_IDS = 12


class HashedBlock(NamedTuple):
    """The hashes of some consecutive documents, and their lengths in tokens."""

    hashes: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class RepeatedDocument:
    """A document that occurs `count` times. The field names are keys in sidecars and in JSON."""

    count: int
    document: int  # the number of its first occurrence
    text: str | None = None  # its first words, which a sidecar does not store

    def __str__(self) -> str:
        # `repr` escapes control characters, so that no text can steer the terminal.
        shown = f"document {self.document}" if self.text is None else repr(self.text)
        return f"{self.count:,} times: {shown}"


@dataclass(frozen=True)
class Duplicates:
    """The number of duplicates, their tokens, and the documents that occur most often."""

    documents: int = 0
    tokens: int = 0
    most_repeated: tuple[RepeatedDocument, ...] = ()

    def with_texts(self, text_of: Callable[[int], str]) -> Self:
        """Return a copy with the first words of each listed document, given its text by number."""
        repeated = (
            replace(entry, text=text_of(entry.document)[:_SHOWN_CHARACTERS])
            for entry in self.most_repeated
        )
        return replace(self, most_repeated=tuple(repeated))

    def with_texts_from(self, reader: BinIdxReader, tokenizer: Tokenizer | None) -> Self:
        """Return a copy with the first words from a dataset, or without a tokenizer its ids."""

        def text_of(document: int) -> str:
            ids = reader.document(document, _SHOWN_TOKENS).tolist()
            return tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids[:_SHOWN_IDS]))

        return self.with_texts(text_of)

    def counts(self) -> dict[str, Any]:
        """Return the figures under the keys that a sidecar and `--json` have for them."""
        repeated = [
            {name: value for name, value in asdict(entry).items() if value is not None}
            for entry in self.most_repeated
        ]
        return {
            "duplicates": self.documents,
            "duplicate_tokens": self.tokens,
            "most_repeated": repeated,
        }

    @classmethod
    def from_counts(cls, counts: Mapping[str, Any]) -> Self | None:
        """Return the figures in a sidecar's counts, or None if it is from before they were kept."""
        if "duplicates" not in counts:
            return None
        repeated = tuple(RepeatedDocument(**entry) for entry in counts["most_repeated"])
        return cls(counts["duplicates"], counts["duplicate_tokens"], repeated)


def count_duplicates(
    read_blocks: Callable[[], Iterable[HashedBlock]], as_deduplicated: bool = False
) -> Duplicates:
    """Count the duplicates among the documents, which `read_blocks` gives anew at each call.

    With `as_deduplicated`, a listed document has the number that it gets once all duplicates are
    removed. The peak memory is about 24 bytes for each document, or 9 if few are duplicates.
    """
    repeated_hashes, counts = _find_repeated(read_blocks)
    if not len(repeated_hashes):
        return Duplicates()

    first_documents = np.full(len(repeated_hashes), -1)
    documents_before = 0
    duplicates = 0
    duplicate_tokens = 0
    for hashes, lengths in read_blocks():
        order = np.argsort(hashes, kind="stable")  # sorted hashes are found far sooner
        slots = repeated_hashes.searchsorted(hashes[order]).clip(max=len(repeated_hashes) - 1)
        is_repeated = repeated_hashes[slots] == hashes[order]
        positions = order[is_repeated]
        slots = slots[is_repeated]
        is_first = differs_from_previous(slots) & (first_documents[slots] < 0)
        is_duplicate = np.zeros(len(hashes), bool)
        is_duplicate[positions[~is_first]] = True

        numbers = documents_before + np.arange(len(hashes))
        if as_deduplicated:
            numbers -= duplicates + np.cumsum(is_duplicate)
        first_documents[slots[is_first]] = numbers[positions[is_first]]
        documents_before += len(hashes)
        duplicates += int(is_duplicate.sum())
        duplicate_tokens += int(lengths[is_duplicate].sum())
    return Duplicates(duplicates, duplicate_tokens, _most_repeated(counts, first_documents))


def _find_repeated(
    read_blocks: Callable[[], Iterable[HashedBlock]],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted hashes that occur more than once, and how often each does."""
    hashes = np.empty(sum(len(block.hashes) for block in read_blocks()), np.uint64)
    filled = 0
    for block in read_blocks():
        hashes[filled : filled + len(block.hashes)] = block.hashes
        filled += len(block.hashes)
    hashes.sort()
    hashes = hashes[~differs_from_previous(hashes)]  # those of the duplicates
    group_starts = np.flatnonzero(differs_from_previous(hashes))
    return hashes[group_starts], 1 + np.diff(group_starts, append=len(hashes))


def _most_repeated(counts: np.ndarray, first_documents: np.ndarray) -> tuple[RepeatedDocument, ...]:
    """Return the documents with the highest `counts`, the earlier first. This changes `counts`."""
    listed = []
    for _ in range(min(_MOST_REPEATED, len(counts))):
        highest = int(counts.max())
        document = int(first_documents[counts == highest].min())
        listed.append(RepeatedDocument(highest, document))
        counts[first_documents == document] = 0
    return tuple(listed)
