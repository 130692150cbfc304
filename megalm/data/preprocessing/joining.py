"""Copying the documents of several datasets into one, in a job that can be killed and resumed."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megalm.data.cache import digest
from megalm.data.indexed.bin_idx import BinIdxReader, rejects_file
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.blocks import DocumentBlock, read_blocks
from megalm.data.indexed.duplicates import HashedBlock
from megalm.data.indexed.guarded_file import GuardedFile
from megalm.data.indexed.statistics import DatasetStatistics
from megalm.data.preprocessing.cleaning import Cleaner, Cleaning
from megalm.errors import UserError

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 2.0


class Joiner:
    """One try at joining datasets. Their hashes leave out `ignored_ids`.

    The saved progress is a JSON object with these keys:

    - `documents_read`: of all inputs, end to end
    - `tally`: the `DatasetStatistics` so far
    - `made_of`: the digest of the settings and of the input files' identities
    """

    def __init__(
        self, readers: Sequence[BinIdxReader], cleaning: Cleaning, ignored_ids: list[int]
    ) -> None:
        self._readers = readers
        self._cleaning = cleaning
        self._ignored_ids = ignored_ids
        files = [
            GuardedFile(Path(f"{reader.prefix}{suffix}")).identity
            for reader in readers
            for suffix in (".bin", ".idx")
        ]
        self._made_of = digest([files, asdict(cleaning), ignored_ids])
        self._statistics = DatasetStatistics()
        self._documents_read = 0

    def can_resume(self, progress: dict[str, Any]) -> bool:
        return progress["made_of"] == self._made_of

    def run(self, writer: BinIdxWriter) -> DatasetStatistics:
        """Write all remaining documents and then all rejects, and return the counts.

        Raise `UserError` if no document is long enough.
        """
        self._restore_progress(writer)
        cleaner = Cleaner(self._cleaning, writer, self._statistics)
        last_save_time = time.monotonic()
        documents_before = 0
        for reader in self._readers:
            for block in read_blocks(reader, self._documents_read - documents_before):
                self._write_block(writer, cleaner, block, reader.has_conversations)
                if time.monotonic() - last_save_time >= _SECONDS_BETWEEN_SAVES:
                    self._save_progress(writer)
                    last_save_time = time.monotonic()
            documents_before += reader.documents

        if self._statistics.removed_short and not self._statistics.documents:
            writer.keeps_progress = False
            raise UserError("The datasets hold no document as long as --min-tokens asks.")
        cleaner.finish()
        for reader in self._readers:
            _copy_rejects(reader.prefix, writer)
        return self._statistics

    def _write_block(
        self, writer: BinIdxWriter, cleaner: Cleaner, block: DocumentBlock, has_conversations: bool
    ) -> None:
        hashed = HashedBlock(block.hash(self._ignored_ids), block.document_lengths)
        verdicts = cleaner.judge(hashed)
        cleaner.record(hashed, verdicts, block.documents)
        kept = block.select(verdicts.is_kept)
        writer.add_values(kept.values)
        writer.add_lengths(kept.sequence_lengths, kept.sequence_counts)
        self._statistics.add(kept.sequence_lengths, kept.sequence_counts, has_conversations)
        self._documents_read += block.documents

    def _save_progress(self, writer: BinIdxWriter) -> None:
        progress = {
            "documents_read": self._documents_read,
            "tally": self._statistics.state_dict(),
            "made_of": self._made_of,
        }
        writer.save(progress)
        writer.keeps_progress = True

    def _restore_progress(self, writer: BinIdxWriter) -> None:
        if writer.note is not None:
            writer.keeps_progress = True
            self._statistics = DatasetStatistics.from_state_dict(writer.note["tally"])
            self._documents_read = writer.note["documents_read"]
            log.info("Resuming after %s documents", f"{self._documents_read:,}")


def _copy_rejects(prefix: Path, writer: BinIdxWriter) -> None:
    rejects = rejects_file(prefix)
    if rejects.exists():
        with rejects.open("rb") as lines:
            for line in lines:
                writer.add_reject(line)
