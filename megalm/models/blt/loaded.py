"""A saved BLT, with the patcher that new text needs."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from megalm import hub, run_files
from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.tensor_files import read_tensors
from megalm.config.model import BYTE_TOKENIZER
from megalm.config.tracked import TrackedConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.data.tokenizers.framing import Framing
from megalm.errors import UserError
from megalm.family.hf_config import imported_config, read_settings
from megalm.inference.model import (
    Continuation,
    LoadedModel,
    as_integer_matrix,
    entropy_model_refusal,
)
from megalm.models.blt.config import BltConfig
from megalm.models.blt.continuation import IncrementalBlt
from megalm.models.blt.hf import PATCHER, HfBlt, HfPatcher
from megalm.models.blt.model import Blt
from megalm.models.blt.patching import store
from megalm.models.blt.patching.entropy import EntropyModel
from megalm.models.blt.patching.online import IncrementalPatcher, OnlinePatcher
from megalm.models.blt.patching.patcher import MODEL_FOLDER, Patcher
from megalm.models.blt.patching.rules import ends_from_lengths
from megalm.models.blt.patching.sources import copy_with_entropies
from megalm.models.gpt.config import GptConfig
from megalm.pretrained import hf
from megalm.pretrained.weights import Weights, mapped_tensor_reader, save_byte_model

_PROBE_PATCH_LENGTHS = [3, 1, 5]  # repeated; uneven, so that a wrong boundary shows


class LoadedBlt(LoadedModel):
    """A saved BLT, which cuts new text into patches as its training data was cut.

    `patcher` has the rule and the entropy model's folder, and `online` applies them to text.
    `name` is what messages call the model, and `entropy_model` replaces the one saved with it.
    """

    def __init__(self, weights: Weights, name: str = "", entropy_model: Path | None = None) -> None:
        super().__init__(weights)
        config = cast(BltConfig, weights.config.model)
        self._name = name
        self._local_window = config.local.window
        patcher = None
        if isinstance(weights, Checkpoint):
            patcher = Patcher.read(weights.folder / run_files.PATCHER)
        if patcher is None:
            patcher = Patcher(config.patching.rule)
        if entropy_model and patcher.rule.mode != "entropy":
            raise entropy_model_refusal(name)
        folder = entropy_model or patcher.model_folder or self._exported_entropy_model()
        self._set_patcher(replace(patcher, model_folder=folder.absolute() if folder else None))

    @classmethod
    def open(cls, weights: Weights, name: str, entropy_model: Path | None) -> "LoadedBlt":
        """Return the BLT with these weights. The class's docstring describes the arguments."""
        return cls(weights, name, entropy_model)

    @property
    def entropy_model(self) -> EntropyModel | None:
        """The entropy model, loaded on first use, or None if the patching rule needs none.

        Raise `UserError` if the rule needs one, and the right model or the threshold is missing.
        """
        return self.online.entropy_model

    @property
    def framing(self) -> Framing:
        """A `Framing` that limits a text to a sample's bytes and the entropy model's context."""
        max_bytes = self.config.model.max_sample_tokens(self.config.data.seq_length)
        if self.patcher.model_folder and self.entropy_model:
            max_bytes = min(max_bytes, self.entropy_model.context)
        return Framing(self.tokenizer, [], max_bytes)

    def change_threshold(self, threshold: float) -> None:
        """Patch by another entropy threshold. Raise `UserError` if the rule is not by entropy."""
        rule = self.patcher.rule
        if rule.mode != "entropy":
            super().change_threshold(threshold)  # raises `UserError`
        self._set_patcher(replace(self.patcher, rule=rule.with_changes(threshold=threshold)))

    def patcher_for_data(self) -> Patcher:
        """Return the patcher to record with patched data, in which the entropy model has a name."""
        return replace(self.patcher, model_name=self.patcher.model_name or f"of {self._name}")

    def continuation(self) -> Continuation:
        """Return a function that appends ids to one growing text, and returns their logits."""
        assert isinstance(self.module, Blt)
        patcher = IncrementalPatcher(self.online)
        model = IncrementalBlt(self.module)
        return lambda ids: model.extend(ids, patcher.extend(ids))

    def prepare_corpus(self, corpus: Corpus) -> Corpus:
        """Return a cached copy of the corpus, with the entropies that this BLT patches by.

        Return the corpus itself if it already has those entropies, or if the rule needs none.
        Entropies of an unknown model are used only by a BLT whose entropy model is unknown too.
        """
        fingerprint = self.patcher.model_fingerprint
        if fingerprint is None and self.patcher.model_folder and self.entropy_model:
            fingerprint = self.entropy_model.fingerprint  # an export records none
        corpus_patcher = store.stored_patcher(corpus)
        if corpus_patcher and corpus_patcher.model_fingerprint == fingerprint:
            return corpus
        entropy_model = self.entropy_model
        if entropy_model is None:
            return corpus
        model_name = str(self.patcher_for_data().model_name)
        return copy_with_entropies(corpus, entropy_model, model_name, "fp32")

    def probe_inputs(self, length: int) -> dict[str, Tensor]:
        """Return seeded keyword arguments for `logits`, with fixed patch lengths.

        Each row stays within one document and one sliding window, as the BLT of `transformers` may
        know neither.
        """
        length = min(self._local_window or length, length)
        inputs = super().probe_inputs(length)
        inputs["input_ids"].clamp_(min=ByteTokenizer.FIRST_BYTE)  # no special token ends a document
        # The first token is a patch by itself, and the patches cover one token more than the row.
        ample_lengths = [1] + _PROBE_PATCH_LENGTHS * length
        patch_ends = np.cumsum(ample_lengths).clip(max=length + 1)
        patch_lengths = torch.from_numpy(np.diff(np.union1d(patch_ends, [0])))
        inputs["patch_lengths"] = patch_lengths.expand(len(inputs["input_ids"]), -1)
        return inputs

    def _set_patcher(self, patcher: Patcher) -> None:
        self.patcher = patcher
        self.online = OnlinePatcher(patcher, self._name)
        self.config = self.config.with_changes(
            model=self.config.model.with_changes(patching=patcher.rule)
        )

    def _patch_ends(self, ids: Tensor, is_real: Tensor, patch_lengths: Any) -> Tensor | None:
        """Return whether each of the [batch, length] ids is the last of its patch.

        The patches are the caller's `patch_lengths` if those are given, and else the patcher's.
        """
        rows = [row[mask].numpy() for row, mask in zip(ids.cpu(), is_real.cpu(), strict=True)]
        if patch_lengths is None:
            ends_by_row = [self.online.patch_ends(row) for row in rows if len(row)]
        else:
            ends_by_row = _ends_from_callers_lengths(patch_lengths, rows)
        for row_ends in ends_by_row:
            row_ends[0] = True  # as in training, where the first token must have a patch to read
        ends = torch.zeros_like(is_real)
        ends[is_real] = torch.from_numpy(np.concatenate(ends_by_row)).to(is_real.device)
        return ends

    def _exported_entropy_model(self) -> Path | None:
        """Return the folder of the entropy model that came with an exported BLT, if one did.

        An export has it in a subfolder, or among the tensors of the BLT of `transformers`. Those
        tensors are unpacked into a temporary folder, which lasts as long as this object.
        """
        weights = self.weights
        folder = weights.folder
        if isinstance(weights, Checkpoint):
            return None
        if (folder / MODEL_FOLDER).is_dir():
            return folder / MODEL_FOLDER
        all_tensors = hf.with_current_names(read_tensors(folder), HfBlt(), weights.config.model)
        tensors = {name: tensor for name, tensor in all_tensors.items() if name.startswith(PATCHER)}
        if not tensors:
            return None

        origin = str(folder / hub.CONFIG)
        hf_config = TrackedConfig(weights.hf_settings or {}).subsection("patcher_config")
        settings = read_settings("gpt", HfPatcher(), hf_config, origin)
        config = imported_config(settings, origin, BYTE_TOKENIZER, settings["model.max_positions"])
        mappings = HfPatcher().adapter(cast(GptConfig, config.model)).mappings
        read_tensor = mapped_tensor_reader(mappings, tensors, folder)
        self._entropy_model_scratch = TemporaryDirectory()
        unpacked = Path(self._entropy_model_scratch.name)
        save_byte_model(config, {key: read_tensor(key) for key in mappings}, unpacked)
        return unpacked


def _ends_from_callers_lengths(patch_lengths: Any, rows: list[np.ndarray]) -> list[np.ndarray]:
    """Return, for each row that has tokens, whether each token is the last of its patch.

    `patch_lengths` is the [batch, patches] argument of `logits`, whose rows may end in zeros.
    Raises `UserError` if it does not fit the rows.
    """
    all_lengths = as_integer_matrix(patch_lengths, "patch_lengths", "patches").cpu().numpy()
    if len(all_lengths) != len(rows):
        raise UserError(f"patch_lengths has {len(all_lengths)} rows; input_ids has {len(rows)}.")
    ends_by_row = []
    for number, row in enumerate(rows):
        if not len(row):
            continue
        lengths = np.trim_zeros(all_lengths[number], "b")
        if not len(lengths) or lengths[0] != 1 or lengths.min() < 1:
            raise UserError(
                f"Row {number} of patch_lengths must begin with 1, as the first token is a patch "
                "of its own, and have no empty patch before its end."
            )
        if lengths.sum() < len(row):
            raise UserError(
                f"Row {number} of patch_lengths covers {lengths.sum()} of {len(row)} tokens."
            )
        ends_by_row.append(ends_from_lengths(lengths, len(row)))
    return ends_by_row
