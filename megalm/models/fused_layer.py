"""A transformer layer as two functions, before and after its attention, for `torch.compile`.

They read the parameters of Megatron's layer, so names and checkpoints stay the same. Tracing its
own `forward` would trace DDP's hooks and compile each layer anew. The attention stays outside, as
its kernel depends on the rows' lengths.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import ensure_params_ready, make_viewless_tensor
from torch import Tensor

from megalm.backends import fp8
from megalm.backends.kernels import Kernels
from megalm.backends.segments import Segments


class FusedLayer(TransformerLayer):
    """For one tensor rank. Under `post_norm` the norms are placed as in `PostNormLayer`."""

    def __init__(self, *, kernels: Kernels, post_norm: bool, in_fp8: bool, **rest: Any) -> None:
        super().__init__(**rest)
        self.post_norm, self.in_fp8 = post_norm, in_fp8
        self._before = kernels.fused(_before_attention)
        self._after = kernels.fused(_after_attention)
        self._own_parameters = tuple(self.parameters())

    def forward(
        self,
        hidden_states: Tensor,
        *,
        rotary_pos_emb: Tensor | None,
        packed_seq_params: Segments,
        **_: Any,
    ) -> tuple[Tensor, None]:
        ensure_params_ready(self._own_parameters)  # the submodules' hooks would wait for them
        turns = () if rotary_pos_emb is None else packed_seq_params.turns(rotary_pos_emb)
        hidden = hidden_states.squeeze(1)
        if turns:
            q, k, v = self._before(self, hidden, *turns)
        else:  # cut outside, where that is free and its gradient one copy
            q, k, v = _heads(self, self._before(self, hidden))

        def attend(*qkv: Tensor) -> Tensor:
            core, kind = self.self_attention.core_attention, self.self_attention.attn_mask_type
            return core(*qkv, None, attn_mask_type=kind, packed_seq_params=packed_seq_params)

        if self.self_attention.checkpoint_core_attention and self.training:
            mixed = tensor_parallel.checkpoint(attend, False, q, k, v)
        else:
            mixed = attend(q, k, v)
        output = self._after(self, hidden, mixed.flatten(1)).unsqueeze(1)
        return make_viewless_tensor(output, output.requires_grad, keep_graph=True), None


def _before_attention(layer: FusedLayer, hidden: Tensor, *turns: Tensor) -> Any:
    """The joint projection; with RoPE's cosines and sines, the queries, keys and values."""
    x = hidden if layer.post_norm else layer.input_layernorm.forward(hidden)
    joint = _linear(layer, layer.self_attention.linear_qkv, x)
    if not turns:
        return joint
    q, k, v = _heads(layer, joint)
    return _turned(layer, q, *turns), _turned(layer, k, *turns), v.clone()


def _after_attention(layer: FusedLayer, hidden: Tensor, mixed: Tensor) -> Tensor:
    first_norm, second_norm = layer.input_layernorm.forward, layer.pre_mlp_layernorm.forward
    branch = _linear(layer, layer.self_attention.linear_proj, mixed)
    x = hidden + F.dropout(branch, layer.hidden_dropout, layer.training)
    x = first_norm(x) if layer.post_norm else x
    wide = _linear(layer, layer.mlp.linear_fc1, x if layer.post_norm else second_norm(x))
    if layer.config.gated_linear_unit:
        gate, value = wide.chunk(2, dim=1)
        wide = layer.config.activation_func(gate) * value
    else:
        wide = layer.config.activation_func(wide)
    branch = _linear(layer, layer.mlp.linear_fc2, wide)
    x = x + F.dropout(branch, layer.hidden_dropout, layer.training)
    return second_norm(x) if layer.post_norm else x


def _linear(layer: FusedLayer, module: Any, x: Tensor) -> Tensor:
    if not layer.in_fp8:
        return F.linear(x, module.weight, module.bias)
    product = fp8.linear(x, module.weight)
    return product if module.bias is None else product + module.bias


def _heads(layer: FusedLayer, joint: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each [tokens, heads, channels]. A group's queries come first, then its key and its value."""
    groups, channels = layer.config.num_query_groups, layer.config.kv_channels
    heads = joint.view(len(joint), groups, -1, channels)
    q, k, v = heads.split([heads.shape[2] - 2, 1, 1], dim=2)
    return q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2)


def _turned(layer: FusedLayer, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Pairs of neighbouring channels, or one from each half, by each token's angles."""
    pairs, dim = ((-1, 2), -1) if layer.config.rotary_interleaved else ((2, -1), -2)
    a, b = x.float().unflatten(-1, pairs).unbind(dim)
    cos, sin = (part.unflatten(-1, pairs).select(dim, 0) for part in (cosines, sines))
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(-2).to(x.dtype)
