"""Types for argparse, which reports their errors under the flag's name."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path


def number[T: (int, float)](kind: type[T], least: float = -math.inf) -> Callable[[str], T]:
    def parse(given: str) -> T:
        try:
            value = kind(given)
        except ValueError:
            value = None
        if value is None or not math.isfinite(value) or value < least:
            expected = "a whole number" if kind is int else "a number"
            limit = f" of at least {least}" if math.isfinite(least) else ""
            raise ArgumentTypeError(f"expected {expected}{limit}; got {given!r}")
        return value

    return parse


def path(given: str) -> Path:
    return Path(given).expanduser()


def text(given: str) -> str:
    """The shell hands over bytes, and Python keeps those that are no text as lone surrogates."""
    try:
        given.encode()
    except UnicodeError:
        raise ArgumentTypeError("it is not valid UTF-8") from None
    return given


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="RUN", help="a run or checkpoint folder")
    parser.add_argument(
        "--entropy-model",
        type=path,
        metavar="FOLDER",
        help="for a BLT that was trained on stored entropies: the model that gave them",
    )
