"""Reading a part of some raw text: its beginning, or windows from random places."""

import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from megalm.data.readers.formats import format_from_name
from megalm.data.readers.input_files import InputFile, explain_read_errors
from megalm.data.readers.ranges import ByteRange, RecordReader, can_seek
from megalm.data.readers.record import ReadOptions, Reject
from megalm.errors import UserError
from megalm.plan.renderer import Renderer

_WINDOW_BYTES = 1 << 16  # of a file that can be read from the middle
_HEAD_SHARE = 1 / 8  # of a sample, that any other file among many may fill
_MAX_BUFFERED_CHARACTERS = 1 << 25  # the most that a reader is expected to have read ahead


class TextSample(NamedTuple):
    """The documents of some windows of raw text."""

    windows: dict[int, list[str]]  # by their numbers in the input, in the order of reading
    share: float  # how much of the input they are, from 0 to 1

    @property
    def texts(self) -> list[str]:
        """All documents, in the order of the input."""
        return [text for number in sorted(self.windows) for text in self.windows[number]]


def sample_text(
    ranges: Sequence[ByteRange],
    options: ReadOptions,
    to_text: Renderer,
    max_characters: float,
    max_documents: float,
    skips_bad_records: bool = True,
) -> TextSample:
    """Read windows in a random order, which is the same at each call, until a limit is reached.

    Without `skips_bad_records`, raise `UserError` if a file begins with a bad record.
    """
    starts_by_range = [_window_starts(byte_range, options) for byte_range in ranges]
    first_numbers = [0, *accumulate(map(len, starts_by_range))]
    window_count = first_numbers[-1]
    # A file that must be read from its start may fill the sample only if there are few others.
    max_window_characters = max_characters * max(_HEAD_SHARE, 1 / max(window_count, 1))
    windows = {}
    bytes_read = 0.0
    characters_read = 0
    documents_read = 0
    for number in _shuffled_numbers(window_count):
        index = bisect_right(first_numbers, number) - 1
        starts = starts_by_range[index]
        start = starts[number - first_numbers[index]]
        window = replace(
            ranges[index], start=start, stop=min(start + starts.step, ranges[index].stop)
        )
        if not skips_bad_records:
            _check_first_record(window, options)
        texts, share = read_first_texts([window], options, max_window_characters, to_text)
        windows[number] = texts
        characters = sum(map(len, texts))
        # Where a reader cannot tell how far it has come, a character is taken to be a byte.
        window_bytes = window.stop - window.start
        bytes_read += share * window_bytes if share else min(characters, window_bytes)
        characters_read += characters
        documents_read += len(texts)
        if characters_read >= max_characters or documents_read >= max_documents:
            break
    total_bytes = sum(byte_range.stop - byte_range.start for byte_range in ranges)
    return TextSample(windows, bytes_read / total_bytes if total_bytes else 1)


def _window_starts(byte_range: ByteRange, options: ReadOptions) -> range:
    """Return the first byte of each window. A range that must be read in order is one window."""
    size = max(byte_range.stop - byte_range.start, 1)
    is_divided = size > _WINDOW_BYTES and can_seek(byte_range, options)
    return range(byte_range.start, byte_range.start + size, _WINDOW_BYTES if is_divided else size)


def _shuffled_numbers(count: int) -> Iterator[int]:
    """Yield the numbers below `count` in a random order. Memory grows only with those yielded."""
    rng = random.Random(0)
    drawn: set[int] = set()
    while len(drawn) < count:
        number = rng.randrange(count)
        if number not in drawn:
            drawn.add(number)
            yield number


def _check_first_record(place: ByteRange, options: ReadOptions) -> None:
    """Raise `UserError` if a file begins with a bad record, as it does under a wrong text key."""
    if place.start > 0:
        return
    record = next(RecordReader([place], options).records(), None)
    if isinstance(record, Reject):
        raise UserError(f"{record}. Mend it, or pass over bad records with data.on_error=skip.")


def read_first_texts(
    ranges: Sequence[ByteRange],
    options: ReadOptions,
    max_characters: float,
    to_text: Renderer,
) -> tuple[list[str], float]:
    """Return the ranges' first documents, and their share of the ranges, or 0 if unknown."""
    files = list(dict.fromkeys(byte_range.file for byte_range in ranges))
    reader = RecordReader(ranges, options)
    unread_texts = (
        to_text(record[0]) for record in reader.records() if not isinstance(record, Reject)
    )
    texts = []
    characters = 0
    for text in unread_texts:
        texts.append(text)
        characters += len(text)
        if characters >= max_characters:
            if format_from_name(files[0].path) == "parquet":
                return texts, min(len(texts) / _estimate_parquet_rows(files), 1)
            return texts, _estimate_share_read(reader, unread_texts, characters)
    return texts, 1.0


def _estimate_share_read(
    reader: RecordReader, unread_texts: Iterator[str], characters: int
) -> float:
    """Return what share of the source the `characters` read so far are, or 0 if it is not known.

    The reader's position in the files is ahead of its records, by what it has buffered. So this
    counts the characters that follow, until the reader next moves on in the files.
    """
    share_with_buffer = reader.share_done()
    buffered = 0
    for text in unread_texts:
        if reader.share_done() > share_with_buffer:
            break
        buffered += len(text)
        if buffered > _MAX_BUFFERED_CHARACTERS:
            return 0
    else:  # the rest of the source was all in the buffer
        share_with_buffer = 1
    return share_with_buffer * characters / (characters + buffered)


def _estimate_parquet_rows(files: Sequence[InputFile]) -> float:
    """Return about how many rows the files have, by the count that the largest one records."""
    import pyarrow.parquet  # it is slow to import

    largest = max(files, key=lambda file: file.size)
    with explain_read_errors(largest.name, "data.blend"), largest.open() as stream:
        rows = pyarrow.parquet.read_metadata(stream).num_rows
    return max(rows * sum(file.size for file in files) / largest.size, 1)
