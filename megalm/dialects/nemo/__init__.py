"""Translates a config of NeMo 1.x's `megatron_bert` or `megatron_gpt`.

The file is a Hydra recipe, with the model under `model`; a Lightning hparams dump, with the model
under `cfg`; or the model's section alone, as in a `.nemo` archive. This module has the model's and
the data's keys that BERT and GPT share, `bert` and `gpt` have the others, and `training` has the
layout, the optimizer and the outputs.

Each key is applied (`map`, `get`, `choose`), declared harmless (`ignore`), approximated with a
remark (`approximate`) or refused (`refuse`, `allow_only`). A key that is named nowhere is refused
as unknown. The defaults in the calls are NeMo's.

`map("model.layers", "num_layers")` copies the file's `num_layers` to `model.layers`. `set` writes
megalm's keys, and `peek` reads a key without counting it as applied. `allow_only(key=value)`
refuses any other value. A refusal does not raise: it is recorded, and the translation goes on.
"""

import re

from megalm.config.tracked import NO_EFFECT, REQUIRED, SPEED_ONLY, TrackedConfig, Tree
from megalm.dialects.nemo import bert, gpt, training

NAME = "nemo"
_BERT_PROBE: Tree = {"bert_binary_head": None}
_GPT_PROBE: Tree = {"position_embedding_type": "rope"}
# A nearly empty config for each form of file, as `read_config.Dialect` describes.
PROBE_TREES: list[Tree] = [
    {"model": _BERT_PROBE},
    {"cfg": _BERT_PROBE},
    _BERT_PROBE,
    {"model": _GPT_PROBE},
    {"cfg": _GPT_PROBE},
    _GPT_PROBE,
]

# A model's section with any of these keys is NeMo's.
_MODEL_KEYS = {
    "encoder_seq_length",
    "tensor_model_parallel_size",
    "bert_binary_head",
    "nemo_version",
}
_SUPPORTED_CLASSES = ("MegatronGPTModel", "MegatronBertModel")
_UNSUPPORTED_RECIPE = re.compile(
    r"(?i)megatron_?(t5|mt5|ul2|bart|retro|nmt|neva|sbert|gemma|falcon|mamba|griffin"
    r"|gpt_?(sft|prompt|embedding))\w*"
)


def matches(tree: Tree) -> bool:
    """Return whether the tree has a key that only NeMo's configs have."""
    model = tree.get(_model_section_name(tree), tree)
    has_model_key = isinstance(model, dict) and not _MODEL_KEYS.isdisjoint(model)
    return has_model_key or "exp_manager" in tree


def translate(file: TrackedConfig, tree: Tree) -> None:
    """Translate the whole file into `file.translation`."""
    model = file.subsection(_model_section_name(tree))
    data = model.subsection("data")
    translate_architecture(file, tree)
    translate_tokenizer(file, tree)
    _translate_data(data, model.get("encoder_seq_length", kind=int))
    training.translate(file, model)
    if _is_gpt(tree):
        gpt.translate_samples(data)
        gpt.translate_training(model)
    else:
        bert.translate_samples(data)
        bert.note_differences(file)


def translate_architecture(file: TrackedConfig, tree: Tree) -> None:
    """Translate the keys that decide what the model computes. Refuse NeMo's other models."""
    model = file.subsection(_model_section_name(tree))
    _refuse_other_models(file, model)
    _translate_transformer(model)
    # The kernel that fuses GELU with a bias computes the tanh form. It is on unless turned off.
    fusions = (model.get("bias_gelu_fusion"), model.get("bias_activation_fusion"))
    has_fused_gelu = False not in fusions
    if _is_gpt(tree):
        gpt.translate_architecture(model, has_fused_gelu=has_fused_gelu)
    else:
        bert.translate_architecture(model, has_fused_gelu=has_fused_gelu)


def translate_tokenizer(file: TrackedConfig, tree: Tree) -> None:
    """Set `tokenizer.name` from the model's `tokenizer` section."""
    check_tokenizer_options(file, tree)
    tokenizer = file.subsection(_model_section_name(tree)).subsection("tokenizer")
    if _is_gpt(tree):
        gpt.translate_tokenizer(tokenizer)
    else:
        bert.translate_tokenizer(tokenizer)


def check_tokenizer_options(file: TrackedConfig, tree: Tree) -> None:
    """Refuse the options under which NeMo's tokenizer gives other ids than its files do."""
    tokenizer = file.subsection(_model_section_name(tree)).subsection("tokenizer")
    tokenizer.allow_only(library=("huggingface", "megatron", "sentencepiece"))
    tokenizer.allow_only(special_tokens=None, additional_special_tokens=None)
    tokenizer.ignore(NO_EFFECT, "use_fast delimiter tokenizer_model")
    tokenizer.ignore(
        "it bears only on conversations, which NeMo's pretraining lacks", "chat_template.*"
    )
    tokenizer.ignore("no remote code is run, and a tokenizer.json needs none", "trust_remote_code")


def _model_section_name(tree: Tree) -> str:
    """Return the section that holds the model's keys, or "" if they are at the top of the file."""
    for name in ("cfg", "model"):
        if isinstance(tree.get(name), dict):
            return name
    return ""


def _is_gpt(tree: Tree) -> bool:
    """Return whether the model is a GPT: its class says so, or nothing says that it is a BERT."""
    model = tree.get(_model_section_name(tree), tree)
    class_path = str(model.get("target")).lower()
    if "gpt" in class_path:
        return True
    has_bert_key = "bert_binary_head" in model or "mcore_bert" in model
    has_bert_name = "bert" in class_path or "bert" in str(tree.get("name")).lower()
    return not (has_bert_key or has_bert_name)


def _refuse_other_models(file: TrackedConfig, model: TrackedConfig) -> None:
    """Refuse a file whose recipe name or model class is that of a model such as T5."""
    class_name = str(model.get("target") or "").rpartition(".")[2]
    if match := _UNSUPPORTED_RECIPE.search(str(file.get("name"))):
        other_model = match[0]
    elif class_name and class_name not in _SUPPORTED_CLASSES:
        other_model = class_name
    else:
        return
    file.translation.refusals.append(
        f"of NeMo's models only megatron_bert and megatron_gpt are read, and this is {other_model}"
    )


def _translate_transformer(model: TrackedConfig) -> None:
    """Translate the sizes, the dropout and the initialisation, which BERT and GPT share."""
    model.map("model.hidden_size", "hidden_size", REQUIRED, int)
    model.map("model.heads", "num_attention_heads", REQUIRED, int)
    model.map("model.layers", "num_layers", REQUIRED)
    model.map("model.ffn_size", "ffn_hidden_size")
    model.map("model.max_positions", "max_position_embeddings")
    model.map("model.vocab_size", "override_vocab_size")
    model.map("model.vocab_multiple", "make_vocab_size_divisible_by", 128)
    model.map("model.norm_eps", "layernorm_epsilon", 1e-5)
    model.map("model.init_std", "init_method_std", 0.02)
    model.map("model.scale_residual_init", "use_scaled_init_method")
    model.map("model.dropout", "hidden_dropout", 0.1)
    model.map("model.attention_dropout", "attention_dropout", 0.1)
    model.map("run.seed", "seed", 1234)
    model.allow_only(
        transformer_block_type="pre_ln",
        ffn_dropout=0,
        apply_residual_connection_post_layernorm=False,
        normalize_attention_scores=True,
        headscale=False,
        num_moe_experts=(None, 1),
    )
    if model.get("drop_layers"):
        model.refuse("drop_layers", "megalm runs every layer")
    if model.get("onnx_safe"):
        model.approximate("onnx_safe", "its near-identical GELU is not used")
    model.ignore(NO_EFFECT, "pre_process post_process megatron_legacy nemo_version")
    model.ignore("it does not change the model's output", "apply_query_key_layer_scaling")


def _translate_data(data: TrackedConfig, encoder_seq_length: int | None) -> None:
    """Translate the sources, their split and the sequence length.

    `data_prefix` is one blend that `splits_string` divides, or a section with one for each split.
    """
    prefixes = data.get("data_prefix")
    split = data.map("data.split", "splits_string")
    if isinstance(prefixes, dict):
        data.map("data.blend", "data_prefix.train")
        data.map("data.validation", "data_prefix.validation")
        data.map("data.test", "data_prefix.test")
        data.set({"data.split": "100,0,0"})
        data.translation.tied_to_blend.append("data.split")  # an override of the blend drops it
    else:
        data.map("data.blend", "data_prefix")
        if split is None:
            data.assume("data.split", "900,50,50", training.AS_IN_STOCK_RECIPE)
    data.map("data.cache_dir", "index_mapping_dir")
    data.map("data.seq_length", "seq_length", encoder_seq_length or REQUIRED)
    data.allow_only(data_impl=("mmap", "infer"), dataloader_type=("single", "cyclic"))
    data.approximate("dataloader_type", "each epoch is shuffled anew")
    data.ignore(SPEED_ONLY, "skip_warmup num_workers")
