"""The counts, the length percentiles and the duplicates that describe an indexed dataset."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.blocks import document_lengths, read_blocks
from megalm.data.indexed.duplicates import Duplicates, HashedBlock, count_duplicates
from megalm.data.indexed.loss_masks import are_conversations, count_scored_tokens
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

SHORT_TOKENS = 16  # a document of fewer tokens is reported as very short
_LONG_SCAN_TOKENS = 1 << 28  # hashing more is announced in the log
_REMOVED_COUNTS = ("removed_duplicates", "removed_short", "removed_tokens")
_PERCENTILES = {"min": 0, "5%": 5, "median": 50, "95%": 95, "99%": 99, "max": 100}


@dataclass
class DatasetStatistics:
    """Running totals over the documents of a dataset. `str()` gives the summary that users see.

    The field names are stored in the progress of an interrupted `megalm preprocess`.
    """

    sequences: int = 0
    unknown_tokens: int | None = None  # None if they were not counted
    # In place of that count, after a merge has removed documents that may have held some.
    unknown_tokens_at_most: int | None = None
    unplaced_characters: int = 0  # characters that the tokenizer dropped, as no token fits them
    rejected: int = 0  # records that were left out
    by_length: Counter[int] = field(default_factory=Counter)  # documents, by their token count
    conversations: int = 0
    scored_tokens: int = 0  # of the conversations
    # The documents that --dedup and --min-tokens left out, and the tokens of both kinds.
    removed_duplicates: int = 0
    removed_short: int = 0
    removed_tokens: int = 0
    # These two are counted only once all documents are written.
    duplicates: Duplicates | None = None  # those in the dataset; None if they were not counted
    removed_now: Duplicates = field(default_factory=Duplicates)  # those that this job left out

    def add(self, lengths: np.ndarray, counts: np.ndarray, has_conversations: bool = False) -> None:
        """Add documents, given the tokens of each sequence and the sequences of each document."""
        if has_conversations:
            self.conversations += int(are_conversations(lengths, counts).sum())
            self.scored_tokens += count_scored_tokens(lengths, counts)
        self.sequences += len(lengths)
        distinct, documents = np.unique(document_lengths(lengths, counts), return_counts=True)
        self.by_length.update(dict(zip(distinct.tolist(), documents.tolist(), strict=True)))

    def add_recorded(self, counts: Mapping[str, Any]) -> None:
        """Add those of a sidecar's counts that tell what was left out of its dataset."""
        for name in ("rejected", "unplaced_characters", *_REMOVED_COUNTS):
            setattr(self, name, getattr(self, name) + counts.get(name, 0))

    @property
    def lists_documents(self) -> bool:
        """Whether the summary names any repeated documents, whose texts it should then have."""
        own = self.duplicates.most_repeated if self.duplicates else ()
        return bool(own or self.removed_now.most_repeated)

    def read_texts(self, reader: BinIdxReader, tokenizer: Tokenizer | None) -> None:
        """Take the first words of the most repeated documents from the finished dataset."""
        self.removed_now = self.removed_now.with_texts_from(reader, tokenizer)
        if self.duplicates:
            self.duplicates = self.duplicates.with_texts_from(reader, tokenizer)

    @property
    def documents(self) -> int:
        return self.by_length.total()

    @property
    def tokens(self) -> int:
        return sum(length * documents for length, documents in self.by_length.items())

    def percentiles(self) -> dict[str, int]:
        """Return the nearest-rank percentiles of the tokens in a document, by their labels.

        Without any documents, the result is empty.
        """
        lengths = sorted(self.by_length)
        if not lengths:
            return {}
        documents_up_to = np.cumsum([self.by_length[length] for length in lengths])
        total = documents_up_to[-1]
        return {
            label: lengths[documents_up_to.searchsorted(total * percent / 100)]
            for label, percent in _PERCENTILES.items()
        }

    def counts(self) -> dict[str, Any]:
        """Return the totals as the sidecar and `megalm data info --json` give them."""
        counts: dict[str, Any] = {
            "documents": self.documents,
            "empty_documents": self.by_length[0],
            "short_documents": sum(self.by_length[length] for length in range(SHORT_TOKENS)),
            "sequences": self.sequences,
            "tokens": self.tokens,
            "unknown_tokens": self.unknown_tokens,
            "unplaced_characters": self.unplaced_characters,
            "rejected": self.rejected,
        }
        if self.unknown_tokens_at_most is not None:
            counts["unknown_tokens_at_most"] = self.unknown_tokens_at_most
        if self.conversations:
            counts |= {"conversations": self.conversations, "scored_tokens": self.scored_tokens}
        if self.duplicates is not None:
            counts |= self.duplicates.counts()
        if self.removed_duplicates or self.removed_short:
            counts |= {name: getattr(self, name) for name in _REMOVED_COUNTS}
        return counts

    def state_dict(self) -> dict[str, Any]:
        """Return the running totals in a form that JSON can hold."""
        totals = dict(vars(self))
        del totals["duplicates"], totals["removed_now"]
        return totals | {"by_length": list(self.by_length.items())}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        statistics = cls(**state)
        statistics.by_length = Counter(dict(state["by_length"]))
        return statistics

    def __str__(self) -> str:
        empty = f" ({self.by_length[0]:,} empty)" if self.by_length[0] else ""
        lines = [
            f"{self.documents:,} documents{empty}, {self.sequences:,} sequences, "
            f"{self.tokens:,} tokens"
        ]
        if self.conversations:
            lines.append(
                f"Conversations: {self.conversations:,}, in which the assistant's "
                f"{self.scored_tokens:,} tokens are scored"
            )
        if percentiles := self.percentiles():
            listed = ", ".join(f"{label} {length:,}" for label, length in percentiles.items())
            lines.append(f"Tokens in a document: {listed}")
        if self.unknown_tokens is not None:
            share = self.unknown_tokens / max(self.tokens, 1)
            lines.append(f"Unknown tokens: {self.unknown_tokens:,} ({share:.2%})")
        if self.unplaced_characters:
            lines.append(f"Characters left out, as no token fits: {self.unplaced_characters:,}")
        lines += describe_contents(self.counts())
        removed = self.removed_duplicates + self.removed_short
        if removed:
            share = self.removed_tokens / max(self.tokens + self.removed_tokens, 1)
            lines.append(
                f"Removed: {self.removed_duplicates:,} duplicates and {self.removed_short:,} short "
                f"documents, with {self.removed_tokens:,} tokens ({share:.1%})"
            )
            lines += [f"  {entry}" for entry in self.removed_now.most_repeated]
        if self.rejected:
            lines.append(
                f"Records: {self.documents + self.rejected + removed:,} read, "
                f"{self.documents:,} written, {self.rejected:,} rejected"
            )
        return "\n  ".join(lines)


def describe_contents(counts: Mapping[str, Any]) -> list[str]:
    """Return the lines on the duplicates and the very short documents in a dataset's `counts`."""
    lines = []
    duplicates = Duplicates.from_counts(counts)
    if duplicates is not None and duplicates.documents:
        share = duplicates.tokens / max(counts["tokens"], 1)
        lines.append(
            f"Duplicates: {duplicates.documents:,} documents copy an earlier one, and hold "
            f"{share:.1%} of the tokens"
        )
        lines += [f"  {entry}" for entry in duplicates.most_repeated]
    elif duplicates is not None:
        lines.append("Duplicates: none")
    if short := counts["short_documents"]:
        share = short / counts["documents"]
        lines.append(
            f"Very short: {short:,} documents ({share:.1%}) have under {SHORT_TOKENS} tokens"
        )
    return lines


def read_statistics(
    reader: BinIdxReader, sidecar: Sidecar | None, may_read_tokens: bool
) -> DatasetStatistics:
    """Count the lengths in a dataset's index, and take the other counts from its sidecar.

    If that has not recorded the duplicates, they are counted only with `may_read_tokens`.
    """
    statistics = DatasetStatistics()
    for lengths, counts in reader.lengths():
        statistics.add(lengths, counts, reader.has_conversations)
    if sidecar:
        statistics.add_recorded(sidecar.counts)
        statistics.unknown_tokens = sidecar.counts["unknown_tokens"]
        statistics.duplicates = Duplicates.from_counts(sidecar.counts)
    if statistics.duplicates is None and may_read_tokens:
        if reader.tokens > _LONG_SCAN_TOKENS:
            log.info("Reading all of %s to count its duplicates", reader.prefix)
        blocks = [
            HashedBlock(block.hash(ignored_ids=()), block.document_lengths)
            for block in read_blocks(reader)
        ]
        statistics.duplicates = count_duplicates(lambda: blocks)
    return statistics
