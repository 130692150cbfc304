"""Rebuilding the samples of any step of a run, past or future, for `megalm data show`.

The run folder has a `DataOrderRecord` for the beginning of each job and phase. From the last one
before the wanted step, this module follows the config's changes of batch size and blend up to that
step, and then draws its samples as the loader would. A record's `bookmark` is its data state: how
far each source had been read. A waypoint is the run's `Progress` where its settings may change.
"""

from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from megalm.checkpoint.duplicates import DuplicateRecord
from megalm.checkpoint.folder import Checkpoint, readable_checkpoints
from megalm.checkpoint.manifest import checkpoint_folders
from megalm.config import RunConfig
from megalm.config.parse import parse_stored_config
from megalm.config.progress import Progress
from megalm.config.timeline import progress_through_skipped_steps, timeline
from megalm.data.sampling.mixture import Draw, Mixture
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import open_tokenizer
from megalm.errors import UserError
from megalm.family.base import Family, build_family
from megalm.run_files import CONFIG, read_metrics
from megalm.runtime.seeds import derive_seed
from megalm.training.data.data_order import DataOrderRecord, read_record, record_files
from megalm.training.data.datasets import Datasets, build_datasets, is_same_data
from megalm.training.data.held_out import check_sources


@dataclass(frozen=True)
class ShownPart:
    """A stretch of a sample's text, whose tokens are all scored or all unscored."""

    text: str
    scored: bool


@dataclass(frozen=True)
class ShownSample:
    """One sample of a step. The field names are the keys of `megalm data show --json`."""

    source: str
    epoch: int  # of that source, from 1
    ids: list[int]
    text: str
    # These two are set only for conversations: whether each id is scored, and the text divided
    # where that changes.
    scored: list[bool] | None = None
    parts: list[ShownPart] | None = None


@dataclass(frozen=True)
class ShownStep:
    """The samples of one step, in the order of its global batch."""

    is_taken: bool  # whether the run has recorded that it took this step
    samples: list[ShownSample]


def samples_of_step(run_dir: Path, step: int) -> ShownStep:
    """Return the samples that a run read or will read in `step`, which counts from 1.

    Raise `UserError` if they cannot be known, as when a source has changed since.
    """
    record, next_record = _records_around(run_dir, step)
    config = parse_stored_config(record.config, str(run_dir))
    checkpoint = _last_checkpoint(run_dir)
    reached = next_record.progress if next_record else _latest_progress(run_dir, record, checkpoint)
    waypoints = _waypoints(config, record, step - 1, reached)
    is_taken = step <= reached.step
    if not is_taken and _has_surely_ended(config, record, waypoints[-1], reached):
        raise UserError(f"{run_dir} ends before step {step:,}.")

    tokenizer_home = checkpoint.folder if checkpoint else run_dir.absolute()
    tokenizer = open_tokenizer(tokenizer_home / "tokenizer", config.tokenizer.name)
    if tokenizer.fingerprint != record.tokenizer:
        raise UserError(f"Step {step:,} has another tokenizer than the one in {tokenizer_home}.")

    # The config's relative paths are from the directory in which the job ran.
    working_directory = record.started_in if Path(record.started_in).is_dir() else "."
    with chdir(working_directory):
        check_sources(config)
        family = build_family(config, tokenizer)
        datasets = _rebuild_datasets(config, family, record, checkpoint)
        if not is_same_data(record.data, datasets.identity):
            raise UserError(
                f"The sources of step {step:,} have changed since, so its samples are not known. "
                f"Restore them: {', '.join(datasets.source_names)}."
            )
        if next_record:
            _check_no_unrecorded_job(record, next_record, config, datasets)

        waypoints += progress_through_skipped_steps(config, waypoints[-1])
        mixture = _mixture_at_last_waypoint(config, datasets, record, waypoints)
        first_sample = waypoints[-1].samples
        batch_size = config.for_next_step(waypoints[-1]).train.global_batch_size
        draws = [mixture.draw(first_sample + offset) for offset in range(batch_size)]
        return ShownStep(is_taken, list(_show_samples(family, mixture, draws)))


def _records_around(run_dir: Path, step: int) -> tuple[DataOrderRecord, DataOrderRecord | None]:
    """Return the record that covers `step`, and the next record or None.

    Raise `UserError` if `run_dir` is no run folder, or if no record covers the step.
    """
    if not (run_dir / CONFIG).is_file():
        problem = f"has no {CONFIG}" if run_dir.exists() else "does not exist"
        raise UserError(f"{run_dir} {problem}. Name a run folder.")
    files = record_files(run_dir)
    earlier = [number for number in files if number < step]
    later = [number for number in files if number >= step]
    if not earlier:
        since = f"begins with step {later[0] + 1:,}" if later else "will begin with its next job"
        raise UserError(
            f"What step {step:,} reads is not known: the record of the data in {run_dir} {since}. "
            "The steps before that are of another run folder, or of an earlier release."
        )
    record = read_record(files[earlier[-1]])
    next_record = read_record(files[later[0]]) if later else None
    return record, next_record


def _last_checkpoint(run_dir: Path) -> Checkpoint | None:
    """Return the run's last checkpoint, or None if there is none or it cannot be read."""
    checkpoints = readable_checkpoints(checkpoint_folders(run_dir.absolute())[-1:])
    return checkpoints[0] if checkpoints else None


def _latest_progress(
    run_dir: Path, record: DataOrderRecord, checkpoint: Checkpoint | None
) -> Progress:
    """Return the furthest progress that the record, the checkpoint or the metrics show."""
    candidates = [record.progress]
    if checkpoint:
        candidates.append(checkpoint.progress)
    for line in read_metrics(run_dir):
        if "tokens" in line:
            candidates.append(Progress(step=line["step"], tokens=line["tokens"]))
    return max(candidates, key=lambda progress: progress.step)


def _are_samples_full(config: RunConfig, record: DataOrderRecord) -> bool:
    """Return whether all samples have `data.seq_length` tokens, which conversations need not."""
    has_conversations = any(source.get("conversations") for source in record.data)
    return config.model.has_full_sequences and not has_conversations


def _has_surely_ended(
    config: RunConfig, record: DataOrderRecord, predicted: Progress, reached: Progress
) -> bool:
    """Return whether the run is over at the `predicted` progress, given what it has `reached`.

    Where samples vary in length, predicted tokens are only an upper bound, and so do not count.
    """
    are_tokens_exact = _are_samples_full(config, record) or predicted.step <= reached.step
    tokens = predicted.tokens if are_tokens_exact else 0
    return replace(predicted, tokens=tokens, hours=reached.hours).has_reached_end(config.train)


def _waypoints(
    config: RunConfig, record: DataOrderRecord, last_step: int, reached: Progress
) -> list[Progress]:
    """Return the progress at `record`, wherever the settings may change, and after `last_step`.

    `reached` is how far the run is known to have come. Waypoints before `reached` keep the token
    count of `record`: no phase began there by that count, or the phase would have a record of its
    own. Beyond `reached`, the count is an upper bound. Raise `UserError` if that bound leaves the
    phase in doubt.
    """
    until_last_step = config.with_train(steps=last_step, tokens=None, hours=None)
    first_skipped_step = config.train.skip_steps[0] if config.train.skip_steps else 0
    waypoints = [record.progress]
    while waypoints[-1].step < last_step:
        waypoints += progress_through_skipped_steps(config, waypoints[-1])
        # These are the next steps' config, the progress before them, and their number if known.
        phase, before, steps = next(timeline(until_last_step, waypoints[-1]))
        # Stop at the end of these settings, before skipped steps, or where the known steps end.
        stops = (before.step + (steps or 1), first_skipped_step - 1, reached.step)
        step = min(stop for stop in stops if stop > before.step)

        new_samples = (step - before.step) * phase.train.global_batch_size
        tokens = before.tokens
        if step == reached.step:
            tokens = reached.tokens
        elif step > reached.step:
            tokens += new_samples * phase.model.max_sample_tokens(phase.data.seq_length)
        samples = before.samples + new_samples
        after = Progress(step=step, updates=step, samples=samples, tokens=tokens)
        waypoints.append(after)

        phase_without_new_tokens = config.phase_number(replace(after, tokens=before.tokens))
        phase_depends_on_tokens = config.phase_number(after) != phase_without_new_tokens
        if (
            phase_depends_on_tokens
            and step > reached.step
            and not _are_samples_full(config, record)
        ):
            raise UserError(
                f"What step {last_step + 1:,} will read is not known yet: a phase may begin before "
                "it, by a count of tokens that depends on the samples' lengths. Ask again once the "
                "run is closer to it."
            )
    return waypoints


def _rebuild_datasets(
    config: RunConfig,
    family: Family[Any, Any],
    record: DataOrderRecord,
    checkpoint: Checkpoint | None,
) -> Datasets:
    """Build the datasets as the run did.

    The checkpoint tells which duplicates were left out, and how the model family prepared the data,
    such as with which entropy model BLT made its patches.
    """
    duplicates = None  # decide as a new run does
    if checkpoint:
        family.load_preparation(checkpoint, resumes=True)
        duplicates = DuplicateRecord.read(checkpoint.folder)
    elif record.format_version == 1:  # such runs split their sources by position
        duplicates = DuplicateRecord(by_content=False)
    return build_datasets(config, family, checkpoint=None, resumes=False, resumed_record=duplicates)


def _mixture_at_last_waypoint(
    config: RunConfig, datasets: Datasets, record: DataOrderRecord, waypoints: list[Progress]
) -> Mixture[Any]:
    """Begin at the record's data state, and follow the changes of blend along `waypoints`."""
    first, *later = waypoints
    blend = datasets.phases[config.phase_number(first)]
    seed = derive_seed(config.run.seed, "training")
    mixture = Mixture(blend, seed, record.bookmark, first.samples)
    for progress in later:
        blend = datasets.phases[config.phase_number(progress)]
        if blend is not mixture.components:
            mixture = mixture.followed_by(blend, progress.samples)
    return mixture


def _check_no_unrecorded_job(
    record: DataOrderRecord, next_record: DataOrderRecord, config: RunConfig, datasets: Datasets
) -> None:
    """Raise `UserError` unless replaying `record` leads to the data state of `next_record`.

    A job in another folder may have come between them, and left only a copy of a checkpoint.
    """
    end = next_record.progress
    waypoints = _waypoints(config, record, end.step, reached=end)
    mixture = _mixture_at_last_waypoint(config, datasets, record, waypoints)
    replayed_samples = waypoints[-1].samples
    # `places` has each source's cursor, in which `drawn` counts the samples taken from the source.
    replayed_cursors = mixture.data_state(replayed_samples).places
    recorded_cursors = next_record.bookmark.places
    has_other_draws = any(
        recorded_cursors[key].drawn != replayed_cursors[key].drawn
        for key in replayed_cursors.keys() & recorded_cursors.keys()
    )
    if replayed_samples != end.samples or has_other_draws:
        raise UserError(
            f"What steps {record.progress.step + 1:,} to {end.step:,} read is not known: a job "
            "that left no record here took some of them, with other settings."
        )


def _show_samples(
    family: Family[Any, Any], mixture: Mixture[Any], draws: list[Draw]
) -> Iterator[ShownSample]:
    """Yield the sample of each draw, with its source, its epoch and its text."""
    for (source, earlier_draws), sample in zip(draws, mixture.sample_many(draws), strict=True):
        component = mixture.components[source]
        ids = family.sample_token_ids(sample)
        epoch = 1 + earlier_draws // len(component.samples)
        text = family.tokenizer.decode_with_special_tokens(ids)
        mask = family.sample_loss_mask(sample)
        parts = None if mask is None else list(_show_parts(family.tokenizer, ids, mask))
        yield ShownSample(component.name, epoch, ids, text, mask, parts)


def _show_parts(tokenizer: Tokenizer, ids: list[int], mask: list[bool]) -> Iterator[ShownPart]:
    """Yield the scored and the unscored stretches of a sample."""
    for is_scored, pairs in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        part_ids = [token for token, _ in pairs]
        yield ShownPart(tokenizer.decode_with_special_tokens(part_ids), is_scored)
