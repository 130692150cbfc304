"""The kernel sets that a run may use."""

import logging
from dataclasses import dataclass

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE

from megalm.backends.compiling import why_not_compile
from megalm.backends.kernels import Kernels
from megalm.backends.torch import TorchKernels
from megalm.config import Layout
from megalm.config.run import TrainConfig
from megalm.errors import UserError
from megalm.runtime import libraries

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    kernels: Kernels
    reason: str
    rivals: tuple[Kernels, ...] = ()  # one takes their place if a trial shows it to be faster

    @property
    def names(self) -> str:
        return " or ".join(kernels.name for kernels in (self.kernels, *self.rivals))


def choose_kernels(train: TrainConfig, layout: Layout, has_graphs: bool = False) -> Choice:
    compiles = _compiles(train.compile)
    is_fp8 = train.precision == "fp8"
    # Between tensor ranks, Megatron's own layers overlap the collectives with their products.
    own = TorchKernels(compiles=compiles, fuses_layers=(compiles or is_fp8) and layout.tensor == 1)
    if train.kernels == "torch" or (train.kernels == "auto" and not HAVE_TE):
        if is_fp8 and not own.fuses_layers:
            log.warning("Under tensor parallelism only the te kernels have fp8; this run is bf16.")
        if train.kernels == "torch":
            return Choice(own, "as train.kernels asks")
        return Choice(own, f"not Transformer Engine: {why_not_engine()}")
    if not HAVE_TE:
        raise UserError(
            f"train.kernels is te, but Transformer Engine cannot be used: {why_not_engine()}. "
            "It needs a CUDA GPU and the [te] extra. train.kernels=auto does without it."
        )
    from megalm.backends.te import EngineKernels, MixedKernels

    engine = EngineKernels(compiles)
    if train.kernels == "te":
        return Choice(engine, "as train.kernels asks")
    if has_graphs:
        return Choice(own, "as train.cuda_graphs needs")
    if not compiles:
        return Choice(engine, "as torch's are not compiled")
    if layout.tensor * layout.pipeline > 1:
        return Choice(engine, "as for any model that is split over ranks")
    return Choice(engine, "untimed", rivals=(own, MixedKernels()))


def why_not_engine() -> str:
    return libraries.unusable.get("transformer_engine", "Megatron could not import it")


def _compiles(wanted: bool | None) -> bool:
    """By default only on a GPU: on a CPU, compiling outlasts the small runs that one trains."""
    if not (torch.cuda.is_available() if wanted is None else wanted):
        return False
    if (problem := why_not_compile()) is None:
        return True
    message = f"torch.compile fails here ({problem}). It needs gcc, g++ and Python's headers."
    if wanted:
        raise UserError(f"train.compile is true, but {message}")
    log.warning("%s Training is slower without it.", message)
    return False
