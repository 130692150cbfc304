"""Translates the keys of NeMo 1.x's `megatron_gpt` that its BERT lacks or reads otherwise.

Each `TrackedConfig` is a section of NeMo's file. `map(megalm_key, nemo_key, default)` copies a
value. `get` reads one, `choose` looks it up in a table, and `peek` reads it without counting it as
applied. `set` writes megalm's keys. `ignore(reason, globs)` declares keys harmless if nothing has
read them. `refuse` rejects a key, and `allow_only(key=value)` any other value of it. Neither
raises: the refusals are reported together at the end. The defaults in the calls are NeMo's.
"""

from megalm.config.tracked import NO_EFFECT, REQUIRED, SPEED_ONLY, TrackedConfig

_NORMS = {"layernorm": "layernorm", "layernorm1p": "layernorm", "rmsnorm": "rmsnorm"}
_ACTIVATIONS = {
    "gelu": "gelu",
    "swiglu": "swiglu",
    "fast-swiglu": "swiglu",
    "geglu": "geglu",
    "fast-geglu": "geglu",
}
_POSITIONS = {"learned_absolute": "learned", "rope": "rope"}
_LIBRARIES = {name: name for name in ("huggingface", "megatron", "sentencepiece")}
# The published vocabulary that each `tokenizer.type` stands for when no file is given.
_PUBLISHED_VOCABULARIES = {
    "GPT2BPETokenizer": "openai-community/gpt2",
    "megatron-gpt-345m": "openai-community/gpt2",
}
_NEEDS_MCORE = "NeMo applies it only with mcore_gpt. Set that to true, or remove this key"


def translate_architecture(model: TrackedConfig, *, has_fused_gelu: bool) -> None:
    """Translate the biases, the attention, the activation, the norm and the positions.

    `has_fused_gelu` says whether NeMo's fusion of the bias with the activation is on.
    """
    has_bias = model.map("model.bias", "bias", True)
    model.map("model.qkv_bias", "qkv_bias")
    model.map("model.head_dim", "kv_channels")
    model.map("model.kv_heads", "num_query_groups")
    model.map("model.qk_norm", "qk_layernorm")
    model.map("model.tie_embeddings", "share_embeddings_and_output_weights", True)
    activation = _read_activation(model, has_fused_gelu=has_fused_gelu, has_bias=has_bias)
    positions = model.choose("position_embedding_type", _POSITIONS, "learned_absolute")
    model.set(
        {
            "model.family": "gpt",
            "model.activation": activation,
            "model.norm": model.choose("normalization", _NORMS, "layernorm"),
            "model.positions": positions,
        }
    )
    if positions == "rope":
        _translate_rope(model)
    _translate_window(model)
    model.allow_only(
        attention_type="multihead",
        name=(None, "", "te_gpt", "megatron_gpt", "megatron_gpt_full_te_layer_autocast"),
        apply_embedding_scaling=False,
        use_loss_mask=False,
        expert_model_parallel_size=1,
    )
    # Any of these that is still unread belongs to an option that is off: RoPE, scaling or experts.
    model.ignore(
        NO_EFFECT,
        "rotary_base rotary_percentage rotary_interleaved seq_len_interpolation_factor "
        "scale_positional_embedding scale_factor low_freq_factor high_freq_factor old_context_len "
        "moe_*",
    )
    model.ignore("it does not change the model's output", "mcore_gpt")
    # With either key, NeMo stores a norm's weight less 1, which matters when weights are loaded.
    is_zero_centered = bool(model.get("layernorm_zero_centered_gamma"))
    is_layernorm1p = str(model.peek("normalization")).lower() == "layernorm1p"
    model.set({"train.init_zero_centered": is_zero_centered or is_layernorm1p})
    if (is_zero_centered or is_layernorm1p) and model.peek("do_layer_norm_weight_decay"):
        model.note(
            "Approximated: NeMo stores this norm's gain less 1, and so decays it toward 1. "
            "megalm decays it toward 0"
        )


def _read_activation(model: TrackedConfig, *, has_fused_gelu: bool, has_bias: bool) -> str:
    """Return the value of `model.activation`. NeMo's fused and OpenAI GELUs are the tanh form.

    GeGLU in that form is refused.
    """
    activation = model.choose("activation", _ACTIVATIONS, "gelu")
    is_openai_gelu = model.get("openai_gelu", kind=bool)
    if activation == "gelu" and (is_openai_gelu or (has_fused_gelu and has_bias)):
        return "gelu_tanh"
    if activation == "geglu" and (is_openai_gelu or has_fused_gelu):
        why = (
            "megalm's GeGLU has the exact GELU, which NeMo's has only with "
            "bias_activation_fusion and openai_gelu set to false"
        )
        model.refuse("activation", why)
    return activation


def _translate_window(model: TrackedConfig) -> None:
    """Translate the sliding window. `mcore_customization_config` overrides the model's own key."""
    key = "window_size"
    if model.get("mcore_customization_config.window_size") is not None:
        model.get(key)  # marks the overridden key as read
        key = "mcore_customization_config.window_size"
    window = model.get(key)
    if window is None:
        return
    is_pair = isinstance(window, list) and [type(side) for side in window] == [int, int]
    if not (is_pair and window[0] >= 0 and window[1] == 0):
        model.refuse(key, "megalm supports only [tokens before, 0]")
    elif not model.get("mcore_gpt"):
        model.refuse(key, _NEEDS_MCORE)
    else:
        model.set({"model.window": window[0] + 1})  # NeMo's leaves out the token itself


def _translate_rope(model: TrackedConfig) -> None:
    """Translate RoPE's base and its scaling, which is Llama 3's or linear."""
    model.map("model.rope_base", "rotary_base", 10_000.0)
    model.allow_only(rotary_percentage=1.0)
    model.map("train.init_rope_interleaved", "rotary_interleaved")
    linear_factor = model.get("seq_len_interpolation_factor", kind=float)
    if model.get("scale_positional_embedding"):
        scaling = {
            "rope_type": "llama3",
            "factor": model.get("scale_factor", 8.0),
            "original_max_position_embeddings": model.get("old_context_len", 8192),
            "low_freq_factor": model.get("low_freq_factor", 1.0),
            "high_freq_factor": model.get("high_freq_factor", 4.0),
        }
        if not model.get("mcore_gpt"):
            model.refuse("scale_positional_embedding", _NEEDS_MCORE)
        model.set({f"model.rope_scaling.{key}": value for key, value in scaling.items()})
        model.allow_only(seq_len_interpolation_factor=None)
    elif linear_factor and model.get("mcore_gpt"):
        model.set(
            {"model.rope_scaling.rope_type": "linear", "model.rope_scaling.factor": linear_factor}
        )
    elif linear_factor:
        model.refuse("seq_len_interpolation_factor", "without mcore_gpt it varies with the length")


def translate_tokenizer(tokenizer: TrackedConfig) -> None:
    """Set `tokenizer.name` to a SentencePiece model, two BPE files or a published tokenizer."""
    library = tokenizer.choose("library", _LIBRARIES, "megatron")
    vocab_file = tokenizer.get("vocab_file", kind=str)
    merge_file = tokenizer.get("merge_file", kind=str)
    if library == "sentencepiece":
        name = tokenizer.get("model", REQUIRED, str)
    elif vocab_file or merge_file:  # either one needs the other
        vocab_file = tokenizer.get("vocab_file", REQUIRED, str)
        merge_file = tokenizer.get("merge_file", REQUIRED, str)
        name = f"bpe:{vocab_file},{merge_file}"
    elif library == "megatron":
        name = tokenizer.choose("type", _PUBLISHED_VOCABULARIES, "GPT2BPETokenizer")
    else:
        name = tokenizer.get("type", REQUIRED, str)
    tokenizer.set({"tokenizer.name": name})
    tokenizer.allow_only(sentencepiece_legacy=False)
    tokenizer.ignore(NO_EFFECT, "type model")


def translate_samples(data: TrackedConfig) -> None:
    """Translate whether the documents in a sample are kept apart, and check the other options.

    NeMo's `reset_attention_mask`, `reset_position_ids` and `eod_mask_loss` must agree, since
    `model.isolate_documents` does all three.
    """
    isolates_documents = data.get("reset_attention_mask", False)
    for key in ("reset_position_ids", "eod_mask_loss"):
        if data.get(key, False) != isolates_documents:
            data.refuse(key, "it must agree with reset_attention_mask", default=False)
    data.set({"model.isolate_documents": isolates_documents})
    data.allow_only(
        no_seqlen_plus_one_input_tokens=False,
        add_fim=False,
        mock_dataset=False,
        shuffle_documents=True,
        data_cache_generation_only=False,
    )
    data.ignore(NO_EFFECT, "fim.*")
    data.ignore(
        "held-out samples are all scored, and none is padded",
        "validation_drop_last pad_samples_to_global_batch_size",
    )
    data.ignore(
        SPEED_ONLY, "exchange_indices_distributed mmap_bin_files num_dataset_builder_threads"
    )


def translate_training(model: TrackedConfig) -> None:
    """Translate context parallelism and the weight decay of norms, which only NeMo's GPT has."""
    model.map("parallel.context", "context_parallel_size")
    model.map("optimizer.decay_all", "do_layer_norm_weight_decay")
