"""`megalm check`: what a config will do, without its data or a GPU."""

import json
import os
import re
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from megalm.commands import arguments
from megalm.config import Layout, RunConfig, spec_of
from megalm.config.paths import expand_path
from megalm.config.training import RUN_LENGTHS
from megalm.data.locating import NO_DATA, check_source, named_sources
from megalm.data.tokenizers.files import load_tokenizer
from megalm.dialects.loading import read_config
from megalm.errors import TrainingError, UserError
from megalm.optim.schedule import learning_rate, misfits, warmup_length
from megalm.plan.memory import RankMemory, memory_by_rank
from megalm.plan.parameters import parameter_count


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
    config = config.fitted(ranks)
    layout, notes = Layout.of(config, ranks), _missing_files(config)
    if config.export.at_end:
        spec_of(config.model).hf_class(config.data.seq_length)
    notes += _try_start(config)
    vocab_size = config.model.vocab_size
    try:
        tokenizer = load_tokenizer(config.tokenizer.name, download=vocab_size is None)
        size = len(spec_of(config.model).prepare_tokenizer(tokenizer))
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
    train, updates = config.train, args.lr_at or _landmarks(config)
    plan = {
        "family": config.model.family,
        "dialect": report.dialect,
        "parameters": parameters,
        "steps": None if train.epochs or train.hours else train.steps,
        "global_batch_size": train.global_batch_size,
        "micro_batch_size": train.micro_batch_size,
        "lr": {str(update): _learning_rate(config, update) for update in updates},
        "notes": notes + misfits(config) + report.notes(),
    }
    if args.json:
        print(json.dumps(plan | {"memory": [asdict(m) | {"total": m.total} for m in memory]}))
    else:
        print(*_lines(plan, config, layout, memory), sep="\n")


def _learning_rate(config: RunConfig, update: int) -> float | None:
    """None where it depends on the data or the clock."""
    schedule = config.schedule
    decays = schedule.kind not in ("constant", "inverse_power") and update > schedule.warmup_steps
    if schedule.hours or (config.train.epochs and (decays or schedule.warmup_share)):
        return None
    return learning_rate(config, update)


def _landmarks(config: RunConfig) -> list[int]:
    steps, warmup = config.train.steps, int(warmup_length(config))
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
    checks: list[Callable[[], object]] = [partial(check_source, *s) for s in named_sources(data)]
    checks += [partial(expand_path, path, key) for key, path in paths.items() if path]
    for check in checks:
        try:
            check()
        except UserError as error:
            notes.append(str(error))
    return notes


def _try_start(config: RunConfig) -> list[str]:
    """Refuses the weights that `train` would. That takes torch, and so a process of its own."""
    if (start := config.train.init_from) is None:
        return []
    try:
        expand_path(start, "train.init_from")
    except UserError:  # it has its note, as the job's script may set the variable
        return []
    with suppress(UserError):
        if any(config.run_dir.glob("checkpoints/step_*")):
            return [f"{config.run_dir} has checkpoints, so train.init_from is not used."]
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
    return list(verdict["notes"])


def _lines(
    plan: dict[str, Any], config: RunConfig, layout: Layout, memory: list[RankMemory]
) -> list[str]:
    count = "an unknown number of" if plan["parameters"] is None else f"{plan['parameters']:,}"
    train, model = config.train, config.model
    limits = [f"{value:,.12g} {key}" for key in RUN_LENGTHS if (value := getattr(train, key))]
    unit, per_step = model.seq_unit, train.global_batch_size * config.data.seq_length
    total = f", up to {per_step * plan['steps']:,} {unit} in all" if plan["steps"] else ""
    lines = [
        f"Config: {plan['dialect']}",
        f"Model: {model.family}, {model.layers} layers of {model.hidden_size}, {count} parameters",
        f"Step: {train.global_batch_size:,} samples, or up to {per_step:,} {unit}; "
        f"{layout.micro_batches:,} micro-batch(es) of {train.micro_batch_size} on each rank",
        f"Run: {' or '.join(limits)}{total}",
        f"Learning rate, {_learning_rates(plan, config)}",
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
