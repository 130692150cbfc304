"""Megatron's `.bin`/`.idx` format, and a reader of it that needs a fixed amount of memory.

Megatron's own classes import torch and keep a new index in Python lists, so preprocessing uses
this module and `bin_idx_writer`. Training needs random access, and reads through `Corpus`.

The .bin holds all token ids end to end. They are divided into sequences, and a document is some
number of consecutive sequences. The .idx has a header and three tables:

    int32[sequences]      the length of each sequence, in tokens
    int64[sequences]      the byte offset of each sequence in the .bin
    int64[documents + 1]  the document index: each document's first sequence, then `sequences`

If some documents are conversations, a mark follows the tables. Megatron does not read that far.
`loss_masks` says how their sequences then tell which tokens are scored.
"""

import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalm.errors import UserError
from megalm.files import atomic_replace

HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_MAGIC = b"MMIDIDX\x00\x00"
_INDEX_VERSION = 1
CONVERSATIONS_MARK = b"megalm loss masks 1"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # by Megatron's codes
INT32_BYTES = 4
INT64_BYTES = 8
BLOCK_VALUES = 1 << 18  # the most that is read into memory at once
_MAPPED_TOKENS = 1 << 24  # a longer document is memory-mapped; some tools store a corpus as one


class IndexHeader(NamedTuple):
    """The header of an .idx: the type of the token ids, and the sizes of the tables."""

    dtype: np.dtype
    sequences: int
    documents: int

    @property
    def offsets_position(self) -> int:
        """The byte of the .idx at which the table of the sequences' offsets begins."""
        return HEADER.size + INT32_BYTES * self.sequences

    @property
    def document_index_position(self) -> int:
        """The byte of the .idx at which the document index begins."""
        return self.offsets_position + INT64_BYTES * self.sequences

    @property
    def end_position(self) -> int:
        """The byte of the .idx at which the tables end."""
        return self.document_index_position + INT64_BYTES * (self.documents + 1)

    def to_bytes(self) -> bytes:
        """Return the header as the .idx has it."""
        dtype_code = next(code for code, name in _DTYPES.items() if self.dtype == name)
        return HEADER.pack(_MAGIC, _INDEX_VERSION, dtype_code, self.sequences, self.documents + 1)


def parse_header(first_bytes: bytes, file_size: int) -> IndexHeader:
    """Parse the beginning of an .idx of `file_size` bytes. Raise `ValueError` if it is invalid."""
    if len(first_bytes) < HEADER.size:
        raise ValueError("the .idx is too short for its header")
    magic, version, dtype_code, sequences, index_entries = HEADER.unpack(first_bytes)
    if magic != _MAGIC or version != _INDEX_VERSION:
        raise ValueError("the .idx does not start as Megatron's does")
    if dtype_code not in _DTYPES:
        raise ValueError("its values are not whole numbers, and so no token ids")
    header = IndexHeader(np.dtype(_DTYPES[dtype_code]), sequences, documents=index_entries - 1)
    if file_size < header.end_position:
        raise ValueError("the .idx is cut short")
    if not index_entries:
        raise ValueError("the .idx has no document index")
    return header


def has_conversations_mark(index: Path, header: IndexHeader) -> bool:
    """Return whether an .idx says that it has loss masks. Raise `ValueError` if it is cut there."""
    with index.open("rb") as file:
        file.seek(header.end_position)
        mark = file.read(len(CONVERSATIONS_MARK))
    if mark not in (b"", CONVERSATIONS_MARK) and CONVERSATIONS_MARK.startswith(mark):
        raise ValueError("the .idx is cut short")
    return mark == CONVERSATIONS_MARK


def check_document_index(first_entry: int, last_entry: int, sequences: int) -> None:
    """Raise `ValueError` unless the document index runs from 0 to the number of sequences."""
    if first_entry != 0 or last_entry != sequences:
        raise ValueError(
            f"its document index covers the sequences from {first_entry:,} to {last_entry:,}, and "
            f"there are {sequences:,}"
        )


def unreadable_dataset_error(prefix: Path, cause: object) -> UserError:
    return UserError(
        f"{prefix}.bin and .idx are not a readable indexed dataset ({cause}). "
        "Copy or preprocess them again."
    )


def rejects_file(prefix: Path) -> Path:
    """Return the file that lists the records which preprocessing left out of a dataset."""
    return Path(f"{prefix}.rejects.jsonl")


def copy_bin_idx(source_prefix: Path, target_prefix: Path) -> None:
    """Copy a dataset's .bin and .idx, replacing each target atomically."""
    for suffix in (".bin", ".idx"):
        with atomic_replace(Path(f"{target_prefix}{suffix}")) as partial:
            shutil.copyfile(f"{source_prefix}{suffix}", partial)


class BinIdxReader:
    """A reader that goes through a dataset in blocks or reads single documents, without a cache.

    The attributes `tokens`, `sequences` and `documents` are the counts of each.
    """

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self._bin = Path(f"{prefix}.bin")
        self._idx = Path(f"{prefix}.idx")
        try:
            with self._idx.open("rb") as index:
                self._header = parse_header(index.read(HEADER.size), self._idx.stat().st_size)
            self.dtype, self.sequences, self.documents = self._header
            self.has_conversations = has_conversations_mark(self._idx, self._header)
            check_document_index(
                self._first_sequence(0), self._first_sequence(self.documents), self.sequences
            )
            self.tokens = self._first_token(self.sequences)
            if self.tokens * self.dtype.itemsize != self._bin.stat().st_size:
                raise ValueError("one is cut short, or from another run")
        except (OSError, ValueError) as error:
            raise unreadable_dataset_error(prefix, error) from None

    def lengths(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (tokens of each sequence, sequences of each document) for blocks of documents."""
        first_sequence = 0
        second_entry = self._header.document_index_position + INT64_BYTES
        for ends in read_array_blocks(self._idx, "<i8", count=self.documents, offset=second_entry):
            counts = np.diff(ends, prepend=first_sequence)
            end_sequence = int(ends[-1])
            if counts.min() < 0 or end_sequence > self.sequences:
                raise unreadable_dataset_error(self.prefix, "its document index is out of order")
            yield self._sequence_lengths(first_sequence, end_sequence), counts
            first_sequence = end_sequence

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` token ids from the position `start` on."""
        offset = start * self.dtype.itemsize
        if count > _MAPPED_TOKENS:
            return np.memmap(self._bin, self.dtype, "r", offset, count)
        return np.fromfile(self._bin, self.dtype, count, offset=offset)

    def document(self, number: int, max_tokens: int) -> np.ndarray:
        """Return the first `max_tokens` token ids of a document."""
        start, end = self._token_range(number)
        return self.read(start, min(end - start, max_tokens))

    def document_length(self, number: int) -> int:
        """Return the number of tokens in a document."""
        start, end = self._token_range(number)
        return end - start

    def _token_range(self, document: int) -> tuple[int, int]:
        """Return the positions `[start, end)` of a document's tokens among all tokens."""
        start = self._first_token(self._first_sequence(document))
        end = self._first_token(self._first_sequence(document + 1))
        return start, end

    def _first_sequence(self, document: int) -> int:
        """Return a document's first sequence, or the number of sequences for one past the last."""
        position = self._header.document_index_position + INT64_BYTES * document
        return int(np.fromfile(self._idx, "<i8", 1, offset=position)[0])

    def _sequence_lengths(self, start: int, end: int) -> np.ndarray:
        position = HEADER.size + INT32_BYTES * start
        return np.fromfile(self._idx, "<i4", end - start, offset=position)

    def _first_token(self, sequence: int) -> int:
        """Return the position of a sequence's first token among all tokens.

        The position is computed as the end of the previous sequence. So `sequence` may also be one
        past the last, which gives the number of tokens.
        """
        if sequence == 0:
            return 0
        previous = sequence - 1
        position = self._header.offsets_position + INT64_BYTES * previous
        (previous_byte_offset,) = np.fromfile(self._idx, "<i8", 1, offset=position).tolist()
        previous_length = int(self._sequence_lengths(previous, sequence)[0])
        return previous_byte_offset // self.dtype.itemsize + previous_length


def read_array_blocks(
    file: Path, dtype: Any, *, count: int, offset: int = 0
) -> Iterator[np.ndarray]:
    """Yield `count` values of a file from byte `offset` on, in blocks of a bounded size."""
    with file.open("rb") as content:
        content.seek(offset)
        for start in range(0, count, BLOCK_VALUES):
            yield np.fromfile(content, dtype, min(BLOCK_VALUES, count - start))
