"""The flags of the layout, of saving and loading, and of reporting."""

from importlib.util import find_spec
from pathlib import Path

from megalm.config.paths import expand_path
from megalm.dialects.megatron.flags import Flags
from megalm.errors import UserError

_TRACKER = "latest_checkpointed_iteration.txt"
_EXIT_MARGIN = 5.0  # minutes


def translate(flags: Flags, family: str) -> None:
    _layout(flags)
    save = flags["save"] or f"runs/pretrain_{family}"
    flags.set({"run.dir": save})
    if not (flags["save"] and flags["load"]):
        flags.say(f"Different on purpose: the run saves to {save}, and resumes from there")
    _start(flags, _folder(save))
    if flags["save-interval"] and not flags["save-retain-interval"]:
        flags.result.native["checkpoint.keep"] = None
    if minutes := flags["exit-duration-in-mins"]:
        limit = minutes + _EXIT_MARGIN  # Megatron-LM begins to save at that time
        flags.set({"run.time_limit_minutes": limit, "run.exit_margin_minutes": _EXIT_MARGIN})
    batches = None if flags["full-validation"] else flags["eval-iters"]
    if batches == 0:
        flags.say("Approximated: --eval-iters 0; an evaluation scores one batch")
    flags.result.native["eval.batches"] = 1 if batches == 0 else batches
    if flags["tensorboard-dir"]:
        # Megatron-LM too trains on without the package.
        flags.set({"log.tensorboard": (is_there := find_spec("tensorboard") is not None)})
        how = f"the events go to {save}/tensorboard" if is_there else "it needs megalm[tensorboard]"
        flags.say(f"Approximated: --tensorboard-dir; {how}")


def _layout(flags: Flags) -> None:
    if layers := flags["num-layers-per-virtual-pipeline-stage"]:
        each_round = layers * flags.count("pipeline-model-parallel-size")
        flags.set({"parallel.interleave": -(-flags["num-layers"] // each_round)})
    kind = flags.choose("recompute-granularity", {k: k for k in (None, "selective", "full")})
    method = flags.choose("recompute-method", {k: k for k in (None, "uniform", "block")})
    if flags["recompute-activations"]:
        kind = "selective"
    elif flags["checkpoint-activations"] or (method and not kind):
        kind = "full"
    flags.set({"train.recompute": kind})
    layers = flags["recompute-num-layers"]
    if kind == "full" and method == "block":
        flags.set({"train.recompute_layers": layers})


def _folder(given: str) -> Path:
    """What does not expand stays, and is reported once the run opens it."""
    try:
        return expand_path(given, "run.dir")
    except UserError:
        return Path(given)


def _start(flags: Flags, save: Path) -> None:
    """Only `--save` is resumed from. Any other checkpoint gives its weights alone, so it must be
    asked for as that."""
    given, wants_weights, start = flags["load"], flags["finetune"], flags["pretrained-checkpoint"]
    if flags["no-load-optim"] and not (wants_weights or start):
        flags.refuse("no-load-optim", "--finetune starts from the weights alone")
    load = _folder(given) if given else None
    is_megatrons = bool(load and ((load / _TRACKER).exists() or any(load.glob("iter_*"))))
    is_elsewhere = load is not None and load.resolve() != save.resolve()
    has_files = load is not None and (load.is_file() or any(load.glob("*")))
    resumes = any(save.glob("checkpoints/step_*"))
    if is_megatrons or (is_elsewhere and (has_files or (wants_weights and not start))):
        start = given
        if not (resumes or (wants_weights and is_elsewhere)):
            flags.result.checkpoint = (
                f"--load {given} holds a checkpoint whose weights can start a run, but whose "
                "optimizer state, step and place in the data do not carry over. To start from "
                f"them at step 0, give `--load {given} --finetune --save NEW_FOLDER`, with the "
                "length and learning rates that remain. To start afresh, give --load and --save a "
                "new folder"
            )
            return
    elif not (resumes or start):
        if flags["exit-on-missing-checkpoint"]:
            flags.refuse("exit-on-missing-checkpoint", f"{given or save} holds no checkpoint")
        elif is_elsewhere:
            flags.say(f"Assumed: new weights, as --load {given} holds no checkpoint")
    flags.set({"train.init_from": start})
    if start and not resumes:
        flags.say(
            f"Only the weights of {start} are read. The optimizer's state, the step and the place "
            "in the data do not carry over, and the schedule starts at step 0"
        )
