"""Writing Megatron's `.bin`/`.idx` pair.

Megatron's own builder imports torch and keeps its index in Python lists, so the pair is written
here, and read back with Megatron's `IndexedDataset`.
"""

import os
import struct
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from megalm.errors import UserError

_DTYPE_CODES = {np.dtype(np.uint16): 8, np.dtype(np.int32): 4}


@dataclass(frozen=True)
class Summary:
    documents: int
    empty_documents: int
    sequences: int
    tokens: int

    def __str__(self) -> str:
        empty = f" ({self.empty_documents:,} empty)" if self.empty_documents else ""
        return (
            f"{self.documents:,} documents{empty}, {self.sequences:,} sequences, "
            f"{self.tokens:,} tokens"
        )


class PairWriter:
    """A context manager. Nothing takes its final name before `commit`."""

    def __init__(self, prefix: Path, dtype: Any) -> None:
        self._prefix, self._dtype = prefix, np.dtype(dtype)
        self._partial: dict[Path, Path] = {}
        self._lengths, self._document_ends = array("i"), array("q", [0])

    def __enter__(self) -> Self:
        try:
            self._prefix.parent.mkdir(parents=True, exist_ok=True)
            self._values = self._staged(Path(f"{self._prefix}.bin")).open("wb")
        except OSError as error:
            raise self._unwritable(error) from None
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with suppress(OSError):  # only after a failure is anything left to flush
            self._values.close()
        for file in self._partial.values():
            file.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise self._unwritable(error) from None

    def add_document(self, sequences: Sequence[Sequence[int]]) -> None:
        self.add_values(np.fromiter(chain.from_iterable(sequences), self._dtype))
        self._lengths.extend(map(len, sequences))
        self._document_ends.append(len(self._lengths))

    def add_values(self, values: np.ndarray) -> None:
        """`add_lengths` says how they divide into documents."""
        self._values.write(values.astype(self._dtype, copy=False).tobytes())

    def add_lengths(self, lengths: np.ndarray) -> None:
        """Documents of one sequence each."""
        first = len(self._lengths) + 1
        self._lengths.frombytes(lengths.astype(np.int32).tobytes())
        self._document_ends.frombytes(np.arange(first, first + len(lengths)).tobytes())

    def summary(self) -> Summary:
        return Summary(
            documents=len(self._document_ends) - 1,
            empty_documents=int((np.diff(self._document_ends) == 0).sum()),
            sequences=len(self._lengths),
            tokens=int(np.sum(self._lengths, dtype=np.int64)),
        )

    def commit(self, companions: Mapping[Path, str] = {}) -> None:
        """`companions` are text files that must appear with the pair."""
        self._values.close()
        for file, text in companions.items():
            self._staged(file).write_text(text)
        index = Path(f"{self._prefix}.idx")
        self._write_index(self._staged(index))
        # The index goes first and comes last, so it never stands beside another run's values.
        index.unlink(missing_ok=True)
        for file, written in self._partial.items():
            written.replace(file)

    def _staged(self, file: Path) -> Path:
        return self._partial.setdefault(file, Path(f"{file}.{os.getpid()}.partial"))

    def _write_index(self, file: Path) -> None:
        lengths, ends = np.asarray(self._lengths), np.asarray(self._document_ends)
        byte_offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * self._dtype.itemsize
        with file.open("wb") as index:
            index.write(b"MMIDIDX\x00\x00")
            index.write(struct.pack("<QBQQ", 1, _DTYPE_CODES[self._dtype], len(lengths), len(ends)))
            for table in (lengths, byte_offsets, ends):
                index.write(table.data)

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"Cannot write {self._prefix}.bin and .idx: {error.strerror}.")
