"""`megalm report`, which writes one HTML page about some runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from megalm.commands import arguments
from megalm.errors import UserError
from megalm.runtime.outputs import new_file

_HEAD_BYTES = 1 << 16  # a report's heading lies within this many bytes of its beginning


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=arguments.path, nargs="+", metavar="RUN", help="run folders, finished or not"
    )
    parser.add_argument(
        "--to",
        type=arguments.path,
        default="report.html",
        metavar="FILE",
        help="the page to write; default: report.html",
    )


def run(args: Namespace) -> None:
    """Write the page about the runs to `--to`, which stays as it was if anything fails."""
    with new_file(args.to, "--to") as file:
        # This imports matplotlib, which is slow.
        from megalm.report.page import HEADING, render_page

        _check_replaceable(args.to, HEADING)
        folders = list(dict.fromkeys(args.runs))
        file.write_text(render_page(folders), encoding="utf-8", errors="replace")
    print(f"Wrote {args.to}")


def _check_replaceable(path: Path, heading: str) -> None:
    """Raise `UserError` if `path` is a file that is neither empty nor an earlier report.

    A report is known by the text `heading` near its beginning.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head and heading.encode() not in head:
        raise UserError(f"--to: {path} is no megalm report, so it is not replaced.")
