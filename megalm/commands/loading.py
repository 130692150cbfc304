"""The flags that name a saved model, and loading it."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from megalm.commands import arguments
from megalm.runtime.libraries import import_megatron
from megalm.runtime.logs import print_log

if TYPE_CHECKING:
    from megalm.inference.model import LoadedModel


def add_run(parser: ArgumentParser) -> None:
    add, path = parser.add_argument, arguments.path
    add("model", type=path, metavar="RUN", help="a run, a checkpoint, or a Hugging Face model")
    add("--step", type=_step, metavar="N|best", help="default: the run's latest checkpoint")
    about = "for a model that was trained on stored entropies: the model that gave them"
    add("--entropy-model", type=path, metavar="FOLDER", help=about)


def add_threshold(parser: ArgumentParser) -> None:
    about = "for a model that is patched by entropy: in nats, in place of its own"
    parser.add_argument("--threshold", type=arguments.number(float), help=about)


def chosen_path(args: Namespace) -> Path:
    """This imports Megatron."""
    import_megatron()
    from megalm.checkpoint.folder import chosen_folder

    return args.model if args.step is None else chosen_folder(args.model, args.step)


def load(args: Namespace) -> "LoadedModel":
    print_log(to_stderr=True)
    path = chosen_path(args)
    from megalm.inference.model import load_model
    from megalm.runtime.devices import claim_device

    claim_device("fp32")
    loaded = load_model(path, args.entropy_model)
    if args.threshold is not None:
        loaded.change_threshold(args.threshold)
    return loaded


def _step(given: str) -> int | str:
    if (word := given.lower()) == "best":
        return word
    try:
        return arguments.count(word.removeprefix("step_"))
    except ArgumentTypeError:
        raise ArgumentTypeError(f"expected a step's number, or best; got {given!r}") from None
