"""How far a job has come: a bar on a terminal, and plain lines in a cluster's log."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15


class ProgressDisplay:
    def __init__(self, total: float | None, is_shown: bool = True) -> None:
        self._total, self._shown = total, time.monotonic()
        self._first: tuple[float, float] | None = None  # a resumed job starts with some done
        self._bar: Any = None
        if is_shown and sys.stdout.isatty():
            from rich import progress  # slow to import

            text = progress.TextColumn("{task.description}", markup=False)
            # No refreshing thread, as workers are forked while the bar is up.
            self._bar = progress.Progress(progress.BarColumn(None), text, auto_refresh=False)
            self._task = self._bar.add_task("", total=total)
            self._bar.start()

    @property
    def is_live(self) -> bool:
        return self._bar is not None

    def show(self, done: float, text: str, seconds_left: float | None = None) -> None:
        """Given no `seconds_left`, it estimates them, and logs a line only now and then."""
        now, is_due = time.monotonic(), True
        started, before = self._first = self._first or (now, done)
        if seconds_left is None:
            is_due = now - self._shown >= _SECONDS_BETWEEN_LINES
            seconds_left = (now - started) * ((self._total or 0) - done) / (done - before or 1)
        text += f" | {timedelta(seconds=round(min(seconds_left, 1e12)))} left"
        if self._bar:
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        elif is_due:
            log.info("%s", text)
            self._shown = now

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
