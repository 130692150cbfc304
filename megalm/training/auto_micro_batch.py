"""Choosing the size for `train.micro_batch_size=auto`, from the memory of the job's devices."""

import logging

import torch

from megalm.config import Layout, RunConfig
from megalm.plan.micro_batch import (
    fits_in_memory,
    has_auto_micro_batch,
    memory_of_largest_phase,
    with_largest_micro_batch,
)
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import current_device

log = logging.getLogger(__name__)

# The memory that a rank without a GPU is taken to have. It is low because the ranks share the
# host's memory, and because a CPU's kernels save more activations than the estimate counts.
_CPU_GIB = 2.0


def smallest_gpu_gib(coordinator: Coordinator) -> float | None:
    """Return the memory of the job's smallest GPU, or None on a CPU. All ranks must call it."""
    local_gib = 0.0
    if torch.cuda.is_available():
        local_gib = torch.cuda.get_device_properties(current_device()).total_memory / 2**30
    return min(coordinator.gather(local_gib)) or None


def with_chosen_micro_batch(
    config: RunConfig, layout: Layout, coordinator: Coordinator
) -> tuple[RunConfig, Layout]:
    """Return the config with each `auto` replaced by the largest size that fits, and its layout.

    All ranks must call it, and all go by the smallest GPU. `config` must be resolved.
    """
    if not has_auto_micro_batch(config):
        return config, layout
    gpu_gib = smallest_gpu_gib(coordinator)
    gib = gpu_gib or _CPU_GIB
    config = with_largest_micro_batch(config, layout, gib)
    sizes = ", then ".join(str(phase.train.micro_batch_size) for phase in config.phase_configs())
    log.info("Micro-batch: %s, chosen to fit %.1f GiB", sizes, gib)
    if gpu_gib and not fits_in_memory(memory_of_largest_phase(config, layout), gib):
        log.warning("The run may not fit the GPUs. `megalm check --suggest` lists layouts that do.")
    return config, Layout.from_config(config.fit_micro_batch(layout.world_size), layout.world_size)
