"""A transformer layer whose backward pass is written out: matrix products, and compiled kernels
between them.

It reads the parameters of Megatron's layer, so names and checkpoints stay the same. Their gradients
never pass through autograd, but are added to DDP's buffer. Autograd sees two nodes, one on each
side of the attention, whose kernel depends on the rows' lengths.
"""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megalm.config import LayerConfig
from megalm.kernels import elementwise
from megalm.kernels.linear import Linear, Operand
from megalm.nn.context import StageContext
from megalm.parallel.context import own_tokens
from megalm.runtime.devices import current_device


class FusedLayer(TransformerLayer):
    """It reads the modules of `stack.matrices`, and places its norms as the plain layer does."""

    OPTIONS = (  # that its two passes implement
        *("kv_heads", "activation", "norm", "norm_position", "bias", "positions", "rope_base"),
        *("head_dim", "qk_norm", "qkv_bias", "norm_bias", "skip_first_norm", "rope_scaling"),
        *("rope_pattern", "window", "window_pattern", "local_rope_base"),
        *("dropout", "attention_dropout"),
    )

    def __init__(self, *, context: StageContext, stack: LayerConfig, **rest: Any) -> None:
        stack.require(self.OPTIONS, "the compiled torch layer")
        super().__init__(**rest)
        attention, config, kernels = self.self_attention, self.config, context.kernels
        in_fp8, self._context_group = context.precision == "fp8", context.groups.cp
        self.kernels, self.post_norm = kernels, stack.norm_position == "post"
        self._linears = [Linear(self.get_submodule(m), kernels, in_fp8) for m in stack.matrices]
        self.qkv, self.proj, self.fc1, self.fc2 = self._linears
        norms: list[Any] = [self.input_layernorm, self.pre_mlp_layernorm]
        first, middle, last = [None, *norms] if self.post_norm else [*norms, None]
        self.entry = _Junction(self, None, first, self.qkv) if hasattr(first, "weight") else None
        self.middle = _Junction(self, self.proj, middle, self.fc1)
        self.exit = _Junction(self, self.fc2, last, None)
        groups = attention.num_query_groups_per_partition
        self.heads = elementwise.Heads(groups, config.kv_channels, config.rotary_interleaved)
        self.activation = config.activation_func, config.gated_linear_unit
        self.activate = kernels.fused(elementwise.activate)
        self.activate_backward = kernels.fused(elementwise.activate_backward)
        self.rotated_heads: Any = kernels.fused(elementwise.rotated_heads)
        self.heads_backward = kernels.fused(elementwise.heads_backward)
        self.qk_norm = _QkNorm(self) if stack.qk_norm else None
        self.in_fp8 = self.has_new_weights = in_fp8
        self._own_parameters = tuple(self.parameters())

    def forward(self, hidden_states: Tensor, **given: Any) -> tuple[Tensor, None]:
        ensure_params_ready(self._own_parameters)  # the submodules' hooks would wait for them
        if self.has_new_weights:
            self.has_new_weights = False
            for linear in self._linears:
                linear.convert_weight()
        angles, segments = self.self_attention.angles, given["packed_seq_params"]
        cos_sin = (
            [own_tokens(x, self._context_group) for x in angles.cos_sin(segments)]
            if angles
            else [None, None]
        )
        stream, q, k, v = _BeforeAttention.apply(self, hidden_states, *cos_sin)

        def attend(*qkv: Tensor) -> Tensor:
            core, kind = self.self_attention.core_attention, self.self_attention.attn_mask_type
            return core(*qkv, None, attn_mask_type=kind, packed_seq_params=segments)

        if self.self_attention.checkpoint_core_attention and self.training:
            mixed = tensor_parallel.checkpoint(attend, False, q, k, v)
        else:
            mixed = attend(q, k, v)
        return _AfterAttention.apply(self, stream, mixed), None


class _BeforeAttention(torch.autograd.Function):
    """It also passes the residual stream on, so that one kernel adds up that one's gradient."""

    @staticmethod
    def forward(
        context: Any, layer: FusedLayer, hidden: Tensor, *cos_sin: Any
    ) -> tuple[Tensor, ...]:
        if layer.entry:
            _, x, at_entry = layer.entry.forward(hidden.squeeze(1), None, False)
        else:
            x, at_entry = layer.qkv.as_input(hidden.squeeze(1)), None
        joint, x = layer.qkv.forward(x, layer.qkv.bias)
        context.layer, context.cos_sin, context.kept = layer, cos_sin, [at_entry, x]
        stream = hidden.squeeze(1)  # a new view: one that is kept would keep this node alive
        if layer.qk_norm:
            context.kept.append(joint)
            return stream, *layer.qk_norm.forward(joint, cos_sin)
        if cos_sin[0] is None:
            return stream, *elementwise.split_heads(joint, layer.heads)
        return stream, *layer.rotated_heads(joint, *cos_sin, layer.heads)

    @staticmethod
    def backward(context: Any, of_stream: Tensor, *of_heads: Tensor) -> tuple[Tensor | None, ...]:
        layer, kept, qkv = context.layer, context.kept, context.layer.qkv
        added: list[Any] = []
        wanted = qkv.bias is not None, qkv.gradient_dtype
        if layer.qk_norm:
            of_bias, *gradient = layer.qk_norm.backward(
                of_heads, kept.pop(), context.cos_sin, wanted, added
            )
        else:
            of_bias, *gradient = layer.heads_backward(
                *of_heads, *context.cos_sin, layer.heads, *wanted
            )
        of_x = qkv.backward(Operand(*gradient), kept.pop())
        added.append((qkv.bias, of_bias))
        if layer.entry:
            of_stream, _ = layer.entry.backward(of_stream, of_x, kept.pop(), added)
        else:
            of_stream = of_x.add_(of_stream)
        _finish_gradients([qkv], added)
        return None, of_stream.unsqueeze(1), None, None


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: FusedLayer, stream: Tensor, mixed: Tensor) -> Tensor:
        branch, of_proj = layer.proj.forward(layer.proj.as_input(mixed.flatten(1)))
        stream, x, at_middle = layer.middle.forward(stream, branch, layer.training)
        wide, of_fc1 = layer.fc1.forward(x)
        x = Operand(*layer.activate(wide, layer.fc1.bias, *layer.activation, layer.fc2.input_dtype))
        branch, of_fc2 = layer.fc2.forward(x)
        stream, _, at_exit = layer.exit.forward(stream, branch, layer.training)
        context.layer, context.mixed_shape = layer, mixed.shape
        context.kept = [of_proj, at_middle, of_fc1, wide, of_fc2, at_exit]  # freed one by one
        return stream.unsqueeze(1).detach()  # a pipeline stage frees what it sends, and no view

    @staticmethod
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        layer, kept, fc1 = context.layer, context.kept, context.layer.fc1
        added: list[Any] = []
        of_stream = of_output.squeeze(1).contiguous()
        of_stream, gradient = layer.exit.backward(of_stream, None, kept.pop(), added)
        of_x = layer.fc2.backward(gradient, kept.pop())
        of_bias, *gradient = layer.activate_backward(
            of_x, kept.pop(), fc1.bias, *layer.activation, fc1.gradient_dtype
        )
        of_x = fc1.backward(Operand(*gradient), kept.pop())
        of_stream, gradient = layer.middle.backward(of_stream, of_x, kept.pop(), added)
        of_mixed = layer.proj.backward(gradient, kept.pop())
        _finish_gradients([layer.fc2, fc1, layer.proj], [*added, (fc1.bias, of_bias)])
        return None, of_stream, of_mixed.view(context.mixed_shape)


class _Junction:
    """Where the branch that `before` ends joins the residual stream, and a norm feeds `after`."""

    def __init__(
        self, layer: FusedLayer, before: Linear | None, norm: Any, after: Linear | None
    ) -> None:
        config, kernels, self._before = layer.config, layer.kernels, before
        self._bias = before.bias if before else None
        self._gain, self._shift = getattr(norm, "weight", None), getattr(norm, "bias", None)
        is_rms = config.normalization == "RMSNorm"
        self._norm = elementwise.Norm(config.layernorm_epsilon, is_rms, layer.post_norm)
        self._input_dtype = after.input_dtype if after else None
        self._gradient_dtype = before.gradient_dtype if before else None
        self._is_a_plain_sum = norm is None and self._bias is None and not self._gradient_dtype
        self._rate = layer.hidden_dropout
        # As a tensor it is not fixed in the kernels, so the check of them can set it to 1.
        self._scale = torch.full((), 1 / (1 - self._rate), device=current_device())
        self._forward = kernels.fused(elementwise.add_and_norm)
        self._backward: Any = kernels.fused(elementwise.add_and_norm_backward)

    def forward(
        self, stream: Tensor, branch: Tensor | None, drops: bool
    ) -> tuple[Tensor, Operand, tuple[Any, ...]]:
        """The new stream, the next product's input, and what `backward` needs."""
        dropout: tuple[Any, Any] = None, None
        if drops and self._rate:
            keep = torch.empty_like(stream, dtype=torch.bool).bernoulli_(1 - self._rate)
            dropout = keep, self._scale
        stream, total, mean, inverse, *x = self._forward(
            *(stream, branch, self._bias, *dropout),
            *(self._gain, self._shift, self._norm, self._input_dtype),
        )
        return stream, Operand(*x), (total, mean, inverse, *dropout)

    def backward(
        self, of_stream: Tensor, of_normed: Tensor | None, kept: tuple[Any, ...], added: list[Any]
    ) -> tuple[Tensor, Operand]:
        """The gradients of the old stream and the branch. Its parameters' go to `added`."""
        if self._is_a_plain_sum and not self._rate:
            return of_stream, Operand(of_stream)
        of_stream, of_gain, of_shift, of_bias, *of_branch = self._backward(
            *(of_stream, of_normed, *kept, self._gain, self._norm),
            *(self._before is not None, self._bias is not None, self._gradient_dtype),
        )
        added += (self._gain, of_gain), (self._shift, of_shift), (self._bias, of_bias)
        return of_stream, Operand(*of_branch)


class _QkNorm:
    def __init__(self, layer: FusedLayer) -> None:
        config, attention = layer.config, layer.self_attention
        norms: list[Any] = [attention.q_layernorm, attention.k_layernorm]
        self._gains = tuple(norm.weight for norm in norms)
        self._shifts = tuple(getattr(norm, "bias", None) for norm in norms)
        kind = elementwise.Norm(config.layernorm_epsilon, config.normalization == "RMSNorm", False)
        self._settings = layer.heads, kind, self._gains
        self._forward: Any = layer.kernels.fused(elementwise.normed_heads)
        self._backward: Any = layer.kernels.fused(elementwise.normed_heads_backward)

    def forward(self, joint: Tensor, cos_sin: Any) -> tuple[Tensor, ...]:
        return self._forward(joint, *cos_sin, *self._settings, self._shifts)

    def backward(
        self, of_heads: Any, joint: Tensor, cos_sin: Any, wanted: Any, added: list[Any]
    ) -> list[Any]:
        """As `heads_backward`. Its parameters' gradients go to `added`."""
        of_gains, of_shifts, *rest = self._backward(
            of_heads, joint, *cos_sin, *self._settings, *wanted
        )
        added += zip((*self._gains, *self._shifts), (*of_gains, *of_shifts), strict=True)
        return rest


def _finish_gradients(linears: Sequence[Linear], vectors: Sequence[tuple[Any, Any]]) -> None:
    """Adds the gradients of the biases and gains, and tells DDP what it can reduce."""
    if vectors := [pair for pair in vectors if pair[0] is not None]:
        torch._foreach_add_([p.main_grad for p, _ in vectors], [values for _, values in vectors])
    for parameter in (*(linear.weight for linear in linears), *(p for p, _ in vectors)):
        if report := getattr(parameter, "report_gradient", None):
            report()
