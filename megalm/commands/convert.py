"""`megalm convert`."""

import textwrap
from argparse import Namespace

from megalm.commands import arguments
from megalm.config import dump_config
from megalm.dialects.loading import read_config

add_arguments = arguments.add_config


def run(args: Namespace) -> None:
    """What the translation has to say goes above it, as comments."""
    config, report = read_config(args.config, args.overrides)
    for note in report.notes():
        printable = "".join(c if c.isprintable() else " " for c in note)
        lines = textwrap.wrap(
            printable, 98, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        print(*(f"# {line}" for line in lines), sep="\n")
    print(dump_config(config, only_given=True), end="")
