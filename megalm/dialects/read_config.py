"""Builds a `RunConfig` from a file in any dialect, or from Megatron-LM's flags, and overrides.

The steps are: repair and parse the file; translate it if it is another trainer's; apply the
`key=value` overrides; inherit the model's settings from the initial weights; and validate.
"""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from megalm.config import RunConfig, parse_config
from megalm.config.messages import known_keys
from megalm.config.parse import flatten_settings, nest_dotted_keys, parse_overrides
from megalm.config.run import Origin
from megalm.config.tracked import TrackedConfig, Translation, Tree
from megalm.config.values import convert_texts
from megalm.config.yaml_texts import TooLargeError
from megalm.dialects import blt, budget_bert, megatron, mosaic, nemo
from megalm.dialects.megatron.flags import TrackedFlags
from megalm.dialects.overrides import apply_overrides, replaced_keys
from megalm.dialects.parsing import (
    PARSE_ERRORS,
    UnreadableError,
    parse,
    parse_if_plain,
    with_typed_spelling,
)
from megalm.dialects.references import resolve_references
from megalm.dialects.repair.indentation import (
    Interpretation,
    KeySchema,
    key_names,
    restore_indentation,
)
from megalm.dialects.repair.text import repair_text
from megalm.errors import UserError
from megalm.family.spec import spec_classes
from megalm.pretrained.inherit import inherit_settings
from megalm.run_files import is_resolved_config


class Dialect(Protocol):
    """A module that recognises and translates the config files of one trainer."""

    NAME: str
    # Nearly empty configs, one for each form that a file can take. Translating them reveals the
    # keys that the dialect knows, from which lost indentation is restored.
    PROBE_TREES: list[Tree]

    def matches(self, tree: Tree) -> bool:
        """Return whether a parsed file is in this dialect."""

    def translate(self, file: TrackedConfig, tree: Tree) -> None:
        """Fill `file.translation`. `tree` is the same file, to look at without tracking."""


DIALECTS: list[Dialect] = [budget_bert, mosaic, nemo, blt]  # the first that matches is taken

_DIFFERENCE_FROM_ALL_TRAINERS = (
    "Different on purpose: the loss is weighted by token, not by micro-batch; the order of "
    "samples is megalm's; and the global batch stays fixed on any number of GPUs."
)
_ANNEAL_REMARK = (
    "An anneal has the length of anneal.steps and starts at anneal.lr or its checkpoint's "
    "learning rate, whatever train.steps, train.tokens, optimizer.lr and schedule say."
)
# A format is tried on a flat file if it knows this share of the names that the best format knows.
_MIN_SHARE_OF_KNOWN_NAMES = 0.8


@dataclass
class ConfigReport:
    """The notes for the user about how a config was read."""

    dialect: str = "native"
    remarks: list[str] = field(default_factory=list)  # repairs, assumptions and approximations
    ignored: dict[str, list[str]] = field(default_factory=dict)  # harmless keys, by the reason

    def notes(self) -> list[str]:
        """Return the remarks, and a sentence for each group of ignored keys."""
        ignored = [f"Ignored, as {why}: {', '.join(keys)}." for why, keys in self.ignored.items()]
        return [*self.remarks, *ignored]


class ParsedFile(NamedTuple):
    """A config file after repair and parsing, and before any translation."""

    # Native values have the types of megalm's schema, and a dialect's those of YAML or JSON.
    tree: Tree
    # Only for a dialect: the same tree with its scalars as the user spelt them.
    as_typed: Tree | None
    # The names of the faults that were repaired.
    repairs: list[str]


def read_config(
    file: str | os.PathLike[str], overrides: Iterable[str] = (), *, family: str | None = None
) -> tuple[RunConfig, ConfigReport]:
    """Read a config file in any dialect, and apply the `key=value` overrides.

    Return the validated config and the notes on how it was read. `family` is the family that the
    caller expects: a file that names none gets it, and a file of another raises `UserError`.
    """
    path = Path(file)
    parsed = parse_file(path)
    override_tree = parse_overrides(overrides)
    report = ConfigReport()
    if parsed.repairs:
        report.remarks.append(f"Repaired while reading {path}: {', '.join(parsed.repairs)}.")
    translation = None
    dialect = find_dialect(parsed.tree)
    if dialect:
        translation = translate_tree(dialect, parsed.tree, parsed.as_typed)
        report.dialect = dialect.NAME
        report.ignored, unknown_keys = translation.classify_unread(parsed.tree)
        translation.refusals += [translation.unknown_key_refusal(key) for key in unknown_keys]
    config = _build_config(
        parsed.tree, translation, override_tree, report, file=path, family=family
    )
    return config, report


def read_flags(
    words: Iterable[str], family: str, world_size: int = 1
) -> tuple[RunConfig, ConfigReport]:
    """Read Megatron-LM's flags, with any `key=value` overrides among them.

    Return the validated config and the notes on how it was read. `world_size` matters only if the
    flags give no global batch size, or ask for hybrid sharding.
    """
    if family not in megatron.FAMILIES:
        choices = " or ".join(f"--family {name}" for name in megatron.FAMILIES)
        raise UserError(f"Give --config FILE, or Megatron-LM's flags with {choices}.")
    flags = TrackedFlags(words)
    translation = megatron.translate(flags, family, world_size)
    report = ConfigReport(megatron.NAME, ignored=flags.ignored())
    override_tree = parse_overrides(flags.overrides)
    config = _build_config({}, translation, override_tree, report, file=None, family=family)
    return config, report


def parse_file(path: Path) -> ParsedFile:
    """Read, repair and parse a config file. Raise `UserError` for any fault in it."""
    try:
        lines, repairs = repair_text(path.read_bytes().decode(), _indent_by_known_keys)
        texts = parse_if_plain(lines)  # the fast way, which serves most native files
        if _has_model_family(texts):
            return ParsedFile(convert_texts(texts), None, repairs)
        tree = parse(lines)
        if not isinstance(tree, dict):
            raise UserError(f"{path} must hold sections such as `model:` and `data:`.")
        if find_dialect(tree):
            return ParsedFile(tree, with_typed_spelling(tree, lines), repairs)
        return ParsedFile(convert_texts(parse(lines, keep_text=True)), None, repairs)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (UnreadableError, TooLargeError) as error:
        raise UserError(f"{path}: {error}.") from None
    except PARSE_ERRORS as error:
        raise UserError(f"{path}: it is not valid YAML or JSON: {error}.") from None


def find_dialect(tree: Tree) -> Dialect | None:
    """Return the dialect of a parsed file, or None if it is a native config."""
    if _has_model_family(tree):
        return None
    return next((dialect for dialect in DIALECTS if dialect.matches(tree)), None)


def translate_tree(dialect: Dialect, tree: Tree, as_typed: Tree | None = None) -> Translation:
    """Resolve a parsed file's `${...}` references, and translate it."""
    tree = resolve_references(tree)
    file = TrackedConfig(tree, resolve_references(as_typed) if as_typed else None)
    dialect.translate(file, tree)
    return file.translation


def _has_model_family(tree: Any) -> bool:
    """Return whether the tree has `model.family`, as only a native config does."""
    model = tree.get("model") if isinstance(tree, dict) else None
    return isinstance(model, dict) and "family" in model


def _build_config(
    tree: Tree,
    translation: Translation | None,
    overrides: Tree,
    report: ConfigReport,
    *,
    file: Path | None,
    family: str | None,
) -> RunConfig:
    """Return the validated config, and add what the user should know to `report`.

    The settings are those of `translation`, or without one the native `tree`. `file` is None if
    they came from flags.
    """
    path = file or Path("The command")  # as messages, and the default `run.dir`, name it
    input_kind = "file" if file else "command"
    overridden = frozenset(key for key, _ in flatten_settings(overrides))
    origins: dict[str, str] = {}
    assumed: frozenset[str] = frozenset()
    if translation:
        replaced = replaced_keys(overrides, translation)
        _raise_refusals(translation, replaced, f"{path}, read in the {report.dialect} dialect")
        report.remarks += _translation_remarks(translation, replaced, input_kind)
        tree = nest_dotted_keys(translation.native)
        origins = translation.origins
        assumed = frozenset(translation.assumptions) - overridden

    apply_overrides(tree, overrides, translation)
    _fill_in_defaults(tree, run_name=path.stem, family=family)
    inherited = inherit_settings(tree)  # from the model that `train.init_from` names, if any
    report.remarks += inherited.remarks
    try:
        config = parse_config(tree, str(path))
    except UserError as error:
        from_input = {key: source for key, source in origins.items() if key not in overridden}
        message = _with_source_keys(str(error), from_input, input_kind)
        raise UserError("\n".join([message, *inherited.remarks])) from None

    if config.anneal.checkpoint:
        report.remarks.append(_ANNEAL_REMARK)
    if family and config.model.family != family:
        raise UserError(
            f"{path}: model.family is {config.model.family}, and this command trains {family}. "
            "`megalm train` takes any family."
        )
    origin = Origin(
        overridden=overridden,
        dialect_keys=origins,
        assumed=assumed,
        run_file=file.resolve() if file and is_resolved_config(file) else None,
        initial_model_settings=inherited.initial_model_settings,
    )
    return config.with_origin(origin)


def _raise_refusals(translation: Translation, replaced: set[str], subject: str) -> None:
    """Raise one `UserError` about `subject` that lists all refusals, if there are any.

    `replaced` has the keys that overrides set or supersede. If `train.init_from` is among them, a
    checkpoint that the input names is not refused.
    """
    refusals = list(dict.fromkeys(translation.refusals))  # each once, in their order
    if translation.checkpoint_refusal and "train.init_from" not in replaced:
        refusals.append(translation.checkpoint_refusal)
    if refusals:
        lines = [f"{subject}, cannot run as it is:", *(f"{refusal}." for refusal in refusals)]
        raise UserError("\n  ".join(lines))


def _translation_remarks(
    translation: Translation, replaced: set[str], input_kind: str
) -> list[str]:
    """Return a translation's remarks, less the assumptions about keys that overrides replace."""
    remarks = []
    if translation.defaults:
        defaults = ", ".join(f"{key}={value}" for key, value in translation.defaults.items())
        remarks.append(
            f"Not set in the {input_kind}, so its trainer's defaults are used: {defaults}."
        )
    assumptions = [text for key, text in translation.assumptions.items() if key not in replaced]
    # The first word, such as "Assumed:" or "Approximated:", groups the remarks.
    remarks += sorted(assumptions + translation.remarks, key=lambda remark: remark.split()[0])
    remarks.append(_DIFFERENCE_FROM_ALL_TRAINERS)
    return remarks


def _with_source_keys(message: str, origins: dict[str, str], input_kind: str) -> str:
    """Add to an error message which of the user's keys or flags each native key in it came from."""
    explanations = [
        f"{key} is the {input_kind}'s {source}" for key, source in origins.items() if key in message
    ]
    return f"{message} ({'; '.join(explanations)})" if explanations else message


def _fill_in_defaults(tree: Tree, run_name: str, family: str | None) -> None:
    """Add the missing sections, a `run.dir` and the caller's `family` to the tree, in place."""
    # A heading with nothing under it reads as null. The required sections are always present,
    # so that a missing value is reported by its own key.
    for name in RunConfig.model_fields:
        if tree.get(name) is None:
            tree[name] = {}
    if isinstance(tree["run"], dict) and tree["run"].get("dir") is None:
        tree["run"]["dir"] = f"runs/{run_name}"
    if family and isinstance(tree["model"], dict):
        tree["model"].setdefault("family", family)


def _indent_by_known_keys(lines: list[str]) -> list[str]:
    """Restore a flat file's indentation, by the formats that know the most of its keys' names."""
    schemas = _all_key_schemas()
    names = key_names(lines)
    known_counts = [sum(name in schema.names for name in names) for schema in schemas]
    min_count = _MIN_SHARE_OF_KNOWN_NAMES * max(known_counts)
    likely_schemas = [
        schema for schema, count in zip(schemas, known_counts, strict=True) if count >= min_count
    ]
    return restore_indentation(lines, likely_schemas, _interpret)


def _all_key_schemas() -> list[KeySchema]:
    """Return the keys of the native format, and those of each form of each dialect."""
    native_keys = [key for family in spec_classes() for key in known_keys(family)]
    schemas = [KeySchema(native_keys)]
    for dialect in DIALECTS:
        for probe in dialect.PROBE_TREES:
            translation = translate_tree(dialect, probe)
            schemas.append(KeySchema([*translation.read_keys, *translation.ignorable]))
    return schemas


def _interpret(lines: list[str]) -> Interpretation:
    """Return the settings that one indentation of a file gives, and the number of refusals."""
    try:
        tree = parse(lines)
    except PARSE_ERRORS:  # reported later, if this indentation is chosen
        return Interpretation(faults=math.inf, settings=None)
    dialect = find_dialect(tree) if isinstance(tree, dict) else None
    if dialect is None:
        return Interpretation(faults=0, settings=tree)
    translation = translate_tree(dialect, tree)
    return Interpretation(faults=len(translation.refusals), settings=translation.native)
