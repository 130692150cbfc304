"""BLT's `Family`: the patching of its sources, its samples and its batches.

A `Patcher` is the record of how text is divided into patches: the rule, and any entropy model.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from megalm import run_files
from megalm.config import ModelConfig, RunConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.mixture import SampleSet
from megalm.data.tokenizer_match import TokenizedSources
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.family.base import Family, TextSampler, WeightLoader
from megalm.family.flops import attention_flops, matrix_flops, stack_flops
from megalm.models.blt.batches import BytesAndPatches, byte_segments, patch_segments, sample_arrays
from megalm.models.blt.config import BltConfig
from megalm.models.blt.decoder_weights import DecoderWeightLoader
from megalm.models.blt.hf import patching_obstacle, unpatched_message
from megalm.models.blt.loaded import LoadedBlt
from megalm.models.blt.model import Blt
from megalm.models.blt.patching.arrow import copy_entropies_to_prefix
from megalm.models.blt.patching.online import OnlinePatcher
from megalm.models.blt.patching.patcher import Patcher, patcher_folder
from megalm.models.blt.patching.sources import configured_patcher, patch_sources
from megalm.models.blt.pipeline import sent_rows
from megalm.models.blt.samples import (
    BltSample,
    EvaluationSamples,
    MetaPackedSamples,
    TrainingSamples,
)
from megalm.nn import Batch, LossTerm, StageContext
from megalm.nn.packing import capped_padded_size, padded_size
from megalm.pretrained.load import open_weights
from megalm.pretrained.weights import Weights

log = logging.getLogger(__name__)

_PRETRAINED_LR_FACTOR = 0.1  # as in the BLT paper


class BltFamily(Family[BltConfig, BltSample]):
    """Patches a run's sources, keeps the record of how, and makes samples and batches of them."""

    terms = (LossTerm("next_byte"),)

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.after_indexing = copy_entropies_to_prefix
        self._patch_lengths: dict[Corpus, Corpus] = {}  # of each source
        self._patcher = Patcher(self.model_config.patching.rule)
        # The checkpoint or initial weights that this job loads. The object is kept, as it may hold
        # its entropy model in a temporary folder.
        self._loaded_model: LoadedBlt | None = None
        self._uses_saved_entropy_model = False

    @property
    def _max_sample_size(self) -> BytesAndPatches:
        patches = self.config.data.seq_length
        return BytesAndPatches(self.model_config.max_sample_tokens(patches), patches)

    @staticmethod
    def config_for_new_run(
        config: BltConfig,
        tokenizer: Tokenizer,
        sources: TokenizedSources,
        initial_model_config: ModelConfig | None,
    ) -> BltConfig:
        """Fill in `global_lr_factor`, which is lower if the global stack comes from a decoder."""
        has_initial_weights = initial_model_config is not None
        is_from_decoder = has_initial_weights and not isinstance(initial_model_config, BltConfig)
        default = _PRETRAINED_LR_FACTOR if is_from_decoder else 1.0
        return config.with_changes(global_lr_factor=config.global_lr_factor or default)

    @staticmethod
    def initial_weights_from_layers(config: RunConfig, weights: Weights) -> WeightLoader:
        """Return a loader that copies a GPT-style decoder's layers into the global stack."""
        return DecoderWeightLoader(weights, config.run.seed)

    @staticmethod
    def model_config_as_trained(config: RunConfig, tokenizer: Tokenizer) -> ModelConfig:
        """Return the `model` section without the entropy model's path, which an export omits."""
        return config.model.with_changes(patching=cast(BltConfig, config.model).patching.rule)

    @staticmethod
    def config_for_resumed_run(config: BltConfig, checkpoint: Path) -> BltConfig:
        """If the config has no entropy threshold, fill in the one that the run has been using.

        The run may have taken it from data that has since been patched by another threshold.
        """
        patching = config.patching
        saved = Patcher.read(checkpoint / run_files.PATCHER)
        if saved is None or patching.threshold is not None:
            return config
        if patching.mode != "entropy" or saved.rule.mode != "entropy":
            return config
        return config.with_changes(patching=patching.inherit_rule(saved.rule))

    @staticmethod
    def build_model(config: BltConfig, seq_length: int, context: StageContext) -> Blt:
        return Blt(config, seq_length, context)

    def load_preparation(self, weights: Weights, resumes: bool) -> None:
        """Open the patcher of the BLT that this job loads, so that raw text is patched alike.

        `resumes` is true if `weights` are the run's own checkpoint. Nothing is opened unless
        `weights` are a BLT's and this run patches by entropy.
        """
        patching = self.model_config.patching
        saved_config = weights.config.model
        if patching.mode != "entropy" or not isinstance(saved_config, BltConfig):
            return
        self._loaded_model = LoadedBlt(weights, str(weights.folder))
        # A resumed run prefers its own copy of the entropy model, as the one that its config names
        # may be gone, or may have been trained further.
        names_same_model = patching.entropy_model == saved_config.patching.entropy_model
        has_copy = self._loaded_model.patcher.model_folder is not None
        self._uses_saved_entropy_model = resumes and names_same_model and has_copy

    def prepare_corpora(self, corpora: Sequence[Corpus]) -> dict[str, Any]:
        """Patch all sources, and return the identity of their patcher, which a resume checks."""
        patching = self.model_config.patching
        # `inherited` is the loaded BLT's patcher. `configured` has the config's entropy model.
        inherited = None
        if self._loaded_model is not None:
            inherited = self._loaded_model.patcher_for_data()
        if patching.entropy_model is None:
            configured = None
        elif self._uses_saved_entropy_model:
            configured = inherited
        else:
            configured = configured_patcher(patching.entropy_model)

        patchers = []
        for corpus, patches in patch_sources(corpora, patching, inherited, configured).items():
            self._patch_lengths[corpus] = patches.lengths
            patchers.append(patches.patcher)
            if patching.mode != "entropy" and patcher_folder(corpus.prefix).exists():
                log.warning(
                    "%s has entropies, which %s patching ignores.", corpus.name, patching.mode
                )
        # They all patch alike. Prefer one that has a copy of the entropy model.
        self._patcher = next((patcher for patcher in patchers if patcher.model_folder), patchers[0])
        log.info("Patches: %s", self._patcher)
        return {"patches": self._patcher.identity}

    def export_obstacle(self) -> str | None:
        """Return why `transformers` could not patch as this run does, or None if it could."""
        folder = self._patcher.model_folder
        entropy_config = open_weights(folder).config if folder else None
        obstacle = patching_obstacle(self._patcher.rule, entropy_config)
        return unpatched_message(obstacle) if obstacle else None

    def save_preparation(self, folder: Path) -> None:
        """Store the patcher's record and its entropy model in a run or a checkpoint."""
        self._patcher.copy_model(folder / run_files.PATCHER)
        self._patcher.write_record(folder / run_files.PATCHER)

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> SampleSet[BltSample]:
        """Return the samples of these documents. `model.packing` applies only to training."""
        sample_class: type[EvaluationSamples | MetaPackedSamples | TrainingSamples]
        if not training:
            sample_class = EvaluationSamples
        elif self.model_config.packing == "meta":
            sample_class = MetaPackedSamples
        else:
            sample_class = TrainingSamples
        limit = self._max_sample_size
        lengths = self._patch_lengths[corpus]
        return sample_class(
            corpus, lengths, documents, max_patches=limit.patches, max_bytes=limit.bytes
        )

    def text_sampler(self, loaded: LoadedBlt | None) -> TextSampler[BltSample]:
        """Return what patches new text by the rule of `loaded`, or else of the run's sources.

        Raise `UserError` if the rule needs an entropy model, and there is none.
        """
        if loaded is None:
            online = OnlinePatcher(self._patcher, "This run")
        else:  # an override may have changed the rule
            patcher = replace(loaded.patcher, rule=self.model_config.patching.rule)
            online = OnlinePatcher(patcher, str(loaded.weights.folder))
        limit = self._max_sample_size
        entropy_model = online.entropy_model
        max_bytes = min(limit.bytes, entropy_model.context) if entropy_model else limit.bytes

        def make_sample(ids: np.ndarray, targets: np.ndarray) -> BltSample | None:
            ends = online.patch_ends(ids)
            ends[0] = True  # as in training, the first token is a patch by itself
            sample = BltSample(ids, targets, ends)
            return sample if sample.patches < limit.patches else None  # a batch needs a spare one

        return TextSampler(max_bytes, make_sample)

    def collate(self, micro_batches: Sequence[Sequence[BltSample]]) -> list[Batch]:
        """Pack each of a step's micro-batches into a `Batch`, padded only as far as it needs.

        The tensor that one pipeline stage sends the next has the same size for all these batches.
        """
        sizes = [self._padded_size(samples) for samples in micro_batches]
        tensor_ranks = self.config.parallel.tensor
        pipeline_rows = max(sent_rows(self.model_config, size, tensor_ranks) for size in sizes)
        return [
            self._collate_micro_batch(samples, size, pipeline_rows)
            for samples, size in zip(micro_batches, sizes, strict=True)
        ]

    def _padded_size(self, samples: Sequence[BltSample]) -> BytesAndPatches:
        """Return a micro-batch's padded size, with one spare patch for the padding's bytes."""
        byte_count = sum(len(sample.ids) for sample in samples)
        patch_count = 1 + sum(sample.patches for sample in samples)
        return BytesAndPatches(
            bytes=padded_size(byte_count, self.config.parallel.tensor),
            patches=capped_padded_size(patch_count, self.config),
        )

    def _collate_micro_batch(
        self, samples: Sequence[BltSample], size: BytesAndPatches, pipeline_rows: int
    ) -> Batch:
        """Pack the samples, padded to `size`. A pipeline stage sends `pipeline_rows` rows."""
        tokens = sum(len(sample.ids) for sample in samples)
        # For bits per byte, a BOS stands for no text.
        text_bytes = sum(int((sample.targets != ByteTokenizer.BOS).sum()) for sample in samples)
        return Batch(
            arrays=sample_arrays(samples, self.model_config, size, self._max_sample_size),
            size=pipeline_rows,
            counts={"next_byte": tokens},
            tokens=tokens,
            flops=self._count_flops(samples),
            target_bytes=text_bytes,
            dropped_tokens=sum(sample.dropped for sample in samples),
            patch_rows=size.patches,
        )

    def _count_flops(self, samples: Sequence[BltSample]) -> float:
        """Count the FLOPs of the forward and backward pass over these samples, without padding."""
        config = self.model_config
        byte_lengths = []
        patch_lengths = []
        for sample in samples:
            byte_lengths += byte_segments(sample)
            patch_lengths += patch_segments(sample, config.isolate_documents)
        before, after = config.local_multiplications(sum(byte_lengths), sum(patch_lengths))
        local_attention = attention_flops(config.encoder, byte_lengths)
        local_attention += attention_flops(config.decoder, byte_lengths)
        global_stack = stack_flops(config, patch_lengths)
        # `before` and `after` already count all bytes and patches, so they are taken once.
        return matrix_flops(before + after, tokens=1) + local_attention + global_stack
