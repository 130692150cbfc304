"""Translates the keys of NeMo 1.x's `megatron_bert` that its GPT lacks or reads otherwise.

Each `TrackedConfig` is a section of NeMo's file. `map(megalm_key, nemo_key, default)` copies a
value. `get` reads one, `choose` looks it up in a table, and `peek` reads it without counting it as
applied. `set` writes megalm's keys. `ignore(reason, globs)` declares keys harmless if nothing has
read them, and `approximate` tells the user what megalm does in a key's place. `refuse` rejects a
key, and `allow_only(key=value)` any other value of it. Neither raises: the refusals are reported
together at the end. The defaults in the calls are NeMo's.
"""

from megalm.config.tracked import NO_EFFECT, REQUIRED, TrackedConfig

_LIBRARIES = {name: name for name in ("huggingface", "megatron", "sentencepiece")}
_BERT_UNCASED = "google-bert/bert-base-uncased"
_BERT_CASED = "google-bert/bert-base-cased"
# The published vocabulary that each `tokenizer.type` stands for when no file is given.
_PUBLISHED_VOCABULARIES = {
    "BertWordPieceLowerCase": _BERT_UNCASED,
    "BertWordPieceCase": _BERT_CASED,
    "megatron-bert-uncased": _BERT_UNCASED,
    "megatron-bert-cased": _BERT_CASED,
    "megatron-bert-345m-uncased": _BERT_UNCASED,
    "megatron-bert-345m-cased": _BERT_CASED,
}
_MODEL_NAMES = (
    "megatron-bert",
    "megatron-bert-345m",
    "biomegatron-bert-345m",
    "bert-base",
    "bert-large",
    "google-bert/bert-base",
    "google-bert/bert-large",
)
# For each `tokenizer.type`, how NeMo treats case and accents when it is given a vocabulary file.
_CASING = {
    "BertWordPieceLowerCase": "uncased",
    "BertWordPieceCase": "cased",
    **{f"{name}-uncased": "uncased" for name in _MODEL_NAMES},
    **{f"{name}-cased": "cased" for name in _MODEL_NAMES},
}


def translate_architecture(model: TrackedConfig, *, has_fused_gelu: bool) -> None:
    """Translate the sentence-order head and the form of GELU, and refuse any other variant.

    The hidden size and the number of heads must have been translated already.
    """
    hidden_size = model.translation.native["model.hidden_size"]
    heads = model.translation.native["model.heads"]
    has_binary_head = model.map("model.sentence_order", "bert_binary_head", True)
    token_types = 2 if has_binary_head else 0
    is_tanh = model.get("openai_gelu") or has_fused_gelu
    model.set(
        {
            "model.family": "bert",
            "model.token_types": token_types,
            "model.activation": "gelu_tanh" if is_tanh else "gelu",
        }
    )
    model.allow_only(
        kv_channels=(None, hidden_size // max(heads, 1)),
        num_query_groups=(None, heads),
        num_tokentypes=(None, token_types),
        position_embedding_type="learned_absolute",
        normalization="layernorm",
        activation="gelu",
        bias=True,
        share_embeddings_and_output_weights=True,
        add_pooler=True,
        add_lm_head=True,
        skip_head=False,
        context_parallel_size=1,
        expert_model_parallel_size=1,
    )
    model.subsection("mcore_customization_config").allow_only(window_size=None)
    model.ignore("it does not change the model's output", "mcore_bert")


def translate_tokenizer(tokenizer: TrackedConfig) -> None:
    """Set `tokenizer.name` to a SentencePiece model, a vocabulary file or a published tokenizer."""
    library = tokenizer.choose("library", _LIBRARIES, "megatron")
    name = tokenizer.get("type", kind=str)
    vocab_file = tokenizer.get("vocab_file", kind=str)
    sentencepiece_model = tokenizer.get("model", kind=str)
    tokenizer.allow_only(merge_file=None)
    if library == "sentencepiece":
        name = tokenizer.get("model", REQUIRED, str)
    elif sentencepiece_model:
        tokenizer.refuse("model", f"it belongs to sentencepiece, and the library is {library}")
    elif vocab_file:
        name = wordpiece_name(tokenizer, vocab_file)
    elif library == "megatron":
        name = tokenizer.choose("type", _PUBLISHED_VOCABULARIES, "BertWordPieceLowerCase")
    if not name:
        name = tokenizer.get("type", REQUIRED, str)
    tokenizer.set({"tokenizer.name": name})
    tokenizer.ignore(NO_EFFECT, "sentencepiece_legacy")


def wordpiece_name(tokenizer: TrackedConfig, vocab_file: str) -> str:
    """Return the `tokenizer.name` of a vocabulary file, cased or uncased as NeMo's `type` says.

    Without a `type`, the name is the bare file. A `type` that does not tell the casing is refused,
    and the name that is then returned is not valid.
    """
    if tokenizer.get("type", kind=str) is None:
        return vocab_file
    casing = _CASING.get(str(tokenizer.peek("type")))
    if casing is None:
        why = (
            "it does not tell whether text is lower-cased for the vocab_file. Set it to "
            "BertWordPieceLowerCase or BertWordPieceCase"
        )
        tokenizer.refuse("type", why)
    return f"wordpiece-{casing}:{vocab_file}"


def translate_samples(data: TrackedConfig) -> None:
    """Translate the masking, and build samples from sentences as Megatron's BERT dataset does."""
    data.map("model.masking.rate", "masked_lm_prob", 0.15)
    short_share = data.map("model.short_rows", "short_seq_prob", 0.1)
    if short_share:
        data.approximate("short_seq_prob", "which samples are short is drawn once, not each epoch")
    data.set(
        {
            "model.gather_sentences": True,
            "model.overflow": "trim",
            "model.longest_sentence": 512,  # a document with a longer one is skipped
            "model.masking.unit": "ngram",
            "model.masking.within_room": True,  # caps the masked tokens by the trimmed length
        }
    )
    data.ignore(NO_EFFECT, "reset_position_ids reset_attention_mask eod_mask_loss")


def note_differences(file: TrackedConfig) -> None:
    """Tell the user where megalm's BERT deliberately differs from NeMo's."""
    file.note_difference(
        "NeMo's sentence-order loss has transposed logits, a bug that megalm does not reproduce"
    )
    file.note_difference("the MLM head has the same GELU as the layers, so that an export matches")
