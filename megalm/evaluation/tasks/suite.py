"""Loading lm-eval's tasks, and turning the answers to their requests into scores."""

import io
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np
import torch

from megalm.config.evaluation import EvalConfig
from megalm.data.cache import Cache
from megalm.data.tokenizers.framing import Framing
from megalm.errors import UserError, summarize_error
from megalm.evaluation.tasks.catalog import check_output_type, find_tasks

if TYPE_CHECKING:  # it imports lm-eval, which may be missing
    from megalm.evaluation.tasks.adapter import Answer, Window

log = logging.getLogger(__name__)

TaskScores = dict[str, dict[str, float]]  # by task and metric

# The default seeds of the `lm_eval` command: that of Python's generator, and that of all others.
_PYTHON_SEED = 0
_OTHER_SEED = 1234
_FILE_FORMATS = ("json", "csv", "text", "parquet", "arrow")  # as a task's `dataset_path`


class _DownloadError(Exception):
    """A remote dataset could not be fetched. Its `__cause__` says why."""


class TaskSuite:
    """The tasks of `eval.tasks`, with the requests that they make of any model.

    The requests are built once, so each evaluation has the same few-shot examples. Datasets that
    are not local files are copied into `cache`, from which later jobs read them without a network.
    Raise `UserError` if a task does not load, or cannot compute its scores.
    """

    def __init__(self, settings: EvalConfig, cache: Cache) -> None:
        manager = find_tasks(settings, for_loading=True)
        self._tasks: dict[str, Any] = {}
        self._groups: dict[str, Any] = {}
        with _lm_eval_state(), _caching_remote_datasets(cache):
            for name in settings.tasks:
                with _explaining_failure(f"{name} does not load"):
                    loaded = manager.load([name])
                self._tasks |= loaded["tasks"]
                self._groups |= loaded["groups"]
            for name, task in self._tasks.items():
                check_output_type(name, task.OUTPUT_TYPE)
                with _explaining_failure(f"{name} cannot make its prompts"):
                    _build_requests_once(task)
        self._requests = [request for task in self._tasks.values() for request in task.instances]
        with _explaining_failure(f"the metrics of {', '.join(settings.tasks)} fail"):
            self.scores([(-1.0, False)] * len(self._requests))  # to fail now, and not after hours
        log.info("Tasks: %s, in %s requests", ", ".join(settings.tasks), f"{len(self._requests):,}")

    def windows(self, framing: Framing, max_length: int) -> "list[list[Window]]":
        """Return each request's windows of tokens, for a model that reads `max_length` at once."""
        from megalm.evaluation.tasks.adapter import RequestTokenizer

        tokenizer = RequestTokenizer(framing, max_length)
        with _explaining_failure("a prompt cannot be tokenized"):
            return [tokenizer.windows(request) for request in self._requests]

    def scores(self, answers: "Sequence[Answer]") -> TaskScores:
        """Return lm-eval's scores of each task and group, given the answer to each request."""
        from lm_eval.evaluator import evaluate

        from megalm.evaluation.tasks.adapter import AnsweredModel

        for request in self._requests:
            request.resps = []
        model = AnsweredModel(dict(zip(map(id, self._requests), answers, strict=True)))
        tasks = {"tasks": self._tasks, "groups": self._groups}
        with _lm_eval_state():
            results = evaluate(model, tasks, bootstrap_iters=0, log_samples=False)["results"]
        scores = {name: _metrics(result) for name, result in results.items()}
        return {name: metrics for name, metrics in scores.items() if metrics}


def _build_requests_once(task: Any) -> None:
    """Build a task's requests, and keep lm-eval from building them anew in each evaluation."""
    task.set_fewshot_seed(_OTHER_SEED)
    with redirect_stderr(io.StringIO()):  # it draws a progress bar
        task.build_all_requests()
    task.build_all_requests = lambda **_: None


def _metrics(result: dict[str, Any]) -> dict[str, float]:
    """Return the scores in a task's result, whose keys are METRIC,FILTER, without their errors."""
    metrics = {}
    for key, value in result.items():
        metric, comma, _ = key.partition(",")
        if comma and not metric.endswith("_stderr") and isinstance(value, Real):
            metrics[key.removesuffix(",none")] = float(value)
    return metrics


@contextmanager
def _lm_eval_state() -> Iterator[None]:
    """Seed the global generators as the `lm_eval` command does, and restore them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(_PYTHON_SEED)
            np.random.seed(_OTHER_SEED)
            torch.default_generator.manual_seed(_OTHER_SEED)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _caching_remote_datasets(cache: Cache) -> Iterator[None]:
    """Make `datasets.load_dataset` keep each remote dataset in `cache`, and look there first.

    The library's own cache is in the home folder, and is used only after asking the network.
    """
    import datasets

    load_dataset = datasets.load_dataset

    def load_through_cache(path: str, *arguments: Any, **options: Any) -> Any:
        is_local = path in _FILE_FORMATS or Path(path).exists()
        if is_local and "://" not in repr(options.get("data_files")):
            return load_dataset(path, *arguments, **options)

        def download(folder: Path) -> None:
            try:
                dataset = load_dataset(path, *arguments, **options)
            except OSError as error:  # the cache would take it for a failed write of its own
                raise _DownloadError from error
            dataset.save_to_disk(str(folder / "dataset"))

        key = [path, repr(arguments), repr(sorted(options.items()))]
        entry = cache.entry("task-dataset", key, download)
        return datasets.load_from_disk(str(entry / "dataset"), keep_in_memory=True)

    with patch.object(datasets, "load_dataset", load_through_cache):
        yield


@contextmanager
def _explaining_failure(problem: str) -> Iterator[None]:
    """Turn any error of a task's files or code in the block into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # `datasets` wraps a file's error in a vague one.
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        message = f"eval.tasks: {problem}. {summarize_error(cause).rstrip('.')}."
        if isinstance(error, _DownloadError):
            message += " If this machine has no network, run `megalm data prepare` on one that has."
        raise UserError(message) from None
