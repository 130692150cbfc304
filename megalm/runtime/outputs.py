"""Writing a command's output so that it is whole or absent, and has one writer at a time.

A job claims its output before any slow work. The claim is a hidden work folder, inside an output
folder (which may be a mount point) or beside an output file:

    .megalm-partial/lock, lease    keep a second job out; see `locks`
    .megalm-partial/job-ID/new/    what the job writes, until it is moved into place
    .megalm-partial/job-ID/old/    what it replaces, until all of the new is in place
    .megalm-partial/job-ID/moving  exists during that exchange, and lists the new names

The work folder is deleted when the job ends. The next job clears what a killed one left in it.
Throughout, `flag` is the flag or config key that names the output. Error messages begin with it.
"""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from megalm.errors import TrainingError, UserError
from megalm.files import PARTIAL, fsync
from megalm.runtime import locks
from megalm.runtime.logs import flush_stdout

_NEW = "new"
_OLD = "old"
_MOVING = "moving"
_WRITE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS
# A work folder is named "." + the output's name + `PARTIAL`, and a name has at most 255 bytes.
_MAX_NAME_BYTES = 255 - len(".") - len(PARTIAL)
# Each job that ends while this one waits for the lock deletes the work folder, and so costs a try.
_MAX_LOCK_TRIES = 10_000


@dataclass(frozen=True)
class Claim:
    """The right to write one output."""

    path: Path  # as the user named it
    scratch: Path  # the folder `job-ID`, for temporary files. It is deleted when the claim ends

    @property
    def new(self) -> Path:
        """The folder to write the output's files into."""
        return self.scratch / _NEW

    @property
    def folder(self) -> Path:
        """The folder that holds the work folder and that `move_in` fills, with links resolved."""
        return self.scratch.parent.parent

    def existing_entries(self) -> list[Path]:
        """Return the files and folders in `folder`, apart from the work folder."""
        return [entry for entry in self.folder.iterdir() if entry.name != PARTIAL]

    def flush_and_check(self) -> None:
        """Flush what is in `new` to the disk, and check that the claim still holds."""
        for written in self.new.rglob("*"):
            fsync(written)
        locks.check_leases()

    def move_in(self, names: Sequence[str], replaced: Sequence[str] = ()) -> None:
        """Remove `replaced` from the folder and move `names` into it from `new`, each in order.

        If a move fails, the folder is put back as it was when the claim ends. If the job is killed,
        the next job that claims the output puts the folder back.
        """
        self.flush_and_check()
        (self.scratch / _OLD).mkdir()
        (self.scratch / _MOVING).write_text(json.dumps(list(names)))
        for name in replaced:
            (self.folder / name).rename(self.scratch / _OLD / name)
        for name in names:
            (self.new / name).rename(self.folder / name)
        (self.scratch / _MOVING).unlink()


@contextmanager
def claim_folder(folder: Path, flag: str) -> Iterator[Claim]:
    """Claim an output folder, which is created if need be. Raise `UserError` if it is taken."""
    with _claim(folder, Path(os.path.realpath(folder), PARTIAL), flag, wait=False) as claim:
        yield claim


@contextmanager
def claim_name(
    path: Path, flag: str, *, wait: bool = False, shown: Path | None = None
) -> Iterator[Claim]:
    """Claim an output file, or the files that start with a prefix.

    With `wait`, wait for another job's claim to end instead of raising `UserError`. Messages name
    `shown` in place of `path`, if it is given.
    """
    require_name(path, flag)
    name = os.fsdecode(os.fsencode(path.name)[:_MAX_NAME_BYTES])
    work = Path(os.path.realpath(path.parent), f".{name}{PARTIAL}")
    with _claim(shown or path, work, flag, wait) as claim:
        yield claim


def require_name(prefix: Path, flag: str) -> None:
    """Raise `UserError` if an output prefix ends in no file name, as `.` and `..` do."""
    if prefix.name in ("", ".."):
        raise UserError(f"{flag}: {prefix} is a folder. Add a name, as in {prefix / 'corpus'}.")


def claimed_names(folder: Path) -> list[str]:
    """Return the names in `folder` that a running or killed job has claimed."""
    return [work.name[1:].removesuffix(PARTIAL) for work in folder.glob(f".*{PARTIAL}")]


@contextmanager
def new_file(file: Path, flag: str) -> Iterator[Path]:
    """Claim `file`, and yield a temporary path, which replaces `file` once the block has ended.

    If the block raises, `file` stays as it was. A pipe or a device cannot be replaced, so it is
    yielded itself, without a claim. Raise `UserError` for a folder or a read-only file.
    """
    with explain_write_errors(file, flag):
        if file.is_dir():
            raise UserError(f"{flag}: {file} is a folder. Name a file.")
        if file.exists() and not file.is_file():  # a pipe or a device cannot be replaced
            yield file
            return
        if file.exists() and not os.access(file, os.W_OK):
            raise UserError(f"{flag}: cannot write {file}: it is read-only.")
        final = Path(os.path.realpath(file))
        with claim_name(final, flag, shown=file) as claim:
            written = claim.new / final.name
            yield written
            if final.exists():
                shutil.copymode(final, written)
            claim.flush_and_check()
            written.replace(final)


@contextmanager
def explain_write_errors(path: object, flag: str) -> Iterator[None]:
    """Turn a failed write into a `UserError` that names `path` and the cause."""
    try:
        yield
    except Exception as error:
        cause = io_error_cause(error)
        if cause is None:
            raise
        raise UserError(f"{flag}: cannot write {path}: {cause}.") from None


@contextmanager
def explain_unclaimed_write_errors() -> Iterator[None]:
    """Turn a command's failed write outside its claimed outputs into a `UserError`.

    Only `_WRITE_ERRORS`, such as a full disk, are turned. Standard output is flushed as the block
    ends, so that a failure to write it is reported too.
    """
    try:
        yield
        flush_stdout()
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        flush_stdout()
        target = error.filename or "standard output or a temporary file ($TMPDIR)"
        raise UserError(f"Cannot write to {target}: {error.strerror}.") from None


def io_error_cause(error: Exception) -> str | None:
    """Return the system's words for an I/O error, or None if `error` is another kind."""
    if isinstance(error, UserError | TrainingError):
        return None
    rust_error = re.search(r"\(os error (\d+)\)", str(error))  # of safetensors or tokenizers
    if rust_error:
        return os.strerror(int(rust_error[1]))
    if not isinstance(error, OSError):
        return None
    if error.errno in _WRITE_ERRORS:  # its file name may be that of a copy's source
        return os.strerror(error.errno)
    cause = error.strerror or str(error)
    if error.filename and PARTIAL not in str(error.filename):
        return f"{cause} ({error.filename})"
    return cause


@contextmanager
def _claim(path: Path, work: Path, flag: str, wait: bool) -> Iterator[Claim]:
    """Lock the work folder `work` for the output `path`, clear what killed jobs left, and yield.

    Without `wait`, raise `UserError` if another job has the lock.
    """
    with explain_write_errors(path, flag), ExitStack() as stack:
        try:
            _lock(work, stack, wait)
        except BlockingIOError:
            raise UserError(
                f"{flag}: Another job is writing {path}: {locks.holder_of(work)}. Wait for it or "
                "stop it, or name another output."
            ) from None
        for killed in work.glob("job-*"):
            _discard(killed)
        claim = Claim(path, work / f"job-{uuid.uuid4().hex[:12]}")
        stack.callback(_discard, claim.scratch)
        claim.new.mkdir(parents=True)
        yield claim


def _lock(work: Path, stack: ExitStack, wait: bool) -> None:
    """Make the work folder and lock it, until `stack` closes."""
    tries = 0
    while True:
        try:
            _make_folders(work, stack)
            stack.enter_context(locks.exclusive(work, wait=wait))
            return
        # A job that just ended may have removed the folder. If it did so after `mkdir` had found
        # the folder, that raises `FileExistsError`.
        except (FileNotFoundError, FileExistsError):
            tries += 1
            if tries == _MAX_LOCK_TRIES:
                raise


def _make_folders(work: Path, stack: ExitStack) -> None:
    """Make `work` and its missing parents. When `stack` closes, delete those that are empty."""
    missing = [folder for folder in work.parents if not os.path.lexists(folder)]
    nearest = work.parents[len(missing)]
    if not nearest.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, f"{nearest} is a file, where a folder should be")
    for folder in [*reversed(missing), work]:
        stack.callback(_remove_if_empty, folder)
        folder.mkdir(exist_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _discard(scratch: Path) -> None:
    """Delete a job's files. If the job ended within `move_in`, first undo its moves."""
    if (scratch / _MOVING).exists() and not scratch.is_symlink():
        _undo_moves(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def _undo_moves(scratch: Path) -> None:
    """Put the output folder back as it was before an unfinished `Claim.move_in`."""
    folder = scratch.parent.parent
    names = []
    with suppress(ValueError):  # if the list is cut short, nothing has moved yet
        names = json.loads((scratch / _MOVING).read_bytes())
    for entry in list(folder.iterdir()):
        if entry.name in names and not os.path.lexists(scratch / _NEW / entry.name):
            entry.rename(scratch / _NEW / entry.name)
    for earlier in list((scratch / _OLD).iterdir()):
        earlier.rename(folder / earlier.name)
    (scratch / _MOVING).unlink()
