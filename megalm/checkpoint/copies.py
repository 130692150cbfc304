"""Uploading checkpoints to the fsspec URL in `checkpoint.copy_to`, and fetching them back.

Each checkpoint is copied to `URL/step_NNNNNNNN`. Its `SHA256SUMS` is uploaded last, so a copy is
complete if it has that file.
"""

import hashlib
import logging
import posixpath
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

import fsspec

from megalm.checkpoint import checksums
from megalm.checkpoint.checksums import MANIFEST, SUMS_FILE
from megalm.checkpoint.folder import Checkpoint, new_partial_folder, publish
from megalm.checkpoint.manifest import Manifest, RunIdentity, step_folder, step_number
from megalm.checkpoint.retention import set_aside, set_aside_folder
from megalm.config.paths import expand_name
from megalm.errors import UserError
from megalm.runtime.coordinator import Coordinator
from megalm.urls import is_redacted, without_secrets

log = logging.getLogger(__name__)

_STEP_IN_PATH = re.compile(r"(?:^|/)step_(\d+)/?$")


class RemoteCopies:
    """The copies of a run's checkpoints under one URL.

    The methods raise `OSError` for whatever goes wrong at the URL, and for a request that makes no
    progress for `timeout_minutes`.
    """

    def __init__(self, url: str, timeout_minutes: float | None) -> None:
        if is_redacted(url):
            raise UserError(
                f"checkpoint.copy_to: {url} is a URL as a run stores it, without its credentials "
                "or query. Give the whole one."
            )
        self.url = without_secrets(url)  # for messages
        self._timeout_seconds = None if timeout_minutes is None else 60 * timeout_minutes
        self._transfer_progress = fsspec.Callback()
        expanded_url = expand_name(url, "checkpoint.copy_to")
        try:
            self._filesystem, self._root = fsspec.url_to_fs(expanded_url)
        except (ImportError, ValueError) as error:
            raise UserError(f"checkpoint.copy_to: cannot open {url}: {error}") from None

    def steps(self) -> list[int]:
        """Return the steps that have a complete copy, the oldest first."""
        matches = [_STEP_IN_PATH.search(path) for path in self._call(self._list_root)]
        steps = sorted(int(match[1]) for match in matches if match)
        return [step for step in steps if self._exists(self._remote_path(step, SUMS_FILE))]

    def newest_run(self) -> RunIdentity | None:
        """Return which run saved the newest copy with an intact manifest, if there is one."""
        for step in reversed(self.steps()):
            manifest = self._read_or_empty(step, MANIFEST)
            checksum = hashlib.sha256(manifest).hexdigest()
            if checksum.encode() in self._read_or_empty(step, SUMS_FILE):
                return RunIdentity.parse(manifest)
        return None

    def mark_incomplete(self, step: int) -> None:
        """Rename a copy's `SHA256SUMS`, so that no job resumes from that copy. Delete nothing."""
        sums_file = self._remote_path(step, SUMS_FILE)
        if self._exists(sums_file):
            self._call(self._filesystem.mv, sums_file, f"{sums_file}.set_aside")

    def upload(self, folder: Path, coordinator: Coordinator) -> bool:
        """Upload a checkpoint, sharing its files out over the ranks, and return True.

        Return False if an identical copy is there already. Raise `OSError` if the URL holds another
        run's copies.
        """
        names = coordinator.run_on_rank0(partial(self._begin_upload, folder))
        if not names:
            return False
        coordinator.map(partial(self._upload_file, folder), names)
        coordinator.run_on_rank0(partial(self._upload_file, folder, SUMS_FILE))
        return True

    def restore(self, steps: list[int], run: Path, coordinator: Coordinator) -> Checkpoint | None:
        """Fetch the last intact copy among `steps` into the run folder, and return the checkpoint.

        Return None if no copy is intact. The run must have no intact checkpoint of those steps: a
        step folder that is in the way is set aside as damaged.
        """

        def move_into_run(fetched: Path, final: Path) -> None:
            if final.exists():
                set_aside(final, set_aside_folder(run, "damaged"))
            publish(fetched, final)

        for step in reversed(steps):
            log.info("Fetching step %d from %s", step, self.url)
            fetched = coordinator.run_on_rank0(lambda: new_partial_folder(run))
            problem = self._download_and_verify(step, fetched, coordinator)
            if problem is None:
                final = step_folder(run, step)
                coordinator.run_on_rank0(partial(move_into_run, fetched, final))
                return Checkpoint.read(final)
            log.warning("Passing over the copy of step %d, as %s.", step, problem)
        return None

    def _begin_upload(self, folder: Path) -> list[str]:
        """Return the files to upload, after marking any other copy of the step as incomplete.

        The list lacks `SHA256SUMS`, which goes last, and is empty if an identical copy exists.
        Raise `OSError` if the newest copy is another run's.
        """
        step = step_number(folder)
        if self._read_or_empty(step, SUMS_FILE) == (folder / SUMS_FILE).read_bytes():
            return []
        newest = self.newest_run()
        if newest and newest.run_id != Manifest.read(folder).run_id:
            raise OSError("it holds another run's copies")
        self.mark_incomplete(step)
        return list(checksums.read_sums(folder))

    def _upload_file(self, folder: Path, name: str) -> None:
        remote = self._remote_path(step_number(folder), name)
        local = str(folder / name)
        self._call(self._filesystem.makedirs, posixpath.dirname(remote), exist_ok=True)
        self._call(self._filesystem.put_file, local, remote, callback=self._transfer_progress)

    def _download_and_verify(self, step: int, folder: Path, coordinator: Coordinator) -> str | None:
        """Download a copy into `folder`. Return what is wrong with the copy, or else None."""
        download = partial(self._download_file, step, folder)
        coordinator.run_on_rank0(partial(download, SUMS_FILE))
        try:
            names = list(coordinator.run_on_rank0(lambda: checksums.read_sums(folder)))
        except OSError as error:
            return str(error)
        coordinator.map(download, names)
        problem = checksums.find_damage(folder, coordinator)
        if problem is None:
            checksums.seal(folder, coordinator)  # flushes the files to the disk
        return problem

    def _download_file(self, step: int, folder: Path, name: str) -> None:
        """Download one file. A missing one is skipped, and then shows up as damage."""
        local = folder / name
        local.parent.mkdir(parents=True, exist_ok=True)
        remote = self._remote_path(step, name)
        if self._exists(remote):
            progress = self._transfer_progress
            self._call(self._filesystem.get_file, remote, str(local), callback=progress)

    def _list_root(self) -> list[str]:
        self._filesystem.invalidate_cache()
        try:  # asking `exists` first would take a failed connection for an empty folder
            return list(self._filesystem.ls(self._root, detail=False))
        except FileNotFoundError:
            return []

    def _exists(self, remote: str) -> bool:
        return bool(self._call(self._filesystem.exists, remote))

    def _read_or_empty(self, step: int, name: str) -> bytes:
        """Return the content of a copy's file, or no bytes if the file does not exist."""
        remote = self._remote_path(step, name)
        if not self._exists(remote):
            return b""
        return bytes(self._call(self._filesystem.cat_file, remote))

    def _remote_path(self, step: int, name: str) -> str:
        return posixpath.join(self._root, step_folder(Path(), step).name, name)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return the result of a file system's function. Raise `OSError` if it fails or stalls.

        The function runs in a thread that can be abandoned, since few of fsspec's drivers time out.
        """
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(function(*args, **kwargs))
            except Exception as error:  # each driver has its own exception classes
                message = without_secrets(str(error) or repr(error))
                result.set_exception(OSError(message))

        threading.Thread(target=run, daemon=True).start()
        while True:
            bytes_before = self._transfer_progress.value
            if wait([result], self._timeout_seconds).done:
                return result.result()
            if self._transfer_progress.value == bytes_before:
                raise OSError("no progress within run.timeout_minutes")
