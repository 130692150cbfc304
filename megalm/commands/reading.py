"""The flags that say how raw text is read."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from megalm.config.data import encoding_name
from megalm.data.readers.formats import READERS
from megalm.data.readers.record import ReadOptions


def add_arguments(parser: ArgumentParser, several_keys: bool = False) -> None:
    add = parser.add_argument_group("reading raw text").add_argument
    add(
        "--json-keys",
        "--text-key",
        nargs="+" if several_keys else 1,
        metavar="KEY",
        help="the key or column of the text; default: the evident one",
    )
    add("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    add("--format", type=str.lower, choices=READERS, help="default: by the extension")
    add(
        "--text-unit",
        type=str.lower,
        choices=("auto", "line", "paragraph", "file"),
        default="auto",
        help="what a document is in plain text; default: by its layout",
    )
    add("--no-quoting", action="store_true", help="in a table, quotes are only text")
    add(
        "--on-error",
        type=str.lower,
        choices=("stop", "skip"),
        default="stop",
        help="at a bad record; default: stop",
    )


def options(args: Namespace) -> ReadOptions:
    keys = tuple(dict.fromkeys(args.json_keys or [None]))
    return ReadOptions(keys, args.encoding, args.text_unit, args.format, not args.no_quoting)


def _encoding(given: str) -> str:
    try:
        return encoding_name(given)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
