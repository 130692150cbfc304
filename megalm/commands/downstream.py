"""The flags, inputs and output that `megalm embed`, `finetune` and `predict` have in common."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from megalm.commands import arguments, reading_flags
from megalm.downstream.examples import Examples, ReadRules
from megalm.errors import UserError
from megalm.limits import MOST_BATCH, MOST_LENGTH
from megalm.runtime import launch
from megalm.runtime.logs import setup_logging
from megalm.runtime.outputs import new_file

if TYPE_CHECKING:  # imports pyarrow, which `--help` does not wait for
    from megalm.downstream.output import InferenceJob


def add_common_arguments(parser: ArgumentParser, default_batch_size: int) -> None:
    """Add the flags of all three commands."""
    parser.add_argument(
        "--batch-size",
        type=arguments.count_up_to(MOST_BATCH),
        default=default_batch_size,
        metavar="N",
        help=f"records at a time; default: {default_batch_size}",
    )
    parser.add_argument(
        "--max-length",
        type=arguments.count_up_to(MOST_LENGTH),
        metavar="N",
        help="the most tokens of a text; a longer one is truncated, or tagged in windows; "
        "default: the model's",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file or the model at --to"
    )
    reading_flags.add_arguments(parser, text_unit="line", pairs=True)


def add_inference_arguments(
    parser: ArgumentParser, default_column: str, suffixes: Sequence[str]
) -> None:
    """Add the flags of `embed` and `predict`. `suffixes` are the formats that `--to` may have."""
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="files, globs, folders or URLs",
    )
    parser.add_argument(
        "--to",
        type=arguments.path,
        required=True,
        metavar="FILE",
        help=f"the file to write: {', '.join(suffixes)}",
    )
    parser.add_argument(
        "--column",
        type=arguments.text,
        default=default_column,
        metavar="NAME",
        help=f"the name of the new column; default: {default_column}",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("fp32", "bf16", "fp16"),
        default="fp32",
        help="the precision; default: fp32",
    )
    parser.add_argument(
        "--blank-lines",
        type=str.lower,
        choices=("keep", "skip"),
        help="whether a blank line is a record, in a file with a text on each line",
    )
    add_common_arguments(parser, default_batch_size=32)


@contextmanager
def single_process(args: Namespace) -> Iterator[None]:
    """Run a command's body in one process: refuse a launcher, and set up the log.

    If the GPU's memory runs out in the block, that becomes a `UserError`.
    """
    if launch.world_size() > 1:
        raise UserError(f"{args.parser.prog} runs in one process. Start it without a launcher.")
    os.environ.pop("LOCAL_RANK", None)  # accelerate would take it for a distributed job
    setup_logging(to_stderr=getattr(args, "json", False))
    try:
        yield
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, so as not to import torch
            raise
        raise UserError("The GPU's memory ran out. Lower --batch-size or --max-length.") from None


def open_examples(args: Namespace, flag: str, rules: ReadRules) -> Examples:
    """Return the records of the files that `flag`, such as "--train", names in `args`.

    They are read by `rules`, completed by `--text-key`, `--on-error` and `--blank-lines`. Raises
    `UserError` if `--text-key` names more than two columns, or one column twice.
    """
    keys = args.json_keys or []  # `--json-keys` is Megatron-LM's name for `--text-key`
    if len(keys) > 2 or len(set(keys)) < len(keys):
        raise UserError("Give --text-key once, or twice for a pair of different columns.")
    if rules.text_count is None and keys:
        rules = replace(rules, text_count=len(keys))
    rules = replace(
        rules,
        skips_bad_records=args.on_error == "skip",
        blank_lines=getattr(args, "blank_lines", None),
    )
    patterns = getattr(args, flag.removeprefix("--"))
    return Examples(patterns, flag, reading_flags.read_options(args), rules)


@contextmanager
def claim_output_file(args: Namespace, suffixes: Sequence[str]) -> Iterator[Path]:
    """Lock `--to`, and yield a temporary file that becomes `--to` if the block succeeds.

    Raises `UserError` if `--to` ends in none of `suffixes`, or exists without `--overwrite`.
    """
    if args.to.suffix.lower() not in suffixes:
        raise UserError(f"--to: {args.to} must end in one of {', '.join(suffixes)}.")
    with new_file(args.to, "--to") as file:
        if args.to.exists() and not args.overwrite:
            raise UserError(f"--to: {args.to} exists. Name another file, or add --overwrite.")
        yield file


def make_inference_job(args: Namespace, rules: ReadRules, file: Path) -> "InferenceJob":
    """Read `--input` through once, and return the job that writes its results to `file`."""
    examples = open_examples(args, "--input", rules)
    if args.to.exists() and any(args.to.samefile(local) for local in examples.local_files):
        raise UserError(f"--to: {args.to} is the input. Name another file.")
    from megalm.downstream.output import InferenceJob, OutputTable  # imports pyarrow

    return InferenceJob(
        examples=examples,
        table=OutputTable(examples, args.to, args.column),
        file=file,
        batch_size=args.batch_size,
        max_length=args.max_length,
        precision=args.precision,
    )


def print_record_count(args: Namespace, job: "InferenceJob") -> None:
    """Print the last line of `embed` and `predict`, once the output is in place."""
    print(f"Wrote {job.table.record_count:,} record(s) to {args.to}")
