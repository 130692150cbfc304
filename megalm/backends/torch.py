"""Megatron's own linear layers with torch's attention and norms, and Apex's kernels if present."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.ops.norm import fused_layer_norm
from megatron.core.transformer import TransformerConfig

from megalm.backends.attention import Attention
from megalm.backends.kernels import Kernels, has_apex_weight_gradient


class TorchKernels(Kernels):
    name = "torch"
    fuses_elementwise = False

    def __init__(self, use_apex: bool = True) -> None:
        has_apex_norm = torch.cuda.is_available() and fused_layer_norm.HAVE_FUSED_LAYER_NORM
        self._apex_norm = use_apex and has_apex_norm
        self.fuses_weight_gradient = use_apex and has_apex_weight_gradient()
        self.specs = _Specs(self._apex_norm)

    def core_attention(self, longest: int) -> Callable[..., torch.nn.Module]:
        return Attention

    def describe(self) -> str:
        used = {"LayerNorm": self._apex_norm, "weight gradient": self.fuses_weight_gradient}
        from_apex = " and ".join(part for part, is_used in used.items() if is_used)
        return f"torch {torch.__version__}" + (f", with Apex's {from_apex}" if from_apex else "")


class _Specs(LocalSpecProvider):
    def __init__(self, apex_norm: bool) -> None:
        super().__init__()
        self._apex_norm = apex_norm

    def layer_norm(self, rms_norm: bool = False, **_: Any) -> Callable[..., torch.nn.Module]:
        return fused_layer_norm.FusedLayerNorm if self._apex_norm and not rms_norm else _norm


def _norm(config: TransformerConfig, hidden_size: int, eps: float) -> torch.nn.Module:
    """Megatron's wrapper of these refuses sequence parallelism, which needs only this flag."""
    kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
    norm = kind(hidden_size, eps=eps)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return norm
