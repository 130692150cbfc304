"""Turning file names, globs, folders and URLs into a list of files."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from megalm.config.paths import DEMO_TEXT, expand_name
from megalm.data import demo
from megalm.data.readers.folders import DataFileFinder, find_descriptions, is_local
from megalm.data.readers.formats import format_from_name
from megalm.data.readers.splits import select_split
from megalm.errors import UserError
from megalm.urls import is_redacted, redact_url, without_secrets

log = logging.getLogger(__name__)

_RUN_SOURCE_KEYS = ("data.blend", "data.validation", "data.test")
# The entries in which fsspec's file systems give something that changes with a file's content.
_VERSION_FIELDS = ("mtime", "ETag", "etag", "LastModified", "Last-Modified", "blob_id", "created")


class UnreachableError(UserError):
    """A remote source could not be listed or read."""


@dataclass(frozen=True)
class InputFile:
    """A local or remote file of raw data."""

    name: str  # what messages call it; a URL has no credentials here
    path: str  # its path on `filesystem`
    size: int  # in bytes
    version: str  # a modification time or an ETag, which changes when the content does
    filesystem: Any = field(compare=False, repr=False)  # from fsspec

    @property
    def is_local(self) -> bool:
        return is_local(self.filesystem)

    @property
    def location(self) -> str:
        """The text that tells this file from every other, and that is safe to store."""
        location = str(Path(self.path).resolve()) if self.is_local else self.name
        if is_redacted(location):
            # The hidden query of a URL may be all that tells two files apart.
            return hashlib.sha256(self.path.encode()).hexdigest()
        return location

    @property
    def identity(self) -> list[object]:
        """The location, size and version, which stand for the file's content in a cache key."""
        return [self.location, self.size, self.version]

    def open(self) -> BinaryIO:
        """Open the file's bytes, without decompressing them."""
        if self.is_local:
            return Path(self.path).open("rb")
        return self.filesystem.open(self.path, "rb")


def is_url(name: str) -> bool:
    """Return whether the name is a URL. It may be a chained one of fsspec, as `zip::s3://...`."""
    return bool(re.match(r"(\w+::)*[\w+.-]+://", name))


def list_files(
    names: Sequence[str],
    key: str,
    *,
    quiet: bool = False,
    check_folders: bool = False,
    all_splits: bool = False,
) -> list[InputFile]:
    """Return the files of each name in turn. Those of a glob or a folder are sorted by name.

    Args:
        names: Files, globs, folders and URLs.
        key: The flag or config key that gave the names. Messages name it, and it decides which
            split of a folder is taken.
        quiet: Log nothing about the files that are left out.
        check_folders: Refuse a folder if it has files that may hold text and would not be read.
            This is always done unless `key` is one of a run's sources, since a run that is under
            way must go on with the files that it had.
        all_splits: Take all files, even if their names show training and held-out splits.
    """
    finder = DataFileFinder(key, check_folders=check_folders or key not in _RUN_SOURCE_KEYS)
    files = []
    for name in names:
        files += _list_one_name(name, finder, quiet=quiet, all_splits=all_splits)
    if finder.skipped and not quiet:
        log.warning(
            "Passing over %d file(s) that are not read as data, such as %s",
            len(finder.skipped),
            finder.skipped[0],
        )

    locations = set()
    for file in files:
        location = file.location
        if location in locations:
            raise UserError(f"{key} names {file.name} twice.")
        locations.add(location)
    return files


@contextmanager
def explain_read_errors(name: str, key: str) -> Iterator[None]:
    """Turn any error in the block into a `UserError`, or an `UnreachableError` for a URL."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each file system passes on the errors of its client library
        error_class = UnreachableError if is_url(name) else UserError
        cause = getattr(error, "strerror", None)
        if not cause:
            cause = f"{type(error).__name__}: {error}"
        raise error_class(f"{key}: cannot read {name} ({cause}).") from None


def _list_one_name(
    name: str, finder: DataFileFinder, *, quiet: bool, all_splits: bool
) -> list[InputFile]:
    """Return the files of one file name, glob, folder or URL, or raise `UserError` for none.

    Without `all_splits`, a folder that is divided into splits gives only the one that `finder.key`
    is for. For a URL that gives no files, the error is an `UnreachableError`.
    """
    if name == DEMO_TEXT:
        return [_demo_file()]
    key = finder.key
    # `redact_url` also remembers a URL, so that later messages can hide its secrets. So it is
    # called both before and after the environment variables in the name are expanded.
    redact_url(name)
    name = expand_name(name, key)
    shown_name = redact_url(name)
    if is_redacted(name):
        raise UnreachableError(
            f"{key}: {name} is a URL as a run stores it, without its credentials or query. Give "
            f"the whole one in {key}."
        )

    with explain_read_errors(name, key):
        if is_url(name):
            filesystem, pattern = fsspec.core.url_to_fs(name)
        else:
            filesystem = fsspec.filesystem("file")
            pattern = str(Path(name))
        paths = finder.find(filesystem, pattern)
        if not paths:
            error_class = UnreachableError if is_url(name) else UserError
            raise error_class(f"{key}: no file matches {name}.")

        selected = paths
        is_premasked = format_from_name(paths[0]) == "hdf5"  # `write_premasked` splits these
        if len(paths) > 1 and not (is_premasked or all_splits):
            selected = select_split(paths, shown_name, key, is_folder=filesystem.isdir(pattern))
        left_out = sorted(set(paths) - set(selected))
        if left_out and not quiet:
            log.info(
                "%s: leaving out %d file(s) of other splits, such as %s",
                key,
                len(left_out),
                without_secrets(left_out[0]),
            )
        descriptions = find_descriptions(selected)
        if descriptions and not quiet:
            log.warning(
                "%s: %s is read as data, but may only describe it.",
                key,
                without_secrets(descriptions[0]),
            )
        return [_stat_file(filesystem, path, key) for path in selected]


def _stat_file(filesystem: Any, path: str, key: str) -> InputFile:
    """Return the file at a path, with its size and version. A pipe or device is a `UserError`."""
    if is_local(filesystem):
        status = Path(path).stat()
        if not Path(path).is_file():
            raise UserError(
                f"{key}: {path} is a pipe or a device. Name a file; it may be compressed."
            )
        version = str(status.st_mtime_ns)
        return InputFile(
            name=path, path=path, size=status.st_size, version=version, filesystem=filesystem
        )

    info = filesystem.info(path)
    versions = [str(info[name]) for name in _VERSION_FIELDS if info.get(name)]
    return InputFile(
        name=redact_url(filesystem.unstrip_protocol(path)),
        path=path,
        size=info["size"] or 0,  # a server may not tell the size
        version=versions[0] if versions else "",
        filesystem=filesystem,
    )


def _demo_file() -> InputFile:
    """Return the built-in demo text, as a JSONL file in memory."""
    content = "".join(json.dumps({"text": text}) + "\n" for text in demo.documents()).encode()
    filesystem = fsspec.filesystem("memory")
    path = "/megalm/demo.jsonl"
    filesystem.pipe_file(path, content)
    return InputFile(
        name=DEMO_TEXT, path=path, size=len(content), version="", filesystem=filesystem
    )
