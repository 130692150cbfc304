"""Reading MosaicML's MDS shards, without their library, which needs torch and cloud clients.

A shard has these sections, in which all numbers are little-endian uint32:

1. the number of samples
2. the offset of each sample in the file, and then the offset of the last one's end
3. a description of the columns, in JSON
4. the samples. Each has the length of every column that has no fixed size, and then the values.

A good record has the text of each column that `options.keys` asks for, and a bad one is a `Reject`.
With `options.gives_rows`, which fine-tuning sets, a good record is a `Row` with every column too.
"""

import json
import re
import struct
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

import numpy as np

from megalm.data.readers import conversations, record
from megalm.data.readers.columns import find_columns
from megalm.data.readers.conversations import MESSAGES
from megalm.data.readers.record import FileError, ReadOptions, Record, Reject, Row

_UINT32_BYTES = 4


def read_mds(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each sample of a shard. Raise `FileError` if the shard is damaged."""
    try:
        offsets, description = _read_header(stream)
        text_columns = _find_text_columns(description, options)
        column_sizes = description["column_sizes"]
        for number, (begin, end) in enumerate(pairwise(offsets), start=1):
            if end - begin > record.RECORD_LIMIT:
                yield Reject(number, record.TOO_LONG, "", "sample")
                stream.seek(end)
                continue
            values = _split_sample(_read_exactly(stream, end - begin), column_sizes)
            if any(description["column_encodings"][column] == "json" for column in text_columns):
                yield _read_conversation(description, values, text_columns, options, number)
                continue
            try:
                texts = [values[column].decode() for column in text_columns]
                if options.gives_rows:
                    yield Row(texts, _decode_fields(description, values), number, "sample")
                else:
                    yield texts
            except UnicodeError:
                content = values[text_columns[0]].decode(errors="surrogateescape")
                yield Reject(number, "it is not valid UTF-8", content, "sample")
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise FileError(f" is not a readable MDS shard ({error})") from None


def _read_header(stream: BinaryIO) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Read up to the first sample, and return the offsets and the description of the columns."""
    (sample_count,) = struct.unpack("<I", _read_exactly(stream, _UINT32_BYTES))
    offset_count = sample_count + 1
    offsets_size = _UINT32_BYTES * offset_count
    offsets = struct.unpack(f"<{offset_count}I", _read_exactly(stream, offsets_size))
    description_size = offsets[0] - offsets_size - _UINT32_BYTES
    return offsets, json.loads(_read_exactly(stream, description_size))


def _find_text_columns(description: dict[str, Any], options: ReadOptions) -> list[int]:
    """Return the column for each of the options' keys, or raise `FileError` if it is no text."""
    names = description["column_names"]
    encodings = description["column_encodings"]
    if conversations.has_only_messages(names, options.keys[0], options):
        columns = find_columns(names, [MESSAGES])
        if encodings[columns[0]] == "json":
            return columns
    columns = find_columns(names, options.keys)
    for column in columns:
        has_messages = names[column] == MESSAGES and encodings[column] == "json"
        if encodings[column] != "str" and (options.gives_rows or not has_messages):
            raise FileError(f': the column "{names[column]}" holds {encodings[column]}, not text')
    return columns


def _read_conversation(
    description: dict[str, Any],
    values: list[bytes],
    text_columns: list[int],
    options: ReadOptions,
    number: int,
) -> Record:
    """Return the record of a sample whose text includes the JSON column `messages`."""
    names = [description["column_names"][column] for column in text_columns]
    try:
        fields = _decode_fields(description, values)
        return [conversations.read_field(fields, name, options, number, "sample") for name in names]
    except ValueError as error:
        content = values[text_columns[0]].decode(errors="surrogateescape")
        return Reject(number, str(error), content, "sample")


def _split_sample(sample: bytes, column_sizes: list[int | None]) -> list[bytes]:
    """Return the bytes of each column. Where a column's size is None, the sample states it."""
    stated_count = column_sizes.count(None)
    stated_sizes = iter(struct.unpack_from(f"<{stated_count}I", sample))
    sizes = (next(stated_sizes) if size is None else size for size in column_sizes)
    edges = list(accumulate(sizes, initial=_UINT32_BYTES * stated_count))
    if edges[-1] != len(sample):
        raise ValueError("a sample's lengths do not add up")
    return [sample[begin:end] for begin, end in pairwise(edges)]


def _decode_fields(description: dict[str, Any], values: list[bytes]) -> dict[str, object]:
    """Return all of a sample's values by column name."""
    columns = zip(description["column_names"], description["column_encodings"], values, strict=True)
    return {name: _decode_value(encoding, value) for name, encoding, value in columns}


def _decode_value(encoding: str, value: bytes) -> object:
    """Return a value as text, a number or JSON. Any other stays bytes, so no pickle is ever run."""
    if re.fullmatch(r"(u?int|float)\d*", encoding):
        return np.frombuffer(value, encoding).item()
    if encoding in ("json", "str_int", "str_float"):
        return json.loads(value)
    return value.decode() if encoding == "str" else value


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    """Return the next `size` bytes, or raise `ValueError` if they are too many or not there."""
    if not 0 <= size <= record.RECORD_LIMIT:
        raise ValueError("a part is longer than the limit of 256 MiB")
    data = stream.read(size)
    if len(data) < size:
        raise ValueError("it is cut short")
    return data
