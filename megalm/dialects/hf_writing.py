"""Our `model` section as the `config.json` of a `transformers` model, or why it cannot be one."""

from typing import Any

from megalm.config import BertConfig, BltConfig, GptConfig, ModelConfig, PatchingConfig
from megalm.errors import UserError
from megalm.models.blt.config import GatedStack

_GELUS = {"gelu": "gelu", "gelu_tanh": "gelu_new"}
ADDED_TOKEN_TYPES = 2  # of zeros, for a BERT without any, so that it can be fine-tuned on pairs

Settings = dict[str, Any]


def class_name(config: ModelConfig) -> str:
    if isinstance(config, BertConfig):
        return "Bert" if config.norm_position == "post" else "MegatronBert"
    if isinstance(config, GptConfig):
        return "Llama" if config.positions == "rope" else "GPT2"
    return "Blt"


def check_expressible(config: ModelConfig, seq_length: int) -> None:
    """The config need not be resolved, so a run that ends in an export can be refused at once."""
    needs: dict[str, tuple[object, object]]  # each key's value, and the only one that will do
    if isinstance(config, BertConfig):
        needs = {"embedding_norm": (config.has_embedding_norm, config.norm_position == "post")}
    elif isinstance(config, GptConfig):
        is_short = config.window and config.window < (config.max_positions or seq_length)
        needs = gpt_needs(config) | {"window": (config.window if is_short else None, None)}
    else:
        assert isinstance(config, BltConfig)
        heads = config.local.heads
        needs = {
            "local.decoder_heads": (config.decoder.heads, heads),
            "local.kv_heads": (config.encoder.key_value_heads, heads),
            "cross.heads": (config.cross_heads, heads),
            "cross.every_encoder_layer": (config.encoder_crosses > 1, False),
            "ngrams.sizes": (config.ngrams.sizes, config.ngrams.sizes or "at least one"),
        }
    if unmet := unmet_needs(needs):
        other = " `megalm export --format meta` may serve." if config.family == "blt" else ""
        raise UserError(
            f"transformers' {class_name(config)} cannot express this model: {unmet}.{other}"
        )


def gpt_needs(config: GptConfig) -> dict[str, tuple[object, object]]:
    if config.positions == "rope":
        return {"norm": (config.norm, "rmsnorm"), "activation": (config.activation, "swiglu")}
    return {
        "norm": (config.norm, "layernorm"),
        "activation": (config.activation, "gelu" if config.is_gated else config.activation),
        "kv_heads": (config.key_value_heads, config.heads),
    }


def unlike_metas_entropy_model(config: GptConfig) -> str:
    """What sets it apart, if anything does."""
    rotary = config.model_copy(update={"positions": "rope"})
    needs = {"positions": (config.positions, "rope"), "bias": (config.bias, False)}
    return unmet_needs(gpt_needs(rotary) | needs)


def unmet_needs(needs: dict[str, tuple[object, object]]) -> str:
    return "; ".join(
        f"model.{key} is {value}, and it needs {needed}".lower()
        for key, (value, needed) in needs.items()
        if value != needed
    )


def settings_of(config: ModelConfig, seq_length: int) -> Settings:
    """Of a resolved, expressible model. The special tokens' ids are left to the caller."""
    if isinstance(config, BertConfig):
        own, head = _bert(config), "ForPreTraining" if config.sentence_order else "ForMaskedLM"
    elif isinstance(config, BltConfig):
        own, head = _blt(config, seq_length), "ForCausalLM"
    else:
        assert isinstance(config, GptConfig)
        is_llama = config.positions == "rope"
        own, head = (_llama(config), "ForCausalLM") if is_llama else (_gpt2(config), "LMHeadModel")
    common = {"architectures": [class_name(config) + head], "vocab_size": config.vocab_size}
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


def patcher_settings(config: GptConfig, context: int) -> Settings:
    """Put the entropy model inside a Blt, which then patches by itself."""
    own = _gated(config, context, config.rope_base) | {
        "vocab_size": config.vocab_size,
        "sliding_window": config.window,
    }
    return {"patch_in_forward": True, "patcher_config": own}


def _stack(config: ModelConfig, positions: int | None) -> Settings:
    return {
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.heads,
        "intermediate_size": config.ffn_width,
        "max_position_embeddings": positions,
    }


def _bert(config: BertConfig) -> Settings:
    return _stack(config, config.max_positions) | {
        "model_type": "bert" if config.norm_position == "post" else "megatron-bert",
        "hidden_act": _GELUS[config.activation],
        "layer_norm_eps": config.norm_eps,
        "type_vocab_size": config.token_types or ADDED_TOKEN_TYPES,
        "hidden_dropout_prob": config.dropout,
        "attention_probs_dropout_prob": config.attention_dropout,
        "tie_word_embeddings": config.tie_embeddings,
    }


def _gpt2(config: GptConfig) -> Settings:
    return {
        "model_type": "gpt2",
        "n_layer": config.layers,
        "n_embd": config.hidden_size,
        "n_head": config.heads,
        "n_inner": config.ffn_width,
        "n_positions": config.max_positions,
        "activation_function": _GELUS[config.activation],
        "layer_norm_epsilon": config.norm_eps,
        "resid_pdrop": config.dropout,
        "embd_pdrop": config.dropout
        if config.embedding_dropout is None
        else config.embedding_dropout,
        "attn_pdrop": config.attention_dropout,
        "tie_word_embeddings": config.tie_embeddings,
    }


def _llama(config: GptConfig) -> Settings:
    return _gated(config, config.max_positions, config.rope_base) | {
        "model_type": "llama",
        "attention_bias": config.bias,
        "mlp_bias": config.bias,
        "attention_dropout": config.attention_dropout,
        "tie_word_embeddings": config.tie_embeddings,
    }


def _gated(config: ModelConfig, positions: int | None, base: float) -> Settings:
    return _stack(config, positions) | {
        "num_key_value_heads": config.key_value_heads,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": base},
        "rope_theta": base,  # where releases before 5, and most servers, look for it
    }


def _blt(config: BltConfig, patches: int) -> Settings:
    def local(stack: GatedStack, all_layers: bool) -> Settings:
        return _gated(stack, config.row_bytes, config.rope_base) | {
            "vocab_size": config.vocab_size,
            "hidden_size_global": config.hidden_size,
            "cross_attn_k": config.cross.slots,
            "cross_attn_all_layers": all_layers,
        }

    return {
        "model_type": "blt",
        "max_position_embeddings": patches,
        "cross_attn_k": config.cross.slots,
        "local_attention_window_len": config.local.window,
        "encoder_hash_byte_group_size": config.ngrams.sizes,
        "encoder_hash_byte_group_vocab": config.ngrams.rows,
        "encoder_hash_byte_group_nb_functions": config.ngrams.functions,
        "encoder_config": local(config.encoder, all_layers=False),
        "global_config": _gated(config, patches, config.rope_base),
        "decoder_config": local(config.decoder, config.cross.every_decoder_layer),
        "patch_in_forward": False,
        "tie_word_embeddings": False,
        "use_cache": False,  # its cache patches each new byte alone
    }
