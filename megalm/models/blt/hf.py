"""Our tensors in `transformers`' Blt, which are Meta's renamed."""

import re
from functools import partial
from operator import itemgetter

from megalm.config import BltConfig, GptConfig
from megalm.family.adapter import StateDictAdapter, TensorMapping
from megalm.models.blt import meta_names

PATCHER = "model.patcher."
_TABLES = "model.encoder_hash_tok_embedding.weight"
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


def adapter(config: BltConfig) -> StateDictAdapter:
    """The n-gram tables lie there end to end, in one tensor."""
    mappings = _renamed(meta_names.mappings(config), "model.")
    rows, tables = config.ngrams.rows, config.ngrams.tables
    stacked = {_TABLES: (tables * rows, config.local.hidden_size)}
    for n in range(tables):
        mappings[f"ngrams.{n}.weight"] = TensorMapping(
            stacked, itemgetter(slice(n * rows, (n + 1) * rows))
        )
    return StateDictAdapter(mappings)


def patcher_adapter(config: GptConfig) -> StateDictAdapter:
    """Of the entropy model inside it, whose head is never tied."""
    mappings = _renamed(meta_names.mappings(config), PATCHER)
    if config.tie_embeddings:
        ((name, size),) = mappings[key := "embedding.word_embeddings.weight"].shapes.items()
        both = dict.fromkeys((name, f"{PATCHER}lm_head.weight"), size)
        mappings[key] = TensorMapping(both, lambda first, _: first, lambda ours: [ours, ours])
    return StateDictAdapter(mappings)


def _renamed(mappings: dict[str, TensorMapping], prefix: str) -> dict[str, TensorMapping]:
    return {key: mapping.renamed(partial(_their_name, prefix)) for key, mapping in mappings.items()}


def _their_name(prefix: str, metas: str) -> str:
    name = prefix + metas
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
