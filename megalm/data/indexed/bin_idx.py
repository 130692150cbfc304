"""Megatron's `.bin`/`.idx` format, written and read in order with a fixed amount of memory.

Megatron's own classes import torch and keep a new index in Python lists, so preprocessing uses
these instead. Training needs random access, and reads through `Corpus`.

The .bin holds all token ids end to end. They are divided into sequences, and a document is some
number of consecutive sequences. The .idx has a header and three tables:

    int32[sequences]      the length of each sequence, in tokens
    int64[sequences]      the byte offset of each sequence in the .bin
    int64[documents + 1]  the document index: each document's first sequence, then `sequences`

If some documents are conversations, a mark follows the tables. Megatron does not read that far.
`loss_masks` says how their sequences then tell which tokens are scored.
"""

import json
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from megalm.errors import UserError
from megalm.files import atomic_replace, fsync, write_atomically
from megalm.runtime.locks import LockLost, check_leases
from megalm.runtime.outputs import io_error_cause

HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_MAGIC = b"MMIDIDX\x00\x00"
_INDEX_VERSION = 1
_CONVERSATIONS_MARK = b"megalm loss masks 1"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # by Megatron's codes
_INT32_BYTES = 4
_INT64_BYTES = 8
_BLOCK_VALUES = 1 << 18  # the most that is read into memory at once
_MAPPED_TOKENS = 1 << 24  # a longer document is memory-mapped; some tools store a corpus as one

# A writer appends to these spool files in PREFIX.partial: the future .bin, the sequences' lengths,
# the document index without its leading 0, the input records that were rejected as bad, and the
# pairs of a document's hash and length, which do not go into the dataset.
_SPOOL_FILES = ("values", "lengths", "ends", "rejects", "hashes")
_OWNER_MARKER = "lock"  # an empty file, which shows that a writer made the folder's other files
_WRITER_FILES = (*_SPOOL_FILES, "index", "progress.json*", "companion.[0-9]", _OWNER_MARKER)
_PROGRESS_VERSION = 1
_HASH_RECORD = np.dtype([("hash", "<u8"), ("length", "<i8")])


class IndexHeader(NamedTuple):
    """The header of an .idx: the type of the token ids, and the sizes of the tables."""

    dtype: np.dtype
    sequences: int
    documents: int

    @property
    def offsets_position(self) -> int:
        """The byte of the .idx at which the table of the sequences' offsets begins."""
        return HEADER.size + _INT32_BYTES * self.sequences

    @property
    def document_index_position(self) -> int:
        """The byte of the .idx at which the document index begins."""
        return self.offsets_position + _INT64_BYTES * self.sequences

    @property
    def end_position(self) -> int:
        """The byte of the .idx at which the tables end."""
        return self.document_index_position + _INT64_BYTES * (self.documents + 1)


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
        mark = file.read(len(_CONVERSATIONS_MARK))
    if mark not in (b"", _CONVERSATIONS_MARK) and _CONVERSATIONS_MARK.startswith(mark):
        raise ValueError("the .idx is cut short")
    return mark == _CONVERSATIONS_MARK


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


def was_killed_in_commit(prefix: Path) -> bool:
    """Return whether a writer was killed while it renamed its files to `prefix`."""
    folder = Path(f"{prefix}.partial")
    has_new_index = (folder / _OWNER_MARKER).is_file() and (folder / "index").is_file()
    return has_new_index and not os.path.lexists(f"{prefix}.idx")


def copy_bin_idx(source_prefix: Path, target_prefix: Path) -> None:
    """Copy a dataset's .bin and .idx, replacing each target atomically."""
    for suffix in (".bin", ".idx"):
        with atomic_replace(Path(f"{target_prefix}{suffix}")) as partial:
            shutil.copyfile(f"{source_prefix}{suffix}", partial)


class BinIdxWriter:
    """A context manager that writes an indexed dataset, and can continue an interrupted one.

    All files lie in the folder `PREFIX.partial` until `commit`. `save` records the progress there
    with a note, in which the caller describes its own state. If a later writer finds that record
    and `can_resume(note)` is true, it continues from that point, and `self.note` is the note.

    The caller must keep other jobs away from the prefix.
    """

    def __init__(
        self, prefix: Path, dtype: Any, can_resume: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self._prefix = prefix
        self._dtype = np.dtype(dtype)
        self._can_resume = can_resume
        self.folder = Path(f"{prefix}.partial")
        self.note: Any = None
        self.keeps_progress = False  # the caller sets this to keep the folder after a failure
        self.has_conversations = False  # the caller sets this before `commit`

    def __enter__(self) -> Self:
        """Open the partial folder, at the last `save` if that can be resumed, and else empty."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._check_no_foreign_files()
            (self.folder / _OWNER_MARKER).touch()
            self._spools = {name: (self.folder / name).open("ab") for name in _SPOOL_FILES}
            self._truncate_to_saved_progress()
        except OSError as error:
            raise self._write_error(error) from None
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Delete the partial folder unless it is still needed. Turn `OSError` into `UserError`."""
        for file in self._spools.values():
            with suppress(OSError):  # only after a failure is anything left to flush
                file.close()
        # Delete the folder, unless another job has taken it over or a later try can resume it.
        is_taken_over = isinstance(error, LockLost)
        can_be_resumed = error is not None and self.keeps_progress
        if not (is_taken_over or can_be_resumed):
            with suppress(OSError):
                for path in self._existing_writer_files():
                    path.unlink()
                self.folder.rmdir()
        if isinstance(error, OSError):
            raise self._write_error(error) from None

    def add_values(self, values: np.ndarray) -> None:
        """Append token ids. `add_lengths` says how they divide into sequences and documents."""
        for start in range(0, len(values), _BLOCK_VALUES):
            block = values[start : start + _BLOCK_VALUES]
            self._spools["values"].write(np.ascontiguousarray(block, self._dtype).data)

    def add_lengths(self, lengths: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Append whole documents to the index.

        `lengths` has the tokens of each sequence, and `counts` the sequences of each document.
        Without `counts`, each sequence is a document.
        """
        if counts is None:
            counts = np.ones_like(lengths)
        earlier_sequences = self._spools["lengths"].tell() // _INT32_BYTES
        document_ends = earlier_sequences + np.cumsum(counts, dtype="<i8")
        self._spools["lengths"].write(lengths.astype("<i4").data)
        self._spools["ends"].write(document_ends.data)

    def add_reject(self, line: bytes) -> None:
        """Append a line to the file of rejected records."""
        self._spools["rejects"].write(line)

    def add_hashes(self, hashes: np.ndarray, lengths: np.ndarray) -> None:
        """Keep some documents' hashes and lengths for `read_hashes`, also after a resume."""
        records = np.empty(len(hashes), _HASH_RECORD)
        records["hash"] = hashes
        records["length"] = lengths
        self._spools["hashes"].write(records.tobytes())

    def read_hashes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all hashes and lengths that `add_hashes` was given, in blocks."""
        spool = self._spools["hashes"]
        spool.flush()
        count = spool.tell() // _HASH_RECORD.itemsize
        for block in _read_blocks(self.folder / "hashes", _HASH_RECORD, count=count):
            yield block["hash"], block["length"]

    def save(self, note: object) -> None:
        """Record that a later writer can resume from this point. `note` is stored as JSON."""
        check_leases()  # raises `LockLost` if another job has taken over the prefix
        record = {"format_version": _PROGRESS_VERSION, "sizes": self._sync_spools(), "note": note}
        write_atomically(self.folder / "progress.json", json.dumps(record))

    def commit(self, companions: Mapping[Path, str] = {}) -> None:
        """Write the .idx, and give all files their final names.

        `companions` maps the paths of other files that must appear with the dataset to their text.
        """
        check_leases()
        sizes = self._sync_spools()
        final_paths: dict[Path, Path] = {}  # in the order of the renames
        for number, (final_path, text) in enumerate(companions.items()):
            companion = self.folder / f"companion.{number}"
            companion.write_text(text, encoding="utf-8")
            fsync(companion)
            final_paths[companion] = final_path
        if sizes["rejects"]:
            final_paths[self.folder / "rejects"] = rejects_file(self._prefix)
        final_paths[self.folder / "values"] = Path(f"{self._prefix}.bin")
        new_index = self._write_index(
            sequences=sizes["lengths"] // _INT32_BYTES, documents=sizes["ends"] // _INT64_BYTES
        )
        final_index = Path(f"{self._prefix}.idx")
        final_paths[new_index] = final_index

        # The old .idx is deleted first and the new one is renamed last, so that an .idx never lies
        # beside the wrong .bin.
        final_index.unlink(missing_ok=True)
        rejects_file(self._prefix).unlink(missing_ok=True)
        for path, final_path in final_paths.items():
            path.replace(final_path)

    def _check_no_foreign_files(self) -> None:
        """Raise `UserError` if the folder has files with a writer's names that no writer made."""
        existing = self._existing_writer_files()
        marker = self.folder / _OWNER_MARKER
        if existing and not (marker.is_file() and marker.stat().st_size == 0):
            raise UserError(
                f"{self.folder} holds {', '.join(file.name for file in existing)}, which megalm "
                "did not write and would replace. Move that folder, or choose another prefix."
            )

    def _existing_writer_files(self) -> list[Path]:
        return [file for pattern in _WRITER_FILES for file in self.folder.glob(pattern)]

    def _sync_spools(self) -> dict[str, int]:
        """Flush the spool files to the disk, and return their sizes in bytes."""
        sizes = {}
        for name, file in self._spools.items():
            _sync(file)
            sizes[name] = file.tell()
        return sizes

    def _truncate_to_saved_progress(self) -> None:
        """Truncate the spool files to the last `save` if that can be resumed, or else to 0."""
        sizes = dict.fromkeys(_SPOOL_FILES, 0)
        progress_file = self.folder / "progress.json"
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # missing or damaged
            saved = json.loads(progress_file.read_bytes())
            has_saved_data = all(
                file.tell() >= saved["sizes"][name] for name, file in self._spools.items()
            )
            is_this_format = saved["format_version"] == _PROGRESS_VERSION
            if is_this_format and has_saved_data and self._can_resume(saved["note"]):
                sizes = saved["sizes"]
                self.note = saved["note"]
        if self.note is None:
            progress_file.unlink(missing_ok=True)
        for name, file in self._spools.items():
            file.truncate(sizes[name])
            file.seek(sizes[name])

    def _write_index(self, sequences: int, documents: int) -> Path:
        """Assemble the .idx from the spool files, block by block, and return its temporary path."""
        dtype_code = next(code for code, name in _DTYPES.items() if self._dtype == name)
        path = self.folder / "index"
        with path.open("wb") as index:
            index.write(HEADER.pack(_MAGIC, _INDEX_VERSION, dtype_code, sequences, documents + 1))
            for lengths in _read_blocks(self.folder / "lengths", "<i4", count=sequences):
                index.write(lengths.data)

            earlier_tokens = 0
            for lengths in _read_blocks(self.folder / "lengths", "<i4", count=sequences):
                end_tokens = earlier_tokens + np.cumsum(lengths, dtype="<i8")
                byte_offsets = (end_tokens - lengths) * self._dtype.itemsize
                index.write(byte_offsets.data)
                earlier_tokens = end_tokens[-1]

            index.write(bytes(_INT64_BYTES))  # the document index begins with 0
            for document_ends in _read_blocks(self.folder / "ends", "<i8", count=documents):
                index.write(document_ends.data)
            if self.has_conversations:
                index.write(_CONVERSATIONS_MARK)
            _sync(index)
        return path

    def _write_error(self, error: OSError) -> UserError:
        advice = "Make room, or choose another place"
        if self.keeps_progress:
            advice += f". The same command goes on from what {self.folder} holds"
        return UserError(
            f"Cannot write {self._prefix}.bin and .idx: {io_error_cause(error)}. {advice}."
        )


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

    def values(self) -> Iterator[np.ndarray]:
        """Yield all token ids, in blocks."""
        return _read_blocks(self._bin, self.dtype, count=self.tokens)

    def lengths(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (tokens of each sequence, sequences of each document) for blocks of documents."""
        first_sequence = 0
        second_entry = self._header.document_index_position + _INT64_BYTES
        for ends in _read_blocks(self._idx, "<i8", count=self.documents, offset=second_entry):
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
        position = self._header.document_index_position + _INT64_BYTES * document
        return int(np.fromfile(self._idx, "<i8", 1, offset=position)[0])

    def _sequence_lengths(self, start: int, end: int) -> np.ndarray:
        position = HEADER.size + _INT32_BYTES * start
        return np.fromfile(self._idx, "<i4", end - start, offset=position)

    def _first_token(self, sequence: int) -> int:
        """Return the position of a sequence's first token among all tokens.

        The position is computed as the end of the previous sequence. So `sequence` may also be one
        past the last, which gives the number of tokens.
        """
        if sequence == 0:
            return 0
        previous = sequence - 1
        position = self._header.offsets_position + _INT64_BYTES * previous
        (previous_byte_offset,) = np.fromfile(self._idx, "<i8", 1, offset=position).tolist()
        previous_length = int(self._sequence_lengths(previous, sequence)[0])
        return previous_byte_offset // self.dtype.itemsize + previous_length


def _read_blocks(file: Path, dtype: Any, *, count: int, offset: int = 0) -> Iterator[np.ndarray]:
    """Yield `count` values of a file from byte `offset` on, in blocks of a bounded size."""
    with file.open("rb") as content:
        content.seek(offset)
        for start in range(0, count, _BLOCK_VALUES):
            yield np.fromfile(content, dtype, min(_BLOCK_VALUES, count - start))


def _sync(file: BinaryIO) -> None:
    """Return once all that was written to the file is on the disk."""
    file.flush()
    os.fsync(file.fileno())
