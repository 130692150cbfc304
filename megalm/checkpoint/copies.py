"""Copies of checkpoints under an fsspec URL. One is complete once it has its list of sums."""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import fsspec

from megalm.checkpoint import checksums
from megalm.checkpoint.folder import partial_folder, publish, step_folder, step_of
from megalm.errors import UserError
from megalm.runtime.team import Team

log = logging.getLogger(__name__)


class Copies:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self._system, self._root = fsspec.url_to_fs(os.path.expandvars(url))
        except (ImportError, ValueError) as error:
            raise UserError(f"checkpoint.copy_to: cannot open {url}: {error}") from None

    def upload(self, folder: Path, team: Team) -> None:
        def unmark() -> None:
            """Copies from this step on are of a course that the run has left."""
            for step in (step for step in self._steps() if step >= step_of(folder)):
                mark = self._path(step, checksums.FILE)
                with _as_os_errors():
                    self._system.mv(mark, f"{mark}.set_aside")

        def put(name: str) -> None:
            path = self._path(step_of(folder), name)
            with _as_os_errors():
                self._system.makedirs(posixpath.dirname(path), exist_ok=True)
                self._system.put_file(str(folder / name), path)

        team.lead(unmark)
        team.map(put, list(team.lead(lambda: checksums.listed(folder))))
        team.lead(lambda: put(checksums.FILE))

    def restore(self, run: Path, team: Team, up_to: int | None) -> None:
        """Fetch the newest good copy into the run, if there are copies."""
        try:
            steps = team.lead(self._steps)
            for step in reversed([step for step in steps if step <= (up_to or step)]):
                log.info("Fetching step %d from %s", step, self.url)
                folder = team.lead(lambda: partial_folder(run))
                if (problem := self._fetch(step, folder, team)) is None:
                    team.lead(partial(publish, folder, step_folder(run, step)))
                    return
                log.warning("Passing over the copy of step %d, as %s.", step, problem)
        except OSError as error:
            raise UserError(f"checkpoint.copy_to: cannot fetch from {self.url}: {error}") from None
        if steps:
            raise UserError(f"checkpoint.copy_to: {self.url} has no good copy to resume from.")

    def _fetch(self, step: int, folder: Path, team: Team) -> str | None:
        """Returns the damage."""

        def get(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with _as_os_errors():
                if self._system.exists(path := self._path(step, name)):
                    self._system.get_file(path, str(folder / name))

        team.lead(lambda: get(checksums.FILE))
        try:
            names = list(team.lead(lambda: checksums.listed(folder)))
        except OSError as error:
            return str(error)
        team.map(get, names)
        if (problem := checksums.damage(folder, team)) is None:
            checksums.seal(folder, team)
        return problem

    def _steps(self) -> list[int]:
        with _as_os_errors():
            self._system.invalidate_cache()
            found = self._system.ls(self._root, detail=False) if self._exists() else []
            names = (re.search(r"(?:^|/)step_(\d+)/?$", path) for path in found)
            steps = sorted(int(name[1]) for name in names if name)
            return [s for s in steps if self._system.exists(self._path(s, checksums.FILE))]

    def _exists(self) -> bool:
        """Unlike `exists`, this does not take a failed connection for an empty place."""
        try:
            self._system.info(self._root)
        except FileNotFoundError:
            return False
        return True

    def _path(self, step: int, name: str) -> str:
        return posixpath.join(self._root, step_folder(Path(), step).name, name)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of fsspec's drivers has its own
        raise OSError(str(error) or repr(error)) from None
