"""The entry point of the `megalm` command: parsing its arguments, and its exit statuses."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module

from megalm.commands.parser import Parser, split_megatron_flags
from megalm.errors import TrainingError, UserError
from megalm.runtime.libraries import without_garbage_collection
from megalm.runtime.logs import silence_closed_stdout
from megalm.runtime.outputs import explain_unclaimed_write_errors
from megalm.urls import without_secrets

# Each command has a module with `add_arguments(parser)` and `run(args)`. Only that of the chosen
# command is imported, which keeps `--help` quick.
COMMANDS = {
    "plan": "Choose a model and its training for your data and budget, and write the config.",
    "train": "Train a model, or resume the run in run.dir.",
    "check": "Show a config's parameters, learning rates and memory, and suggest layouts.",
    "convert": "Print any config as native YAML.",
    "demo": "Train a small model on built-in text, and fill some masks.",
    "examples": "Copy the example configs and job scripts into a folder.",
    "doctor": "Report the GPUs and libraries, and try a step and a collective.",
    "tokenizer": "Train a tokenizer on raw text, or add pieces to a published one.",
    "preprocess": "Tokenize raw text into an indexed dataset.",
    "data": "Look at, merge or prepare indexed datasets, or show a step's samples.",
    "patch": "Divide a corpus into patches for a BLT, by the entropies of its bytes.",
    "eval": "Score a model on held-out text.",
    "average": "Write the mean of the weights of some checkpoints.",
    "generate": "Continue a text, or fill its masks.",
    "embed": "Write a vector for each record of a file.",
    "finetune": "Train a model to classify, regress or tag, and score it.",
    "predict": "Write a file's records with a fine-tuned model's predictions.",
    "report": "Write one HTML page of the curves and settings of some runs.",
    "export": "Write a model as a Hugging Face folder.",
}
# The commands whose module is not `megalm.commands.NAME`.
_MODULES = {
    "check": "megalm.commands.check.command",
    "eval": "megalm.commands.evaluate.command",
    "plan": "megalm.commands.plan.command",
    "patch": "megalm.models.blt.patching.command",
}

_EXIT_FAILED_RUN = 1
_EXIT_USER_ERROR = 2
_EXIT_INTERRUPTED = 130  # as a shell reports Ctrl-C
_EXIT_CLOSED_PIPE = 141  # as a shell reports a command whose output went into `| head`


def main(arguments: Sequence[str] | None = None, *, family: str | None = None) -> None:
    """Run the command that `arguments`, or else `sys.argv`, names.

    Exit with 2 on a user's mistake, 1 on a failed run and 130 on a `KeyboardInterrupt`. The scripts
    in `examples/` each pass the `family` that they train.
    """
    args = parse_arguments(list(sys.argv[1:] if arguments is None else arguments))
    args.family = family or getattr(args, "family", None)
    try:
        with explain_unclaimed_write_errors():
            args.run(args)
    except (UserError, TrainingError) as error:
        sys.stderr.write(f"megalm: error: {error}\n")  # one write, so that ranks do not interleave
        sys.exit(_EXIT_USER_ERROR if isinstance(error, UserError) else _EXIT_FAILED_RUN)
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:
        if not silence_closed_stdout():  # it was another pipe, or a socket
            raise
        sys.exit(_EXIT_CLOSED_PIPE)


def parse_arguments(words: list[str]) -> Namespace:
    """Return the parsed command line.

    Beside the command's arguments, the result has `run` (the command's function), `parser` (the
    command's parser) and `flags` (any flags of Megatron-LM, unparsed).
    """
    parser = build_parser(words[0] if words else None)
    command_parser = parser.get_default("command_parser")
    megatron_flags: list[str] = []
    if command_parser:
        command_words, megatron_flags = split_megatron_flags(command_parser, words[1:])
        words = [words[0], *command_words]
    args, unknown = parser.parse_known_args(words)
    # argparse collects `key=value` words only up to the next flag, and leaves later ones unknown.
    if "overrides" in args:
        args.overrides += [word for word in unknown if not word.startswith("-")]
        unknown = [word for word in unknown if word.startswith("-")]
    if unknown:
        args.parser.error(f"unrecognized arguments: {without_secrets(' '.join(unknown))}")
    args.flags = megatron_flags
    return args


def build_parser(command: str | None) -> ArgumentParser:
    """Return a parser that lists every command, but has the arguments of only `command`.

    If that is a known command, `parser.get_default("command_parser")` returns its subparser.
    """
    parser = Parser(prog="megalm", description="Pretrain language models on Megatron-Core.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == command:
            with without_garbage_collection():
                module = import_module(_MODULES.get(name, f"megalm.commands.{name}"))
            subparser.set_defaults(run=module.run, parser=subparser)
            module.add_arguments(subparser)
            parser.set_defaults(command_parser=subparser)
    return parser
