"""`megalm examples`: copy the example configs and scripts out of the installed package."""

import shutil
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path

from megalm.commands import arguments
from megalm.runtime.outputs import claim_folder

_PATTERNS = ("[!_]*.py", "configs/*.yaml", "slurm/*.sbatch")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--to",
        type=arguments.path,
        default="examples",
        metavar="DIR",
        help="the folder to write; default: examples",
    )


def run(args: Namespace) -> None:
    """Copy the examples that `--to` lacks, and list them all. No existing file is replaced."""
    package = Path(str(files("megalm.examples")))
    sources = [file for pattern in _PATTERNS for file in package.glob(pattern)]
    names = sorted(file.relative_to(package) for file in sources)
    with claim_folder(args.to, "--to") as output:
        missing = [name for name in names if not (args.to / name).exists()]
        # The files are first copied to `output.new`, a hidden folder. All that can fail is done
        # before the first of them is moved into place.
        for name in missing:
            (output.new / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(package / name, output.new / name)
        output.flush_and_check()
        for name in missing:
            (args.to / name).parent.mkdir(exist_ok=True)
        for name in missing:
            shutil.move(output.new / name, args.to / name)
    for name in names:
        note = "" if name in missing else " (already there, and left as it is)"
        print(f"{args.to / name}{note}")
