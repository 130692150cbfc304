"""Reads another trainer's config, and records what becomes of each of its keys.

A "source key" is a dotted key of the other trainer's file, and a "native key" is one of megalm's.
The dialects and the readers of Hugging Face's `config.json` translate through a `TrackedConfig`,
so that no source key is dropped in silence. Each one ends in one of four ways:

- applied: `get`, `map`, `choose` or `allow_only` reads it;
- harmless: `ignore` lists it, with the reason why it does not change the training;
- approximated: `approximate` tells the user what megalm does in its place;
- refused: `refuse` rejects it, or nothing mentions it and it counts as unknown.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Self

from megalm.config.parse import flatten_settings
from megalm.config.values import is_text_key
from megalm.errors import UserError

Tree = dict[str, Any]
REQUIRED: Any = object()  # the default of a key that must be set

# The usual reasons for `TrackedConfig.ignore`. Each completes "Ignored, as ...".
SPEED_ONLY = "they concern only speed or memory, which megalm settles itself"
REPORTING_ONLY = "they concern only reporting"
NO_EFFECT = "they have no effect in their own trainer"
ROUNDING_ONLY = "they concern only rounding"
WANDB_ONLY = "log.wandb_project turns W&B on"

_ABSENT = object()
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_MAX_SHOWN_CHARS = 200


@dataclass
class Translation:
    """The native settings that a foreign config stands for, and what to tell the user about it.

    Refusals are collected and not raised, so that one message can name them all.
    """

    # The translated values, by native key.
    native: dict[str, Any] = field(default_factory=dict)
    # The source key of each native key, for error messages.
    origins: dict[str, str] = field(default_factory=dict)
    # The native keys that suit only the file's own data. An override of `data.blend` drops them.
    tied_to_blend: list[str] = field(default_factory=list)
    # The source keys that were read, present or not. `section.*` stands for a whole section.
    read_keys: set[str] = field(default_factory=set)
    # Glob patterns of harmless source keys, each with the reason.
    ignorable: dict[str, str] = field(default_factory=dict)
    # The other trainer's default for each source key that was read and missing.
    defaults: dict[str, Any] = field(default_factory=dict)
    # Sentences for the user, such as those about approximations.
    remarks: list[str] = field(default_factory=list)
    # A remark for each native key whose value is a guess. An override of the key drops it.
    assumptions: dict[str, str] = field(default_factory=dict)
    # The reasons why the config cannot run, without their full stops.
    refusals: list[str] = field(default_factory=list)
    # The refusal of a checkpoint that the config names. An override of `train.init_from` lifts it.
    checkpoint_refusal: str | None = None

    def checked_settings(self, origin: str) -> dict[str, Any]:
        """Return the native settings, or raise `UserError` with every refusal of file `origin`."""
        if self.refusals:
            raise UserError("\n".join(f"{origin}: {refusal}." for refusal in self.refusals))
        return self.native

    def classify_unread(self, tree: Tree) -> tuple[dict[str, list[str]], list[str]]:
        """Return the unread keys of `tree`: the harmless ones by reason, and the unknown ones.

        A key counts as harmless if an `ignore` pattern matches it, or if a `${...}` reference uses
        it. The empty heading of a known section is in neither result.
        """
        ignored: dict[str, list[str]] = defaultdict(list)
        unknown: list[str] = []
        values = dict(flatten_settings(tree))
        referenced_keys = set(re.findall(r"\$\{([\w.]+)\}", repr(tree)))
        read_prefixes = tuple(key.removesuffix("*") for key in self.read_keys if key.endswith(".*"))
        for key, value in values.items():
            if key in self.read_keys or key.startswith(read_prefixes):
                continue
            pattern = self._ignore_pattern(key)
            if pattern:
                # A wildcard must not swallow the misspelling of a key that matters.
                if "*" in pattern and self._is_misspelt(key, values):
                    unknown.append(key)
                else:
                    ignored[self.ignorable[pattern]].append(key)
            elif any(name == key or _is_section_of(name, key) for name in referenced_keys):
                ignored["they only serve `${...}` references"].append(key)
            elif not self._is_empty_known_section(key, value):
                unknown.append(key)
        return ignored, unknown

    def refuse_unknown_options(self, tree: Tree, within: str = "") -> None:
        """Refuse the unknown keys that begin with `within`, except those whose value `is_off`.

        This is for the config beside saved weights, which records every option of its release.
        """
        values = dict(flatten_settings(tree))
        _, unknown = self.classify_unread(tree)
        for key in unknown:
            if key.startswith(within) and not is_off(values[key]):
                self.refusals.append(
                    f"{key} is {_format_value(values[key])}, and megalm does not know that key. "
                    "Remove it only if it does not change what the model computes"
                )

    def unknown_key_refusal(self, key: str) -> str:
        """Return the refusal of an unknown key, which suggests the nearest known one."""
        known = [name for name in (*self.read_keys, *self.ignorable) if "*" not in name]
        nearest = get_close_matches(key, known, n=1, cutoff=0.8)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        return f"{key} is unknown.{hint} Remove it only if it does not change the training"

    def _ignore_pattern(self, key: str) -> str | None:
        """Return the first harmless pattern that matches `key` or lies in the section `key`."""
        for pattern in self.ignorable:
            if fnmatchcase(key, pattern) or _is_section_of(key, pattern):
                return pattern
        return None

    def _is_misspelt(self, key: str, values: Tree) -> bool:
        """Return whether `key` is spelt almost like a read key of its section that has no value."""
        section, _, name = key.rpartition(".")
        missing_names = []
        for read_key in self.read_keys:
            read_section, _, read_name = read_key.rpartition(".")
            if read_section == section and values.get(read_key) is None:
                missing_names.append(read_name)
        return bool(get_close_matches(name, missing_names, n=1, cutoff=0.9))

    def _is_empty_known_section(self, key: str, value: Any) -> bool:
        """Return whether `key` is the bare heading of a section whose keys are read."""
        if value not in (None, {}):
            return False
        return any(_is_section_of(key, read_key) for read_key in self.read_keys)


class TrackedConfig:
    """A view of one section of a foreign config, which records each key that is read.

    Source keys are relative to the section, and native keys are always whole. All views of a
    config share one `translation`. A null value counts as a missing one.

    `as_typed` is the same tree with scalars as the user spelt them, so that a folder named `010`
    does not become 8. Values that must be text are taken from it.
    """

    def __init__(self, tree: Tree, as_typed: Tree | None = None) -> None:
        self._tree = tree
        self._as_typed = as_typed or tree
        self._prefix = ""
        self.translation = Translation()

    def subsection(self, section: str) -> Self:
        """Return a view of a section inside this one. The name "" gives this section again."""
        view = copy.copy(self)
        if section:
            view._prefix += f"{section}."
        return view

    def full_key(self, key: str) -> str:
        """Return `key` as a dotted key from the top of the file."""
        return self._prefix + key

    def peek(self, key: str, absent: Any = None, *, as_typed: bool = False) -> Any:
        """Return a key's value, or `absent` if the key is missing, without marking it as read."""
        value: Any = self._as_typed if as_typed else self._tree
        for name in self.full_key(key).split("."):
            if not isinstance(value, dict) or name not in value:
                return absent
            value = value[name]
        return value

    def get(self, key: str, default: Any = None, kind: type | None = None) -> Any:
        """Return a key's value, or else the other trainer's `default`, and mark the key as read.

        The value is converted to `kind`, which is the default's type unless given. A value of
        another kind is refused, and so is a missing one whose default is `REQUIRED`. The result is
        then a stand-in, 1 of that kind, so that the translation can go on and find other faults.
        """
        full_key = self.full_key(key)
        self.translation.read_keys.add(full_key)
        if kind is None and default is not None and default is not REQUIRED:
            kind = type(default)
        value = self.peek(key, as_typed=kind is str)
        if value is None:
            if default is REQUIRED:
                self.translation.refusals.append(f"{full_key} is missing")
                return 1 if kind is None else kind(1)
            if default is not None and self.peek(key, _ABSENT) is _ABSENT:
                self.translation.defaults[full_key] = default
            return default
        if kind is None:
            return value
        converted = _convert(value, kind)
        if converted is None:
            self.refuse(key, f"expected {_KIND_NAMES[kind]}")
            return kind(1)
        return converted

    def get_mapping(self, key: str) -> Tree:
        """Return a section whose keys the user chooses, or {}, and mark all of it as read."""
        self.translation.read_keys.add(self.full_key(f"{key}.*"))
        mapping = self.get(key)
        if not isinstance(mapping, dict):
            return {}
        names_as_typed = self.peek(key, as_typed=True)
        return dict(zip(names_as_typed, mapping.values(), strict=True))

    def set(self, settings: Mapping[str, Any]) -> None:
        """Set native keys. A value of None is skipped, which leaves megalm's default."""
        for native_key, value in settings.items():
            if value is not None:
                self.translation.native[native_key] = value

    def map(self, native_key: str, key: str, default: Any = None, kind: type | None = None) -> Any:
        """Set `native_key` to the value that `get` gives for the source key, and return it."""
        if kind is None and is_text_key(native_key) and not isinstance(self.peek(key), list):
            kind = str
        value = self.get(key, default, kind)
        self.set({native_key: value})
        self.translation.origins[native_key] = self.full_key(key)
        return value

    def choose(self, key: str, choices: Mapping[Any, Any], default: Any) -> Any:
        """Return `choices[value]` for the key's value, or for `default` if the key is missing.

        Letter case does not matter. A value that `choices` lacks is refused, and the first entry's
        result is then returned, so that the translation can go on.
        """
        if default is not None and len(choices) > 1 and self.peek(key) is None:
            self.translation.defaults[self.full_key(key)] = default
        return self._look_up(key, choices, default)

    def allow_only(self, **allowed: Any) -> None:
        """Refuse each key unless it is missing, or has the value given here or one of a tuple's."""
        for key, value in allowed.items():
            values = value if isinstance(value, tuple) else (value,)
            self._look_up(key, dict.fromkeys(values), default=values[0])

    def _look_up(self, key: str, choices: Mapping[Any, Any], default: Any) -> Any:
        """Mark the key as read, and return the entry of `choices` for its value or for `default`.

        Letter case does not matter. If there is no such entry, refuse the key and return the first.
        """
        self.translation.read_keys.add(self.full_key(key))
        value = self.peek(key)
        if value is None:
            value = default
        for choice, meaning in choices.items():
            if choice == value or str(choice).lower() == str(value).lower():
                return meaning
        supported = " or ".join(map(_format_value, choices))
        self.refuse(key, f"megalm supports only {supported}", default)
        return next(iter(choices.values()))

    def ignore(self, reason: str, patterns: str) -> None:
        """Declare as harmless the unread keys that match any of the space-separated globs."""
        for pattern in patterns.split():
            self.translation.ignorable[self.full_key(pattern)] = reason

    def approximate(self, key: str, how: str) -> None:
        """Mark a key as read and, if it is set, tell the user `how` megalm departs from it."""
        value = self.get(key)
        if value is not None:
            self.note(f"Approximated: {self.full_key(key)} is {_format_value(value)}; {how}")

    def assume(self, native_key: str, value: Any, why: str) -> None:
        """Set a native key that the file does not settle, and tell the user why it has `value`."""
        self.set({native_key: value})
        remark = f"Assumed: {native_key}={_format_value(value)}, as {why}."
        self.translation.assumptions[native_key] = remark

    def note_difference(self, how: str) -> None:
        """Tell the user how megalm deliberately differs from the other trainer."""
        self.note(f"Different on purpose: {how}")

    def note(self, remark: str) -> None:
        """Add a sentence, given without its full stop, to the report."""
        self.translation.remarks.append(f"{remark}.")

    def refuse(self, key: str, why: str, default: Any = None) -> None:
        """Record that the key's value cannot run. `default` is what a missing value stands for."""
        self.translation.read_keys.add(self.full_key(key))
        value = self.peek(key)
        if value is not None:
            state = f"is {_format_value(value)}"
        elif default is not None:
            state = f"is not set, which means {_format_value(default)}"
        else:
            state = "is not set"
        self.translation.refusals.append(f"{self.full_key(key)} {state}: {why}")

    def refuse_checkpoint(self, key: str) -> None:
        """Refuse a key that names a checkpoint, unless the user overrides `train.init_from`."""
        path = self.get(key)
        if path:
            self.translation.checkpoint_refusal = (
                f"{self.full_key(key)} names {path}, and another trainer's checkpoint is not "
                "loaded. Name its weights in train.init_from=FOLDER, which reads the formats of "
                "Hugging Face, Megatron-LM, NeMo and Meta, or add train.init_from=null to start "
                "afresh"
            )

    def map_checkpoints_to_keep(self, key: str, default: int) -> None:
        """Set `checkpoint.keep` from a count of checkpoints, where a count below 1 keeps all.

        A count of 1 becomes 2, with a remark.
        """
        count = self.get(key, default)
        self.translation.native["checkpoint.keep"] = None if count < 1 else max(count, 2)
        if count == 1:
            self.note_difference(
                f"{self.full_key(key)} is 1, and a run keeps at least two checkpoints"
            )


def time_limit_settings(minutes: float) -> dict[str, float]:
    """Return the settings of a job that begins to save after so many minutes, and then exits."""
    margin_minutes = 5.0
    return {
        "run.time_limit_minutes": minutes + margin_minutes,
        "run.exit_margin_minutes": margin_minutes,
    }


def is_off(value: Any) -> bool:
    """Return whether a value is null, false, zero or empty, as an unused option's default is."""
    is_plain = isinstance(value, int | float | str | list | tuple | dict)
    return value is None or (is_plain and not value)


def _convert(value: Any, kind: type) -> Any:
    """Return a scalar converted to `kind`, or None if it cannot be converted.

    A boolean converts only to `bool`, and nothing else does.
    """
    if isinstance(value, dict | list):
        return None
    if isinstance(value, bool) != (kind is bool):
        return None
    try:
        if kind is int and not isinstance(value, int):
            number = float(value)
            return int(number) if number.is_integer() else None
        return kind(value)
    except ValueError:
        return None


def _is_section_of(section: str, key: str) -> bool:
    return key.startswith(f"{section}.")


def _format_value(value: Any) -> str:
    """Return a value for a message, truncated if long: text as it is, and anything else as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return text[:_MAX_SHOWN_CHARS]
