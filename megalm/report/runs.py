"""Reading a run folder for the report: the settings, the metrics and the run's jobs.

A curve is a [2, points] array, of steps and then values.
"""

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from megalm.config import parse_config
from megalm.config.model import BYTE_TOKENIZER
from megalm.config.parse import flatten_settings
from megalm.errors import UserError
from megalm.plan.work import SampleWork
from megalm.run_files import (
    CONFIG,
    METRICS,
    job_that_scored,
    read_metrics,
    read_starts,
    read_status,
)
from megalm.urls import tree_without_secrets


@dataclass(frozen=True)
class RunHistory:
    """The records of one run, finished or not, with its name and colour on the page."""

    folder: Path
    status: str
    settings: dict[str, Any]  # by dotted key, without secrets
    metrics: list[dict[str, Any]]  # the lines of `metrics.jsonl`
    jobs: list[dict[str, Any]]  # the lines of `starts.jsonl`, one for each job that trained
    parent: "RunHistory | None" = None  # of an anneal, if that run is found
    name: str = ""
    colour: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run folder, or raise `UserError`."""
        if not (folder / METRICS).is_file():
            problem = f"has no {METRICS}" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {problem}. Name a run folder.")
        try:
            config_tree = yaml.safe_load((folder / CONFIG).read_bytes())
            settings = tree_without_secrets(dict(flatten_settings(config_tree)))
            status = read_status(folder)
            metrics = list(read_metrics(folder))
            jobs = list(read_starts(folder))
        except (OSError, yaml.YAMLError, AttributeError) as error:
            raise UserError(f"Cannot read the run {folder}: {error}") from None
        return cls(folder, status, settings, metrics, jobs)

    @property
    def restarts(self) -> list[dict[str, Any]]:
        """The jobs after the first."""
        return self.jobs[1:]

    @property
    def start_step(self) -> int:
        """The step that an anneal branches from, or 0 for any other run."""
        return self.settings.get("anneal.after_step") or 0

    def parent_folders(self) -> list[Path]:
        """Return where the run that this one anneals may be, the likeliest first.

        A relative path is read from the folder where the anneal was launched, as far as `run.dir`
        shows that, and then from the current one.
        """
        name = self.settings.get("anneal.checkpoint")
        if not name:
            return []
        path = Path(os.path.expandvars(name)).expanduser()
        if path.parent.name == "checkpoints":
            path = path.parent.parent
        elif path.name == "checkpoints":
            path = path.parent
        here = self.folder.resolve()
        run_dir = Path(self.settings.get("run.dir") or "")
        launch_folder = here.joinpath(*[".."] * len(run_dir.parts))
        folders = [launch_folder / path, path]
        if path.parent == run_dir.parent:  # the two may have moved together
            folders.append(here.parent / path.name)
        return [folder.resolve() for folder in folders]

    def branch_point(self, metric: str) -> np.ndarray:
        """Return the last point of the parent's curve up to `start_step`, as [2, 0 or 1]."""
        if self.parent is None:
            return np.zeros((2, 0))
        curve = self.parent.curve(metric)
        return curve[:, curve[0] <= self.start_step][:, -1:]

    @property
    def unit(self) -> str:
        """The family and the kind of token. Losses and speeds compare only within one unit."""
        tokenizer = self.settings.get("tokenizer.name")
        token = "byte" if tokenizer == BYTE_TOKENIZER else f"token of {tokenizer}"
        return f"{self.settings.get('model.family')}, by the {token}"

    def curve(self, metric: str) -> np.ndarray:
        """Return a metric's curve. A value that was not finite is NaN, which leaves a gap."""
        points = [(line["step"], line[metric]) for line in self.metrics if metric in line]
        return np.array(points, dtype=float).reshape(-1, 2).T

    def format_last(self, metric: str, format_spec: str) -> str:
        """Return a metric's last value as text, or an empty string if the run has none."""
        _, values = self.curve(metric)
        return format(values[-1], format_spec) if len(values) else ""

    def source_curves(self, metric: str) -> dict[str, np.ndarray]:
        """Return each source's curve of a metric such as `eval_loss`."""
        points = defaultdict(list)
        for line in self.metrics:
            for source, value in (line.get(f"{metric}_by_source") or {}).items():
                points[source].append((line["step"], value))
        return {source: np.array(pairs, dtype=float).T for source, pairs in points.items()}

    def flops(self, steps: np.ndarray) -> np.ndarray:
        """Return the training FLOPs up to each of these steps.

        Between two lines of the metrics, the FLOPs are taken to grow with the tokens. For a run
        that recorded no FLOPs, they are estimated from its tokens and its config, and are NaN if
        that config is invalid.
        """
        token_totals = self._running_total("tokens")
        tokens = np.interp(steps, *token_totals)
        flop_steps, flop_totals = self._running_total("flops")
        if len(flop_steps) == 1:  # only the point at step 0
            return tokens * self._flops_per_token()
        tokens_at_flop_steps = np.interp(flop_steps, *token_totals)
        return np.interp(tokens, tokens_at_flop_steps, flop_totals)

    def bits_by_flops(self) -> np.ndarray:
        """Return [2, evaluations]: the training FLOPs, and the validation bits per byte.

        Step 0 is left out, as a logarithmic axis has no place for it.
        """
        curve = self.curve("eval_bits_per_byte")
        steps, bits_per_byte = curve[:, curve[0] > 0]
        return np.stack([self.flops(steps), bits_per_byte])

    def phases(self) -> list[tuple[float, str]]:
        """Return each phase that the run has reached: the last step before it, and what it sets."""
        steps, tokens = self._running_total("tokens")
        reached = []
        for phase in self.settings.get("phases") or ():
            changes = dict(flatten_settings(phase))
            from_step = changes.pop("from_step", None)
            if from_step:
                step_before = from_step - 1
            else:  # it begins at a number of tokens, which may lie between two lines of metrics
                step_before = np.ceil(np.interp(changes.pop("from_tokens", 0), tokens, steps))
            if step_before < steps[-1]:
                description = ", ".join(f"{key}={value}" for key, value in changes.items())
                reached.append((step_before, description))
        return reached

    def held_out_identifiers(self, split: str) -> set[str]:
        """Return an identifier of each set of documents that the run scored for this split.

        `split` is "validation" or "test". Scores with equal identifiers were taken on the same
        documents. A run has several if a resumed job held out other ones.
        """
        scored_steps, _ = self.curve("eval_loss" if split == "validation" else "test_loss")
        first_digest = self._first_digest_after_older_jobs(split)
        identifiers = set()
        for step in scored_steps:
            digest = self._held_out_digest(split, step)
            if digest is None or digest == first_digest:
                identifiers.add(self._held_out_settings(split))
            else:
                identifiers.add(digest)
        return identifiers

    def evaluation_sampling(self) -> list[object]:
        """Return the settings that choose which held-out samples an evaluation scores.

        The list is empty if it scores them all.
        """
        settings = self.settings
        if not settings.get("eval.batches"):
            return []
        keys = ["eval.batches", "train.global_batch_size", "data.seq_length", "data.validation"]
        if not settings.get("data.validation"):  # the blends' weights then share out the samples
            keys += ["data.blend", "phases"]
        return [self.unit, *map(settings.get, keys)]

    def _held_out_digest(self, split: str, step: float) -> str | None:
        """Return the hash of the split's documents, as the job that took `step` recorded it.

        Return None if that job was of an older release, which recorded none.
        """
        digests = job_that_scored(self.jobs, step, self.start_step).get("held_out")
        return digests[split] if digests else None

    def _first_digest_after_older_jobs(self, split: str) -> str | None:
        """Return the first recorded hash of the split, if the run's first job recorded none.

        It is taken to mean the documents that the older jobs held out, so that an upgrade of
        megalm does not look like a change of the data.
        """
        digests = [job["held_out"][split] for job in self.jobs if "held_out" in job]
        if digests and "held_out" not in self.jobs[0]:
            return digests[0]
        return None

    def _held_out_settings(self, split: str) -> str:
        """Return the settings that choose a split's documents, to stand in for their hash."""
        keys = [f"data.{split}", "data.text_key", "data.text_unit"]
        later_blends = []
        if self.settings.get(f"data.{split}") is None:  # then it is split off the training sources
            keys += ["data.blend", "anneal.blend", "data.split", "data.split_order"]
            keys += ["data.validation", "data.test"]
            if self.settings.get("data.split_order") == "random":
                keys.append("run.seed")
            phases = [dict(flatten_settings(phase)) for phase in self.settings.get("phases") or ()]
            later_blends = [phase["data.blend"] for phase in phases if phase.get("data.blend")]
        return repr([*map(self.settings.get, keys), *later_blends])

    def _running_total(self, metric: str) -> np.ndarray:
        """Return the curve of a metric that counts up, with a point for 0 at step 0 in front."""
        return np.hstack([np.zeros((2, 1)), self.curve(metric)])

    def _flops_per_token(self) -> float:
        """Return the training FLOPs for a token by the run's config, or NaN if that is invalid."""
        file = self.folder / CONFIG
        try:
            config = parse_config(yaml.safe_load(file.read_bytes()), str(file))
        except UserError:  # for example, its family is not installed here
            return math.nan
        sample_tokens = config.model.typical_sample_tokens(config.data.seq_length)
        return SampleWork.from_config(config).flops / sample_tokens
