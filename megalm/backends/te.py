"""Transformer Engine's fused norms, linear layers and cuDNN attention."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.utils import get_te_version

from megalm.backends.attention import Attention
from megalm.backends.compiling import allow_recompiling
from megalm.backends.kernels import Kernels
from megalm.backends.segments import Segments
from megalm.backends.torch import TorchKernels
from megalm.runtime.devices import current_device


class EngineAttention:
    def __init__(self) -> None:
        self._on_cudnn: dict[tuple[object, ...], bool] = {}

    def builder(self, longest: int) -> Callable[..., torch.nn.Module]:
        """cuDNN has no kernel for fp32, or for a window with dropout, among others.

        Transformer Engine would then build the whole score matrix, so torch's attention serves.
        """

        def build(config: TransformerConfig, attn_mask_type: AttnMaskType, **rest: Any) -> Any:
            engine = TEDotProductAttention(config=config, attn_mask_type=attn_mask_type, **rest)
            case = id(config), attn_mask_type, longest  # the layers of a stack share their config
            if case not in self._on_cudnn:
                self._on_cudnn[case] = has_cudnn_kernel(engine, attn_mask_type, longest)
            return engine if self._on_cudnn[case] else Attention(config, attn_mask_type)

        return build

    def describe(self) -> str:
        if all(self._on_cudnn.values()):
            return "cuDNN attention"
        return "torch attention, as cuDNN has none for these settings on this GPU"


class EngineKernels(Kernels):
    name = "te"
    fuses_weight_gradient = True

    def __init__(self, compiles: bool) -> None:
        self.specs, self._attention = TESpecProvider(), EngineAttention()
        self.compiles = self.fuses_elementwise = compiles
        allow_recompiling()  # for Megatron's fusions

    def core_attention(self, longest: int) -> Callable[..., torch.nn.Module]:
        return self._attention.builder(longest)

    def describe(self) -> str:
        return f"te, Transformer Engine {get_te_version()} with {self._attention.describe()}"


class MixedKernels(TorchKernels):
    """torch's compiled layers around Transformer Engine's attention, as torch reaches cuDNN only
    for full rows."""

    name = "mixed"

    def __init__(self) -> None:
        super().__init__(compiles=True, fuses_layers=True)
        self._attention = EngineAttention()

    def core_attention(self, longest: int) -> Callable[..., torch.nn.Module]:
        return self._attention.builder(longest)

    def describe(self) -> str:
        return f"mixed, {super().describe()}, with {self._attention.describe()}"


def has_cudnn_kernel(engine: TEDotProductAttention, mask_type: AttnMaskType, longest: int) -> bool:
    """Try one row, laid out as Megatron's projection gives it. The other backends are off."""
    if engine.deterministic:  # cuDNN's deterministic backward pass holds the whole score matrix
        return False
    config, device = engine.config, current_device()
    groups, channels = config.num_query_groups, config.kv_channels
    widths = [config.num_attention_heads // groups * channels, channels, channels]
    shape = longest, groups // config.tensor_model_parallel_size, sum(widths)
    mixed = torch.zeros(shape, dtype=config.params_dtype, device=device, requires_grad=True)
    q, k, v = (x.reshape(longest, -1, channels) for x in mixed.split(widths, dim=-1))
    try:
        engine(q, k, v, None, mask_type, packed_seq_params=Segments.of([longest], longest, device))
    except ValueError as error:
        if "No dot product attention backend" not in str(error):
            raise
        return False
    return True
