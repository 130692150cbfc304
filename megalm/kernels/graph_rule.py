"""The rule for which runs can use CUDA graphs.

This module imports no torch, so that the estimate of speed follows the same rule as a job.
"""

from megalm.config import Layout, RunConfig
from megalm.config.model import MAX_FLASH_CHANNELS


def graphs_obstacle(
    config: RunConfig, layout: Layout, kernel_set: str, has_flash: bool
) -> str | None:
    """Return why the run cannot use CUDA graphs with the set of this name, or None if it can.

    `has_flash` says whether FlashAttention runs all of the model's heads on the run's GPU.
    """
    train = config.train
    if train.cuda_graphs is False:
        return "train.cuda_graphs is false"
    if train.cuda_graphs is None and train.compile is False:
        return "train.compile is false"
    # Without FlashAttention, the attention's launches depend on the segments' lengths.
    if not has_flash:
        return (
            "they need a GPU from Ampere on, 16 bits or fewer, and heads of at most "
            f"{MAX_FLASH_CHANNELS} channels"
        )
    if config.model.experts is not None:
        return "model.experts gives tensors whose sizes vary"
    if layout.tensor * layout.context * layout.pipeline > 1:
        return "the model is split over ranks"
    if layout.fsdp > 1:
        return "FSDP gathers the weights to another address each time"
    if train.recompute != "none":
        return "activation checkpointing reads the random generator on the host"
    if kernel_set == "te" and train.precision == "fp8":
        return "Transformer Engine keeps its fp8 weights' state on the host"
    return None
