"""Timing both kernel sets on the run's own model and first micro-batch, to take the faster."""

import gc
import time
from dataclasses import replace

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from megalm.backends.choice import Choice
from megalm.backends.kernels import Kernels
from megalm.models.family import Batch, Model
from megalm.runtime.devices import current_device, wait_for_device
from megalm.runtime.groups import seed_dropout
from megalm.training.prepare import Job

_WARM_UP, _TIMED = 2, 3  # passes


def with_faster_kernels(job: Job, groups: ProcessGroupCollection) -> Job:
    """Collective. The slowest rank's times count, so all ranks take the same set."""
    if job.choice.rival is None:
        return job
    mixture, sets = job.datasets.train, [job.choice.kernels, job.choice.rival]
    rows = mixture.rows([mixture.draw(n) for n in range(job.config.train.micro_batch_size)])
    (batch,) = job.family.collate([rows])
    seed_dropout(groups, job.config.run.seed, 0)
    own = []
    for kernels in sets:
        own.append(_seconds(job, groups, kernels, batch))
        gc.collect()  # a model's modules refer to each other
        torch.cuda.empty_cache()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    seconds = torch.tensor(own, device=current_device())
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    (least, faster), (most, slower) = sorted(
        zip(seconds.tolist(), sets, strict=True), key=lambda pair: pair[0]
    )
    reason = f"{1000 * least:.1f} ms for a micro-batch, against {1000 * most:.1f} on {slower.name}"
    return replace(job, choice=Choice(faster, reason))


def _seconds(job: Job, groups: ProcessGroupCollection, kernels: Kernels, batch: Batch) -> float:
    model = job.family.build(replace(job.site(groups), kernels=kernels))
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
