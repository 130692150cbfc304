"""Tables of scores, for a terminal or a page. This module imports no torch."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from megalm.run_files import job_that_scored

NO_FIGURE = "-"


class Table(NamedTuple):
    """Rows of text under their titles. The first `name_columns` hold names, the rest figures."""

    titles: list[str]
    rows: list[list[str]]
    name_columns: int = 1

    def lines(self) -> list[str]:
        """Return the table as aligned lines, with names on the left and figures on the right."""
        all_rows = [self.titles, *self.rows]
        widths = [max(map(len, column)) for column in zip(*all_rows, strict=True)]
        lines = []
        for row in all_rows:
            cells = []
            for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
                cells.append(cell.ljust(width) if column < self.name_columns else cell.rjust(width))
            lines.append("  ".join(cells).rstrip())
        return lines


def before_and_after(
    metrics: Iterable[dict[str, Any]], jobs: Sequence[dict[str, Any]], start_step: int
) -> Table | None:
    """Return each validation source's and task's score at a run's start and at its last evaluation.

    `metrics` are the lines of `metrics.jsonl`, and `jobs` those of `starts.jsonl`. `start_step` is
    0, or the step that an anneal branches from. A source's score is its bits per byte, or its loss
    if the run reports none. The change is counted from the first column. A source has none if a
    resumed job scored other samples. Return None if the run has no evaluation.
    """
    evaluations = [line for line in metrics if "eval_loss" in line or "tasks" in line]
    if not evaluations:
        return None
    first = evaluations[0]
    last = evaluations[-1]
    has_bits = "eval_bits_per_byte_by_source" in last
    source_metric = "eval_bits_per_byte_by_source" if has_bits else "eval_loss_by_source"
    unit = "bits per byte" if has_bits else "loss"

    columns = {}
    if first["step"] == start_step:
        published = _scores(first, "published_bits_per_byte_by_source", "published_tasks", unit)
        if published:
            columns["Published"] = published
        columns[f"Step {start_step}"] = _scores(first, source_metric, "tasks", unit)
    columns[f"Step {last['step']}"] = _scores(last, source_metric, "tasks", unit)

    has_change = last["step"] != first["step"] == start_step
    first_samples, last_samples = (
        job_that_scored(jobs, line["step"], start_step).get("validation_samples")
        for line in (first, last)
    )
    has_other_samples = first_samples is not None and first_samples != last_samples
    source_rows = {(name, unit) for name in last.get(source_metric) or ()}
    rows = []
    for key in dict.fromkeys(key for scores in columns.values() for key in scores):
        values = [scores.get(key) for scores in columns.values()]
        row = [*key, *(NO_FIGURE if value is None else f"{value:.4f}" for value in values)]
        if has_change and has_other_samples and key in source_rows:
            row.append("other samples")
        elif has_change:
            before, after = values[0], values[-1]
            row.append(NO_FIGURE if before is None or after is None else f"{after - before:+.4f}")
        rows.append(row)
    titles = ["Held out", "Score", *columns, *(["Change"] if has_change else [])]
    return Table(titles, rows, name_columns=2) if rows else None


def _scores(
    line: dict[str, Any], source_metric: str, task_metric: str, unit: str
) -> dict[tuple[str, str], float | None]:
    """Return the scores in a line of metrics, by their source or task and by what they measure."""
    scores = {(name, unit): value for name, value in (line.get(source_metric) or {}).items()}
    for task, task_scores in (line.get(task_metric) or {}).items():
        for metric, value in task_scores.items():
            scores[task, metric] = value
    return scores
