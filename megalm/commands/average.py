"""`megalm average`: write the mean of the weights of some checkpoints."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from megalm.checkpoint.manifest import candidate_folders, checkpoint_folders, step_number
from megalm.commands import arguments
from megalm.errors import UserError
from megalm.runtime import launch
from megalm.runtime.libraries import import_megatron
from megalm.runtime.logs import setup_logging
from megalm.runtime.outputs import claim_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints",
        nargs="+",
        type=arguments.path,
        metavar="CHECKPOINT",
        help="checkpoints, or runs for their latest ones; with --last, one run",
    )
    parser.add_argument(
        "--last", type=arguments.count, metavar="N", help="average the run's last N checkpoints"
    )
    parser.add_argument(
        "--to", type=arguments.path, required=True, metavar="DIR", help="the new folder to write"
    )


def run(args: Namespace) -> None:
    """Lock `--to` against other jobs, and write the mean into it on the CPU."""
    if launch.world_size() > 1:
        raise UserError("megalm average runs in one process. Start it without a launcher.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before torch is imported
    setup_logging()
    folders = _last_folders(args.checkpoints, args.last) if args.last else _named(args.checkpoints)
    if len(folders) < 2:
        raise UserError("A mean needs two checkpoints or more. Name them, or a run with --last N.")

    with claim_folder(args.to, "--to") as output:
        if output.existing_entries():
            raise UserError(f"--to: {args.to} already holds files. Name a new or empty folder.")
        import_megatron()
        from megalm.checkpoint.folder import find_checkpoint  # imports torch
        from megalm.pretrained.average import write_average

        checkpoints = [find_checkpoint(folder) for folder in folders]
        write_average(checkpoints, output.new)
        output.move_in(sorted(entry.name for entry in output.new.iterdir()))

    steps = ", ".join(str(checkpoint.progress.step) for checkpoint in checkpoints)
    print(f"Wrote the mean of steps {steps} to {args.to}. To see what it gains:")
    print(f"  {shlex.join(['megalm', 'eval', str(folders[-1]), str(args.to)])}")


def _last_folders(paths: list[Path], count: int) -> list[Path]:
    """Return the last `count` checkpoints of the one run in `paths`."""
    run_folder, *others = paths
    folders = checkpoint_folders(run_folder)
    if others or not folders:
        raise UserError("--last chooses among the checkpoints of one run. Name that run's folder.")
    if len(folders) < count:
        steps = ", ".join(str(step_number(folder)) for folder in folders)
        raise UserError(
            f"--last {count}: {run_folder} has only the checkpoints of steps {steps}. A run keeps "
            "as many as checkpoint.keep says."
        )
    return folders[-count:]


def _named(paths: list[Path]) -> list[Path]:
    """Return the checkpoint that each path names. Raise `UserError` if one is named twice."""
    folders: dict[Path, Path] = {}
    for path in paths:
        candidates = candidate_folders(path)
        if not candidates:
            problem = "holds no megalm checkpoint" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Name runs, or step folders in their checkpoints.")
        folder = candidates[-1]
        if folder.resolve() in folders:
            raise UserError(f"{folder} is named twice.")
        folders[folder.resolve()] = folder
    return list(folders.values())
