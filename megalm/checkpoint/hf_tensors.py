"""The tensors of a `transformers` folder, under today's names and less those of no use here."""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from megalm.config import BertConfig, BltConfig, GptConfig, StackConfig, TransformerShape
from megalm.errors import UserError
from megalm.models.bert import hf_names as bert
from megalm.models.blt import hf_names as blt
from megalm.models.gpt import hf_names as gpt
from megalm.models.recipes import Naming

log = logging.getLogger(__name__)

HEADS = ("pooler.", "order_head.", "head_", "output_layer.")  # ours, which a start may go without
_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
_BUFFERS = r".*(position_ids|token_type_ids|\.attn\.(masked_)?bias|inv_freq)"
_OTHER_HEADS = ("bert.pooler.", "cls.seq_relationship.", "classifier.", "score.", "qa_outputs.")
_OUTSIDE_THE_BASE = ("cls.", "lm_head.", *_OTHER_HEADS)
_TIED = ("lm_head.weight", "cls.predictions.decoder.weight")
_BIASES = ("cls.predictions.decoder.bias", "cls.predictions.bias")


def naming_of(shape: TransformerShape) -> Naming:
    if isinstance(shape, BertConfig):
        return bert.naming(shape)
    if isinstance(shape, GptConfig):
        return gpt.naming(shape)
    assert isinstance(shape, BltConfig)
    return blt.naming(shape)


def modernised(stored: dict[str, Tensor], shape: TransformerShape) -> dict[str, Tensor]:
    """A model that was saved without its head also lacks the prefix of its base."""
    base = next(iter(naming_of(shape).shapes)).partition(".")[0] + "."
    tensors = {}
    for name, tensor in stored.items():
        for old, new in _OLD_NAMES.items():
            name = re.sub(old, new, name)
        if not re.fullmatch(_BUFFERS, name):
            tensors[name if name.startswith((base, *_OUTSIDE_THE_BASE)) else base + name] = tensor
    if used := next((name for name in _BIASES if name in tensors), None):
        tensors |= dict.fromkeys(_BIASES, tensors[used])
    return tensors


def with_heads(
    shape: TransformerShape, tensors: dict[str, Tensor], like: TransformerShape | None
) -> TransformerShape:
    """The optional parts that the weights have, or that the model `like` has or goes without."""
    if like is not None and type(like) is not type(shape):
        return shape
    changes: dict[str, object] = {}
    if isinstance(shape, BertConfig):
        has_order = shape.sentence_order and "cls.seq_relationship.weight" in tensors
        changes["sentence_order"] = has_order
    if isinstance(like, BertConfig):
        changes = {"sentence_order": like.sentence_order, "output_bias": like.output_bias}
        changes |= {} if like.token_types else {"token_types": 0}
    if isinstance(like, GptConfig) and not like.bias and like.positions == "learned":
        changes["bias"] = False
    return shape.model_copy(update=changes)


def used_by(
    naming: Naming, shape: TransformerShape, tensors: dict[str, Tensor], folder: Path
) -> dict[str, Tensor]:
    kept, wanted = dict(tensors), naming.shapes
    if isinstance(shape, StackConfig) and shape.tie_embeddings:
        (words,) = naming.recipes["embedding.word_embeddings.weight"].shapes
        for name in (name for name in _TIED if name in kept and words in kept):
            if not torch.equal(kept.pop(name), kept[words]):
                raise UserError(
                    f"{folder} has an output layer of its own, which its config.json denies. Set "
                    "tie_word_embeddings to false there."
                )
        kept.pop(_BIASES[0], None)
    if unused := [name for name in kept if name.startswith(_OTHER_HEADS) and name not in wanted]:
        log.info("Not used from %s: %s", folder, ", ".join(unused))
    for name in naming.zeros:
        if name in kept and kept.pop(name).any():
            raise UserError(
                f"{folder} has learnt {name}, which this config leaves out. Do not turn off "
                "model.bias, model.output_bias or model.token_types."
            )
    return {n: x for n, x in kept.items() if n not in unused and not n.startswith(blt.PATCHER)}
