"""The names that programs rely on, and that a family is known only to its owners."""

import argparse
import re

import megalm
from megalm import cli
from megalm.config.families import families
from megalm.config.messages import known_keys
from tests.helpers import ROOT

# Not counted are the names of classes in `tokenizers` and `transformers`.
FAMILY = re.compile(r"bert(?!a|WordPiece|Normalizer|PreTokenizer|Tokenizer)|gpt(?!2Tok)|blt", re.I)


def test_few_lines_outside_the_families_name_one():
    source, owners = ROOT / "megalm", ("models/", "dialects/", "config/families.py")
    files = (f for f in source.rglob("*.py") if not str(f.relative_to(source)).startswith(owners))
    lines = [line for f in files for line in f.read_text().splitlines() if FAMILY.search(line)]
    assert len(lines) <= 8, lines


def flags_of(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, own in action.choices.items():
                yield from flags_of(own, f"{command} {name}")
        yield from (f"{command} {flag}" for flag in action.option_strings if flag != "-h")


def public_names():
    names = {f"{family} {key}" for family in families() for key in known_keys(family)}
    for command in cli._COMMANDS:
        names.update(flags_of(cli._parser(command), "megalm"))
    return names | {f"python {name}" for name in megalm.__all__}


def test_every_released_key_flag_and_call_keeps_its_name():
    released = (ROOT / "tests/released_names.txt").read_text().splitlines()
    assert len(released) > 300 and not set(released) - public_names()
