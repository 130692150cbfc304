"""Pydantic's validation errors in the user's words."""

import difflib
from collections.abc import Iterator

from pydantic import ValidationError

from megalm.config.stack import MODEL_CONFIGS
from megalm.config.values import fields_of


def known_keys(family: str) -> list[str]:
    return [key for key, _ in fields_of(family)]


def explain(error: ValidationError, family: str) -> Iterator[str]:
    """One line for each mistake."""
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        if path[:2] == ["model", family]:  # pydantic names the union's member
            del path[1]
        key = ".".join(path)
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            yield f"unknown key {key}{_hint(key, family)}"
        elif problem["type"] == "missing":
            yield f"{key} is required"
        elif problem["type"] == "value_error":
            reason = problem["msg"].removeprefix("Value error, ")
            yield f"{key}: {reason}" if len(path) > 1 else reason
        elif problem["type"] == "model_type":
            yield f"{key} is a section of keys; got {problem['input']!r}"
        else:
            reason = problem["msg"].replace("Input should", "should")
            yield f"{key}: {reason}; got {problem['input']!r}"


def _hint(key: str, family: str) -> str:
    if owners := [other for other in MODEL_CONFIGS if key in known_keys(other)]:
        if family in owners:
            return ": in a file, write it as nested keys, without dots"
        return f": it is a setting of {' and '.join(owners)}, and model.family is {family}"

    def closeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), known).ratio()
        names = key.lower().rpartition(".")[2], known.rpartition(".")[2]
        return whole + difflib.SequenceMatcher(None, *names).ratio()

    return f"; the nearest known key is {max(known_keys(family), key=closeness)}"
