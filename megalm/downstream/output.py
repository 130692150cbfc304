"""Writing the output of `embed` and `predict`: the input's records with new columns.

Every format is written a chunk at a time. In CSV and TSV, text that a spreadsheet would run as a
formula is escaped.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from megalm.config import Precision
from megalm.downstream.examples import Example, Examples, chunk_examples, python_value
from megalm.errors import UserError
from megalm.strict_json import finite_or_null

# Chunks of examples. Each comes with a row for every example: its values in the new columns.
ResultChunks = Iterable[tuple[Sequence[Example], Sequence[Sequence[Any]]]]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet runs a cell that begins with one of these signs as a formula.
_FORMULA_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"  # the last four are the full-width forms
_LEADING_FORMULA = re.compile(rf"[\t\r]|\s*{_FORMULA_SIGN}")
# A spreadsheet that expects another separator also ignores our quotes, so a cell may begin after
# any separator or line break within a text. Our own separator is safe, as it is always quoted.
# For each of our separators, the pattern's matches end where an apostrophe must be inserted.
_INNER_FORMULA = {
    ",": re.compile(
        r"(?<=[;\t\r\n])"  # after a semicolon, a tab or a line break,
        r'(?:[^\S\t\r\n]|")*+'  # any other white space and quotes,
        rf"(?={_FORMULA_SIGN})"  # up to a formula's sign
    ),
    "\t": re.compile(
        r"(?:(?<=[;\r\n])|(?<=,)(?! ))"  # after a semicolon, a line break or a comma with no space,
        r'(?:[^\S\r\n]|")*+'  # any other white space and quotes,
        rf"(?={_FORMULA_SIGN})"  # up to a formula's sign
    ),
}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_NEEDS_QUOTES = {separator: re.compile(f'[{separator}"\r\n]') for separator in ",\t"}
_ITEMS_AT_ONCE = 4096  # a longer list, such as a long record's tags, is written as JSON in pieces


class OutputTable:
    """The writer of the output file. `to` is its final path, whose suffix decides the format.

    Creating it reads all examples once. That gives their number and columns, which the file's
    header needs, and finds a bad record before the model runs. `column` names the new column.
    """

    def __init__(self, examples: Examples, to: Path, column: str) -> None:
        self.column = column
        self.record_count = 0
        self._input_name = examples.name
        self._to = to
        self._suffix = to.suffix.lower()
        self._input_columns: dict[str, None] = {}  # an ordered set of names
        self._input_schema = pa.schema([])  # only for Parquet
        for chunk in chunk_examples(examples):
            self.record_count += len(chunk)
            for example in chunk:
                self._input_columns |= dict.fromkeys(example.row.fields)
            if self._suffix == ".parquet":
                self._widen_schema(chunk)
        self._check_names_are_free([column])

    def write(self, file: Path, results: ResultChunks, new_columns: Sequence[pa.Field]) -> None:
        """Write the records with their `new_columns` to `file`, which later replaces `to`."""
        new_names = [column.name for column in new_columns]
        self._check_names_are_free(new_names)
        if self._suffix == ".npy":
            self._write_npy(file, results, width=new_columns[0].type.list_size)
        elif self._suffix == ".parquet":
            self._write_parquet(file, results, new_columns)
        elif self._suffix == ".jsonl":
            self._write_jsonl(file, results, new_names)
        else:
            self._write_csv(file, results, new_names, _SEPARATORS[self._suffix])

    def _check_names_are_free(self, new_names: Sequence[str]) -> None:
        """Raise `UserError` if a new column would have the name of one of the input's."""
        if self._suffix == ".npy":  # which holds none of the input's columns
            return
        for name in new_names:
            if name in self._input_columns:
                raise UserError(
                    f'{self._input_name} already has a column "{name}". Name the new one with '
                    "--column."
                )

    def _write_npy(self, file: Path, results: ResultChunks, width: int) -> None:
        """Write only the vectors, as one fp32 array, [records, width]."""
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.record_count, width)}
        with file.open("wb") as stream:
            np.lib.format.write_array_header_1_0(stream, header)
            for _, vectors in results:
                stream.write(np.asarray(vectors, "<f4").tobytes())

    def _write_csv(
        self, file: Path, results: ResultChunks, new_names: list[str], separator: str
    ) -> None:
        names = [*self._input_columns, *new_names]
        with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            stream.writelines(_csv_row_fragments(names, separator))
            for record in _output_records(results, new_names):
                stream.writelines(_csv_row_fragments(map(record.get, names), separator))

    def _write_jsonl(self, file: Path, results: ResultChunks, new_names: list[str]) -> None:
        with file.open("w", encoding="utf-8", errors="backslashreplace") as stream:
            for record in _output_records(results, new_names):
                stream.writelines(_json_fragments(record))
                stream.write("\n")

    def _write_parquet(
        self, file: Path, results: ResultChunks, new_columns: Sequence[pa.Field]
    ) -> None:
        schema = pa.schema([*self._input_schema, *new_columns])
        # Plain columns and flat lists get dictionary encoding, but not lists of lists. Those hold a
        # tagger's word offsets, which all differ, so their dictionary would take much memory.
        dictionary_columns = [*schema.names, *(f"{name}.list.element" for name in schema.names)]
        with (
            self._explaining_type_errors("A column"),
            pyarrow.parquet.ParquetWriter(
                file, schema, use_dictionary=dictionary_columns
            ) as writer,
        ):
            for chunk, rows in results:
                arrays = [
                    _input_column_array(chunk, field.name).cast(field.type)
                    for field in self._input_schema
                ]
                for index, column in enumerate(new_columns):
                    arrays.append(_new_column_array([row[index] for row in rows], column.type))
                pa.default_memory_pool().release_unused()  # building long lists takes much memory
                writer.write_table(pa.table(arrays, schema=schema))

    def _widen_schema(self, chunk: Sequence[Example]) -> None:
        """Widen the input columns' types to hold this chunk too, as from int to float."""
        for name in self._input_columns:
            with self._explaining_type_errors(f'The column "{name}", from {chunk[0].location} on,'):
                column_schema = pa.schema([(name, _input_column_array(chunk, name).type)])
                self._input_schema = pa.unify_schemas(
                    [self._input_schema, column_schema], promote_options="permissive"
                )

    @contextmanager
    def _explaining_type_errors(self, subject: str) -> Iterator[None]:
        """Turn Arrow's failure to convert values into a `UserError` that begins with `subject`."""
        try:
            yield
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(
                f"{subject} has values of no one type that Parquet holds ({error}). Choose another "
                f"format than that of {self._to}."
            ) from None


@dataclass(frozen=True)
class InferenceJob:
    """The records that `embed` or `predict` reads, where they go, and how the model runs."""

    examples: Examples
    table: OutputTable
    file: Path  # the temporary file to write, which then replaces `--to`
    batch_size: int
    max_length: int | None  # in tokens; None for the model's limit
    precision: Precision


def _input_column_array(chunk: Sequence[Example], name: str) -> pa.ChunkedArray:
    """Return a column of the input as an Arrow array, or raise `ArrowException` if no type fits.

    One read from Arrow keeps its type. A chunk may span files whose types differ, so each file's
    cells are converted on their own: forced into another file's integers, 1.5 would become 1.
    """
    cells = [example.row.fields.get(name) for example in chunk]
    tables = []
    for arrow_type, cells_of_type in groupby(cells, _arrow_type):
        # An Arrow scalar that is null has `is_valid` false, and Python values lack the attribute.
        values = [cell if getattr(cell, "is_valid", True) else None for cell in cells_of_type]
        array = pa.array(values, arrow_type)
        if any(_is_boolean_as_float(value, array.type) for value in values):
            raise pa.ArrowTypeError("it has both numbers and booleans")
        tables.append(pa.table({name: array}))
    return pa.concat_tables(tables, promote_options="permissive").column(0)


def _arrow_type(cell: Any) -> pa.DataType | None:
    """Return the type of a cell that was read from Arrow, and None for a Python value."""
    return cell.type if isinstance(cell, pa.Scalar) else None


def _is_boolean_as_float(value: Any, arrow_type: pa.DataType) -> bool:
    """Return whether `value` is or holds a boolean that `arrow_type` stores as a float.

    Arrow refuses other mixtures of types, but takes a `True` that follows a float for 1.0.
    """
    if isinstance(value, list):
        return any(_is_boolean_as_float(item, arrow_type.value_type) for item in value)
    if isinstance(value, dict):
        return any(_is_boolean_as_float(value.get(field.name), field.type) for field in arrow_type)
    return isinstance(value, bool) and pa.types.is_floating(arrow_type)


def _new_column_array(values: list[Any], arrow_type: pa.DataType) -> pa.Array:
    """Return a new column's values as an Arrow array.

    Arrow cannot convert matrices, such as the [words, 2] character offsets of a tagger's words, so
    they are made lists of lists here. A value may be None.
    """
    matrices = [value for value in values if isinstance(value, np.ndarray) and value.ndim == 2]
    if not matrices:
        return pa.array(values, arrow_type)
    joined = matrices[0] if len(matrices) == 1 else np.concatenate(matrices)
    rows = pa.FixedSizeListArray.from_arrays(pa.array(joined.ravel()), joined.shape[1])
    row_counts = [0 if value is None else len(value) for value in values]
    row_offsets = np.cumsum([0, *row_counts])
    is_null = pa.array([value is None for value in values])
    return pa.ListArray.from_arrays(
        row_offsets, rows.cast(arrow_type.value_type), arrow_type, mask=is_null
    )


def _output_records(results: ResultChunks, new_names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each record as a dict of its input columns and then its new ones."""
    for chunk, rows in results:
        for example, row in zip(chunk, rows, strict=True):
            fields = {name: python_value(value) for name, value in example.row.fields.items()}
            yield fields | dict(zip(new_names, row, strict=True))


def _csv_row_fragments(values: Iterable[Any], separator: str) -> Iterator[str]:
    """Yield the text of a CSV row bit by bit, quoted as `csv.writer` would quote it.

    `csv.writer` would hold the whole row, at 4 bytes a character.
    """
    for index, cell in enumerate(_escaped_cells(values, separator)):
        if index > 0:
            yield separator
        if _NEEDS_QUOTES[separator].search(cell):
            yield from ('"', cell.replace('"', '""'), '"')
        else:
            yield cell
    yield "\r\n"


def _escaped_cells(values: Iterable[Any], separator: str) -> list[str]:
    """Return a row's cells, in which no spreadsheet finds a formula, whatever its separator."""
    cells = [_escaped_cell(value, separator) for value in values]
    if cells[0].startswith(("+", "-")):
        # Under another separator the whole line is one cell, and `-1,text` would be a formula.
        cells[0] = f" {cells[0]}"
    return cells


def _escaped_cell(value: Any, separator: str) -> str:
    """Return a value as text, with an apostrophe before whatever could begin a formula.

    A signed number such as `-1.5` is left as it is. None becomes "", and a list or dict JSON.
    """
    if value is None:
        text = ""
    elif isinstance(value, list | dict | np.ndarray):
        text = "".join(_json_fragments(value))
    else:
        text = str(value)
    text = _INNER_FORMULA[separator].sub(r"\g<0>'", text)
    if _LEADING_FORMULA.match(text) and not _NUMBER.fullmatch(text):
        return f"'{text}"
    return text


def _json_fragments(value: Any) -> Iterator[str]:
    """Yield a value's JSON bit by bit, so that the text of a long list is never held whole.

    That also goes for a long list that is a value of a dict.
    """
    if _is_long_list(value):
        yield "["
        for begin in range(0, len(value), _ITEMS_AT_ONCE):
            if begin > 0:
                yield ", "
            yield _to_json(value[begin : begin + _ITEMS_AT_ONCE])[1:-1]  # without the brackets
        yield "]"
    elif isinstance(value, dict) and any(map(_is_long_list, value.values())):
        yield "{"
        for index, (name, item) in enumerate(value.items()):
            if index > 0:
                yield ", "
            yield f"{_to_json(str(name))}: "
            yield from _json_fragments(item)
        yield "}"
    else:
        yield _to_json(value)


def _is_long_list(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) and len(value) > _ITEMS_AT_ONCE


def _to_json(value: Any) -> str:
    """Return a value as strict JSON, with null for NaN and the infinities."""
    return json.dumps(finite_or_null(value), ensure_ascii=False, default=_json_fallback)


def _json_fallback(value: Any) -> Any:
    """Convert a value that JSON has no type for: an array to a list, and all else to its text."""
    return value.tolist() if isinstance(value, np.ndarray) else str(value)
