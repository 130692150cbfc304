"""The `model` section of a Byte Latent Transformer."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megalm.config.model import ModelConfig, check_multiple, check_rope
from megalm.config.section import Section

BYTE_TOKENIZER, BYTE_IDS = "bytes", 260
ENTROPY_CONTEXT = 8192  # tokens of a document that an entropy model reads at a time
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
_USUAL_PATCH_SIZE = 4.5
_ROOM_PER_PATCH = 6


class PatchingConfig(Section):
    """The rule that cuts a document into patches."""

    mode: Literal["entropy", "space", "static"] = "entropy"
    """`entropy`, `space` or `static`; see [the rules](blt.md#patch-rules)."""
    threshold: float | None = None
    """In nats. Default: the data's."""
    monotonic: bool = False
    """Compare the entropy's rise with the threshold."""
    min_rise: float | None = None
    """The entropy must also rise by more than this."""
    size: PositiveInt | None = None
    """Of static patches. Default: 4."""
    max_length: PositiveInt | None = None
    """The most bytes in a patch."""

    @model_validator(mode="after")
    def _keys_belong_to_the_mode(self) -> Self:
        owners = dict.fromkeys(("threshold", "monotonic", "min_rise"), "entropy")
        for key, owner in (owners | {"size": "static"}).items():
            value = getattr(self, key)
            if value is not None and value is not False and self.mode != owner:
                raise ValueError(f"{key} belongs to {owner} patching, and the mode is {self.mode}")
        if self.monotonic and self.min_rise is not None:
            raise ValueError("monotonic and min_rise are two forms of the rule; choose one")
        if self.threshold is None and (self.monotonic or self.min_rise is not None):
            raise ValueError("monotonic and min_rise need a threshold of their own")
        return self

    @property
    def static_size(self) -> int:
        return self.size or 4

    def __str__(self) -> str:
        if self.mode == "space":
            text = "ends of words"
        elif self.mode == "static":
            text = f"every {self.static_size} bytes"
        else:
            text = (
                f"entropy {'rising by more than' if self.monotonic else 'above'} {self.threshold}"
            )
            if self.min_rise is not None:
                text += f" and rising by more than {self.min_rise}"
        return text + (f", at most {self.max_length} bytes" if self.max_length else "")


class GatedStack(ModelConfig):
    """Layers of RMSNorm, RoPE and SwiGLU, without biases."""

    kv_heads: PositiveInt | None = None
    """Of the global stack. Default: `model.heads`."""

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def is_gated(self) -> bool:
        return True


class LocalConfig(Section):
    hidden_size: PositiveInt = 512
    """Of the encoder and the decoder."""
    heads: PositiveInt = 8
    """Of the encoder's attention."""
    decoder_heads: PositiveInt | None = None
    """Of the decoder's attention. Default: `model.local.heads`."""
    kv_heads: PositiveInt | None = None
    """Fewer gives grouped-query attention. Default: each stack's heads."""
    ffn_size: PositiveInt | None = None
    """Of the encoder and the decoder. Default: as `model.ffn_size`, from its own width."""
    encoder_layers: PositiveInt = 1
    """Before the patches are pooled."""
    decoder_layers: PositiveInt = 6
    """After the global stack."""
    window: PositiveInt | None = 512
    """Each byte sees this many, its own included; `null` for its whole document."""


class CrossConfig(Section):
    heads: PositiveInt | None = None
    """Of the attention between bytes and patches. Default: `model.local.heads`."""
    slots: PositiveInt = 2
    """Vectors of the local width that stand for one patch."""
    every_encoder_layer: bool = False
    """Patches read their bytes after each encoder layer, or only after the last."""
    every_decoder_layer: bool = True
    """Bytes read a patch before each decoder layer, or only before the first."""


class NgramConfig(Section):
    sizes: tuple[PositiveInt, ...] = (3, 4, 5, 6, 7, 8)
    """A hashed embedding table for each; `[]` for none."""
    rows: PositiveInt = 50_002
    """Of each table."""
    functions: int = Field(default=1, ge=1, le=len(HASH_PRIMES))
    """Hash functions, each with tables of its own; at most 11."""

    @property
    def tables(self) -> int:
        return len(self.sizes) * self.functions


class BltConfig(GatedStack):
    """The keys that it shares with the other families describe the global stack."""

    required_tokenizer = BYTE_TOKENIZER
    seq_unit = "patches"
    decays_all = True

    family: Literal["blt"] = "blt"
    local: LocalConfig = LocalConfig()
    cross: CrossConfig = CrossConfig()
    ngrams: NgramConfig = NgramConfig()
    patching: PatchingConfig = PatchingConfig()
    row_bytes: PositiveInt | None = None
    """The most bytes in a row. Default: 6 x `data.seq_length`; static: the patch size x."""
    packing: Literal["carry", "meta"] = "carry"
    """`carry` puts what does not fit [a row](blt.md#rows) into the next; `meta` drops it, as Meta's
    trainer does. A resumed run keeps its own."""
    rope_base: PositiveFloat = 500_000.0
    """The base of the rotary wavelengths."""
    isolate_documents: bool = True
    """The global stack attends only within a document. The local stacks always do."""
    init_scaling: Literal["layer", "stack", "width", "none"] = "layer"
    """Matrices start normal with deviation 1/sqrt(inputs), cut at 3. Within the stacks that is
    divided by sqrt(2 x the layer's number) (`layer`), sqrt(2 x (layers + 1)) (`stack`), width /
    4096 (`width`) or 1 (`none`)."""
    global_init_std: PositiveFloat | None = None
    """One deviation for all matrices of the global stack."""

    @model_validator(mode="after")
    def _heads_are_consistent(self) -> Self:
        local = self.local
        check_multiple("heads", self.heads, "kv_heads", self.key_value_heads)
        check_rope("hidden_size", "heads", self.head_size)
        for key, heads in (
            ("local.heads", local.heads),
            ("local.decoder_heads", local.decoder_heads),
        ):
            if heads:
                check_multiple("local.hidden_size", local.hidden_size, key, heads)
                check_multiple(key, heads, "local.kv_heads", local.kv_heads or heads)
                check_rope("local.hidden_size", key, local.hidden_size // heads)
        check_multiple("local.hidden_size", local.hidden_size, "cross.heads", self.cross_heads)
        return self

    @property
    def encoder(self) -> GatedStack:
        return self._local_stack(self.local.encoder_layers, self.local.heads)

    @property
    def decoder(self) -> GatedStack:
        heads = self.local.decoder_heads or self.local.heads
        return self._local_stack(self.local.decoder_layers, heads)

    @property
    def head_sizes(self) -> set[int]:
        return {stack.head_size for stack in (self.encoder, self, self.decoder)}

    @property
    def cross_heads(self) -> int:
        return self.cross.heads or self.local.heads

    @property
    def encoder_crosses(self) -> int:
        return self.local.encoder_layers if self.cross.every_encoder_layer else 1

    @property
    def decoder_crosses(self) -> int:
        return self.local.decoder_layers if self.cross.every_decoder_layer else 1

    @property
    def slot_width(self) -> int:
        """Of a patch's slots, side by side."""
        return self.cross.slots * self.local.hidden_size

    @property
    def global_projection_weights(self) -> int:
        """Slots that are as wide as the global stack enter it as they are."""
        return 0 if self.slot_width == self.hidden_size else self.slot_width * self.hidden_size

    @property
    def saved_packing(self) -> str:
        """Of a checkpoint. One that names none is from when Meta's was the only one."""
        return self.packing if "packing" in self.model_fields_set else "meta"

    def most_row_bytes(self, seq_length: int) -> int:
        size = self.patching.static_size if self.patching.mode == "static" else _ROOM_PER_PATCH
        return self.row_bytes or size * seq_length

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        local = {"decoder_heads": self.decoder.heads, "ffn_size": self.encoder.ffn_width}
        if self.encoder.key_value_heads == self.decoder.key_value_heads:
            local["kv_heads"] = self.encoder.key_value_heads
        return super().derived_defaults(seq_length, start) | {
            "kv_heads": self.key_value_heads,
            "local": self.local.model_copy(update=local),
            "cross": self.cross.model_copy(update={"heads": self.cross_heads}),
            "row_bytes": self.most_row_bytes(seq_length),
        }

    def matrix_widths(self, tensor: int) -> dict[str, int]:
        return super().matrix_widths(tensor) | {
            f"{name} of the {side}": size
            for side, stack in (("encoder", self.encoder), ("decoder", self.decoder))
            for name, size in stack.matrix_widths(tensor).items()
        }

    def tensor_split_sizes(self) -> dict[str, int]:
        return super().tensor_split_sizes() | {
            "kv_heads": self.key_value_heads,
            "local.heads": self.encoder.heads,
            "local.decoder_heads": self.decoder.heads,
            "local.kv_heads": self.encoder.key_value_heads,
            "local.ffn_size": self.encoder.ffn_width,
            "cross.heads": self.cross_heads,
        }

    def multiplications_around(self, bytes_: float, patches: float) -> tuple[float, float]:
        """Of a forward pass before and after the global stack, less the local attention cores."""
        width, slots = self.local.hidden_size, self.cross.slots
        cross = 2 * width * (width * (bytes_ + slots * patches) + slots * bytes_)
        encoder, decoder = (s.layers * s.layer_matrix_weights for s in (self.encoder, self.decoder))
        before = patches * (width * self.slot_width + self.global_projection_weights)
        after = patches * self.hidden_size * self.slot_width
        after += bytes_ * width * (self.vocab_size or BYTE_IDS)
        return (
            before + bytes_ * encoder + self.encoder_crosses * cross,
            after + bytes_ * decoder + self.decoder_crosses * cross,
        )

    def end_costs(self, seq_length: int) -> tuple[float, float]:
        size = self.patching.static_size if self.patching.mode == "static" else _USUAL_PATCH_SIZE
        keys = min(self.local.window or size * seq_length, size * seq_length / 2)
        attention = 2 * self.local.hidden_size * keys * size
        layer = self.layer_matrix_weights + self.hidden_size * seq_length
        before, after = self.multiplications_around(size, 1)
        return (
            (before + self.local.encoder_layers * attention) / layer,
            (after + self.local.decoder_layers * attention) / layer,
        )

    def shallow(self) -> Self:
        changes = {
            "local": self.local.model_copy(update={"encoder_layers": 1, "decoder_layers": 1}),
            "ngrams": self.ngrams.model_copy(update={"rows": min(self.ngrams.rows, 1009)}),
        }
        return super().shallow().model_copy(update=changes)

    def min_seq_length(self) -> int:
        return 2

    def _local_stack(self, layers: int, heads: int) -> GatedStack:
        return GatedStack(
            layers=layers,
            heads=heads,
            **self.local.model_dump(include={"hidden_size", "kv_heads", "ffn_size"}),
            **self.model_dump(include={"family", "dropout", "attention_dropout", "norm_eps"}),
            **self.model_dump(include={"ffn_scale", "ffn_multiple"}),
        )
