"""Our tensors in `transformers`' Bert (post-norm) and MegatronBert (pre-norm)."""

from megalm.config import BertConfig
from megalm.dialects.hf_writing import ADDED_TOKEN_TYPES
from megalm.family.adapter import (
    StateDictAdapter,
    TensorMapping,
    layer,
    linear,
    norm,
    same,
    with_zeros_for,
)

_ATTENTION = (*(f"attention.self.{x}" for x in ("query", "key", "value")), "attention.output.dense")
_MLP = ("intermediate.dense", "output.dense")
_LAYERS = {
    "pre": ("attention.ln", *_ATTENTION, "ln", *_MLP),
    "post": ("attention.output.LayerNorm", *_ATTENTION, "output.LayerNorm", *_MLP),
}


def adapter(config: BertConfig) -> StateDictAdapter:
    assert config.vocab_size and config.max_positions
    width, vocabulary = config.hidden_size, config.vocab_size
    mappings = {
        f"embedding.{ours}_embeddings.weight": same(
            f"bert.embeddings.{theirs}_embeddings.weight", rows, width
        )
        for ours, theirs, rows in (
            ("word", "word", vocabulary),
            ("position", "position", config.max_positions),
            ("tokentype", "token_type", config.token_types or ADDED_TOKEN_TYPES),
        )
    }
    modules = _LAYERS[config.norm_position]
    for n in range(config.layers):
        mappings |= layer(f"decoder.layers.{n}", f"bert.encoder.layer.{n}", modules, config)
    if config.norm_position == "post":
        mappings |= norm("embedding_norm", "bert.embeddings.LayerNorm", width)
    else:
        mappings |= norm("decoder.final_layernorm", "bert.encoder.ln", width)
    if config.sentence_order:
        mappings |= linear("pooler", {"bert.pooler.dense": width}, width)
        mappings |= linear("order_head", {"cls.seq_relationship": 2}, width)
    mappings |= linear("head_dense", {"cls.predictions.transform.dense": width}, width)
    mappings |= norm("head_norm", "cls.predictions.transform.LayerNorm", width)
    mappings["output_layer.bias"] = same("cls.predictions.bias", vocabulary)
    if not config.tie_embeddings:  # which there also unties the two names of the bias
        mappings["output_layer.weight"] = same("cls.predictions.decoder.weight", vocabulary, width)
        both = {f"cls.predictions.{name}": (vocabulary,) for name in ("decoder.bias", "bias")}
        mappings["output_layer.bias"] = TensorMapping(
            both, lambda used, _: used, lambda ours: [ours, ours]
        )
    lacking = {
        "embedding.tokentype_embeddings.weight": not config.token_types,
        "output_layer.bias": not config.output_bias,
    }
    return with_zeros_for(lambda key: lacking.get(key, False), mappings)
