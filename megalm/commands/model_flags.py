"""The flags with which commands name a saved model, and the opening of that model.

The imports inside functions are slow, mostly through torch, and `--help` does not wait for them.
"""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from megalm.commands import arguments
from megalm.errors import UserError
from megalm.runtime.libraries import import_megatron

if TYPE_CHECKING:
    from megalm.config import RunConfig
    from megalm.inference.model import LoadedModel
    from megalm.runtime.coordinator import Coordinator


def add_model(parser: ArgumentParser, *, may_be_blt: bool = True) -> None:
    """Add the model's path, `--step` and, if the command takes a BLT, `--entropy-model`."""
    parser.add_argument(
        "model",
        type=arguments.path,
        metavar="RUN",
        help="a run, a checkpoint, or a Hugging Face model",
    )
    parser.add_argument(
        "--step",
        type=_parse_step,
        metavar="N|best",
        help="the step of the run's checkpoint to use; default: the latest",
    )
    if not may_be_blt:
        return
    parser.add_argument(
        "--entropy-model",
        type=arguments.path,
        metavar="FOLDER",
        help="for a model that was trained on stored entropies: the model that gave them",
    )


def add_foreign_config(parser: ArgumentParser) -> None:
    """Add `--config` and `--family`, which describe a checkpoint of Megatron-LM or NeMo."""
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="for a checkpoint of Megatron-LM or NeMo: a config of its model and tokenizer",
    )
    parser.add_argument(
        "--family", help="in place of --config: the family that Megatron-LM's flags describe"
    )


def add_threshold(parser: ArgumentParser) -> None:
    """Add `--threshold`, the entropy above which a BLT begins a new patch."""
    parser.add_argument(
        "--threshold",
        type=arguments.number(float),
        help="for a BLT with entropy patches: a threshold in nats, in place of its own",
    )


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16", "fp16"),
        help="the precision; default: the run's on a GPU (bf16 for fp8), and fp32 on a CPU or in "
        "place of a bf16 that the GPU lacks",
    )


def read_foreign_config(args: Namespace) -> "RunConfig | None":
    """Return the config that `--config`, or `--family` with Megatron-LM's flags, gives the model.

    Returns None if neither `--config` nor `--family` is given. Raises `UserError` if one is, but
    `args.model` is no checkpoint of Megatron-LM or NeMo. `args.model` becomes the config's
    `train.init_from`, in place of any checkpoint that the config names.
    """
    from megalm.dialects.read_config import read_config, read_flags
    from megalm.pretrained.detect import is_megatron_or_nemo

    command_has_flags = "config" in args  # `generate` lacks them
    if not command_has_flags or (args.config is None and args.family is None):
        return None
    if not is_megatron_or_nemo(args.model):
        raise UserError(
            f"{args.model} is no checkpoint of Megatron-LM or NeMo, and only those take a "
            "description of their model."
        )
    init_from = f"train.init_from={json.dumps(str(args.model))}"
    if args.config is None:
        config, _ = read_flags([*args.flags, init_from], args.family)
    else:
        config, _ = read_config(args.config, [init_from], family=args.family)
    return config


def model_path(args: Namespace) -> Path:
    """Return the model's path, or the folder of its `--step`. This also imports Megatron."""
    import_megatron()
    from megalm.checkpoint.manifest import folder_for_step

    if args.step is None:
        return args.model
    return folder_for_step(args.model, args.step)


def open_from_flags(path: Path, args: Namespace, coordinator: "Coordinator") -> "LoadedModel":
    """Open the model at `path` with `--precision` and `--threshold`, without building it yet.

    All ranks must call this function, as each rank verifies some of a checkpoint's checksums.
    Raises `UserError` for `--precision bf16` on a GPU without bf16.
    """
    from megalm.inference.model import open_model
    from megalm.inference.stages import default_precision
    from megalm.pretrained.load import open_weights
    from megalm.runtime.devices import claim_device, current_device, device_name, has_bf16

    claim_device("fp32")
    if args.precision == "bf16" and current_device().type == "cuda" and not has_bf16():
        raise UserError(f"{device_name()} has no bf16 arithmetic. Choose --precision fp16 or fp32.")
    weights = open_weights(path, coordinator, description=read_foreign_config(args))
    loaded = open_model(weights, str(path), args.entropy_model)
    loaded.precision = args.precision or default_precision(loaded.weights)
    if args.threshold is not None:
        loaded.change_threshold(args.threshold)
    return loaded


def _parse_step(text: str) -> int | str:
    """Return the value of `--step`: "best", or the number in `120` or `step_120`."""
    word = text.lower()
    if word == "best":
        return word
    try:
        return arguments.count(word.removeprefix("step_"))
    except ArgumentTypeError:
        raise ArgumentTypeError(f"expected a step's number, or best; got {text!r}") from None
