"""Writing metrics to `metrics.jsonl`, and on request to TensorBoard and Weights & Biases."""

import json
import math
import mmap
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from megalm.checkpoint.retention import set_aside_folder
from megalm.config import RunConfig
from megalm.errors import TrainingError, UserError
from megalm.files import write_atomically
from megalm.run_files import METRICS
from megalm.strict_json import finite_or_null
from megalm.training.resume.run_folder import reporting_write_errors
from megalm.urls import without_secrets

# Each value is a number, None, or a dict of such values, for each source, layer or task.
Metrics = dict[str, Any]


class Sink(Protocol):
    """Somewhere that metrics are written to."""

    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    """The run's `metrics.jsonl`, with one JSON object on each line.

    `resumed_step` is the step of this job's checkpoint, or -1 for a new run. The lines of later
    steps, which an earlier job wrote, are moved to the run's `set_aside/` folder, as those steps
    are taken again.
    """

    def __init__(self, file: Path, resumed_step: int) -> None:
        with reporting_write_errors(file):
            self._file = file.open("a+b", buffering=0)
            if file.stat().st_size:
                self._move_later_lines(resumed_step, set_aside_folder(file.parent, METRICS))

    def write(self, step: int, metrics: Metrics) -> None:
        line = {"step": step} | finite_or_null(metrics)
        try:
            self._file.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            raise TrainingError(f"Cannot write to {self._file.name}: {error.strerror}.") from None

    def close(self) -> None:
        self._file.close()

    def _move_later_lines(self, resumed_step: int, destination: Path) -> None:
        """Move the lines after those of `resumed_step` to the end of the file `destination`."""
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            cut_offset = _offset_after_step(text, resumed_step)
            later_lines = text[cut_offset:]
        if later_lines:
            destination.parent.mkdir(exist_ok=True)
            with destination.open("ab") as file:
                file.write(later_lines.removesuffix(b"\n") + b"\n")
            self._file.truncate(cut_offset)


class TensorBoard:
    """TensorBoard's event files. Earlier jobs' events after `resumed_step` are hidden."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # optional, and slow to import

        self._folder = folder
        with reporting_write_errors(folder):
            self._writer = SummaryWriter(str(folder), purge_step=resumed_step + 1)

    def write(self, step: int, metrics: Metrics) -> None:
        with reporting_write_errors(self._folder):
            for name, value in _finite_scalars(metrics).items():
                self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        with reporting_write_errors(self._folder):
            self._writer.close()


class WeightsAndBiases:
    """A W&B run. The run folder keeps its id, so that a resumed run goes on in the same charts."""

    def __init__(self, config: RunConfig) -> None:
        import wandb  # optional, and slow to import

        # W&B's metadata holds the command line, so it is turned off if that has credentials.
        command_has_secrets = any(word != without_secrets(word) for word in sys.argv)
        id_file = config.run_dir / "wandb_id"
        run_id = id_file.read_text().strip() if id_file.exists() else uuid.uuid4().hex
        try:
            self._run = wandb.init(
                project=config.log.wandb_project,
                name=config.run_dir.resolve().name,
                id=run_id,
                resume="allow",
                dir=config.run_dir,
                config=config.without_secrets().model_dump(mode="json"),
                settings=wandb.Settings(x_disable_meta=command_has_secrets),
            )
        except wandb.Error as error:
            raise UserError(
                f"log.wandb_project: W&B did not start ({error}). Run `wandb login`, or set "
                "WANDB_MODE=offline on nodes without a network."
            ) from None
        with reporting_write_errors(id_file):
            write_atomically(id_file, run_id)
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step} | _finite_scalars(metrics))

    def close(self) -> None:
        self._run.finish()


def open_local_sinks(config: RunConfig, resumed_step: int) -> list[Sink]:
    """Open the sinks that write only into the run folder."""
    sinks: list[Sink] = [JsonLines(config.run_dir / METRICS, resumed_step)]
    if config.log.tensorboard:
        sinks.append(TensorBoard(config.run_dir / "tensorboard", resumed_step))
    return sinks


def _offset_after_step(text: mmap.mmap, step: int) -> int:
    """Return the offset of the first line that is of a later step, or of an unfinished last line.

    If there is neither, return the length of `text`. The search goes back from the end, so that a
    long run resumes as fast as a short one.
    """
    offset = text.rfind(b"\n") + 1
    line_end = offset
    while line_end:
        line_begin = text.rfind(b"\n", 0, line_end - 1) + 1
        with suppress(ValueError, KeyError, TypeError):  # this skips a line without a step
            if json.loads(text[line_begin:line_end])["step"] <= step:
                break
            offset = line_begin
        line_end = line_begin
    return offset


def _finite_scalars(metrics: Metrics) -> dict[str, float]:
    """Return the finite metrics as one flat dict, with `metric/key` for a nested dict's entries."""
    scalars: Metrics = {}
    for name, value in metrics.items():
        if isinstance(value, dict):
            for key, number in _finite_scalars(value).items():
                scalars[f"{name}/{key}"] = number
        else:
            scalars[name] = value
    return {
        name: value for name, value in scalars.items() if value is not None and math.isfinite(value)
    }
