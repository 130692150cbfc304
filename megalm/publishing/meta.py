"""A BLT, or an entropy model, in the hub form of Meta's code: its names, and its `args`."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megalm.checkpoint.weights import Weights
from megalm.config import BltConfig, GptConfig, TransformerShape
from megalm.config.blt import BYTE_IDS, ENTROPY_CONTEXT
from megalm.config.shape import rounded_up
from megalm.data.patches.patcher import MODEL_FOLDER
from megalm.data.tokenizer import ByteTokenizer
from megalm.dialects.blt_model import config_of_weights
from megalm.dialects.hf_writing import patching_settings, unlike_metas_entropy_model
from megalm.errors import UserError
from megalm.inference.cutter import Cutter
from megalm.inference.entropy import context_of
from megalm.models.blt.meta_names import recipes
from megalm.models.recipes import Naming, Recipe, Shapes
from megalm.publishing.bundle import Bundle

_ALWAYS = {
    "use_rope": True,
    "cross_attn_encoder": True,
    "cross_attn_decoder": True,
    "cross_attn_init_by_pooling": True,
    "use_local_encoder_transformer": True,
    "downsampling_by_pooling": "max",
}


def bundle_of(weights: Weights, cutter: Cutter | None) -> Bundle:
    shape = weights.config.model
    if isinstance(shape, GptConfig) and isinstance(weights.tokenizer(), ByteTokenizer):
        return _entropy_model(weights, shape)
    if not isinstance(shape, BltConfig):
        raise UserError("Meta's format holds only a BLT, or a GPT over bytes as its entropy model.")
    assert cutter is not None
    patching = {k: v for k, v in patching_settings(cutter.patcher.rule).items() if v is not None}
    arguments = _byte_latent(shape, weights.config.data.seq_length) | patching
    bundle = _bundle(weights, arguments, [shape, shape.encoder])
    if cutter.patcher.rule.mode == "entropy" and cutter.patcher.model_folder is None:
        bundle.differences.append("The entropy model is not included.")
    elif judge := cutter.entropy_model:
        inner = bundle_of(judge.weights, None)
        bundle.subfolders[MODEL_FOLDER] = inner.write
        bundle.differences.extend(f"In `{MODEL_FOLDER}/`: {line}" for line in inner.differences)
    return bundle


def _byte_latent(shape: BltConfig, patches: int) -> dict[str, Any]:
    local = shape.local
    assert shape.vocab_size
    return _ALWAYS | {
        "n_layers_global": shape.layers,
        "dim_global": shape.hidden_size,
        "n_heads_global": shape.heads,
        "n_kv_heads_global": shape.key_value_heads,
        "dim_local_encoder": local.hidden_size,
        "dim_local_decoder": local.hidden_size,
        "n_layers_local_encoder": local.encoder_layers,
        "n_layers_local_decoder": local.decoder_layers,
        "n_heads_local_encoder": local.heads,
        "n_heads_local_decoder": shape.decoder.heads,
        "n_kv_heads": local.kv_heads,
        "local_attention_window_len": local.window,
        "cross_attn_k": shape.cross.slots,
        "cross_attn_nheads": shape.cross_heads,
        "cross_attn_all_layers_encoder": shape.cross.every_encoder_layer,
        "cross_attn_all_layers_decoder": shape.cross.every_decoder_layer,
        "encoder_hash_byte_group_size": list(shape.ngrams.sizes) or None,
        "encoder_hash_byte_group_vocab": shape.ngrams.rows,
        "encoder_hash_byte_group_nb_functions": shape.ngrams.functions,
        "attn_bias_type": "block_causal" if shape.isolate_documents else "causal",
        "vocab_size": BYTE_IDS,
        "pm_size": shape.vocab_size - BYTE_IDS,
        "max_seqlen": patches,
        "max_length": patches,
        "max_encoder_seq_length": shape.row_bytes,
        "rope_theta": shape.rope_base,
    }


def _entropy_model(weights: Weights, shape: GptConfig) -> Bundle:
    if unlike := unlike_metas_entropy_model(shape):
        raise UserError(f"Meta's code cannot express this entropy model: {unlike}.")
    context = context_of(weights.config)
    arguments = {
        "dim": shape.hidden_size,
        "n_layers": shape.layers,
        "n_heads": shape.heads,
        "n_kv_heads": shape.key_value_heads,
        "sliding_window": shape.window or context,
        "attn_bias_type": "local_block_causal",
        "weight_tying": shape.tie_embeddings,
        "vocab_size": shape.vocab_size,
        "max_seqlen": ENTROPY_CONTEXT,
        "rope_theta": shape.rope_base,
    }
    bundle = _bundle(weights, arguments, [shape])
    if context != ENTROPY_CONTEXT:
        bundle.differences.append(
            f"The entropy model read {context:,} bytes at a time, and Meta's patcher gives it "
            f"{ENTROPY_CONTEXT:,}, so a longer text is patched otherwise."
        )
    return bundle


def _bundle(
    weights: Weights, arguments: dict[str, Any], stacks: Sequence[TransformerShape]
) -> Bundle:
    """One rule there gives all FFN sizes. Where none gives ours, zeros widen them to its sizes."""
    shape = weights.config.model
    arguments |= {"norm_eps": shape.norm_eps, "eos_id": ByteTokenizer.EOS, **_ffn_rule(stacks)}
    ours, theirs = recipes(shape), recipes(config_of_weights({"args": arguments}, "args").model)
    naming = Naming({key: _widened(ours[key], theirs[key].shapes) for key in ours})
    bundle = Bundle({"args": arguments}, [(weights, naming)])
    if naming.shapes != Naming(ours).shapes:
        bundle.differences.append(
            "Zeros widen some FFNs to sizes that Meta's settings can give. No output changes."
        )
    return bundle


def _ffn_rule(stacks: Sequence[TransformerShape]) -> dict[str, Any]:
    usual = [8 * stack.hidden_size // 3 for stack in stacks]
    widths, scale = [stack.ffn_width for stack in stacks], stacks[0].ffn_scale
    common = math.gcd(*widths)
    for multiple in (n for n in (256, *range(common, 0, -1)) if common % n == 0):
        if [rounded_up(int(scale * size), multiple) for size in usual] == widths:
            return {"ffn_dim_multiplier": scale, "multiple_of": multiple}
    scale = max((width + 0.5) / size for width, size in zip(widths, usual, strict=True))
    return {"ffn_dim_multiplier": scale, "multiple_of": 1}


def _widened(recipe: Recipe, shapes: Shapes) -> Recipe:
    def padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if tensor.shape == shape:
            return tensor
        return F.pad(tensor, (0, shape[1] - tensor.shape[1], 0, shape[0] - tensor.shape[0]))

    return Recipe(shapes, split=lambda ours: list(map(padded, recipe.split(ours), shapes.values())))
