"""A whole model, loaded from a checkpoint of any layout."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalm.checkpoint.weights import Weights, find_weights
from megalm.config import BltConfig
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.family.base import PaddedInputs
from megalm.inference.whole import whole_model
from megalm.models.blt.patching.online import OnlinePatcher
from megalm.models.blt.patching.patcher import Patcher
from megalm.models.blt.patching.rules import ends_of
from megalm.parallel.groups import solitary
from megalm.runtime.devices import current_device


class LoadedModel:
    """In fp32, on the GPU if there is one. Only `logits` and `config` are public."""

    def __init__(self, weights: Weights, cutter: OnlinePatcher | None) -> None:
        self.weights, self.config, self.cutter = weights, weights.config, cutter
        self.module = whole_model(weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.weights.tokenizer()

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

        A BLT patches each row as its training data was patched, unless `patch_lengths` gives
        [batch, patches] lengths. These begin with 1, and cover at least the row's real tokens.
        """
        given = _integers(input_ids, "input_ids", "length")
        ids = given.to(current_device(), torch.long)
        mask = _like(ids, attention_mask, "attention_mask")
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
        vocab_size = self.module.vocab_size
        logits = torch.zeros(*ids.shape, vocab_size, device=ids.device)
        if real.any():
            if ids[real].min() < 0 or ids[real].max() >= vocab_size:
                raise UserError(f"input_ids go beyond the vocabulary of {vocab_size}.")
            types = _like(ids, token_type_ids, "token_type_ids")
            inputs = PaddedInputs(ids, real, types, self._patch_ends(ids, real, patch_lengths))
            with solitary():
                logits[real] = self.module.logits(inputs)
        return logits.to(given.device)

    def _patch_ends(self, ids: Tensor, real: Tensor, patch_lengths: Any) -> Tensor | None:
        if self.cutter is None:
            if patch_lengths is not None:
                raise UserError(f"A {self.config.model.family} model takes no patch_lengths.")
            return None
        rows = [row[kept].numpy() for row, kept in zip(ids.cpu(), real.cpu(), strict=True)]
        if patch_lengths is None:
            ends = [self.cutter.ends(row) for row in rows if len(row)]
        else:
            lengths = _integers(patch_lengths, "patch_lengths", "patches").cpu().numpy()
            if len(lengths) != len(rows):
                raise UserError(
                    f"patch_lengths has {len(lengths)} rows; input_ids has {len(rows)}."
                )
            ends = [_given_ends(lengths[n], len(row), n) for n, row in enumerate(rows) if len(row)]
        for row in ends:
            row[0] = True  # as in training, where the first token must have a patch to read
        result = torch.zeros_like(real)
        result[real] = torch.from_numpy(np.concatenate(ends)).to(real.device)
        return result


def load_model(path: Path, entropy_model: Path | None = None) -> LoadedModel:
    weights = find_weights(path)
    return LoadedModel(weights, cutter_of(weights, str(path), entropy_model))


def cutter_of(weights: Weights, name: str, entropy_model: Path | None) -> OnlinePatcher | None:
    """None for a model without patches."""
    model_config, cutter = weights.config.model, None
    if isinstance(model_config, BltConfig):
        patcher = weights.patcher() or Patcher(model_config.patching)
        folder = entropy_model or patcher.model_folder
        cutter = OnlinePatcher(replace(patcher, model_folder=folder and folder.absolute()), name)
    if entropy_model and (cutter is None or cutter.patcher.rule.mode != "entropy"):
        raise UserError(f"{name} is not patched by entropy, so it has no use for --entropy-model.")
    return cutter


def _given_ends(lengths: np.ndarray, tokens: int, row: int) -> np.ndarray:
    lengths = np.trim_zeros(lengths, "b")
    if not len(lengths) or lengths[0] != 1 or lengths.min() < 1:
        raise UserError(
            f"Row {row} of patch_lengths must begin with 1, as the first token is a patch of its "
            "own, and have no empty patch before its end."
        )
    if lengths.sum() < tokens:
        raise UserError(f"Row {row} of patch_lengths covers {lengths.sum()} of {tokens} tokens.")
    return ends_of(lengths, tokens)


def _integers(values: Any, name: str, columns: str) -> Tensor:
    expected = f"{name} must be integers of shape [batch, {columns}]"
    try:
        tensor = torch.as_tensor(values)
    except (ValueError, TypeError) as error:
        raise UserError(f"{expected} ({error}).") from None
    if tensor.ndim != 2 or tensor.is_floating_point():
        raise UserError(f"{expected}; got {tensor.dtype} of {list(tensor.shape)}.")
    return tensor


def _like(ids: Tensor, values: Any, name: str) -> Tensor | None:
    if values is None:
        return None
    tensor = torch.as_tensor(values).to(ids)
    if tensor.shape != ids.shape:
        raise UserError(f"{name} is {list(tensor.shape)}, and input_ids {list(ids.shape)}.")
    return tensor
