# mypy: disable-error-code="misc"
"""The `model` section of a BERT."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from megalm.config import StackConfig
from megalm.config.layer import Dropout
from megalm.config.section import KEEP_ON_RESUME, RECIPE, Section, Share


class MaskingConfig(Section):
    """The `model.masking` section: which tokens of a sample are masked."""

    unit: Literal["token", "word", "ngram"] = "word"
    """What masked language modelling (MLM) hides at a time: a `token`, a whole `word`, or an
    `ngram` of words."""
    rate: float = Field(default=0.15, gt=0, le=1)
    """The share of a sample's tokens that are masked and predicted. Pre-masked data keeps its own
    masks."""
    max_words: PositiveInt = 3
    """The longest span under `ngram`, in words."""
    most: PositiveInt | None = None
    """The most tokens that megalm masks in one sample."""
    within_room: bool = False
    """Caps the tokens that megalm masks at floor(rate x the sample's room for text), as NeMo
    does."""


class BertConfig(StackConfig):
    """A bidirectional stack of layers, with its heads and the way its samples are made."""

    causal = False
    kv_heads: ClassVar = None
    experts: ClassVar = None
    legacy_defaults: ClassVar = {"overflow": "trim"}

    family: str = "bert"
    dropout: Dropout = 0.1
    attention_dropout: Dropout = 0.1
    embedding_norm: bool | None = None
    """Whether a norm follows the embeddings, before their dropout. Default: true if
    `model.norm_position` is `post`."""
    token_types: NonNegativeInt = 2
    """The number of token types, or segment embeddings; 0 for none."""
    output_bias: bool = True
    """Whether the vocabulary logits have a bias."""
    sentence_order: bool = True
    """Adds sentence-order prediction (SOP): a head that tells whether the sample's two halves were
    swapped. It takes the place of next-sentence prediction."""
    gather_sentences: Annotated[bool, RECIPE] = False
    """Builds samples from whole sentences even without `model.sentence_order`."""
    overflow: Annotated[Literal["carry", "trim"], RECIPE, KEEP_ON_RESUME] = "carry"
    """`carry` puts the sentences that do not fit [a sample](data.md#samples) into the next;
    `trim` drops tokens, as Megatron does. A resumed run keeps its own choice."""
    longest_sentence: Annotated[PositiveInt | None, RECIPE] = None
    """Skips each document that has a sentence of more tokens than this."""
    short_rows: Annotated[Share, RECIPE] = 0.0
    """The share of sentence-based samples that are randomly shortened, rounded to 1/2, 1/3..."""
    masking: Annotated[MaskingConfig, RECIPE] = MaskingConfig()

    @model_validator(mode="after")
    def _check_sentence_settings(self) -> Self:
        """Refuse settings that need token types or sentence-based samples, and lack them."""
        if self.sentence_order and self.token_types < 2:
            raise ValueError(
                "the sentence-order head needs model.token_types of 2 or more; "
                "raise it, or set model.sentence_order=false"
            )
        for key in ("short_rows", "longest_sentence"):
            if getattr(self, key) and not self.gathers_sentences:
                raise ValueError(
                    f"model.{key} is for samples of sentences, which need model.sentence_order or "
                    "model.gather_sentences"
                )
        return self

    @property
    def gathers_sentences(self) -> bool:
        """Whether samples are made of whole sentences."""
        return self.sentence_order or self.gather_sentences

    @property
    def has_embedding_norm(self) -> bool:
        """The value of `embedding_norm`, or its default."""
        if self.embedding_norm is None:
            return self.norm_position == "post"
        return self.embedding_norm

    @property
    def padding_takes_positions(self) -> bool:
        """Whether padding counts when tokens are numbered. In `transformers`, RoBERTa skips it."""
        return str(self.hf_class).lower() not in ("roberta", "xlm-roberta")

    @property
    def masking_rate(self) -> float:
        """The share of the tokens that are masked."""
        return self.masking.rate

    def with_masking_rate(self, rate: float | None) -> Self:
        """Return the config with another `masking.rate`. None keeps the rate that it has."""
        if rate is None:
            return self
        return self.with_changes(masking=self.masking.with_changes(rate=rate))

    def derived_defaults(
        self, seq_length: int, initial_model_config: Section | None
    ) -> dict[str, object]:
        """Return the values of the keys that default to something computed."""
        defaults = super().derived_defaults(seq_length, initial_model_config)
        return defaults | {"embedding_norm": self.has_embedding_norm}

    def min_seq_length(self) -> int:
        """Return the length of `[CLS] a [SEP] b [SEP]`, or of `[CLS] a [SEP]` without sentences."""
        return 5 if self.gathers_sentences else 3
