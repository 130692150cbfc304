"""From names, globs, folders and URLs to a list of files."""

import glob
import json
import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from megalm.config.paths import DEMO_TEXT, expand_name
from megalm.data import demo
from megalm.data.reading.formats import named_format
from megalm.errors import UserError

log = logging.getLogger(__name__)

_MDS_INDEX = "index.json"
# What lies beside data without being any: descriptions, and our own output.
_COMPANION = re.compile(
    r"(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state|index)\.json|_success"
    r"|.*\.(megalm\.json|rejects\.jsonl|source\.json)",
    re.IGNORECASE,
)
_VERSION_FIELDS = ("mtime", "ETag", "etag", "LastModified", "Last-Modified", "blob_id", "created")


class UnreachableError(UserError):
    """A remote source could not be listed."""


@dataclass(frozen=True)
class InputFile:
    name: str  # for messages
    path: str  # on its file system
    size: int
    version: str  # changes when the content does
    system: Any = field(compare=False, repr=False)

    @property
    def is_local(self) -> bool:
        return _is_local(self.system)

    @property
    def identity(self) -> list[object]:
        place = str(Path(self.path).resolve()) if self.is_local else self.name
        return [place, self.size, self.version]

    def open(self) -> BinaryIO:
        return Path(self.path).open("rb") if self.is_local else self.system.open(self.path, "rb")


def is_url(name: str) -> bool:
    return bool(re.match(r"(\w+::)*[\w+.-]+://", name))


def list_files(names: Sequence[str], key: str, *, quiet: bool = False) -> list[InputFile]:
    """In the order of the names; a glob's or a folder's files in the order of theirs."""
    others: list[str] = []
    files = [file for name in names for file in _files_of(name, key, others)]
    if others and not quiet:
        log.warning(
            "Passing over %d file(s) of no known format, such as %s", len(others), others[0]
        )
    seen = set()
    for file in files:
        if (place := file.identity[0]) in seen:
            raise UserError(f"{key} names {file.name} twice.")
        seen.add(place)
    return files


@contextmanager
def reaching(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each file system passes on its own client's errors
        kind = UnreachableError if is_url(name) else UserError
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise kind(f"{key}: cannot read {name} ({cause}).") from None


def _files_of(name: str, key: str, others: list[str]) -> list[InputFile]:
    if name == DEMO_TEXT:
        return [_demo_file()]
    name = expand_name(name, key)
    with reaching(name, key):
        system, path = fsspec.filesystem("file"), str(Path(name))
        if is_url(name):
            system, path = fsspec.core.url_to_fs(name)
        if not (matches := _matches(system, path)):
            kind = UnreachableError if is_url(name) else UserError
            raise kind(f"{key}: no file matches {name}.")
        paths = (found for match in matches for found in _within(system, match, key, others))
        return [_describe(system, found, key) for found in dict.fromkeys(paths)]


def _matches(system: Any, path: str) -> list[str]:
    if system.exists(path):
        return [path]
    found = _local_glob(path) if _is_local(system) else system.glob(path)
    return sorted(name for name in found if not _COMPANION.fullmatch(posixpath.basename(name)))


def _local_glob(pattern: str) -> list[str]:
    """Unlike fsspec's, this follows links, of which the hub's cache is made."""
    return glob.glob(pattern, recursive=True)  # noqa: PTH207 (it may be absolute)


def _within(system: Any, path: str, key: str, others: list[str]) -> list[str]:
    """The file itself, or a folder's data files. Its remaining files are added to `others`."""
    if posixpath.basename(path) == _MDS_INDEX:
        return _mds_shards(system, posixpath.dirname(path), key)
    if (not _is_local(system) and named_format(path.partition("?")[0])) or not system.isdir(path):
        return [path]
    if system.exists(posixpath.join(path, _MDS_INDEX)):
        return _mds_shards(system, path, key)
    everything = _local_glob(f"{glob.escape(path)}/**") if _is_local(system) else system.find(path)
    names = sorted(
        name
        for name in everything
        if not re.search(r"/\.|\.(partial|patcher|scoring)/", name.removeprefix(path))
        and not (_is_local(system) and Path(name).is_dir())
    )
    if sets := [posixpath.dirname(name) for name in names if name.endswith(f"/{_MDS_INDEX}")]:
        raise UserError(f"{key}: {path} holds MDS datasets. Name one of them: {', '.join(sets)}.")
    names = [name for name in names if not _COMPANION.fullmatch(posixpath.basename(name))]
    data = [name for name in names if named_format(name)]
    if len(kinds := {named_format(name): name for name in data}) != 1:
        found = f"files of several kinds ({', '.join(kinds.values())})" if kinds else "no raw text"
        raise UserError(
            f"{key}: the folder {path} holds {found}. Name its files, a glob such as "
            f"'{path}/*.jsonl', or an indexed prefix."
        )
    others += [n for n in names if not (named_format(n) or n.endswith((".bin", ".idx")))]
    return data


def _mds_shards(system: Any, folder: str, key: str) -> list[str]:
    index, shards = posixpath.join(folder, _MDS_INDEX), []
    try:
        for shard in json.loads(system.cat_file(index))["shards"]:
            forms = [form for form in (shard["raw_data"], shard["zip_data"]) if form]
            paths = [posixpath.join(folder, form["basename"]) for form in forms]
            if (present := next(filter(system.exists, paths), None)) is None:
                raise UserError(f"{key}: {index} lists {paths[-1]}, which is missing.")
            if named_format(present) != "mds":
                raise UserError(f"{key}: {present} is no MDS shard in plain, gz, bz2 or zstd form.")
            shards.append(present)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{key}: {index} is not the index of MDS shards ({error!r}).") from None
    return shards


def _describe(system: Any, path: str, key: str) -> InputFile:
    if not _is_local(system):
        info = system.info(path)
        version = next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), "")
        return InputFile(system.unstrip_protocol(path), path, info["size"] or 0, version, system)
    status = Path(path).stat()
    if not Path(path).is_file():
        raise UserError(f"{key}: {path} is a pipe or a device. Name a file; it may be compressed.")
    return InputFile(path, path, status.st_size, str(status.st_mtime_ns), system)


def _demo_file() -> InputFile:
    content = "".join(json.dumps({"text": text}) + "\n" for text in demo.documents()).encode()
    system, path = fsspec.filesystem("memory"), "/megalm/demo.jsonl"
    system.pipe_file(path, content)
    return InputFile(DEMO_TEXT, path, len(content), "", system)


def _is_local(system: Any) -> bool:
    return isinstance(system, LocalFileSystem)
