"""Blocks of whole documents in memory, as they are encoded, read from a dataset or written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.hashes import hash_block

_BLOCK_TOKENS = 1 << 18


@dataclass(frozen=True)
class DocumentBlock:
    """The ids of some documents, each of which has any number of sequences."""

    values: np.ndarray  # [tokens]: the ids of all sequences, end to end
    sequence_lengths: np.ndarray  # [sequences]
    sequence_counts: np.ndarray  # [documents]: how many sequences each document has

    @property
    def documents(self) -> int:
        return len(self.sequence_counts)

    @cached_property
    def document_lengths(self) -> np.ndarray:
        return document_lengths(self.sequence_lengths, self.sequence_counts)

    def hash(self, ignored_ids: Sequence[int]) -> np.ndarray:
        """Return the hash of each document's ids, without `ignored_ids`."""
        edges = np.append(0, np.cumsum(self.document_lengths))
        return hash_block(self.values, edges, ignored_ids)

    def select(self, is_kept: np.ndarray) -> Self:
        """Return a block of only the documents for which `is_kept` is true."""
        if is_kept.all():
            return self
        if not is_kept.any():  # this spares a mask as long as a single document, of any length
            return replace(
                self,
                values=self.values[:0],
                sequence_lengths=self.sequence_lengths[:0],
                sequence_counts=self.sequence_counts[:0],
            )
        return replace(
            self,
            values=self.values[is_kept.repeat(self.document_lengths)],
            sequence_lengths=self.sequence_lengths[is_kept.repeat(self.sequence_counts)],
            sequence_counts=self.sequence_counts[is_kept],
        )


def read_blocks(reader: BinIdxReader, first_document: int = 0) -> Iterator[DocumentBlock]:
    """Yield a dataset's documents from `first_document` on, in blocks. A long one has its own."""
    documents_before = 0
    tokens_before = 0
    for lengths, counts in reader.lengths():
        sequence_edges = np.append(0, np.cumsum(counts))
        token_edges = tokens_before + np.append(0, np.cumsum(lengths))[sequence_edges]
        ideal_edges = np.arange(token_edges[0], token_edges[-1], _BLOCK_TOKENS)
        long_documents = np.flatnonzero(np.diff(token_edges) > _BLOCK_TOKENS)
        first_documents = [
            token_edges.searchsorted(ideal_edges),
            long_documents,
            long_documents + 1,
        ]
        block_edges = np.concatenate([[0, len(counts)], *first_documents])
        skipped = min(max(first_document - documents_before, 0), len(counts))
        for first, end in pairwise(np.unique(block_edges.clip(min=skipped))):
            start_token, end_token = token_edges[[first, end]].tolist()
            yield DocumentBlock(
                values=reader.read(start_token, end_token - start_token),
                sequence_lengths=lengths[sequence_edges[first] : sequence_edges[end]],
                sequence_counts=counts[first:end],
            )
        documents_before += len(counts)
        tokens_before = int(token_edges[-1])


def document_lengths(lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each document's tokens, given each sequence's tokens and each document's sequences."""
    tokens_before_sequence = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    end_sequences = np.cumsum(counts, dtype=np.int64)
    return np.diff(tokens_before_sequence[end_sequences], prepend=0)
