"""Our tensors in `transformers`' GPT2 (learned positions) and Llama (RoPE)."""

import torch

from megalm.config import GptConfig
from megalm.family.adapter import StateDictAdapter, TensorMapping, layer, norm, same, with_zeros_for

_GPT2 = ("ln_1", "q", "k", "v", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
_LLAMA = (
    "input_layernorm",
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    "post_attention_layernorm",
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
)


def adapter(config: GptConfig) -> StateDictAdapter:
    assert config.vocab_size
    found = _llama(config) if config.positions == "rope" else _gpt2(config)
    if not config.tie_embeddings:
        head = same("lm_head.weight", config.vocab_size, config.hidden_size)
        found.mappings["output_layer.weight"] = head
    return found


def _llama(config: GptConfig) -> StateDictAdapter:
    assert config.vocab_size
    words = same("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
    mappings = {"embedding.word_embeddings.weight": words}
    for n in range(config.layers):
        mappings |= layer(f"decoder.layers.{n}", f"model.layers.{n}", _LLAMA, config)
    mappings |= norm("decoder.final_layernorm", "model.norm", config.hidden_size)
    absent = "norm.bias" if config.bias else ".bias"
    return StateDictAdapter(
        {key: mapping for key, mapping in mappings.items() if not key.endswith(absent)}
    )


def _gpt2(config: GptConfig) -> StateDictAdapter:
    """It stores a layer's matrices transposed."""
    assert config.vocab_size and config.max_positions
    width, positions = config.hidden_size, config.max_positions
    mappings = {
        "embedding.word_embeddings.weight": same(
            "transformer.wte.weight", config.vocab_size, width
        ),
        "embedding.position_embeddings.weight": same("transformer.wpe.weight", positions, width),
    }
    for n in range(config.layers):
        theirs = f"transformer.h.{n}"
        for key, mapping in layer(f"decoder.layers.{n}", theirs, _GPT2, config).items():
            if "linear_qkv" in key:
                mapping = _end_to_end(mapping, f"{theirs}.attn.c_attn.{key.rpartition('.')[2]}")
            mappings[key] = mapping.transposed()
    mappings |= norm("decoder.final_layernorm", "transformer.ln_f", width)
    return with_zeros_for(
        lambda key: not config.bias and ".linear_" in key and key.endswith(".bias"), mappings
    )


def _end_to_end(qkv: TensorMapping, name: str) -> TensorMapping:
    rows, *columns = next(iter(qkv.shapes.values()))
    return TensorMapping(
        {name: (3 * rows, *columns)},
        lambda theirs: qkv.join(*theirs.chunk(3)),
        lambda ours: [torch.cat(list(qkv.split(ours)))],
    )
