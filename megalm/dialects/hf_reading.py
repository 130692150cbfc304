"""The `config.json` of a `transformers` model, as our `model` section."""

from collections.abc import Callable
from typing import Any

from megalm.config import RunConfig, parse_config
from megalm.config.files import nested
from megalm.config.tracked import TrackedConfig
from megalm.dialects.blt_model import patching
from megalm.errors import UserError
from megalm.models.blt.config import BYTE_IDS, BYTE_TOKENIZER

_GELUS = dict.fromkeys(("gelu", "gelu_python"), "gelu") | dict.fromkeys(
    ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"
)
_SILU = ("silu", "swish")
_LONGEST_ROW = 2048  # that `megalm eval` gives a model whose config names no data


def is_transformers(raw: Any) -> bool:
    return isinstance(raw, dict) and "model_type" in raw and "args" not in raw


def model_settings(raw: dict[str, Any], origin: str) -> dict[str, Any]:
    """By dotted key. What only the weights can tell, such as which heads there are, is left out."""
    if (read := _READERS.get(str(raw["model_type"]))) is None:
        raise UserError(
            f"{origin} is of a {raw['model_type']} model. megalm reads {', '.join(_READERS)}."
        )
    if raw.get("quantization_config"):
        raise UserError(
            f"{origin} is of a quantized model (quantization_config). megalm reads plain weights: "
            "name the model that it was made from."
        )
    return _translated(read, TrackedConfig(raw), origin)


def config_of_folder(raw: dict[str, Any], origin: str, tokenizer: str) -> RunConfig:
    settings = model_settings(raw, origin)
    if settings["model.family"] == "blt":
        return _config(settings, origin, BYTE_TOKENIZER, raw.get("max_position_embeddings", 4096))
    return _config(settings, origin, tokenizer, min(settings["model.max_positions"], _LONGEST_ROW))


def config_of_patcher(raw: dict[str, Any], origin: str) -> RunConfig:
    """Of the entropy model inside a Blt."""
    settings = _translated(_patcher, TrackedConfig(raw).under("patcher_config"), origin)
    return _config(settings, origin, BYTE_TOKENIZER, settings["model.max_positions"])


def _translated(
    read: Callable[[TrackedConfig], None], tracked: TrackedConfig, origin: str
) -> dict[str, Any]:
    read(tracked)
    return tracked.result.settings(origin)


def _config(settings: dict[str, Any], origin: str, tokenizer: str, length: int) -> RunConfig:
    around = {"run.dir": "runs/imported", "tokenizer.name": tokenizer, "data.seq_length": length}
    return parse_config(nested(settings | around), origin).resolved(settings["model.vocab_size"])


def _stack(file: TrackedConfig, layers: int, width: int, heads: int, ffn: int) -> None:
    """The arguments are the class's defaults."""
    file.map("model.layers", "num_hidden_layers", layers)
    file.map("model.hidden_size", "hidden_size", width)
    file.map("model.heads", "num_attention_heads", heads)
    file.map("model.ffn_size", "intermediate_size", ffn)


def _bert(file: TrackedConfig) -> None:
    is_post = file.get("model_type") == "bert"
    _stack(file, *((12, 768, 12, 3072) if is_post else (24, 1024, 16, 4096)))
    file.map("model.vocab_size", "vocab_size", 30_522 if is_post else 29_056)
    file.map("model.max_positions", "max_position_embeddings", 512)
    file.map("model.norm_eps", "layer_norm_eps", 1e-12)
    file.map("model.tie_embeddings", "tie_word_embeddings", True)
    file.map("model.dropout", "hidden_dropout_prob", 0.1)
    file.map("model.attention_dropout", "attention_probs_dropout_prob", 0.1)
    types = file.map("model.token_types", "type_vocab_size", 2)
    file.set(
        {
            "model.family": "bert",
            "model.norm_position": "post" if is_post else "pre",
            "model.activation": file.choose("hidden_act", _GELUS, "gelu"),
            "model.sentence_order": False if types < 2 else None,
        }
    )
    file.only(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)


def _gpt2(file: TrackedConfig) -> None:
    for native, own, usual, default in (  # the name that other classes use wins
        ("model.layers", "n_layer", "num_hidden_layers", 12),
        ("model.heads", "n_head", "num_attention_heads", 12),
        ("model.hidden_size", "n_embd", "hidden_size", 768),
        ("model.max_positions", "n_positions", "max_position_embeddings", 1024),
    ):
        file.map(native, own if file.peek(usual) is None else usual, default)
    file.map("model.ffn_size", "n_inner", 4 * file.result.native["model.hidden_size"])
    file.map("model.vocab_size", "vocab_size", 50_257)
    file.map("model.norm_eps", "layer_norm_epsilon", 1e-5)
    file.map("model.tie_embeddings", "tie_word_embeddings", True)
    file.map("model.dropout", "resid_pdrop", 0.1)
    file.map("model.embedding_dropout", "embd_pdrop", 0.1)
    file.map("model.attention_dropout", "attn_pdrop", 0.1)
    activation = file.choose("activation_function", _GELUS, "gelu_new")
    file.set({"model.family": "gpt", "model.activation": activation})
    file.only(
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
        is_causal=True,
    )


def _llama(file: TrackedConfig) -> None:
    _stack(file, 32, 4096, 32, 11008)
    _rotary_gpt(file, norm_eps=1e-6, positions=2048)
    file.map("model.vocab_size", "vocab_size", 32_000)
    file.map("model.attention_dropout", "attention_dropout", 0.0)
    file.only(is_causal=True)
    bias = file.map("model.bias", "attention_bias", False)
    file.choose("mlp_bias", {bias: None}, False)


def _patcher(file: TrackedConfig) -> None:
    _stack(file, 14, 768, 12, 2048)
    _rotary_gpt(file, norm_eps=1e-5, positions=8192)
    file.map("model.vocab_size", "vocab_size", BYTE_IDS)
    file.set({"model.bias": False, "model.window": file.peek("sliding_window", 512)})


def _rotary_gpt(file: TrackedConfig, norm_eps: float, positions: int) -> None:
    file.map("model.max_positions", "max_position_embeddings", positions)
    file.map("model.tie_embeddings", "tie_word_embeddings", False)
    file.set({"model.family": "gpt", "model.positions": "rope"})
    file.set({"model.norm": "rmsnorm", "model.activation": "swiglu"})
    _gated(file, norm_eps, 10_000.0)


def _gated(file: TrackedConfig, norm_eps: float, rope_base: float) -> None:
    settings = file.result.native
    file.map("model.kv_heads", "num_key_value_heads")
    file.map("model.norm_eps", "rms_norm_eps", norm_eps)
    rope = "rope_scaling" if file.peek("rope_scaling") else "rope_parameters"
    file.map("model.rope_base", f"{rope}.rope_theta", file.get("rope_theta", rope_base))
    head_size = settings["model.hidden_size"] // max(settings["model.heads"], 1)
    file.only(hidden_act=_SILU, head_dim=(None, head_size), partial_rotary_factor=1.0)
    for section in ("rope_parameters", "rope_scaling"):
        file.under(section).only(rope_type="default", type="default", partial_rotary_factor=1.0)


def _blt(file: TrackedConfig) -> None:
    encoder, decoder, middle = (file.under(f"{s}_config") for s in ("encoder", "decoder", "global"))
    _stack(middle, 25, 2048, 16, 5632)
    _gated(middle, 1e-5, 500_000.0)
    width = encoder.map("model.local.hidden_size", "hidden_size", 1024)
    heads = encoder.map("model.local.heads", "num_attention_heads", 16)
    ffn = encoder.map("model.local.ffn_size", "intermediate_size", int(8 * width / 3))
    encoder.map("model.local.encoder_layers", "num_hidden_layers", 1)
    decoder.map("model.local.decoder_layers", "num_hidden_layers", 9)
    decoder.map("model.cross.every_decoder_layer", "cross_attn_all_layers", True)
    file.map("model.cross.slots", "cross_attn_k", 2)
    file.map("model.vocab_size", "vocab_size", BYTE_IDS)
    file.map("model.ngrams.rows", "encoder_hash_byte_group_vocab", 500_002)
    file.map("model.ngrams.functions", "encoder_hash_byte_group_nb_functions", 1)
    file.set({"model.ngrams.sizes": file.get("encoder_hash_byte_group_size") or [*range(3, 9)]})
    file.map("model.row_bytes", "encoder_config.max_position_embeddings", 24_576)
    file.set({"model.family": "blt"})
    settings = file.result.native
    settings["model.local.window"] = file.peek("local_attention_window_len", 512)
    patching(file, "patching_")
    encoder.only(cross_attn_all_layers=False)
    for key, value, default in (
        ("hidden_size", width, 1024),
        ("num_attention_heads", heads, 16),
        ("intermediate_size", ffn, 2816),
    ):
        decoder.choose(key, {value: None}, default)
    base = settings["model.rope_base"]
    for side in (encoder, decoder):
        side.only(hidden_act=_SILU, num_key_value_heads=heads)
        side.choose("rms_norm_eps", {settings["model.norm_eps"]: None}, 1e-5)
        side.choose("rope_parameters.rope_theta", {base: None}, side.get("rope_theta", 500_000.0))


_READERS = {"bert": _bert, "megatron-bert": _bert, "gpt2": _gpt2, "llama": _llama, "blt": _blt}
