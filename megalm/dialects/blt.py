"""The model settings that Meta's BLT trainer stores beside its weights."""

from typing import Any

from megalm.config import RunConfig, parse_config
from megalm.config.blt import BYTE_TOKENIZER, ENTROPY_CONTEXT
from megalm.config.shape import rounded_up
from megalm.errors import UserError

Arguments = dict[str, Any]

_BYTE_IDS = 260
_ENTROPY_WINDOW = 512
_INIT_SCALINGS = {
    "current_depth": "layer",
    "global_depth": "stack",
    "dim_ratio": "width",
    "disabled": "none",
}
# The values that we can honour. The first is also what a missing key means.
_HONOURED: dict[str, tuple[object, ...]] = {"eos_id": (2, None), "head_dim": (None,)}
_HONOURED_IN_BLT: dict[str, tuple[object, ...]] = {
    "attn_bias_type": ("block_causal", "causal"),
    "cross_attn_window_encoder": (None,),
    "cross_attn_window_decoder": (None,),
    "downsampling_by_pooling": ("max",),
    "cross_attn_encoder": (True,),
    "cross_attn_decoder": (True,),
    "cross_attn_init_by_pooling": (True,),
    "use_local_encoder_transformer": (True,),
    "use_rope": (True,),
    "encoder_enable_byte_ngrams": (False,),
    "init_std_factor": ("disabled", *list(_INIT_SCALINGS)[:-1]),
}


def config_of_weights(raw: Any, origin: str) -> RunConfig:
    """From a run's whole arguments, or from the hub form, which has the model's under `args`."""
    try:
        arguments, data = _model_arguments(raw), raw.get("data") or {}
        if arguments is None:
            raise UserError(f"{origin} is not the config of a BLT or of its entropy model.")
        _refuse_others(arguments, _HONOURED, origin)
        if "dim_global" in arguments:
            model, length = _blt(arguments, data, origin), data.get("seq_len")
        else:
            model, length = _entropy_model(arguments), ENTROPY_CONTEXT
        tree = {
            "run": {"dir": "runs/blt"},
            "model": model,
            "tokenizer": {"name": BYTE_TOKENIZER},
            "data": {"blend": "unknown", "seq_length": length or arguments["max_seqlen"]},
        }
    except KeyError as error:
        raise UserError(f"{origin} lacks the key {error.args[0]}.") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{origin} has a value of the wrong kind ({error}).") from None
    return parse_config(tree, origin).resolved(_BYTE_IDS)


def patching(arguments: Arguments, origin: str) -> Arguments:
    """From `data.patcher_args`."""
    _refuse_others(arguments, {"patching_mode": ("entropy", "space", "static", "byte")}, origin)
    mode = arguments.get("patching_mode", "entropy")
    rule = {"mode": mode, "max_length": arguments.get("max_patch_length")}
    if mode in ("static", "byte"):
        return rule | {"mode": "static", "size": arguments["patch_size"] if mode == "static" else 1}
    if mode == "space":
        return rule
    rule["threshold"] = arguments.get("threshold")
    if arguments.get("monotonicity"):
        return rule | {"monotonic": True}
    return rule | {"min_rise": arguments.get("threshold_add")}


def _model_arguments(raw: Arguments) -> Arguments | None:
    section = "entropy_model" if raw.get("train_entropy_model") else "model"
    found = raw.get("args") or raw.get(section) or raw.get("entropy_model") or raw
    return found if "dim_global" in found or "n_layers" in found else None


def _blt(arguments: Arguments, data: Arguments, origin: str) -> Arguments:
    get, local_width = arguments.get, arguments["dim_local_encoder"]
    _refuse_others(arguments, _HONOURED_IN_BLT | {"dim_local_decoder": (local_width,)}, origin)
    # Without the data's settings, the model's copies of them have to serve.
    patcher = data.get("patcher_args") or arguments | {
        "threshold": get("patching_threshold"),
        "threshold_add": get("patching_threshold_add"),
    }
    return _shared(arguments, arguments["dim_global"]) | {
        "family": "blt",
        "layers": arguments["n_layers_global"],
        "heads": arguments["n_heads_global"],
        "kv_heads": get("n_kv_heads_global"),
        "vocab_size": _BYTE_IDS + (get("pm_size") or 0),
        "local": {
            "hidden_size": local_width,
            "heads": arguments["n_heads_local_encoder"],
            "decoder_heads": arguments["n_heads_local_decoder"],
            "kv_heads": get("n_kv_heads"),
            "ffn_size": _ffn_size(arguments, local_width),
            "encoder_layers": arguments["n_layers_local_encoder"],
            "decoder_layers": arguments["n_layers_local_decoder"],
            "window": get("local_attention_window_len"),
        },
        "cross": {
            "heads": arguments["cross_attn_nheads"],
            "slots": arguments["cross_attn_k"],
            "every_encoder_layer": arguments["cross_attn_all_layers_encoder"],
            "every_decoder_layer": arguments["cross_attn_all_layers_decoder"],
        },
        "ngrams": {
            "sizes": arguments["encoder_hash_byte_group_size"] or [],
            "rows": arguments["encoder_hash_byte_group_vocab"],
            "functions": arguments["encoder_hash_byte_group_nb_functions"],
        },
        "patching": patching(patcher, origin),
        "row_bytes": data.get("max_encoder_seq_length") or get("max_encoder_seq_length"),
        "isolate_documents": get("attn_bias_type") != "causal",
        "init_scaling": _INIT_SCALINGS[get("init_std_factor", "disabled")],
        "global_init_std": get("init_base_std"),
    }


def _entropy_model(arguments: Arguments) -> Arguments:
    return _shared(arguments, arguments["dim"]) | {
        "family": "gpt",
        "layers": arguments["n_layers"],
        "heads": arguments["n_heads"],
        "kv_heads": arguments.get("n_kv_heads"),
        "vocab_size": arguments.get("vocab_size"),
        "window": arguments.get("sliding_window") or _ENTROPY_WINDOW,
        "tie_embeddings": bool(arguments.get("weight_tying")),
        "activation": "swiglu",
        "norm": "rmsnorm",
        "positions": "rope",
        "bias": False,
        "isolate_documents": True,
    }


def _shared(arguments: Arguments, width: int) -> Arguments:
    return {
        "hidden_size": width,
        "ffn_size": _ffn_size(arguments, width),
        "norm_eps": arguments.get("norm_eps", 1e-5),
        "rope_base": arguments.get("rope_theta", 10_000.0),
    }


def _ffn_size(arguments: Arguments, width: int) -> int:
    multiplier = arguments.get("ffn_dim_multiplier") or 1.0
    return rounded_up(int(multiplier * (8 * width // 3)), arguments.get("multiple_of", 256))


def _refuse_others(
    arguments: Arguments, honoured: dict[str, tuple[object, ...]], origin: str
) -> None:
    for key, values in honoured.items():
        if (value := arguments.get(key, values[0])) not in values:
            allowed = " or ".join("null" if v is None else str(v) for v in values)
            raise UserError(f"{origin}: {key} is {value}, and megalm supports only {allowed}.")
