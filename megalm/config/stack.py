"""The `model` section: one class for each family."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megalm.config.model import ModelConfig, check_multiple, check_rope, rounded_up
from megalm.config.section import BelowOne, Section, Share
from megalm.models.blt.config import BltConfig

_VOCAB_MULTIPLE = 64  # rows on each tensor rank


class StackConfig(ModelConfig):
    """A model that is embeddings, one stack of layers, and a head over the vocabulary."""

    max_positions: PositiveInt | None = None
    """Rows of the position table; by default no fewer than `train.init_from` has. Default:
    `data.seq_length`."""
    tie_embeddings: bool = True
    """The output layer shares the word embeddings."""
    embedding_dropout: BelowOne | None = None
    """On the embeddings alone. Default: `model.dropout`."""
    init: Literal["normal", "fan_in", "uniform_before_activation"] = "normal"
    """Matrices start normal, biases at 0 and gains at 1. `fan_in`: with deviation 1/sqrt(inputs),
    cut at 3. `uniform_before_activation`: a matrix and bias that feed an activation are uniform
    within 1/sqrt(hidden size)."""
    init_std: PositiveFloat = 0.02
    """The deviation, except under `fan_in`."""
    scale_residual_init: bool = True
    """Divide it by sqrt(2 x layers) for the two matrices that end a residual branch."""

    @property
    def has_position_table(self) -> bool:
        return True

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        learnt = start.max_positions if isinstance(start, StackConfig) else None
        positions = self.max_positions or max(seq_length, learnt or 0)
        return super().derived_defaults(seq_length, start) | {"max_positions": positions}

    def stored_vocabulary(self, tensor: int) -> int:
        return rounded_up(super().stored_vocabulary(tensor), _VOCAB_MULTIPLE * tensor)

    def max_seq_length(self) -> int | None:
        return self.max_positions


class MaskingConfig(Section):
    unit: Literal["token", "word", "ngram"] = "word"
    """`token`, `word` or `ngram`."""
    rate: float = Field(default=0.15, gt=0, le=1)
    """Share of a row's tokens to predict."""
    max_words: PositiveInt = 3
    """The longest span under `ngram`."""
    most: PositiveInt | None = None
    """The most targets in a row."""
    within_room: bool = False
    """Also no more than the rate x the text tokens that the row was fitted to, rounded down."""


class BertConfig(StackConfig):
    family: Literal["bert"] = "bert"
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne = 0.1
    activation: Literal["gelu", "gelu_tanh"] = "gelu"
    """`gelu` (exact) or `gelu_tanh`, also in the head."""
    norm_position: Literal["pre", "post"] = "pre"
    """`pre`, with a final norm, as in Megatron; `post`, as in the original BERT."""
    embedding_norm: bool | None = None
    """A norm on the embeddings, before their dropout. Default: true if `post`."""
    token_types: NonNegativeInt = 2
    """Rows of the token-type table; 0 for none."""
    output_bias: bool = True
    """A bias on the vocabulary logits."""
    sentence_order: bool = True
    """A second head, which tells whether the row's two halves were swapped."""
    gather_sentences: bool = False
    """Make rows of whole sentences also without that head."""
    longest_sentence: PositiveInt | None = None
    """Skip the documents that have a sentence of more tokens."""
    short_rows: Share = 0.0
    """Share of the rows of sentences that are cut to a random shorter length; rounded to 1/n."""
    masking: MaskingConfig = MaskingConfig()

    @model_validator(mode="after")
    def _pairs_are_consistent(self) -> Self:
        if self.sentence_order and self.token_types < 2:
            raise ValueError(
                "the sentence-order head needs model.token_types of 2 or more; "
                "raise it, or set model.sentence_order=false"
            )
        for key in ("short_rows", "longest_sentence"):
            if getattr(self, key) and not self.gathers_sentences:
                raise ValueError(
                    f"model.{key} is for rows of sentences, which need model.sentence_order or "
                    "model.gather_sentences"
                )
        return self

    @property
    def gathers_sentences(self) -> bool:
        return self.sentence_order or self.gather_sentences

    @property
    def has_embedding_norm(self) -> bool:
        return self.norm_position == "post" if self.embedding_norm is None else self.embedding_norm

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        own = {"embedding_norm": self.has_embedding_norm}
        return super().derived_defaults(seq_length, start) | own

    def min_seq_length(self) -> int:
        return 5 if self.gathers_sentences else 3


RowKind = Literal["windows", "blocks", "documents"]


class RowsConfig(Section):
    training: RowKind = "windows"
    """`windows`, `blocks` or `documents`; see [Samples](data.md#samples)."""
    held_out: RowKind = "windows"
    """The same, for validation and testing."""
    start: Literal["tokenizer", "bos", "none"] | None = None
    """What [each document begins with](data.md#start-and-end-tokens): what the `tokenizer` puts
    before a text, its `bos` token, or `none`. Default: as the data and the tokenizer have it."""
    append_end: bool = True
    """End each document with the end-of-text token, if it does not already."""
    score_end: bool = True
    """That token counts as a target."""


class GptConfig(StackConfig):
    family: Literal["gpt"] = "gpt"
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    """`gelu` (exact), `gelu_tanh` or `swiglu`."""
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    """`layernorm` or `rmsnorm`."""
    positions: Literal["learned", "rope"] = "learned"
    """`learned` or `rope`."""
    rope_base: PositiveFloat = 10_000.0
    """The base of the rotary wavelengths."""
    kv_heads: PositiveInt | None = None
    """Fewer gives grouped-query attention. Default: `model.heads`."""
    window: PositiveInt | None = None
    """Each token sees this many keys, its own included."""
    bias: bool = True
    """Biases on the layers' linear maps."""
    isolate_documents: bool = False
    """Reset attention and positions at document ends, and score no target across one."""
    rows: RowsConfig = RowsConfig()

    @model_validator(mode="after")
    def _heads_are_consistent(self) -> Self:
        check_multiple("heads", self.heads, "kv_heads", self.key_value_heads)
        if self.positions == "rope":
            check_rope("hidden_size", "heads", self.head_size)
        return self

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def has_position_table(self) -> bool:
        return self.positions == "learned"

    @property
    def has_full_sequences(self) -> bool:
        return self.rows.training != "documents"

    @property
    def is_gated(self) -> bool:
        return self.activation == "swiglu"

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        # A saved run that records no `rows.start` read its documents as stored, and goes on so.
        usual = start.rows.start if isinstance(start, GptConfig) else "tokenizer"
        rows = self.rows.model_copy(update={"start": self.rows.start or usual})
        own = {"kv_heads": self.key_value_heads, "rows": rows}
        return super().derived_defaults(seq_length, start) | own

    def tensor_split_sizes(self) -> dict[str, int]:
        return super().tensor_split_sizes() | {"kv_heads": self.key_value_heads}


MODEL_CONFIGS: dict[str, type[ModelConfig]] = {
    "bert": BertConfig,
    "gpt": GptConfig,
    "blt": BltConfig,
}
