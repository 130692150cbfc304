"""Reading Parquet and Arrow files.

A good record has the text of each column that `options.keys` asks for, and a bad one is a `Reject`.
With `options.gives_rows`, which fine-tuning sets, a good record is a `Row`, with every column too.

pyarrow is imported inside functions, since it is slow to import and most runs read neither format.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, BinaryIO

from megalm.data.readers import conversations
from megalm.data.readers.columns import candidate_columns, could_be_text, find_columns
from megalm.data.readers.conversations import MESSAGES, TOOLS
from megalm.data.readers.record import (
    EXCERPT_CHARACTERS,
    TOO_LONG,
    Document,
    FileError,
    ReadOptions,
    Record,
    Reject,
    Row,
    as_document,
)

log = logging.getLogger(__name__)

_MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 1 << 22
_PARQUET_BUFFER_BYTES = 1 << 20
_ARROW_FILE_MAGIC = b"ARROW1"


def read_parquet(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row of a Parquet file. Only the columns that are needed are read."""
    import pyarrow.parquet  # slow to import

    with _explain_arrow_errors("Parquet"):
        file = pyarrow.parquet.ParquetFile(
            stream, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False
        )

        def read_column(name: str) -> Iterable[Any]:
            return file.iter_batches(_MAX_BATCH_ROWS, columns=[name])

        text_columns = _find_text_columns(file.schema_arrow, options, read_column)
        batches = file.iter_batches(
            _rows_per_batch(file),
            columns=_columns_to_read(file.schema_arrow, text_columns, options),
            use_threads=False,
        )
        yield from _read_records(file.schema_arrow, batches, text_columns, options)


def _rows_per_batch(file: Any) -> int:
    """Return how many rows of a `ParquetFile` to read at a time: fewer, if rows are long."""
    row_bytes = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if group.num_rows:
            row_bytes = max(row_bytes, group.total_byte_size // group.num_rows)
    rows_that_fit = _MAX_BATCH_BYTES // (row_bytes + 1)  # `row_bytes` may be 0
    return min(rows_that_fit + 1, _MAX_BATCH_ROWS)


def read_arrow(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row of an Arrow file."""
    with arrow_batches(stream) as (schema, batches):
        nonempty_batches = filter(len, batches)
        first_batches = list(islice(nonempty_batches, 1))
        text_columns = _find_text_columns(schema, options, lambda _: first_batches)
        all_batches = chain(first_batches, nonempty_batches)
        yield from _read_records(schema, all_batches, text_columns, options)


@contextmanager
def arrow_batches(stream: BinaryIO) -> Iterator[tuple[Any, Iterable[Any]]]:
    """Open an Arrow file, and yield its schema and its record batches.

    The file may have Arrow's file format, or the stream format that `datasets` writes. An error of
    pyarrow in the block becomes a `FileError`.
    """
    import pyarrow  # slow to import

    with _explain_arrow_errors("Arrow"):
        is_file_format = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stream.seek(0)
        if is_file_format:
            file = pyarrow.ipc.open_file(stream)
            yield file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            reader = pyarrow.ipc.open_stream(stream)
            yield reader.schema, reader


@contextmanager
def _explain_arrow_errors(format_name: str) -> Iterator[None]:
    """Turn pyarrow's errors in the block into a `FileError`."""
    import pyarrow  # slow to import

    try:
        yield
    except pyarrow.ArrowException as error:
        raise FileError(f" is not a readable {format_name} file ({error})") from None


def _find_text_columns(
    schema: Any, options: ReadOptions, read_column: Callable[[str], Iterable[Any]]
) -> list[str]:
    """Return the name of the column for each of the options' keys, or raise `FileError`.

    If no key is given and no column has a usual name, the only column of strings is taken, provided
    that it looks like text. `read_column` returns record batches that hold a given column.
    """
    has_only_messages = conversations.has_only_messages(schema.names, options.keys[0], options)
    if has_only_messages and _has_message_lists(schema, MESSAGES):
        return [MESSAGES]
    string_columns = [field.name for field in schema if "string" in str(field.type)]
    is_undecided = options.keys == (None,) and not candidate_columns(schema.names, None)
    if is_undecided and len(string_columns) == 1:
        (name,) = string_columns
        batch = next(iter(read_column(name)), None)
        values = [] if batch is None else batch.column(name)[:_MAX_BATCH_ROWS].to_pylist()
        if could_be_text(name, values):
            log.info('Taking the text from "%s", the only column of strings', name)
            return [name]
    return [schema.names[index] for index in find_columns(schema.names, options.keys)]


def _has_message_lists(schema: Any, column: str) -> bool:
    """Return whether the file has this column, and its cells are lists of structs."""
    if schema.names.count(column) != 1:
        return False
    item_type = getattr(schema.field(column).type, "value_type", None)
    return str(item_type).startswith("struct")


def _columns_to_read(
    schema: Any, text_columns: list[str], options: ReadOptions
) -> list[str] | None:
    """Return the text's columns with any that belong to a conversation, or None for all."""
    if options.gives_rows:
        return None
    columns = list(text_columns)
    if _has_message_lists(schema, MESSAGES):
        columns.append(MESSAGES)
    if TOOLS in schema.names and any(_has_message_lists(schema, name) for name in columns):
        columns.append(TOOLS)
    return list(dict.fromkeys(columns))


def _read_records(
    schema: Any, batches: Iterable[Any], text_columns: list[str], options: ReadOptions
) -> Iterator[Record]:
    """Yield a record for each row. A `Row`'s fields stay Arrow scalars, which keep their types."""
    class_names = _class_names(schema) if options.gives_rows else {}
    columns = _columns_to_read(schema, text_columns, options)
    has_conversations = any(_has_message_lists(schema, name) for name in columns or ())
    rows = _iterate_rows(batches, columns)
    for number, cells in enumerate(rows, start=1):
        values: list[Any] = []
        try:
            values = [cells[name].as_py() for name in text_columns]
            if has_conversations:
                fields = {name: _to_field(cell.as_py(), options) for name, cell in cells.items()}
                yield [
                    conversations.read_field(fields, name, options, number, "row")
                    for name in text_columns
                ]
                continue
            documents = [
                _to_document(value, name, options)
                for value, name in zip(values, text_columns, strict=True)
            ]
            if options.gives_rows:
                row = Row(documents, cells, number, "row")
                row.class_names = class_names
                yield row
            else:
                yield documents
        except ValueError as error:
            yield _reject_row(number, values, error, options)


def _iterate_rows(batches: Iterable[Any], columns: list[str] | None) -> Iterator[dict[str, Any]]:
    """Yield each row's Arrow scalars by column name. If `columns` is None, all are included."""
    for batch in batches:
        names = batch.schema.names if columns is None else columns
        for cells in zip(*map(batch.column, names), strict=True):
            yield dict(zip(names, cells, strict=True))


def _to_document(value: Any, column: str, options: ReadOptions) -> Document:
    """Return a cell's value as a document, or raise `ValueError`.

    Bytes are decoded. With `options.gives_rows`, a null is taken as an empty text.
    """
    if isinstance(value, bytes):
        value = value.decode(options.encoding)
    if value is None and options.gives_rows:
        return ""
    return as_document(value, column)


def _to_field(value: Any, options: ReadOptions) -> Any:
    """Return a cell's value as JSON would have had it, with any bytes decoded.

    Arrow gives each struct the keys of all others in its column, so those with a null are removed.
    """
    if isinstance(value, dict):
        return {key: _to_field(item, options) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_to_field(item, options) for item in value]
    return value.decode(options.encoding) if isinstance(value, bytes) else value


def _reject_row(number: int, values: list[Any], error: ValueError, options: ReadOptions) -> Reject:
    """Return the reject for a row, given the values of its text columns."""
    cause = options.undecodable_cause if isinstance(error, UnicodeError) else str(error)
    if cause == TOO_LONG:
        values = [
            value[:EXCERPT_CHARACTERS] if isinstance(value, str | bytes) else value
            for value in values
        ]
    return Reject(number, cause, ", ".join(map(repr, values)), "row")


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the class names that `datasets` recorded for columns of labels or of lists of tags."""
    class_names = {}
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            item = _item_feature(feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel":
                class_names[column] = item["names"]
    except (TypeError, KeyError, ValueError):  # another program wrote the file
        return {}
    return class_names


def _item_feature(feature: Any) -> Any:
    """Return the feature of a list's items, or the feature itself if it is not that of a list.

    `datasets` writes a list's feature as `[item]` or as `{"feature": item}`.
    """
    if isinstance(feature, list) and feature:
        return feature[0]
    if isinstance(feature, dict):
        return feature.get("feature", feature)
    return feature
