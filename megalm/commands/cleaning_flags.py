"""The flags that leave documents out of a dataset, which `preprocess` and `data merge` share."""

from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.data.preprocessing.cleaning import Cleaning


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("leaving documents out")
    group.add_argument(
        "--dedup", action="store_true", help="keep only the first of identical documents"
    )
    group.add_argument(
        "--min-tokens",
        type=arguments.number(int, 0),
        default=0,
        metavar="N",
        help="keep only documents of N tokens or more, with any start and end tokens",
    )


def read_cleaning(args: Namespace) -> Cleaning:
    return Cleaning(args.dedup, args.min_tokens)
