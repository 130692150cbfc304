"""How far indexing has come: a bar on a terminal, and now and then a line in a cluster's log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15

Show = Callable[[float, int, int], None]  # the share that is done, documents, tokens


@contextmanager
def indexing_progress() -> Iterator[Show]:
    if not sys.stdout.isatty():
        yield _Lines().show
        return
    from rich import progress  # slow to import

    columns = progress.BarColumn(None), progress.TaskProgressColumn(), "{task.description}"
    # No refreshing thread, as workers are forked while the bar is up.
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda share, *counts: bar.update(
            task, completed=share, description=_counts(*counts), refresh=True
        )


class _Lines:
    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None  # a resumed job starts at some share
        self._shown = time.monotonic()

    def show(self, share: float, documents: int, tokens: int) -> None:
        now = time.monotonic()
        started, from_share = self._first = self._first or (now, share)
        if now - self._shown >= _SECONDS_BETWEEN_LINES and share > from_share:
            left = timedelta(seconds=round((now - started) * (1 - share) / (share - from_share)))
            log.info("  %.0f%% | %s | %s left", 100 * share, _counts(documents, tokens), left)
            self._shown = now


def _counts(documents: int, tokens: int) -> str:
    return f"{documents:,} documents, {tokens:,} tokens"
