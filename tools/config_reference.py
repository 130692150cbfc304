"""Write the tables of docs/config.md from the config's classes: `python tools/config_reference.py`.

A key's meaning is the docstring under its field. Where the default follows from other settings,
that docstring ends with "Default: ...".
"""

import ast
import inspect
import json
import statistics
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from megalm.config import RunConfig
from megalm.config.section import Section
from megalm.config.values import nested_section_class
from megalm.family.spec import spec_classes

PAGE = Path(__file__).resolve().parent.parent / "docs/config.md"
# The page's text outside these two lines is left as it is.
START = "<!-- tools/config_reference.py writes the tables from here on. -->"
END = "<!-- The generated tables end here. -->"

# The first table has these keys. Each also has a row in the table of its section.
COMMON_KEYS = [
    "run.dir",
    "model.family",
    "model.layers",
    "model.hidden_size",
    "model.heads",
    "tokenizer.name",
    "data.blend",
    "data.validation",
    "data.split",
    "data.seq_length",
    "train.init_from",
    "train.steps",
    "train.tokens",
    "train.global_batch_size",
    "train.micro_batch_size",
    "train.precision",
    "train.recompute",
    "optimizer.lr",
    "optimizer.weight_decay",
    "schedule.kind",
    "schedule.warmup_steps",
    "parallel.tensor",
    "parallel.pipeline",
    "parallel.fsdp",
    "checkpoint.every",
    "eval.every",
]

# These keys have rows only in the last table.
OTHER_TRAINERS_KEYS = {
    "model.ffn_scale",
    "model.ffn_multiple",
    "model.embedding_dropout",
    "model.overflow",
    "model.longest_sentence",
    "model.masking.most",
    "model.masking.within_room",
    "model.rows.score_end",
    "model.rows.score_after_end",
    "model.packing",
    "model.init_scaling",
    "model.global_init_std",
    "data.shards_per_epoch",
    "train.fit_micro_batch",
    "optimizer.decay_ignores_peak",
    "schedule.samples",
    "schedule.warmup_samples",
    "schedule.initial_lr",
    "schedule.warmup_from_zero",
    "schedule.final_embedding_lr",
    "schedule.floor_steps",
    "schedule.floor_share",
    "schedule.cycle_share",
    "eval.abort_above",
    "eval.abort_after_hours",
}
OTHER_TRAINERS_INTRODUCTION = """\
megalm sets these keys when it reads [another trainer's config](other-trainers.md), so that the run
trains as it would there. A config of your own does not need them."""


class Row(NamedTuple):
    """One row of a table, as Markdown."""

    key: str
    default: str
    meaning: str


def page() -> str:
    """Return the page: the common keys, each section's keys, and the keys for other trainers."""
    introduction, _, rest = PAGE.read_text(encoding="utf-8").partition(START)
    _, _, ending = rest.partition(END)
    tables = _all_tables()
    rows_by_key = {row.key: row for rows in tables.values() for row in rows}

    blocks = ["## The keys that most runs set", _table([rows_by_key[key] for key in COMMON_KEYS])]
    blocks.append("## Keys by section")
    other_trainers_rows = []
    for title, rows in tables.items():
        own_rows = [row for row in rows if row.key not in OTHER_TRAINERS_KEYS]
        blocks += [f"### {title}", _table(own_rows)]
        other_trainers_rows += [
            _with_families(row, title) for row in rows if row.key in OTHER_TRAINERS_KEYS
        ]
    assert {row.key for row in other_trainers_rows} == OTHER_TRAINERS_KEYS
    blocks += [
        "## Keys that reproduce another trainer",
        OTHER_TRAINERS_INTRODUCTION,
        _table(other_trainers_rows),
    ]
    return introduction + "\n\n".join([START, *blocks, END]) + ending


def _table(rows: list[Row]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    lines += [f"| `{row.key}` | {row.default} | {row.meaning} |" for row in rows]
    return "\n".join(lines)


def _with_families(row: Row, title: str) -> Row:
    """Return `row` with the families that its table's title names, as in `model: BERT`, if any."""
    _, _, families = title.partition(": ")
    return row._replace(meaning=f"For {families}. {row.meaning}") if families else row


def _all_tables() -> dict[str, list[Row]]:
    """Return the rows of every table, by its title."""
    tables = {}
    for name, field in RunConfig.model_fields.items():
        if name == "model":
            tables.update(_model_tables())
        else:
            section = nested_section_class(field.annotation)
            assert section is not None
            tables[name] = _section_rows(section, prefix=name)
    return tables


def _model_tables() -> dict[str, list[Row]]:
    """Return a table for each set of families that share `model` keys, the largest set first."""
    families = spec_classes()
    # For each pair of a key and its meaning: its default in each family that has it.
    defaults: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for family, spec in families.items():
        for row in _section_rows(spec.config_class, prefix="model"):
            defaults[row.key, row.meaning][family.upper()] = row.default

    def family_key_then_most_shared(key_and_meaning: tuple[str, str]) -> tuple[bool, int]:
        key, _ = key_and_meaning
        return key != "model.family", -len(defaults[key_and_meaning])

    tables = defaultdict(list)
    for key, meaning in sorted(defaults, key=family_key_then_most_shared):
        default_by_family = defaults[key, meaning]
        is_shared_by_all = len(default_by_family) == len(families)
        title = "model" if is_shared_by_all else f"model: {' and '.join(default_by_family)}"
        tables[title].append(Row(key, _merge_defaults(default_by_family), meaning))
    return tables


def _merge_defaults(default_by_family: dict[str, str]) -> str:
    """Return the most common default, and then each family that differs: `0; BERT: 0.1`."""
    usual = statistics.mode(default_by_family.values())
    exceptions = [
        f"{family}: {default}" for family, default in default_by_family.items() if default != usual
    ]
    return "; ".join([usual, *exceptions])


def _section_rows(section: type[Section], prefix: str) -> list[Row]:
    """Return a row for each field. A nested section without a docstring gives its own rows."""
    docstrings = _field_docstrings(section)
    rows = []
    for name, field in section.model_fields.items():
        key = f"{prefix}.{name}"
        nested_section = nested_section_class(field.annotation)
        if nested_section and name not in docstrings:
            rows += _section_rows(nested_section, prefix=key)
            continue
        meaning, _, described_default = docstrings[name].partition("Default: ")
        if described_default:
            default = described_default.rstrip(".")
        elif field.is_required():
            default = "required"
        else:
            default = _format_default(field.default)
        rows.append(Row(key, default, meaning.strip()))
    return rows


def _format_default(value: object) -> str:
    if isinstance(value, str):
        return f"`{value}`"
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value in (None, ()) else json.dumps(value)


def _field_docstrings(section: type[Section]) -> dict[str, str]:
    """Return the docstring under each field, on one line. A subclass's wins over its base's.

    Python discards these strings, so they are read from the source.
    """
    docstrings = {}
    for base in reversed(section.__mro__):
        if not issubclass(base, Section):
            continue
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statement, following in pairwise(definition.body):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
