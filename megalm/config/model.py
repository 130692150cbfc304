"""What the `model` sections of all families share."""

from typing import ClassVar, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from megalm.config.section import BelowOne, Section


class ModelConfig(Section):
    """One stack of transformer layers: the one that pipeline stages divide."""

    required_tokenizer: ClassVar[str | None] = None
    seq_unit: ClassVar[str] = "tokens"  # of `data.seq_length`
    decays_all: ClassVar[bool] = False  # the default of `optimizer.decay_all`

    family: str
    """`bert`, `gpt` or `blt`. The scripts in `examples/` supply their own."""
    layers: PositiveInt = 12
    """For BLT, this and the next three describe the global stack."""
    hidden_size: PositiveInt = 768
    """The width of the residual stream."""
    heads: PositiveInt = 12
    """Of the attention."""
    ffn_size: PositiveInt | None = None
    """With SwiGLU, the width of the gate and of the value. Default: 4 x hidden size; with SwiGLU
    8/3 x."""
    ffn_scale: PositiveFloat = 1.0
    """Multiplies that default."""
    ffn_multiple: PositiveInt | None = None
    """That default is rounded up to a multiple of this. Default: 1; with SwiGLU 256."""
    vocab_size: PositiveInt | None = None
    """Rows in the softmax. Rows added to suit a layout are neither scored nor saved. Default: the
    tokenizer's."""
    vocab_multiple: PositiveInt = 1
    """The tokenizer's size is rounded up to a multiple of this."""
    dropout: BelowOne = 0.0
    """On the embeddings and the residual branches."""
    attention_dropout: BelowOne = 0.0
    """In self-attention."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the variance in every norm."""

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        check_multiple("hidden_size", self.hidden_size, "heads", self.heads)
        return self

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def head_sizes(self) -> set[int]:
        """Of all the model's stacks."""
        return {self.head_size}

    @property
    def key_value_heads(self) -> int:
        return self.heads

    @property
    def ffn_width(self) -> int:
        usual = 8 * self.hidden_size // 3 if self.is_gated else 4 * self.hidden_size
        multiple = self.ffn_multiple or (256 if self.is_gated else 1)
        return self.ffn_size or rounded_up(int(self.ffn_scale * usual), multiple)

    @property
    def is_gated(self) -> bool:
        return False

    @property
    def has_position_table(self) -> bool:
        return False

    @property
    def has_full_sequences(self) -> bool:
        """Whether every training row has `data.seq_length` tokens."""
        return False

    @property
    def layer_matrix_weights(self) -> int:
        attention = 2 * (self.hidden_size + self.head_size * self.key_value_heads)
        return self.hidden_size * (attention + (3 if self.is_gated else 2) * self.ffn_width)

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        """The keys whose default follows from other keys, with their values.

        `start` is the model whose weights the run starts from.
        """
        return {"ffn_size": self.ffn_width}

    def tensor_split_sizes(self) -> dict[str, int]:
        """The sizes that tensor parallelism cuts, by key."""
        return {"heads": self.heads, "ffn_size": self.ffn_width}

    def matrix_widths(self, tensor: int) -> dict[str, int]:
        """The sides of a tensor rank's matrices in the layers."""
        joint = self.hidden_size + 2 * self.head_size * self.key_value_heads
        return {
            "the hidden size": self.hidden_size // tensor,
            "the FFN size": self.ffn_width // tensor,
            "the joint size of queries, keys and values": joint // tensor,
        }

    def stored_vocabulary(self, tensor: int) -> int:
        """The rows of the embeddings and the head, with their padding."""
        assert self.vocab_size, "the config must be resolved"
        return self.vocab_size

    def end_costs(self, seq_length: int) -> tuple[float, float]:
        """What the first and the last stage compute beside their layers, in layers."""
        return 0.0, 0.5

    def shallow(self) -> Self:
        """With few layers of the same widths, which run the same kernels."""
        return self.model_copy(update={"layers": min(self.layers, 2)})

    def min_seq_length(self) -> int:
        return 1

    def max_seq_length(self) -> int | None:
        return None


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def check_multiple(key: str, size: int, unit_key: str, unit: int) -> None:
    if size % unit:
        raise ValueError(f"model.{key} ({size}) must be a multiple of model.{unit_key} ({unit})")


def check_rope(width_key: str, heads_key: str, head_size: int) -> None:
    if head_size % 2:
        raise ValueError(
            f"RoPE turns pairs of channels, so model.{width_key} / model.{heads_key} must be even, "
            f"not {head_size}"
        )
