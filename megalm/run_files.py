"""The names of the files in a run folder, and reading those that record its history."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

CONFIG = "config.yaml"
CONFIG_HEADING = "# Written by megalm"
STATUS = "status"
METRICS = "metrics.jsonl"
STARTS = "starts.jsonl"  # a line for each job
DATA_ORDER = "data_order"
PATCHER = "patcher"  # BLT's patch rule and entropy model
EXPORT = "export"
EXPORT_STAMP = "megalm.json"  # within an export; it says which checkpoint was exported


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Yield the undamaged records of a run's `metrics.jsonl`, or none if the file is missing."""
    return _read_json_lines(run / METRICS)


def read_starts(run: Path) -> Iterator[dict[str, Any]]:
    """Yield what each job of a run recorded when it started."""
    return _read_json_lines(run / STARTS)


def job_that_scored(jobs: Iterable[dict[str, Any]], step: float, start_step: int) -> dict[str, Any]:
    """Return the line of `starts.jsonl` of the job that evaluated `step`, or an empty dict.

    A job's "step" is the one that it resumed from. `start_step` is the run's first, which the last
    job that began the run has scored.
    """
    if step == start_step:
        candidates = [job for job in jobs if job["step"] == step]
    else:
        candidates = [job for job in jobs if job["step"] < step]
    return candidates[-1] if candidates else {}


def last_overrides(run: Path) -> set[str]:
    """Return the config keys that `key=value` overrides set in the run's last job."""
    starts = list(read_starts(run))
    return set(starts[-1].get("overrides", ())) if starts else set()


def is_resolved_config(file: Path) -> bool:
    """Return whether a run wrote this config file, though it may have been edited since."""
    return file.is_file() and file.read_bytes().startswith(CONFIG_HEADING.encode())


def read_status(run: Path) -> str:
    """Return the word in a run's `status` file, or "" if it has none."""
    file = run / STATUS
    if not file.is_file():
        return ""
    return file.read_text(errors="replace").strip()


def read_export_stamp(export: Path) -> dict[str, Any]:
    """Return an export's `megalm.json`, or an empty dict if the folder holds no whole export."""
    try:
        stamp = json.loads((export / EXPORT_STAMP).read_bytes())
    except (OSError, ValueError):
        return {}
    return stamp if isinstance(stamp, dict) else {}


def _read_json_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON objects with a step, or nothing if the file is missing.

    Other lines are skipped: the last may be cut short, by a kill or because the run is writing it.
    """
    if not file.exists():
        return
    with file.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record
