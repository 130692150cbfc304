"""cuDNN's attention through Transformer Engine (TE), with torch's where cuDNN has no kernel."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from transformer_engine.pytorch import DotProductAttention

from megalm.kernels.attention import Attention, cudnn_supports_dropout
from megalm.kernels.attention_probe import AttentionProbe
from megalm.kernels.elementwise import packed_qkv_view

# Whether TE takes queries, keys and values as one tensor, `qkv_layer`. Releases that do not take it
# find their layout in memory from the pointers, and give no warning about doing so.
_TE_TAKES_PACKED_QKV = "qkv_layer" in inspect.signature(DotProductAttention.forward).parameters
_HAS_NO_KERNEL = "has none for these settings on this GPU"


class TEAttentionFactory:
    """Builds each layer's `core_attention`, and remembers for the log which layers got cuDNN.

    cuDNN has no kernel for fp32, or for a window with dropout, among others. TE would then build
    the whole score matrix, so such a layer gets our `Attention` instead.
    """

    def __init__(self, uses_triton: bool = False) -> None:
        self._uses_triton = uses_triton
        # Why a layer did not get cuDNN, or None if it did. The keys are the head size, the window
        # and the greatest length, over all the stacks that were built.
        self._obstacles: dict[tuple[object, ...], str | None] = {}

    def builder(self, max_length: int) -> Callable[..., torch.nn.Module]:
        """Return the builder for one stack of layers, whose sequences have at most that length."""
        # The layers of a stack differ only in their windows, so each window is probed once.
        obstacle_by_window: dict[object, str | None] = {}

        def build(config: TransformerConfig, attn_mask_type: AttnMaskType, **kwargs: Any) -> Any:
            te_attention = _CudnnAttention(config=config, attn_mask_type=attn_mask_type, **kwargs)
            window = config.window_size
            if window not in obstacle_by_window:
                obstacle_by_window[window] = why_not_cudnn(te_attention, attn_mask_type, max_length)
            obstacle = obstacle_by_window[window]
            self._obstacles[config.kv_channels, window, max_length] = obstacle
            if obstacle is None:
                return te_attention
            return Attention(config, attn_mask_type, uses_triton=self._uses_triton, **kwargs)

        return build

    def describe(self) -> str:
        """Return which attention the layers got and, if that is not cuDNN's, the reason."""
        obstacles = [obstacle for obstacle in self._obstacles.values() if obstacle]
        if not obstacles:
            return "cuDNN attention"
        where = " in some layers" if len(obstacles) < len(self._obstacles) else ""
        return f"torch attention{where}, as cuDNN {obstacles[0]}"


class _ArgumentAdapter(DotProductAttention):
    """Changes the arguments that Megatron's `TEDotProductAttention` passes on to TE's class."""

    def __init__(self, *, tp_size: int, get_rng_state_tracker: Any, **kwargs: Any) -> None:
        # A CUDA graph cannot record a swap of generators, and only tensor ranks need that swap.
        tracker = get_rng_state_tracker if tp_size > 1 else None
        super().__init__(tp_size=tp_size, get_rng_state_tracker=tracker, **kwargs)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any) -> Tensor:
        """Attend, and give TE the queries, keys and values as one tensor if they lie in one."""
        if not _TE_TAKES_PACKED_QKV or packed_qkv_view(q, k, v) is None:
            return super().forward(q, k, v, mask, **kwargs)
        qkv = _PackQkv.apply(q, k, v)
        # TE 2.21 splits the tensor again by `select`, whose backward pass would fill and add three
        # tensors of the whole size. So `select` is made to return the originals.
        qkv.select = lambda _, index: (q, k, v)[index]
        return super().forward(qkv_layer=qkv, qkv_interleave_dim=-2, **kwargs)


class _CudnnAttention(TEDotProductAttention, _ArgumentAdapter):
    """Megatron's TE attention, whose `super()` calls pass through `_ArgumentAdapter` to TE."""


class _PackQkv(torch.autograd.Function):
    """Views q, k and v as the one [tokens, heads, 3, channels] tensor in which they lie.

    This is `packed_qkv_view` with a backward pass. Neither direction copies anything.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        return packed_qkv_view(q, k, v)

    @staticmethod
    def backward(ctx: Any, grad_qkv: Tensor) -> tuple[Tensor, ...]:
        return grad_qkv.unbind(2)


def why_not_cudnn(
    attention: TEDotProductAttention, mask_type: AttnMaskType, max_length: int
) -> str | None:
    """Return why cuDNN cannot compute this attention, or None if it can, by trying it on the GPU.

    TE's other backends are switched off, so TE raises an error if cuDNN has no kernel. Only some of
    cuDNN's kernels round the dropout rate, so a rate that they would change is measured.
    """
    if attention.deterministic:  # cuDNN's deterministic backward pass holds the whole score matrix
        return _HAS_NO_KERNEL

    probe = AttentionProbe(attention, attention.config, mask_type, max_length)
    try:
        probe.attend()
    except ValueError as error:
        if "No dot product attention backend" not in str(error):
            raise
        return _HAS_NO_KERNEL
    if cudnn_supports_dropout(attention.config.attention_dropout) or probe.drops_at_its_rate():
        return None
    return "would round the dropout rate"
