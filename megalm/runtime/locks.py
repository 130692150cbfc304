"""POSIX locks. Unlike `flock`'s, they hold between the nodes of GPFS, and a fork does not get them.

One ends with its process, or when that closes any descriptor of the file.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_held: set[tuple[int, Path]] = set()  # the system lets a process take its own lock twice


def take_lock(file: IO[bytes], *, wait: bool) -> bool:
    """False where the file system has no locks. Without `wait`, may raise `BlockingIOError`."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if not wait and error.errno in (errno.EACCES, errno.EAGAIN):
            raise BlockingIOError(errno.EAGAIN, "it is locked") from None
        return False
    return True


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """As `take_lock`, on a file that serves nothing else."""
    mark = os.getpid(), path.absolute()
    if not wait and mark in _held:
        raise BlockingIOError(errno.EAGAIN, "it is locked")
    with path.open("ab", buffering=0) as file:
        has_lock = take_lock(file, wait=wait)
        _held.add(mark)
        try:
            yield has_lock
        finally:
            _held.discard(mark)
