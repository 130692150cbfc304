"""What a kernel set provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from megatron.core.models.backends import BackendSpecProvider
from megatron.core.tensor_parallel import layers


class Kernels(ABC):
    name: str
    specs: BackendSpecProvider  # linear layers and norms
    fuses_elementwise: bool  # whether Megatron compiles its bias, dropout, RoPE and loss fusions
    fuses_weight_gradient: bool  # whether the linear layers add into the gradient buffer directly

    @abstractmethod
    def core_attention(self, longest: int) -> Callable[..., torch.nn.Module]:
        """A builder of attention for rows of up to `longest` tokens."""

    @abstractmethod
    def describe(self) -> str:
        """For the log, once the model is built."""


def has_apex_weight_gradient() -> bool:
    """Megatron's own linear layers need this kernel of Apex's to fuse their weight gradient."""
    return torch.cuda.is_available() and layers._grad_accum_fusion_available
