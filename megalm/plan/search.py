"""Searches for the fastest layouts in which a run fits, for `megalm check --suggest`.

The search has two levels. The outer one goes through the ways to divide the GPUs among the kinds
of parallelism. For each, the inner one tunes how many layers are checkpointed and each phase's
micro-batch size. "Checkpointing" here is always activation checkpointing, as in `train.recompute`.
Every config here must be resolved.
"""

import json
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from megalm.config import Layout, RunConfig, parse_config
from megalm.config.layer import divisors
from megalm.config.model import FP32_BYTES
from megalm.config.timeline import timeline
from megalm.config.training import ParallelConfig, TrainConfig
from megalm.errors import UserError
from megalm.family.activations import bytes_per_value
from megalm.plan.memory import BYTES_PER_GIB, RankState, largest_total, peak_memory, states_by_rank
from megalm.plan.micro_batch import (
    fit_phase_to_layout,
    memory_of_largest_phase,
    micro_batch_sizes,
    usable_bytes,
)
from megalm.plan.speed import (
    Cluster,
    StateSeconds,
    run_cost,
    spans_to_run,
    state_seconds,
    step_seconds,
)
from megalm.plan.work import SampleWork

_MAX_INTERLEAVE = 8
_HYBRID_GROUP_NODES = (1, 4, 16)  # the sizes of shard groups to try, beside that of all ranks
_MAX_USEFUL_RANK_TOKENS = 1 << 16  # in a micro-batch on one rank; a larger one is no faster
# The keys that a suggestion may override, beside the micro-batch sizes.
_SEARCHED_KEYS = {
    "parallel": (
        "tensor",
        "pipeline",
        "context",
        "expert",
        "fsdp",
        "sequence",
        "interleave",
        "stage_layers",
    ),
    "train": ("recompute", "recompute_layers", "fit_micro_batch"),
}
_ALWAYS_STATED_KEYS = ("tensor", "pipeline")


@dataclass(frozen=True)
class Suggestion:
    """A layout that fits. `megalm check --json` prints the fields under these names."""

    overrides: list[str]  # the `key=value` settings that give it
    memory_gib: float  # of the rank that needs most
    tokens_per_s: float


@dataclass
class _PhaseGroup:
    """Phases with the same length, batch size and masking rate, and so the same micro-batch."""

    config: RunConfig  # the first phase's, without checkpointing
    work: SampleWork
    steps: float = 0  # of all these phases, at their full batch size; a ramp's steps count less
    phase_numbers: list[int] = field(default_factory=list)  # indices into `phase_configs()`


class _Candidate(NamedTuple):
    """One way to divide the GPUs, as a `parallel` section and as the layout that it gives."""

    parallel: ParallelConfig
    layout: Layout


class _Tuning(NamedTuple):
    """The settings that are tuned within a layout. Of two tunings, the faster sorts first."""

    seconds: float  # of the whole run
    checkpointed_layers: int  # in each stage
    micro_batch_sizes: list[int]  # for each `_PhaseGroup`


def suggest_layouts(
    config: RunConfig,
    cluster: Cluster,
    gpu_gib: float,
    max_count: int = 10,
    *,
    keeps_recompute: bool = False,
) -> list[Suggestion]:
    """Return the fastest layouts that fit GPUs of `gpu_gib`, with the fastest first.

    Each set of tensor, pipeline, context and expert sizes comes at most once with FSDP and once
    without, with its best shard groups, interleaving, checkpointing and micro-batch sizes. With
    `keeps_recompute`, every layout has the config's own checkpointing.
    """
    search = _LayoutSearch(config, cluster, gpu_gib, keeps_recompute)
    # Each candidate comes with a lower bound on its time, and the most promising is tuned first.
    bounded = [(search.min_seconds(option.layout), option) for option in search.candidates()]
    bounded.sort(key=lambda pair: pair[0])

    # A key of these two is the tensor, pipeline, context and expert sizes, and whether FSDP is on.
    best_seconds: dict[tuple[int, ...], float] = {}
    best_suggestions: dict[tuple[int, ...], Suggestion] = {}
    for min_seconds, candidate in bounded:
        # Stop once `max_count` layouts beat this bound, as all later bounds are higher still.
        times = sorted(best_seconds.values())
        if len(times) >= max_count and min_seconds >= times[max_count - 1]:
            break
        layout = candidate.layout
        sizes = (layout.tensor, layout.pipeline, layout.context, layout.expert, layout.fsdp > 1)
        seconds_to_beat = best_seconds.get(sizes, math.inf)
        if min_seconds >= seconds_to_beat:
            continue
        tuning = search.best_tuning(layout)
        if tuning is None or tuning.seconds >= seconds_to_beat:
            continue
        try:
            best_suggestions[sizes] = search.build_suggestion(candidate, tuning)
        except UserError:  # `megalm train` would refuse it too
            continue
        best_seconds[sizes] = tuning.seconds

    ranked = sorted(best_suggestions.values(), key=lambda suggestion: -suggestion.tokens_per_s)
    return ranked[:max_count]


class _LayoutSearch:
    """The steps of the search for one run on one cluster."""

    def __init__(
        self, config: RunConfig, cluster: Cluster, gpu_gib: float, keeps_recompute: bool
    ) -> None:
        self._config = config
        self._keeps_recompute = keeps_recompute
        self._cluster = cluster
        self._memory_limit = usable_bytes(gpu_gib)
        self._groups = _group_phases(config)
        self._state_seconds: dict[Layout, StateSeconds] = {}  # a cache of `state_seconds`
        # The number of replicas must divide every batch size of the run.
        all_phases = [span.config for span in timeline(config)] + config.phase_configs()
        self._batch_divisor = math.gcd(*(phase.train.global_batch_size for phase in all_phases))

    def candidates(self) -> Iterator[_Candidate]:
        """Yield each valid division of the GPUs in which the model's state alone may fit."""
        first_phase = self._groups[0].config.with_train(micro_batch_size=1)
        for parallel in self._parallel_sections():
            if not self._may_hold_state(parallel):
                continue
            config = first_phase.with_changes(parallel=parallel)
            try:
                layout = Layout.from_config(config, self._cluster.gpus)
            except UserError:
                continue
            yield _Candidate(parallel, layout)

    def _parallel_sections(self) -> Iterator[ParallelConfig]:
        """Yield the `parallel` sections whose sizes divide the GPUs, the model and the batches."""
        model = self._config.model
        gpus = self._cluster.gpus
        expert_count = model.experts.count if model.experts else 1
        tensor_sizes = divisors(math.gcd(gpus, *model.tensor_split_sizes().values()))
        data_sizes = divisors(math.gcd(gpus, self._batch_divisor))
        for tensor, data in product(tensor_sizes, data_sizes):
            if gpus % (tensor * data):
                continue
            remaining_ranks = gpus // (tensor * data)
            for context in divisors(math.gcd(remaining_ranks, model.heads // tensor)):
                pipeline = remaining_ranks // context
                interleaves = range(1, self._max_interleave(data, pipeline) + 1)
                expert_sizes = divisors(math.gcd(data * context, expert_count))
                shardings = [
                    (expert, fsdp)
                    for expert in expert_sizes
                    for fsdp in self._fsdp_settings(tensor, expert, data * context)
                ]
                for interleave, (expert, fsdp) in product(interleaves, shardings):
                    yield self._config.parallel.with_changes(
                        tensor=tensor,
                        sequence=tensor > 1,
                        context=context,
                        pipeline=pipeline,
                        interleave=interleave,
                        stage_layers=None,
                        expert=expert,
                        fsdp=fsdp,
                    )

    def _fsdp_settings(self, tensor: int, expert: int, ranks: int) -> list[bool | int]:
        """Return the values of `parallel.fsdp` to try on so many data x context ranks."""
        if ranks == 1:
            return [False]
        group_sizes = [nodes * self._cluster.per_node // tensor for nodes in _HYBRID_GROUP_NODES]
        hybrid = [size for size in group_sizes if 1 < size < ranks and ranks % size == 0]
        # A group must hold all the experts.
        return [False, True, *(size for size in hybrid if size % expert == 0)]

    def _max_interleave(self, data: int, pipeline: int) -> int:
        """Return the most model chunks to try on a rank, or 0 if there are too few layers."""
        # Interleaving needs a number of micro-batches that is a multiple of the pipeline's size.
        can_interleave = pipeline > 1 and self._batch_divisor % (data * pipeline) == 0
        limit = _MAX_INTERLEAVE if can_interleave else 1
        return min(self._config.model.layers // pipeline, limit)

    def _may_hold_state(self, parallel: ParallelConfig) -> bool:
        """Return whether the layers' weights, their gradients and one moment fit on a GPU.

        Their size is a quick lower bound on the memory, which spares building most layouts.
        """
        model = self._config.model
        parameters = model.layer_parameters * model.layers
        moment_bytes = FP32_BYTES * parameters.total / self._cluster.gpus
        if parallel.fsdp:  # the weights and gradients are divided as the moment is, at best
            return 3 * moment_bytes <= self._memory_limit
        bytes_per_parameter = bytes_per_value(self._config) + FP32_BYTES
        dense_bytes = bytes_per_parameter * parameters.tensor_split
        expert_bytes = bytes_per_parameter * parameters.experts / parallel.expert
        rank_bytes = (dense_bytes + expert_bytes) / (parallel.tensor * parallel.pipeline)
        return rank_bytes <= self._memory_limit - moment_bytes

    def min_seconds(self, layout: Layout) -> float:
        """Return the run's time in this layout with unlimited memory."""
        group_seconds = []
        for group in self._groups:
            sizes = _useful_micro_batch_sizes(group, layout)
            group_seconds.append(min(self._group_seconds(group, size, 0, layout) for size in sizes))
        return sum(group_seconds)

    def best_tuning(self, layout: Layout) -> _Tuning | None:
        """Return the fastest tuning that fits in memory, or None if none does.

        All phases checkpoint the same layers, and each has its own micro-batch size.
        """
        states = states_by_rank(self._config, layout)
        if max(state.state_bytes for state in states.values()) > self._memory_limit:
            return None
        # For each group: the fewest layers to checkpoint, by micro-batch size.
        needs_by_group = []
        for group in self._groups:
            needs = self._min_checkpointed_layers(group, layout, states)
            if not needs:
                return None
            needs_by_group.append(needs)

        # Checkpointing more layers than some micro-batch size needs would only cost time.
        fewest_layers = max(min(needs.values()) for needs in needs_by_group)
        layer_counts = {layers for needs in needs_by_group for layers in needs.values()}
        return min(
            self._tune_micro_batches(layout, layers, needs_by_group)
            for layers in layer_counts
            if layers >= fewest_layers
        )

    def _min_checkpointed_layers(
        self, group: _PhaseGroup, layout: Layout, states: dict[int, RankState]
    ) -> dict[int, int]:
        """Return, for each micro-batch size that can fit, the fewest layers to checkpoint.

        `states` is the result of `states_by_rank` for this layout.
        """
        layer_counts = range(max(layout.stage_layers) + 1)
        needs = {}
        for size in _useful_micro_batch_sizes(group, layout):

            def fits(layers: int, size: int = size) -> bool:
                config, phase_layout = self._apply_tuning(group, size, layers, layout)
                return peak_memory(config, phase_layout, states) <= self._memory_limit

            if not fits(layer_counts[-1]):
                break  # nor will any larger size
            needs[size] = bisect_left(layer_counts, True, key=fits)  # the first count that fits
        return needs

    def _tune_micro_batches(
        self, layout: Layout, layers: int, needs_by_group: list[dict[int, int]]
    ) -> _Tuning:
        """Return the tuning that checkpoints `layers`, with the fastest micro-batches that fit.

        `needs_by_group` has each group's result of `_min_checkpointed_layers`.
        """
        group_seconds = []
        group_sizes = []
        for group, needs in zip(self._groups, needs_by_group, strict=True):
            sizes = [size for size, needed_layers in needs.items() if needed_layers <= layers]
            seconds, size = min((self._group_seconds(group, n, layers, layout), n) for n in sizes)
            group_seconds.append(seconds)
            group_sizes.append(size)
        return _Tuning(sum(group_seconds), layers, group_sizes)

    def _group_seconds(self, group: _PhaseGroup, size: int, layers: int, layout: Layout) -> float:
        """Return a group's total time at this micro-batch size, with `layers` checkpointed."""
        if layout not in self._state_seconds:
            self._state_seconds[layout] = state_seconds(self._config, layout, self._cluster)
        state = self._state_seconds[layout]
        config, phase_layout = self._apply_tuning(group, size, layers, layout)
        seconds = step_seconds(config, phase_layout, self._cluster, group.work, state)
        return group.steps * seconds

    def _apply_tuning(
        self, group: _PhaseGroup, size: int, layers: int, layout: Layout
    ) -> tuple[RunConfig, Layout]:
        """Return a group's config and layout at this micro-batch size and `layers` checkpointed."""
        recompute_keys = self._recompute_keys(layers, layout)
        config = group.config.with_train(micro_batch_size=size, **recompute_keys)
        return fit_phase_to_layout(config, layout)

    def _recompute_keys(self, layers: int, layout: Layout) -> dict[str, Any]:
        """Return the `train` keys that checkpoint so many layers in each stage, or those kept."""
        if self._keeps_recompute:
            train = self._config.train
            return {"recompute": train.recompute, "recompute_layers": train.recompute_layers}
        if layers == 0:
            return {"recompute": "none", "recompute_layers": None}
        if layers < max(layout.stage_layers):
            return {"recompute": "full", "recompute_layers": layers}
        return {"recompute": "full", "recompute_layers": None}

    def build_suggestion(self, candidate: _Candidate, tuning: _Tuning) -> Suggestion:
        """Return the suggestion, with the figures that `megalm check` would give its overrides.

        Raise `UserError` if `megalm train` would refuse them.
        """
        size_by_phase = [0] * (len(self._config.phases) + 1)
        for group, size in zip(self._groups, tuning.micro_batch_sizes, strict=True):
            for number in group.phase_numbers:
                size_by_phase[number] = size
        config = self._config.with_changes(parallel=candidate.parallel)
        config = config.with_micro_batches(size_by_phase)
        config = config.with_train(
            **self._recompute_keys(tuning.checkpointed_layers, candidate.layout)
        )
        if config.train.rampup_batch_size:
            config = config.with_train(fit_micro_batch=True)

        parse_config(config.model_dump(mode="json"), "a suggestion")  # only to validate it
        gpus = self._cluster.gpus
        layout = Layout.from_config(config.fit_micro_batch(gpus), gpus)
        memory = memory_of_largest_phase(config, layout)
        cost = run_cost(config, layout, self._cluster)
        return Suggestion(
            overrides=_overrides(self._config, config),
            memory_gib=largest_total(memory) / BYTES_PER_GIB,
            tokens_per_s=cost.tokens / cost.seconds,
        )


def _group_phases(config: RunConfig) -> list[_PhaseGroup]:
    """Return the run's phases, grouped so that those of the same shape are tuned only once."""
    samples_by_phase = Counter[int]()
    number = 0
    for span in spans_to_run(config):
        number = config.phase_number(span.start, at_least=number)
        steps = span.steps or 1  # a span whose end is not known counts as one step
        samples_by_phase[number] += steps * span.config.train.global_batch_size

    untuned = config.with_train(recompute="none", recompute_layers=None, fit_micro_batch=False)
    groups: dict[tuple[int, int, float | None], _PhaseGroup] = {}
    for number, phase in enumerate(untuned.phase_configs()):
        batch_size = phase.train.global_batch_size
        shape = (phase.data.seq_length, batch_size, phase.model.masking_rate)
        if shape not in groups:
            groups[shape] = _PhaseGroup(phase, SampleWork.from_config(phase))
        groups[shape].steps += samples_by_phase[number] / batch_size
        groups[shape].phase_numbers.append(number)
    return list(groups.values())


def _useful_micro_batch_sizes(group: _PhaseGroup, layout: Layout) -> list[int]:
    """Return the micro-batch sizes that are worth trying, from the smallest."""
    largest = max(_MAX_USEFUL_RANK_TOKENS * layout.context / group.config.data.seq_length, 1)
    return [size for size in micro_batch_sizes(group.config, layout) if size <= largest]


def _overrides(original: RunConfig, suggested: RunConfig) -> list[str]:
    """Return the `key=value` overrides that turn the original config into the suggested one.

    A searched key is left out only if both configs have its default.
    """
    defaults = {"parallel": ParallelConfig(), "train": TrainConfig()}
    settings = {}
    for section, names in _SEARCHED_KEYS.items():
        for name in names:
            default = getattr(defaults[section], name)
            old = getattr(getattr(original, section), name)
            new = getattr(getattr(suggested, section), name)
            if name in _ALWAYS_STATED_KEYS or old != default or new != default:
                settings[f"{section}.{name}"] = new
    settings["train.micro_batch_size"] = suggested.train.micro_batch_size
    for number, phase in enumerate(suggested.phases):
        if phase.train.micro_batch_size:
            settings[f"phases.{number}.train.micro_batch_size"] = phase.train.micro_batch_size
    return [f"{key}={_override_text(value)}" for key, value in settings.items()]


def _override_text(value: Any) -> str:
    """Return a value as it is typed in an override, such as `true`, `null` or `full`."""
    return value if isinstance(value, str) else json.dumps(value)
