"""A whole model, loaded from a checkpoint of any layout."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalm.backends.torch import TorchKernels
from megalm.checkpoint import folder
from megalm.checkpoint.tensors import load_weights
from megalm.config import Layout, RunConfig
from megalm.data.tokenizer import Tokenizer
from megalm.errors import UserError
from megalm.models.family import Model, Site
from megalm.models.table import family_of
from megalm.runtime.devices import current_device
from megalm.runtime.groups import solitary, solitary_groups


class LoadedModel:
    """In fp32, on the GPU if there is one. Only `logits` and `config` are public."""

    def __init__(self, model: Model, config: RunConfig, tokenizer: Tokenizer) -> None:
        self._model = model.eval()
        self.config = config
        self.tokenizer = tokenizer

    @torch.no_grad()
    def logits(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        patch_lengths: Any = None,
    ) -> Tensor:
        """[batch, length, vocabulary] without dropout, on the device of `input_ids`.

        The inputs are [batch, length] tensors, arrays or lists. Where `attention_mask` is 0, the
        token is left out and its logits are 0.
        """
        if patch_lengths is not None:
            raise UserError(f"A {self.config.model.family} model takes no patch_lengths.")
        given = torch.as_tensor(input_ids)
        if given.ndim != 2 or given.is_floating_point():
            raise UserError(
                f"input_ids must be integers of shape [batch, length]; got {given.dtype} of "
                f"{list(given.shape)}."
            )
        ids = given.to(current_device(), torch.long)
        mask = _like(ids, attention_mask, "attention_mask")
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
        vocab_size = self._model.vocab_size
        logits = torch.zeros(*ids.shape, vocab_size, device=ids.device)
        if real.any():
            if ids[real].min() < 0 or ids[real].max() >= vocab_size:
                raise UserError(f"input_ids go beyond the vocabulary of {vocab_size}.")
            types = _like(ids, token_type_ids, "token_type_ids")
            with solitary():
                logits[real] = self._model.logits(ids, real, types)
        return logits.to(given.device)


def load_model(path: Path) -> LoadedModel:
    saved = folder.find(path)
    config, tokenizer = saved.config, saved.tokenizer()
    whole = Layout(stage_layers=(config.model.layers,))
    site = Site(solitary_groups(), whole, TorchKernels(use_apex=False), "fp32")
    with solitary():
        model = family_of(config, tokenizer).build(site)
        load_weights(model, saved.tensors)
    return LoadedModel(model, config, tokenizer)


def _like(ids: Tensor, values: Any, name: str) -> Tensor | None:
    if values is None:
        return None
    tensor = torch.as_tensor(values).to(ids)
    if tensor.shape != ids.shape:
        raise UserError(f"{name} is {list(tensor.shape)}, and input_ids {list(ids.shape)}.")
    return tensor
