"""Progress for a person: a bar on a terminal, and plain lines in a cluster's log."""

import logging
from datetime import timedelta
from typing import Protocol

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megalm.training.metrics.sinks import Metrics

log = logging.getLogger(__name__)


class Display(Protocol):
    def show(self, step: int, metrics: Metrics, seconds_left: float) -> None: ...

    def close(self) -> None: ...


class Lines:
    def __init__(self, steps: int | None) -> None:
        self._steps = steps or "?"

    def show(self, step: int, metrics: Metrics, seconds_left: float) -> None:
        norm = metrics["grad_norm"]
        update = "update skipped" if norm is None else f"grad norm {norm:.3g}"
        loss, *pace = _fields(metrics, seconds_left)
        fields = [f"step {step}/{self._steps}", loss, f"lr {metrics['lr']:.2e}", update, *pace]
        log.info("%s", " | ".join(fields))

    def close(self) -> None:
        pass


class Bar:
    def __init__(self, steps: int | None, done: int) -> None:
        text = TextColumn("{task.description}", markup=False)
        self._progress = Progress(BarColumn(bar_width=None), MofNCompleteColumn(), text)
        self._task = self._progress.add_task("", total=steps, completed=done)
        self._progress.start()

    def show(self, step: int, metrics: Metrics, seconds_left: float) -> None:
        description = " | ".join(_fields(metrics, seconds_left))
        self._progress.update(self._task, completed=step, description=description)

    def close(self) -> None:
        self._progress.stop()


def _fields(metrics: Metrics, seconds_left: float) -> list[str]:
    mfu, bits = metrics.get("mfu"), metrics.get("bits_per_byte")
    return [
        f"loss {metrics['loss']:.4f}" + ("" if bits is None else f", {bits:.3f} bits per byte"),
        f"{metrics['tokens_per_s']:,.0f} tokens/s",
        "MFU n/a" if mfu is None else f"MFU {mfu:.1%}",
        f"{timedelta(seconds=round(min(seconds_left, 1e12)))} left",
    ]
