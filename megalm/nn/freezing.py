"""Freezing all weights of a stage but the word embeddings and the output layer, for `train.only`.

A frozen parameter does not require a gradient. Megatron's layers, Transformer Engine's and the
fused layer all read that mark in each pass, and then skip the product for the weight's gradient.
DDP and the optimizer are built before anything is frozen, so a later phase can release the weights.
"""

from torch.nn import Module

_VOCABULARY_MODULES = ("embedding.word_embeddings", "output_layer")


def is_vocabulary_tensor(name: str) -> bool:
    """Return whether a parameter's name, or a checkpoint's key, is of a tensor with token rows."""
    return name.rpartition(".")[0] in _VOCABULARY_MODULES


def set_frozen(model: Module, is_frozen: bool) -> None:
    """Freeze or release every parameter of a stage that is no vocabulary tensor."""
    for name, parameter in model.named_parameters():
        if not is_vocabulary_tensor(name):
            parameter.requires_grad_(not is_frozen)
