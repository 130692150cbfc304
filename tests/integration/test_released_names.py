"""Every config key, flag and Python call of a release still exists, as programs use them."""

import argparse

import megalm
from megalm import cli
from megalm.config.messages import known_keys
from megalm.family.spec import spec_classes
from tests.helpers import ROOT


def all_flags(parser, command):
    """Yield each flag of a parser and its subcommands, as in "megalm data show --step"."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from all_flags(subparser, f"{command} {name}")
        yield from (f"{command} {flag}" for flag in action.option_strings if flag != "-h")


def public_names():
    """Return the current names, in the form of the lines of `released_names.txt`."""
    names = {f"{family} {key}" for family in spec_classes() for key in known_keys(family)}
    for command in cli.COMMANDS:
        names.update(all_flags(cli.build_parser(command), "megalm"))
    return names | {f"python {name}" for name in megalm.__all__}


def test_every_released_key_flag_and_call_keeps_its_name():
    released = (ROOT / "tests/released_names.txt").read_text().splitlines()
    assert len(released) > 300
    missing = set(released) - public_names()
    assert not missing
