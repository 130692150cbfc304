"""Choosing, of the candidate kernel sets that pass their check on every rank, the fastest.

A kernel set is one implementation of the transformer layer. Its check compares it with the *plain
path*, which is Megatron's layer on uncompiled torch operations.

The candidates come in *tiers*, from `kernels.choice`. The sets of one tier compete on speed, and a
later tier is tried only if all sets of the earlier ones fail.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from megalm.config.progress import Progress
from megalm.config.training import TrainConfig
from megalm.errors import TrainingError, summarize_error
from megalm.kernels.base import KernelSet
from megalm.kernels.choice import KernelChoice, why_no_graphs
from megalm.run_files import read_starts
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import current_device, device_name, wait_for_device
from megalm.runtime.rendezvous import describe_ranks
from megalm.training.kernel_selection import passed_checks
from megalm.training.kernel_selection.deviations import Mismatch
from megalm.training.kernel_selection.kernel_check import KernelCheck
from megalm.training.prepare import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PassedSet:
    """A kernel set that passed its check on all ranks."""

    kernels: KernelSet
    uses_graphs: bool  # whether CUDA graphs are wanted, and passed their check too
    seconds: float  # for one micro-batch, forward and backward, on the slowest rank


class _CheckFailed(Exception):
    """A part of the check failed on some rank. It is raised on all ranks."""


def with_checked_kernels(
    job: Job, groups: ProcessGroupCollection, coordinator: Coordinator, tick: Callable[[], None]
) -> Job:
    """Return the job with the fastest kernel set that passes its check. This is collective.

    All ranks choose the same set, or raise `TrainingError` if none passes. `tick` is called after
    each set, so that the watchdog sees progress. The random generators are left as they were.

    A job that runs the plain path without CUDA graphs is returned unchecked.
    """
    kernels = job.kernels
    is_plain_path = kernels.name == "torch" and not (kernels.compiles or kernels.fuses_layers)
    if is_plain_path and not job.kernel_choice.graphs:
        return job  # there is nothing to compare it with

    device = current_device()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        choice = _choose_kernels(job, groups, coordinator, tick)

    for candidate in chain.from_iterable(job.kernel_candidates):
        if candidate is not choice.kernels:
            candidate.close()
    gc.collect()  # the models of the check must not count in the run's memory
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return replace(job, kernel_choice=choice)


def _choose_kernels(
    job: Job, groups: ProcessGroupCollection, coordinator: Coordinator, tick: Callable[[], None]
) -> KernelChoice:
    """Check one tier after another, and return the fastest set of the first in which any passes.

    A resumed run tries its previous set first and alone, and so keeps that set as long as the set
    passes. Raise `TrainingError` if no set of any tier passes.
    """
    previous_name = coordinator.run_on_rank0(lambda: _previous_kernel_name(job))
    first_tier, *later_tiers = job.kernel_candidates
    previous_sets = [kernels for kernels in first_tier if kernels.name == previous_name]
    other_sets = [kernels for kernels in first_tier if kernels.name != previous_name]

    checker = _CandidateChecker(job, groups, coordinator)
    for tier in [previous_sets, other_sets, *later_tiers]:
        passed = checker.check_tier(tier, tick)
        if not passed:
            continue
        if len(passed) > 1:
            times = ", ".join(f"{one.kernels.label} {1000 * one.seconds:.1f}" for one in passed)
            reason = f"the fastest; ms for a micro-batch of a shallow model: {times}"
        elif checker.has_failures:
            reason = "the first that passes its check"
        elif tier is previous_sets and len(first_tier) > 1:
            reason = "as at the run's last start"
        else:
            reason = job.kernel_choice.reason
        fastest = min(passed, key=lambda one: one.seconds)
        return KernelChoice(fastest.kernels, reason, graphs=fastest.uses_graphs)

    raise TrainingError(
        "No kernels that this run may use pass their check on this device. "
        + _suggest_other_kernels(job.config.train)
    )


def _suggest_other_kernels(train: TrainConfig) -> str:
    """Return the settings to try after every candidate has failed, for the error message."""
    plain_path = "'train={kernels: torch, compile: false}'"
    if train.precision == "fp8":
        plain_path = "'train={kernels: torch, compile: false, precision: bf16}', as it has no fp8"
    advice = f"You can take the plain path unchecked with {plain_path}."
    if train.kernels != "auto" or train.compile is not None:
        advice += " Or leave out train.kernels and train.compile, so that more kernels are tried."
    return advice


class _CandidateChecker:
    """Runs `KernelCheck` on all ranks together, so that a failure on one rejects a set on all."""

    def __init__(self, job: Job, groups: ProcessGroupCollection, coordinator: Coordinator) -> None:
        progress = job.resume_from.progress if job.resume_from else Progress()
        self._job = job.in_phase(progress)
        self._seq_lengths = sorted({phase.data.seq_length for phase in job.config.phase_configs()})
        self._groups = groups
        self._coordinator = coordinator
        self._failed_sets: list[KernelSet] = []

    @property
    def has_failures(self) -> bool:
        """Whether any set has failed so far."""
        return bool(self._failed_sets)

    def check_tier(self, tier: Sequence[KernelSet], tick: Callable[[], None]) -> list[_PassedSet]:
        """Return the sets of the tier that pass.

        If a set fails with megalm's Triton kernels, the same set without them is checked instead,
        and so still competes with the rest of its tier.
        """
        passed = []
        for kernels in tier:
            outcome = self._check_set(kernels)
            if outcome is None and kernels.uses_triton:
                outcome = self._check_without_triton(kernels)
            if outcome is not None:
                passed.append(outcome)
            tick()
        return passed

    def _check_without_triton(self, kernels: KernelSet) -> _PassedSet | None:
        """Check the compiled candidate that is like `kernels` but has no Triton kernels.

        Return None if there is no such candidate, or if that candidate fails.
        """
        for other in chain.from_iterable(self._job.kernel_candidates):
            if other.name == kernels.name and other.compiles and not other.uses_triton:
                return self._check_set(other)
        return None

    def _check_set(self, kernels: KernelSet) -> _PassedSet | None:
        """Open, check and time a set. If it fails, log a warning and return None.

        A set that has failed before gives None at once.
        """
        if kernels in self._failed_sets:
            return None
        try:
            self._run_on_all_ranks(kernels.open)
            return self._recall_or_check(kernels)
        except _CheckFailed as failure:
            self._failed_sets.append(kernels)
            log.warning("The %s kernels fail here, and are not used. %s", kernels.label, failure)
            return None

    def _recall_or_check(self, kernels: KernelSet) -> _PassedSet:
        """Check and time a set, unless every rank has a record that it passed before.

        Raise `_CheckFailed` if the set fails. If only its CUDA graphs fail, the set passes without
        them.
        """
        config = self._job.config
        wants_graphs = not why_no_graphs(config, self._job.layout, kernels)
        record = passed_checks.record_path(config, self._seq_lengths, kernels, wants_graphs)
        by_rank = self._coordinator.gather(passed_checks.read_seconds(record))
        recorded_seconds = [seconds for seconds in by_rank if seconds is not None]
        if len(recorded_seconds) == len(by_rank):
            return _PassedSet(kernels, uses_graphs=wants_graphs, seconds=max(recorded_seconds))

        log.info("Checking the %s kernels against the plain path", kernels.label)
        self._check_values(kernels)
        seconds = self._check_graphs(kernels) if wants_graphs else None
        uses_graphs = seconds is not None
        if seconds is None:
            time_eager_pass = partial(self._kernel_check.time_eager_pass, kernels)
            seconds = max(self._run_on_all_ranks(time_eager_pass))
        if uses_graphs == wants_graphs:  # graphs that failed are tried again by the next job
            passed_checks.write_seconds(record, seconds)
        return _PassedSet(kernels, uses_graphs=uses_graphs, seconds=seconds)

    @cached_property
    def _kernel_check(self) -> KernelCheck:
        """The check, with the plain path's results. It is built only if some set needs it."""
        kernel_check = KernelCheck(self._job, self._groups, self._seq_lengths)
        # Computing the reference here keeps its failure from being blamed on a candidate.
        _ = kernel_check.reference
        return kernel_check

    def _check_values(self, kernels: KernelSet) -> None:
        """Raise `_CheckFailed` if the set crashes on any rank, or computes something wrong."""
        kernel_check = self._kernel_check
        layout = self._job.layout
        ranks_share_a_layer = layout.tensor * layout.context > 1
        # The dry run finds crashes without communicating, by means of fake process groups. Under
        # `tp_comm_overlap` the ranks communicate through Transformer Engine's own buffers instead.
        if ranks_share_a_layer and not kernels.overlaps_tp_comm:
            self._run_on_all_ranks(partial(kernel_check.dry_run, kernels))
        self._run_on_all_ranks(partial(kernel_check.check, kernels))

    def _check_graphs(self, kernels: KernelSet) -> float | None:
        """Return the seconds that a CUDA graph's replay takes, or None if the graphs fail."""
        try:
            return max(self._run_on_all_ranks(partial(self._kernel_check.check_graphs, kernels)))
        except _CheckFailed as failure:
            subject = f"CUDA graphs of the {kernels.label} kernels"
            log.warning("%s fail here, and are not used. %s", subject, failure)
            return None

    def _run_on_all_ranks[T](self, work: Callable[[], T]) -> Sequence[T]:
        """Return each rank's result of `work`. If it raises on any, all raise `_CheckFailed`."""
        outcome: T | _CheckFailed
        try:
            outcome = work()
        except Exception as error:  # a compiler's, a library's, or a lack of memory
            outcome = _CheckFailed(
                str(error) if isinstance(error, Mismatch) else summarize_error(error)
            )
            _require_working_device(outcome)
        outcomes = self._coordinator.gather(outcome)
        failed_ranks = [
            rank for rank, outcome in enumerate(outcomes) if isinstance(outcome, _CheckFailed)
        ]
        if failed_ranks:
            raise _CheckFailed(f"{describe_ranks(failed_ranks)}: {outcomes[failed_ranks[0]]}")
        return [outcome for outcome in outcomes if not isinstance(outcome, _CheckFailed)]


def _require_working_device(cause: Exception) -> None:
    """Raise `TrainingError` if a failed kernel has left the GPU unusable.

    After an illegal memory access, CUDA refuses all further work of the process.
    """
    try:
        wait_for_device()
    except RuntimeError:
        raise TrainingError(
            f"The kernels that were being checked left the GPU unusable ({cause}). Name others in "
            "train.kernels, or set train.cuda_graphs=false or train.compile=false."
        ) from None


def _previous_kernel_name(job: Job) -> str | None:
    """Return the name of the set that a resumed run last used on this kind of device, if any."""
    if not job.resume_from:
        return None
    earlier_jobs = read_starts(job.config.run_dir)
    names = [entry.get("kernels") for entry in earlier_jobs if entry.get("device") == device_name()]
    return names[-1] if names else None
