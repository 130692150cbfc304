"""The kernel sets that a run may use, and whether each can be recorded as CUDA graphs.

A kernel set is one implementation of the transformer layer. `te` is Transformer Engine's layer.
`torch` is Megatron's plain layer or, if compiled or in fp8, our `FusedLayer`. `mixed` is the fused
layer around Transformer Engine's attention.

This module reads only the settings and what is installed. `training.kernel_selection` then checks
and times the candidates. The functions named `why_...` return a reason to show to the user.
"""

import logging
from dataclasses import dataclass

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE

from megalm.config import Layout, RunConfig
from megalm.config.training import TrainConfig
from megalm.errors import UserError
from megalm.kernels.attention import flash_supports
from megalm.kernels.base import KernelSet
from megalm.kernels.compiling import why_not_compile
from megalm.kernels.graph_rule import graphs_obstacle
from megalm.kernels.torch import TorchKernels
from megalm.runtime import libraries
from megalm.runtime.devices import DTYPES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelChoice:
    """The kernel set that a run trains with."""

    kernels: KernelSet
    reason: str  # why this set was chosen, for the log
    graphs: bool = False  # whether its passes are recorded as CUDA graphs


def candidates(config: RunConfig, layout: Layout, rows: int | None) -> list[list[KernelSet]]:
    """Return the kernel sets that a run may use, in tiers from the most preferred down.

    The run takes the first tier in which any set works, and the fastest working set of that tier.
    The compiled sets come first. On a GPU they use megalm's Triton kernels, and the second tier has
    the same sets without those. Unless `train.compile` is true, each uncompiled set follows as a
    tier of its own.

    `rows` is the number of tokens in every micro-batch with its padding, or None if that varies.
    `tp_comm_overlap` needs a fixed number. Raise `UserError` if the settings ask for kernels or for
    compiling that cannot be had here.
    """
    train = config.train
    names = _allowed_names(config)
    compiles = can_compile(train.compile)
    if train.kernels == "mixed" and not compiles:
        obstacle = "train.compile turns off" if train.compile is False else "fails here"
        raise UserError(
            f"train.kernels is mixed, but its layers need torch.compile, which {obstacle}. "
            "train.kernels=auto does without it."
        )
    tiers: list[list[KernelSet]] = []
    if compiles:
        tiers += _compiled_tiers(config, layout, rows, names)
    if not train.compile:
        # `tp_comm_overlap` is tried only once: with the compiled sets, if there are any.
        overlap_rows = None if compiles else rows
        tiers += [[kernels] for kernels in _uncompiled_sets(config, layout, overlap_rows, names)]
    return [tier for tier in tiers if tier]


def _allowed_names(config: RunConfig) -> set[str]:
    """Return the names of the sets that the settings allow and this machine has.

    Raise `UserError` if the run needs Transformer Engine and cannot use it.
    """
    train = config.train
    if train.kernels in ("te", "mixed") and not HAVE_TE:
        raise UserError(
            f"train.kernels is {train.kernels}, but Transformer Engine cannot be used: "
            f"{_why_no_te()}. It needs a CUDA GPU and the [te] extra. "
            "train.kernels=auto does without it."
        )
    names: set[str] = {train.kernels}
    if train.kernels == "auto":
        names = {"torch"} if _why_auto_skips_te(train) else {"te", "torch", "mixed"}
    if config.model.experts and train.precision == "fp8":
        if "te" not in names:
            raise UserError(
                "The torch kernels have no fp8 for model.experts. Use Transformer Engine's "
                "(train.kernels=te), or train.precision=bf16."
            )
        return {"te"}
    return names


def _compiled_tiers(
    config: RunConfig, layout: Layout, rows: int | None, names: set[str]
) -> list[list[KernelSet]]:
    """Return the tiers of those named sets that use `torch.compile`. A tier may be empty."""
    deterministic = layout.tensor > 1
    has_gpu = torch.cuda.is_available()
    first_tier: list[KernelSet] = []
    if "te" in names:
        first_tier += _te_sets(config, layout, rows, compiles=True)
    first_tier += _fused_sets(names, deterministic, uses_triton=has_gpu)
    if not has_gpu:
        return [first_tier]
    return [first_tier, _fused_sets(names, deterministic, uses_triton=False)]


def _uncompiled_sets(
    config: RunConfig, layout: Layout, rows: int | None, names: set[str]
) -> list[KernelSet]:
    """Return those named sets that run without `torch.compile`, from the most preferred down."""
    sets: list[KernelSet] = []
    if "te" in names:
        sets += _te_sets(config, layout, rows, compiles=False)
    if "torch" in names:
        # The plain layer has no fp8. It would multiply in bf16, so an fp8 run never takes it.
        sets.append(TorchKernels(fuses_layers=config.train.precision == "fp8"))
    return sets


def _te_sets(
    config: RunConfig, layout: Layout, rows: int | None, compiles: bool
) -> list[KernelSet]:
    """Return the sets that are built on Transformer Engine's layer."""
    from megalm.kernels.te import te_kernel_sets  # imports Transformer Engine, which is optional

    return te_kernel_sets(config, layout, rows, compiles=compiles)


def _fused_sets(names: set[str], deterministic: bool, uses_triton: bool) -> list[KernelSet]:
    """Return those of the named sets that are built on the compiled `FusedLayer`."""
    sets: list[KernelSet] = []
    if "torch" in names:
        torch_kernels = TorchKernels(
            compiles=True, fuses_layers=True, deterministic=deterministic, uses_triton=uses_triton
        )
        sets.append(torch_kernels)
    if "mixed" in names:
        from megalm.kernels.te import MixedKernels  # imports Transformer Engine, which is optional

        sets.append(MixedKernels(deterministic, uses_triton=uses_triton))
    return sets


def explain_choice(train: TrainConfig) -> str:
    """Return the reason that the log gives for a kernel set that was chosen without timing."""
    if train.kernels != "auto":
        return "as train.kernels asks"
    obstacle = _why_auto_skips_te(train)
    return f"not Transformer Engine: {obstacle}" if obstacle else "the first that works"


def _why_auto_skips_te(train: TrainConfig) -> str | None:
    """Return why `train.kernels=auto` leaves out the `te` and `mixed` sets, or None."""
    if not HAVE_TE:
        return _why_no_te()
    if train.precision == "fp32":
        # cuDNN has no attention in fp32 either, so the mixed set would be the torch set.
        return "it asks for TF32 in fp32 products"
    return None


def _why_no_te() -> str:
    """Return why Transformer Engine is not available in this process."""
    return libraries.unusable.get("transformer_engine", "Megatron could not import it")


def why_no_graphs(config: RunConfig, layout: Layout, kernels: KernelSet) -> str | None:
    """Return why the run cannot use CUDA graphs with this kernel set, or None if it can."""
    dtype = DTYPES[config.train.precision]
    has_flash = all(flash_supports(dtype, head_size) for head_size in config.model.head_sizes)
    return graphs_obstacle(config, layout, kernels.name, has_flash)


def can_compile(setting: bool | None) -> bool:
    """Return whether `torch.compile` is wanted and works. `setting` is `train.compile`.

    If the setting is true and compiling fails, raise `UserError`. None asks for compiling only on a
    GPU, because on a CPU it takes longer than the small runs that one trains there.
    """
    is_wanted = torch.cuda.is_available() if setting is None else setting
    if not is_wanted:
        return False
    problem = why_not_compile()
    if problem is None:
        return True
    message = f"torch.compile fails here ({problem}). It needs gcc, g++ and Python's headers."
    if setting:
        raise UserError(f"train.compile is true, but {message}")
    log.warning("%s The kernels are slower without it.", message)
    return False
