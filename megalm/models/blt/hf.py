"""Importing and exporting `transformers`' Blt, and the entropy model inside it.

Its tensors are those of Meta's format under other names. `transformers` calls the entropy model the
"patcher". An export is assembled in a `Bundle`, which has two lists of sentences for the user:
`differences`, for what `transformers` computes otherwise, and `misreadings`, for the reasons why
the export would load and yet be another model.

"Our" keys and tensors are megalm's, and "theirs" are those of `transformers`. `keys` gives their
name and their default for each of our `model` keys. `read` turns a `config.json` into our keys, and
`write` does the reverse. `required_values` pairs a key's value in the model with the only value
that the class can express, and an export is refused if they differ.
"""

import re
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, cast

from megalm.config import RunConfig
from megalm.config.model import BYTE_IDS, FP32_BYTES
from megalm.config.tracked import TrackedConfig
from megalm.dialects import blt_model
from megalm.family.adapter import (
    WORD_EMBEDDINGS,
    Mappings,
    StateDictAdapter,
    TensorMapping,
    duplicated_mapping,
)
from megalm.family.hf_class import HfClass, Keys, Requirements, Settings, stack_keys
from megalm.models.blt import meta_names
from megalm.models.blt.config import BltConfig, BltStackConfig, PatchingConfig
from megalm.models.blt.patching.patcher import MODEL_FOLDER
from megalm.models.gpt.config import GptConfig
from megalm.models.gpt.hf.decoder import Decoder
from megalm.models.gpt.hf.llama import (
    LLAMA_FIXED_OPTIONS,
    LLAMA_TRANSLATED_OPTIONS,
    SILU,
    llama_stack_settings,
    read_llama_stack,
)

if TYPE_CHECKING:  # this imports torch, which is slow
    from megalm.export.bundle import Bundle

PATCHER = "model.patcher."  # how the names of the entropy model's tensors begin
_NGRAM_TABLES = "model.encoder_hash_tok_embedding.weight"
_DEFAULT_NGRAM_SIZES = (3, 4, 5, 6, 7, 8)  # of `transformers`
_USAGE_THROUGH_MEGALM = """import megalm
from transformers import AutoTokenizer

ids = AutoTokenizer.from_pretrained(FOLDER_OR_NAME)("Some text", return_tensors="pt").input_ids
logits = megalm.load(FOLDER_OR_NAME).logits(ids)  # which patches as training did"""
_TRANSFORMERS4_MESSAGE = "This Blt needs transformers 5.27 or later, for its sliding windows"
# Patterns that, applied in order, turn Meta's names into those of `transformers`.
_RENAMINGS = {
    r"attention\.w(.)\.": r"self_attn.\1_proj.",
    r"\.w([qkvo])\.": r".\1_proj.",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    r"\.attention_norm": ".input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "cross_attn_norm_q": "q_norm",
    "cross_attn_norm_kv": "k_norm",
    "tok_embeddings": "embed_tokens",
    r"^model\.local_decoder\.output": "lm_head",
    r"patcher\.output": "patcher.lm_head",
}


class HfBlt(HfClass[BltConfig]):
    """`transformers`' `BltForCausalLM`."""

    name = "Blt"
    model_type = "blt"
    fixed_options: ClassVar[Settings] = LLAMA_FIXED_OPTIONS | {"bias": False}
    handled_options = LLAMA_TRANSLATED_OPTIONS
    refusal_advice = " `megalm export --format meta` may serve."
    optional_parts = ("patcher",)
    inner_model_prefixes = (PATCHER,)
    keys: ClassVar[Keys] = {"vocab_size": ("vocab_size", BYTE_IDS)}

    def read(self, file: TrackedConfig) -> None:
        """Translate a `config.json`, and refuse one whose stacks differ where ours cannot."""
        super().read(file)
        encoder = file.subsection("encoder_config")
        decoder = file.subsection("decoder_config")
        global_stack = file.subsection("global_config")
        settings = file.translation.native

        # The last argument of each `map` is what `transformers` assumes if the file lacks the key.
        global_keys = stack_keys(layers=25, width=2048, heads=16, ffn=5632)
        for ours, (theirs, default) in global_keys.items():
            global_stack.map(f"model.{ours}", theirs, default)
        norm_eps = global_stack.map("model.norm_eps", "rms_norm_eps", 1e-5)
        read_llama_stack(global_stack, rope_base=500_000.0)
        head_size = settings["model.hidden_size"] // max(settings["model.heads"], 1)
        global_stack.allow_only(head_dim=(None, head_size))

        width = encoder.map("model.local.hidden_size", "hidden_size", 1024)
        heads = encoder.map("model.local.heads", "num_attention_heads", 16)
        ffn_size = encoder.map("model.local.ffn_size", "intermediate_size", int(8 * width / 3))
        encoder.map("model.local.encoder_layers", "num_hidden_layers", 1)
        encoder.map("model.row_bytes", "max_position_embeddings", 24_576)
        decoder.map("model.local.decoder_layers", "num_hidden_layers", 9)
        decoder.map("model.cross.every_decoder_layer", "cross_attn_all_layers", True)
        file.map("model.cross.slots", "cross_attn_k", 2)
        file.map("model.ngrams.rows", "encoder_hash_byte_group_vocab", 500_002)
        file.map("model.ngrams.functions", "encoder_hash_byte_group_nb_functions", 1)
        ngram_sizes = file.get("encoder_hash_byte_group_size")
        settings["model.ngrams.sizes"] = ngram_sizes or list(_DEFAULT_NGRAM_SIZES)
        settings["model.local.window"] = file.peek("local_attention_window_len", 512)
        blt_model.translate_patching(file, "patching_")

        # The rest only checks that the stacks agree, where our config has one key for several.
        encoder.allow_only(cross_attn_all_layers=False)
        _require_value(decoder, "hidden_size", width, default=1024)
        _require_value(decoder, "num_attention_heads", heads, default=16)
        _require_value(decoder, "intermediate_size", ffn_size, default=2816)
        for stack in (encoder, decoder):
            stack.allow_only(hidden_act=SILU, num_key_value_heads=heads)
            for section in ("rope_parameters", "rope_scaling"):
                stack.subsection(section).allow_only(rope_type="default", type="default")
            _require_value(stack, "rms_norm_eps", norm_eps, default=1e-5)
            older_key_base = stack.get("rope_theta", 500_000.0)
            global_base = settings["model.rope_base"]
            _require_value(stack, "rope_parameters.rope_theta", global_base, default=older_key_base)

    def write(self, config: BltConfig, seq_length: int) -> Settings:
        """Return the `config.json`, without patching, which `complete_bundle` adds."""

        def local_settings(stack: BltStackConfig, all_layers: bool) -> Settings:
            return llama_stack_settings(stack, config.row_bytes) | {
                "vocab_size": config.vocab_size,
                "hidden_size_global": config.hidden_size,
                "cross_attn_k": config.cross.slots,
                "cross_attn_all_layers": all_layers,
            }

        return super().write(config, seq_length) | {
            "max_position_embeddings": seq_length,
            "cross_attn_k": config.cross.slots,
            "local_attention_window_len": config.local.window,
            "encoder_hash_byte_group_size": config.ngrams.sizes,
            "encoder_hash_byte_group_vocab": config.ngrams.rows,
            "encoder_hash_byte_group_nb_functions": config.ngrams.functions,
            "encoder_config": local_settings(config.encoder, all_layers=False),
            "global_config": llama_stack_settings(config, seq_length),
            "decoder_config": local_settings(config.decoder, config.cross.every_decoder_layer),
            "patch_in_forward": False,
            "tie_word_embeddings": False,
            "use_cache": False,  # its cache patches each new byte alone
        }

    def transformers4_keys(self, settings: Settings) -> Settings:
        """Return a key that makes `transformers` 4.57 refuse a model whose windows matter.

        That release has no sliding windows, and would silently compute another model for any text
        that is longer than a window. The result is empty if no text can be that long.
        """
        longest = settings["encoder_config"]["max_position_embeddings"]
        windows = [settings.get("local_attention_window_len")]
        if settings.get("patch_in_forward"):
            longest = min(longest, settings["patcher_config"]["max_position_embeddings"])
            windows.append(settings["patcher_config"].get("sliding_window"))
        if all(window is None or window >= longest for window in windows):
            return {}
        # Release 5 ignores `pruned_heads`. 4.57 wants layer numbers as the keys of that mapping, so
        # it fails, and its error shows the user our message.
        return {"pruned_heads": {_TRANSFORMERS4_MESSAGE: []}}

    def required_values(self, config: BltConfig, seq_length: int) -> Requirements:
        """Return (the model's value, the value that Blt needs) for each key that it fixes.

        Beside its fixed layer options, it needs one number of heads throughout the local stacks and
        the cross-attention, a single cross-attention in the encoder, and at least one n-gram size.
        """
        heads = config.local.heads
        return super().required_values(config, seq_length) | {
            "local.decoder_heads": (config.decoder.heads, heads),
            "local.kv_heads": (config.encoder.key_value_heads, heads),
            "cross.heads": (config.cross_heads, heads),
            "cross.every_encoder_layer": (config.encoder_cross_layers > 1, False),
            "ngrams.sizes": (config.ngrams.sizes, config.ngrams.sizes or "at least one"),
        }

    def adapter(self, config: BltConfig) -> StateDictAdapter:
        """Return the tensor mappings. `transformers` stacks all n-gram tables in one tensor."""
        mappings = _with_hf_names(meta_names.mappings(config), "model.")
        rows = config.ngrams.rows
        stacked_shape = {_NGRAM_TABLES: (config.ngrams.tables * rows, config.local.hidden_size)}
        for n in range(config.ngrams.tables):
            take_table = itemgetter(slice(n * rows, (n + 1) * rows))
            mappings[f"ngrams.{n}.weight"] = TensorMapping(stacked_shape, take_table)
        return StateDictAdapter(mappings)

    def misreadings(self, config: BltConfig) -> list[str]:
        """Return a warning if the config already shows that `transformers` cannot patch alike."""
        obstacle = _rule_obstacle(config.patching)
        return [unpatched_message(obstacle)] if obstacle else []

    def complete_bundle(self, bundle: "Bundle", loaded: Any) -> None:
        """Add the patching rule and the entropy model of `loaded`, a `LoadedBlt`, to its export.

        The export also gets notes for the user on how the attention of `transformers` differs.
        """
        bundle.differences.append(
            "`transformers`' Blt attends across an end token, so give it one document at a time."
        )
        window = loaded.config.model.local.window
        if window:
            bundle.differences.append(
                f"The local layers attend to a sliding window of {window} bytes. `transformers`' "
                "Blt has none, except in releases that read `local_attention_window_len`, such as "
                "5.27. Release 4 refuses a model whose texts can be longer than a window."
            )
        _add_patching(bundle, loaded)


def _require_value(file: TrackedConfig, key: str, value: object, default: object) -> None:
    """Refuse the file unless `key` has this value. A missing key has the value `default`."""
    file.choose(key, {value: None}, default)


def _add_patching(bundle: "Bundle", loaded: Any) -> None:
    """Add to the export the patching rule of `loaded`, a `LoadedBlt`, and any entropy model.

    If `transformers` can patch as training did, the entropy model goes among the Blt's tensors.
    Otherwise the entropy model goes into a subfolder, and the export gets a warning that says why.
    """
    rule = loaded.patcher.rule
    bundle.settings.update(patching_settings(rule))
    entropy = loaded.entropy_model if loaded.patcher.model_folder else None
    obstacle = patching_obstacle(rule, entropy.weights.config if entropy else None)
    if entropy and not obstacle and bundle.dtype.itemsize < FP32_BYTES:
        obstacle = "only fp32 keeps the entropy model's patches as they are"
    bundle.misreadings.clear()  # `HfBlt.misreadings` judged by the config alone
    if not obstacle:
        if entropy:
            _embed_entropy_model(entropy, bundle)
        return
    bundle.misreadings.append(unpatched_message(obstacle))
    bundle.usage = _USAGE_THROUGH_MEGALM
    bundle.differences.append(
        f"`transformers`' Blt cannot patch as this model does: {obstacle}. Pass "
        "`patch_lengths` to it: without them, as in `generate` and the pipelines, it makes "
        "each byte a patch, and the results are poor."
    )
    if entropy:
        bundle.subfolders[MODEL_FOLDER] = entropy.save


class HfPatcher(Decoder):
    """The entropy model, as both Meta's code and `transformers` have it."""

    model_type = "blt_patcher"
    fixed_options: ClassVar[Settings] = LLAMA_FIXED_OPTIONS | {"bias": False}
    handled_options = ("kv_heads", "rope_base", "window")
    keys: ClassVar[Keys] = {
        **stack_keys(layers=14, width=768, heads=12, ffn=2048),
        "vocab_size": ("vocab_size", BYTE_IDS),
        "max_positions": ("max_position_embeddings", 8192),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", False),
    }

    def read(self, file: TrackedConfig) -> None:
        """Translate the `patcher_config` of a Blt's `config.json`."""
        super().read(file)
        read_llama_stack(file, rope_base=10_000.0)
        file.set({"model.window": file.peek("sliding_window", 512)})

    def write(self, config: GptConfig, seq_length: int) -> Settings:
        """Return the `patcher_config` of a Blt's `config.json`."""
        return llama_stack_settings(config, seq_length) | {
            "vocab_size": config.vocab_size,
            "sliding_window": config.window,
        }

    def adapter(self, config: GptConfig) -> StateDictAdapter:
        """Return the tensor mappings. `transformers` never ties this head, so it gets a copy."""
        mappings = _with_hf_names(meta_names.mappings(config), PATCHER)
        if config.tie_embeddings:
            their_shapes = mappings[WORD_EMBEDDINGS].shapes
            (embedding_name,) = their_shapes
            names = (embedding_name, f"{PATCHER}lm_head.weight")
            mappings[WORD_EMBEDDINGS] = duplicated_mapping(names, *their_shapes[embedding_name])
        return StateDictAdapter(mappings)


def patching_settings(rule: PatchingConfig) -> Settings:
    """Return the rule under the keys of Meta's code. `transformers` reads only some of them."""
    return {
        "patching_mode": rule.mode,
        "patch_size": rule.static_size,
        "patching_threshold": rule.threshold,
        "patching_threshold_add": rule.min_rise,
        "monotonicity": rule.monotonic,
        "max_patch_length": rule.max_length,
    }


def patching_obstacle(rule: PatchingConfig, entropy_model: RunConfig | None) -> str | None:
    """Return why `transformers`' Blt cannot cut these patches by itself, or None if it can.

    `entropy_model` is the config of the entropy model, or None if that model is not at hand.
    """
    obstacle = _rule_obstacle(rule)
    if obstacle or rule.mode != "entropy":
        return obstacle
    if entropy_model is None:
        return "the entropy model is not at hand"
    model = cast(GptConfig, entropy_model.model)
    unmet = HfPatcher().unmet_requirements(model, entropy_model.data.seq_length)
    if unmet:
        return f"its entropy model is of another kind ({'; '.join(unmet.values())})"
    return None


def _rule_obstacle(rule: PatchingConfig) -> str | None:
    """Return why `transformers` cannot apply this rule with any entropy model, or None."""
    if rule.mode == "static" and rule.static_size == 1:
        return None  # without an entropy model, `transformers` makes each byte a patch
    is_plain_threshold = rule.mode == "entropy" and not rule.monotonic and rule.min_rise is None
    # `transformers` has a maximum patch length too, but with that set it drops a patch that ends
    # exactly at a text's last byte.
    if not is_plain_threshold or rule.max_length:
        return f"model.patching is by {rule}, and it knows only a plain entropy threshold"
    return None


def unpatched_message(obstacle: str) -> str:
    """Return the warning for an export that cannot patch by itself, for this reason."""
    return (
        f"`transformers`' Blt would make each byte a patch, and so be another model: {obstacle}. "
        "`megalm export --format meta` keeps any patch rule, if the entropy model is like a Llama."
    )


def _embed_entropy_model(entropy: Any, bundle: "Bundle") -> None:
    """Put an `EntropyModel` inside the Blt, which then patches by itself."""
    config = entropy.weights.config.model
    patcher = HfPatcher()
    settings = patcher.write(config, entropy.context)
    bundle.settings.update(patch_in_forward=True, patcher_config=settings)
    bundle.contents.append((entropy.weights, patcher.adapter(config)))
    bundle.checks.append(lambda _, theirs: entropy.check_exported_copy(theirs.model.patcher))
    bundle.differences.append(
        f"The entropy model is included. In training it read {entropy.context:,} bytes at a time; "
        "`transformers` gives it the whole text, and may lack its sliding window too."
    )


def _with_hf_names(mappings: Mappings, prefix: str) -> Mappings:
    """Return mappings to Meta's names as mappings to `transformers`' names under `prefix`."""
    return {key: mapping.renamed(partial(_hf_name, prefix)) for key, mapping in mappings.items()}


def _hf_name(prefix: str, meta_name: str) -> str:
    """Return the name in `transformers` of the tensor that Meta calls `meta_name`."""
    name = prefix + meta_name
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
