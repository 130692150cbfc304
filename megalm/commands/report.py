"""`megalm report`."""

from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add, path = parser.add_argument, arguments.path
    add("runs", type=path, nargs="+", metavar="RUN", help="run folders, finished or not")
    add("--to", type=path, default="report.html", metavar="FILE", help="default: report.html")


def run(args: Namespace) -> None:
    from megalm.report.page import HEADING, page  # matplotlib is slow to import

    text = page(list(dict.fromkeys(args.runs)))
    try:
        if args.to.is_file():
            with args.to.open("rb") as old:
                if (start := old.read(1 << 16)) and HEADING.encode() not in start:
                    raise UserError(f"--to: {args.to} is no megalm report, so it is not replaced.")
        args.to.parent.mkdir(parents=True, exist_ok=True)
        args.to.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"--to: cannot write {args.to}: {error.strerror}.") from None
    print(f"Wrote {args.to}")
