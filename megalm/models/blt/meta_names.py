"""Our tensors as Meta's BLT code names them, for a BLT and for its entropy model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megalm.config import BltConfig, GptConfig, TransformerShape


@dataclass(frozen=True)
class Recipe:
    """One of our tensors, from some of theirs."""

    shapes: Mapping[str, tuple[int, ...]]  # by their names
    join: Callable[..., Tensor] = lambda only: only

    def make(self, theirs: Mapping[str, Tensor]) -> Tensor:
        return self.join(*(theirs[name] for name in self.shapes))


def recipes(shape: TransformerShape) -> dict[str, Recipe]:
    """By our checkpoint keys."""
    assert isinstance(shape, BltConfig | GptConfig)
    modules = _blt(shape) if isinstance(shape, BltConfig) else _entropy_model(shape)
    return {f"{module}.weight": recipe for module, recipe in modules.items()}


def _blt(shape: BltConfig) -> dict[str, Recipe]:
    assert shape.vocab_size
    vocabulary, width, wide = shape.vocab_size, shape.local.hidden_size, shape.hidden_size
    slots = shape.slot_width
    table = {
        "embedding": _same("local_encoder.tok_embeddings", vocabulary, width),
        "pool_projection": _same("local_encoder.patch_embedding_projection", slots, width),
        "slot_projection": _same("local_decoder.patch_embedding_projection", slots, wide),
        "final_norm": _same("local_decoder.norm", width),
        "output_layer": _same("local_decoder.output", vocabulary, width),
    }
    if shape.global_projection_weights:
        name = "global_transformer.token_embedding_projection"
        table["global_projection"] = _same(name, wide, slots)
    for n in range(shape.ngrams.tables):
        table[f"ngrams.{n}"] = _same(f"encoder_hash_tok_embedding.{n}", shape.ngrams.rows, width)
    for n in range(shape.layers):
        table |= _layer(f"global_stack.layers.{n}", f"global_transformer.layers.{n}", shape)
    for side, stack, crosses in (
        ("encoder", shape.encoder, shape.encoder_crosses),
        ("decoder", shape.decoder, shape.decoder_crosses),
    ):
        for n in range(stack.layers):
            table |= _layer(f"{side}_{n}.layers.0", f"local_{side}.layers.{n}", stack)
        for n in range(crosses):
            theirs = f"local_{side}.cross_attn_layers.{n}"
            table |= _cross(f"{side}_cross_{n}", theirs, width, shape.cross_heads)
    return table


def _entropy_model(shape: GptConfig) -> dict[str, Recipe]:
    assert shape.vocab_size
    size = shape.vocab_size, shape.hidden_size
    table = {
        "embedding.word_embeddings": _same("tok_embeddings", *size),
        "decoder.final_layernorm": _same("norm", shape.hidden_size),
    }
    if not shape.tie_embeddings:
        table["output_layer"] = _same("output", *size)
    for n in range(shape.layers):
        table |= _layer(f"decoder.layers.{n}", f"layers.{n}", shape, rope_in_halves=True)
    return table


def _layer(
    ours: str, theirs: str, stack: TransformerShape, rope_in_halves: bool = False
) -> dict[str, Recipe]:
    width, ffn, groups = stack.hidden_size, stack.ffn_width, stack.key_value_heads
    kv_width = groups * stack.head_size

    def qkv(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if rope_in_halves:  # Meta turns neighbouring channels together, and our GPT the two halves
            q, k = (x.unflatten(0, (-1, stack.head_size // 2, 2)).transpose(1, 2) for x in (q, k))
        return _by_group(groups, q.reshape(-1, width), k.reshape(-1, width), v)

    rows = {"q": width, "k": kv_width, "v": kv_width}
    attention = {f"{theirs}.attention.w{x}.weight": (size, width) for x, size in rows.items()}
    gate_and_value = {f"{theirs}.feed_forward.w{x}.weight": (ffn, width) for x in (1, 3)}
    return {
        f"{ours}.input_layernorm": _same(f"{theirs}.attention_norm", width),
        f"{ours}.self_attention.linear_qkv": Recipe(attention, qkv),
        f"{ours}.self_attention.linear_proj": _same(f"{theirs}.attention.wo", width, width),
        f"{ours}.pre_mlp_layernorm": _same(f"{theirs}.ffn_norm", width),
        f"{ours}.mlp.linear_fc1": Recipe(gate_and_value, partial(_by_group, 1)),
        f"{ours}.mlp.linear_fc2": _same(f"{theirs}.feed_forward.w2", width, ffn),
    }


def _cross(ours: str, theirs: str, width: int, heads: int) -> dict[str, Recipe]:
    key_and_value = {f"{theirs}.w{x}.weight": (width, width) for x in "kv"}
    return {
        f"{ours}.norm_q": _same(f"{theirs}.cross_attn_norm_q", width),
        f"{ours}.norm_kv": _same(f"{theirs}.cross_attn_norm_kv", width),
        f"{ours}.linear_q": _same(f"{theirs}.wq", width, width),
        f"{ours}.linear_kv": Recipe(key_and_value, partial(_by_group, heads)),
        f"{ours}.linear_proj": _same(f"{theirs}.wo", width, width),
    }


def _same(module: str, *shape: int) -> Recipe:
    return Recipe({f"{module}.weight": shape})


def _by_group(groups: int, *matrices: Tensor) -> Tensor:
    """Megatron's order: for each group of heads, its rows of each matrix."""
    return torch.cat([x.unflatten(0, (groups, -1)) for x in matrices], dim=1).flatten(0, 1)
