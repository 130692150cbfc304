"""The `model` section: one class for each family."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megalm.config.section import BelowOne, Section, Share


class TransformerShape(Section):
    """The settings of a model that is one stack of transformer layers."""

    family: str
    layers: PositiveInt = 12
    hidden_size: PositiveInt = 768
    heads: PositiveInt = 12
    ffn_size: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    max_positions: PositiveInt | None = None
    dropout: BelowOne = 0.0
    attention_dropout: BelowOne = 0.0
    norm_eps: PositiveFloat = 1e-5
    tie_embeddings: bool = True
    init_std: PositiveFloat = 0.02
    scale_residual_init: bool = True

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.hidden_size % self.heads:
            raise ValueError(
                f"model.hidden_size ({self.hidden_size}) must be a multiple of "
                f"model.heads ({self.heads})"
            )
        return self

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def ffn_width(self) -> int:
        return self.ffn_size or 4 * self.hidden_size

    @property
    def has_position_table(self) -> bool:
        return True

    def derived_defaults(self) -> dict[str, object]:
        """The keys whose default follows from other keys, with their values."""
        return {"ffn_size": self.ffn_width}

    def tensor_split_sizes(self) -> dict[str, int]:
        """The sizes that tensor parallelism cuts, by key."""
        return {"heads": self.heads, "ffn_size": self.ffn_width}

    def shortest_row(self) -> int:
        return 1


class MaskingConfig(Section):
    unit: Literal["token", "word", "ngram"] = "word"
    rate: float = Field(default=0.15, gt=0, le=1)
    max_words: PositiveInt = 3


class BertConfig(TransformerShape):
    family: Literal["bert"] = "bert"
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne = 0.1
    activation: Literal["gelu", "gelu_tanh"] = "gelu"
    norm_position: Literal["pre", "post"] = "pre"
    embedding_norm: bool | None = None
    token_types: NonNegativeInt = 2
    output_bias: bool = True
    sentence_order: bool = True
    short_pairs: Share = 0.0
    masking: MaskingConfig = MaskingConfig()

    @model_validator(mode="after")
    def _pairs_are_consistent(self) -> Self:
        if self.sentence_order and self.token_types < 2:
            raise ValueError(
                "the sentence-order head needs model.token_types of 2 or more; "
                "raise it, or set model.sentence_order=false"
            )
        if self.short_pairs and not self.sentence_order:
            raise ValueError(
                "model.short_pairs shortens sentence pairs, and without model.sentence_order "
                "there are none; set model.short_pairs=0"
            )
        return self

    @property
    def has_embedding_norm(self) -> bool:
        return self.norm_position == "post" if self.embedding_norm is None else self.embedding_norm

    def derived_defaults(self) -> dict[str, object]:
        return super().derived_defaults() | {"embedding_norm": self.has_embedding_norm}

    def shortest_row(self) -> int:
        return 5 if self.sentence_order else 3


class GptConfig(TransformerShape):
    family: Literal["gpt"] = "gpt"
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    positions: Literal["learned", "rope"] = "learned"
    rope_base: PositiveFloat = 10_000.0
    kv_heads: PositiveInt | None = None
    window: PositiveInt | None = None
    bias: bool = True
    isolate_documents: bool = False

    @model_validator(mode="after")
    def _heads_are_consistent(self) -> Self:
        if self.heads % self.key_value_heads:
            raise ValueError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})"
            )
        if self.positions == "rope" and self.head_size % 2:
            raise ValueError(
                "RoPE turns pairs of channels, so model.hidden_size / model.heads must be even, "
                f"not {self.head_size}"
            )
        return self

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def has_position_table(self) -> bool:
        return self.positions == "learned"

    def derived_defaults(self) -> dict[str, object]:
        return super().derived_defaults() | {"kv_heads": self.key_value_heads}

    def tensor_split_sizes(self) -> dict[str, int]:
        return super().tensor_split_sizes() | {"kv_heads": self.key_value_heads}


MODEL_CONFIGS: dict[str, type[TransformerShape]] = {"bert": BertConfig, "gpt": GptConfig}
