"""docs/commands.md is what its tool writes from the parsers."""

import runpy
from argparse import ArgumentParser

import pytest

from tests.helpers import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/command_reference.py"))


def test_the_reference_is_up_to_date():
    assert TOOL["PAGE"].read_text() == TOOL["page"](), "run tools/command_reference.py"


def test_the_reference_has_every_flag():
    page = TOOL["PAGE"].read_text()
    sections = dict(section.split("\n", 1) for section in page.split("\n## ")[1:])
    for parser in TOOL["command_parsers"]():
        text = sections[parser.prog]
        if "#flags-for-reading-raw-text" in text:
            text += sections["Flags for reading raw text"]
        for flag in set(parser._option_string_actions) - {"-h", "--help"}:
            assert f"`{flag}`" in text or f"`{flag} " in text, f"{parser.prog} {flag}"


def test_a_flag_without_help_text_is_refused():
    action = ArgumentParser().add_argument("--silent")
    with pytest.raises(ValueError, match=r"--silent.*no help text"):
        TOOL["_row"](action)
