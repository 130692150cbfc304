"""Reading JSON files that have an object on each line, or that are one array.

A good record has the text under each of `options.keys`, and a bad one is a `Reject`. With
`options.gives_rows`, which fine-tuning sets, a good record is a `Row` that has the whole object.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from megalm.data.readers import conversations, record
from megalm.data.readers.columns import find_column
from megalm.data.readers.conversations import MESSAGES
from megalm.data.readers.lines import check_line, is_blank, open_text, read_lines
from megalm.data.readers.record import (
    Document,
    FileError,
    ReadOptions,
    Record,
    Reject,
    Row,
    as_document,
)

_WHITE_SPACE = re.compile(r"[\s\ufeff]*")
_CHUNK_CHARACTERS = 1 << 20  # the least that is read of an array at a time
# If a value ends or a fault lies this near the end of the text read so far, more is read first. The
# text may have been cut off, as `123` to `12`, or `true` to `tru`.
_MARGIN_CHARACTERS = 16
_DECODER = json.JSONDecoder()


def read_jsonl(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    for number, line in enumerate(read_lines(stream, options), start=1):
        if is_blank(line):
            continue
        try:
            check_line(line, options)
            yield _to_record(json.loads(line), options, number)
        except (ValueError, RecursionError) as error:
            yield Reject(number, _describe_error(error), line.removesuffix("\n"))


def read_json_array(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each object or string in an array, holding one in memory at a time.

    Any other item gives a `Reject`. Raise `FileError` if the array itself is not valid JSON.
    """
    scanner = _JsonScanner(open_text(stream, options), options)
    scanner.expect("[")
    while scanner.peek() != "]":
        line_number = scanner.line_number
        item, item_json = scanner.read_value()
        try:
            check_line(item_json, options)
            if isinstance(item, str) and len(options.keys) == 1:
                key = options.keys[0] or "text"
                item = {key: as_document(item, "the item")}
            yield _to_record(item, options, line_number)
        except ValueError as error:
            yield Reject(line_number, str(error), item_json)
        if scanner.peek() != "]":
            scanner.expect(",")
    scanner.expect("]")
    if scanner.peek():
        raise scanner.error("there is more after the end of the array")


def _to_record(item: Any, options: ReadOptions, line_number: int) -> list[Document]:
    """Return a JSON object's document for each key, or raise `ValueError` if it lacks one."""
    documents: list[Document] = []
    for key in options.keys:
        key = key or "text"
        if not isinstance(item, dict):
            raise ValueError(f'expected a JSON object such as {{"{key}": "..."}}')
        name = key if key in item else _find_field(item, key, options)
        value = item[name]
        if options.gives_rows:
            documents.append("" if value is None else as_document(value, key))
        elif isinstance(value, str) and MESSAGES not in item:  # the usual case, kept quick
            documents.append(as_document(value, key))
        else:
            documents.append(conversations.read_field(item, name, options, line_number, "line"))
    return Row(documents, item, line_number) if options.gives_rows else documents


def _find_field(item: dict[str, Any], key: str, options: ReadOptions) -> str:
    """Return the field of an object that spells `key` in another way, or has only messages."""
    names = list(item)
    if conversations.has_only_messages(names, key, options):
        return MESSAGES
    return names[find_column(names, key, "key")]


def _describe_error(error: Exception) -> str:
    """Return the cause to report for an error in reading one record."""
    if isinstance(error, json.JSONDecodeError):
        return f"expected one JSON object on each line ({error.msg}, column {error.colno})"
    if isinstance(error, RecursionError):
        return "the record is nested too deep"
    return str(error)


class _JsonScanner:
    """A cursor in a JSON file, which gives the standard decoder one window of text at a time."""

    def __init__(self, text: TextIO, options: ReadOptions) -> None:
        self._text = text
        self._options = options
        self._window = ""
        self._offset = 0  # of the cursor in the window
        self.line_number = 1  # of the cursor in the file

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            space = _WHITE_SPACE.match(self._window, self._offset)
            assert space
            self._advance(space.end())
            if self._offset < len(self._window):
                return self._window[self._offset]
            if not self._read_more():
                return ""

    def expect(self, expected: str) -> None:
        """Move past the next character, or raise `FileError` if it is not the expected one."""
        character = self.peek()
        if character != expected:
            shown = character or "the end of the file"
            raise self.error(f"expected {expected} in the array; got {shown}")
        self._advance(self._offset + 1)

    def read_value(self) -> tuple[Any, str]:
        """Move past the next JSON value, and return it parsed and as text, or raise `FileError`."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._offset)
            except json.JSONDecodeError as error:
                is_near_end = error.pos + _MARGIN_CHARACTERS > len(self._window)
                may_be_incomplete = is_near_end or "Unterminated" in error.msg
                if may_be_incomplete and self._read_more():
                    continue
                self._advance(error.pos)
                raise self.error(f"the array is not valid JSON ({error.msg})") from None
            except (ValueError, RecursionError) as error:
                raise self.error(_describe_error(error)) from None

            may_be_incomplete = end + _MARGIN_CHARACTERS >= len(self._window)
            if may_be_incomplete and self._read_more():
                continue
            text = self._window[self._offset : end]
            self._advance(end)
            return value, text

    def error(self, cause: str) -> FileError:
        """Return the error for a fault at the cursor.

        If the characters there show that the file has another encoding, the error says that and not
        `cause`.
        """
        next_characters = self._window[self._offset : self._offset + _MARGIN_CHARACTERS]
        try:
            check_line(next_characters, self._options)
        except ValueError as encoding_error:
            cause = str(encoding_error)
        return FileError(f", line {self.line_number}: {cause}")

    def _advance(self, offset: int) -> None:
        """Move the cursor to an offset in the window, and count the lines that it passes."""
        self.line_number += self._window.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        """Extend the window, and return False if the file has ended.

        The text after the cursor doubles each time, so that a long value is parsed few times. Raise
        `FileError` once that text is longer than a record may be.
        """
        pending = len(self._window) - self._offset
        if pending > record.RECORD_LIMIT:
            raise self.error(record.TOO_LONG)
        until_over_limit = record.RECORD_LIMIT + 1 - pending
        more = self._text.read(max(min(pending, until_over_limit), _CHUNK_CHARACTERS))
        if not more:
            return False
        self._window = self._window[self._offset :] + more
        self._offset = 0
        return True
