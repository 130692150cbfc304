"""Formats the output of `megalm plan`: the run's size, its limit and the commands to run next."""

import math
import shlex
from importlib.resources import files
from pathlib import Path

from megalm.commands.plan.job import Request, Result
from megalm.config import RunConfig
from megalm.config.layer import divisors
from megalm.family.exportable import expected_export
from megalm.plan.recipe.planner import Plan

_MIN_NOTED_COPY_SHARE = 0.01
# A job that the data limits asks Slurm for so many times its estimate, and these hours more.
_TIME_FACTOR = 2
_SPARE_HOURS = 0.5


def plan_lines(request: Request, result: Result) -> list[str]:
    """Return the lines that describe a plan which has been written."""
    plan = result.plan
    model = plan.config.model
    unit = "bytes" if request.family == "blt" else "tokens"
    lines = [
        _data_line(result, unit),
        f"Model: {model.family}, {plan.parameters:,} parameters, {model.layers} layers of width "
        f"{model.hidden_size}, a vocabulary of {model.vocabulary:,}",
        f"Run: {plan.size.tokens:,.0f} {unit}, {_rounded(plan.epochs)} epochs, "
        f"{plan.size.flops:.3g} FLOPs",
    ]
    lines += _continued_lines(request, result)
    if plan.cluster and plan.hours:
        lines.append(
            f"Time: {_duration(plan.hours)} on {plan.cluster.gpus} GPU(s), an estimate for "
            f"{plan.cluster.tflops:g} TFLOP/s each (log.peak_tflops)"
        )
    if plan.may_outlast:
        lines.append("  Your pinned length does not follow the clock, so it may need a second job.")
    lines += _limit_lines(request, plan)
    if plan.is_memory_limited:
        layout = "your layout and micro-batch" if plan.has_pinned_layout else "any layout"
        lines.append(f"  A larger model does not fit GPUs of {request.gpu_gib:g} GiB in {layout}.")
    for name, contents in result.contents.items():
        lines += contents.lines(name)
    lines += ["", f"Wrote {request.file}. Next:"]
    if result.entropy_plan:
        lines.append("  # First the entropy model. The BLT's job then patches the data with it.")
        lines += _training_commands(request, result.entropy_plan, request.entropy_file)
        lines.append("  # Once that has finished, the BLT.")
    lines += _training_commands(request, plan, request.file)
    lines += _export_commands(plan.config)
    return lines


def _rounded(value: float) -> str:
    """Return a number with two significant digits, or from 10 on as a whole number."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"about {hours:,.1f} hours"
    minutes = 60 * hours
    return f"about {minutes:.1f} minutes" if minutes >= 1 else "under a minute"


def _data_line(result: Result, unit: str) -> str:
    sample = result.sample
    corpus = result.corpus
    kind = "molecules" if sample.is_molecules else "documents"
    line = f"Data: about {corpus.tokens:,.0f} {unit} in {corpus.documents:,.0f} different {kind}"
    if sample.share_read < 1:
        line += f", from a sample of {100 * sample.share_read:.2g}%"
    if sample.copy_share >= _MIN_NOTED_COPY_SHARE:
        percent = min(round(100 * sample.copy_share), 99)
        line += f". {percent}% of the text is in duplicates, which are not counted"
    return line


def _continued_lines(request: Request, result: Result) -> list[str]:
    """Return the rate, the stages and the replay of a run that continues a model."""
    start = result.plan.size.model.start
    if start is None:
        return []
    config = result.plan.config
    line = f"Continues: {request.pinned['train.init_from']}, at a rate of {config.optimizer.lr:g}"
    if config.train.only and config.phases:
        line += ", with the embeddings first"
    if start.replay_share:
        return [f"{line}, and {start.replay_share:.0%} replay"]
    return [
        line,
        "  Nothing is replayed, so the model will forget some of what it knows. Name text like its "
        "own training data in --replay.",
    ]


def _limit_lines(request: Request, plan: Plan) -> list[str]:
    """Return what limits the run, and for the data what the user can do about it."""
    if plan.limit == "compute":
        return ["Limit: compute. A larger budget would give a better model."]
    used_share = plan.size.flops / plan.flops_budget
    budget = "the FLOPs"
    if plan.cluster and plan.hours and request.gpus and request.hours:
        used_share = plan.cluster.gpus * plan.hours / (request.gpus * request.hours)
        budget = "the allocation"
    unused = f"{math.floor(1000 * (1 - used_share)) / 10:g}% of {budget} is not needed"
    if plan.size.model.pinned_tokens:
        return [f"Limit: the length that you set. {unused}."]
    lines = [f"Limit: data. The run takes {plan.epochs:.0f} epochs of it, and {unused}."]
    if request.initial is None:
        lines.append(
            "  With so little text, continuing a published model is usually better: add "
            "train.init_from=MODEL, and see docs/adapting.md."
        )
    return lines


def _training_commands(request: Request, plan: Plan, file: Path) -> list[str]:
    """Return the commands that index a run's data and train it, here or through Slurm."""
    train = ("train", "--config", str(file))
    commands = []
    # Where an entropy model patches the data, that is best done on the job's GPUs.
    patching = getattr(plan.config.model, "patching", None)
    if patching is None or patching.mode != "entropy":
        commands.append(_command("megalm", "data", "prepare", *train[1:]))
    if not (plan.cluster and plan.hours and request.hours):
        return [*commands, _command("megalm", *train)]

    gpus = plan.cluster.gpus
    per_node = max(count for count in divisors(gpus) if count <= request.gpus_per_node)
    hours = min(_TIME_FACTOR * plan.hours + _SPARE_HOURS, request.hours)
    script = files("megalm.examples") / "slurm" / "train.sbatch"
    sbatch = (
        f"--nodes={gpus // per_node}",
        f"--ntasks-per-node={per_node}",
        f"--gpus-per-node={per_node}",
        f"--time={math.ceil(60 * hours)}",  # in minutes
    )
    commands.append(_command("sbatch", *sbatch, str(script), plan.config.run.dir, str(file)))
    if gpus == per_node:
        torchrun = _command("torchrun", "--nproc-per-node", str(gpus), "-m", "megalm", *train)
        commands.append(f"  # Or without Slurm: {torchrun.strip()}")
    return commands


def _export_commands(config: RunConfig) -> list[str]:
    """Return the command that exports the finished run, or a comment on why there is none."""
    run = config.run.dir
    export = expected_export(config)
    if export.obstacle is None:
        return [_command("megalm", "export", run, "--to", f"{run}-hf")]
    if export.architecture and config.model.family == "blt":  # the obstacle is its patch rule
        return [
            "  # transformers cannot patch by this rule, so the export is for Meta's code.",
            _command("megalm", "export", run, "--format", "meta", "--to", f"{run}-meta"),
        ]
    return [f"  # megalm export would refuse this model. {export.obstacle}"]


def _command(*words: str) -> str:
    return f"  {shlex.join(words)}"
