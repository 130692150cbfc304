"""Writes the tables of docs/config.md from the schema: `python tools/config_reference.py`.

A key's meaning is the string under its field. Where the default follows from other things, that
string ends with "Default: ...".
"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from megalm.config import ModelConfig, RunConfig, StackConfig
from megalm.config.section import Section
from megalm.config.stack import MODEL_CONFIGS

PAGE = Path(__file__).resolve().parent.parent / "docs/config.md"
MARK = "<!-- tools/config_reference.py writes the rest of this page from the schema. -->"


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    lines = [introduction + MARK]
    for name, field in RunConfig.model_fields.items():
        section: Any = field.annotation
        for title, rows in _model() if name == "model" else [(name, _rows(section, name))]:
            lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def _model() -> Iterator[tuple[str, Iterator[str]]]:
    yield "model", _rows(ModelConfig, "model")
    yield "model: BERT and GPT", _rows(StackConfig, "model", ModelConfig)
    for family, section in MODEL_CONFIGS.items():
        above = StackConfig if issubclass(section, StackConfig) else ModelConfig
        yield f"model: {family.upper()}", _rows(section, "model", above)


def _rows(section: type[Section], prefix: str, above: type[Section] = Section) -> Iterator[str]:
    """Of the keys that `above` does not have."""
    meanings = _meanings(section)
    for name, field in section.model_fields.items():
        key, kind = f"{prefix}.{name}", field.annotation
        if name in above.model_fields:
            continue
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from _rows(kind, key)
            continue
        meaning, _, derived = meanings[name].partition("Default: ")
        default = derived.rstrip(".") or _default(section, name)
        yield f"| `{key}` | {default} | {meaning.strip().removesuffix('.')} |"


def _default(section: type[Section], name: str) -> str:
    if (field := section.model_fields[name]).is_required():
        return "required"
    others = [
        f"; {family.upper()}: {_shown(own.model_fields[name].default)}"
        for family, own in MODEL_CONFIGS.items()
        if issubclass(own, section) and own.model_fields[name].default != field.default
    ]
    return _shown(field.default) + "".join(others)


def _shown(value: object) -> str:
    if isinstance(value, str):
        return f"`{value}`"
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value in (None, ()) else json.dumps(value)


def _meanings(section: type[Section]) -> dict[str, str]:
    meanings = {}
    for owner in (base for base in reversed(section.__mro__) if issubclass(base, Section)):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    meanings[name] = " ".join(text.split())
    return meanings


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
