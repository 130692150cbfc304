"""A stream as lines of bounded length."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from megalm.data.readers import record
from megalm.data.readers.record import ReadOptions, is_encodable


class Overlong(str):
    """The start of a line that is beyond the limit."""


def decoded(stream: BinaryIO, options: ReadOptions) -> io.TextIOWrapper:
    """Bytes that do not decode become lone surrogates, so that their line can be named."""
    return io.TextIOWrapper(stream, options.encoding, errors="surrogateescape")


def read_lines(stream: BinaryIO, options: ReadOptions, marks: str = "\ufeff") -> Iterator[str]:
    """With their newlines. Files that were joined have byte-order `marks` on later lines too."""
    text, limit = decoded(stream, options), record.RECORD_LIMIT
    while line := text.readline(limit + 1):
        if len(line) <= limit or line.endswith("\n"):
            yield line.removeprefix(marks)
            continue
        yield Overlong(line[:1000])
        while line and not line.endswith("\n"):
            line = text.readline(1 << 20)


def check_line(line: str, options: ReadOptions) -> None:
    """Raises ValueError with the cause."""
    if isinstance(line, Overlong):
        raise ValueError(record.TOO_LONG)
    if not is_encodable(line):
        raise ValueError(options.undecodable)
    if "\0" in line:
        raise ValueError(
            "it holds a NUL character. If the file is UTF-16, say so with --encoding (in a config, "
            "data.encoding)"
        )


def is_blank(line: str) -> bool:
    return (not line or line.isspace()) and not isinstance(line, Overlong)
