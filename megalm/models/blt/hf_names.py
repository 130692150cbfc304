"""Our tensors in `transformers`' Blt, which are Meta's renamed."""

import re
from functools import partial
from operator import itemgetter

from megalm.config import BltConfig, GptConfig
from megalm.models.blt import meta_names
from megalm.models.recipes import Naming, Recipe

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


def naming(shape: BltConfig) -> Naming:
    """The n-gram tables lie there end to end, in one tensor."""
    recipes = _renamed(meta_names.recipes(shape), "model.")
    rows, tables = shape.ngrams.rows, shape.ngrams.tables
    stacked = {_TABLES: (tables * rows, shape.local.hidden_size)}
    for n in range(tables):
        recipes[f"ngrams.{n}.weight"] = Recipe(stacked, itemgetter(slice(n * rows, (n + 1) * rows)))
    return Naming(recipes)


def patcher_naming(shape: GptConfig) -> Naming:
    """Of the entropy model inside it, whose head is never tied."""
    recipes = _renamed(meta_names.recipes(shape), PATCHER)
    if shape.tie_embeddings:
        ((name, size),) = recipes[key := "embedding.word_embeddings.weight"].shapes.items()
        both = dict.fromkeys((name, f"{PATCHER}lm_head.weight"), size)
        recipes[key] = Recipe(both, lambda first, _: first, lambda ours: [ours, ours])
    return Naming(recipes)


def _renamed(recipes: dict[str, Recipe], prefix: str) -> dict[str, Recipe]:
    return {key: recipe.renamed(partial(_their_name, prefix)) for key, recipe in recipes.items()}


def _their_name(prefix: str, metas: str) -> str:
    name = prefix + metas
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
