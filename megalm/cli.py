"""The `megalm` command."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from megalm import api
from megalm.commands import check, convert, data, evaluate, generate, patch, preprocess, tokenizer
from megalm.demo import run_demo
from megalm.errors import TrainingError, UserError


def main(arguments: Sequence[str] | None = None, *, family: str | None = None) -> None:
    """Exits with 2 on a user's mistake and with 1 on a failed run.

    The scripts in `examples/` each pass the `family` that they train.
    """
    parser = _parser()
    args, rest = parser.parse_known_args(arguments)
    if "overrides" in args:  # argparse takes them from only one side of --config
        args.overrides += [item for item in rest if not item.startswith("-")]
        rest = [item for item in rest if item.startswith("-")]
    if rest:
        args.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.family = family
    try:
        args.run(args)
    except (UserError, TrainingError) as error:
        sys.stderr.write(f"megalm: error: {error}\n")  # one write, so that ranks do not interleave
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _train(args: Namespace) -> None:
    api.train(api.load_config_of(args.family, args.config, args.overrides))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="megalm", description="Pretrain language models on Megatron-Core.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str, among: Any = commands) -> ArgumentParser:
        added = among.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run, parser=added)
        return added

    def with_config(added: ArgumentParser) -> ArgumentParser:
        added.add_argument(
            "--config", required=True, metavar="FILE", help="ours or another trainer's"
        )
        added.add_argument("overrides", nargs="*", metavar="key=value", help="e.g. train.steps=10")
        return added

    with_config(command("train", _train, "Train a model, or resume the run in run.dir."))
    check.add_arguments(
        with_config(command("check", check.run, "Show a config's parameters, rates and memory."))
    )
    with_config(command("convert", convert.run, "Print any config as native YAML."))
    demo = command("demo", _demo, "Train a small BERT on built-in text, and fill some masks.")
    demo.add_argument("overrides", nargs="*", metavar="key=value", help="e.g. train.steps=100")
    preprocess.add_arguments(
        command("preprocess", preprocess.run, "Tokenize raw text into an indexed dataset.")
    )
    tokenizer.add_arguments(command("tokenizer", tokenizer.run, "Learn a tokenizer from raw text."))
    datasets = command("data", None, "Look at, merge or prepare indexed datasets.")
    tasks = datasets.add_subparsers(required=True, metavar="TASK")
    data.add_info_arguments(command("info", data.run_info, "Show counts and samples.", tasks))
    data.add_merge_arguments(command("merge", data.run_merge, "Join datasets end to end.", tasks))
    with_config(command("prepare", data.run_prepare, "Fill a run's cache, without a GPU.", tasks))
    patch.add_arguments(command("patch", patch.run, "Cut a corpus into patches by its entropies."))
    evaluate.add_arguments(command("eval", evaluate.run, "Score a model on held-out text."))
    generate.add_arguments(command("generate", generate.run, "Continue a text with GPT or BLT."))
    return parser


def _demo(args: Namespace) -> None:
    run_demo(args.overrides)
