"""The options of a transformer layer, and the matrices and parameter counts that follow from them.

Every option is a `model` key of every family, unless the family fixes it as a class variable. Each
implementation of the layer, and each Hugging Face class, lists the options that it supports, and
refuses a model that uses any other.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from megalm.config.experts import Experts
from megalm.config.rope import Rope, RopeScaling
from megalm.config.section import RECIPE, RESULT, BelowOne, Section, cache_last_call
from megalm.errors import UserError

Dropout = Annotated[BelowOne, RESULT]
LocalOrGlobal = Annotated[
    Literal["local", "global"], BeforeValidator(lambda value: str(value).lower())
]
_KEYS_THAT_NEED_ROPE = ("rope_scaling", "rope_pattern", "local_rope_base")
_EXPERT_NUMBER = re.compile(r"experts\.\d+\.")  # as in `mlp.experts.3.linear_fc1.weight`
# The keys that every implementation supports at any value, and that so are not options.
_SIZE_KEYS = ("layers", "hidden_size", "heads", "ffn_size", "ffn_scale", "ffn_multiple", "norm_eps")
_GATED_FFN_MULTIPLE = 256


@dataclass(frozen=True)
class ParameterCount:
    """A number of parameters, broken down by how the ranks of a replica divide them."""

    tensor_split: int = 0  # divided among the tensor ranks
    replicated: int = 0  # whole on each tensor rank
    experts: int = 0  # divided among the tensor ranks and the expert ranks

    @property
    def total(self) -> int:
        return self.tensor_split + self.replicated + self.experts

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.tensor_split + other.tensor_split,
            self.replicated + other.replicated,
            self.experts + other.experts,
        )

    def __mul__(self, times: int) -> Self:
        return type(self)(self.tensor_split * times, self.replicated * times, self.experts * times)


class Matrix(NamedTuple):
    """The shape of one of a layer's weight matrices, which may fuse several projections."""

    outputs: tuple[int, ...]  # the rows of each projection, such as the query, key and value
    inputs: int
    is_column_parallel: bool  # otherwise it is row-parallel
    has_bias: bool
    is_expert: bool = False  # if so, a layer has one such matrix for each expert

    @property
    def weights(self) -> int:
        """The number of weights, without the bias."""
        return sum(self.outputs) * self.inputs


class LayerConfig(Section):
    """The settings of a stack of transformer layers that all have the same sizes."""

    causal: ClassVar[bool] = True
    # Whether RoPE pairs neighbouring channels, and not the two halves of a head.
    rope_interleaved: ClassVar[bool] = False

    layers: PositiveInt = 12
    """The number of transformer layers."""
    hidden_size: PositiveInt = 768
    """The width of the residual stream, in channels."""
    heads: PositiveInt = 12
    """The number of attention heads."""
    head_dim: PositiveInt | None = None
    """The channels of each attention head. Default: hidden size / heads."""
    kv_heads: PositiveInt | None = None
    """The number of key and value heads. Fewer than `model.heads` gives grouped-query attention
    (GQA). Default: `model.heads`."""
    ffn_size: PositiveInt | None = None
    """The inner width of the MLP, in channels; if it is gated, of the gate and of the value each.
    Default: 4 x hidden size; if gated, 8/3 x hidden size, rounded up to a multiple of 256."""
    ffn_scale: Annotated[PositiveFloat, RECIPE] = 1.0
    """A factor on the default of `model.ffn_size`."""
    ffn_multiple: Annotated[PositiveInt | None, RECIPE] = None
    """Rounds the default FFN size up to a multiple of this. Default: 1; gated 256."""
    experts: Experts | None = None
    activation: Literal["gelu", "gelu_tanh", "swiglu", "geglu"] = "gelu"
    """The MLP's activation: `gelu` (exact), its approximation `gelu_tanh`, or the gated `swiglu` or
    `geglu`."""
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    """The kind of normalization: `layernorm` or `rmsnorm`."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon that every norm adds to the variance."""
    norm_position: Literal["pre", "post"] = "pre"
    """`pre` normalizes each branch's input and adds a final norm; `post`, each residual sum."""
    norm_bias: bool = True
    """Whether a `layernorm` has a bias."""
    skip_first_norm: bool = False
    """Leaves out the first layer's first norm. It is meant for use with `model.embedding_norm`."""
    qk_norm: bool = False
    """QK-norm: each head's queries and keys get a norm of the model's kind, before RoPE."""
    bias: bool = True
    """Whether the layers' linear maps have biases."""
    qkv_bias: bool = False
    """Gives queries, keys and values a bias even without `model.bias`."""
    positions: Literal["learned", "rope"] = "learned"
    """`learned` adds a table of position embeddings; `rope` uses rotary embeddings (RoPE)."""
    rope_base: PositiveFloat = 10_000.0
    """The base of RoPE's wavelengths, also called theta."""
    rope_scaling: RopeScaling | None = None
    rope_pattern: Annotated[tuple[bool, ...], Field(min_length=1)] | None = None
    """Which layers have RoPE, repeated over the stack: `[true, true, true, false]` leaves it out of
    every fourth. Default: all."""
    window: PositiveInt | None = None
    """Sliding window attention: a token sees the tokens that are fewer than this many positions
    away. In a decoder that is this many tokens with itself; an encoder sees as far to each side."""
    window_pattern: Annotated[tuple[LocalOrGlobal, ...], Field(min_length=1)] | None = None
    """Which layers have the window, repeated over the stack, as in `[global, local, local]`.
    Default: all."""
    local_rope_base: PositiveFloat | None = None
    """RoPE's base in the `local` layers of `model.window_pattern`. Default: `model.rope_base`."""
    dropout: Dropout = 0.0
    """The probability of dropout on the embeddings and on the residual branches."""
    attention_dropout: Dropout = 0.0
    """The probability of dropout on the attention weights."""

    @model_validator(mode="after")
    def _check_head_counts_of_stack(self) -> Self:
        self.check_heads("hidden_size", "heads", "kv_heads")
        return self

    @model_validator(mode="after")
    def _check_layer_option_dependencies(self) -> Self:
        for key in _KEYS_THAT_NEED_ROPE:
            if getattr(self, key) and self.positions != "rope":
                raise ValueError(f"model.{key} needs model.positions=rope")
        if self.window_pattern and self.window is None:
            raise ValueError("model.window_pattern needs model.window")
        if self.skip_first_norm and self.norm_position != "pre":
            raise ValueError("model.skip_first_norm needs model.norm_position=pre")
        if self.local_rope_base and not self.window_pattern:
            raise ValueError("model.local_rope_base needs model.window_pattern")
        return self

    def check_heads(self, width_key: str, heads_key: str, kv_key: str) -> None:
        """Raise `ValueError` if the hidden size, heads and key-value heads do not fit together.

        The arguments are the keys that the message names, which differ for BLT's local stacks.
        """
        if self.head_dim is None:
            check_multiple(width_key, self.hidden_size, heads_key, self.heads)
        check_multiple(heads_key, self.heads, kv_key, self.key_value_heads)
        if self.positions == "rope" and self.head_size % 2:
            size = "model.head_dim" if self.head_dim else f"model.{width_key} / model.{heads_key}"
            raise ValueError(
                f"RoPE rotates pairs of channels, so {size} must be even, not {self.head_size}"
            )

    @property
    def head_size(self) -> int:
        """The channels of one attention head: `head_dim`, or its default."""
        return self.head_dim or self.hidden_size // self.heads

    @property
    def key_value_heads(self) -> int:
        """The number of key and value heads: `kv_heads`, or its default."""
        return self.kv_heads or self.heads

    @property
    def common_window(self) -> int | None:
        """The sliding window if every layer has it, or None if any layer attends globally."""
        if all(self.layer_window(layer) for layer in range(self.layers)):
            return self.window
        return None

    def layer_window(self, layer: int) -> int | None:
        """Return the sliding window of a layer, counted from 0, or None if it attends globally."""
        if self.window_pattern and _pattern_entry(self.window_pattern, layer) == "global":
            return None
        return self.window

    def layer_rope(self, layer: int) -> Rope | None:
        """Return the RoPE settings of a layer, counted from 0, or None if it has no RoPE."""
        if self.positions != "rope":
            return None
        if self.rope_pattern and not _pattern_entry(self.rope_pattern, layer):
            return None
        base = self.rope_base
        if self.local_rope_base and self.layer_window(layer):
            base = self.local_rope_base
        return Rope(self.head_size, base, self.rope_scaling, self.rope_interleaved)

    @property
    def is_gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def ffn_width(self) -> int:
        """The inner width of the MLP, or of each expert: `ffn_size`, or its default."""
        if self.experts and self.experts.ffn_size:
            return self.experts.ffn_size
        if self.ffn_size:
            return self.ffn_size
        if self.is_gated:
            width = 8 * self.hidden_size // 3
            multiple = self.ffn_multiple or _GATED_FFN_MULTIPLE
        else:
            width = 4 * self.hidden_size
            multiple = self.ffn_multiple or 1
        return round_up(int(self.ffn_scale * width), multiple)

    @property
    def fc1_width(self) -> int:
        """The outputs of the MLP's first matrix. A gated MLP has a gate and a value."""
        return 2 * self.ffn_width if self.is_gated else self.ffn_width

    @property
    def matrices(self) -> dict[str, Matrix]:
        """A layer's weight matrices, by the names of their modules in Megatron's layer.

        With experts, the MLP's two matrices are those of one expert.
        """
        hidden = self.hidden_size
        ffn = self.ffn_width
        query_width = self.head_size * self.heads
        kv_width = self.head_size * self.key_value_heads
        has_experts = self.experts is not None
        has_mlp_bias = self.bias and not has_experts
        return {
            "self_attention.linear_qkv": Matrix(
                outputs=(query_width, kv_width, kv_width),
                inputs=hidden,
                is_column_parallel=True,
                has_bias=self.bias or self.qkv_bias,
            ),
            "self_attention.linear_proj": Matrix(
                outputs=(hidden,), inputs=query_width, is_column_parallel=False, has_bias=self.bias
            ),
            "mlp.linear_fc1": Matrix(
                outputs=(ffn, ffn) if self.is_gated else (ffn,),
                inputs=hidden,
                is_column_parallel=True,
                has_bias=has_mlp_bias,
                is_expert=has_experts,
            ),
            "mlp.linear_fc2": Matrix(
                outputs=(hidden,),
                inputs=ffn,
                is_column_parallel=False,
                has_bias=has_mlp_bias,
                is_expert=has_experts,
            ),
        }

    def matrix_for_key(self, key: str) -> Matrix | None:
        """Return the layer's matrix that has this checkpoint key, or None for another tensor."""
        names = _EXPERT_NUMBER.sub("", key).split(".")  # as in [..., "mlp", "linear_fc1", "weight"]
        return self.matrices.get(".".join(names[-3:-1]))

    def fused_row_layout(self, key: str) -> tuple[tuple[int, ...], int] | None:
        """Return how the matrix with this checkpoint key fuses several projections, as QKV does.

        The result is (the rows of each projection, the number of groups in which the projections
        are interleaved). Only QKV has several groups, one for each key-value head. Return None if
        the key is not that of a layer's matrix or of its bias.
        """
        matrix = self.matrix_for_key(key)
        if matrix is None:
            return None
        module = key.split(".")[-2]
        groups = self.key_value_heads if module.endswith("qkv") else 1
        return matrix.outputs, groups

    @property
    def layer_matrix_weights(self) -> int:
        """The number of a layer's weights that one token is multiplied by."""
        dense = sum(matrix.weights for matrix in self.matrices.values() if not matrix.is_expert)
        active_experts = self.experts.active if self.experts else 0
        return dense + self.router_weights + active_experts * self.expert_weights

    @property
    def expert_weights(self) -> int:
        """The number of weights in one expert, or 0 without experts."""
        return sum(matrix.weights for matrix in self.matrices.values() if matrix.is_expert)

    @property
    def router_weights(self) -> int:
        """The number of weights in a layer's router, or 0 without experts."""
        return self.hidden_size * self.experts.count if self.experts else 0

    @property
    def has_norm_bias(self) -> bool:
        return self.norm == "layernorm" and self.norm_bias

    @property
    def norm_parameters(self) -> ParameterCount:
        """The parameters of one norm over the hidden size."""
        return self._norm_parameters_for_width(self.hidden_size)

    def _norm_parameters_for_width(self, width: int) -> ParameterCount:
        return ParameterCount(replicated=2 * width if self.has_norm_bias else width)

    @property
    @cache_last_call
    def layer_parameters(self) -> ParameterCount:
        """The parameters of one layer, with all of its experts."""
        count = ParameterCount(replicated=self.router_weights) + self.norm_parameters * 2
        if self.qk_norm:
            count += self._norm_parameters_for_width(self.head_size) * 2
        for matrix in self.matrices.values():
            if self.experts and matrix.is_expert:
                count += ParameterCount(experts=matrix.weights * self.experts.count)
                continue
            count += ParameterCount(tensor_split=matrix.weights)
            if matrix.has_bias and matrix.is_column_parallel:
                count += ParameterCount(tensor_split=sum(matrix.outputs))
            elif matrix.has_bias:
                count += ParameterCount(replicated=sum(matrix.outputs))
        return count

    def matrix_widths(self, tensor: int) -> dict[str, int]:
        """Return the sides of the matrices on one of `tensor` ranks, by their names in messages."""
        qkv_width = sum(self.matrices["self_attention.linear_qkv"].outputs)
        return {
            "the hidden size": self.hidden_size // tensor,
            "the joint size of the heads": self.heads * self.head_size // tensor,
            "the FFN size": self.ffn_width // tensor,
            "the joint size of queries, keys and values": qkv_width // tensor,
        }

    def options(self) -> dict[str, Any]:
        """Return the value of every layer option, which is every key but the plain sizes.

        An option that makes no difference to this model is given as its default, so that it does
        not count as being in use.
        """
        fields = LayerConfig.model_fields
        values = {key: getattr(self, key) for key in fields if key not in _SIZE_KEYS}
        if self.experts:  # their width is a size, and the balancing loss is not in the model
            values["experts"] = Experts(**self.experts.model_dump(exclude={"ffn_size", "balance"}))
        makes_no_difference = {
            "kv_heads": self.key_value_heads == self.heads,
            "head_dim": self.head_size * self.heads == self.hidden_size,
            "qkv_bias": self.bias,
            "norm_bias": self.norm == "rmsnorm",
            "rope_pattern": all(self.layer_rope(layer) for layer in range(self.layers)),
            "window_pattern": self.common_window is not None,
        }
        for key, is_redundant in makes_no_difference.items():
            if is_redundant:
                values[key] = fields[key].default
        return values

    def check_options_supported(self, supported: Collection[str], implementation: str) -> None:
        """Raise `UserError` if an option is in use that is not among the `supported` ones.

        `implementation` is what the message calls the code that lacks the option.
        """
        for key, value in self.options().items():
            if key not in supported and value != LayerConfig.model_fields[key].default:
                raise UserError(f"model.{key} is {value}, which {implementation} does not support.")


def _pattern_entry[T](pattern: tuple[T, ...], layer: int) -> T:
    """Return a layer's entry in a pattern that is repeated over the stack."""
    return pattern[layer % len(pattern)]


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def divisors(number: int) -> list[int]:
    """Return all divisors of a number, from the smallest."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    large = [number // n for n in small]
    return sorted({*small, *large})


def check_multiple(key: str, size: int, unit_key: str, unit: int) -> None:
    """Raise `ValueError`, naming both `model` keys, unless `size` is a multiple of `unit`."""
    if size % unit:
        raise ValueError(f"model.{key} ({size}) must be a multiple of model.{unit_key} ({unit})")
