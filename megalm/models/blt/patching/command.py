"""The `megalm patch` command, which stores a text's entropies and patches for training a BLT.

With `--show` it only prints how one text would be patched.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from megalm import run_files
from megalm.commands import arguments, reading_flags
from megalm.data.paths import indexed_prefix
from megalm.data.readers.input_files import list_files
from megalm.errors import UserError
from megalm.limits import MOST_LENGTH
from megalm.models.blt.config import DEFAULT_PATCH_SIZE, PatchingConfig
from megalm.models.blt.patching.patcher import Patcher, patcher_folder
from megalm.models.blt.patching.workers import WorkerShare, claim_share
from megalm.runtime import launch
from megalm.runtime.libraries import import_megatron
from megalm.runtime.logs import setup_logging


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument(
        "--input", help="a raw file, glob, folder or URL, or the prefix of indexed bytes"
    )
    parser.add_argument(
        "--output-prefix",
        type=arguments.path,
        help="the prefix to write; default for indexed bytes: beside them",
    )
    parser.add_argument(
        "--entropy-model",
        type=arguments.path,
        metavar="FOLDER",
        help="a byte-level GPT's run, or Meta's files; not needed where entropies are stored",
    )
    _add_rule_arguments(parser)
    parser.add_argument(
        "--shard",
        type=arguments.shard,
        metavar="I/N",
        help="score only part I of N, counted from 0",
    )
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16"),
        help="the entropy model's precision; default: bf16 on a GPU that has it",
    )
    parser.add_argument(
        "--batch-bytes",
        type=arguments.number(int, 1, MOST_LENGTH),
        help="the most bytes in one forward pass, or the entropy model's context if that is more; "
        "default: 16,384, and about 70,000 on a GPU",
    )
    parser.add_argument(
        "--show",
        type=arguments.text,
        metavar="TEXT",
        help="only print this text's patches, by the rule of --input (patched data or a BLT run),"
        " or by --entropy-model and --threshold",
    )
    reading_flags.add_arguments(parser)


def _add_rule_arguments(parser: ArgumentParser) -> None:
    """Add the flags that say where patches end."""
    size_or_threshold = parser.add_mutually_exclusive_group()
    size_or_threshold.add_argument(
        "--patch-size",
        type=arguments.number(float, 1),
        help="the mean length of a patch to aim for; default: 4.5 bytes",
    )
    size_or_threshold.add_argument(
        "--threshold",
        type=arguments.number(float),
        help="the entropy above which a new patch starts, in nats",
    )
    rule_form = parser.add_mutually_exclusive_group()
    rule_form.add_argument(
        "--monotonic", action="store_true", help="compare the entropy's rise with the threshold"
    )
    rule_form.add_argument(
        "--min-rise",
        type=arguments.number(float),
        help="a new patch also needs the entropy to rise by more than this, in nats",
    )
    parser.add_argument(
        "--max-length",
        type=arguments.number(int, 1),
        help="split each patch that has more bytes than this",
    )


def run(args: Namespace) -> None:
    """Run the command."""
    setup_logging()
    if args.show is not None:
        _show_patches(args)
    else:
        _patch_input(args)


def _patch_input(args: Namespace) -> None:
    """Check the paths, claim this worker's share of the output, and run the job."""
    if args.input is None:
        raise UserError("Name the text to patch with --input, or a text to look at with --show.")
    input_prefix = indexed_prefix(args.input, "--input")
    file_pattern = args.input if input_prefix is None else f"{input_prefix}.bin"
    files = list_files([file_pattern], "--input")
    output_prefix = _output_prefix(args, input_prefix)
    shard, shards = args.shard or (0, 1)
    share = WorkerShare(shard, shards, launch.rank(), launch.world_size())
    patch_size = None
    if args.threshold is None:
        patch_size = args.patch_size or DEFAULT_PATCH_SIZE

    with claim_share(output_prefix, share.shard, share.shards, share.rank, share.ranks) as scratch:
        # These imports load torch, which is slow, so they wait until the flags are checked.
        import_megatron()
        from megalm.models.blt.patching.job import PatchJob, run_job
        from megalm.runtime.devices import claim_device

        claim_device(args.precision or "fp32")
        job = PatchJob(
            name=args.input,
            files=files,
            input_prefix=input_prefix,
            prefix=output_prefix,
            rule=_rule_from_flags(args),
            patch_size=patch_size,
            entropy_model=args.entropy_model,
            read_options=reading_flags.read_options(args),
            skip_bad=args.on_error == "skip",
            share=share,
            precision=args.precision,
            batch_tokens=args.batch_bytes,
        )
        run_job(job, scratch)


def _output_prefix(args: Namespace, input_prefix: Path | None) -> Path:
    """Return where the output goes. By default an indexed input is patched where it lies.

    Raise `UserError` if raw text has no `--output-prefix`, or if the prefix names a file or folder.
    """
    prefix: Path | None = args.output_prefix or input_prefix
    if prefix is None:
        raise UserError(f"{args.input} is raw text, so --output-prefix must say where it goes.")
    if prefix.exists() or prefix.suffix in (".bin", ".idx"):
        raise UserError(
            f"--output-prefix {prefix} names a file or folder. Try one like data/corpus."
        )
    return prefix


def _show_patches(args: Namespace) -> None:
    """Print the patches of the `--show` text. Flags override what `--input` records."""
    _check_show_flags(args)
    if args.input is not None:
        recorded = _read_patcher(arguments.path(args.input))
    elif args.entropy_model is not None and args.threshold is not None:
        recorded = Patcher(PatchingConfig())
    else:
        raise UserError("--show needs --input, or --entropy-model with --threshold.")
    # This import loads torch, which is slow, so it waits until the flags are checked.
    import_megatron()
    from megalm.models.blt.patching.online import OnlinePatcher, format_patches

    rule = recorded.rule if args.threshold is None else _rule_from_flags(args)
    patcher = Patcher(rule, model_folder=args.entropy_model or recorded.model_folder)
    print(format_patches(OnlinePatcher(patcher, args.input), args.show))


def _check_show_flags(args: Namespace) -> None:
    """Raise `UserError` if `--show` comes with a flag for patching files, or with half a rule."""
    job_flags = ("output_prefix", "patch_size", "shard", "precision", "batch_bytes")
    arguments.refuse_unused(args, "--show", [*job_flags, *reading_flags.NAMES])
    changes_rule = args.monotonic or args.min_rise is not None or args.max_length
    if changes_rule and args.threshold is None:
        raise UserError("With --show, another form of the rule needs its --threshold.")


def _read_patcher(path: Path) -> Patcher:
    """Return the patcher recorded in a BLT run or beside patched data, or raise `UserError`."""
    patcher = Patcher.read(path / run_files.PATCHER)
    if patcher is None:
        prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
        patcher = Patcher.read(patcher_folder(prefix))
    if patcher is None:
        raise UserError(f"--input {path} is neither the prefix of patched data nor a BLT run.")
    return patcher


def _rule_from_flags(args: Namespace) -> PatchingConfig:
    """Return the patching rule. Without `--threshold`, 0 stands in until the job finds one."""
    return PatchingConfig(
        threshold=args.threshold or 0.0,
        monotonic=args.monotonic,
        min_rise=args.min_rise,
        max_length=args.max_length,
    )
