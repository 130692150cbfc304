"""The records of some files, each with its text, its fields and its place."""

import ast
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from megalm.data.readers import conll
from megalm.data.readers.columns import candidates
from megalm.data.readers.files import InputFile, list_files
from megalm.data.readers.formats import named_format, settled
from megalm.data.readers.ranges import Reading, ranges_of, start_of
from megalm.data.readers.record import ReadOptions, Reject, Row, RowOptions
from megalm.errors import UserError

log = logging.getLogger(__name__)

_WORD_KEYS = ("tokens", "words")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[(?:(?:{_QUOTED}|-?\d++),?\s*)++\]")  # as JSON, Python or NumPy
_FIRST_RECORDS = 20


@dataclass(frozen=True)
class Example:
    row: Row
    file: str
    is_named: bool  # whether the text's key was chosen, and is not just the evident one

    @property
    def place(self) -> str:
        return f"{self.file}, {self.row.unit} {self.row.number}"

    @property
    def text(self) -> str:
        return own if isinstance(own := self.row[0], str) else " ".join(own)

    @property
    def words(self) -> list[str]:
        """To tag: those that the record lists, or else what its text has between white space."""
        values = *map(self.field, () if self.is_named else _WORD_KEYS), self.row[0]
        return next(filter(None, map(_as_words, values)), None) or self.text.split()

    def field(self, name: str) -> Any:
        """None if it has none. Letter case, spaces and underscores do not matter."""
        names = list(self.row.fields)
        found = candidates(names, name)
        return plain_value(self.row.fields[names[found[0]]]) if found else None


class Tally:
    """How many records have some flaw, and where the first is."""

    def __init__(self, flaw: str) -> None:
        self._flaw, self.count, self._first = flaw, 0, ""

    def add(self, place: str) -> None:
        self.count, self._first = self.count + 1, self._first or place

    def report(self) -> None:
        if self.count:
            log.warning(
                "%s record(s) %s. The first: %s", f"{self.count:,}", self._flaw, self._first
            )


class Examples:
    """They can be read again and again."""

    def __init__(
        self,
        names: Sequence[str],
        flag: str,
        options: ReadOptions,
        skips: bool,
        may_be_conll: bool = False,
        usual_key: str | None = None,
    ) -> None:
        """Unless `options` name the text's key, `usual_key` is tried first."""
        self.name, self._skips, self._is_reread = f"{flag} {' '.join(names)}", skips, False
        options = RowOptions(**vars(options))
        keys = options.keys if options.keys != (None,) else (usual_key, None, *_WORD_KEYS)
        self._parts = [
            (file, _with_key(file, _with_format(file, options, may_be_conll), keys))
            for file in list_files(names, flag)
        ]

    @property
    def local_files(self) -> list[str]:
        return [file.path for file, _ in self._parts if file.is_local]

    def __iter__(self) -> Iterator[Example]:
        bad, is_empty = Tally("could not be read, and are left out"), True
        for file, options in self._parts:
            for record in _records(file, options):
                if isinstance(record, Row):
                    is_empty = False
                    if is_named := options.keys != (None,):
                        record[0] = _as_words(record[0]) or record[0]
                    yield Example(record, file.name, is_named)
                elif self._skips:
                    bad.add(str(record))
                else:
                    raise UserError(
                        f"{record}. Mend it, or pass over bad records with --on-error skip."
                    )
        if not self._is_reread:
            bad.report()
        self._is_reread = True
        if is_empty:
            raise UserError(f"{self.name} holds no record.")


def plain_value(value: Any) -> Any:
    return value.as_py() if hasattr(value, "as_py") else value


def as_list(value: Any) -> list[Any] | None:
    """Also one that was printed into a table's cell."""
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(rf"{_QUOTED}|-?\d+", value)]
    return value if isinstance(value, list) else None


def _as_words(value: Any) -> list[str] | None:
    items = as_list(value)
    return items if items and all(isinstance(item, str) for item in items) else None


def _records(file: InputFile, options: ReadOptions) -> Iterator[Any]:
    """Of the whole file at once, as the lines of a part would count from its own start."""
    first, *_ = ranges_of([file], options)
    return Reading([replace(first, stop=max(file.size, 1))], options).records()


def _with_format(file: InputFile, options: ReadOptions, may_be_conll: bool) -> ReadOptions:
    """Many CoNLL files are called .txt or .tsv."""
    kind = named_format(file.name)
    is_open = options.format is None and options.keys == (None,) and kind in ("text", "csv", None)
    if not (may_be_conll and is_open and conll.has_the_shape(start := start_of(file, options))):
        return options
    if conll.is_evident(start):
        log.info("Reading %s as CoNLL", file.name)
        return replace(options, format="conll")
    if settled(options, file.name, lambda: start).format == "text":
        raise UserError(
            f"{file.name} could have a word on each line, as in CoNLL, or a text. Say which with "
            "--format conll or --format text."
        )
    return options


def _with_key(file: InputFile, options: ReadOptions, keys: Sequence[str | None]) -> ReadOptions:
    """The first that gives a text. If none does, reading says why."""
    for key in dict.fromkeys(keys):
        with suppress(UserError):
            first = islice(_records(file, own := replace(options, keys=(key,))), _FIRST_RECORDS)
            texts = [str(record[0]) for record in first if not isinstance(record, Reject)]
            is_count = key in _WORD_KEYS and not any(map(str.isalpha, "".join(texts)))
            if texts and not is_count:
                return own
    return options
