"""The argument types that commands share, and the arguments that name a run's config.

A type is a function for argparse's `type=`. argparse reports its error under the flag's name.
"""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from megalm.errors import UserError
from megalm.limits import MOST_COUNT
from megalm.runtime import launch

if TYPE_CHECKING:  # these import pydantic and yaml, which `--help` does not wait for
    from megalm.config import RunConfig
    from megalm.dialects.read_config import ConfigReport

_THOUSANDS_SEPARATOR = r"[,_ ](?=\d{3}(?!\d))"
_COUNT = r"(?P<number>\d+(?:\.\d+)?(?:e\d{1,2})?)(?P<suffix>[kmbgt]?)"
_SUFFIX_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def number[T: (int, float)](
    kind: type[T], least: float = -math.inf, most: float = MOST_COUNT
) -> Callable[[str], T]:
    """Return a type that takes a finite `int` or `float` from `least` to `most`."""

    def parse(word: str) -> T:
        try:
            value = kind(word)
        except ValueError:
            value = None
        # `math.isfinite` would overflow on a huge int.
        if value is None or not -math.inf < value < math.inf or value < least:
            expected = "a whole number" if kind is int else "a number"
            lower_bound = f" of at least {least}" if math.isfinite(least) else ""
            raise ArgumentTypeError(f"expected {expected}{lower_bound}; got {word!r}")
        if value > most:
            raise ArgumentTypeError(f"the limit is {most:,}; got {word!r}")
        return value

    return parse


def count(word: str, most: int = MOST_COUNT) -> int:
    """Parse a positive whole number as people write it: 3000000, 3,000,000, 3e6 or 3M."""
    compact = re.sub(_THOUSANDS_SEPARATOR, "", word).lower()
    value = None
    if match := re.fullmatch(_COUNT, compact):
        value = Fraction(match["number"]) * _SUFFIX_FACTORS[match["suffix"]]
    if value is None or value < 1 or not value.is_integer():
        raise ArgumentTypeError(f"expected a whole number such as 5000, 3e9 or 3B; got {word!r}")
    if value > most:
        raise ArgumentTypeError(f"the limit is {most:,}; got {word!r}")
    return int(value)


def count_up_to(most: int) -> Callable[[str], int]:
    """Return a type that parses a `count` of at most `most`."""
    return lambda word: count(word, most)


def shard(word: str) -> tuple[int, int]:
    """Parse `I/N` into a worker's index, from 0, and the number of workers."""
    if match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", word):
        index = int(match[1])
        total = int(match[2])
        if index < total:
            return index, total
    raise ArgumentTypeError(f"expected I/N with I from 0 to N - 1, as in 0/8; got {word!r}")


def path(word: str) -> Path:
    """Parse a path, and expand a leading `~`, which a shell leaves as it is in `--to=~/x`."""
    return Path(word).expanduser()


def text(word: str) -> str:
    """Return the argument if it is valid UTF-8.

    The shell hands over bytes, and Python keeps those that are no text as lone surrogates.
    """
    try:
        word.encode()
    except UnicodeError:
        raise ArgumentTypeError("it is not valid UTF-8") from None
    return word


def with_error_message(convert: Callable[[str], str]) -> Callable[[str], str]:
    """Return `convert` as a type that shows the message of a `ValueError`, which argparse drops."""

    def parse(word: str) -> str:
        try:
            return convert(word)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return parse


def refuse_unused(args: Namespace, mode: str, names: Iterable[str]) -> None:
    """Raise `UserError` if a flag was given that `mode`, such as `--show`, would ignore.

    `names` are the attributes of those flags in `args`.
    """
    for name in names:
        if name in args.parser.seen_destinations or getattr(args, name) is True:
            raise UserError(f"{mode} does not use --{name.replace('_', '-')}.")


def add_config(parser: ArgumentParser) -> None:
    """Add a required `--config`, and `key=value` overrides."""
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="a config of megalm or of another trainer"
    )
    add_overrides(parser, "train.steps=10")


def add_config_or_flags(parser: ArgumentParser) -> None:
    """Add `--config`, `--family` for Megatron-LM's flags in its place, and the overrides."""
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a config of megalm or of another trainer; or give Megatron-LM's flags",
    )
    parser.add_argument(
        "--family", help="the family that Megatron-LM's flags describe: gpt or bert"
    )
    add_overrides(parser, "train.steps=10")


def add_overrides(parser: ArgumentParser, example: str) -> None:
    """Add the positional `key=value` overrides, with `example` in their help."""
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help=f"overrides of config keys, such as {example}",
    )


def read_config_or_flags(args: Namespace) -> "tuple[RunConfig, ConfigReport]":
    """Return the config that the arguments of `add_config_or_flags` give, and a report on it.

    The report names the config's format, and has the notes from translating another trainer's. With
    neither `--config` nor Megatron-LM's flags, this exits with argparse's usage error.
    """
    # This imports pydantic and yaml, which most commands do without.
    from megalm.dialects.read_config import read_config, read_flags

    if args.config is not None:
        return read_config(args.config, args.overrides, family=args.family)
    if not any(word.startswith("--") for word in args.flags):
        args.parser.error("the following arguments are required: --config, or Megatron-LM's flags")
    world_size = getattr(args, "world_size", None) or launch.world_size()
    return read_flags(args.flags, args.family, world_size)
