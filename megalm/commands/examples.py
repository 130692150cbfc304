"""`megalm examples`."""

import shutil
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path

from megalm.commands import arguments
from megalm.errors import UserError

_PATTERNS = ("pretrain_*.py", "own_*.py", "configs/*.yaml", "slurm/*.sbatch")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--to", type=arguments.path, default="examples", metavar="DIR", help="default: examples")


def run(args: Namespace) -> None:
    shipped = Path(str(files("megalm.examples")))
    names = sorted(f.relative_to(shipped) for pattern in _PATTERNS for f in shipped.glob(pattern))
    try:
        for name in names:
            if (copy := args.to / name).exists():
                print(f"{copy} (already there, and left as it is)")
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            print(shutil.copyfile(shipped / name, copy))
    except OSError as error:
        raise UserError(f"--to: cannot write to {args.to}: {error.strerror}.") from None
