"""Choosing a file's reader and its decompression, by its name and its first lines."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from megalm.data.readers import record
from megalm.data.readers.columnar import read_arrow, read_parquet
from megalm.data.readers.columns import find_column, normalize_name
from megalm.data.readers.conll import read_conll
from megalm.data.readers.json_files import read_json_array, read_jsonl
from megalm.data.readers.mds import read_mds
from megalm.data.readers.plain_text import read_text
from megalm.data.readers.record import ReadOptions, Record
from megalm.data.readers.smiles_files import are_mostly_molecules, read_smiles, split_header
from megalm.data.readers.tables import read_table
from megalm.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READERS: dict[str, Callable[[BinaryIO, ReadOptions], Iterator[Record]]] = {
    "jsonl": read_jsonl,
    "json": read_json_array,
    "text": read_text,
    "csv": read_table,
    "smi": read_smiles,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "mds": read_mds,
    "conll": read_conll,
}
_EXTENSIONS_BY_FORMAT = {
    "jsonl": (".jsonl", ".ndjson", ".json", ".jsonlines"),
    "text": (".txt", ".text", ".md", ".raw"),
    "csv": (".csv", ".tsv", ".tab"),
    "smi": (".smi", ".smiles", ".ism", ".can"),
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "mds": (".mds",),
    "conll": (".conll", ".conllu", ".iob", ".iob2", ".bio"),
    "hdf5": (".hdf5", ".h5"),  # pre-masked samples, which are no text and so have no reader
}
_FORMAT_BY_EXTENSION = {
    extension: name
    for name, extensions in _EXTENSIONS_BY_FORMAT.items()
    for extension in extensions
}
_ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".docx", ".pdf")

# `zstd --long=31` needs a larger window than is allowed by default.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
# What the decompressors raise for a damaged file, besides `OSError`.
DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

# A brace, or a string, which may be cut off. A string that a colon follows is a key.
_JSON_BRACE_OR_STRING = re.compile(r'[{}]|"(?P<string>(?:[^"\\\n]++|\\.)*+)"?(?P<colon>\s*:)?')
_OPENS_JSON_OBJECT = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEAD_CHARACTERS = 1 << 16  # how much of a file is looked at, unless a JSON record is longer
_MAX_SMILES_HEADER_WORDS = 3  # a longer line that begins with "SMILES" is prose


class Extensions(NamedTuple):
    """A file name's extensions in lower case, such as `.jsonl` and `.gz`. Either may be empty."""

    format: str
    compression: str


def split_extensions(name: str) -> Extensions:
    path = PurePosixPath(name.lower())
    if path.suffix in _DECOMPRESSORS:
        return Extensions(path.with_suffix("").suffix, path.suffix)
    return Extensions(path.suffix, "")


def format_from_name(name: str) -> str | None:
    """Return the format that a file's extension stands for, or None if it is no known one."""
    return _FORMAT_BY_EXTENSION.get(split_extensions(name).format)


def decompressed(stream: BinaryIO, name: str) -> BinaryIO:
    """Return the stream, through the decompressor that the file's name calls for, if any."""
    decompressor = _DECOMPRESSORS.get(split_extensions(name).compression)
    return decompressor(stream) if decompressor else stream


def resolve_options(
    options: ReadOptions, name: str, read_head: Callable[[int], str]
) -> ReadOptions:
    """Return the options with the file's format filled in, and for JSON also the text's key.

    `read_head` returns so many of the file's first characters. The name alone does not decide,
    since Megatron-LM reads JSONL under any name, and a .txt or .json file has one of many formats.

    Raise `UserError` for an archive or HDF5 shards, and if several JSON keys could hold the text.
    A key is chosen only if `options.keys` names none, and stays None if the file has no usual one.
    """
    if options.format is None and split_extensions(name).format in _ARCHIVE_EXTENSIONS:
        raise UserError(
            f"{name} is an archive or a document, not raw text. Unpack or export it, or name files "
            "within it, as in 'zip://*.jsonl::all.zip'."
        )
    file_format = options.format
    if file_format is None:
        file_format = format_from_name(name) or "jsonl"
    if file_format not in READERS:
        raise UserError(f"{name} holds pre-masked samples, not text. Name it in data.blend.")
    if file_format not in ("jsonl", "json", "text"):
        return replace(options, format=file_format)

    head = read_head(_HEAD_CHARACTERS)
    if options.format is None:
        stripped_head = head.lstrip("\ufeff \t\n")
        if file_format == "text":
            file_format = _detect_text_format(stripped_head)
        if file_format == "jsonl" and _is_json_array(stripped_head):
            file_format = "json"
    if file_format in ("jsonl", "json") and options.keys == (None,):
        keys = _first_json_keys(head, read_head, is_jsonl=file_format == "jsonl")
        options = replace(options, keys=(_choose_json_key(keys, name),))
    return replace(options, format=file_format)


def _detect_text_format(head: str) -> str:
    """Return the format of a file that is named as plain text: jsonl, csv, smi or text."""
    if _OPENS_JSON_OBJECT.match(head):
        return "jsonl"
    first_line, *other_lines = head.split("\n")
    separator, names = split_header(first_line)
    names = [normalize_name(name) for name in names]
    if separator == "\t" and ("text" in names or "smiles" in names):
        return "csv"
    has_smiles_header = names[:1] == ["smiles"] and len(names) <= _MAX_SMILES_HEADER_WORDS
    if has_smiles_header and are_mostly_molecules(other_lines):
        return "smi"
    return "text"


def _is_json_array(head: str) -> bool:
    """Return whether the file is one JSON array, and not JSONL whose first line is an array."""
    first_line, _, rest = head.partition("\n")
    if not first_line.startswith("["):
        return False
    is_one_of_many_lines = first_line.rstrip().endswith("]") and bool(rest.strip())
    return not is_one_of_many_lines


def _first_json_keys(head: str, read_head: Callable[[int], str], *, is_jsonl: bool) -> set[str]:
    """Return the keys of a file's first records, in lower case.

    More than `head` is read if most of it is one unfinished record, whose other keys are to come.
    """
    characters = _HEAD_CHARACTERS
    while True:
        # In JSONL, a line that is cut off must not hide the keys of those after it.
        parts = head.split("\n") if is_jsonl else [head]
        can_read_more = len(head) == characters and characters < record.RECORD_LIMIT
        is_in_long_record = len(parts[-1]) > characters // 2 and _ends_in_first_object(parts[-1])
        if not (can_read_more and is_in_long_record):
            return {key.strip().lower() for part in parts for key in _outermost_keys(part)}
        characters *= 4
        head = read_head(characters)


def _ends_in_first_object(text: str) -> bool:
    """Return whether the text opens a JSON object, and is cut off before that object's end."""
    depth = 0
    for match, depth in _scan_json(text):
        if match[0] == "}" and depth == 0:
            return False
    return depth > 0


def _outermost_keys(text: str) -> Iterator[str]:
    """Yield the keys of the JSON objects that are in no other object. The text may be cut off."""
    for match, depth in _scan_json(text):
        if match["colon"] and depth == 1:
            yield match["string"]


def _scan_json(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Yield each brace and string, with the number of objects that are open after it."""
    depth = 0
    for match in _JSON_BRACE_OR_STRING.finditer(text):
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        yield match, depth


def _choose_json_key(keys: set[str], name: str) -> str | None:
    """Return the first of `text`, `smiles` and `content` that is among `keys`, or None.

    `keys` are those of the first records of the file `name`. The key `smiles` holds molecules.
    Without `text`, raise `UserError` if `smiles` stands beside a key that could hold prose.
    """
    if "text" in keys:
        return "text"
    if "smiles" in keys:
        try:
            find_column(sorted(keys), key=None, noun="key")  # raises if several could be the text
        except ValueError as error:
            raise UserError(f"{name}: {error}.") from None
        return "smiles"
    return "content" if "content" in keys else None
