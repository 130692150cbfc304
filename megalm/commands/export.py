"""`megalm export`: write a model as a folder for `transformers` or for Meta's BLT code."""

import os
from argparse import ArgumentParser, Namespace

from megalm.commands import arguments, model_flags
from megalm.errors import UserError
from megalm.runtime import launch
from megalm.runtime.logs import setup_logging
from megalm.runtime.outputs import claim_folder


def add_arguments(parser: ArgumentParser) -> None:
    model_flags.add_model(parser)
    model_flags.add_foreign_config(parser)
    parser.add_argument(
        "--to", type=arguments.path, required=True, metavar="DIR", help="the folder to write"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("transformers", "meta"),
        default="transformers",
        help="meta writes the files of Meta's BLT code; default: transformers",
    )
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("fp32", "bf16"),
        default="fp32",
        help="the data type of the weights; default: fp32",
    )
    check_group = parser.add_mutually_exclusive_group()
    check_group.add_argument(
        "--check-whole",
        action="store_true",
        help="compare the logits of all layers, even if the model is over 5 GB in fp32",
    )
    check_group.add_argument(
        "--no-check", action="store_true", help="do not load the result and compare its logits"
    )
    parser.add_argument(
        "--allow-differences",
        action="store_true",
        help="export even if transformers, or its release 4.57, would give other results",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the model, tokenizer and card in DIR"
    )
    parser.add_argument(
        "--shard-gb",
        type=arguments.number(float, 0),
        default=5.0,
        help="for transformers: the size of one file of weights, in GB; default: 5",
    )


def run(args: Namespace) -> None:
    """Lock `--to` against other jobs, and export the model into it on the CPU."""
    if launch.world_size() > 1:
        raise UserError("megalm export runs in one process. Start it without a launcher.")
    if args.format == "meta":
        arguments.refuse_unused(args, "--format meta", ["shard_gb"])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before torch is imported
    setup_logging()
    with claim_folder(args.to, "--to") as output:
        path = model_flags.model_path(args)
        from megalm.export.job import ExportOptions, export  # imports torch

        options = ExportOptions(
            format=args.format,
            precision=args.dtype,
            shard_bytes=1e9 * args.shard_gb,
            overwrites=args.overwrite,
            verifies=not args.no_check,
            verifies_all_layers=args.check_whole,
            allows_differences=args.allow_differences,
        )
        export(path, args.entropy_model, output, options, model_flags.read_foreign_config(args))
