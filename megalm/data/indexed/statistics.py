"""The counts and the length percentiles that describe an indexed dataset."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from megalm.data.indexed.loss_masks import are_conversations, count_scored_tokens

_PERCENTILES = {"min": 0, "5%": 5, "median": 50, "95%": 95, "99%": 99, "max": 100}


@dataclass
class DatasetStatistics:
    """Running totals over the documents of a dataset. `str()` gives the summary that users see.

    The field names are stored in the progress of an interrupted `megalm preprocess`.
    """

    sequences: int = 0
    unknown_tokens: int | None = None  # None if they were not counted
    unplaced_characters: int = 0  # characters that the tokenizer dropped, as no token fits them
    rejected: int = 0  # records that were left out
    by_length: Counter[int] = field(default_factory=Counter)  # documents, by their token count
    conversations: int = 0
    scored_tokens: int = 0  # of the conversations

    def add(self, lengths: np.ndarray, counts: np.ndarray, has_conversations: bool = False) -> None:
        """Add documents, given the tokens of each sequence and the sequences of each document."""
        if has_conversations:
            self.conversations += int(are_conversations(lengths, counts).sum())
            self.scored_tokens += count_scored_tokens(lengths, counts)
        self.sequences += len(lengths)
        distinct, documents = np.unique(document_lengths(lengths, counts), return_counts=True)
        self.by_length.update(dict(zip(distinct.tolist(), documents.tolist(), strict=True)))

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
        counts = {
            "documents": self.documents,
            "empty_documents": self.by_length[0],
            "sequences": self.sequences,
            "tokens": self.tokens,
            "unknown_tokens": self.unknown_tokens,
            "unplaced_characters": self.unplaced_characters,
            "rejected": self.rejected,
        }
        if self.conversations:
            counts |= {"conversations": self.conversations, "scored_tokens": self.scored_tokens}
        return counts

    def state_dict(self) -> dict[str, Any]:
        """Return all fields in a form that JSON can hold."""
        return vars(self) | {"by_length": list(self.by_length.items())}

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
        if self.rejected:
            lines.append(
                f"Records: {self.documents + self.rejected:,} read, {self.documents:,} written, "
                f"{self.rejected:,} rejected"
            )
        return "\n  ".join(lines)


def document_lengths(lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each document's tokens, given each sequence's tokens and each document's sequences."""
    tokens_before_sequence = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    end_sequences = np.cumsum(counts, dtype=np.int64)
    return np.diff(tokens_before_sequence[end_sequences], prepend=0)
