"""Writing Megatron's `.bin` and `.idx` with a fixed amount of memory, in a job that can resume.

`bin_idx` describes the format.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from megalm.data.indexed.bin_idx import (
    BLOCK_VALUES,
    CONVERSATIONS_MARK,
    INT32_BYTES,
    INT64_BYTES,
    IndexHeader,
    read_array_blocks,
    rejects_file,
)
from megalm.errors import UserError
from megalm.files import fsync, write_atomically
from megalm.runtime.locks import LockLost, check_leases
from megalm.runtime.outputs import io_error_cause

# A writer appends to these spool files in PREFIX.partial: the future .bin, the sequences' lengths,
# the document index without its leading 0, the input records that were rejected as bad, and the
# pairs of a document's hash and length, which do not go into the dataset.
_SPOOL_FILES = ("values", "lengths", "ends", "rejects", "hashes")
_OWNER_MARKER = "lock"  # an empty file, which shows that a writer made the folder's other files
_WRITER_FILES = (*_SPOOL_FILES, "index", "progress.json*", "companion.[0-9]", _OWNER_MARKER)
_PROGRESS_VERSION = 1
_HASH_RECORD = np.dtype([("hash", "<u8"), ("length", "<i8")])


def was_killed_in_commit(prefix: Path) -> bool:
    """Return whether a writer was killed while it renamed its files to `prefix`."""
    folder = Path(f"{prefix}.partial")
    has_new_index = (folder / _OWNER_MARKER).is_file() and (folder / "index").is_file()
    return has_new_index and not os.path.lexists(f"{prefix}.idx")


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
        for start in range(0, len(values), BLOCK_VALUES):
            block = values[start : start + BLOCK_VALUES]
            self._spools["values"].write(np.ascontiguousarray(block, self._dtype).data)

    def add_lengths(self, lengths: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Append whole documents to the index.

        `lengths` has the tokens of each sequence, and `counts` the sequences of each document.
        Without `counts`, each sequence is a document.
        """
        if counts is None:
            counts = np.ones_like(lengths)
        earlier_sequences = self._spools["lengths"].tell() // INT32_BYTES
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
        for block in read_array_blocks(self.folder / "hashes", _HASH_RECORD, count=count):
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
            sequences=sizes["lengths"] // INT32_BYTES, documents=sizes["ends"] // INT64_BYTES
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
        path = self.folder / "index"
        with path.open("wb") as index:
            index.write(IndexHeader(self._dtype, sequences, documents).to_bytes())
            for lengths in read_array_blocks(self.folder / "lengths", "<i4", count=sequences):
                index.write(lengths.data)

            earlier_tokens = 0
            for lengths in read_array_blocks(self.folder / "lengths", "<i4", count=sequences):
                end_tokens = earlier_tokens + np.cumsum(lengths, dtype="<i8")
                byte_offsets = (end_tokens - lengths) * self._dtype.itemsize
                index.write(byte_offsets.data)
                earlier_tokens = end_tokens[-1]

            index.write(bytes(INT64_BYTES))  # the document index begins with 0
            for document_ends in read_array_blocks(self.folder / "ends", "<i8", count=documents):
                index.write(document_ends.data)
            if self.has_conversations:
                index.write(CONVERSATIONS_MARK)
            _sync(index)
        return path

    def _write_error(self, error: OSError) -> UserError:
        advice = "Make room, or choose another place"
        if self.keeps_progress:
            advice += f". The same command goes on from what {self.folder} holds"
        return UserError(
            f"Cannot write {self._prefix}.bin and .idx: {io_error_cause(error)}. {advice}."
        )


def _sync(file: BinaryIO) -> None:
    """Return once all that was written to the file is on the disk."""
    file.flush()
    os.fsync(file.fileno())
