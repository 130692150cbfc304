"""A transformer layer whose backward pass is written out, as matrix products and fused kernels.

It reads the parameters of Megatron's layer, so names and checkpoints stay the same. Their gradients
never pass through autograd, but are added to their fp32 buffers. Autograd sees two nodes, one on
each side of the attention, whose kernel depends on the segments' lengths:

    _BeforeAttention   [norm] -> qkv -> [QK-norm] -> [RoPE]
    core_attention
    _AfterAttention    proj -> add, norm -> fc1 -> activation -> fc2 -> add, [norm]

A pre-norm layer has the first of the two optional norms, and a post-norm layer the last.

Three terms recur:

    branch    the output of the attention or of the MLP, before it is added to the residual stream
    operand   an `Operand`: a matrix that is ready for a matrix product. It wraps a plain tensor
              or, in an fp8 run, the fp8 values with their transpose and their scale
    scaler    a `Scaler`, which names the fp8 format in which a linear layer wants one operand. It
              is None for no fp8. It has nothing to do with fp16's loss scaling

Each kernel is given the scaler of the linear layer that reads its output, so that the conversion to
fp8 can be fused into that kernel.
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
from megalm.kernels.elementwise import ActivationSpec, HeadLayout, NormSpec
from megalm.kernels.fp8 import Operand
from megalm.kernels.layer_kernels import CosSin, ResidualSpec, SavedResidual
from megalm.kernels.segments import Segments
from megalm.nn.fused.linear import Linear, gradient_buffer
from megalm.nn.stage import StageContext
from megalm.parallel.context import local_tokens
from megalm.runtime.devices import current_device

# (parameter, gradient) for biases and norms' weights, which a backward pass collects so as to add
# them all in one launch. A parameter that the layer lacks is None.
ParamGrads = list[tuple[Any, Tensor | None]]


class FusedLayer(TransformerLayer):
    """Megatron's layer with another forward and backward pass, which computes the same."""

    # The options of `LayerConfig` that the two passes implement. Any other is refused.
    OPTIONS = (
        "kv_heads",
        "head_dim",
        "activation",
        "norm",
        "norm_position",
        "norm_bias",
        "skip_first_norm",
        "qk_norm",
        "bias",
        "qkv_bias",
        "positions",
        "rope_base",
        "rope_scaling",
        "rope_pattern",
        "local_rope_base",
        "window",
        "window_pattern",
        "dropout",
        "attention_dropout",
    )

    def __init__(self, *, context: StageContext, stack: LayerConfig, **kwargs: Any) -> None:
        stack.check_options_supported(self.OPTIONS, "the compiled torch layer")
        super().__init__(**kwargs)
        attention = self.self_attention
        self.kernels = context.kernels.layer_kernels()
        self.in_fp8 = context.precision == "fp8"
        # Under FSDP each pass converts the weights anew, as copies would not be sharded.
        self.keeps_fp8_weights = self.in_fp8 and context.layout.fsdp == 1
        self.has_new_weights = self.keeps_fp8_weights  # if true, the next pass renews the copies
        self.is_post_norm = stack.norm_position == "post"
        self._is_last_layer = attention.layer_index == stack.layers - 1
        self._context = context
        self._stack = stack
        self.head_layout = HeadLayout(
            groups=attention.num_query_groups_per_partition,
            channels=self.config.kv_channels,
            interleaved=self.config.rotary_interleaved,
        )
        self.activation = ActivationSpec(stack.activation, stack.is_gated)
        self.bind_parameters()

    def bind_parameters(self) -> None:
        """Build the parts that read parameters. FSDP replaces those, and then calls this again."""
        self._all_parameters = tuple(self.parameters())
        modules = [self.get_submodule(name) for name in self._stack.matrices]
        self._linears = [Linear(module, self._context.kernels, self.in_fp8) for module in modules]
        self.qkv, self.proj, self.fc1, self.fc2 = self._linears
        self._build_residuals()
        self.qk_norm = _QkNorm(self, self._context) if self._stack.qk_norm else None

    def _build_residuals(self) -> None:
        """Build the residual sums, each with the norm that follows it in the unfused layer."""
        self.input_norm: BiasDropoutAddNorm | None = None
        if self.is_post_norm:  # `PostNormLayer` uses Megatron's names in the same way
            norm_after_attention = self.input_layernorm
            norm_after_mlp = self.pre_mlp_layernorm
        else:
            norm_after_attention = self.pre_mlp_layernorm
            norm_after_mlp = None
            if hasattr(self.input_layernorm, "weight"):  # `skip_first_norm` makes it an identity
                self.input_norm = BiasDropoutAddNorm(
                    self, branch_linear=None, norm=self.input_layernorm, next_linear=self.qkv
                )
        self.attention_residual = BiasDropoutAddNorm(
            self, branch_linear=self.proj, norm=norm_after_attention, next_linear=self.fc1
        )
        self.mlp_residual = BiasDropoutAddNorm(
            self, branch_linear=self.fc2, norm=norm_after_mlp, next_linear=None
        )

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        """Transform [tokens, 1, hidden].

        The second result is the cross-attention context that Megatron's block expects, always None.
        If the caller reads only `Segments.wanted_tokens`, the last layer returns only those rows.
        """
        # DDP waits for gathered weights in the submodules' hooks, and those are never called.
        ensure_params_ready(self._all_parameters)
        if self.has_new_weights:
            self.has_new_weights = False
            for linear in self._linears:
                linear.convert_weight()
        segments = kwargs["packed_seq_params"]
        residual, q, k, v = _BeforeAttention.apply(self, hidden_states, self._cos_sin(segments))
        attention_output = self._attend(q, k, v, segments)
        if self._is_last_layer and segments.wanted_tokens is not None:
            residual = residual.index_select(0, segments.wanted_tokens)
            attention_output = attention_output.index_select(0, segments.wanted_tokens)
        return _AfterAttention.apply(self, residual, attention_output), None

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        """Run the core attention, under selective activation checkpointing if that is on."""
        attention = self.self_attention

        def attend(*qkv: Tensor) -> Tensor:
            attention_mask = None
            return attention.core_attention(
                *qkv,
                attention_mask,
                attn_mask_type=attention.attn_mask_type,
                packed_seq_params=segments,
            )

        if attention.checkpoint_core_attention and self.training:
            distribute_saved_activations = False
            return tensor_parallel.checkpoint(attend, distribute_saved_activations, q, k, v)
        return attend(q, k, v)

    def _cos_sin(self, segments: Segments) -> CosSin:
        """Return RoPE's cosines and sines for this context rank's tokens, if the layer has RoPE."""
        rotary_embedding = self.self_attention.rotary_embedding
        if rotary_embedding is None:
            return None, None
        cos, sin = rotary_embedding.cos_sin(segments)
        context_group = self._context.groups.cp
        return local_tokens(cos, context_group), local_tokens(sin, context_group)


class _BeforeAttention(torch.autograd.Function):
    """The input's norm, the QKV projection, QK-norm and RoPE.

    It maps [tokens, 1, hidden] to (residual, q, k, v). The residual stream is passed through, so
    that the norm's backward kernel can add up the two gradients of the layer's input.
    """

    @staticmethod
    def forward(ctx: Any, layer: FusedLayer, hidden: Tensor, cos_sin: CosSin) -> tuple[Tensor, ...]:
        saved: dict[str, Any] = {}  # the backward pass pops each entry, which frees it early
        ctx.layer = layer
        ctx.cos_sin = cos_sin
        ctx.saved = saved
        if layer.input_norm is None:
            qkv_input = layer.qkv.input_operand(hidden.squeeze(1))
        else:
            _, qkv_input, saved["input_norm"] = layer.input_norm.forward(
                hidden.squeeze(1), branch=None, use_dropout=False
            )
        qkv, saved["qkv_input"] = layer.qkv.forward(qkv_input, layer.qkv.bias)
        # This must be a new view. Returning one that is in `saved` would keep this node alive.
        residual = hidden.squeeze(1)
        if layer.qk_norm is None:
            return residual, *layer.kernels.split_qkv(qkv, cos_sin, layer.head_layout)
        saved["qkv"] = qkv
        return residual, *layer.qk_norm.forward(qkv, cos_sin)

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, *grad_heads: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        saved = ctx.saved
        linear = layer.qkv
        param_grads: ParamGrads = []
        # `grad_heads` is (grad_q, grad_k, grad_v), and `grad_qkv` is the three joined, an operand.
        if layer.qk_norm is None:
            has_bias = linear.bias is not None
            grad_qkv, grad_bias = layer.kernels.split_qkv_backward(
                grad_heads, ctx.cos_sin, layer.head_layout, has_bias, linear.grad_output_scaler
            )
        else:
            grad_qkv, grad_bias = layer.qk_norm.backward(
                grad_heads, saved.pop("qkv"), ctx.cos_sin, param_grads
            )
        grad_qkv_input = linear.backward(grad_qkv, saved.pop("qkv_input"))
        param_grads.append((linear.bias, grad_bias))
        if layer.input_norm is None:
            grad_hidden = grad_qkv_input.add_(grad_residual)
        else:
            grad_hidden, _ = layer.input_norm.backward(
                grad_residual, grad_qkv_input, saved.pop("input_norm"), param_grads
            )
        _finish_gradients([linear], param_grads)
        return None, grad_hidden.unsqueeze(1), None


class _AfterAttention(torch.autograd.Function):
    """The attention's output projection and the MLP, each with its residual sum and norm.

    It maps the [tokens, hidden] residual stream and the attention's output to [tokens, 1, hidden].
    Both passes reuse a few variables on purpose: assigning to one frees the tensor that it held.
    """

    @staticmethod
    def forward(ctx: Any, layer: FusedLayer, residual: Tensor, attention_output: Tensor) -> Tensor:
        saved: dict[str, Any] = {}  # the backward pass pops each entry, which frees it early
        ctx.layer = layer
        ctx.attention_output_shape = attention_output.shape
        ctx.saved = saved
        use_dropout = layer.training and layer.hidden_dropout > 0

        branch, saved["proj_input"] = layer.proj.forward(
            layer.proj.input_operand(attention_output.flatten(1))
        )
        residual, linear_input, saved["attention_residual"] = layer.attention_residual.forward(
            residual, branch, use_dropout
        )
        saved["fc1_output"], saved["fc1_input"] = layer.fc1.forward(linear_input)
        linear_input = layer.kernels.activate(
            saved["fc1_output"], layer.fc1.bias, layer.activation, layer.fc2.input_scaler
        )
        branch, saved["fc2_input"] = layer.fc2.forward(linear_input)
        residual, _, saved["mlp_residual"] = layer.mlp_residual.forward(
            residual, branch, use_dropout
        )
        # A pipeline stage frees the tensor that it sends on, and Megatron refuses a view for that.
        return residual.unsqueeze(1).detach()

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        saved = ctx.saved
        param_grads: ParamGrads = []
        grad_residual = grad_hidden.squeeze(1).contiguous()

        # `grad_output` and `grad_input` belong to fc2, then to fc1, and then to proj.
        grad_residual, grad_output = layer.mlp_residual.backward(
            grad_residual, None, saved.pop("mlp_residual"), param_grads
        )
        grad_input = layer.fc2.backward(grad_output, saved.pop("fc2_input"))
        grad_output, grad_fc1_bias = layer.kernels.activate_backward(
            grad_input,
            saved.pop("fc1_output"),
            layer.fc1.bias,
            layer.activation,
            layer.fc1.grad_output_scaler,
        )
        param_grads.append((layer.fc1.bias, grad_fc1_bias))
        grad_input = layer.fc1.backward(grad_output, saved.pop("fc1_input"))
        grad_residual, grad_output = layer.attention_residual.backward(
            grad_residual, grad_input, saved.pop("attention_residual"), param_grads
        )
        grad_attention_output = layer.proj.backward(grad_output, saved.pop("proj_input"))

        _finish_gradients([layer.fc2, layer.fc1, layer.proj], param_grads)
        return None, grad_residual, grad_attention_output.view(ctx.attention_output_shape)


class BiasDropoutAddNorm:
    """The step between two linear layers: norm(residual + dropout(branch + bias)).

    `branch_linear` gave the branch and has the bias. `norm` is a norm's module, and `next_linear`
    reads its output. Any of the three may be None.
    """

    def __init__(
        self, layer: FusedLayer, branch_linear: Linear | None, norm: Any, next_linear: Linear | None
    ) -> None:
        self._kernels = layer.kernels
        self._has_branch = branch_linear is not None
        self._spec = ResidualSpec(
            norm=_norm_spec(layer, is_post=layer.is_post_norm),
            norm_weight=getattr(norm, "weight", None),
            norm_bias=getattr(norm, "bias", None),
            branch_bias=branch_linear.bias if branch_linear else None,
            dropout=layer.hidden_dropout,
            device=current_device(),
        )
        self._output_scaler = next_linear.input_scaler if next_linear else None
        self._grad_branch_scaler = branch_linear.grad_output_scaler if branch_linear else None

    def forward(
        self, residual: Tensor, branch: Tensor | None, use_dropout: bool
    ) -> tuple[Tensor, Operand, SavedResidual]:
        """Return the new residual stream, `next_linear`'s input, and what `backward` needs."""
        return self._kernels.add_and_norm(
            self._spec, residual, branch, use_dropout, self._output_scaler
        )

    def backward(
        self,
        grad_new_residual: Tensor,
        grad_normed: Tensor | None,
        saved: SavedResidual,
        param_grads: ParamGrads,
    ) -> tuple[Tensor, Operand]:
        """Return the gradients of the residual stream and the branch, and extend `param_grads`.

        `grad_normed` is the gradient of the next linear layer's input, if there is such a layer.
        """
        spec = self._spec
        scaler = self._grad_branch_scaler
        is_plain_sum = (
            spec.norm_weight is None and spec.branch_bias is None and saved.keep_mask is None
        )
        if is_plain_sum:
            return grad_new_residual, self._kernels.operand(grad_new_residual, scaler)
        grads = self._kernels.add_and_norm_backward(
            spec, saved, grad_new_residual, grad_normed, self._has_branch, scaler
        )
        param_grads.append((spec.norm_weight, grads.norm_weight))
        param_grads.append((spec.norm_bias, grads.norm_bias))
        param_grads.append((spec.branch_bias, grads.branch_bias))
        return grads.residual, grads.branch


class _QkNorm:
    """The split of the QKV projection's output, with QK-norm and then any RoPE."""

    def __init__(self, layer: FusedLayer, context: StageContext) -> None:
        norms: list[Any] = [layer.self_attention.q_layernorm, layer.self_attention.k_layernorm]
        self._weights = tuple(norm.weight for norm in norms)
        self._biases = tuple(getattr(norm, "bias", None) for norm in norms)
        self._norm = _norm_spec(layer, is_post=False)
        self._layout = layer.head_layout
        self._qkv_linear = layer.qkv
        self._kernels = layer.kernels
        maybe_compile = context.kernels.maybe_compile
        self._forward_kernel = maybe_compile(elementwise.split_qkv_with_norm)
        self._backward_kernel = maybe_compile(elementwise.split_qkv_with_norm_backward)

    def forward(self, qkv: Tensor, cos_sin: CosSin) -> tuple[Tensor, ...]:
        """Return the queries, keys and values, each [tokens, heads, channels]."""
        cos, sin = cos_sin
        return self._forward_kernel(
            qkv, cos, sin, self._layout, self._norm, *self._weights, *self._biases
        )

    def backward(
        self, grad_heads: tuple[Tensor, ...], qkv: Tensor, cos_sin: CosSin, param_grads: ParamGrads
    ) -> tuple[Operand, Tensor | None]:
        """Return the gradients of `qkv` and of the projection's bias, and extend `param_grads`."""
        cos, sin = cos_sin
        grad_q, grad_k, grad_v = grad_heads
        grad_qkv, *grad_parameters = self._backward_kernel(
            grad_q, grad_k, grad_v, qkv, cos, sin, self._layout, self._norm, *self._weights
        )
        param_grads.extend(zip(self._weights + self._biases, grad_parameters, strict=True))
        has_bias = self._qkv_linear.bias is not None
        scaler = self._qkv_linear.grad_output_scaler
        return self._kernels.operand_and_bias_grad(grad_qkv, has_bias, scaler)


def _norm_spec(layer: FusedLayer, is_post: bool) -> NormSpec:
    """Return the settings of the layer's norms, from Megatron's config."""
    is_rms = layer.config.normalization == "RMSNorm"
    return NormSpec(eps=layer.config.layernorm_epsilon, is_rms=is_rms, is_post=is_post)


def _finish_gradients(linears: Sequence[Linear], param_grads: ParamGrads) -> None:
    """Add `param_grads` to their buffers, and tell DDP which gradients are now complete.

    Those are `param_grads` and the gradients of the weights of `linears`, which are added already.
    A layer is frozen as a whole, and then has nothing to add or to report.
    """
    if not linears[0].weight.requires_grad:
        return
    parameters = [parameter for parameter, _ in param_grads if parameter is not None]
    grads: Any = [grad for parameter, grad in param_grads if parameter is not None]
    if parameters:
        torch._foreach_add_([gradient_buffer(parameter) for parameter in parameters], grads)
    for parameter in [linear.weight for linear in linears] + parameters:
        if hasattr(parameter, "report_gradient"):  # `StageDDP` sets it if it overlaps its reduction
            parameter.report_gradient()
