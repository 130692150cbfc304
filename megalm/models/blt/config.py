# mypy: disable-error-code="misc"
"""The `model` section of a Byte Latent Transformer."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr, model_validator

from megalm.config.layer import LayerConfig, check_multiple
from megalm.config.model import BYTE_IDS, BYTE_TOKENIZER, ModelConfig
from megalm.config.section import EXECUTION, KEEP_ON_RESUME, RECIPE, RESULT, Section

# One for each hash function of the n-gram tables, as in the published model.
HASH_PRIMES = (
    1000000007,
    5915587277,
    1500450271,
    3267000013,
    5754853343,
    4093082899,
    9576890767,
    3628273133,
    2860486313,
    5463458053,
    3367900313,
)
DEFAULT_PATCH_SIZE = 4.5  # the mean, in bytes
_DEFAULT_STATIC_SIZE = 4
_DEFAULT_ROW_BYTES_PER_PATCH = 6
_SMALL_TABLE_ROWS = 1009  # of each n-gram table in `with_few_layers`
# The patching keys that only one mode uses.
_MODE_OF_KEY = {
    "threshold": "entropy",
    "monotonic": "entropy",
    "min_rise": "entropy",
    "entropy_model": "entropy",
    "size": "static",
}


class PatchingConfig(Section):
    """The `model.patching` section: the rule that divides a document into patches."""

    mode: Literal["entropy", "space", "static"] = "entropy"
    """[The rule](blt.md#patch-rules) that ends a patch: high `entropy`, a `space`, or a `static`
    number of bytes."""
    threshold: float | None = None
    """The entropy above which a new patch starts, in nats. Default: that of the patched data, or of
    `train.init_from` under the same entropy model; else the one that gives patches of 4.5 bytes."""
    monotonic: bool = False
    """Compares the threshold with the entropy's rise since the last byte, not with the entropy."""
    min_rise: float | None = None
    """A new patch also needs the entropy to rise by more than this, in nats."""
    size: PositiveInt | None = None
    """The length of a static patch, in bytes. Default: 4."""
    max_length: PositiveInt | None = None
    """Cuts each patch that is longer than this, in bytes."""
    entropy_model: Annotated[str | None, EXECUTION] = None
    """The run or folder of the entropy model that
    [patches raw text](blt-reference.md#which-entropy-model-a-run-uses). Default:
    that of a patched source, of the run's checkpoint or of `train.init_from`."""

    @model_validator(mode="after")
    def _check_keys_fit_mode(self) -> Self:
        """Refuse a key that the mode would ignore, and an incomplete or ambiguous entropy rule."""
        for key, mode in _MODE_OF_KEY.items():
            value = getattr(self, key)
            is_set = value is not None and value is not False
            if is_set and self.mode != mode:
                raise ValueError(f"{key} belongs to {mode} patching, and the mode is {self.mode}")
        if self.monotonic and self.min_rise is not None:
            raise ValueError("monotonic and min_rise are two forms of the rule; choose one")
        if self.threshold is None and (self.monotonic or self.min_rise is not None):
            raise ValueError("monotonic and min_rise need a threshold of their own")
        return self

    @property
    def static_size(self) -> int:
        """The value of `size`, or its default."""
        return self.size or _DEFAULT_STATIC_SIZE

    @property
    def rule(self) -> Self:
        """A copy without the entropy model's path, which does not affect where patches end."""
        return self.with_changes(entropy_model=None)

    def inherit_rule(self, earlier: Self) -> Self:
        """Return the rule that `earlier` text was patched by, for a config that has no threshold.

        This config's entropy model is kept, and so is its `max_length` if it has one.
        """
        max_length = self.max_length or earlier.max_length
        return earlier.with_changes(max_length=max_length, entropy_model=self.entropy_model)

    def __str__(self) -> str:
        """Describe the rule. The text is part of cache keys and checkpoints, so it must stay."""
        if self.mode == "space":
            text = "ends of words"
        elif self.mode == "static":
            text = f"every {self.static_size} bytes"
        else:
            relation = "rising by more than" if self.monotonic else "above"
            text = f"entropy {relation} {self.threshold}"
            if self.min_rise is not None:
                text += f" and rising by more than {self.min_rise}"
        if self.max_length:
            text += f", at most {self.max_length} bytes"
        return text


class BltStackConfig(LayerConfig):
    """The layers of one of BLT's three stacks. The options that BLT fixes are class variables."""

    rope_interleaved = True
    activation: ClassVar = "swiglu"
    norm: ClassVar = "rmsnorm"
    norm_position: ClassVar = "pre"
    norm_bias: ClassVar = True
    skip_first_norm: ClassVar = False
    window_pattern: ClassVar = None
    local_rope_base: ClassVar = None
    bias: ClassVar = False
    experts: ClassVar = None
    positions: ClassVar = "rope"


class LocalConfig(Section):
    """The `model.local` section: the encoder and the decoder, which work on bytes."""

    hidden_size: PositiveInt = 512
    """The width of the local encoder and decoder, in channels."""
    heads: PositiveInt = 8
    """The number of the local encoder's attention heads."""
    decoder_heads: PositiveInt | None = None
    """The number of the local decoder's attention heads. Default: `model.local.heads`."""
    kv_heads: PositiveInt | None = None
    """The number of key and value heads in both local stacks. Default: each stack's heads."""
    ffn_size: PositiveInt | None = None
    """The inner width of the local MLPs, in channels. Default: 8/3 x local width, rounded up."""
    encoder_layers: PositiveInt = 1
    """The number of layers over bytes before they are pooled into patches."""
    decoder_layers: PositiveInt = 6
    """The number of layers over bytes after the global stack."""
    window: PositiveInt | None = 512
    """The local sliding window, in bytes, a byte itself included; `null` for its whole document."""


class CrossConfig(Section):
    """The `model.cross` section: the cross-attention between bytes and patches."""

    heads: PositiveInt | None = None
    """The number of cross-attention heads between bytes and patches. Default: the encoder's."""
    slots: PositiveInt = 2
    """The number of vectors of the local width that stand for one patch; the paper's k."""
    every_encoder_layer: bool = False
    """Whether patches attend to their bytes after each encoder layer, or only after the last."""
    every_decoder_layer: bool = True
    """Whether bytes attend to a patch before each decoder layer, or only before the first."""


class NgramConfig(Section):
    """The `model.ngrams` section: the hashed n-gram embeddings that are added to each byte's."""

    sizes: tuple[PositiveInt, ...] = (3, 4, 5, 6, 7, 8)
    """The lengths, in bytes, of the n-grams that get a hashed embedding table; `[]` for none."""
    rows: PositiveInt = 50_002
    """The number of embeddings in each table."""
    functions: int = Field(default=1, ge=1, le=len(HASH_PRIMES))
    """The number of hash functions, each with tables of its own; at most 11."""

    @property
    def tables(self) -> int:
        """The number of tables: one for each n-gram size and hash function."""
        return len(self.sizes) * self.functions


class BltConfig(BltStackConfig, ModelConfig):
    """A BLT. The keys that it shares with the other families describe its global stack."""

    required_tokenizer = BYTE_TOKENIZER
    seq_unit = "patches"
    decays_all = True
    legacy_defaults: ClassVar = {"packing": "meta", "global_lr_factor": 1.0}
    window: ClassVar = None

    family: str = "blt"
    rope_base: PositiveFloat = 500_000.0
    local: LocalConfig = LocalConfig()
    cross: CrossConfig = CrossConfig()
    ngrams: NgramConfig = NgramConfig()
    # A resumed run may change this section only if the patches stay, which is checked on the data.
    patching: Annotated[PatchingConfig, RESULT] = PatchingConfig()
    row_bytes: Annotated[PositiveInt | None, RECIPE] = None
    """The most bytes in a sample. Default: `data.seq_length` x 6, or x a static patch's size."""
    packing: Annotated[Literal["carry", "meta"], RECIPE, KEEP_ON_RESUME] = "carry"
    """`carry` puts the bytes that do not fit [a sample](blt-reference.md#samples) into the next;
    `meta` drops them, as Meta's trainer does. A resumed run keeps its own choice."""
    isolate_documents: Annotated[bool, RECIPE] = True
    """Whether the global stack attends only within a document. The local stacks always do."""
    init_scaling: Annotated[Literal["layer", "stack", "width", "none"], RECIPE] = "layer"
    """Matrices start normal with deviation 1/sqrt(inputs), cut at 3. Within the stacks that is
    divided by sqrt(2 x the layer's number) (`layer`), sqrt(2 x (layers + 1)) (`stack`), width /
    4096 (`width`) or 1 (`none`)."""
    global_init_std: Annotated[PositiveFloat | None, RECIPE] = None
    """One standard deviation for the initial matrices of the global stack's layers, without
    scaling."""
    global_lr_factor: Annotated[PositiveFloat | None, RESULT] = None
    """A factor on the global stack's learning rate. Default: 0.1 if the stack [starts from a
    decoder](blt.md#starting-from-a-llama); else 1. A resumed run keeps its own."""
    _measured_patch_size: float | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _check_local_heads(self) -> Self:
        """Refuse head counts that do not divide the local width."""
        self.encoder.check_heads("local.hidden_size", "local.heads", "local.kv_heads")
        self.decoder.check_heads("local.hidden_size", "local.decoder_heads", "local.kv_heads")
        check_multiple("local.hidden_size", self.local.hidden_size, "cross.heads", self.cross_heads)
        return self

    @property
    def encoder(self) -> BltStackConfig:
        """The layers of the local encoder."""
        return self._local_stack(self.local.encoder_layers, self.local.heads)

    @property
    def decoder(self) -> BltStackConfig:
        """The layers of the local decoder."""
        heads = self.local.decoder_heads or self.local.heads
        return self._local_stack(self.local.decoder_layers, heads)

    @property
    def head_sizes(self) -> set[int]:
        """The sizes of a self-attention head in the three stacks."""
        return {stack.head_size for stack in (self.encoder, self, self.decoder)}

    @property
    def cross_heads(self) -> int:
        """The value of `cross.heads`, or its default."""
        return self.cross.heads or self.local.heads

    @property
    def encoder_cross_layers(self) -> int:
        """The number of cross-attention layers in the encoder."""
        return self.local.encoder_layers if self.cross.every_encoder_layer else 1

    @property
    def decoder_cross_layers(self) -> int:
        """The number of cross-attention layers in the decoder."""
        return self.local.decoder_layers if self.cross.every_decoder_layer else 1

    @property
    def slot_width(self) -> int:
        """The total width of a patch's slots, which are the vectors that stand for the patch."""
        return self.cross.slots * self.local.hidden_size

    @property
    def global_projection_weights(self) -> int:
        """The size of the projection from slots to the global width. Equal widths need none."""
        return 0 if self.slot_width == self.hidden_size else self.slot_width * self.hidden_size

    @property
    def _assumed_patch_size(self) -> float:
        """The mean bytes in a patch, as far as the config alone tells it."""
        return self.patching.static_size if self.patching.mode == "static" else DEFAULT_PATCH_SIZE

    def with_seq_length(self, old: int, new: int) -> Self:
        """Return the config for another `data.seq_length`, with `row_bytes` in proportion."""
        row_bytes = self.row_bytes * new // old if self.row_bytes else None
        return self.with_changes(row_bytes=row_bytes)

    def with_patch_size(self, size: float) -> Self:
        """Return a copy whose estimates use this mean patch size, measured on the data."""
        config = self.model_copy()
        config._measured_patch_size = size
        return config

    def typical_sample_tokens(self, seq_length: int) -> int:
        """Return about how many bytes a sample of `seq_length` patches has."""
        patch_size = self._measured_patch_size or self._assumed_patch_size
        return min(round(patch_size * seq_length), self.max_sample_tokens(seq_length))

    def max_sample_tokens(self, seq_length: int) -> int:
        """Return the most bytes in a sample: `row_bytes`, or its default."""
        if self.row_bytes:
            return self.row_bytes
        if self.patching.mode == "static":
            return self.patching.static_size * seq_length
        return _DEFAULT_ROW_BYTES_PER_PATCH * seq_length

    def derived_defaults(
        self, seq_length: int, initial_model_config: Section | None
    ) -> dict[str, object]:
        """Return the values of the keys that default to something computed or inherited."""
        local = {"decoder_heads": self.decoder.heads, "ffn_size": self.encoder.ffn_width}
        if self.encoder.key_value_heads == self.decoder.key_value_heads:
            local["kv_heads"] = self.encoder.key_value_heads
        lr_factor = self.global_lr_factor
        if lr_factor is None and isinstance(initial_model_config, BltConfig):
            lr_factor = initial_model_config.global_lr_factor
        return super().derived_defaults(seq_length, initial_model_config) | {
            "global_lr_factor": lr_factor or 1.0,
            "local": self.local.with_changes(**local),
            "cross": self.cross.with_changes(heads=self.cross_heads),
            "row_bytes": self.max_sample_tokens(seq_length),
        }

    def matrix_widths(self, tensor: int) -> dict[str, int]:
        """Return the widths of all three stacks' matrices on one of `tensor` ranks, by name."""
        widths = dict(super().matrix_widths(tensor))
        for side, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            for name, width in stack.matrix_widths(tensor).items():
                widths[f"{name} of the {side}"] = width
        return widths

    def fused_row_layout(self, key: str) -> tuple[tuple[int, ...], int] | None:
        """Return how the tensor with this checkpoint key joins several matrices, or else None.

        That is the row count of each matrix, and the number of groups in which they alternate.
        """
        if ".linear_kv." in key:  # of a cross-attention
            return (self.local.hidden_size, self.local.hidden_size), self.cross_heads
        stack_name, _, _ = key.partition("_")
        if stack_name == "encoder":
            return self.encoder.fused_row_layout(key)
        if stack_name == "decoder":
            return self.decoder.fused_row_layout(key)
        return super().fused_row_layout(key)

    def tensor_split_sizes(self) -> dict[str, int]:
        """Return the sizes that the number of tensor ranks must divide, by config key."""
        return super().tensor_split_sizes() | {
            "local.heads": self.encoder.heads,
            "local.decoder_heads": self.decoder.heads,
            "local.kv_heads": self.encoder.key_value_heads,
            "local.ffn_size": self.encoder.ffn_width,
            "cross.heads": self.cross_heads,
        }

    def local_multiplications(self, byte_count: float, patches: float) -> tuple[float, float]:
        """Count a forward pass's multiplications before the global stack, and those after it.

        The scores and weighted sums of the local self-attention are not included.
        """
        width = self.local.hidden_size
        slots = self.cross.slots
        # Each byte and each slot takes two projections, and each byte meets the slots of one patch.
        # A meeting takes a score and a weighted sum.
        cross_attention = 2 * width * (width * (byte_count + slots * patches) + slots * byte_count)

        before = patches * (width * self.slot_width + self.global_projection_weights)
        before += byte_count * (self.encoder.layers * self.encoder.layer_matrix_weights)
        before += self.encoder_cross_layers * cross_attention

        after = patches * self.hidden_size * self.slot_width
        after += byte_count * width * (self.vocab_size or BYTE_IDS)  # the output layer
        after += byte_count * (self.decoder.layers * self.decoder.layer_matrix_weights)
        after += self.decoder_cross_layers * cross_attention
        return before, after

    def end_stage_costs(self, seq_length: int) -> tuple[float, float]:
        """Return the work of the encoder's side and of the decoder's, in global layers.

        All amounts here are multiplications for one patch.
        """
        patch_size = self._assumed_patch_size
        sample_bytes = patch_size * seq_length
        # A causal query sees half of its sample on average. Each key takes `width` multiplications
        # for its score, and as many for the weighted sum.
        keys_per_byte = min(self.local.window or sample_bytes, sample_bytes / 2)
        local_attention = 2 * self.local.hidden_size * keys_per_byte * patch_size
        global_layer = self.layer_matrix_weights + self.hidden_size * seq_length
        before, after = self.local_multiplications(patch_size, 1)
        return (
            (before + self.local.encoder_layers * local_attention) / global_layer,
            (after + self.local.decoder_layers * local_attention) / global_layer,
        )

    def with_few_layers(self) -> Self:
        """Return a cheap model of the same widths, with few layers and small n-gram tables."""
        local = self.local.with_changes(encoder_layers=1, decoder_layers=1)
        ngrams = self.ngrams.with_changes(rows=min(self.ngrams.rows, _SMALL_TABLE_ROWS))
        return super().with_few_layers().with_changes(local=local, ngrams=ngrams)

    def min_seq_length(self) -> int:
        """Return the smallest `data.seq_length`: 2 patches, as the first token is one by itself."""
        return 2

    def _local_stack(self, layers: int, heads: int) -> BltStackConfig:
        """Return a local stack, which has the sizes in `local` and the global stack's options.

        It does not share the head size, the scaling of RoPE, or the layers without RoPE.
        """
        values = {key: getattr(self, key) for key in BltStackConfig.model_fields}
        values |= {"head_dim": None, "rope_scaling": None, "rope_pattern": None}
        values |= self.local.model_dump(include=set(values))
        values |= {"layers": layers, "heads": heads}
        return BltStackConfig.model_construct(None, **values)
