"""MosaicML's shards. Their own library would bring torch and several cloud clients along.

A shard is a sample count, the samples' offsets and their end, a description in JSON, and the
samples. A sample is the length of each column that has no fixed one, then the values. All numbers
are little-endian uint32.
"""

import json
import re
import struct
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import BinaryIO

import numpy as np

from megalm.data.readers import record
from megalm.data.readers.columns import find_columns
from megalm.data.readers.record import FileError, ReadOptions, Record, Reject, Row


def read_mds(stream: BinaryIO, options: ReadOptions) -> Iterator[Record]:
    try:
        (count,) = struct.unpack("<I", _take(stream, 4))
        offsets = struct.unpack(f"<{count + 1}I", _take(stream, 4 * (count + 1)))
        description = json.loads(_take(stream, offsets[0] - 4 * (count + 2)))
        columns, sizes = _text_columns(description, options), description["column_sizes"]
        for number, (start, end) in enumerate(pairwise(offsets), start=1):
            if end - start > record.RECORD_LIMIT:
                yield Reject(number, record.TOO_LONG, "", "sample")
                stream.seek(end)
                continue
            values = _values(_take(stream, end - start), sizes)
            try:
                texts = [values[column].decode() for column in columns]
                if options.gives_rows:
                    yield Row(texts, _fields(description, values), number, "sample")
                else:
                    yield texts
            except UnicodeError:
                content = values[columns[0]].decode(errors="surrogateescape")
                yield Reject(number, "it is not valid UTF-8", content, "sample")
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise FileError(f" is not a readable MDS shard ({error})") from None


def _text_columns(description: dict[str, list[str]], options: ReadOptions) -> list[int]:
    names, encodings = description["column_names"], description["column_encodings"]
    columns = find_columns(names, options.keys)
    for column in columns:
        if encodings[column] != "str":
            raise FileError(f': the column "{names[column]}" holds {encodings[column]}, not text')
    return columns


def _fields(description: dict[str, list[str]], values: list[bytes]) -> dict[str, object]:
    columns = zip(description["column_names"], description["column_encodings"], values, strict=True)
    return {name: _decoded(encoding, value) for name, encoding, value in columns}


def _decoded(encoding: str, value: bytes) -> object:
    """What is no text, number or JSON stays bytes, and so no pickle is run."""
    if re.fullmatch(r"(u?int|float)\d*", encoding):
        return np.frombuffer(value, encoding).item()
    if encoding in ("json", "str_int", "str_float"):
        return json.loads(value)
    return value.decode() if encoding == "str" else value


def _values(sample: bytes, sizes: list[int | None]) -> list[bytes]:
    varying = sizes.count(None)
    stated = iter(struct.unpack_from(f"<{varying}I", sample))
    lengths = (next(stated) if size is None else size for size in sizes)
    edges = list(accumulate(lengths, initial=4 * varying))
    if edges[-1] != len(sample):
        raise ValueError("a sample's lengths do not add up")
    return [sample[start:end] for start, end in pairwise(edges)]


def _take(stream: BinaryIO, size: int) -> bytes:
    if not 0 <= size <= record.RECORD_LIMIT:
        raise ValueError("a part is longer than the limit of 256 MiB")
    if len(data := stream.read(size)) < size:
        raise ValueError("it is cut short")
    return data
