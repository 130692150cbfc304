"""Choosing the kernel set."""

from megatron.core.extensions.transformer_engine import HAVE_TE

from megalm.backends.kernels import Kernels
from megalm.backends.torch import TorchKernels
from megalm.errors import UserError
from megalm.runtime import libraries


def choose_kernels(wanted: str) -> Kernels:
    """`auto` takes Transformer Engine where it loads; `te` insists on it."""
    if wanted == "torch" or (wanted == "auto" and not HAVE_TE):
        return TorchKernels()
    if not HAVE_TE:
        raise UserError(
            f"train.kernels is te, but Transformer Engine cannot be used: {why_not_engine()}. "
            "It needs a CUDA GPU and the [te] extra. train.kernels=auto does without it."
        )
    from megalm.backends.te import EngineKernels

    return EngineKernels()


def why_not_engine() -> str:
    return libraries.unusable.get("transformer_engine", "Megatron could not import it")
