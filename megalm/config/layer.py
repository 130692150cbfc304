"""The transformer layer's options, each declared once, and the table of its matrices.

A family offers all of them as `model` keys, but for those that it fixes as class variables. An
implementation or a Hugging Face class names the options that it has, and the rest are refused.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from megalm.config.section import RECIPE, RESULT, BelowOne, Section
from megalm.errors import UserError

Dropout = Annotated[BelowOne, RESULT]
_SIZES = ("layers", "hidden_size", "heads", "ffn_size", "ffn_scale", "ffn_multiple", "norm_eps")


@dataclass(frozen=True)
class Count:
    """Of parameters."""

    split: int = 0  # divided among the tensor ranks
    whole: int = 0  # on each of them

    def __add__(self, other: Self) -> Self:
        return type(self)(self.split + other.split, self.whole + other.whole)

    def __mul__(self, times: int) -> Self:
        return type(self)(self.split * times, self.whole * times)


class Matrix(NamedTuple):
    outputs: tuple[int, ...]  # of each projection that it joins
    inputs: int
    is_column_parallel: bool
    has_bias: bool


class LayerConfig(Section):
    """A stack of like layers."""

    causal: ClassVar[bool] = True
    rope_interleaved: ClassVar[bool] = False  # RoPE pairs neighbouring channels, not two halves

    layers: PositiveInt = 12
    """The number of transformer layers."""
    hidden_size: PositiveInt = 768
    """The width of the residual stream, in channels."""
    heads: PositiveInt = 12
    """The number of attention heads. It must divide the hidden size."""
    kv_heads: PositiveInt | None = None
    """The number of key and value heads. Fewer than `model.heads` gives grouped-query attention
    (GQA). Default: `model.heads`."""
    ffn_size: PositiveInt | None = None
    """The inner width of the MLP, in channels; with SwiGLU, of the gate and of the value each.
    Default: 4 x hidden size; with SwiGLU 8/3 x."""
    ffn_scale: Annotated[PositiveFloat, RECIPE] = 1.0
    """A factor on the default of `model.ffn_size`."""
    ffn_multiple: Annotated[PositiveInt | None, RECIPE] = None
    """Rounds the default FFN size up to a multiple of this. Default: 1; with SwiGLU 256."""
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    """The MLP's activation: `gelu` (exact), its approximation `gelu_tanh`, or `swiglu`."""
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    """The kind of normalization: `layernorm` or `rmsnorm`."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon that every norm adds to the variance."""
    norm_position: Literal["pre", "post"] = "pre"
    """`pre` normalizes each branch's input and adds a final norm; `post`, each residual sum."""
    bias: bool = True
    """Whether the layers' linear maps have biases."""
    positions: Literal["learned", "rope"] = "learned"
    """`learned` adds a table of position embeddings; `rope` uses rotary embeddings (RoPE)."""
    rope_base: PositiveFloat = 10_000.0
    """The base of RoPE's wavelengths, also called theta."""
    window: PositiveInt | None = None
    """Sliding window attention: each token sees so many tokens, itself included."""
    dropout: Dropout = 0.0
    """The probability of dropout on the embeddings and on the residual branches."""
    attention_dropout: Dropout = 0.0
    """The probability of dropout on the attention weights."""

    @model_validator(mode="after")
    def _heads_are_consistent(self) -> Self:
        self.check_heads("hidden_size", "heads", "kv_heads")
        return self

    def check_heads(self, width_key: str, heads_key: str, kv_key: str) -> None:
        check_multiple(width_key, self.hidden_size, heads_key, self.heads)
        check_multiple(heads_key, self.heads, kv_key, self.key_value_heads)
        if self.positions == "rope" and self.head_size % 2:
            raise ValueError(
                f"RoPE rotates pairs of channels, so model.{width_key} / model.{heads_key} must be "
                f"even, not {self.head_size}"
            )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def is_gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def ffn_width(self) -> int:
        usual = 8 * self.hidden_size // 3 if self.is_gated else 4 * self.hidden_size
        multiple = self.ffn_multiple or (256 if self.is_gated else 1)
        return self.ffn_size or rounded_up(int(self.ffn_scale * usual), multiple)

    @property
    def matrices(self) -> dict[str, Matrix]:
        """By their modules' names in Megatron's layer."""
        width, ffn, bias = self.hidden_size, self.ffn_width, self.bias
        queries, keys = self.head_size * self.heads, self.head_size * self.key_value_heads
        return {
            "self_attention.linear_qkv": Matrix((queries, keys, keys), width, True, bias),
            "self_attention.linear_proj": Matrix((width,), queries, False, bias),
            "mlp.linear_fc1": Matrix((ffn,) * (1 + self.is_gated), width, True, bias),
            "mlp.linear_fc2": Matrix((width,), ffn, False, bias),
        }

    @property
    def layer_matrix_weights(self) -> int:
        return sum(sum(matrix.outputs) * matrix.inputs for matrix in self.matrices.values())

    @property
    def norm_parameters(self) -> Count:
        return Count(0, self.hidden_size * (1 if self.norm == "rmsnorm" else 2))

    @property
    def layer_parameters(self) -> Count:
        count = Count(self.layer_matrix_weights) + self.norm_parameters * 2
        for matrix in self.matrices.values():
            biases = sum(matrix.outputs) * matrix.has_bias
            count += Count(biases) if matrix.is_column_parallel else Count(0, biases)
        return count

    def matrix_widths(self, tensor: int) -> dict[str, int]:
        """The sides of a tensor rank's matrices."""
        qkv = sum(self.matrices["self_attention.linear_qkv"].outputs)
        return {
            "the hidden size": self.hidden_size // tensor,
            "the FFN size": self.ffn_width // tensor,
            "the joint size of queries, keys and values": qkv // tensor,
        }

    def options(self) -> dict[str, Any]:
        """The value of every option; that is, of all but the sizes, which any layer has."""
        values = {key: getattr(self, key) for key in LayerConfig.model_fields if key not in _SIZES}
        return values | ({} if self.key_value_heads < self.heads else {"kv_heads": None})

    def require(self, supported: Collection[str], implementation: str) -> None:
        """Refuses each option that is in use, and not among the `supported`."""
        for key, value in self.options().items():
            if key not in supported and value != LayerConfig.model_fields[key].default:
                raise UserError(f"model.{key} is {value}, which {implementation} does not support.")


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def check_multiple(key: str, size: int, unit_key: str, unit: int) -> None:
    if size % unit:
        raise ValueError(f"model.{key} ({size}) must be a multiple of model.{unit_key} ({unit})")
