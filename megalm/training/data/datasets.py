"""Building the training, validation and test samples of a run, for each of its phases.

A phase is a part of a run with its own blend or sequence length. A `Mixture` gives the samples of a
blend, and each of its `Component`s is one source with its weight. A `DataState` says how far each
source has been read. A source's identity is a dict of its sizes and digests, which checkpoints
store; see `_training_identities`. The held-out splits are validation and test.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

from megalm.checkpoint.duplicates import DuplicateRecord
from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.lineage import TrainedSources
from megalm.config import RunConfig
from megalm.config.progress import Progress
from megalm.config.timeline import timeline
from megalm.data.cache import digest
from megalm.data.lost_text import check_unknown_tokens
from megalm.data.sampling.data_state import DataState
from megalm.data.sampling.mixture import Component, Mixture, SampleSet
from megalm.errors import UserError
from megalm.family.base import Family
from megalm.runtime.seeds import derive_seed
from megalm.training.data.duplicates import separate_duplicates
from megalm.training.data.held_out import check_unseen
from megalm.training.data.held_out_samples import (
    held_out_components,
    held_out_mixture,
    with_held_out_weights,
)
from megalm.training.data.legacy_data_state import reconstruct_data_state
from megalm.training.data.run_splits import KeyedBlend, RunSplits, open_splits
from megalm.training.data.source_split import (
    SourceIdentity,
    SourceSplit,
    raw_inputs,
    split_identities,
    text_digest,
)
from megalm.urls import redact_url

log = logging.getLogger(__name__)

# The fields of a training source's identity that describe that source; see `_training_identities`.
# Any other field says how the family prepared all sources.
SOURCE_FIELDS = (
    "share", "documents", "reserved", "total", "tokens", "fingerprint", "checksum", "inputs",
    "conversations",
)  # fmt: skip

_STEPS_DESCRIBED_WITHOUT_END = 1000  # for the log, if a phase's number of steps is not known


@dataclass(frozen=True)
class Datasets:
    """The samples of a run, with what its checkpoints record of its data."""

    train: Mixture[Any]
    """The training samples of the current phase."""
    validation: Mixture[Any] | None
    """The validation samples, which are the same in all phases."""
    test: Mixture[Any] | None
    """The test samples, which are the same in all phases."""
    phases: list[list[Component[Any]]]
    """The training blend before the first of `config.phases`, and then that of each phase."""
    identity: list[SourceIdentity]
    """The identity of each training source. Unlike a path, it stays when the files move."""
    source_names: list[str]
    """The names of the training sources, in the same order."""
    held_out_identity: dict[str, list[SourceIdentity]]
    """The identities of the held-out sources, under "validation" and "test"."""
    earlier_sources: Sequence[TrainedSources]
    """The sources that the weights were trained on in earlier runs or under earlier settings."""
    duplicates: DuplicateRecord
    """The documents that were left out because they occur in two splits."""
    held_out_text: dict[str, str]
    """A digest of the text of each held-out split, which does not depend on the tokenizer."""

    def in_phase(self, number: int, consumed_samples: int) -> Self:
        """Return the datasets that train on `phases[number]` after the run's `consumed_samples`."""
        return replace(self, train=self.train.followed_by(self.phases[number], consumed_samples))


class _TrainingSamples:
    """The family's samples of each training source, made once for each length and masking rate."""

    def __init__(
        self, config: RunConfig, family: Family[Any, Any], splits: Sequence[SourceSplit]
    ) -> None:
        self._config = config
        self._family = family
        self._splits = {split.key: split for split in splits}
        self._sample_sets: dict[tuple[str, int, float | None], SampleSet[Any]] = {}

    def components(self, blend: KeyedBlend, phase: RunConfig) -> list[Component[Any]]:
        """Return the components of a blend. A source without a weight is weighted by its size."""
        components = []
        for key, entry in blend.items():
            corpus = self._splits[key].corpus
            samples = self._sample_set(key, phase.data.seq_length, phase.model.masking_rate)
            weight = entry.weight if entry.weight else Fraction(len(samples))
            inputs = [list(input_range) for input_range in raw_inputs(corpus)]
            raw_files_digest = digest(inputs) if inputs else ""
            components.append(Component(corpus.name, weight, samples, key, raw_files_digest))
        return components

    def epoch_size(self, key: str, seq_length: int) -> int:
        """Return the samples in an epoch of the source with this key, or 0 for an unknown key."""
        if key not in self._splits:
            return 0
        return len(self._sample_set(key, seq_length, self._config.model.masking_rate))

    def _sample_set(self, key: str, seq_length: int, masking_rate: float | None) -> SampleSet[Any]:
        """Return a source's samples, and raise `UserError` if it gives none."""
        if (key, seq_length, masking_rate) in self._sample_sets:
            return self._sample_sets[key, seq_length, masking_rate]
        split = self._splits[key]
        config = self._config.with_seq_length(seq_length).with_masking_rate(masking_rate)
        family = self._family.for_phase(config)
        samples = family.samples(split.corpus, split.documents, training=True)
        if not len(samples):
            reasons = "".join(f" ({note})" for note in samples.notes)
            raise UserError(
                f"data.blend: the {len(split.documents)} training document(s) of "
                f"{split.source.name} give no sample{reasons}. Raise the first share of "
                "data.split, or leave it out."
            )
        self._sample_sets[key, seq_length, masking_rate] = samples
        return samples


def build_datasets(
    config: RunConfig,
    family: Family[Any, Any],
    checkpoint: Checkpoint | None,
    resumes: bool,
    resumed_record: DuplicateRecord | None = None,
) -> Datasets:
    """Open and split the run's sources, and make their samples.

    `checkpoint` has the weights that the job loads. With `resumes` the run continues from it,
    and otherwise it holds a new run's initial weights. To rebuild the splits of an existing run
    without a checkpoint, pass that run's record of duplicates as `resumed_record`.
    """
    resume_point = checkpoint if resumes else None
    if resume_point:
        resumed_record = DuplicateRecord.read(resume_point.folder)

    # Choose the documents of each split.
    by_content = resumed_record is None or resumed_record.by_content
    opened = open_splits(config, family, by_content=by_content)
    earlier_sources: Sequence[TrainedSources] = ()
    if checkpoint:
        may_differ = not resumes or _may_change_data(checkpoint, config)
        earlier_sources = checkpoint.lineage() if may_differ else checkpoint.earlier_sources
        held_out_splits = opened.validation + opened.test
        check_unseen(checkpoint, held_out_splits, opened.hasher, sources_may_differ=may_differ)
    splits, duplicates = separate_duplicates(
        opened, config, family.index_options, checkpoint, resumed_record
    )
    new_sources = _new_training_sources(splits, resume_point)
    _check_unknown_tokens(config, family, splits, new_sources, resumes=resumes)

    # Make their samples.
    all_splits = splits.train + splits.validation + splits.test
    preparation = family.prepare_corpora(list(dict.fromkeys(split.corpus for split in all_splits)))
    training_samples = _TrainingSamples(config, family, splits.train)
    phases = [
        training_samples.components(blend, phase)
        for phase, blend in zip(config.phase_configs(), splits.blends, strict=True)
    ]
    state = _initial_data_state(checkpoint, training_samples, resumes=resumes)
    held_out = held_out_components(config, family, splits, state)
    _check_coverage(family, phases, new_sources)

    # Blend the samples.
    state = with_held_out_weights(state, held_out)
    progress = resume_point.progress if resume_point else Progress()
    current_blend = phases[config.phase_number(progress)]
    seed = config.run.seed
    return Datasets(
        train=Mixture(current_blend, derive_seed(seed, "training"), state, progress.samples),
        validation=held_out_mixture(held_out["validation"], derive_seed(seed, "validation")),
        test=held_out_mixture(held_out["test"], derive_seed(seed, "test")),
        phases=phases,
        identity=_training_identities(splits.train, opened.train, phases, preparation),
        source_names=[redact_url(split.source.name) for split in splits.train],
        held_out_identity={name: split_identities(held) for name, held in splits.held_out.items()},
        earlier_sources=earlier_sources,
        duplicates=duplicates,
        held_out_text={name: text_digest(held) for name, held in splits.held_out.items()},
    )


def has_other_sources(checkpoint: Checkpoint, config: RunConfig) -> bool:
    """Return whether `config` names other training sources than the checkpoint's run did."""
    names = {redact_url(name) for name in config.sources}
    return names != set(checkpoint.whole_config.sources)


def without_inputs(identities: list[SourceIdentity]) -> list[SourceIdentity]:
    """Return the identities without their raw files, as other files may give the same tokens."""
    return [
        {field: value for field, value in identity.items() if field != "inputs"}
        for identity in identities
    ]


def is_same_data(recorded: list[SourceIdentity], current: list[SourceIdentity]) -> bool:
    """Return whether the current sources match the recorded ones, in the same order.

    Every recorded field is compared except "inputs", the raw files.
    """
    if len(recorded) != len(current):
        return False
    pairs = zip(without_inputs(recorded), current, strict=True)
    return all(old.items() <= new.items() for old, new in pairs)


def with_steps_from_epochs(config: RunConfig, training: Mixture[Any]) -> RunConfig:
    """Return the config with `train.steps` set to what `train.epochs` takes, if that is given.

    The steps are at least 1, and at most `train.max_steps`. An epoch of BERT's pre-masked HDF5 data
    is `data.shards_per_epoch` of its shards.
    """
    train = config.train
    if train.epochs is None:
        return config
    epoch_samples: float = 0
    for component in training.components:
        # Only pre-masked sources have this attribute: the mean number of samples in a shard.
        shard_samples = getattr(component.samples, "shard_samples", 0)
        premasked_samples = shard_samples * config.data.shards_per_epoch
        epoch_samples += premasked_samples if premasked_samples else len(component.samples)
    # Rounding first keeps a floating-point error from adding a step.
    steps = math.ceil(round(train.epochs * epoch_samples / train.global_batch_size, 6))
    return config.with_train(steps=min(max(steps, 1), train.max_steps))


def log_training_data(mixture: Mixture[Any], config: RunConfig, progress: Progress) -> None:
    """Log each source's share, and its epochs at the end of the phase that `progress` is in."""
    phase_number = config.phase_number(progress)
    samples = progress.samples
    title = "Training data"
    for span in timeline(config, progress):  # each is a series of steps with the same settings
        if config.phase_number(span.start) != phase_number:
            continue
        samples = span.progress_after(span.steps or _STEPS_DESCRIBED_WITHOUT_END).samples
        if span.steps is None:
            title += f", in {_STEPS_DESCRIBED_WITHOUT_END:,} steps"
    if config.phases:
        title += " that will have been read by this phase's end"
    log.info("%s:", title)
    for line in mixture.describe(samples):
        log.info("  %s", line)


def log_datasets(datasets: Datasets, config: RunConfig, progress: Progress) -> None:
    """Log the sources of the training, validation and test data."""
    log_training_data(datasets.train, config, progress)
    for title, mixture in (("Validation", datasets.validation), ("Test", datasets.test)):
        if mixture is None:
            log.info("%s data: none", title)
            continue
        log.info("%s data:", title)
        for line in mixture.describe_distinct(config.eval_samples):
            log.info("  %s", line)


def _may_change_data(resume_point: Checkpoint, config: RunConfig) -> bool:
    """Return whether a resumed run names other sources, or accepts changes to its data."""
    return has_other_sources(resume_point, config) or "data" in config.train.accept_changes


def _new_training_sources(splits: RunSplits, resume_point: Checkpoint | None) -> list[SourceSplit]:
    """Return the training sources that this run has not read in an earlier job."""
    if resume_point is None:
        return splits.train
    fingerprints = {identity["fingerprint"] for identity in resume_point.data}
    return [split for split in splits.train if split.corpus.fingerprint() not in fingerprints]


def _check_unknown_tokens(
    config: RunConfig,
    family: Family[Any, Any],
    splits: RunSplits,
    new_sources: list[SourceSplit],
    *,
    resumes: bool,
) -> None:
    """Raise `UserError` if a source that the run has not read yet has too many unknown tokens.

    Those are `new_sources` and, in a new run, the sources of `data.validation` and `data.test`.
    """
    max_unknown = config.data.max_unknown
    for split in new_sources:
        check_unknown_tokens(split.corpus, family.tokenizer, max_unknown, "data.blend")
    if resumes:
        return
    for split_name, held_out_splits in splits.held_out.items():
        if getattr(config.data, split_name):
            config_key = f"data.{split_name}"
            for split in held_out_splits:
                check_unknown_tokens(split.corpus, family.tokenizer, max_unknown, config_key)


def _check_coverage(
    family: Family[Any, Any], phases: list[list[Component[Any]]], new_sources: list[SourceSplit]
) -> None:
    """Let the family refuse a new source whose samples would leave out too much of its text."""
    new_keys = {split.key for split in new_sources}
    for components in phases:
        for component in components:
            if component.key in new_keys:
                family.check_coverage(component.samples)


def _initial_data_state(
    checkpoint: Checkpoint | None, training_samples: _TrainingSamples, *, resumes: bool
) -> DataState:
    """Return the data state at the job's first step.

    A new run also reads on in each source from where the run of its initial weights stopped.
    """
    if checkpoint is None:
        return DataState()
    state = checkpoint.data_state
    if state is None:  # an older checkpoint records only a count of samples
        seq_length = checkpoint.config.data.seq_length
        state = reconstruct_data_state(
            checkpoint, lambda key: training_samples.epoch_size(key, seq_length)
        )
    return state if resumes else state.for_new_run()


def _training_identities(
    train: list[SourceSplit],
    train_with_duplicates: list[SourceSplit],
    phases: list[list[Component[Any]]],
    preparation: dict[str, Any],
) -> list[SourceIdentity]:
    """Return the identity of each training source, as the checkpoints record it.

    `train_with_duplicates` are the same splits before `separate_duplicates`. `preparation` says how
    the family prepared all sources, such as BLT's rule for patches.
    """
    shares: dict[str, float] = {}
    for components in phases:
        total_weight = sum(component.weight for component in components)
        for component in components:
            shares.setdefault(component.key, float(component.weight / total_weight))

    identities = []
    for split, with_duplicates in zip(train, train_with_duplicates, strict=True):
        corpus = split.corpus
        identity = {
            "share": shares[split.key],  # in the first blend that has the source
            "documents": len(split.documents),  # that are trained on
            "total": corpus.documents,
            "tokens": corpus.tokens,
            "fingerprint": corpus.fingerprint(),
            "checksum": corpus.checksum(),
            "inputs": [list(input_range) for input_range in raw_inputs(corpus)],
            **preparation,
        }
        # These documents are left out, as data.validation or data.test has a copy.
        reserved = len(with_duplicates.documents) - len(split.documents)
        if reserved:
            identity["reserved"] = reserved
        if corpus.has_conversations:
            identity["conversations"] = True
        identities.append(identity)
    return identities
