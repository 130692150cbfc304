"""Held-out scores, and those of a guess that ignores the text."""

import warnings
from collections.abc import Sequence
from itertools import chain
from statistics import fmean, mode
from typing import Any

from seqeval import metrics as spans
from sklearn import metrics

from megalm.data.readers.conll import SPAN_TAG
from megalm.downstream.labels import REGRESS, TAG, Task

_IOBES = str.maketrans("LU", "ES")


def scores(task: Task, truths: Sequence[Any], guesses: Sequence[Any]) -> dict[str, float]:
    """A word without a guess, such as a truncated one, counts as a miss."""
    if task.kind == REGRESS:
        error = metrics.root_mean_squared_error(truths, guesses)
        return {"r2": float(metrics.r2_score(truths, guesses)), "rmse": float(error)}
    right, given = (
        [-1 if own is None else own for own in (chain(*side) if task.kind == TAG else side)]
        for side in (truths, guesses)
    )
    if marks_spans(task):
        with warnings.catch_warnings(
            action="ignore", category=FutureWarning
        ):  # NumPy's, of seqeval
            f1 = spans.f1_score(_named(task, truths), _named(task, guesses), zero_division=0)
    else:
        present = sorted({*right, *given} - {-1})
        f1 = metrics.f1_score(right, given, labels=present, average="macro", zero_division=0)
    return {"accuracy": float(metrics.accuracy_score(right, given)), "f1": float(f1)}


def baseline(task: Task, trained: Sequence[Any], truths: Sequence[Any]) -> dict[str, float]:
    """Of always answering the training labels' mean, or the commonest of them."""
    if task.kind == TAG:
        commonest = mode(chain(*trained))
        return scores(task, truths, [[commonest] * len(own) for own in truths])
    guess = fmean(trained) if task.kind == REGRESS else mode(trained)
    return scores(task, truths, [guess] * len(truths))


def marks_spans(task: Task) -> bool:
    return task.kind == TAG and all(SPAN_TAG.fullmatch(str(tag)) for tag in task.classes)


def _named(task: Task, sentences: Sequence[Any]) -> list[list[str]]:
    names = [tag[0].translate(_IOBES) + tag[1:] for tag in task.classes]
    return [["O" if at is None else names[at] for at in own] for own in sentences]
