"""The kernel sets that a run may use, and whether each can be recorded as CUDA graphs."""

import logging
from dataclasses import dataclass

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE

from megalm.config import Layout, RunConfig
from megalm.config.training import TrainConfig
from megalm.errors import UserError
from megalm.kernels.attention import flash_takes
from megalm.kernels.base import Kernels
from megalm.kernels.compiling import why_not_compile
from megalm.kernels.torch import TorchKernels
from megalm.runtime import libraries
from megalm.runtime.devices import DTYPES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    kernels: Kernels
    reason: str
    graphs: bool = False


def candidates(config: RunConfig, layout: Layout, rows: int | None) -> list[list[Kernels]]:
    """In tiers. A run takes the fastest set that works of the first tier that has one.

    `rows` is the size of every micro-batch, if the tensor ranks can count on one.
    """
    train, is_split = config.train, layout.tensor > 1
    if train.kernels == "te" and not HAVE_TE:
        raise UserError(
            f"train.kernels is te, but Transformer Engine cannot be used: {why_not_engine()}. "
            "It needs a CUDA GPU and the [te] extra. train.kernels=auto does without it."
        )
    only_engine = train.kernels == "te"
    if config.model.experts and train.precision == "fp8":
        if not HAVE_TE or train.kernels == "torch":
            raise UserError(
                "The torch kernels have no fp8 for model.experts. Use Transformer Engine's "
                "(train.kernels=te), or train.precision=bf16."
            )
        only_engine = True
    first: list[Kernels] = [TorchKernels(compiles=True, fuses_layers=True, is_split=is_split)]
    rest: list[Kernels] = [TorchKernels(fuses_layers=True)] * (train.precision == "fp8")
    rest.append(TorchKernels())
    compiles = can_compile(train.compile)
    if HAVE_TE and train.kernels != "torch":
        from megalm.kernels.te import MixedKernels, engine_kernels

        engine = engine_kernels(config, layout, rows, compiles=True)
        first = engine if only_engine else [*engine, *first, MixedKernels(is_split)]
        engine = engine_kernels(config, layout, None if compiles else rows, compiles=False)
        rest = engine if only_engine else [*engine, *rest]
    return [first] * compiles + ([] if train.compile else [[kernels] for kernels in rest])


def why_these(train: TrainConfig) -> str:
    if train.kernels != "auto":
        return "as train.kernels asks"
    return "the first that works" if HAVE_TE else f"not Transformer Engine: {why_not_engine()}"


def why_no_graphs(config: RunConfig, kernels: Kernels) -> str | None:
    train, checkpoints_activations = config.train, config.train.recompute != "none"
    obstacles = {
        "train.cuda_graphs is false": train.cuda_graphs is False,
        "train.compile is false": train.cuda_graphs is None and train.compile is False,
        "they need a GPU from Ampere on, 16 bits or fewer, and heads of at most 192 channels": (
            not all(flash_takes(DTYPES[train.precision], n) for n in config.model.head_sizes)
        ),
        "model.experts gives tensors whose sizes vary": config.model.experts is not None,
        "the model is split over ranks": config.parallel.replica_ranks > 1,
        "activation checkpointing reads the random generator on the host": checkpoints_activations,
        "Transformer Engine keeps its fp8 weights' state on the host": (
            kernels.name == "te" and train.precision == "fp8"
        ),
    }
    return next((why for why, applies in obstacles.items() if applies), None)


def why_not_engine() -> str:
    return libraries.unusable.get("transformer_engine", "Megatron could not import it")


def can_compile(wanted: bool | None) -> bool:
    """By default only on a GPU: on a CPU, compiling outlasts the small runs that one trains."""
    if not (torch.cuda.is_available() if wanted is None else wanted):
        return False
    if (problem := why_not_compile()) is None:
        return True
    message = f"torch.compile fails here ({problem}). It needs gcc, g++ and Python's headers."
    if wanted:
        raise UserError(f"train.compile is true, but {message}")
    log.warning("%s The kernels are slower without it.", message)
    return False
