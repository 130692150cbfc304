"""Our tensors in `transformers`' GPT2 (learned positions) and Llama (RoPE)."""

import torch

from megalm.config import GptConfig
from megalm.models.recipes import Naming, Recipe, layer, norm, same, with_zeros_for

_GPT2 = ("ln_1", "q", "k", "v", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
_LLAMA = (
    "input_layernorm",
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    "post_attention_layernorm",
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
)


def naming(shape: GptConfig) -> Naming:
    assert shape.vocab_size
    found = _llama(shape) if shape.positions == "rope" else _gpt2(shape)
    if not shape.tie_embeddings:
        head = same("lm_head.weight", shape.vocab_size, shape.hidden_size)
        found.recipes["output_layer.weight"] = head
    return found


def _llama(shape: GptConfig) -> Naming:
    assert shape.vocab_size
    words = same("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
    recipes = {"embedding.word_embeddings.weight": words}
    for n in range(shape.layers):
        recipes |= layer(f"decoder.layers.{n}", f"model.layers.{n}", _LLAMA, shape)
    recipes |= norm("decoder.final_layernorm", "model.norm", shape.hidden_size)
    absent = "norm.bias" if shape.bias else ".bias"
    return Naming({key: recipe for key, recipe in recipes.items() if not key.endswith(absent)})


def _gpt2(shape: GptConfig) -> Naming:
    """It stores a layer's matrices transposed."""
    assert shape.vocab_size and shape.max_positions
    width, positions = shape.hidden_size, shape.max_positions
    recipes = {
        "embedding.word_embeddings.weight": same("transformer.wte.weight", shape.vocab_size, width),
        "embedding.position_embeddings.weight": same("transformer.wpe.weight", positions, width),
    }
    for n in range(shape.layers):
        theirs = f"transformer.h.{n}"
        for key, recipe in layer(f"decoder.layers.{n}", theirs, _GPT2, shape).items():
            if "linear_qkv" in key:
                recipe = _end_to_end(recipe, f"{theirs}.attn.c_attn.{key.rpartition('.')[2]}")
            recipes[key] = recipe.transposed()
    recipes |= norm("decoder.final_layernorm", "transformer.ln_f", width)
    return with_zeros_for(
        lambda key: not shape.bias and ".linear_" in key and key.endswith(".bias"), recipes
    )


def _end_to_end(qkv: Recipe, name: str) -> Recipe:
    rows, *columns = next(iter(qkv.shapes.values()))
    return Recipe(
        {name: (3 * rows, *columns)},
        lambda theirs: qkv.join(*theirs.chunk(3)),
        lambda ours: [torch.cat(list(qkv.split(ours)))],
    )
