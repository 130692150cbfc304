"""Our `model` section as the `config.json` of a `transformers` model, or why it cannot be one."""

from typing import Any

from megalm.config import BertConfig, BltConfig, GptConfig, PatchingConfig, TransformerShape
from megalm.config.blt import GatedStack
from megalm.errors import UserError

_GELUS = {"gelu": "gelu", "gelu_tanh": "gelu_new"}
ADDED_TOKEN_TYPES = 2  # of zeros, for a BERT without any, so that it can be fine-tuned on pairs

Settings = dict[str, Any]


def class_name(shape: TransformerShape) -> str:
    if isinstance(shape, BertConfig):
        return "Bert" if shape.norm_position == "post" else "MegatronBert"
    if isinstance(shape, GptConfig):
        return "Llama" if shape.positions == "rope" else "GPT2"
    return "Blt"


def check_expressible(shape: TransformerShape, seq_length: int) -> None:
    """The config need not be resolved, so a run that ends in an export can be refused at once."""
    needs: dict[str, tuple[object, object]]  # each key's value, and the only one that will do
    if isinstance(shape, BertConfig):
        needs = {"embedding_norm": (shape.has_embedding_norm, shape.norm_position == "post")}
    elif isinstance(shape, GptConfig):
        is_short = shape.window and shape.window < (shape.max_positions or seq_length)
        needs = gpt_needs(shape) | {"window": (shape.window if is_short else None, None)}
    else:
        assert isinstance(shape, BltConfig)
        heads = shape.local.heads
        needs = {
            "local.decoder_heads": (shape.decoder.heads, heads),
            "local.kv_heads": (shape.encoder.key_value_heads, heads),
            "cross.heads": (shape.cross_heads, heads),
            "cross.every_encoder_layer": (shape.encoder_crosses > 1, False),
            "ngrams.sizes": (shape.ngrams.sizes, shape.ngrams.sizes or "at least one"),
        }
    if unmet := unmet_needs(needs):
        other = " `megalm export --format meta` may serve." if shape.family == "blt" else ""
        raise UserError(
            f"transformers' {class_name(shape)} cannot express this model: {unmet}.{other}"
        )


def gpt_needs(shape: GptConfig) -> dict[str, tuple[object, object]]:
    if shape.positions == "rope":
        return {"norm": (shape.norm, "rmsnorm"), "activation": (shape.activation, "swiglu")}
    return {
        "norm": (shape.norm, "layernorm"),
        "activation": (shape.activation, "gelu" if shape.is_gated else shape.activation),
        "kv_heads": (shape.key_value_heads, shape.heads),
    }


def unlike_metas_entropy_model(shape: GptConfig) -> str:
    """What sets it apart, if anything does."""
    rotary = shape.model_copy(update={"positions": "rope"})
    needs = {"positions": (shape.positions, "rope"), "bias": (shape.bias, False)}
    return unmet_needs(gpt_needs(rotary) | needs)


def unmet_needs(needs: dict[str, tuple[object, object]]) -> str:
    return "; ".join(
        f"model.{key} is {value}, and it needs {needed}".lower()
        for key, (value, needed) in needs.items()
        if value != needed
    )


def settings_of(shape: TransformerShape, seq_length: int) -> Settings:
    """Of a resolved, expressible model. The special tokens' ids are left to the caller."""
    if isinstance(shape, BertConfig):
        own, head = _bert(shape), "ForPreTraining" if shape.sentence_order else "ForMaskedLM"
    elif isinstance(shape, BltConfig):
        own, head = _blt(shape, seq_length), "ForCausalLM"
    else:
        assert isinstance(shape, GptConfig)
        is_llama = shape.positions == "rope"
        own, head = (_llama(shape), "ForCausalLM") if is_llama else (_gpt2(shape), "LMHeadModel")
    common = {"architectures": [class_name(shape) + head], "vocab_size": shape.vocab_size}
    return common | own | {"dtype": "float32"}


def patching_settings(rule: PatchingConfig) -> Settings:
    """Under the names that Meta's code has for them. `transformers` knows only some."""
    return {
        "patching_mode": rule.mode,
        "patch_size": rule.static_size,
        "patching_threshold": rule.threshold,
        "patching_threshold_add": rule.min_rise,
        "monotonicity": rule.monotonic,
        "max_patch_length": rule.max_length,
    }


def patcher_settings(shape: GptConfig, context: int) -> Settings:
    """Put the entropy model inside a Blt, which then patches by itself."""
    own = _gated(shape, context, shape.rope_base) | {
        "vocab_size": shape.vocab_size,
        "sliding_window": shape.window,
    }
    return {"patch_in_forward": True, "patcher_config": own}


def _stack(shape: TransformerShape, positions: int | None) -> Settings:
    return {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.ffn_width,
        "max_position_embeddings": positions,
    }


def _bert(shape: BertConfig) -> Settings:
    return _stack(shape, shape.max_positions) | {
        "model_type": "bert" if shape.norm_position == "post" else "megatron-bert",
        "hidden_act": _GELUS[shape.activation],
        "layer_norm_eps": shape.norm_eps,
        "type_vocab_size": shape.token_types or ADDED_TOKEN_TYPES,
        "hidden_dropout_prob": shape.dropout,
        "attention_probs_dropout_prob": shape.attention_dropout,
        "tie_word_embeddings": shape.tie_embeddings,
    }


def _gpt2(shape: GptConfig) -> Settings:
    return {
        "model_type": "gpt2",
        "n_layer": shape.layers,
        "n_embd": shape.hidden_size,
        "n_head": shape.heads,
        "n_inner": shape.ffn_width,
        "n_positions": shape.max_positions,
        "activation_function": _GELUS[shape.activation],
        "layer_norm_epsilon": shape.norm_eps,
        "resid_pdrop": shape.dropout,
        "embd_pdrop": shape.dropout if shape.embedding_dropout is None else shape.embedding_dropout,
        "attn_pdrop": shape.attention_dropout,
        "tie_word_embeddings": shape.tie_embeddings,
    }


def _llama(shape: GptConfig) -> Settings:
    return _gated(shape, shape.max_positions, shape.rope_base) | {
        "model_type": "llama",
        "attention_bias": shape.bias,
        "mlp_bias": shape.bias,
        "attention_dropout": shape.attention_dropout,
        "tie_word_embeddings": shape.tie_embeddings,
    }


def _gated(shape: TransformerShape, positions: int | None, base: float) -> Settings:
    return _stack(shape, positions) | {
        "num_key_value_heads": shape.key_value_heads,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": base},
        "rope_theta": base,  # where releases before 5, and most servers, look for it
    }


def _blt(shape: BltConfig, patches: int) -> Settings:
    def local(stack: GatedStack, all_layers: bool) -> Settings:
        return _gated(stack, shape.row_bytes, shape.rope_base) | {
            "vocab_size": shape.vocab_size,
            "hidden_size_global": shape.hidden_size,
            "cross_attn_k": shape.cross.slots,
            "cross_attn_all_layers": all_layers,
        }

    return {
        "model_type": "blt",
        "max_position_embeddings": patches,
        "cross_attn_k": shape.cross.slots,
        "local_attention_window_len": shape.local.window,
        "encoder_hash_byte_group_size": shape.ngrams.sizes,
        "encoder_hash_byte_group_vocab": shape.ngrams.rows,
        "encoder_hash_byte_group_nb_functions": shape.ngrams.functions,
        "encoder_config": local(shape.encoder, all_layers=False),
        "global_config": _gated(shape, patches, shape.rope_base),
        "decoder_config": local(shape.decoder, shape.cross.every_decoder_layer),
        "patch_in_forward": False,
        "tie_word_embeddings": False,
        "use_cache": False,  # its cache patches each new byte alone
    }
