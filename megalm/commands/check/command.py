"""The flags and the entry point of `megalm check`."""

import json
import re
from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.commands.check.summary import summarize_run
from megalm.commands.check.text import summary_lines
from megalm.errors import UserError
from megalm.limits import MOST_RANKS
from megalm.plan.speed import H100_TFLOPS, Cluster
from megalm.runtime.logs import setup_logging


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_config_or_flags(parser)
    gpu_count = arguments.number(int, 1, MOST_RANKS)
    positive_number = arguments.number(float, 1e-6)
    parser.add_argument(
        "--world-size",
        "--gpus",
        type=gpu_count,
        help="the number of GPUs; default: tensor x context x pipeline",
    )
    parser.add_argument(
        "--gpu-memory",
        type=positive_number,
        metavar="GIB",
        help="the memory of one GPU, to tell whether the run fits",
    )
    parser.add_argument(
        "--suggest",
        action="store_true",
        help="with --gpu-memory: list up to ten layouts that fit, fastest first",
    )
    parser.add_argument(
        "--gpus-per-node",
        type=gpu_count,
        default=8,
        metavar="N",
        help="the number of GPUs in a node, for the estimate of speed; default: 8",
    )
    parser.add_argument(
        "--gpu-bandwidth",
        type=positive_number,
        metavar="GB/S",
        help="one GPU's memory bandwidth, for the estimate of speed; default: an H100's 3350, "
        "scaled in proportion to log.peak_tflops",
    )
    parser.add_argument(
        "--lr-at",
        type=_parse_updates,
        action="extend",
        metavar="0,1,500",
        help="print the learning rate of these updates, counted from 0",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _parse_updates(text: str) -> list[int]:
    """Parse numbers of updates that are separated by commas, semicolons or spaces."""
    parse_update = arguments.number(int, 0)
    return [parse_update(word) for word in re.split(r"\s*[,;]\s*|\s+", text.strip())]


def run(args: Namespace) -> None:
    """Read the config, and print its summary as text or as JSON."""
    setup_logging(to_stderr=True)
    if args.suggest and not args.gpu_memory:
        raise UserError("--suggest needs the memory of one GPU in GiB, as in --gpu-memory 80.")
    config, report = arguments.read_config_or_flags(args)
    cluster = Cluster(
        gpus=args.world_size or config.parallel.replica_ranks,
        per_node=args.gpus_per_node,
        tflops=config.log.peak_tflops or H100_TFLOPS,
        bandwidth=1e9 * args.gpu_bandwidth if args.gpu_bandwidth else None,
    )
    summary = summarize_run(
        config, report, cluster, gpu_gib=args.gpu_memory, suggest=args.suggest, lr_at=args.lr_at
    )
    if args.json:
        print(json.dumps(summary.to_json()))
    else:
        print("\n".join(summary_lines(summary)))
