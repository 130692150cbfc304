"""`megalm check`: what a config will do, from arithmetic alone."""

import json
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from megalm.commands import arguments
from megalm.config import Layout, RunConfig, load_config
from megalm.config.paths import expand_path
from megalm.data.locating import check_source, named_sources
from megalm.data.tokenizer_files import load_tokenizer
from megalm.errors import UserError
from megalm.plan.memory import RankMemory, memory_by_rank
from megalm.plan.parameters import parameter_count
from megalm.plan.schedule import learning_rate


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--world-size", type=arguments.number(int, 1), help="default: tensor x pipeline")
    add("--lr-at", type=_updates, metavar="0,1,500", help="updates, from 0, to give the rate of")
    add("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    config = load_config(args.config, args.overrides)
    layout = Layout.of(config, args.world_size or config.parallel.tensor * config.parallel.pipeline)
    notes = _missing_files(config)
    vocab_size = config.model.vocab_size
    try:
        size = len(load_tokenizer(config.tokenizer.name, download=vocab_size is None))
        config.check_vocabulary(size)
        vocab_size = vocab_size or size
    except UserError as error:
        notes.append(str(error))
    parameters, memory = None, []
    if vocab_size:
        config = config.resolved(vocab_size)
        parameters, memory = parameter_count(config.model), memory_by_rank(config, layout)
    else:
        notes.append("Parameters and memory depend on the tokenizer, or on model.vocab_size.")
    steps = config.train.steps
    updates = args.lr_at or sorted({0, min(config.schedule.warmup_steps, steps - 1), steps - 1})
    plan = {
        "family": config.model.family,
        "dialect": "native",
        "parameters": parameters,
        "steps": steps,
        "global_batch_size": config.train.global_batch_size,
        "micro_batch_size": config.train.micro_batch_size,
        "lr": {str(update): learning_rate(config, update) for update in updates},
        "notes": notes,
    }
    if args.json:
        print(json.dumps(plan | {"memory": [asdict(m) | {"total": m.total} for m in memory]}))
    else:
        print(*_lines(plan, config, layout, memory), sep="\n")


def _missing_files(config: RunConfig) -> list[str]:
    data, notes = config.data, []
    checks: list[tuple[Callable[[str, str], object], str, str]] = [
        (check_source, name, key) for name, key in named_sources(data)
    ]
    paths = {"run.dir": config.run.dir, "data.cache_dir": data.cache_dir}
    paths["train.init_from"] = config.train.init_from
    for check, name, key in checks + [(expand_path, v, k) for k, v in paths.items() if v]:
        try:
            check(name, key)
        except UserError as error:
            notes.append(str(error))
    return notes


def _lines(
    plan: dict[str, Any], config: RunConfig, layout: Layout, memory: list[RankMemory]
) -> list[str]:
    count = "an unknown number of" if plan["parameters"] is None else f"{plan['parameters']:,}"
    rates = ", ".join(f"{rate:.3g} at {update}" for update, rate in plan["lr"].items())
    lines = [
        f"Model: {plan['family']}, {count} parameters",
        f"Run: {plan['steps']:,} steps of {plan['global_batch_size']:,} rows of "
        f"{config.data.seq_length:,} {config.model.row_unit}; {layout.micro_batches:,} "
        f"micro-batch(es) of {plan['micro_batch_size']} on each rank",
        f"Rate, by update: {rates}",
        f"Layout: {layout}",
    ]
    if memory:
        lines.append(f"Memory of each rank in {config.train.precision}, in GiB:")
        kinds = ("weights", "gradients", "optimizer", "tables", "activations", "total")
        columns = [name for name in kinds if any(getattr(m, name) for m in memory)]
        table = [["ranks", "parameters", *columns]]
        for m in memory:
            ranks = "-".join(map(str, dict.fromkeys(m.ranks)))
            sizes = (f"{getattr(m, name) / 2**30:.2f}" for name in columns)
            table.append([ranks, f"{m.parameters:,}", *sizes])
        widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
        lines += ["".join(map(str.rjust, row, widths)) for row in table]
        lines.append("Activations are an estimate. CUDA, NCCL and the allocator need more.")
    return lines + [f"Note: {note}" for note in plan["notes"]]


def _updates(given: str) -> list[int]:
    return list(map(arguments.number(int, 0), re.split(r"\s*[,;]\s*|\s+", given.strip())))
