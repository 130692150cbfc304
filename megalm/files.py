"""Handling files so that a kill leaves none half written, and none is replaced by mistake."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


@contextmanager
def replacing(file: Path, suffix: str = ".megalm-partial") -> Iterator[Path]:
    """Yields the place to write. Writers that may race each need their own `suffix`."""
    yield (partial := file.with_name(file.name + suffix))
    flush(partial)
    partial.replace(file)


def write_whole(file: Path, text: str) -> None:
    with replacing(file) as partial:
        partial.write_text(text, encoding="utf-8")


def first_free(numbered: Callable[[int], Path]) -> Path:
    return next(path for path in map(numbered, count()) if not path.exists())


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
