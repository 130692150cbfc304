"""The `model` section: one class for each family."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megalm.config.blt import BltConfig
from megalm.config.section import BelowOne, Section, Share
from megalm.config.shape import TransformerShape, check_multiple, check_rope, rounded_up

_VOCAB_MULTIPLE = 64  # rows on each tensor rank


class StackConfig(TransformerShape):
    """A model that is embeddings, one stack of layers, and a head over the vocabulary."""

    max_positions: PositiveInt | None = None
    tie_embeddings: bool = True
    embedding_dropout: BelowOne | None = None
    init: Literal["normal", "fan_in", "uniform_before_activation"] = "normal"
    init_std: PositiveFloat = 0.02
    scale_residual_init: bool = True

    @property
    def has_position_table(self) -> bool:
        return True

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        learnt = start.max_positions if isinstance(start, StackConfig) else None
        positions = self.max_positions or max(seq_length, learnt or 0)
        return super().derived_defaults(seq_length, start) | {"max_positions": positions}

    def stored_vocabulary(self, tensor: int) -> int:
        return rounded_up(super().stored_vocabulary(tensor), _VOCAB_MULTIPLE * tensor)

    def longest_row(self) -> int | None:
        return self.max_positions


class MaskingConfig(Section):
    unit: Literal["token", "word", "ngram"] = "word"
    rate: float = Field(default=0.15, gt=0, le=1)
    max_words: PositiveInt = 3
    most: PositiveInt | None = None
    within_room: bool = False


class BertConfig(StackConfig):
    family: Literal["bert"] = "bert"
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne = 0.1
    activation: Literal["gelu", "gelu_tanh"] = "gelu"
    norm_position: Literal["pre", "post"] = "pre"
    embedding_norm: bool | None = None
    token_types: NonNegativeInt = 2
    output_bias: bool = True
    sentence_order: bool = True
    gather_sentences: bool = False
    longest_sentence: PositiveInt | None = None
    short_rows: Share = 0.0
    masking: MaskingConfig = MaskingConfig()

    @model_validator(mode="after")
    def _pairs_are_consistent(self) -> Self:
        if self.sentence_order and self.token_types < 2:
            raise ValueError(
                "the sentence-order head needs model.token_types of 2 or more; "
                "raise it, or set model.sentence_order=false"
            )
        for key in ("short_rows", "longest_sentence"):
            if getattr(self, key) and not self.has_rows_of_sentences:
                raise ValueError(
                    f"model.{key} is for rows of sentences, which need model.sentence_order or "
                    "model.gather_sentences"
                )
        return self

    @property
    def has_rows_of_sentences(self) -> bool:
        return self.sentence_order or self.gather_sentences

    @property
    def has_embedding_norm(self) -> bool:
        return self.norm_position == "post" if self.embedding_norm is None else self.embedding_norm

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        own = {"embedding_norm": self.has_embedding_norm}
        return super().derived_defaults(seq_length, start) | own

    def shortest_row(self) -> int:
        return 5 if self.has_rows_of_sentences else 3


RowKind = Literal["windows", "blocks", "documents"]


class RowsConfig(Section):
    training: RowKind = "windows"
    held_out: RowKind = "windows"
    append_end: bool = True
    score_end: bool = True


class GptConfig(StackConfig):
    family: Literal["gpt"] = "gpt"
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    positions: Literal["learned", "rope"] = "learned"
    rope_base: PositiveFloat = 10_000.0
    kv_heads: PositiveInt | None = None
    window: PositiveInt | None = None
    bias: bool = True
    isolate_documents: bool = False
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
    def is_gated(self) -> bool:
        return self.activation == "swiglu"

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        return super().derived_defaults(seq_length, start) | {"kv_heads": self.key_value_heads}

    def tensor_split_sizes(self) -> dict[str, int]:
        return super().tensor_split_sizes() | {"kv_heads": self.key_value_heads}


MODEL_CONFIGS: dict[str, type[TransformerShape]] = {
    "bert": BertConfig,
    "gpt": GptConfig,
    "blt": BltConfig,
}
