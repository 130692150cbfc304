"""Parsing a command line where argparse alone would lose or misread a flag.

argparse keeps only the last value of a repeated flag, and it would take Megatron-LM's flags for
abbreviations of megalm's.
"""

from argparse import ONE_OR_MORE, ZERO_OR_MORE, Action, ArgumentError, ArgumentParser, Namespace
from typing import Any

# The sections whose overrides say what a command does with a saved model, and do not describe it.
_COMMAND_SECTIONS = ("eval", "parallel")


class Parser(ArgumentParser):
    """A parser whose flags may be given twice only if no value is lost.

    Its subcommands and argument groups follow the same rule. A flag with an explicit action, such
    as `append`, keeps that action.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.seen_destinations: set[str] = set()  # those that this command line has set so far
        self.register("action", None, _StoreWithoutLoss)
        self.register("action", "store", _StoreWithoutLoss)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.seen_destinations.clear()
        return super().parse_known_args(args, namespace)


class _StoreWithoutLoss(Action):
    """The action that stores a flag's value.

    If the flag comes again, the values of a list are gathered, and any other change is refused.
    """

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: str | None = None
    ) -> None:
        assert isinstance(parser, Parser)
        if self.dest in parser.seen_destinations:
            earlier = getattr(namespace, self.dest)
            if self.nargs in (ONE_OR_MORE, ZERO_OR_MORE):
                values = [*earlier, *values]
            elif values != earlier:
                raise ArgumentError(self, "it is given twice, with different values. Keep one")
        parser.seen_destinations.add(self.dest)
        setattr(namespace, self.dest, values)


def split_megatron_flags(parser: ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """Return two lists of `words`: those for a command's `parser`, and those for Megatron-LM.

    A command that has both `--family` and `--config` takes Megatron-LM's flags in place of the
    config. argparse cannot be left to separate them, as it would take `--lr` for `--lr-at`. The
    second list has those flags with their values, and the `key=value` overrides of the config. It
    is empty if the command takes no such flags, or was given `--config`.
    """
    actions = parser._option_string_actions
    names = [word.partition("=")[0] for word in words]
    # argparse also accepts an abbreviation, such as `--conf`.
    has_config = any(len(name) > len("--") and "--config".startswith(name) for name in names)
    takes_megatron_flags = "--family" in actions and "--config" in actions
    if not takes_megatron_flags or has_config:
        return words, []

    # In a command on a saved model, such as `eval`, the flags describe a checkpoint of Megatron-LM.
    takes_saved_model = any(action.dest == "model" for action in parser._actions)
    is_command_value = False  # whether the next word is a value of one of the command's arguments
    if takes_saved_model:
        if "--family" not in names:
            return words, []
        # Both programs have a `--split`, and here it is Megatron-LM's.
        actions = {name: action for name, action in actions.items() if name != "--split"}
        is_command_value = not words[0].startswith("-")  # the model's path comes first

    command_words = []
    megatron_flags = []
    for word, name in zip(words, names, strict=True):
        is_section_override = "=" in word and name.partition(".")[0] in _COMMAND_SECTIONS
        if is_command_value or name in actions or (takes_saved_model and is_section_override):
            command_words.append(word)
        else:
            megatron_flags.append(word)
        is_command_value = word in actions and actions[word].nargs != 0
    return command_words, megatron_flags
