"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

from megalm.data.reading import record
from megalm.data.reading.columns import candidates, find_column
from megalm.data.reading.lines import Overlong, check_line, read_lines
from megalm.data.reading.record import FileError, ReadOptions, Record, Reject

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a table of one column, where a comma is text
_TITLE_LINES, _LINES_LOOKED_AT = 10, 200
_LONGEST_HEADER = 1 << 18


@dataclass(frozen=True)
class _Header:
    at: int
    names: list[str]
    dialect: dict[str, Any]


def read_table(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), record.RECORD_LIMIT))
    lines = read_lines(stream, options, marks="")  # within a cell, one is text
    head = list(islice(lines, _LINES_LOOKED_AT))
    starts = [line[:_LONGEST_HEADER].removeprefix("\ufeff") for line in head]
    if not any(map(_has_content, starts)):
        return
    header = _find_header(starts, options)
    try:
        check_line(head[header.at], options)
        columns = [find_column(header.names, key) for key in options.keys]
    except ValueError as error:
        raise FileError(f", line {header.at + 1}: {error}") from None
    if titles := sum(map(_has_content, starts[: header.at])):
        log.info("Passing over %d line(s) above the header in line %d", titles, header.at + 1)
    feed = _Feed(head[header.at + 1 :], lines, header.at + 2)
    rows = csv.reader(feed, strict=True, **header.dialect)
    while True:
        try:
            try:
                row = next(rows, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise FileError(f", line {feed.number}: {record.TOO_LONG}") from None
                feed.give_back()  # an open quote has swallowed lines that may be good rows
                advice = "If quotes are only text in this file, preprocess it with --no-quoting"
                raise ValueError(f"its quotes do not pair up ({error}). {advice}") from None
            if row is None:
                return
            for line in feed.taken:
                check_line(line, options)
            if any(map(str.strip, row)):
                yield _cells(row, header.names, columns, feed.is_suspect)
        except ValueError as error:
            cause = record.TOO_LONG if isinstance(feed.taken[0], Overlong) else str(error)
            yield Reject(feed.number, cause, "".join(feed.taken).removesuffix("\n"))
        feed.start_row()


def _cells(row: list[str], names: list[str], columns: list[int], is_suspect: bool) -> list[str]:
    if [row[0].removeprefix("\ufeff"), *row[1:]] == names:
        raise ValueError("it repeats the header")
    # Empty cells at the end are often left out. Before a later column, a gap would shift the text.
    is_short = (any(columns) or is_suspect) and any(names[len(row) :])
    if is_short or any(map(str.strip, row[len(names) :])):
        raise ValueError(
            f"it has {len(row)} cell(s), and the header has {len(names)}. Put quotes around text "
            "that holds the separator or a line break"
        )
    return [row[at].strip() if "smiles" in names[at].lower() else row[at] for at in columns]


def _find_header(lines: list[str], options: ReadOptions) -> _Header:
    """The first line that names the column and is as wide as rows below it.

    Failing that, the first that names it; failing that, the widest, whose names the user is shown.
    """
    headers = [
        _Header(at, names, dialect)
        for at in islice((at for at, line in enumerate(lines) if _has_content(line)), _TITLE_LINES)
        for dialect in _dialects(lines[at:], options)
        for names in _rows(lines[at : at + 1], dialect, 1)
    ]
    naming = [h for h in headers if all(candidates(h.names, key) for key in options.keys)]
    naming = [h for h in naming if not any(_is_row_of(h, other) for other in headers)]
    for header in naming:
        below = _rows(lines[header.at + 1 :], header.dialect, 3)
        if len(header.names) > 1 and len(header.names) in map(len, below):
            return header
    if naming:
        return naming[0]
    return max(headers, key=lambda header: min(sum(map(bool, header.names)), 2))


def _is_row_of(line: _Header, above: _Header) -> bool:
    """Whether it only happens to hold the column's name, under a header that does not."""
    if above.at >= line.at or above.dialect["delimiter"] != line.dialect["delimiter"]:
        return False
    names = [name.strip() for name in above.names]
    is_as_wide = len(names) >= max(len(line.names), 2) and all(names)
    return is_as_wide and (any(map(str.isdigit, line.names)) or " " not in "".join(names))


def _dialects(lines: list[str], options: ReadOptions) -> Iterator[dict[str, Any]]:
    """That the first line could be the header in."""
    line, *below = islice(filter(_has_content, lines), 4)
    quoting = csv.QUOTE_MINIMAL if options.quoting else csv.QUOTE_NONE
    present = sorted((mark for mark in _SEPARATORS if mark in line), key=line.count, reverse=True)
    for mark in present or _NO_SEPARATOR:
        # Typed tables have a space after each separator, in the header and in the rows.
        spaces = line.count(f"{mark} ")
        padded = spaces == line.count(mark) > 0
        padded = padded and all(row.partition(mark)[2].startswith(" ") for row in below)
        yield {"delimiter": mark, "quoting": quoting, "skipinitialspace": padded}


def _rows(lines: Iterable[str], dialect: dict[str, Any], most: int) -> list[list[str]]:
    with suppress(csv.Error):
        return list(islice(filter(any, csv.reader(lines, **dialect)), most))
    return []


def _has_content(line: str) -> bool:
    return bool(line.strip(_SEPARATORS + ' "\n'))


class _Feed:
    """The lines for the CSV reader, with those of the present row kept."""

    def __init__(self, head: list[str], rest: Iterator[str], number: int) -> None:
        self._waiting, self._rest = deque(head), rest
        self.taken: list[str] = []
        self.number = number  # of the row's first line
        self._given_back_until = 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        self.taken.append(self._waiting.popleft() if self._waiting else next(self._rest))
        return self.taken[-1]

    @property
    def is_suspect(self) -> bool:
        """Whether the row may be only a part of a bad one."""
        return self.number < self._given_back_until

    def give_back(self) -> None:
        self._given_back_until = max(self._given_back_until, self.number + len(self.taken))
        self._waiting.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]

    def start_row(self) -> None:
        self.number += len(self.taken)
        self.taken = []
