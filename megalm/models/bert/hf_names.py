"""Our tensors in `transformers`' Bert (post-norm) and MegatronBert (pre-norm)."""

from megalm.config import BertConfig
from megalm.dialects.hf_writing import ADDED_TOKEN_TYPES
from megalm.models.recipes import Naming, Recipe, layer, linear, norm, same, with_zeros_for

_ATTENTION = (*(f"attention.self.{x}" for x in ("query", "key", "value")), "attention.output.dense")
_MLP = ("intermediate.dense", "output.dense")
_LAYERS = {
    "pre": ("attention.ln", *_ATTENTION, "ln", *_MLP),
    "post": ("attention.output.LayerNorm", *_ATTENTION, "output.LayerNorm", *_MLP),
}


def naming(shape: BertConfig) -> Naming:
    assert shape.vocab_size and shape.max_positions
    width, vocabulary = shape.hidden_size, shape.vocab_size
    recipes = {
        f"embedding.{ours}_embeddings.weight": same(
            f"bert.embeddings.{theirs}_embeddings.weight", rows, width
        )
        for ours, theirs, rows in (
            ("word", "word", vocabulary),
            ("position", "position", shape.max_positions),
            ("tokentype", "token_type", shape.token_types or ADDED_TOKEN_TYPES),
        )
    }
    modules = _LAYERS[shape.norm_position]
    for n in range(shape.layers):
        recipes |= layer(f"decoder.layers.{n}", f"bert.encoder.layer.{n}", modules, shape)
    if shape.norm_position == "post":
        recipes |= norm("embedding_norm", "bert.embeddings.LayerNorm", width)
    else:
        recipes |= norm("decoder.final_layernorm", "bert.encoder.ln", width)
    if shape.sentence_order:
        recipes |= linear("pooler", {"bert.pooler.dense": width}, width)
        recipes |= linear("order_head", {"cls.seq_relationship": 2}, width)
    recipes |= linear("head_dense", {"cls.predictions.transform.dense": width}, width)
    recipes |= norm("head_norm", "cls.predictions.transform.LayerNorm", width)
    recipes["output_layer.bias"] = same("cls.predictions.bias", vocabulary)
    if not shape.tie_embeddings:  # which there also unties the two names of the bias
        recipes["output_layer.weight"] = same("cls.predictions.decoder.weight", vocabulary, width)
        both = {f"cls.predictions.{name}": (vocabulary,) for name in ("decoder.bias", "bias")}
        recipes["output_layer.bias"] = Recipe(both, lambda used, _: used, lambda ours: [ours, ours])
    lacking = {
        "embedding.tokentype_embeddings.weight": not shape.token_types,
        "output_layer.bias": not shape.output_bias,
    }
    return with_zeros_for(lambda key: lacking.get(key, False), recipes)
