"""Formats the scores of `megalm eval`: as a line for one source, a table for more, or JSON."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from megalm.evaluation.tables import NO_FIGURE, Table
from megalm.strict_json import finite_or_null

Figures = dict[str, float]  # by the names that the command prints

_ALL_SOURCES = "All sources"


class ModelScores(NamedTuple):
    """All that the command has measured of one model."""

    total: Figures  # of all sources together; empty if only tasks were scored
    by_source: dict[str, Figures]
    tasks: dict[str, Figures]
    unit: tuple[str, str]  # its family and tokenizer. Only within one unit do losses compare


def as_json(models: Mapping[str, ModelScores]) -> str:
    """Return one model's figures as a JSON object, or those of several under "models"."""
    objects: dict[str, dict[str, Any]] = {}
    for name, scores in models.items():
        objects[name] = {**scores.total, "sources": scores.by_source}
        if scores.tasks:
            objects[name]["tasks"] = scores.tasks
    result = {"models": objects} if len(objects) > 1 else next(iter(objects.values()))
    return json.dumps(finite_or_null(result))


def as_text(models: Mapping[str, ModelScores]) -> str:
    """Return a table with a column for each model, or a line for one model on one source."""
    first, *others = models.values()
    if not others and not first.tasks and len(first.by_source) == 1:
        ((source, figures),) = first.by_source.items()
        return f"{source}: {', '.join(_in_words(*figure) for figure in figures.items())}"

    has_one_unit = all(scores.unit == first.unit for scores in others)
    all_have_bits = all(
        "bits_per_byte" in scores.total for scores in models.values() if scores.total
    )
    only_bits = all_have_bits and not has_one_unit
    columns = [_cells(scores, only_bits) for scores in models.values()]
    keys = list(dict.fromkeys(key for column in columns for key in column))
    subjects = list(dict.fromkeys(subject for subject, _ in keys))
    keys.sort(key=lambda key: subjects.index(key[0]))
    rows = [[*key, *(column.get(key, NO_FIGURE) for column in columns)] for key in keys]
    lines = Table(["Held out", "Score", *models], rows, name_columns=2).lines()
    if not has_one_unit and not all_have_bits:
        lines.append("These models differ in family or tokenizer, so their losses do not compare.")
    return "\n".join(lines)


def _cells(scores: ModelScores, only_bits: bool) -> dict[tuple[str, str], str]:
    """Return a model's column of the table, by each row's source or task and its score."""
    by_source = dict(scores.by_source)
    if len(by_source) > 1:
        by_source[_ALL_SOURCES] = scores.total
    cells = {}
    for source, figures in by_source.items():
        for name, value in figures.items():
            if name == "bits_per_byte" or not only_bits:
                cells[source, name.replace("_", " ")] = _format_value(name, value)
    for task, figures in scores.tasks.items():
        for name, value in figures.items():
            cells[task, name] = f"{value:.4f}"
    return cells


def _in_words(name: str, value: float) -> str:
    """Return a figure in words, such as `1,024 tokens` or `perplexity 20.09`."""
    words = name.replace("_", " ")
    text = _format_value(name, value)
    return f"{text} {words}" if isinstance(value, int) else f"{words} {text}"


def _format_value(name: str, value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if "accuracy" in name:
        return f"{value:.1%}"
    if name == "perplexity":
        return f"{value:.2f}"
    return f"{value:.4f}"
