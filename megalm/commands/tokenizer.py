"""`megalm tokenizer`, which trains or extends a tokenizer and writes it to a new folder."""

import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from pathlib import Path

from megalm.commands import arguments, reading_flags
from megalm.config.paths import expand_path
from megalm.data.readers.input_files import list_files
from megalm.data.readers.ranges import RecordReader, split_into_ranges
from megalm.data.readers.record import Reject
from megalm.data.tokenizers.extend import ExtensionOptions, extend_tokenizer
from megalm.data.tokenizers.load import TOKENIZER_FOLDER, load_tokenizer
from megalm.data.tokenizers.train import MAX_CHARACTERS, TRAINERS, TokenizerOptions, train_tokenizer
from megalm.errors import UserError
from megalm.limits import MOST_VOCABULARY
from megalm.runtime.logs import setup_logging
from megalm.runtime.outputs import claim_folder

log = logging.getLogger(__name__)

_DEFAULT_VOCAB_SIZE = 32_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--input", nargs="+", action="extend", help="files, globs, folders or URLs")
    parser.add_argument(
        "--to", required=True, type=arguments.path, metavar="DIR", help="a new folder"
    )
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument(
        "--kind", type=str.lower, choices=TRAINERS, help="train a new tokenizer of this kind"
    )
    start.add_argument(
        "--extend",
        metavar="MODEL",
        help="add pieces to the tokenizer of this model, run or file, and keep its ids",
    )
    parser.add_argument(
        "--vocab-size",
        type=arguments.count_up_to(MOST_VOCABULARY),
        help=f"for --kind: the largest number of pieces; default: {_DEFAULT_VOCAB_SIZE}",
    )
    parser.add_argument(
        "--lowercase",
        action="store_true",
        help="for wordpiece: lower-case the text, and keep its accents",
    )
    parser.add_argument(
        "--add",
        type=arguments.count_up_to(MOST_VOCABULARY),
        metavar="N",
        help="for --extend: the most pieces to learn",
    )
    parser.add_argument(
        "--special-tokens",
        nargs="+",
        action="extend",
        type=_special_token,
        default=[],
        metavar="TOKEN",
        help="more special tokens, such as '<|im_start|>'",
    )
    parser.add_argument(
        "--max-characters",
        type=arguments.count,
        default=MAX_CHARACTERS,
        metavar="N",
        help="learn from a random sample of about this size; default: 200M",
    )
    reading_flags.add_arguments(parser)


def _special_token(word: str) -> str:
    """Parse a special token. A single character would be one of the ordinary pieces."""
    if len(word) < 2 or " " in word or not word.isprintable():
        raise ArgumentTypeError(
            f"expected two or more visible characters without a space; got {word!r}"
        )
    return word


def run(args: Namespace) -> None:
    """Make the tokenizer in a working folder, and move its files to `--to` once it is done."""
    setup_logging()
    _check_flags(args)
    with claim_folder(args.to, "--to") as output:
        if output.existing_entries():
            raise UserError(f"--to {args.to} exists, and data may depend on it. Name a new folder.")
        summary = _train(args, output.new) if args.kind else _extend(args, output.new)
        output.move_in(sorted(file.name for file in output.new.iterdir()))
    print("\n  ".join(summary))


def _check_flags(args: Namespace) -> None:
    """Raise `UserError` if a flag is missing, or would have no effect."""
    if args.kind:
        if not args.input:
            raise UserError("--kind needs --input, the text to learn from.")
        if args.add:
            raise UserError("--add is for --extend. A new tokenizer's size is --vocab-size.")
        if args.lowercase and args.kind != "wordpiece":
            raise UserError(f"--lowercase is for --kind wordpiece, not {args.kind}.")
        return
    if args.vocab_size:
        raise UserError("--vocab-size is for --kind. With --extend, give the new pieces as --add.")
    if args.lowercase:
        raise UserError("--lowercase is for --kind wordpiece. --extend keeps the old rules.")
    only_adds_special_tokens = args.special_tokens and not (args.input or args.add)
    if not (only_adds_special_tokens or (args.input and args.add)):
        raise UserError(
            "--extend needs both --input, the text to learn from, and --add, the number of new "
            "pieces. Leave out both to add only --special-tokens."
        )


def _train(args: Namespace, folder: Path) -> list[str]:
    """Train a new tokenizer into `folder`, and return the lines of a summary."""
    options = TokenizerOptions(
        kind=args.kind,
        vocab_size=args.vocab_size or _DEFAULT_VOCAB_SIZE,
        lowercase=args.lowercase,
        max_characters=args.max_characters,
        special_tokens=tuple(dict.fromkeys(args.special_tokens)),
    )
    tokenizer = train_tokenizer(options, _read_texts(args), folder)
    summary = [f"{args.to}: {args.kind}, {len(tokenizer):,} pieces"]
    if len(tokenizer) < options.vocab_size:
        summary.append(f"The text gives fewer than the {options.vocab_size:,} that were asked for.")
    return summary


def _extend(args: Namespace, folder: Path) -> list[str]:
    """Write the extended tokenizer into `folder`, and return the lines of a summary."""
    run_copy = expand_path(args.extend, "--extend") / TOKENIZER_FOLDER
    old = load_tokenizer(str(run_copy) if run_copy.is_dir() else args.extend)
    options = ExtensionOptions(
        piece_count=args.add or 0,
        max_characters=args.max_characters,
        special_tokens=tuple(dict.fromkeys(args.special_tokens)),
    )
    extension = extend_tokenizer(old, options, _read_texts(args), folder)
    special_count = len(extension.tokenizer) - len(old) - extension.learnt_count
    summary = [
        f"{args.to}: {len(extension.tokenizer):,} pieces, of which {len(old):,} are old, "
        f"{extension.learnt_count:,} learnt and {special_count:,} new special tokens"
    ]
    if extension.learnt_count < options.piece_count:
        summary.append(
            f"The text gives fewer than the {options.piece_count:,} that were asked for."
        )
    if extension.tokens_before:
        change = extension.tokens_after / extension.tokens_before - 1
        summary.append(
            f"A sample of the input goes from {extension.tokens_before:,} to "
            f"{extension.tokens_after:,} tokens ({change:+.0%}). Unseen text gains less."
        )
    return summary


def _read_texts(args: Namespace) -> Iterator[str]:
    """Yield each document's text, or its sentences one by one if it is a list of them.

    A record that cannot be read raises `UserError`, or under `--on-error skip` gets a warning.
    """
    options = reading_flags.read_options(args)
    ranges = split_into_ranges(list_files(args.input, "--input"), options)
    for record in RecordReader(ranges, options).records():
        if isinstance(record, Reject):
            if args.on_error != "skip":
                raise UserError(
                    f"{record}. Mend it, or pass over bad records with --on-error skip."
                )
            log.warning("Skipped %s.", record)
            continue
        document = record[0]
        if isinstance(document, list):
            yield from document
        else:
            yield document
