"""Reading the input files of `embed`, `finetune` and `predict` as examples.

An example is one record of a file, with its text (or pair of texts), its other fields and its
location. This module imports no torch, so a bad file is refused quickly.

The readers give a `Row` for a record that they can read, and a `Reject`, which says why, for one
that they cannot. A *key* is the name of the column or JSON field that holds a text.
"""

import ast
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

from megalm.data.readers import conll
from megalm.data.readers.columns import NAME_THE_TEXT, candidate_columns, normalize_name
from megalm.data.readers.formats import format_from_name, resolve_options
from megalm.data.readers.input_files import InputFile, list_files
from megalm.data.readers.ranges import RecordReader, read_head, split_into_ranges
from megalm.data.readers.record import (
    BlankLine,
    ReadOptions,
    Reject,
    Row,
    RowOptions,
    as_document,
)
from megalm.errors import UserError

log = logging.getLogger(__name__)

# The column of each text: one key, or two for a pair. None lets the reader detect the column.
TextKeys = tuple[str | None, ...]

PAIR_KEY = "text_pair"  # as the pipelines of `transformers` call the second text
_DETECT_KEY: TextKeys = (None,)
_WORD_LIST_KEYS = ("tokens", "words")
_HALF_OF_PAIR_NAME = re.compile(
    "(text|sentence)[12ab]|premise|hypothesis|query|question|answer|context|passage|claim|aspect"
)
_NAME_THE_TEXT_OR_PAIR = (
    "Name the text with --text-key. For a pair of texts, name both, as in --text-key sentence1 "
    "--text-key sentence2"
)
_QUOTED_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A list of strings or integers, as JSON, Python or NumPy prints it.
_PRINTED_LIST = re.compile(rf"\[(?:(?:{_QUOTED_STRING}|-?\d++),?\s*)++\]")
_PROBED_RECORDS = 20  # how many records are read to see whether a key gives a text
# A chunk of examples ends when it reaches either of these.
_CHUNK_RECORDS = 2048
_CHUNK_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Example:
    """One record of an input file."""

    row: Row  # a list of the record's one or two texts, with all of its columns in `row.fields`
    file: str
    has_explicit_key: bool  # whether the text's column was chosen by name, and not detected

    @property
    def location(self) -> str:
        """The record's file and number, for messages, such as `reviews.csv, line 7`."""
        return f"{self.file}, {self.row.unit} {self.row.number}"

    @property
    def texts(self) -> tuple[str, ...]:
        """The record's text, or its pair of texts. A list of words is joined with spaces."""
        return tuple(text if isinstance(text, str) else " ".join(text) for text in self.row)

    @property
    def text_count(self) -> int:
        """The number of texts: 1, or 2 for a pair."""
        return len(self.row)

    @property
    def text(self) -> str:
        """The record's first text."""
        return self.texts[0]

    @property
    def is_empty(self) -> bool:
        """Whether the texts hold nothing but white space."""
        return all(not text or text.isspace() for text in self.texts)

    @property
    def listed_words(self) -> list[str] | None:
        """The words that the record gives as a list, or None if it has only running text."""
        if not self.has_explicit_key:
            for key in _WORD_LIST_KEYS:
                words = _as_word_list(self.field(key))
                if words:
                    return words
        return _as_word_list(self.row[0])

    @property
    def words(self) -> list[str]:
        """The words that a label's tags belong to: the listed ones, or those between spaces."""
        return self.listed_words or self.text.split()

    def field(self, name: str) -> Any:
        """Return a field's value, or None. Letter case, spaces and underscores do not matter."""
        field_name = _matching_field_name(tuple(self.row.fields), name)
        if field_name is None:
            return None
        return python_value(self.row.fields[field_name])


class FlawCounter:
    """A count of the records that have some flaw, for one warning that names the first of them.

    `flaw` completes the sentence "3 record(s) ...", such as "have no label".
    """

    def __init__(self, flaw: str) -> None:
        self.count = 0
        self._flaw = flaw
        self._first_location = ""

    def add(self, location: str) -> None:
        """Count the record at `location`."""
        if not self.count:
            self._first_location = location
        self.count += 1

    def report(self) -> None:
        """Log the warning, if any record has the flaw."""
        if self.count:
            count = f"{self.count:,}"
            log.warning("%s record(s) %s. The first: %s", count, self._flaw, self._first_location)


@dataclass(frozen=True)
class ReadRules:
    """The demands of a command on its records, and how it treats those that fall short."""

    skips_bad_records: bool = False
    may_be_conll: bool = False  # whether to detect CoNLL's format: a word and its tags on each line
    default_keys: TextKeys = _DETECT_KEY  # tried first, unless the user names the keys
    text_count: int | None = None  # 1, or 2 for pairs; None lets the first record decide
    blank_lines: str | None = None  # "keep" or "skip"; None skips them unless `output_is_npy`
    # A .npy file has no columns of the input, so only a row's index tells which record it is for.
    output_is_npy: bool = False


class Examples:
    """The records of the files that a command-line flag names. Each iteration reads them anew.

    `patterns` are the flag's values: files, globs, folders or URLs. Iterating raises `UserError`
    for a record that breaks `rules`.
    """

    def __init__(
        self, patterns: Sequence[str], flag: str, options: ReadOptions, rules: ReadRules
    ) -> None:
        self.name = f"{flag} {' '.join(patterns)}"  # for messages
        self._rules = rules
        self._text_count = rules.text_count
        self._has_reported_bad_records = False
        self._has_user_keys = options.keys != _DETECT_KEY

        if self._has_user_keys:
            key_choices = [options.keys]
        else:
            key_choices = [rules.default_keys, _DETECT_KEY, *((key,) for key in _WORD_LIST_KEYS)]
        row_options = RowOptions(**vars(options))
        self._files: list[tuple[InputFile, ReadOptions]] = []
        for file in list_files(patterns, flag):
            file_options = _detect_conll(file, row_options) if rules.may_be_conll else row_options
            self._files.append((file, _choose_keys(file, file_options, key_choices)))

    @property
    def local_files(self) -> list[str]:
        """The paths of the files that are not URLs."""
        return [file.path for file, _ in self._files if file.is_local]

    def __iter__(self) -> Iterator[Example]:
        try:
            yield from self._read()
        except UserError as error:
            # The reader advises naming one text column. Here the user may also name a pair.
            may_name_pair = self._text_count != 1 and not self._has_user_keys
            if may_name_pair and NAME_THE_TEXT in str(error):
                raise UserError(str(error).replace(NAME_THE_TEXT, _NAME_THE_TEXT_OR_PAIR)) from None
            raise

    def _read(self) -> Iterator[Example]:
        """Yield the examples of all files. Skipped records are reported on the first pass only."""
        bad_records = FlawCounter("could not be read, and are left out")
        has_example = False
        for file, options in self._files:
            for record in self._drop_blank_lines(_read_records(file, options), file):
                if isinstance(record, Row):
                    record = self._make_example(record, file, options)
                if isinstance(record, Example):
                    has_example = True
                    yield record
                else:
                    self._check_may_skip(record)
                    bad_records.add(str(record))
        if not self._has_reported_bad_records:
            bad_records.report()
            self._has_reported_bad_records = True
        if not has_example:
            raise UserError(f"{self.name} holds no record.")

    def _check_may_skip(self, reject: Reject) -> None:
        """Raise `UserError` unless the rules allow leaving out a record that cannot be read."""
        if self._rules.output_is_npy:
            raise UserError(
                f"{reject}. Mend it, or write .parquet with --on-error skip. In a .npy "
                "file, leaving it out would shift the later rows."
            )
        if not self._rules.skips_bad_records:
            raise UserError(f"{reject}. Mend it, or pass over bad records with --on-error skip.")

    def _drop_blank_lines(self, records: Iterator[Any], file: InputFile) -> Iterator[Any]:
        """Yield `records` without the blank lines, unless the user keeps those.

        Raises `UserError` if dropping one would shift later rows of a .npy file, and the user has
        not said what to do.
        """
        needs_user_choice = self._rules.output_is_npy and self._rules.blank_lines is None
        first_blank_line = None
        for record in records:
            if isinstance(record, BlankLine) and self._rules.blank_lines != "keep":
                if first_blank_line is None:
                    first_blank_line = record.number
            elif first_blank_line and needs_user_choice:
                raise UserError(
                    f"{file.name}, line {first_blank_line} is blank, and a .npy file has only the "
                    "order of its rows. Add --blank-lines keep to give it a row, or --blank-lines "
                    "skip."
                )
            else:
                yield record

    def _make_example(self, row: Row, file: InputFile, options: ReadOptions) -> Example | Reject:
        """Return a row as an example, or a `Reject` if its `text_pair` column holds no valid text.

        That column becomes the second text, unless the user named the keys. Raises `UserError` if
        the row has one text where a pair is expected, or the reverse, or if it is the first row and
        looks like half of a pair.
        """
        has_explicit_key = options.keys[0] is not None
        example = Example(row, file.name, has_explicit_key)
        if has_explicit_key:
            words = _as_word_list(row[0])
            if words:
                row[0] = words
        may_have_pair = len(row) == 1 and not self._has_user_keys
        if may_have_pair and _matching_field_name(tuple(row.fields), PAIR_KEY):
            second_text = example.field(PAIR_KEY)
            try:
                row.append("" if second_text is None else as_document(second_text, PAIR_KEY))
            except ValueError as error:
                return Reject(row.number, str(error), "", row.unit, file.name)
        if self._text_count is None:  # the first record decides between single texts and pairs
            if len(row) == 1 and not has_explicit_key:
                _check_is_not_half_of_pair(example)
            self._text_count = len(row)
        _check_text_count(example, self._text_count)
        return example


def chunk_examples(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Group the examples, in order, into lists that are small enough to process at once."""
    chunk: list[Example] = []
    characters = 0
    for example in examples:
        chunk.append(example)
        characters += sum(map(len, example.texts))
        if len(chunk) == _CHUNK_RECORDS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def python_value(value: Any) -> Any:
    """Return an Arrow scalar as a Python object, and any other value as it is."""
    return value.as_py() if hasattr(value, "as_py") else value


def as_list(value: Any) -> list[Any] | None:
    """Return `value` if it is a list, the list that it spells if it is a printed one, or None.

    A CSV cell can hold a list only as text, such as `['Anna', 'Lund']`.
    """
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value):
        items = re.findall(rf"{_QUOTED_STRING}|-?\d+", value)
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in items]
    return value if isinstance(value, list) else None


def _as_word_list(value: Any) -> list[str] | None:
    """Return `value` as a list of strings, or None if it is anything else or an empty list."""
    items = as_list(value)
    if items and all(isinstance(item, str) for item in items):
        return items
    return None


def _check_text_count(example: Example, expected: int) -> None:
    """Raise `UserError` if the example has one text where a pair is expected, or the reverse."""
    if example.text_count < expected:
        raise UserError(
            f"{example.location} gives one text, where a pair is needed. Name the columns of "
            "both, with --text-key twice."
        )
    if example.text_count > expected:
        raise UserError(
            f"{example.location} gives a pair of texts, where one is needed. Name its column, "
            "with --text-key once."
        )


def _check_is_not_half_of_pair(example: Example) -> None:
    """Raise `UserError` if a column such as `hypothesis` suggests that the record is a pair."""
    for name in example.row.fields:
        has_pair_name = _HALF_OF_PAIR_NAME.fullmatch(normalize_name(name))
        if has_pair_name and isinstance(example.field(name), str):
            raise UserError(
                f'{example.location} also has "{name}", which could be half of a pair of texts. '
                "Give --text-key twice for a pair, or once for a single text."
            )


@lru_cache(maxsize=64)
def _matching_field_name(names: tuple[str, ...], wanted: str) -> str | None:
    """Return the first of `names` that is `wanted` but for case and spacing, or None."""
    indices = candidate_columns(names, wanted)
    return names[indices[0]] if indices else None


def _read_records(file: InputFile, options: ReadOptions) -> Iterator[Any]:
    """Yield a `Row`, a `BlankLine` or a `Reject` for each record of a file.

    The file is read as one byte range, because line numbers count from the beginning of a range.
    """
    first_range, *_ = split_into_ranges([file], options)
    whole_file = replace(first_range, stop=max(file.size, 1))
    return RecordReader([whole_file], options).records()


def _detect_conll(file: InputFile, options: ReadOptions) -> ReadOptions:
    """Return the options with the CoNLL format if the file looks like it, and else unchanged.

    Many CoNLL files are called .txt or .tsv. Raises `UserError` if it could also be plain text.
    """
    has_user_choice = options.format is not None or options.keys != _DETECT_KEY
    if has_user_choice or format_from_name(file.name) not in ("text", "csv", None):
        return options
    head = read_head(file, options)
    if not conll.has_conll_layout(head):
        return options
    if conll.has_conll_header_or_tags(head):
        log.info("Reading %s as CoNLL", file.name)
        return replace(options, format="conll")
    if resolve_options(options, file.name, lambda characters: head[:characters]).format == "text":
        raise UserError(
            f"{file.name} could have a word on each line, as in CoNLL, or a text. Say which with "
            "--format conll or --format text."
        )
    return options


def _choose_keys(file: InputFile, options: ReadOptions, choices: Sequence[TextKeys]) -> ReadOptions:
    """Return the options with the first of `choices` that finds a text in the file.

    If none does, the options are unchanged, and reading the file will say why.
    """
    for keys in dict.fromkeys(choices):
        candidate = replace(options, keys=keys)
        with suppress(UserError):
            records = islice(_read_records(file, candidate), _PROBED_RECORDS)
            texts = [str(record[0]) for record in records if not isinstance(record, Reject)]
            # A column named `words` or `tokens` may hold their number.
            is_word_count = keys[0] in _WORD_LIST_KEYS and not any(map(str.isalpha, "".join(texts)))
            if texts and not is_word_count:
                return candidate
    return options
