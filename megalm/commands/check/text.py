"""Writes the summary of `megalm check` as lines of text and tables."""

from megalm.commands.check.summary import PhaseSummary, RunSummary
from megalm.config.training import RUN_LENGTHS
from megalm.family.exportable import ExpectedExport
from megalm.optim.lr_schedule import decay_begin, planned_lr, warmup_length
from megalm.plan.memory import BYTES_PER_GIB
from megalm.plan.micro_batch import USABLE_MEMORY_SHARE
from megalm.plan.parameters import active_parameter_count
from megalm.plan.speed import BETWEEN_NODES_BANDWIDTH, WITHIN_NODE_BANDWIDTH, Cluster
from megalm.plan.storage import Storage

_MAX_NAMED_SOURCES = 8  # in the line of epochs
# The attributes of a stage's memory, in bytes. "tables" are BLT's n-gram embeddings, and "buffers"
# are FSDP's.
_MEMORY_COLUMNS = ("weights", "gradients", "optimizer", "tables", "activations", "buffers", "total")


def summary_lines(summary: RunSummary) -> list[str]:
    """Return all that `megalm check` prints without --json."""
    lines = [
        f"Config: {summary.dialect}",
        _model_line(summary),
        _export_line(summary.export),
        _step_line(summary),
        _run_limits_line(summary),
        *_length_lines(summary),
        _lr_line(summary),
        f"Layout: {summary.layout or 'none; see the note'}",
    ]
    if summary.phases is not None:
        lines += _phase_lines(summary.phases)
    if summary.memory:
        lines += _memory_lines(summary)
    if summary.storage:
        lines += _storage_lines(summary.storage, summary.cluster)
    lines += _cost_lines(summary)
    if summary.gpu_gib:
        lines.append(_fit_line(summary, summary.gpu_gib))
    if summary.suggestions is not None:
        lines += _suggestion_lines(summary)
    if summary.tokens_per_s or summary.suggestions:
        lines.append(_speed_assumptions_line(summary.cluster))
    for name, contents in summary.contents.items():
        lines += contents.lines(name)
    return lines + [f"Note: {note}" for note in summary.notes]


def _model_line(summary: RunSummary) -> str:
    model = summary.config.model
    count = "an unknown number of" if summary.parameters is None else f"{summary.parameters:,}"
    line = (
        f"Model: {model.family}, {model.layers} layers of {model.hidden_size}, {count} parameters"
    )
    if model.experts and summary.parameters:
        line += f", {active_parameter_count(model):,} of them active for a token"
    return line


def _export_line(export: ExpectedExport) -> str:
    if export.obstacle:
        return f"Export: it would be refused. {export.obstacle}"
    return f"Export: as {export.architecture}"


def _step_line(summary: RunSummary) -> str:
    config = summary.config
    samples = config.train.global_batch_size
    positions = samples * config.data.seq_length
    line = f"Step: {samples:,} samples, or up to {positions:,} {config.model.seq_unit}"
    if summary.layout:
        count = summary.layout.micro_batches
        line += f"; {count:,} micro-batch(es) of {summary.micro_batch_size} on each rank"
    return line


def _run_limits_line(summary: RunSummary) -> str:
    """Return the line with the config's limits on the run, such as `1,000 steps or 2 hours`."""
    limits = []
    for unit in RUN_LENGTHS:
        limit = getattr(summary.config.train, unit)
        if limit:
            limits.append(f"{limit:,.12g} {unit}")
    return f"Run: {' or '.join(limits)}"


def _length_lines(summary: RunSummary) -> list[str]:
    """Return the lines with the run's steps and tokens, and its epochs over each source."""
    config = summary.config
    length = summary.length
    if length.steps is None or length.tokens is None:
        needed = "every source on this machine" if config.train.epochs else "the model's size"
        return [f"In all: steps, tokens, epochs and FLOPs are unknown without {needed}"]

    steps = f"{length.steps:,} steps"
    if not length.has_exact_steps:
        steps = f"about {steps}"
    if config.anneal.after_step:
        steps += f" after step {config.anneal.after_step:,}"

    epochs = summary.epochs
    unit = "tokens" if config.model.seq_unit == "tokens" else "bytes"  # BLT's tokens are bytes
    if config.model.has_full_sequences and length.has_exact_steps:
        tokens = f"{length.tokens:,} {unit}"
    else:
        tokens = f"about {_three_digits(length.tokens)} {unit}"
        are_all_sources_sized = bool(epochs) and None not in epochs.values()
        if not config.model.has_full_sequences and not are_all_sources_sized:
            tokens += " if all samples are full"
    return [f"In all: {steps}, {tokens}", _epochs_line(epochs)]


def _epochs_line(epochs: dict[str, float | None]) -> str:
    """Return the line that names the sources with the most epochs, and counts the others."""
    known = {name: count for name, count in epochs.items() if count is not None}
    named = sorted(known, key=lambda name: -known[name])[:_MAX_NAMED_SOURCES]
    phrases = [f"about {_three_digits(known[name])} epochs of {name}" for name in named]
    if len(known) > len(named):
        phrases.append(f"no more of {len(known) - len(named):,} other source(s)")
    unknown_count = len(epochs) - len(known)
    if unknown_count:
        phrases.append(f"unknown epochs for {unknown_count:,} source(s) that cannot be read here")
    return f"Data: {'; '.join(phrases) or 'none is named'}"


def _lr_line(summary: RunSummary) -> str:
    """Return the learning rate at some updates, or under `schedule.hours` at some hours."""
    config = summary.config
    hours = config.schedule.hours
    if hours:
        decay_from = decay_begin(config)
        midway = (decay_from + hours) / 2 if config.schedule.kind == "wsd" else hours / 2
        times = sorted({0, warmup_length(config), decay_from, midway, hours})
        points = [f"{planned_lr(config, 0, time):.3g} at {time:g}" for time in times]
        return f"Learning rate, by hour: {', '.join(points)}"
    points = [
        f"{_format_known(lr, '.3g', 'unknown')} at {update}"
        for update, lr in summary.lr_by_update.items()
    ]
    return f"Learning rate, by update: {', '.join(points)}"


def _phase_lines(phases: list[PhaseSummary]) -> list[str]:
    """Return a table with a row for each phase."""
    rows = [["steps", "length", "batch", "tokens", "GiB"]]
    epoch_column = ["epochs, about"]
    for phase in phases:
        last_step = None if phase.steps is None else phase.first_step + phase.steps - 1
        rows.append(
            [
                f"{phase.first_step:,}-{_format_known(last_step, ',')}",
                f"{phase.seq_length:,}",
                f"{phase.global_batch_size:,}",
                _format_known(phase.tokens, ","),
                _format_known(phase.memory_gib, ".2f"),
            ]
        )
        epochs = [f"{name} {_format_known(count, '.3g')}" for name, count in phase.epochs.items()]
        epoch_column.append(", ".join(epochs))
    return ["Phases:", *_table_with_text_column(rows, epoch_column)]


def _memory_lines(summary: RunSummary) -> list[str]:
    """Return the table of each pipeline rank's memory, without the columns that are all zero."""
    memory = summary.memory
    columns = [name for name in _MEMORY_COLUMNS if any(getattr(stage, name) for stage in memory)]
    rows = [["ranks", "parameters", *columns]]
    for stage in memory:
        first, last = stage.ranks
        ranks = str(first) if first == last else f"{first}-{last}"
        sizes = [f"{getattr(stage, name) / BYTES_PER_GIB:.2f}" for name in columns]
        rows.append([ranks, f"{stage.parameters:,}", *sizes])
    when = ", in the phase that needs most" if summary.config.has_phases else ""
    return [
        f"Memory of each rank in {summary.config.train.precision}{when}, in GiB:",
        *_right_aligned(rows),
        "Activations are an estimate. CUDA, NCCL and the allocator need more.",
    ]


def _storage_lines(storage: Storage, cluster: Cluster) -> list[str]:
    """Return the lines with the host memory and the disk space that checkpoints take."""
    host_gib = storage.host_bytes / BYTES_PER_GIB
    host = f"Host memory: a save takes {_three_digits(host_gib)} GiB on a rank"
    node_ranks = min(cluster.per_node, cluster.gpus)
    if node_ranks > 1:
        node_gib = storage.node_host_bytes / BYTES_PER_GIB
        host += f", or {_three_digits(node_gib)} on a node of {node_ranks}"
    disk = f"Disk: {_gigabytes(storage.checkpoint_bytes)} for a checkpoint"
    if storage.disk_bytes is None:
        disk += "; how many are kept depends on the run's length"
    else:
        disk += f", and {_gigabytes(storage.disk_bytes)} for up to {storage.checkpoints:,} at once"
    return [f"{host}. The processes and their data workers need more.", disk]


def _cost_lines(summary: RunSummary) -> list[str]:
    """Return the lines with the run's traffic, FLOPs, time and speed, as far as they are known."""
    lines = []
    if summary.traffic_bytes:
        size = _gigabytes(summary.traffic_bytes)
        lines.append(f"Traffic: a rank sends {size} of weights and gradients in a step")
    flops = summary.length.flops
    gpu_hours = summary.gpu_hours
    if flops and gpu_hours is not None:
        hours = gpu_hours / summary.cluster.gpus
        lines.append(
            f"Compute: about {flops:.3g} FLOPs; an estimated "
            f"{_three_digits(gpu_hours)} GPU hours, or {_three_digits(hours)} hours"
        )
    if summary.tokens_per_s:
        lines.append(f"Speed: an estimated {_three_digits(summary.tokens_per_s)} tokens/s")
    return lines


def _fit_line(summary: RunSummary, gpu_gib: float) -> str:
    """Return the line that says whether the run fits GPUs of `gpu_gib`."""
    if summary.memory:
        verdict = "fits" if summary.fits else "does not fit"
        usable_gib = USABLE_MEMORY_SHARE * gpu_gib
        line = f"It {verdict} GPUs of {gpu_gib:g} GiB, of which {usable_gib:.4g} GiB are usable."
    else:
        line = "Whether it fits is not known, for the reason in the notes."
    if not summary.fits and summary.suggestions is None:
        line += " --suggest lists the layouts that fit."
    return line


def _suggestion_lines(summary: RunSummary) -> list[str]:
    """Return the table of the layouts that --suggest found, or advice if there are none."""
    if not summary.suggestions:
        return [
            f"No layout of {summary.cluster.gpus:,} GPU(s) fits. Try another --world-size, a "
            "shorter data.seq_length, or a train.global_batch_size that divides among more ranks."
        ]
    rows = [["tokens/s", "GiB"]]
    override_column = ["overrides"]
    for suggestion in summary.suggestions:
        rows.append([_three_digits(suggestion.tokens_per_s), f"{suggestion.memory_gib:.1f}"])
        override_column.append(" ".join(suggestion.overrides))
    return ["Layouts that fit, fastest first:", *_table_with_text_column(rows, override_column)]


def _speed_assumptions_line(cluster: Cluster) -> str:
    return (
        f"Speed is an estimate, not a measurement: for GPUs of {cluster.tflops:g} TFLOP/s "
        f"and {cluster.memory_bandwidth / 1e9:.0f} GB/s of memory bandwidth, "
        f"{cluster.per_node} to a node, that each send {WITHIN_NODE_BANDWIDTH / 1e9:g} GB/s "
        f"within it and {BETWEEN_NODES_BANDWIDTH / 1e9:g} beyond."
    )


def _right_aligned(rows: list[list[str]]) -> list[str]:
    """Return a table's lines, with at least two spaces before each cell."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["".join(map(str.rjust, row, widths)) for row in rows]


def _table_with_text_column(rows: list[list[str]], texts: list[str]) -> list[str]:
    """Return a right-aligned table's lines, each followed by a text of any length."""
    return [f"{line}  {text}" for line, text in zip(_right_aligned(rows), texts, strict=True)]


def _format_known(value: float | None, format_spec: str, unknown: str = "?") -> str:
    """Return the formatted value, or the text `unknown` for None."""
    return unknown if value is None else format(value, format_spec)


def _gigabytes(size: int) -> str:
    """Return a number of bytes in GB, with three significant digits."""
    return f"{_three_digits(size / 1e9)} GB"


def _three_digits(estimate: float) -> str:
    """Return an estimate with three significant digits and no exponent, as in 12,300."""
    rounded = float(f"{estimate:.3g}")
    return f"{rounded:,.15g}"
