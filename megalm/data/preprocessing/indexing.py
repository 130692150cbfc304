"""Tokenizing raw files into an indexed dataset, in a job that can be killed and resumed.

The input is read as a list of byte ranges of its files. Each record in them gives a document, or a
`Reject` if it is bad. The sidecar is a JSON file beside the dataset, which records how it was made.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megalm.data.cache import digest
from megalm.data.indexed.bin_idx import BinIdxReader, rejects_file
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.duplicates import HashedBlock
from megalm.data.indexed.hashes import framing_ids
from megalm.data.indexed.sidecar import InputRange, RecordedTokenizer, Sidecar, join_adjacent
from megalm.data.indexed.statistics import DatasetStatistics
from megalm.data.preprocessing.batches import BatchInfo, read_batches
from megalm.data.preprocessing.chat_template import template_digest
from megalm.data.preprocessing.cleaning import Cleaner, Cleaning
from megalm.data.preprocessing.document_encoder import (
    DocumentEncoder,
    EncodedBatch,
    IndexOptions,
    encode_batches,
)
from megalm.data.preprocessing.sentences import language_warning
from megalm.data.readers.input_files import InputFile, explain_read_errors
from megalm.data.readers.ranges import ReadPosition, RecordReader, split_into_ranges
from megalm.data.readers.record import Document, ReadOptions, Reject
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.progress import ProgressDisplay
from megalm.urls import without_secrets

log = logging.getLogger(__name__)

_RULES_VERSION = 3  # raise it when the same files and settings come to give other documents

_SECONDS_BETWEEN_SAVES = 2.0
_SECONDS_WORTH_KEEPING = 60.0  # when an error ends a job, its work is kept if it took this long
_MAX_DEFAULT_WORKERS = 32  # one process reads for them all, and cannot feed more
_SUSPECT_UNKNOWN_SHARE = 0.05  # a larger share of unknown tokens is warned of
_FILE_DIGEST_BYTES = 1 << 16  # a sidecar knows an input file by its size and this many first bytes


@dataclass(frozen=True)
class IndexJob:
    """The description of one indexed dataset that is to be made from raw files."""

    name: str  # what messages call the input
    files: Sequence[InputFile]
    tokenizer: Tokenizer
    options: IndexOptions = field(default_factory=IndexOptions)
    reading: ReadOptions = field(default_factory=ReadOptions)
    # Which of `reading.keys` is indexed. A record that is bad for any key is bad for all, so that
    # the datasets of several keys stay in step.
    key_index: int = 0
    skip_bad: bool = False  # whether a bad record is written to the rejects, or ends the job
    shard: tuple[int, int] = (0, 1)  # this job's index, and how many jobs share the input
    max_tokens: int | None = None  # the job ends with the document that reaches this
    cleaning: Cleaning = field(default_factory=Cleaning)
    workers: int | None = None  # by default, one for each core
    # A digest of the input's names. Only a command with the same one may overwrite the dataset.
    origin: str | None = None
    bare_sentences: bool = False  # sentences get no leading space, as in the first release
    # If this is set, a conversation ends the job. It is the message of that error.
    conversation_obstacle: str | None = None

    def settings(self) -> list[object]:
        """Return all that decides the output, other than the files. It is part of cache keys."""
        settings: list[object] = [
            _RULES_VERSION,
            *self.tokenizer.cache_key(),
            asdict(self.options),
            asdict(self.reading),
            self.key_index,
            self.max_tokens,
        ]
        if self.bare_sentences:
            settings.append("bare sentences")
        if self.cleaning.is_on:
            settings.append(asdict(self.cleaning))
        return settings


def write_index(
    job: IndexJob, prefix: Path, on_estimate: Callable[[float], None] = lambda _: None
) -> DatasetStatistics:
    """Write the job's .bin and .idx files, its sidecar and any rejects, and return its counts.

    A failure leaves none of these files, but the work so far may stay in `PREFIX.partial`. The work
    of an earlier try is continued if it is still valid. `on_estimate` is called after the first
    batch with an estimate of all tokens, unless that batch reaches `max_tokens`.
    """
    if job.options.sentence_language:
        warning = language_warning(job.options.sentence_language)
        if warning:
            log.warning("%s", warning)
    indexer = _Indexer(job)
    with BinIdxWriter(prefix, indexer.encoder.dtype, indexer.can_resume) as writer:
        try:
            statistics = indexer.run(writer, on_estimate)
            inputs = join_adjacent(indexer.input_ranges())
        except (UserError, OSError):
            if indexer.elapsed_seconds <= _SECONDS_WORTH_KEEPING:
                writer.keeps_progress = False
            if writer.keeps_progress:
                log.info("The work so far is kept in %s, for the next try.", writer.folder)
            raise
        sidecar = _make_sidecar(job, statistics, inputs, indexer.has_read_conversations)
        writer.has_conversations = statistics.conversations > 0
        writer.commit(sidecar.as_companion_file(prefix))
    statistics.read_texts(BinIdxReader(prefix), job.tokenizer)
    return statistics


def warn_of_lost_text(name: str, prefix: Path, counts: dict[str, Any]) -> None:
    """Warn if a dataset's `counts` show skipped records, or a large share of unknown tokens."""
    name = without_secrets(name)
    rejected = counts["rejected"]
    if rejected:
        log.warning("%s: %d bad record(s) skipped; see %s", name, rejected, rejects_file(prefix))
    if counts["unknown_tokens"]:  # None if they were not counted
        share = counts["unknown_tokens"] / max(counts["tokens"], 1)
        if share > _SUSPECT_UNKNOWN_SHARE:
            log.warning("%s: %.0f%% of the tokens are unknown to the tokenizer.", name, 100 * share)


class _Indexer:
    """One try at an `IndexJob`: it reads batches, has them encoded, writes them and saves progress.

    The saved progress is a JSON object with these keys:

    - `position`: the `ReadPosition` from which to go on
    - `seconds`: the time spent in all tries
    - `tally`: the `DatasetStatistics` so far
    - `made_of`: the digest of the settings and of the input that has been read
    - `used`: the indexes of the byte ranges that gave a document
    - `template`: the chat template's digest, once a conversation has been read
    """

    def __init__(self, job: IndexJob) -> None:
        self._job = job
        self._settings = job.settings()
        self._ranges = split_into_ranges(job.files, job.reading, job.shard)
        self.encoder = DocumentEncoder(job.tokenizer, job.options, job.bare_sentences)
        self._statistics = DatasetStatistics(unknown_tokens=0)
        self._tokens_written = 0
        self._used_ranges: set[int] = set()
        self._first_reject: Reject | None = None
        self.has_read_conversations = False
        self._start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """The time spent on the job, including that of the tries that it resumes."""
        return time.monotonic() - self._start_time

    def run(self, writer: BinIdxWriter, on_estimate: Callable[[float], None]) -> DatasetStatistics:
        """Write all remaining documents to `writer`, and return the whole dataset's counts.

        Stop early at `max_tokens`. Raise `UserError` for a bad record that is not to be skipped,
        and for an input without text unless this job is one shard of several.
        """
        job = self._job
        position = self._restore_progress(writer)
        cleaner = Cleaner(job.cleaning, writer, self._statistics)
        workers = job.workers
        if not workers:
            workers = min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKERS)
        batches = encode_batches(self.encoder, self._read_batches(position), workers)

        last_save_seconds = self.elapsed_seconds
        documents = self._statistics.documents
        with closing(batches), closing(ProgressDisplay(1)) as display:
            for index, (info, encoded) in enumerate(batches):
                documents += encoded.documents
                self._write_batch(writer, cleaner, info, encoded)
                if job.max_tokens and self._tokens_written >= job.max_tokens:
                    log.info("Stopping, as --max-tokens is reached.")
                    break
                if index == 0 and info.share_done:
                    on_estimate(self._tokens_written / info.share_done)
                self._show_progress(display, info.share_done, documents)
                if self.elapsed_seconds - last_save_seconds >= _SECONDS_BETWEEN_SAVES:
                    self._save_progress(writer, info.end_position)
                    last_save_seconds = self.elapsed_seconds

        _, shard_count = job.shard
        if self._tokens_written == 0 and shard_count == 1:  # one shard of several may be empty
            hint = f" The first bad record: {self._first_reject}." if self._first_reject else ""
            if self._statistics.removed_short:
                raise UserError(f"{job.name} holds no document as long as --min-tokens asks.")
            raise UserError(f"{job.name} holds no text.{hint}")
        cleaner.finish()
        return self._statistics

    def input_ranges(self) -> Iterator[InputRange]:
        """Yield the ranges of input that the dataset holds, for its sidecar.

        A file that gave no document is left out, and so is a range that `max_tokens` did not reach.
        """
        job = self._job
        ranges = self._ranges
        if job.max_tokens:
            ranges = ranges[: max(self._used_ranges, default=-1) + 1]
        key = job.reading.keys[job.key_index]
        for index, byte_range in enumerate(ranges):
            if byte_range.is_whole_file and index not in self._used_ranges:
                continue
            file = byte_range.file
            with explain_read_errors(file.name, "the input"), file.open() as stream:
                file_digest = digest([file.size, stream.read(_FILE_DIGEST_BYTES).hex()])
            yield InputRange(file_digest, key, byte_range.start, byte_range.stop)

    def _read_batches(self, position: ReadPosition) -> Iterator[tuple[BatchInfo, list[Document]]]:
        """Yield the batches after `position`, or raise `UserError` for an unwanted conversation."""
        job = self._job
        reader = RecordReader(self._ranges, job.reading)
        batches = read_batches(reader, position, job.key_index, job.options, job.skip_bad)
        for info, documents in batches:
            if info.conversations and job.conversation_obstacle:
                raise UserError(job.conversation_obstacle)
            yield info, documents

    def _write_batch(
        self, writer: BinIdxWriter, cleaner: Cleaner, info: BatchInfo, encoded: EncodedBatch
    ) -> None:
        """Write and count a batch, up to the document that reaches `max_tokens`.

        What follows that document counts as unread, so a bad record there is no error.
        """
        self.has_read_conversations |= bool(info.conversations)
        rejects = info.all_rejects(encoded.refusals)
        is_good = np.ones(encoded.documents, bool)
        is_good[list(encoded.refusals)] = False
        encoded = encoded.select(is_good)
        hashed = HashedBlock(encoded.hashes, encoded.document_lengths)
        verdicts = cleaner.judge(hashed)
        is_kept = verdicts.is_kept

        records_read = len(is_good)  # of those that gave the batch a document
        if self._job.max_tokens:
            tokens_wanted = self._job.max_tokens - self._tokens_written
            last_document = int(np.cumsum(hashed.lengths * is_kept).searchsorted(tokens_wanted))
            if last_document < encoded.documents:
                is_kept[last_document + 1 :] = False
                records_read = int(np.flatnonzero(is_good)[last_document]) + 1
                rejects = [(before, reject) for before, reject in rejects if before < records_read]

        self._write_rejects(writer, [reject for _, reject in rejects])
        cleaner.record(hashed, verdicts, count=int(is_good[:records_read].sum()))
        encoded = encoded.select(is_kept)
        writer.add_values(encoded.values)
        writer.add_lengths(encoded.sequence_lengths, encoded.sequence_counts)
        self._count_batch(encoded)
        for range_index, first_document in info.first_document_by_range.items():
            if first_document < records_read:
                self._used_ranges.add(range_index)

    def _write_rejects(self, writer: BinIdxWriter, rejects: list[Reject]) -> None:
        """Write and count bad records, or raise `UserError` if they are not to be skipped."""
        for reject in rejects:
            if not self._job.skip_bad:
                raise UserError(
                    f"{reject}. Mend it, or pass over bad records with --on-error skip "
                    "(in a config, data.on_error)."
                )
            writer.add_reject(reject.to_json_line())
            if self._first_reject is None:
                self._first_reject = reject
        self._statistics.rejected += len(rejects)

    def _count_batch(self, encoded: EncodedBatch) -> None:
        """Add a written batch to the statistics."""
        statistics = self._statistics
        statistics.add(
            encoded.sequence_lengths, encoded.sequence_counts, self.has_read_conversations
        )
        statistics.unplaced_characters += int(encoded.dropped_characters.sum())
        # An unknown token that the text itself wrote out has lost nothing.
        unknown = self._job.tokenizer.count_unknown(encoded.values)
        unknown -= int(encoded.literal_unknowns.sum())
        assert statistics.unknown_tokens is not None
        statistics.unknown_tokens += max(unknown, 0)
        self._tokens_written += len(encoded.values)

    def _show_progress(self, display: ProgressDisplay, share_read: float, documents: int) -> None:
        """Show the share of the input that is read, or that of `max_tokens` if it is larger."""
        share = share_read
        if self._job.max_tokens:
            share = max(share, self._tokens_written / self._job.max_tokens)
        counts = f"{documents:,} documents, {self._tokens_written:,} tokens"
        display.show(share, f"  {share:.0%} | {counts}")

    # Saving and resuming

    def can_resume(self, progress: dict[str, Any]) -> bool:
        """Return whether an earlier try's saved progress is what this job would have written.

        Only the input that was read must be unchanged. Later files may have been mended since.
        """
        if progress["tally"]["rejected"] and not self._job.skip_bad:
            return False
        if progress.get("template") not in (None, template_digest(self._job.tokenizer)):
            return False
        position = ReadPosition(*progress["position"])
        return progress["made_of"] == self._digest_up_to(position)

    def _save_progress(self, writer: BinIdxWriter, position: ReadPosition) -> None:
        progress = {
            "position": position,
            "seconds": self.elapsed_seconds,
            "tally": self._statistics.state_dict(),
            "made_of": self._digest_up_to(position),
            "used": sorted(self._used_ranges),
        }
        if self.has_read_conversations:
            progress["template"] = template_digest(self._job.tokenizer)
        writer.save(progress)
        writer.keeps_progress = True

    def _restore_progress(self, writer: BinIdxWriter) -> ReadPosition:
        """Take over the progress that `writer` resumes, if any, and return where to read on."""
        progress = writer.note
        if progress is None:
            return ReadPosition()
        writer.keeps_progress = True
        self._statistics = DatasetStatistics.from_state_dict(progress["tally"])
        self._tokens_written = self._statistics.tokens
        self._used_ranges = set(progress.get("used", ()))
        self.has_read_conversations = "template" in progress
        self._start_time -= progress["seconds"]
        log.info("Resuming after %s documents", f"{self._statistics.documents:,}")
        return ReadPosition(*progress["position"])

    def _digest_up_to(self, position: ReadPosition) -> str:
        """Return a digest of the settings, and of the byte ranges up to that of `position`."""
        ranges_read = [
            [byte_range.file.identity, byte_range.start, byte_range.stop, byte_range.text_unit]
            for byte_range in self._ranges[: position.range_index + 1]
        ]
        return digest([self._settings, ranges_read])


def _make_sidecar(
    job: IndexJob,
    statistics: DatasetStatistics,
    inputs: tuple[InputRange, ...],
    used_template: bool,
) -> Sidecar:
    """Return the record of how a dataset was made."""
    shard_index, shard_count = job.shard
    shard: dict[str, Any] | None = None
    if shard_count > 1:
        # By these digests, merging knows which datasets are shards of one input, made alike.
        shard = {
            "index": shard_index,
            "count": shard_count,
            "input": digest([[Path(file.path).name, file.size] for file in job.files]),
            "settings": digest([asdict(job.reading), job.key_index, asdict(job.options)]),
        }
        if job.cleaning.is_on:
            shard["cleaning"] = asdict(job.cleaning)
    return Sidecar(
        tokenizer=RecordedTokenizer.from_tokenizer(job.tokenizer),
        options=asdict(job.options),
        counts=statistics.counts(),
        shard=shard,
        origin=job.origin,
        inputs=inputs,
        chat_template=template_digest(job.tokenizer) if used_template else None,
        framing_ids=tuple(framing_ids(job.tokenizer)),
        end_id=job.tokenizer.special.get("eos") if job.options.append_eod else None,
    )
