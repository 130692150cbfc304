"""Writing a file so that a kill leaves the old one or the new one, and never half of either."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(file: Path, suffix: str = ".partial") -> Iterator[Path]:
    """Yields the place to write. Writers that may race each need their own `suffix`."""
    yield (partial := file.with_name(file.name + suffix))
    flush(partial)
    partial.replace(file)


def write_whole(file: Path, text: str) -> None:
    with replacing(file) as partial:
        partial.write_text(text, encoding="utf-8")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
