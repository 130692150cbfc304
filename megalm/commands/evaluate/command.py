"""The flags and the entry point of `megalm eval`."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import closing

from megalm.commands import arguments, model_flags
from megalm.commands.evaluate.output import as_json, as_text
from megalm.data.paths import check_source
from megalm.errors import UserError
from megalm.runtime import launch
from megalm.runtime.logs import setup_logging


def add_arguments(parser: ArgumentParser) -> None:
    model_flags.add_model(parser)
    model_flags.add_foreign_config(parser)
    model_flags.add_threshold(parser)
    text = parser.add_mutually_exclusive_group()
    text.add_argument(
        "--split",
        choices=("validation", "test"),
        help="the held-out data to score; default: validation. Beside --family, this flag is "
        "Megatron-LM's",
    )
    text.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="FILE",
        help="a raw file or an indexed dataset; repeat the flag to score several",
    )
    parser.add_argument(
        "--keep-trained",
        action="store_true",
        help="also score those documents of --data that the run was trained on",
    )
    model_flags.add_precision(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="RUN|key=value",
        help="more models to compare, and overrides, e.g. eval.tasks=hellaswag parallel.tensor=8",
    )


def run(args: Namespace) -> None:
    """Score each model on every rank, and print the figures on rank 0."""
    if args.keep_trained and not args.data:
        raise UserError("--keep-trained needs --data, which names the documents to score.")
    for name in args.data:
        check_source(name, "--data")
    setup_logging(to_stderr=True)
    models, overrides = _models_and_overrides(args)
    paths = {name: model_flags.model_path(flags) for name, flags in models.items()}
    # These import torch, which is slow.
    from megalm.commands.evaluate.job import EvalOptions, evaluate_models, overrides_among
    from megalm.runtime.coordinator import Coordinator

    overrides += overrides_among(args.flags)
    options = EvalOptions(args.split, args.data, overrides, args.keep_trained)
    with closing(Coordinator.for_all_ranks()) as coordinator:
        opened = {
            name: model_flags.open_from_flags(paths[name], flags, coordinator)
            for name, flags in models.items()
        }
        scores = evaluate_models(opened, options, coordinator)
    if launch.rank() == 0:
        print(as_json(scores) if args.json else as_text(scores))


def _models_and_overrides(args: Namespace) -> tuple[dict[str, Namespace], list[str]]:
    """Return the arguments for each model, by its name, and the `key=value` overrides.

    argparse takes all models but the first for overrides. If some of the models are runs, `--step`
    applies only to those.
    """
    paths = [args.model]
    overrides = []
    for word in args.overrides:
        if "=" in word and not os.path.exists(word):  # noqa: PTH110  # it never raises
            overrides.append(word)
        else:
            paths.append(arguments.path(word))
    runs = [path for path in paths if (path / "checkpoints").is_dir()]
    models = {}
    for path in paths:
        step = args.step if path in runs or not runs else None
        models[str(path)] = Namespace(**vars(args) | {"model": path, "step": step})
    return models, overrides
