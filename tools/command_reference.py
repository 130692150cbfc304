"""Write docs/commands.md from the commands' parsers: `python tools/command_reference.py`."""

import re
from argparse import SUPPRESS, Action, ArgumentParser, _HelpAction, _SubParsersAction
from collections.abc import Iterator
from pathlib import Path

from megalm import cli

PAGE = Path(__file__).resolve().parent.parent / "docs/commands.md"
INTRODUCTION = """\
# Commands

This page lists every command of `megalm` with its flags, as `megalm COMMAND --help` does.
`tools/command_reference.py` writes it from the parsers.

- A command exits with status 2 on a mistake in its input, 1 on a failed run and 130 on Ctrl-C.
  Once `train` or `demo` is training, a first Ctrl-C makes it save and exit with 0.
- A flag that takes a list gathers its values if you repeat it. Any other flag of megalm's is
  refused if you give it two different values, unless its row says that you may repeat it.
- `key=value` overrides a key of the [config](config.md).
- `--family` lets `train`, `check`, `convert`, `eval` and `export` take
  [Megatron-LM's flags](megatron-flags.md) in place of a config."""
# Several commands have a group of flags with this title. The page describes them once.
SHARED_GROUP = "reading raw text"
SHARED_GROUP_OWNER = "megalm preprocess"


def page() -> str:
    """Return the page: a table of the commands, and then a section for each."""
    parsers = list(command_parsers())
    contents = ["| Command | What it does |", "|---|---|"]
    for parser in parsers:
        anchor = parser.prog.replace(" ", "-")
        contents.append(f"| [`{parser.prog}`](#{anchor}) | {parser.description} |")
    (owner,) = (parser for parser in parsers if parser.prog == SHARED_GROUP_OWNER)
    shared_rows = [_row(action) for action in _shared_actions(owner)]

    blocks = [INTRODUCTION, "\n".join(contents)]
    for parser in parsers:
        blocks += _section(parser, shared_rows)
    blocks += ["## Flags for reading raw text", _table(shared_rows)]
    return "\n\n".join(blocks) + "\n"


def command_parsers() -> Iterator[ArgumentParser]:
    """Yield the parser of each command. A command that has subcommands yields theirs instead."""
    for name in cli.COMMANDS:
        parser = cli.build_parser(name).get_default("command_parser")
        groups = [action for action in parser._actions if isinstance(action, _SubParsersAction)]
        if groups:
            yield from groups[0].choices.values()
        else:
            yield parser


def _section(parser: ArgumentParser, shared_rows: list[str]) -> list[str]:
    """Return the Markdown blocks that describe one command."""
    actions = [action for action in parser._actions if not isinstance(action, _HelpAction)]
    actions.sort(key=lambda action: bool(action.option_strings))  # positional arguments first
    rows = [_row(action) for action in actions if action.help != SUPPRESS]
    hidden = [action for action in actions if action.help == SUPPRESS]

    summary = " ".join(filter(None, [parser.description, parser.epilog]))
    blocks = [f"## {parser.prog}", summary, _table([row for row in rows if row not in shared_rows])]
    if _shared_actions(parser):
        # A shared flag that this command describes differently is in its own table.
        other = "" if set(shared_rows) <= set(rows) else "other "
        blocks.append(
            f"It also takes the {other}[flags for reading raw text](#flags-for-reading-raw-text)."
        )
    if hidden:
        flags = ", ".join(f"`{flag}`" for action in hidden for flag in action.option_strings)
        blocks.append(
            "It also knows these flags of Megatron-LM's script. It ignores some, and refuses "
            f"the others with the reason: {flags}."
        )
    return blocks


def _shared_actions(parser: ArgumentParser) -> list[Action]:
    groups = [group for group in parser._action_groups if group.title == SHARED_GROUP]
    return [action for group in groups for action in group._group_actions]


def _table(rows: list[str]) -> str:
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def _row(action: Action) -> str:
    """Return an argument's row. Raises `ValueError` if it has no help text."""
    if not action.help:
        raise ValueError(f"{action.option_strings or action.dest} has no help text.")
    usages = [f"{flag} {_value(action)}".strip() for flag in action.option_strings]
    names = ", ".join(f"`{usage}`" for usage in usages or [_value(action)])
    is_required = action.required and action.nargs != "*"
    if is_required:
        names += " (required)"
    meaning = _as_markdown(action.help)
    cells = [cell.replace("|", r"\|") for cell in (names, meaning)]
    return f"| {' | '.join(cells)} |"


def _value(action: Action) -> str:
    """Return what stands for an argument's value, such as `FILE...`; nothing for a switch."""
    if action.nargs == 0:
        return ""
    if action.choices:
        return "|".join(action.choices)
    name = str(action.metavar or action.dest.upper())
    return f"{name}..." if action.nargs in ("+", "*") else name


def _as_markdown(help_text: str) -> str:
    """Return help text with its flags, dotted keys and special tokens as code."""
    flag = r"--[a-z][a-z-]*"
    key = r"\b[a-z]{3,}\.[a-z_]+(?:=[\w.]*\w)?"
    special_token = r"'<\S+>'"
    return re.sub(f"{flag}|{key}|{special_token}", r"`\g<0>`", help_text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
