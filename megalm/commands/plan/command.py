"""The flags and the entry point of `megalm plan`."""

import json
import re
from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.commands.plan.job import Request, write_plan
from megalm.commands.plan.start import ContinuedModel
from megalm.commands.plan.text import plan_lines
from megalm.config import RunConfig
from megalm.config.parse import parse_overrides
from megalm.errors import UserError
from megalm.limits import MOST_RANKS
from megalm.plan.recipe.choices import pinned_settings
from megalm.runtime.logs import setup_logging

_MOST_FLOPS = 1e28
_MOST_HOURS = 1e5
# The keys that cannot be pinned, each with what to do instead.
_REFUSED_KEYS = {
    "model.family": "Give --family",
    "data.blend": "Give --data",
    "tokenizer.name": "Give --tokenizer",
    "train.hours": "Give --gpus and --hours",
    "schedule.hours": "Give --gpus and --hours",
    "anneal.checkpoint": "An anneal takes its settings from the run that it finishes",
}


def add_arguments(parser: ArgumentParser) -> None:
    gpu_count = arguments.number(int, 1, MOST_RANKS)
    parser.add_argument(
        "--family",
        type=str.lower,
        choices=("gpt", "bert", "blt"),
        help="the model's family; required unless train.init_from names a model to continue",
    )
    parser.add_argument(
        "--data",
        required=True,
        nargs="+",
        action="extend",
        metavar="SOURCE",
        help="raw text as files, globs, folders or URLs, or indexed datasets",
    )
    parser.add_argument(
        "--replay",
        nargs="+",
        action="extend",
        default=[],
        metavar="SOURCE",
        help="with train.init_from: text like the model's own, mixed in so that it forgets less",
    )
    parser.add_argument(
        "--replay-share",
        type=arguments.number(float, 0.001, 0.999),
        metavar="SHARE",
        help="the share of the samples to take from --replay, between 0 and 1; default: 0.25, or "
        "less if there is little text to replay",
    )
    parser.add_argument(
        "--gpus", type=gpu_count, metavar="N", help="the number of GPUs in the allocation"
    )
    parser.add_argument(
        "--hours",
        type=arguments.number(float, 0.01, _MOST_HOURS),
        help="the hours of the allocation",
    )
    parser.add_argument(
        "--flops",
        type=arguments.number(float, 1, _MOST_FLOPS),
        help="the budget, in place of --gpus and --hours",
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="the tokenizer; default: that of train.init_from, bytes for a BLT, or else a new one "
        "that is trained on the raw text, in a folder beside the config",
    )
    parser.add_argument(
        "--gpu-memory",
        type=arguments.number(float, 1e-6),
        metavar="GIB",
        help="with --gpus: the memory of one GPU; default: 80",
    )
    parser.add_argument(
        "--gpus-per-node",
        type=gpu_count,
        metavar="N",
        help="with --gpus: the number of GPUs in a node; default: 8",
    )
    parser.add_argument(
        "--to", required=True, type=arguments.path, metavar="FILE", help="the config to write"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_overrides(
        parser,
        "data.seq_length=4096, or log.peak_tflops=312 for an A100; the plan keeps these pins",
    )


def run(args: Namespace) -> None:
    """Plan the run, write its config, and print what to do next."""
    setup_logging(to_stderr=True)
    has_allocation = bool(args.gpus or args.hours)
    if has_allocation == bool(args.flops) or bool(args.gpus) != bool(args.hours):
        raise UserError("Give the budget either as --gpus and --hours, or as --flops.")
    if args.flops and (args.gpu_memory or args.gpus_per_node):
        raise UserError("--gpu-memory and --gpus-per-node are for --gpus, and not for --flops.")
    # `--data` and `--replay` take all the words after them, so overrides may be among those.
    sources = [word for word in args.data if not _is_override(word)]
    replay = [word for word in args.replay if not _is_override(word)]
    overrides = [word for word in args.data + args.replay if _is_override(word)] + args.overrides
    if not sources:
        raise UserError("--data needs a source.")
    pinned = pinned_settings(parse_overrides(overrides))
    for key, advice in _REFUSED_KEYS.items():
        if key in pinned:
            raise UserError(f"megalm plan takes no {key}. {advice}.")

    initial = None
    if pinned.get("train.init_from"):
        initial = ContinuedModel.read(pinned, args.family)
    elif replay:
        raise UserError("--replay is for continuing a model. Name it in train.init_from=MODEL.")
    elif not args.family:
        raise UserError("Give --family, or a model to continue in train.init_from=MODEL.")
    if not replay and args.replay:
        raise UserError("--replay needs a source.")
    if not replay and args.replay_share:
        raise UserError("--replay-share needs --replay, which names the text to replay.")

    request = Request(
        family=initial.family if initial else args.family,
        sources=sources,
        initial=initial,
        replay=replay,
        replay_share=args.replay_share,
        file=args.to,
        pinned=pinned,
        tokenizer=args.tokenizer,
        flops=args.flops,
        gpus=args.gpus,
        hours=args.hours,
        gpu_gib=args.gpu_memory or Request.gpu_gib,
        gpus_per_node=args.gpus_per_node or Request.gpus_per_node,
    )
    result = write_plan(request)
    if args.json:
        print(json.dumps(result.to_json()))
    else:
        print("\n".join(plan_lines(request, result)))


def _is_override(word: str) -> bool:
    """Return whether a word sets a key of the config, and is no path such as `year=2024/*`."""
    match = re.match(r"(\w+)[\w.]*=", word)
    return match is not None and match[1] in RunConfig.model_fields
