"""The `model` keys that all families share, and what each family says about its own model."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt

from megalm.config.layer import LayerConfig, round_up
from megalm.config.section import EXECUTION, KEEP_ON_RESUME, RECIPE, RESULT, BelowOne, Section

BYTE_TOKENIZER = "bytes"  # the `tokenizer.name` of the byte tokenizer
BYTE_IDS = 260  # its vocabulary: the 256 bytes and 4 special tokens
ENTROPY_CONTEXT = 8192  # the bytes of a document that BLT's entropy model reads at a time
FP32_BYTES = 4
_VOCAB_MULTIPLE = 64  # each tensor rank's rows of the embeddings are padded to a multiple of this

# Both the kernels and the memory estimate, which cannot import torch, follow these two limits.
LOGITS_AT_ONCE = 2**28  # the most logits that the head holds; it scores more than that in slices
# On Hopper, megalm's Triton attention is used if a typical query sees at most so many keys.
MAX_TRITON_KEYS_ON_HOPPER = 640
MAX_FLASH_CHANNELS = 192  # of a head. Beyond it, FlashAttention's backward pass needs certain GPUs.


class ModelConfig(LayerConfig):
    """The base class of each family's `model` section.

    The keys that it inherits describe the main stack of layers, which the pipeline stages divide.
    In BLT that is the global transformer.
    """

    required_tokenizer: ClassVar[str | None] = None  # the only `tokenizer.name` that it allows
    seq_unit: ClassVar[str] = "tokens"  # what `data.seq_length` counts
    decays_all: ClassVar[bool] = False  # the default of `optimizer.decay_all`
    has_context_parallelism: ClassVar[bool] = False
    reads_conversations: ClassVar[bool] = False  # whether its samples follow their loss masks
    # For keys that were added later: the values that checkpoints without them were trained with.
    legacy_defaults: ClassVar[dict[str, Any]] = {}

    family: str
    """The kind of model: `bert`, `gpt` or `blt`. Each `examples/pretrain_*.py` supplies its own.
    Default: required, unless `train.init_from` has one."""
    vocab_size: PositiveInt | None = None
    """The number of tokens in the softmax. Padding that a layout adds to it is neither scored nor
    saved. Default: the tokenizer's, or that of `train.init_from` under the same tokenizer."""
    vocab_multiple: Annotated[PositiveInt, EXECUTION] = 1  # `vocab_size` shows its effect
    """Rounds the tokenizer's size up to a multiple of this, where that size is the default of
    `model.vocab_size`."""

    @property
    def head_sizes(self) -> set[int]:
        """The channels of an attention head, in each of the model's stacks."""
        return {self.head_size}

    @property
    def has_full_sequences(self) -> bool:
        """Whether every training sample has `data.seq_length` tokens."""
        return False

    def derived_defaults(
        self, seq_length: int, initial_model_config: Section | None
    ) -> dict[str, object]:
        """Return the resolved values of the keys whose defaults follow from other keys.

        `initial_model_config` is the `model` section of the run's initial weights, if it has any.
        """
        values: dict[str, object] = {
            "ffn_size": self.ffn_width,
            "head_dim": self.options()["head_dim"],  # None where it is hidden size / heads
        }
        if "kv_heads" in type(self).model_fields:  # a family may fix it as a class variable
            values["kv_heads"] = self.key_value_heads
        if self.experts:
            values["experts"] = self.experts.with_changes(ffn_size=self.ffn_width)
        return values

    def tensor_split_sizes(self) -> dict[str, int]:
        """Return the sizes that `parallel.tensor` must divide, by their keys within `model`."""
        ffn_key = "experts.ffn_size" if self.experts and self.experts.ffn_size else "ffn_size"
        return {"heads": self.heads, ffn_key: self.ffn_width, "kv_heads": self.key_value_heads}

    @property
    def vocabulary(self) -> int:
        """The value of `vocab_size`, which a resolved config always has."""
        assert self.vocab_size, "the config must be resolved"
        return self.vocab_size

    def padded_vocab_size(self, tensor: int) -> int:
        """Return the rows of the embeddings and the head, with any padding for `tensor` ranks.

        By default there is no padding.
        """
        return self.vocabulary

    def end_stage_costs(self, seq_length: int) -> tuple[float, float]:
        """Return the work of the first and of the last pipeline stage beside their layers.

        The unit is the work of one layer, and the layout balances the stages by these costs. By
        default the embeddings count as nothing, and the head as half a layer.
        """
        return 0.0, 0.5

    def with_few_layers(self) -> Self:
        """Return a shallow model that runs the same kernels, for checking and timing them.

        It has the same widths, and one layer for each combination of window and RoPE. It has at
        least two layers, unless this model has only one.
        """
        layer_by_kind = {}
        for layer in range(self.layers):
            layer_by_kind[self.layer_window(layer), self.layer_rope(layer)] = layer
        chosen_layers = layer_by_kind.values()
        patterns = {}
        for key in ("window_pattern", "rope_pattern"):
            pattern = getattr(self, key)
            if pattern:
                patterns[key] = tuple(pattern[layer % len(pattern)] for layer in chosen_layers)
        layers = min(self.layers, max(len(chosen_layers), 2))
        return self.with_changes(layers=layers, **patterns)

    def min_seq_length(self) -> int:
        """Return the smallest `data.seq_length` that leaves room for text beside special tokens."""
        return 1

    def max_seq_length(self) -> int | None:
        """Return the largest `data.seq_length` that the model takes, or None if none is set."""
        return None

    def with_seq_length(self, old: int, new: int) -> Self:
        """Return the config for a phase that changes `data.seq_length` from `old` to `new`.

        By default nothing changes. BLT scales its limit on a sample's bytes in proportion.
        """
        return self

    @property
    def masking_rate(self) -> float | None:
        """The share of the tokens that are masked, or None if the family masks none."""
        return None

    def with_masking_rate(self, rate: float | None) -> Self:
        """Return the config with another `masking_rate`. None keeps the rate that it has."""
        return self

    def with_patch_size(self, size: float) -> Self:
        """Return a config for estimates in which BLT's patches have a mean of `size` bytes.

        A family without patches returns its config unchanged.
        """
        return self

    def typical_sample_tokens(self, seq_length: int) -> int:
        """Return the expected tokens in a full sample. In BLT they are the bytes of its patches."""
        return seq_length

    def max_sample_tokens(self, seq_length: int) -> int:
        """Return the most tokens that a sample can have. In BLT they are bytes."""
        return seq_length


class StackConfig(ModelConfig):
    """The `model` section of a family that is embeddings, one stack and a head: BERT and GPT."""

    has_context_parallelism: ClassVar[bool] = True

    max_positions: PositiveInt | None = None
    """The longest sequence that the model takes, in tokens. Default: the longest
    `data.seq_length` of any phase, or the positions of `train.init_from` if those are more."""
    hf_class: Annotated[str | None, EXECUTION, KEEP_ON_RESUME] = None
    """The `model_type` to [export](hugging-face.md#exporting) as, such as `roberta`, where several
    classes fit the model. Default: that of `train.init_from`, or else the first that fits."""
    tie_embeddings: bool = True
    """Whether the output layer shares its weights with the word embeddings."""
    embedding_dropout: Annotated[BelowOne | None, RESULT] = None
    """The probability of dropout on the embeddings alone. Default: `model.dropout`."""
    init: Annotated[Literal["normal", "fan_in", "uniform_before_activation"], RECIPE] = "normal"
    """How matrices are initialized. `normal` draws them with `model.init_std`, and `fan_in` with
    1/sqrt(inputs), cut at 3 deviations. `uniform_before_activation` is `normal`, but a matrix and
    bias that feed an activation are uniform within 1/sqrt(hidden size)."""
    init_std: Annotated[PositiveFloat, RECIPE] = 0.02
    """The standard deviation under `model.init=normal`. There, biases start at 0 and norm gains at
    1."""
    scale_residual_init: Annotated[bool, RECIPE] = True
    """Divides the initial deviation by sqrt(2 x layers) in the matrices that end a branch."""

    def derived_defaults(
        self, seq_length: int, initial_model_config: Section | None
    ) -> dict[str, object]:
        """Return the defaults that all families derive, and the resolved `max_positions`.

        If that key is not set, it becomes `seq_length`, or the positions of the initial weights if
        they have more. `initial_model_config` is the `model` section of those weights, or None.
        """
        max_positions = self.max_positions
        if max_positions is None:
            max_positions = seq_length
            if isinstance(initial_model_config, StackConfig) and initial_model_config.max_positions:
                max_positions = max(seq_length, initial_model_config.max_positions)
        values = super().derived_defaults(seq_length, initial_model_config)
        return values | {"max_positions": max_positions}

    @property
    def padding_takes_positions(self) -> bool:
        """Whether the padding in a caller's batch counts when its tokens are numbered."""
        return True

    def padded_vocab_size(self, tensor: int) -> int:
        """Return the vocabulary, padded to a multiple of 64 rows on each of `tensor` ranks."""
        return round_up(self.vocabulary, _VOCAB_MULTIPLE * tensor)

    def max_seq_length(self) -> int | None:
        """Return `max_positions`, which may be None until the config is resolved."""
        return self.max_positions
