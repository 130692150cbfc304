"""Preparing a job: everything that can be checked and built before a process group exists."""

import importlib.util
import logging
from dataclasses import dataclass, replace
from typing import Any, Self

from megatron.core.process_groups_config import ProcessGroupCollection

from megalm.checkpoint.folder import (
    Checkpoint,
    ended_phase_lengths,
    find_checkpoint,
    newest_intact_checkpoint,
)
from megalm.checkpoint.manifest import checkpoint_folders
from megalm.config import Layout, RunConfig
from megalm.config.paths import expand_path
from megalm.config.progress import Progress
from megalm.config.timeline import timeline
from megalm.config.training import LogConfig
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.evaluation.tasks.scorer import load_suite
from megalm.family.base import Family, WeightLoader, build_family
from megalm.kernels.base import KernelSet
from megalm.kernels.choice import KernelChoice, candidates, explain_choice, why_no_graphs
from megalm.nn import StageContext
from megalm.nn.packing import fixed_padded_size
from megalm.optim.anneal import resolve_anneal
from megalm.optim.warmup import with_adjusted_warmup
from megalm.pretrained.initial_weights import InitialModel
from megalm.runtime.coordinator import SINGLE_RANK, Coordinator
from megalm.runtime.devices import claim_device
from megalm.training.auto_fsdp import with_chosen_fsdp
from megalm.training.auto_micro_batch import with_chosen_micro_batch
from megalm.training.data.datasets import (
    Datasets,
    build_datasets,
    log_datasets,
    with_steps_from_epochs,
)
from megalm.training.resolve import ResolvedRun, resolve_new_run, resolve_resumed_run
from megalm.training.resume import compatibility

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Everything that one launch of `megalm train` needs to build its model and train it."""

    config: RunConfig  # resolved, with `train.epochs` converted to `train.steps`
    configured_steps: int | None  # `train.steps` before that conversion
    configured_fsdp: bool | int | str  # `parallel.fsdp` before any `auto` was decided
    tokenizer: Tokenizer
    family: Family[Any, Any]
    datasets: Datasets
    resume_from: Checkpoint | None  # the resume point; None for a new run
    initial_weights: WeightLoader | None  # only for a new run with `train.init_from`
    layout: Layout
    # The kernel sets that may be used, in tiers. A later tier is tried if none of a tier is right.
    kernel_candidates: list[list[KernelSet]]
    kernel_choice: KernelChoice  # the first candidate, until kernel selection has run
    begins_anneal: bool = False  # if so, `resume_from` is a checkpoint of the run being annealed
    # The longest sequence that the resume point or the initial weights were trained on.
    initial_trained_positions: int = 0
    initial_model: InitialModel | None = None  # what `initial_weights` were fitted from

    @property
    def scores_start(self) -> bool:
        """Whether this job evaluates the weights before its first step. A resumed one does not."""
        at_start = self.config.eval.at_start
        if at_start is None:
            at_start = self.config.train.init_from is not None
        return at_start and self.checkpoint_of_this_run is None

    @property
    def checkpoint_of_this_run(self) -> Checkpoint | None:
        """The resume point, unless another run saved it."""
        return None if self.begins_anneal else self.resume_from

    @property
    def kernels(self) -> KernelSet:
        """The kernel set that the model is built with."""
        return self.kernel_choice.kernels

    def trained_positions(self, phase: Self, progress: Progress) -> int:
        """Return the longest sequence that the weights have seen by `progress`.

        `phase` is the result of `in_phase` under which the last step was taken.
        """
        first = self.resume_from.progress if self.resume_from else Progress()
        lengths = ended_phase_lengths(self.config, first, progress)
        return max(self.initial_trained_positions, phase.config.data.seq_length, *lengths)

    def in_phase(self, progress: Progress, previous: Self | None = None) -> Self:
        """Return the job with the config, family, layout and data of the step after `progress`.

        Its data goes on from that of `previous`, the result of this method for the phase before.
        """
        world_size = self.layout.world_size
        config = self.config.for_next_step(progress).fit_micro_batch(world_size)
        layout = replace(
            self.layout, micro_batches=Layout.from_config(config, world_size).micro_batches
        )
        datasets = previous.datasets if previous else self.datasets
        datasets = datasets.in_phase(self.config.phase_number(progress), progress.samples)
        return replace(
            self,
            config=config,
            family=self.family.for_phase(config),
            datasets=datasets,
            layout=layout,
        )

    def stage_context(
        self, groups: ProcessGroupCollection, chunk: int | None = None
    ) -> StageContext:
        """Return the context in which to build this rank's stage, or one model chunk of it."""
        train = self.config.train
        overlap = self.config.parallel.overlap
        return StageContext(
            groups, self.layout, self.kernels, train.precision, chunk, train.recompute, overlap
        )


def prepare(
    config: RunConfig,
    layout: Layout,
    resume_point: Checkpoint | None = None,
    coordinator: Coordinator = SINGLE_RANK,
    begins_anneal: bool = False,
) -> Job:
    """Check and resolve a config, open its data, and return the job. No model is built yet.

    With `begins_anneal`, `resume_point` is another run's checkpoint, from which this run branches.
    """
    claim_device(config.train.precision, coordinator)
    _check_logging_packages(config.log)
    if resume_point:
        config = _config_for_resume(config, resume_point, begins_anneal=begins_anneal)
    saved_config = resume_point.whole_config if resume_point else None
    if config.train.epochs is None:  # otherwise the warmup has to wait for the data's size
        config = with_adjusted_warmup(config, saved_config)

    resolved = _resolve(config, resume_point, coordinator)
    tokenizer = resolved.tokenizer
    initial_model = resolved.initial_model
    config, layout = with_chosen_fsdp(resolved.config, layout, coordinator)
    config, layout = with_chosen_micro_batch(config, layout, coordinator)
    kernel_candidates = _kernel_candidates(config, layout)
    kernel_choice = _first_kernel_choice(config, layout, kernel_candidates)

    family = build_family(config, tokenizer)
    datasets = _open_datasets(config, family, resume_point, initial_model)
    config_in_steps = with_steps_from_epochs(config, datasets.train)
    if config.train.epochs is not None:
        config_in_steps = with_adjusted_warmup(config_in_steps, saved_config)

    initial_weights = None
    trained_positions = resume_point.trained_positions if resume_point else 0
    if initial_model:
        initial_weights, notes = initial_model.fit_to_run(config, tokenizer)
        for note in notes:
            log.info("%s", note)
        trained_positions = initial_model.weights.trained_positions
    return Job(
        config=config_in_steps,
        configured_steps=config.train.steps,
        configured_fsdp=resolved.config.parallel.fsdp,
        tokenizer=tokenizer,
        family=family,
        datasets=datasets,
        resume_from=resume_point,
        initial_weights=initial_weights,
        layout=layout,
        kernel_candidates=kernel_candidates,
        kernel_choice=kernel_choice,
        begins_anneal=begins_anneal,
        initial_trained_positions=trained_positions,
        initial_model=initial_model,
    )


def prepare_data(config: RunConfig) -> None:
    """Fill the cache with all that the run's next job will look for there. No GPU is needed."""
    if config.eval.tasks:
        load_suite(config, SINGLE_RANK)
    resume_point = newest_intact_checkpoint(checkpoint_folders(config.run_dir))
    if config.anneal.checkpoint:
        begins_anneal = resume_point is None
        if resume_point is None:
            path = expand_path(config.anneal.checkpoint, "anneal.checkpoint")
            resume_point = find_checkpoint(path)
        config = resolve_anneal(config, resume_point, begins_anneal)
    resolved = _resolve(config, resume_point, SINGLE_RANK)
    config = resolved.config
    family = build_family(config, resolved.tokenizer)
    datasets = _open_datasets(config, family, resume_point, resolved.initial_model)
    progress = resume_point.progress if resume_point else Progress()
    log_datasets(datasets, with_steps_from_epochs(config, datasets.train), progress)


def _check_logging_packages(settings: LogConfig) -> None:
    """Raise `UserError` if the config asks for a logger whose package is not installed."""
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(settings, key) and importlib.util.find_spec(package) is None:
            raise UserError(f"log.{key} needs a package that is missing: pip install {package}")


def _config_for_resume(
    config: RunConfig, resume_point: Checkpoint, *, begins_anneal: bool
) -> RunConfig:
    """Check that the command may go on from the checkpoint, and fill in an anneal's schedule.

    Overrides are compared with the config in the form that the checkpoint's run had: without the
    schedule of an anneal that begins now, and with that of an anneal under way.
    """
    if begins_anneal:
        compatibility.check_no_forgotten_override(resume_point, config, is_branch=True)
    else:
        compatibility.check_same_anneal(resume_point, config)
    if config.anneal.checkpoint:
        config = resolve_anneal(config, resume_point, begins_anneal)
    if not begins_anneal:
        compatibility.check_no_forgotten_override(resume_point, config, is_branch=False)
    return config


def _resolve(
    config: RunConfig, resume_point: Checkpoint | None, coordinator: Coordinator
) -> ResolvedRun:
    """Resolve the config as that of a resumed run, or of a new one."""
    if resume_point:
        return resolve_resumed_run(config, resume_point)
    return resolve_new_run(config, coordinator)


def _kernel_candidates(config: RunConfig, layout: Layout) -> list[list[KernelSet]]:
    """Return the tiers of kernel sets that can train the run in all of its phases.

    Some sets need every micro-batch of the run to have the same padded size.
    """
    configs = [span.config for span in timeline(config)] + config.phase_configs()
    sizes = {fixed_padded_size(phase.fit_micro_batch(layout.world_size)) for phase in configs}
    common_size = sizes.pop() if len(sizes) == 1 else None
    return candidates(config, layout, common_size)


def _first_kernel_choice(
    config: RunConfig, layout: Layout, tiers: list[list[KernelSet]]
) -> KernelChoice:
    """Return the choice of the first kernel set, with CUDA graphs if nothing rules them out."""
    first = tiers[0][0]
    uses_graphs = not why_no_graphs(config, layout, first)
    return KernelChoice(first, explain_choice(config.train), uses_graphs)


def _open_datasets(
    config: RunConfig,
    family: Family[Any, Any],
    resume_point: Checkpoint | None,
    initial_model: InitialModel | None,
) -> Datasets:
    """Build the run's datasets, and check them against the data that its weights have seen."""
    is_resumed = resume_point is not None
    weights = initial_model.weights if initial_model else resume_point
    if weights:
        family.load_preparation(weights, is_resumed)
    # Only megalm's own checkpoints record what they were trained on.
    checkpoint = weights if isinstance(weights, Checkpoint) else None
    datasets = build_datasets(config, family, checkpoint, is_resumed)
    if resume_point and "data" not in config.train.accept_changes:
        compatibility.check_data(resume_point, datasets)
        compatibility.check_shares_a_source(resume_point, config, datasets)
    return datasets
