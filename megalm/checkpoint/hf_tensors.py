"""The tensors of a `transformers` folder, under today's names and less those of no use here."""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from megalm.config import BertConfig, BltConfig, GptConfig, ModelConfig, StackConfig
from megalm.errors import UserError
from megalm.family.adapter import StateDictAdapter
from megalm.models.bert import hf_names as bert
from megalm.models.blt import hf as blt
from megalm.models.gpt import hf_names as gpt

log = logging.getLogger(__name__)

HEADS = ("pooler.", "order_head.", "head_", "output_layer.")  # ours, which a start may go without
_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
_BUFFERS = r".*(position_ids|token_type_ids|\.attn\.(masked_)?bias|inv_freq)"
_LANGUAGE_HEADS = ("cls.predictions.", "lm_head.")
_OPTIONAL_PARTS = {"pooler", "patcher"}  # of a base
_TIED = ("lm_head.weight", "cls.predictions.decoder.weight")
_BIASES = ("cls.predictions.decoder.bias", "cls.predictions.bias")


def naming_of(config: ModelConfig) -> StateDictAdapter:
    if isinstance(config, BertConfig):
        return bert.adapter(config)
    if isinstance(config, GptConfig):
        return gpt.adapter(config)
    assert isinstance(config, BltConfig)
    return blt.adapter(config)


def modernised(stored: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """A model that was saved without its head also lacks the prefix of its base. Of two tied
    tensors, either may be the one that was saved."""
    adapter = naming_of(config)
    base = _base_of(adapter)
    parts = {name.split(".")[1] for name in adapter.shapes if name.startswith(base)}
    tensors = {}
    for name, tensor in stored.items():
        for old, new in _OLD_NAMES.items():
            name = re.sub(old, new, name)
        if not re.fullmatch(_BUFFERS, name):
            is_bare = name.partition(".")[0] in parts | _OPTIONAL_PARTS
            tensors[base + name if is_bare else name] = tensor
    if isinstance(config, StackConfig) and config.tie_embeddings:
        for name in tensors.keys() & _TIED:
            tensors.setdefault(_words_of(adapter), tensors[name])
    if used := next((name for name in _BIASES if name in tensors), None):
        tensors |= dict.fromkeys(_BIASES, tensors[used])
    return tensors


def with_heads(
    config: ModelConfig, tensors: dict[str, Tensor], like: ModelConfig | None
) -> ModelConfig:
    """The optional parts that the weights have, or that the model `like` has or goes without."""
    if like is not None and type(like) is not type(config):
        return config
    changes: dict[str, object] = {}
    if isinstance(config, BertConfig):
        has_order = config.sentence_order and "cls.seq_relationship.weight" in tensors
        changes["sentence_order"] = has_order
    if isinstance(like, BertConfig):
        changes = {"sentence_order": like.sentence_order, "output_bias": like.output_bias}
        changes |= {} if like.token_types else {"token_types": 0}
    if isinstance(like, GptConfig) and not like.bias and like.positions == "learned":
        changes["bias"] = False
    if isinstance(config, StackConfig) and config.tie_embeddings:
        words = tensors.get(_words_of(naming_of(config)))
        outputs = (tensors[name] for name in tensors.keys() & _TIED)
        if words is not None and not all(x is words or torch.equal(x, words) for x in outputs):
            if isinstance(like, StackConfig) and like.tie_embeddings:
                raise UserError(
                    "train.init_from has an output layer of its own, though its config.json ties "
                    "that to the embeddings. Set model.tie_embeddings=false."
                )
            changes["tie_embeddings"] = False
    return config.model_copy(update=changes)


def used_by(
    adapter: StateDictAdapter, config: ModelConfig, tensors: dict[str, Tensor], folder: Path
) -> dict[str, Tensor]:
    kept, wanted = dict(tensors), adapter.shapes
    if isinstance(config, StackConfig) and config.tie_embeddings:
        for name in (*_TIED, _BIASES[0]):
            kept.pop(name, None)
    needed = (_base_of(adapter), *_LANGUAGE_HEADS)
    others = (name for name in kept if not name.startswith(needed) or ".pooler." in name)
    if unused := [name for name in others if name not in wanted]:
        log.info("Not used from %s: %s", folder, ", ".join(unused))
    for name in adapter.zeros:
        if name in kept and kept.pop(name).any():
            raise UserError(
                f"{folder} has learnt {name}, which this config leaves out. Do not turn off "
                "model.bias, model.output_bias or model.token_types."
            )
    return {n: x for n, x in kept.items() if n not in unused and not n.startswith(blt.PATCHER)}


def _base_of(adapter: StateDictAdapter) -> str:
    return next(iter(adapter.shapes)).partition(".")[0] + "."


def _words_of(adapter: StateDictAdapter) -> str:
    (name,) = adapter.mappings["embedding.word_embeddings.weight"].shapes
    return name
