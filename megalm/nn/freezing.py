"""Freezing all weights of a stage but the word embeddings and the output layer, for `train.only`.

A frozen parameter does not require a gradient. Megatron's layers, Transformer Engine's and the
fused layer all read that mark in each pass, and then skip the product for the weight's gradient.
DDP and the optimizer are built before anything is frozen, so a later phase can release the weights.
"""

from torch.nn import Module

from megalm.nn.stack import VOCABULARY_KEYS


def set_frozen(model: Module, is_frozen: bool) -> None:
    """Freeze or release every parameter of a stage that is not in `VOCABULARY_KEYS`."""
    for name, parameter in model.named_parameters():
        if name not in VOCABULARY_KEYS:
            parameter.requires_grad_(not is_frozen)
