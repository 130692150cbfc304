"""`megalm eval`."""

import json
import math
from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.data.locating import check_source
from megalm.errors import UserError
from megalm.runtime import launch
from megalm.runtime.libraries import import_megatron
from megalm.runtime.logs import print_log


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_run(parser)
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--split", choices=("validation", "test"), help="default: validation")
    text.add_argument("--data", metavar="FILE", help="a raw file or an indexed prefix, in full")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    if launch.world_size() > 1:
        raise UserError("megalm eval runs in one process. Start it without a launcher.")
    if args.data is not None:
        check_source(args.data, "--data")
    print_log(to_stderr=True)
    import_megatron()
    from megalm.evaluation import evaluate
    from megalm.inference.model import load_model

    loaded = load_model(args.model, args.entropy_model)
    results = evaluate(loaded, args.split or "validation", args.data)
    if not args.json:
        for name, scores in results.items():
            print(f"{name}: {scores}, over {scores.tokens:,} tokens")
        return
    sources = {
        name: {key: v if math.isfinite(v) else None for key, v in scores.metrics().items()}
        | {"tokens": scores.tokens}
        for name, scores in results.items()
    }
    print(json.dumps({"sources": sources}))
