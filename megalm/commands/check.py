"""`megalm check`: what a config will do, without its data or a GPU."""

import json
import os
import re
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import repeat
from typing import Any

from megalm.commands import arguments
from megalm.config import Layout, RunConfig, parse_config, spec_of
from megalm.config.layer import rounded_up
from megalm.config.paths import expand_path
from megalm.config.progress import Progress
from megalm.config.timeline import planned_steps, timeline, unreached
from megalm.config.training import RUN_LENGTHS
from megalm.data.locating import NO_DATA, check_source, named_sources
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.files import load_tokenizer
from megalm.dialects.loading import read_config
from megalm.errors import TrainingError, UserError
from megalm.optim.schedule import annealing, learning_rate, misfits, warmup_length
from megalm.plan.epochs import epochs_by_source
from megalm.plan.memory import RankMemory, memory_by_rank
from megalm.plan.parameters import parameter_count
from megalm.urls import without_secrets


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_config(parser)
    add = parser.add_argument
    add("--world-size", type=arguments.number(int, 1), help="default: tensor x pipeline")
    about = "updates, from 0, to give the learning rate of"
    add("--lr-at", type=_updates, metavar="0,1,500", help=about)
    add("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    config, report = read_config(args.config, args.overrides)
    ranks = args.world_size or config.parallel.replica_ranks
    config = _with_anneal(config.fitted(ranks))
    layout, notes = Layout.of(config, ranks), _missing_files(config)
    if config.export.at_end:
        spec_of(config.model).hf_class(config.data.seq_length)
    vocab_size, of_start = _try_start(config)
    notes += of_start
    tokenizer = None
    try:
        tokenizer = load_tokenizer(config.tokenizer.name, download=vocab_size is None)
        size = len(spec_of(config.model).prepare_tokenizer(tokenizer))
        config.check_vocabulary(size)
        vocab_size = vocab_size or rounded_up(size, config.model.vocab_multiple)
    except UserError as error:
        notes.append(str(error))
    parameters, memory = None, []
    if vocab_size:
        config = config.changed(model=config.model.changed(vocab_size=vocab_size))
        config = config.resolved(vocab_size)
        needs = (_memory(span.config, ranks) for span in timeline(config))
        memory = max(needs, key=lambda own: max(rank.total for rank in own))
        parameters = parameter_count(config.model)
    else:
        notes.append("Parameters and memory depend on the tokenizer, or on model.vocab_size.")
    train, updates = config.train, args.lr_at or _landmarks(config)
    plan: dict[str, Any] = {
        "family": config.model.family,
        "dialect": report.dialect,
        "parameters": parameters,
        "steps": None if train.epochs or train.hours else planned_steps(config),
        "global_batch_size": train.global_batch_size,
        "micro_batch_size": train.micro_batch_size,
        "lr": {str(update): _learning_rate(config, update) for update in updates},
        "notes": notes + misfits(config) + unreached(config) + report.notes(),
    }
    if config.has_phases:
        plan["phases"] = list(_phases(config, ranks, tokenizer))
    if args.json:
        print(json.dumps(plan | {"memory": [asdict(m) | {"total": m.total} for m in memory]}))
    else:
        print(*_lines(plan, config, layout, memory), sep="\n")


def _with_anneal(config: RunConfig) -> RunConfig:
    """As it begins. Only the checkpoint's manifest is read."""
    if (given := config.anneal.checkpoint) is None:
        return config
    path = expand_path(given, "anneal.checkpoint")
    files = [*sorted(path.glob("checkpoints/step_*/manifest.json")), *path.glob("manifest.json")]
    try:
        manifest = json.loads(files[-1].read_bytes())
        saved = parse_config(manifest.get("phased") or manifest["config"], str(files[-1]))
        return annealing(config, saved, Progress(**manifest["progress"]), begins=True)
    except (IndexError, OSError, ValueError, KeyError, TypeError):
        raise UserError(f"anneal.checkpoint: {path} holds no readable megalm checkpoint.") from None


def _memory(phase: RunConfig, ranks: int) -> list[RankMemory]:
    return memory_by_rank(phase := phase.fitted(ranks), Layout.of(phase, ranks))


def _phases(config: RunConfig, ranks: int, tokenizer: Tokenizer | None) -> Iterator[dict[str, Any]]:
    spans = list(timeline(config))
    epochs = epochs_by_source(config, spans, tokenizer) if config.data.blend else repeat({})
    for span, by_source in zip(spans, epochs, strict=False):
        own = span.config
        memory = (
            [rank.total / 2**30 for rank in _memory(own, ranks)] if own.model.vocab_size else []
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


def _phase_lines(phases: list[dict[str, Any]]) -> Iterator[str]:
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
    yield from map("  ".join, zip(_aligned(table), ["epochs, about", *epochs], strict=True))


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    return ["".join(map(str.rjust, row, widths)) for row in table]


def _learning_rate(config: RunConfig, update: int) -> float | None:
    """None where it depends on the data or the clock."""
    schedule = config.schedule
    decays = schedule.kind not in ("constant", "inverse_power") and update > schedule.warmup_steps
    if schedule.hours or (config.train.epochs and (decays or schedule.warmup_share)):
        return None
    return learning_rate(config, update)


def _landmarks(config: RunConfig) -> list[int]:
    steps, warmup = planned_steps(config), int(warmup_length(config))
    if steps and (first := config.anneal.after_step):
        return sorted({first, (first + steps) // 2, steps - 1})
    if steps is None:
        if config.schedule.warmup_share:
            return [0]
        return sorted({0, warmup // 2, warmup, 10 * warmup})
    return sorted({0, min(warmup, steps - 1), steps // 4, steps // 2, 3 * steps // 4, steps - 1})


def _learning_rates(plan: dict[str, Any], config: RunConfig) -> str:
    if hours := config.schedule.hours:
        times = sorted({0, warmup_length(config), hours / 2, hours})
        return "by hour: " + ", ".join(f"{learning_rate(config, 0, t):.3g} at {t:g}" for t in times)
    shown = {update: "unknown" if lr is None else f"{lr:.3g}" for update, lr in plan["lr"].items()}
    return "by update: " + ", ".join(f"{rate} at {update}" for update, rate in shown.items())


def _missing_files(config: RunConfig) -> list[str]:
    data, notes = config.data, [] if config.data.blend else [NO_DATA]
    paths = {"run.dir": config.run.dir, "data.cache_dir": data.cache_dir}
    paths["train.init_from"] = config.train.init_from
    checks: list[Callable[[], object]] = [partial(check_source, *s) for s in named_sources(config)]
    checks += [partial(expand_path, path, key) for key, path in paths.items() if path]
    for check in checks:
        try:
            check()
        except UserError as error:
            notes.append(str(error))
    return notes


def _try_start(config: RunConfig) -> tuple[int | None, list[str]]:
    """Refuses the weights that `train` would. That takes torch, and so a process of its own.

    Returns `model.vocab_size`, which they may decide, and notes.
    """
    size = config.model.vocab_size
    if (start := config.train.init_from) is None or config.anneal.checkpoint:
        return size, []
    try:
        expand_path(start, "train.init_from")
    except UserError:  # it has its note, as the job's script may set the variable
        return size, []
    with suppress(UserError):
        if any(config.run_dir.glob("checkpoints/step_*")):
            return size, [f"{config.run_dir} has checkpoints, so train.init_from is not used."]
    done = subprocess.run(
        [sys.executable, "-m", "megalm.commands.trying_start"],
        input=config.model_dump_json(),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    if done.returncode:
        raise TrainingError(f"train.init_from: opening {start} failed, as shown above.")
    verdict = json.loads(done.stdout.splitlines()[-1])
    if "refusal" in verdict:
        raise UserError(verdict["refusal"])
    return verdict["vocab_size"], list(verdict["notes"])


def _lines(
    plan: dict[str, Any], config: RunConfig, layout: Layout, memory: list[RankMemory]
) -> list[str]:
    count = "an unknown number of" if plan["parameters"] is None else f"{plan['parameters']:,}"
    train, model = config.train, config.model
    limits = [f"{value:,.12g} {key}" for key in RUN_LENGTHS if (value := getattr(train, key))]
    unit, per_step = model.seq_unit, train.global_batch_size * config.data.seq_length
    spans = [(span.steps or 0, span.config) for span in timeline(config)]
    whole = sum(steps * own.train.global_batch_size * own.data.seq_length for steps, own in spans)
    total = f", up to {whole:,} {unit} in all" if plan["steps"] else ""
    lines = [
        f"Config: {plan['dialect']}",
        f"Model: {model.family}, {model.layers} layers of {model.hidden_size}, {count} parameters",
        f"Step: {train.global_batch_size:,} samples, or up to {per_step:,} {unit}; "
        f"{layout.micro_batches:,} micro-batch(es) of {train.micro_batch_size} on each rank",
        f"Run: {' or '.join(limits)}{total}",
        f"Learning rate, {_learning_rates(plan, config)}",
        f"Layout: {layout}",
    ]
    if "phases" in plan:
        lines += _phase_lines(plan["phases"])
    if memory:
        when = ", in the phase that needs most" * config.has_phases
        lines.append(f"Memory of each rank in {config.train.precision}{when}, in GiB:")
        kinds = ("weights", "gradients", "optimizer", "tables", "activations", "total")
        columns = [name for name in kinds if any(getattr(m, name) for m in memory)]
        table = [["ranks", "parameters", *columns]]
        for m in memory:
            ranks = "-".join(map(str, dict.fromkeys(m.ranks)))
            sizes = (f"{getattr(m, name) / 2**30:.2f}" for name in columns)
            table.append([ranks, f"{m.parameters:,}", *sizes])
        lines += _aligned(table)
        lines.append("Activations are an estimate. CUDA, NCCL and the allocator need more.")
    return lines + [f"Note: {note}" for note in plan["notes"]]


def _updates(given: str) -> list[int]:
    return list(map(arguments.number(int, 0), re.split(r"\s*[,;]\s*|\s+", given.strip())))
