"""The `model` keys of each family that `megalm plan` knows, for a given width.

They are those of classes that `transformers` loads: Qwen3, ModernBERT and Blt.
"""

import math
from collections.abc import Callable

from megalm.errors import UserError
from megalm.plan.recipe import rules
from megalm.plan.recipe.choices import Choices

_FALLBACK_HEAD_SIZE = 64
_MAX_HEAD_SIZE = 256  # that the attention kernels take
_QWEN3_LAYER = {
    "activation": "swiglu",
    "norm": "rmsnorm",
    "positions": "rope",
    "bias": False,
    "qk_norm": True,
    "tie_embeddings": False,
    "init": "fan_in",
}
_MODERNBERT_LAYER = {
    "activation": "geglu",
    "positions": "rope",
    "bias": False,
    "norm_bias": False,
    "embedding_norm": True,
    "skip_first_norm": True,
    "token_types": 0,
    "sentence_order": False,
    "dropout": 0.0,
    "attention_dropout": 0.0,
    "init": "fan_in",
}


def _choose_shape(choices: Choices, width: int, largest_head: int) -> int:
    """Set the width, the depth, the heads and the MLP's width, and return the depth."""
    choices.choose("model.hidden_size", width, "the size that suits the run's tokens")
    layers = choices.choose_number("model.layers", rules.layers(width), "12 x (width / 768)^0.72")
    head_size = _head_size(choices, width, largest_head)
    choices.choose("model.heads", max(width // head_size, 1), f"of {head_size} channels")
    choices.choose("model.ffn_size", rules.FFN_FACTOR * width, f"{rules.FFN_FACTOR} x the width")
    return layers


def _head_size(choices: Choices, width: int, largest: int) -> int:
    """Return the size of a head, which is smaller if the user's pins need more heads.

    Raise `UserError` if a pinned width has no usual heads.
    """
    pinned = choices.pinned_number
    if pinned("model.head_dim"):
        return pinned("model.head_dim")
    size = rules.head_size(width, largest)
    if size > _MAX_HEAD_SIZE and not pinned("model.heads"):
        raise UserError(
            f"model.hidden_size ({width}) does not divide into heads of a usual size. Make it a "
            "multiple of 64, or pin model.heads too."
        )
    ranks = (pinned("parallel.tensor") or 1) * (pinned("parallel.context") or 1)
    heads_multiple = math.lcm(math.ceil(ranks), math.ceil(pinned("model.kv_heads") or 1))
    if (width // size) % heads_multiple:
        return rules.head_size(width, _FALLBACK_HEAD_SIZE)
    return size


def _choose_gpt(choices: Choices, width: int, is_molecules: bool) -> None:
    _choose_shape(choices, width, largest_head=128)
    choices.choose_all("model", _QWEN3_LAYER, "Qwen3's layers, with untied embeddings")
    if is_molecules:
        choices.choose("model.isolate_documents", True, "a molecule sees no other")


def _choose_bert(choices: Choices, width: int, is_molecules: bool) -> None:
    _choose_shape(choices, width, largest_head=64)
    choices.choose_all("model", _MODERNBERT_LAYER, "ModernBERT's layers")
    choices.choose("model.masking.unit", "token")
    choices.choose("model.masking.rate", rules.MASKING_RATE, "as in MosaicBERT and ModernBERT")


def _choose_blt(choices: Choices, width: int, is_molecules: bool) -> None:
    """Set a BLT's keys in the proportions of Meta's 1B model."""
    layers = _choose_shape(choices, width, largest_head=128)
    local_width = choices.choose_number(
        "model.local.hidden_size", width // 2, "half the width, as in Meta's 1B model"
    )
    choices.choose("model.local.heads", local_width // rules.head_size(local_width, largest=64))
    choices.choose("model.local.ffn_size", rules.FFN_FACTOR * local_width)
    choices.choose("model.local.decoder_layers", max(round(layers / 3), 1), "a third of the depth")
    choices.choose("model.local.window", rules.byte_window(local_width))
    # Meta's 1B model has 500,000 rows at a local width of 1,024. An odd count spreads the hashes.
    rows = min(local_width**2 // 2, 500_000) + 1
    choices.choose("model.ngrams.rows", rows, "the tables hold about twice the other weights")


def _choose_entropy_model(choices: Choices, width: int, is_molecules: bool) -> None:
    """Set the keys of a GPT over bytes whose layers Meta's code and `transformers`' Blt load."""
    _choose_shape(choices, width, largest_head=64)
    layer = _QWEN3_LAYER | {"qk_norm": False}
    choices.choose_all("model", layer, "the layers of Meta's entropy model")
    choices.choose("model.window", rules.byte_window(width))
    choices.choose("model.isolate_documents", True)


ENTROPY_MODEL = "entropy model"
# For each kind of model, the function that sets its keys but for `model.family`.
ARCHITECTURES: dict[str, Callable[[Choices, int, bool], None]] = {
    "gpt": _choose_gpt,
    "bert": _choose_bert,
    "blt": _choose_blt,
    ENTROPY_MODEL: _choose_entropy_model,
}
