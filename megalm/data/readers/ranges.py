"""Dividing the input into byte ranges, and reading their records.

Several preprocessing jobs can share one input, each with its own shard: a list of byte ranges. A
job that resumes skips the ranges that it has finished. A record is one entry of a file, such as a
JSON line, and a bad one is a `Reject`. A text unit says what a record is in plain text.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any, BinaryIO, NamedTuple

from megalm.data.readers import formats, text_units
from megalm.data.readers.input_files import InputFile, explain_read_errors
from megalm.data.readers.lines import open_text
from megalm.data.readers.record import FileError, ReadOptions, Record, Reject
from megalm.errors import UserError

_RANGE_BYTES = 1 << 28  # a longer range is divided, if its file can be read from the middle
_BLOCK_BYTES = 1 << 20
_KNOWN_EXTENSIONS = ".jsonl, .json, .txt, .csv, .tsv, .smi, .parquet, .arrow, .mds or .conll"


@dataclass(frozen=True)
class ByteRange:
    """The bytes of a file from `start` up to `stop`, which stand for some of its records.

    In a file that can be read from the middle, those are the lines or paragraphs that begin in the
    range. In any other, they are the same fraction of the records as the range is of the bytes.
    """

    file: InputFile
    start: int
    stop: int
    text_unit: str  # as it was detected for the whole file

    @property
    def is_whole_file(self) -> bool:
        return self.start == 0 and self.stop == _nominal_size(self.file)


class ReadPosition(NamedTuple):
    """How far a `RecordReader` has come."""

    range_index: int = 0
    records_read: int = 0  # of that range


def split_into_ranges(
    files: Sequence[InputFile], options: ReadOptions, shard: tuple[int, int] = (0, 1)
) -> list[ByteRange]:
    """Return the byte ranges of one shard of the files.

    `shard` is (this shard's index, the number of shards). The files are laid end to end and divided
    into equal lengths, so the shards, in order, have all records in the order of the input.
    """
    if options.text_unit == text_units.AUTO and _is_one_document_per_file(files, options):
        options = replace(options, text_unit="file")
    shard_index, shard_count = shard
    total_bytes = sum(map(_nominal_size, files))
    shard_start = total_bytes * shard_index // shard_count
    shard_stop = total_bytes * (shard_index + 1) // shard_count

    ranges = []
    file_offset = 0
    for file in files:
        size = _nominal_size(file)
        start = max(shard_start - file_offset, 0)
        stop = min(shard_stop - file_offset, size)
        if start < stop:
            ranges += _split_file(file, start, stop, options)
        file_offset += size
    return ranges


def _nominal_size(file: InputFile) -> int:
    """Return the file's bytes, or 1 for a size of 0, which a server may report for any file."""
    return max(file.size, 1)


def _split_file(file: InputFile, start: int, stop: int, options: ReadOptions) -> list[ByteRange]:
    """Return the file's bytes from `start` to `stop`, in short ranges if the format allows it."""
    options = replace(options, text_unit=_resolve_text_unit(file, options))
    edges = [start, stop]
    if stop - start > _RANGE_BYTES and _is_seekable(file, _resolve_options(file, options)):
        edges = [*range(start, stop, _RANGE_BYTES), stop]
    return [ByteRange(file, begin, end, options.text_unit) for begin, end in pairwise(edges)]


class RecordReader:
    """The reader of the records in some byte ranges, which knows how far it has come."""

    def __init__(self, ranges: Sequence[ByteRange], options: ReadOptions) -> None:
        self._ranges = ranges
        self._options = options
        self.range_index = 0
        self._records_read = 0  # of the current range
        self._raw_file: BinaryIO | None = None  # the file being read, before decompression
        # For each file, the offset up to which lines have been counted, and their count.
        self._line_counts: dict[InputFile, tuple[int, int]] = {}
        # It gives a reject of the current range its file and its line, and can be kept for later.
        self.locate: Callable[[Reject], Reject] = lambda reject: reject

    @property
    def position(self) -> ReadPosition:
        """The position after the last record that `records` has yielded."""
        return ReadPosition(self.range_index, self._records_read)

    def records(self, position: tuple[int, int] = (0, 0)) -> Iterator[Record]:
        """Yield the records that follow `position`, which is an earlier reader's `position`."""
        first_range, skipped = position
        self.range_index = first_range
        self._records_read = skipped
        for range_index in range(first_range, len(self._ranges)):
            records = islice(self._read_range(self._ranges[range_index]), skipped, None)
            for records_read, record in enumerate(records, start=skipped + 1):
                self.range_index = range_index
                self._records_read = records_read
                yield record
            skipped = 0

    def share_done(self) -> float:
        """Return the fraction of the ranges' bytes that has been read.

        Before any file has been opened, the result is 1.
        """
        if self._raw_file is None:
            return 1.0
        sizes = [byte_range.stop - byte_range.start for byte_range in self._ranges]
        current_size = sizes[self.range_index]
        if self._raw_file.closed:
            current_bytes = current_size
        else:
            offset = self._raw_file.tell() - self._ranges[self.range_index].start
            current_bytes = min(max(offset, 0), current_size)
        return (sum(sizes[: self.range_index]) + current_bytes) / sum(sizes)

    def _read_range(self, byte_range: ByteRange) -> Iterator[Record]:
        """Yield the records of one range."""
        file = byte_range.file
        options = _resolve_options(file, replace(self._options, text_unit=byte_range.text_unit))
        assert options.format is not None
        read_records = formats.READERS[options.format]

        should_seek = not byte_range.is_whole_file and _is_seekable(file, options)
        first_record = 0
        stop_record = None
        if not byte_range.is_whole_file and not should_seek:
            # The file is read twice: first to count its records, and then to take a share of them.
            with _open_file(file, options) as raw_file:
                count = sum(1 for _ in read_records(_decompress(raw_file, file), options))
            first_record = count * byte_range.start // file.size
            stop_record = count * byte_range.stop // file.size

        with _open_file(file, options) as raw_file:
            self._raw_file = raw_file
            stream = _decompress(raw_file, file)
            offset = 0
            if should_seek:
                offset, stream = _seek_range(stream, byte_range, options)
            self.locate = partial(self._locate_reject, file=file, offset=offset)
            for record in islice(read_records(stream, options), first_record, stop_record):
                yield self.locate(record) if isinstance(record, Reject) else record

    def _locate_reject(self, reject: Reject, file: InputFile, offset: int) -> Reject:
        """Return the reject with its file's name, and its line number in the whole file.

        The reader numbered its lines from the byte `offset`. If the file's format was only assumed
        to be JSONL, that is added to the reject's cause.
        """
        cause = reject.cause
        if _declared_format(file, self._options) is None:
            cause += f". It was read as JSONL, as its name does not end in {_KNOWN_EXTENSIONS}"
        number = self._count_lines_before(file, offset) + reject.number
        return replace(reject, file=file.name, number=number, cause=cause)

    def _count_lines_before(self, file: InputFile, offset: int) -> int:
        """Return the lines before a byte offset. This is slow, and only done for a bad record."""
        counted_until, lines = self._line_counts.get(file, (0, 0))
        if counted_until > offset:  # a record of an earlier range was refused after it was read
            counted_until, lines = 0, 0
        if counted_until < offset:
            with file.open() as raw_file:
                raw_file.seek(counted_until)
                for block_offset in range(counted_until, offset, _BLOCK_BYTES):
                    block = raw_file.read(min(_BLOCK_BYTES, offset - block_offset))
                    lines += block.count(b"\n")
            self._line_counts[file] = (offset, lines)
        return lines


# Opening a file and detecting how to read it


def read_head(
    file: InputFile, options: ReadOptions, characters: int = text_units.HEAD_CHARACTERS
) -> str:
    """Return the first characters of a file, decompressed and decoded."""
    with _open_file(file, options) as raw_file:
        return open_text(_decompress(raw_file, file), options).read(characters)


@contextmanager
def _open_file(file: InputFile, options: ReadOptions) -> Iterator[BinaryIO]:
    """Open the file's raw bytes, and turn a fault in reading them into a `UserError`."""
    with explain_read_errors(file.name, "the input"), file.open() as raw_file:
        try:
            yield raw_file
        except FileError as error:
            raise UserError(f"{file.name}{error}.") from None
        except UnicodeError:
            raise UserError(f"{file.name}: {options.undecodable_cause}.") from None
        except formats.DECOMPRESSION_ERRORS as error:
            raise UserError(f"{file.name} is damaged or cut short ({error}).") from None


def _path_without_query(file: InputFile) -> str:
    """Return the file's path without a URL's query, so that it ends in the file's extension."""
    return file.path if file.is_local else file.path.partition("?")[0]


def _decompress(raw_file: BinaryIO, file: InputFile) -> BinaryIO:
    return formats.decompressed(raw_file, _path_without_query(file))


def _declared_format(file: InputFile, options: ReadOptions) -> str | None:
    """Return the format that the options or else the file's name give, or None."""
    if options.format:
        return options.format
    return formats.format_from_name(_path_without_query(file))


def _resolve_options(file: InputFile, options: ReadOptions) -> ReadOptions:
    """Return the options with the file's format filled in."""
    return formats.resolve_options(
        options, _path_without_query(file), partial(read_head, file, options)
    )


def _is_one_document_per_file(files: Sequence[InputFile], options: ReadOptions) -> bool:
    """Return whether the files are plain text, and each looks like a single document."""
    if any(_declared_format(file, options) != "text" for file in files):
        return False
    extensions = {formats.split_extensions(_path_without_query(file)).format for file in files}
    return text_units.is_one_document_per_file(
        sizes=[file.size for file in files],
        read_head=lambda index: read_head(files[index], options),
        is_markdown=extensions == {".md"},
    )


def _resolve_text_unit(file: InputFile, options: ReadOptions) -> str:
    """Return the options' text unit, or the detected one if that is `auto` for plain text.

    Raise `UserError` if the text leaves the unit in doubt.
    """
    if options.text_unit != text_units.AUTO or _declared_format(file, options) != "text":
        return options.text_unit
    if _resolve_options(file, options).format != "text":  # a .txt file may hold JSONL or a table
        return options.text_unit
    try:
        return text_units.detect_text_unit(read_head(file, options))
    except FileError as error:
        raise UserError(f"{file.name}{error}.") from None


# Reading a file from the middle


def can_seek(byte_range: ByteRange, options: ReadOptions) -> bool:
    """Return whether a part of this range can be read without reading its file from the start."""
    options = replace(options, text_unit=byte_range.text_unit)
    return _is_seekable(byte_range.file, _resolve_options(byte_range.file, options))


def _is_seekable(file: InputFile, options: ReadOptions) -> bool:
    """Return whether the file's next record can be found from any byte.

    `options` must have the file's format and text unit filled in.
    """
    is_compressed = bool(formats.split_extensions(file.path).compression)
    if is_compressed or not file.is_local or options.encoding != "utf-8":
        return False
    if options.format == "text":
        return options.text_unit in ("line", "paragraph", "sentences")
    return options.format == "jsonl"


def _seek_range(
    stream: BinaryIO, byte_range: ByteRange, options: ReadOptions
) -> tuple[int, BinaryIO]:
    """Return the offset of the range's first record, and a stream of just the range's records."""
    is_line_per_record = options.format == "jsonl" or options.text_unit == "line"
    next_record_offset = _next_line_offset if is_line_per_record else _next_paragraph_offset
    stop = next_record_offset(stream, byte_range.stop)
    start = next_record_offset(stream, byte_range.start)
    stream.seek(start)
    return start, io.BufferedReader(_LimitedStream(stream, stop - start), _BLOCK_BYTES)


def _next_line_offset(stream: BinaryIO, offset: int) -> int:
    """Return the offset of the first line that begins at or after `offset`.

    The stream is left at that line, but it is not moved if `offset` is 0.
    """
    if offset == 0:
        return 0
    stream.seek(offset - 1)
    while block := stream.readline(_BLOCK_BYTES):
        if block.endswith(b"\n"):
            break
    return stream.tell()


def _next_paragraph_offset(stream: BinaryIO, offset: int) -> int:
    """Return the end of the first blank line that begins at or after `offset`.

    An `offset` of 0 is returned as it is, since the file's first paragraph needs no blank line.
    """
    if _next_line_offset(stream, offset) == 0:
        return 0
    begins_a_line = True  # a long line is read in several blocks
    while block := stream.readline(_BLOCK_BYTES):
        ends_a_line = block.endswith(b"\n")
        if begins_a_line and ends_a_line and block.isspace():
            break
        begins_a_line = ends_a_line
    return stream.tell()


class _LimitedStream(io.RawIOBase):
    """A stream of only the next `size` bytes of another stream."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self._bytes_left = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), self._bytes_left))
        buffer[: len(data)] = data
        self._bytes_left -= len(data)
        return len(data)
