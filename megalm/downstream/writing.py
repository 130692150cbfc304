"""Writing the input's records with one more column, a window at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from megalm.downstream.examples import Example, Examples, plain_value
from megalm.downstream.running import windows
from megalm.errors import UserError
from megalm.strict_json import finite_or_null

Results = Iterable[tuple[Sequence[Example], Sequence[Any]]]  # records, and a value for each

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


class Table:
    """Reads all records once, so that a bad one is found before the model runs."""

    def __init__(self, examples: Examples, to: Path, column: str) -> None:
        self._to, self._column, self._kind = to, column, to.suffix.lower()
        self.count, self._names, self._schema = 0, dict[str, None](), pa.schema([])
        for window in windows(examples):
            self.count += len(window)
            for example in window:
                self._names |= dict.fromkeys(example.row.fields)
            if self._kind == ".parquet":
                self._widen(window)
        if column in self._names and self._kind != ".npy":
            raise UserError(
                f'{examples.name} already has a column "{column}". Name the new one with --column.'
            )

    def write(self, file: Path, results: Results, kind: pa.DataType) -> None:
        writers: dict[str, Callable[[], None]] = {
            ".npy": lambda: self._npy(file, results, kind.list_size),
            ".csv": lambda: self._csv(file, results, ","),
            ".tsv": lambda: self._csv(file, results, "\t"),
            ".jsonl": lambda: self._jsonl(file, results),
            ".parquet": lambda: self._parquet(file, results, kind),
        }
        writers[self._kind]()

    def _npy(self, file: Path, results: Results, width: int) -> None:
        with file.open("wb") as stream:
            header = {"descr": "<f4", "fortran_order": False, "shape": (self.count, width)}
            np.lib.format.write_array_header_1_0(stream, header)
            for _, vectors in results:
                stream.write(np.asarray(vectors, "<f4").tobytes())

    def _csv(self, file: Path, results: Results, separator: str) -> None:
        names = [*self._names, self._column]
        with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            writer = csv.writer(stream, delimiter=separator)
            writer.writerow(map(_cell, names))
            writer.writerows([_cell(own.get(name)) for name in names] for own in self._all(results))

    def _jsonl(self, file: Path, results: Results) -> None:
        with file.open("w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.writelines(f"{_json(record)}\n" for record in self._all(results))

    def _parquet(self, file: Path, results: Results, kind: pa.DataType) -> None:
        schema = self._schema.append(pa.field(self._column, kind))
        with self._typed("A column"), pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for window, values in results:
                columns = [_column(window, own.name).cast(own.type) for own in self._schema]
                writer.write_table(pa.table([*columns, pa.array(values, kind)], schema=schema))

    def _all(self, results: Results) -> Iterator[dict[str, Any]]:
        for window, values in results:
            for example, value in zip(window, values, strict=True):
                fields = {name: plain_value(own) for name, own in example.row.fields.items()}
                yield fields | {self._column: value}

    def _widen(self, window: Sequence[Example]) -> None:
        for name in self._names:
            with self._typed(f'The column "{name}", from {window[0].place} on,'):
                own = pa.schema([(name, _column(window, name).type)])
                self._schema = pa.unify_schemas([self._schema, own], promote_options="permissive")

    @contextmanager
    def _typed(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(
                f"{subject} has values of no one type that Parquet holds ({error}). Choose another "
                f"format than that of {self._to}."
            ) from None


def _column(window: Sequence[Example], name: str) -> pa.Array:
    cells = [example.row.fields.get(name) for example in window]
    kind = next((cell.type for cell in cells if isinstance(cell, pa.Scalar)), None)
    return pa.array([cell if getattr(cell, "is_valid", True) else None for cell in cells], kind)


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    text = _json(value) if isinstance(value, list | dict) else "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _json(value: Any) -> str:
    return json.dumps(finite_or_null(value), ensure_ascii=False, default=str)
