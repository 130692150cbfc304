"""The length, batch, memory and epochs of each phase."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

from megalm.commands.checking.tables import aligned
from megalm.config import Layout, RunConfig
from megalm.config.timeline import timeline
from megalm.data.tokenizers.base import Tokenizer
from megalm.plan.epochs import epochs_by_source
from megalm.plan.fitting import fitted_to
from megalm.plan.memory import memory_by_rank
from megalm.urls import without_secrets


def phase_plans(
    config: RunConfig, layout: Layout, tokenizer: Tokenizer | None
) -> Iterator[dict[str, Any]]:
    spans = list(timeline(config))
    epochs = epochs_by_source(config, spans, tokenizer) if config.data.blend else repeat({})
    for span, by_source in zip(spans, epochs, strict=False):
        own = span.config
        memory = (
            [rank.total / 2**30 for rank in memory_by_rank(*fitted_to(own, layout))]
            if own.model.vocab_size
            else []
        )
        yield {
            "first_step": span.start.step + 1,
            "steps": span.steps,
            "tokens": span.steps and span.steps * span.step_tokens,
            "seq_length": own.data.seq_length,
            "global_batch_size": own.train.global_batch_size,
            "memory_gib": max(memory, default=None),
            "epochs": {without_secrets(name): count for name, count in by_source.items()},
        }


def phase_lines(phases: list[dict[str, Any]]) -> Iterator[str]:
    def shown(value: float | None, form: str) -> str:
        return "?" if value is None else format(value, form)

    table = [["steps", "length", "batch", "tokens", "GiB"]]
    for own in phases:
        last = own["steps"] and own["first_step"] + own["steps"] - 1
        sizes = (shown(own[key], ",") for key in ("seq_length", "global_batch_size", "tokens"))
        table.append(
            [f"{own['first_step']:,}-{shown(last, ',')}", *sizes, shown(own["memory_gib"], ".2f")]
        )
    epochs = (
        ", ".join(f"{name} {shown(n, '.3g')}" for name, n in own["epochs"].items())
        for own in phases
    )
    yield "Phases, if all samples are full:"
    yield from map("  ".join, zip(aligned(table), ["epochs, about", *epochs], strict=True))
