"""Checks the commands, flags and config keys that a page of the manual shows."""

import io
import re
import shlex
from argparse import _SubParsersAction
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from itertools import groupby

import yaml

from megalm import cli
from megalm.config import RunConfig
from megalm.config.messages import known_keys
from megalm.config.parse import flatten_settings, parse_overrides
from megalm.config.values import without_phase_number
from megalm.dialects.megatron.flags import _TABLE_NAMES
from megalm.errors import UserError
from megalm.family.spec import spec_classes
from tests.helpers import ROOT

FLAG = r"(?<![\w-])--[a-z][\w-]*"
OPERATORS = "();<>|&\n"
MEGATRON_FLAGS = {f"--{name}" for name in _TABLE_NAMES}
TORCHRUN_FLAGS = {"--nproc-per-node", "--shutdown-timeout", "--signals-to-handle"}
SLURM_FLAGS = {"--cpus-per-task", "--gpus-per-task"}
# Keys of other trainers that begin like a key of megalm.
OTHERS_KEYS = {"tokenizer.type"}
FILE_SUFFIXES = {
    "yaml",
    "json",
    "jsonl",
    "py",
    "md",
    "model",
    "safetensors",
    "sbatch",
    "csv",
    "txt",
}


def bad_commands(page):
    """Check each call of megalm in a shell block with the real parser, and its overrides."""
    for block in page.blocks("sh", "bash"):
        for words in _shell_commands(block):
            arguments = _megalm_arguments(words)
            if arguments is not None:
                for fault in _argument_faults(arguments):
                    yield f"`{shlex.join(words)}`: {fault}"


def _shell_commands(block):
    """Yield the words of each simple command. A variable's value is taken to be 1."""
    block = block.replace("\\\n", " ")
    block = re.sub(r"\"?\$\{\w+\[@\]\}\"?", "", block)  # an array of further arguments
    block = re.sub(r"\$\w+|\$\{\w+\}|\$\([^()]*\)", "1", block)
    block = re.sub(r"(^|\s)#.*", r"\1", block)
    lexer = shlex.shlex(block, posix=True, punctuation_chars=OPERATORS)
    lexer.whitespace = " \t"  # a line's end is an operator
    lexer.whitespace_split = True
    lexer.commenters = ""
    for is_operator, words in groupby(lexer, lambda word: not word.strip(OPERATORS)):
        if not is_operator:
            yield list(words)


def _megalm_arguments(words):
    """Return the arguments that a shell command gives to megalm, or None if it does not call it."""
    for index, word in enumerate(words):
        rest = words[index + 1 :]
        if re.search(r"examples/pretrain_\w+\.py$", word):
            return ["train", *rest]
        if word.endswith(".sbatch") and words[0] == "sbatch":
            overrides = [word for word in rest if "=" in word]  # it passes them on to megalm train
            return ["train", *overrides]
        if word.endswith("tools/preprocess_data.py"):
            return ["preprocess", *rest]
        if word.rpartition("/")[2] == "megalm" and rest:
            is_program = index == 0 or words[index - 1] == "-m"
            if is_program or rest[0] in cli.COMMANDS:  # as after srun
                return rest
    return None


def _argument_faults(arguments):
    errors = io.StringIO()
    try:
        with redirect_stderr(errors), redirect_stdout(io.StringIO()):
            args = cli.parse_arguments(arguments)
    except SystemExit as stop:
        if stop.code:  # --help exits with 0
            yield errors.getvalue().splitlines()[-1]
        return
    for word in args.flags:
        if word.startswith("--") and word.partition("=")[0] not in MEGATRON_FLAGS:
            yield f"the flag {word} does not exist"
    words = [*getattr(args, "overrides", ()), *args.flags]
    overrides = [word for word in words if "=" in word and not word.startswith("-")]
    try:
        yield from _unknown_keys_in(parse_overrides(overrides))
    except UserError as error:
        yield str(error)


def unknown_flags(page):
    """Check the flags in backticks. After `megalm COMMAND`, a flag must be that command's."""
    for span in page.code_spans():
        call = re.match(r"megalm ([a-z]+)\b", span)
        if call and call[1] not in cli.COMMANDS:
            yield f"the command megalm {call[1]} does not exist"
            continue
        known = _command_flags(call[1]) if call else _all_flags()
        for flag in re.findall(FLAG, span):
            is_family_of_flags = flag.endswith("-") and any(name.startswith(flag) for name in known)
            if flag not in known and not is_family_of_flags:  # as in --fp8-*
                yield f"the flag {flag} in `{span}` does not exist"


@cache
def _command_flags(command):
    flags = _parser_flags(cli.build_parser(command))
    takes_megatron_flags = {"--family", "--config"} <= flags
    return flags | MEGATRON_FLAGS if takes_megatron_flags else flags


def _parser_flags(parser):
    flags = set(parser._option_string_actions)
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            flags.update(*map(_parser_flags, action.choices.values()))
    return flags


@cache
def _all_flags():
    """Return the flags of megalm's commands and scripts, of Megatron-LM and of the launchers."""
    flags = set().union(TORCHRUN_FLAGS, SLURM_FLAGS, *map(_command_flags, cli.COMMANDS))
    for folder in ("benchmarks", "examples", "tools"):
        for script in (ROOT / folder).glob("*.py"):
            flags.update(re.findall(f'"({FLAG})"', script.read_text("utf-8")))
    return flags


def unknown_keys(page):
    """Check each dotted name in backticks that begins with a section of the config."""
    sections = "|".join(RunConfig.model_fields)
    for span in page.code_spans():
        for name in re.findall(rf"(?<![\w./=-])(?:{sections})(?:\.\w+)+(?![\w/(-])", span):
            is_file = name.rpartition(".")[2] in FILE_SUFFIXES
            if not (is_file or name in OTHERS_KEYS or without_phase_number(name) in _keys()):
                yield f"the key {name} does not exist"


def bad_yaml(page):
    """Check that each YAML block is a config, or a part of one from its top level."""
    for block in page.blocks("yaml"):
        try:
            yield from _unknown_keys_in(yaml.safe_load(block))
        except yaml.YAMLError as error:
            yield f"a YAML block does not parse: {error}"


def _unknown_keys_in(tree, prefix=""):
    for key, value in flatten_settings(tree, prefix):
        if key == "phases" and isinstance(value, list):
            for phase in value:
                yield from _unknown_keys_in(phase, "phases.")
        elif without_phase_number(key) not in _keys():
            yield f"the key {key} does not exist"


@cache
def _keys():
    return {key for family in spec_classes() for key in known_keys(family)}
