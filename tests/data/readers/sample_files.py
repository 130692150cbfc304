"""Helpers that write documents in each raw format, read them back, and preprocess them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from megalm.cli import main
from megalm.data.readers.input_files import list_files
from megalm.data.readers.ranges import RecordReader, split_into_ranges
from megalm.data.readers.record import ReadOptions, Reject

COMPRESSORS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data, mtime=0),  # the bytes are part of tests' names
    ".BZ2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
# Strings that mean something in one format or another.
AWKWARD = [*"aB9 ,;|\t\"'\\{}[]#é日😀\u2028\x85", "text", '""', "\n", "\n\n", '",']


def random_texts(seed, count=30, lines=True):
    """Return distinct texts made of `AWKWARD` strings. Without `lines`, they have no newlines."""
    rng = np.random.default_rng(seed)
    parts = [part for part in AWKWARD if lines or "\n" not in part]
    return [f"{n}{''.join(rng.choice(parts, rng.integers(30)))}." for n in range(count)]


def jsonl(texts, key="text"):
    rows = ({"id": n, key: text} for n, text in enumerate(texts))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(texts, separator=",", names=("id", "text", "label"), **style):
    """Return a table with the texts in its text column, and the row's number in all others."""
    file = io.StringIO()
    rows = (
        [text if "text" in name.lower() else n for name in names] for n, text in enumerate(texts)
    )
    csv.writer(file, delimiter=separator, lineterminator="\n", **style).writerows([names, *rows])
    return file.getvalue()


def columnar(columns, form):
    """Return the bytes of a table as "parquet", or in Arrow's "file" or "stream" format."""
    data = pa.table(columns)
    sink = io.BytesIO()
    if form == "parquet":
        pq.write_table(data, sink, row_group_size=7)
    else:
        with getattr(pa.ipc, f"new_{form}")(sink, data.schema) as writer:
            writer.write_table(data, max_chunksize=7)
    return sink.getvalue()


def mds(texts, encoding="str", column="text"):
    """Return the bytes of an MDS shard, whose text column claims to have `encoding`."""
    description = {
        "column_names": ["id", column, "url"],
        "column_encodings": ["int", encoding, "str"],
        "column_sizes": [8, None, None],
    }
    head = json.dumps(description).encode()
    samples = [struct.pack("<IIq", len(t), 1, 7) + t + b"u" for t in map(str.encode, texts)]
    offsets = np.cumsum([4 * len(samples) + 8 + len(head), *map(len, samples)])
    return np.array([len(samples), *offsets], "<u4").tobytes() + head + b"".join(samples)


# For each file name, the function that turns texts into such a file's content.
FORMS = {
    "a.jsonl": jsonl,
    "lines.json": jsonl,
    "no-extension": jsonl,
    "json.txt": jsonl,
    "array.json": lambda texts: json.dumps([{"text": text} for text in texts]),
    "indented.JSON": lambda texts: json.dumps([{"n": 1.5, "text": t} for t in texts], indent=2),
    "strings.json": json.dumps,
    "a.csv": table,
    "semicolons.CSV": lambda texts: table(texts, ";", quoting=csv.QUOTE_ALL),
    "bars.csv": lambda texts: table(texts, "|", (" Text ", "n")),
    "column.csv": lambda texts: table(texts, ",", ("TEXT",)),
    "a.tsv": lambda texts: table(texts, "\t"),
    "excel.txt": lambda texts: table(texts, "\t"),
    "a.parquet": lambda texts: columnar({"url": texts[::-1], "Text": texts}, "parquet"),
    "file.arrow": lambda texts: columnar({"n": range(len(texts)), "review": texts}, "file"),
    "stream.arrow": lambda texts: columnar({"text": [t.encode() for t in texts]}, "stream"),
    "shard.00000.mds": mds,
}


def save(file, content, compression=""):
    """Write text or bytes, compressed as the added extension says, and return the path."""
    file = file.with_name(file.name + compression)
    file.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    file.write_bytes(COMPRESSORS[compression](data))
    return file


def read(*names, shard=(0, 1), **settings):
    """Return each record's document, or its `Reject`. `settings` are those of `ReadOptions`."""
    options = ReadOptions(**settings)
    ranges = split_into_ranges(list_files(list(map(str, names)), "--input"), options, shard)
    return [r if isinstance(r, Reject) else r[0] for r in RecordReader(ranges, options).records()]


def preprocess(source, prefix, *flags, tokenizer="bytes"):
    """Run `megalm preprocess`, and return the prefix of the dataset of whole documents."""
    named = [f"--tokenizer-model={tokenizer}"] if tokenizer else []
    main(["preprocess", f"--input={source}", f"--output-prefix={prefix}", *named, *map(str, flags)])
    return prefix.with_name(f"{prefix.name}_text_document")


def pair(prefix):
    """Return the content of a dataset's .bin and .idx files."""
    return [prefix.with_name(f"{prefix.name}.{suffix}").read_bytes() for suffix in ("bin", "idx")]
