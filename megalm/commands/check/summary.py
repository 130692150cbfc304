"""Works out all that `megalm check` reports of a run: size, length, memory, speed and notes."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from megalm.commands.check import inputs
from megalm.config import Layout, RunConfig
from megalm.config.timeline import planned_steps, unreached_phase_warnings
from megalm.dialects.read_config import ConfigReport
from megalm.errors import UserError
from megalm.evaluation.tasks.catalog import check_tasks
from megalm.family.exportable import ExpectedExport, check_exportable, expected_export
from megalm.optim.lr_schedule import planned_lr, short_run_warnings, warmup_length
from megalm.plan.auto_fsdp import choose_fsdp
from megalm.plan.length import SECONDS_PER_HOUR, RunLength, SpanEstimate, estimate_run_length
from megalm.plan.memory import BYTES_PER_GIB, RankMemory, largest_total, memory_by_rank
from megalm.plan.micro_batch import (
    fit_phase_to_layout,
    fits_in_memory,
    has_auto_micro_batch,
    memory_of_largest_phase,
    with_largest_micro_batch,
)
from megalm.plan.parameters import parameter_count
from megalm.plan.search import Suggestion, suggest_layouts
from megalm.plan.source_contents import SourceContents
from megalm.plan.source_sizes import SourceSizes
from megalm.plan.speed import Cluster, run_cost
from megalm.plan.storage import Storage, estimate_storage
from megalm.plan.traffic import step_traffic_bytes
from megalm.urls import without_secrets

_DEFAULT_GPU_GIB = 80.0  # for the settings that are `auto`, without --gpu-memory
_UNKNOWN_SIZE_NOTE = "Parameters and memory depend on the tokenizer, or on model.vocab_size."
_SELECTIVE_RECOMPUTE_NOTE = (
    "train.recompute=selective cannot save the memory of the attention's scores, as fused "
    "attention keeps none. To save memory, use train.recompute=full, with "
    "train.recompute_layers for only some layers."
)


@dataclass(frozen=True)
class PhaseSummary:
    """The figures of one phase, or of one size of a batch ramp. The fields are the JSON's keys."""

    first_step: int
    steps: int | None
    tokens: int | None
    seq_length: int
    global_batch_size: int
    memory_gib: float | None  # of the rank that needs most
    epochs: dict[str, float | None]  # by source


@dataclass(frozen=True)
class RunSummary:
    """All that `megalm check` reports. A figure that cannot be told before the run is None."""

    config: RunConfig  # resolved if the vocabulary is known; without `auto` if it has a layout
    dialect: str  # the config's format: "native", or the name of another trainer's
    cluster: Cluster
    gpu_gib: float | None  # the value of --gpu-memory
    layout: Layout | None  # None if the config's layout cannot run, which --suggest allows
    parameters: int | None
    export: ExpectedExport
    length: RunLength
    lr_by_update: dict[int, float | None]
    memory: list[RankMemory]  # in the phase that needs most; empty if it is not known
    tokens_per_s: float | None  # on full samples
    # The weights and gradients that the busiest rank sends in a step of the first phase.
    traffic_bytes: int | None
    storage: Storage | None
    phases: list[PhaseSummary] | None  # None for a run without phases or a batch ramp
    suggestions: list[Suggestion] | None  # None without --suggest
    contents: dict[str, SourceContents]  # of each local source
    notes: list[str]

    @property
    def micro_batch_size(self) -> int | str:
        """The first phase's micro-batch size on this cluster, or "auto" if none was chosen."""
        train = self.config.fit_micro_batch(self.cluster.gpus).train
        return train.model_dump()["micro_batch_size"]

    @property
    def epochs(self) -> dict[str, float | None]:
        """The run's epochs over each source, by its name without any URL's credentials."""
        return _without_secret_names(self.length.epochs)

    @property
    def gpu_hours(self) -> float | None:
        seconds = self.length.seconds
        if seconds is None:
            return None
        return self.cluster.gpus * seconds / SECONDS_PER_HOUR

    @property
    def fits(self) -> bool:
        """Whether the run is known to fit GPUs of `gpu_gib`."""
        if not self.gpu_gib or not self.memory:
            return False
        return fits_in_memory(self.memory, self.gpu_gib)

    def to_json(self) -> dict[str, Any]:
        """Return the object that --json prints."""
        result: dict[str, Any] = {
            "family": self.config.model.family,
            "dialect": self.dialect,
            "parameters": self.parameters,
            "export": asdict(self.export),
            "steps": self.length.steps,
            "steps_are_exact": self.length.has_exact_steps,
            "tokens": self.length.tokens,
            "epochs": self.epochs,
            "global_batch_size": self.config.train.global_batch_size,
            "micro_batch_size": self.micro_batch_size,
            "lr": {str(update): lr for update, lr in self.lr_by_update.items()},
            "sources": {name: contents.to_json() for name, contents in self.contents.items()},
            "notes": self.notes,
            "tokens_per_s": self.tokens_per_s,
            "traffic_bytes": self.traffic_bytes,
            "storage": asdict(self.storage) if self.storage else None,
            "flops": self.length.flops,
            "gpu_hours": self.gpu_hours,
        }
        if self.phases is not None:
            result["phases"] = [asdict(phase) for phase in self.phases]
        if self.gpu_gib:
            result["fits"] = self.fits
        if self.suggestions is not None:
            result["layouts"] = [asdict(suggestion) for suggestion in self.suggestions]
        result["memory"] = [asdict(rank) | {"total": rank.total} for rank in self.memory]
        return result


def summarize_run(
    config: RunConfig,
    report: ConfigReport,
    cluster: Cluster,
    *,
    gpu_gib: float | None,
    suggest: bool,
    lr_at: list[int] | None,
) -> RunSummary:
    """Return the summary of a run, or raise `UserError` if the config cannot run.

    A file that is missing on this machine gives only a note. `report` is from reading the config,
    and the keyword arguments are the values of --gpu-memory, --suggest and --lr-at.
    """
    config = inputs.with_warmup(inputs.with_anneal(config))
    notes = []
    layout = None
    try:
        layout = _layout_on(config, cluster)
    except UserError as error:
        if not suggest:
            raise
        notes.append(f"The config's own layout cannot run. {error}")
    notes += inputs.missing_files(config)
    check_exportable(config)
    check_tasks(config.eval)

    config, tokenizer, vocabulary_notes = inputs.with_vocabulary(config)
    notes += vocabulary_notes
    is_resolved = config.model.vocab_size is not None  # without it, the model's size is unknown
    if not is_resolved:
        if gpu_gib:
            refusal = f"--gpu-memory: {_UNKNOWN_SIZE_NOTE} Set that key."
            raise UserError("\n".join([refusal, *vocabulary_notes]))
        notes.append(_UNKNOWN_SIZE_NOTE)

    suggestions = None
    if suggest and gpu_gib:
        suggestions = suggest_layouts(config, cluster, gpu_gib)

    memory = []
    tokens_per_s = None
    traffic_bytes = None
    if layout and is_resolved:
        config, auto_notes = _without_auto(config, layout, gpu_gib)
        notes += auto_notes
        layout = _layout_on(config, cluster)
        memory = memory_of_largest_phase(config, layout)
        cost = run_cost(config, layout, cluster)
        tokens_per_s = cost.tokens / cost.seconds
        ranks = range(layout.pipeline)
        traffic_bytes = max(step_traffic_bytes(config, layout, rank) for rank in ranks)
    if config.train.recompute == "selective":
        notes.append(_SELECTIVE_RECOMPUTE_NOTE)

    source_sizes = SourceSizes(config, tokenizer)
    length = estimate_run_length(config, source_sizes, layout if is_resolved else None, cluster)
    expected = _expected_schedule_config(config, length)
    updates = lr_at or _default_lr_updates(expected)
    lr_by_update = {update: _planned_lr(expected, update) for update in updates}
    notes += short_run_warnings(expected) + _unreached_phase_notes(length) + report.notes()

    storage = None
    if layout and is_resolved:
        storage = estimate_storage(config, layout, length, cluster.per_node)
    phases = None
    if layout and config.has_phases:
        phases = [_summarize_phase(span, layout) for span in length.spans]
    return RunSummary(
        config=config,
        dialect=report.dialect,
        cluster=cluster,
        gpu_gib=gpu_gib,
        layout=layout,
        parameters=parameter_count(config.model) if is_resolved else None,
        export=expected_export(config, tokenizer.special if tokenizer else None),
        length=length,
        lr_by_update=lr_by_update,
        memory=memory,
        tokens_per_s=tokens_per_s,
        traffic_bytes=traffic_bytes,
        storage=storage,
        phases=phases,
        suggestions=suggestions,
        contents=source_sizes.contents,
        notes=notes,
    )


def _without_auto(
    config: RunConfig, layout: Layout, gpu_gib: float | None
) -> tuple[RunConfig, list[str]]:
    """Return the config with each `auto` decided as a job would on such GPUs, and notes on that."""
    gib = gpu_gib or _DEFAULT_GPU_GIB
    assumption = f"is for GPUs of {_DEFAULT_GPU_GIB:g} GiB; see --gpu-memory."
    notes = []
    if config.parallel.fsdp == "auto":
        config, layout, explanation = choose_fsdp(config, layout, gib)
        notes.append(explanation if gpu_gib else f"{explanation} The choice {assumption}")
    if has_auto_micro_batch(config) and not gpu_gib:
        notes.append(f"The micro-batch {assumption}")
    return with_largest_micro_batch(config, layout, gib), notes


def _layout_on(config: RunConfig, cluster: Cluster) -> Layout:
    """Return the layout that `megalm train` would take on the cluster, or raise `UserError`."""
    return Layout.from_config(config.fit_micro_batch(cluster.gpus), cluster.gpus)


def _expected_schedule_config(config: RunConfig, length: RunLength) -> RunConfig:
    """Return the config from which the expected learning rates follow.

    The warmup of a run of `train.epochs` can be fitted only now that its steps are estimated.
    """
    if config.train.epochs:
        # The steps are only an estimate, so a warmup that does not fit is a note and no error.
        with suppress(UserError):
            return inputs.with_warmup(length.expected)
    return length.expected


def _unreached_phase_notes(length: RunLength) -> list[str]:
    """Return a note for each phase that the run is expected not to reach, also for lack of time."""
    config = length.expected
    if config.train.hours and length.steps:
        config = config.with_train(steps=length.steps)
    return unreached_phase_warnings(config)


def _default_lr_updates(config: RunConfig) -> list[int]:
    """Return a few updates whose learning rates show the shape of the schedule."""
    steps = planned_steps(config)
    warmup = int(warmup_length(config))
    if steps is None:
        if config.schedule.warmup_share:
            return [0]
        return sorted({0, warmup // 2, warmup, 10 * warmup})
    last = steps - 1
    anneal_begins = config.anneal.after_step
    if anneal_begins:
        return sorted({anneal_begins, (anneal_begins + steps) // 2, last})
    return sorted({0, min(warmup, last), steps // 4, steps // 2, 3 * steps // 4, last})


def _planned_lr(config: RunConfig, update: int) -> float | None:
    """Return the learning rate of an update, or None if it depends on the data or the clock."""
    schedule = config.schedule
    if schedule.hours:
        return None
    if config.train.epochs:  # the number of steps is not known
        decay_needs_length = schedule.kind not in ("constant", "inverse_power")
        if schedule.warmup_share or (decay_needs_length and update > schedule.warmup_steps):
            return None
    return planned_lr(config, update)


def _summarize_phase(span: SpanEstimate, layout: Layout) -> PhaseSummary:
    config = span.config
    memory_gib = None
    if config.model.vocab_size:
        phase, phase_layout = fit_phase_to_layout(config, layout)
        memory_gib = largest_total(memory_by_rank(phase, phase_layout)) / BYTES_PER_GIB
    return PhaseSummary(
        first_step=span.first_step,
        steps=span.steps,
        tokens=span.tokens,
        seq_length=config.data.seq_length,
        global_batch_size=config.train.global_batch_size,
        memory_gib=memory_gib,
        epochs=_without_secret_names(span.epochs),
    )


def _without_secret_names(epochs: dict[str, float | None]) -> dict[str, float | None]:
    """Return the epochs by source, without the credentials that a source's URL may have."""
    return {without_secrets(name): count for name, count in epochs.items()}
