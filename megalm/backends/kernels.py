"""What a kernel set provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.backends import BackendSpecProvider

from megalm.backends.compiling import compiled


class Kernels(ABC):
    name: str
    specs: BackendSpecProvider  # linear layers and norms
    compiles: bool  # whether `torch.compile` is used at all
    fuses_elementwise: bool  # whether Megatron uses its bias, activation and dropout fusions
    fuses_weight_gradient: bool  # whether the linear layers add into the gradient buffer directly
    fuses_layers = False  # whether each layer is a `FusedLayer`

    def fused[F: Callable[..., Any]](self, function: F) -> F:
        return compiled(function) if self.compiles else function

    @abstractmethod
    def core_attention(self, longest: int) -> Callable[..., torch.nn.Module]:
        """A builder of attention for rows of up to `longest` tokens."""

    @abstractmethod
    def describe(self) -> str:
        """For the log, once the model is built."""
