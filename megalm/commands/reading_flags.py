"""The flags that say how raw text is read, which all commands that read it share."""

from argparse import ArgumentParser, Namespace

from megalm.commands.arguments import with_error_message
from megalm.config.data import encoding_name
from megalm.data.readers.formats import READERS
from megalm.data.readers.record import ReadOptions

# The flags' attributes in the parsed arguments.
NAMES = ("json_keys", "encoding", "format", "text_unit", "no_quoting", "on_error")


def add_arguments(
    parser: ArgumentParser,
    several_keys: bool = False,
    text_unit: str = "auto",
    pairs: bool = False,
    on_error: bool = True,
) -> None:
    """Add the flags to a command's parser.

    `read_options` gathers their values, except that of `--on-error`. Each command reads
    `args.on_error` itself, since the readers only report a bad record and do not skip it.

    Args:
        parser: The command's parser.
        several_keys: Let `--json-keys` take several keys at once, as `preprocess` does. It has no
            effect with `pairs`, where each `--json-keys` takes one key.
        text_unit: The default of `--text-unit`.
        pairs: Let `--json-keys` be given again, to name the second text of a pair.
        on_error: Add `--on-error`. A caller that always sets bad records aside has no use for it.
    """
    group = parser.add_argument_group("reading raw text")
    keys_help = "the key or column of the text; default: text, smiles or content"
    if pairs:
        keys_help += (
            ". predict first tries the column that finetune was given. For pairs, finetune and "
            "predict take the flag twice"
        )
    elif several_keys:
        keys_help += ", or else a conversation's messages. Each key gives a dataset of its own"
    group.add_argument(
        "--json-keys",
        "--text-key",
        metavar="KEY",
        nargs="+" if several_keys and not pairs else 1,
        action="extend" if pairs else "store",
        help=keys_help,
    )
    group.add_argument(
        "--encoding",
        type=with_error_message(encoding_name),
        default="utf-8",
        help="the character encoding; default: utf-8",
    )
    group.add_argument(
        "--format",
        type=str.lower,
        choices=READERS,
        help="the file format; default: by the extension and the first lines",
    )
    group.add_argument(
        "--text-unit",
        type=str.lower,
        choices=("auto", "line", "paragraph", "file"),
        default=text_unit,
        help="what a document is in plain text, where auto goes by its layout; "
        f"default: {text_unit}",
    )
    group.add_argument(
        "--no-quoting", action="store_true", help="read the quotes in a table as ordinary text"
    )
    if on_error:
        group.add_argument(
            "--on-error",
            type=str.lower,
            choices=("stop", "skip"),
            default="stop",
            help="what to do at a bad record; default: stop",
        )


def read_options(args: Namespace) -> ReadOptions:
    """Return the options that the flags give, without `--on-error`. A repeated key counts once."""
    keys = tuple(dict.fromkeys(args.json_keys)) if args.json_keys else (None,)
    return ReadOptions(
        keys=keys,
        encoding=args.encoding,
        text_unit=args.text_unit,
        format=args.format,
        quoting=not args.no_quoting,
    )
