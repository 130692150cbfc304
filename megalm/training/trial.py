"""Timing the kernel sets on the run's own model and first micro-batch, to take the fastest."""

import gc
import hashlib
import json
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch._inductor.runtime.cache_dir_utils import cache_dir

from megalm.backends.choice import Choice
from megalm.backends.kernels import Kernels
from megalm.errors import TrainingError
from megalm.models.family import Batch, Model
from megalm.runtime.devices import device_name, wait_for_device
from megalm.runtime.groups import seed_dropout
from megalm.runtime.team import Team
from megalm.training.prepare import Job

log = logging.getLogger(__name__)

_WARM_UP, _TIMED = 2, 3  # passes
_SOFTWARE = ("megalm", "megatron_core", "torch", "transformer_engine")


def with_fastest_kernels(job: Job, groups: ProcessGroupCollection, team: Team) -> Job:
    """Collective. The slowest rank's times count, so all ranks take the same set."""
    if not job.choice.rivals:
        return job
    sets = {kernels.name: kernels for kernels in (job.choice.kernels, *job.choice.rivals)}
    if (seconds := team.lead(lambda: _remembered(job))).keys() != sets.keys():
        own, problems = _trial(job, groups, sets)
        everyones = team.gather(own)
        seconds = {name: max(times[name] for times in everyones) for name in sets}
        if min(seconds.values()) == math.inf:
            raise problems[0] if problems else TrainingError("No kernels work on another rank.")
        if max(seconds.values()) < math.inf:  # a failure may not last
            team.lead(lambda: _remember(job, seconds))
    times = ", ".join(f"{name} {1000 * taken:.1f}" for name, taken in seconds.items())
    fastest = sets[min(seconds, key=seconds.__getitem__)]
    return replace(job, choice=Choice(fastest, f"the fastest; ms for a micro-batch: {times}"))


def _trial(
    job: Job, groups: ProcessGroupCollection, sets: dict[str, Kernels]
) -> tuple[dict[str, float], list[RuntimeError]]:
    mixture = job.datasets.train
    rows = mixture.rows([mixture.draw(n) for n in range(job.config.train.micro_batch_size)])
    (batch,) = job.family.collate([rows])
    seed_dropout(groups, job.config.run.seed, 0)
    seconds, problems = dict.fromkeys(sets, math.inf), []
    for name, kernels in sets.items():
        try:
            seconds[name] = _seconds(job, groups, kernels, batch)
        except Exception as error:  # a compiler's, a library's, or a lack of memory
            log.warning("The %s kernels fail here: %s", name, str(error).strip()[:500])
            problems.append(RuntimeError(f"{type(error).__name__}: {error}"))  # holds no tensors
        gc.collect()  # a model's modules refer to each other
        torch.cuda.empty_cache()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    return seconds, problems


def _record(job: Job) -> Path:
    """It lasts as long as the compiled code does."""
    train, data = job.config.train, job.config.data
    versions = [found.version for name in _SOFTWARE for found in distributions(name=name)]
    case = device_name(), versions, job.config.model, data.blend, data.seq_length
    key = repr((*case, train.micro_batch_size, train.precision, train.recompute))
    return Path(cache_dir()) / f"megalm-trial-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _remembered(job: Job) -> dict[str, float]:
    with suppress(OSError, ValueError):
        return json.loads(_record(job).read_bytes())
    return {}


def _remember(job: Job, seconds: dict[str, float]) -> None:
    with suppress(OSError):
        _record(job).write_text(json.dumps(seconds))


def _seconds(job: Job, groups: ProcessGroupCollection, kernels: Kernels, batch: Batch) -> float:
    model = job.family.build(job.config, replace(job.site(groups), kernels=kernels))
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        parameter.grad_added_to_main_grad = False
        parameter.register_post_accumulate_grad_hook(_add_as_ddp_does)
    _passes(model, batch, _WARM_UP)
    started = time.perf_counter()
    _passes(model, batch, _TIMED)
    return (time.perf_counter() - started) / _TIMED


def _passes(model: Model, batch: Batch, count: int) -> None:
    with model.during_step([batch] * count):
        for _ in range(count):
            (torch.stack(list(model(batch).values())).sum() / batch.size).backward()
    wait_for_device()


def _add_as_ddp_does(parameter: torch.Tensor) -> None:
    if not parameter.grad_added_to_main_grad:  # type: ignore[attr-defined]
        parameter.main_grad.add_(parameter.grad)  # type: ignore[attr-defined]
    parameter.grad = None
