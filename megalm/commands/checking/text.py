"""The run and its memory, in words and tables."""

from typing import Any

from megalm.commands.checking.phases import phase_lines
from megalm.commands.checking.rates import rates_text
from megalm.commands.checking.tables import aligned
from megalm.config import Layout, RunConfig
from megalm.config.timeline import timeline
from megalm.config.training import RUN_LENGTHS
from megalm.plan.memory import RankMemory
from megalm.plan.parameters import active_parameter_count


def plan_lines(
    plan: dict[str, Any], config: RunConfig, layout: Layout | None, memory: list[RankMemory]
) -> list[str]:
    count = "an unknown number of" if plan["parameters"] is None else f"{plan['parameters']:,}"
    train, model, active, passes = config.train, config.model, "", ""
    if model.experts and plan["parameters"]:
        active = f", {active_parameter_count(model):,} of them active for a token"
    if layout:
        passes = (
            f"; {layout.micro_batches:,} micro-batch(es) of {plan['micro_batch_size']} on each rank"
        )
    limits = [f"{value:,.12g} {key}" for key in RUN_LENGTHS if (value := getattr(train, key))]
    unit, per_step = model.seq_unit, train.global_batch_size * config.data.seq_length
    spans = [(span.steps or 0, span.config) for span in timeline(config)]
    whole = sum(steps * own.train.global_batch_size * own.data.seq_length for steps, own in spans)
    total = f", up to {whole:,} {unit} in all" if plan["steps"] else ""
    lines = [
        f"Config: {plan['dialect']}",
        f"Model: {model.family}, {model.layers} layers of {model.hidden_size}, "
        f"{count} parameters{active}",
        f"Step: {train.global_batch_size:,} samples, or up to {per_step:,} {unit}{passes}",
        f"Run: {' or '.join(limits)}{total}",
        f"Learning rate, {rates_text(plan, config)}",
        f"Layout: {layout or 'none; see the note'}",
    ]
    if "phases" in plan:
        lines += phase_lines(plan["phases"])
    return lines + (_memory_lines(config, memory) if memory else [])


def _memory_lines(config: RunConfig, memory: list[RankMemory]) -> list[str]:
    when = ", in the phase that needs most" * config.has_phases
    kinds = ("weights", "gradients", "optimizer", "tables", "activations", "total")
    columns = [name for name in kinds if any(getattr(m, name) for m in memory)]
    table = [["ranks", "parameters", *columns]]
    for m in memory:
        ranks = "-".join(map(str, dict.fromkeys(m.ranks)))
        sizes = (f"{getattr(m, name) / 2**30:.2f}" for name in columns)
        table.append([ranks, f"{m.parameters:,}", *sizes])
    return [
        f"Memory of each rank in {config.train.precision}{when}, in GiB:",
        *aligned(table),
        "Activations are an estimate. CUDA, NCCL and the allocator need more.",
    ]
