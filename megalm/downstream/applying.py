"""Embedding and predicting: a file of records in, and the same records out."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import transformers as hf

from megalm.config import Precision
from megalm.downstream.encoding import Encoded, Encoder
from megalm.downstream.examples import Example, Examples, Tally
from megalm.downstream.pretrained import Pretrained
from megalm.downstream.running import answers, mean_states, predictions, windows
from megalm.downstream.writing import Results, Table
from megalm.errors import UserError
from megalm.progress import ProgressDisplay
from megalm.runtime.devices import DTYPES, device_name

log = logging.getLogger(__name__)

_HEADS = {
    "ForSequenceClassification": hf.AutoModelForSequenceClassification,
    "ForTokenClassification": hf.AutoModelForTokenClassification,
}


@dataclass(frozen=True)
class Job:
    examples: Examples
    table: Table
    file: Path  # to write
    batch_size: int
    max_length: int | None
    precision: Precision


def embed(pretrained: Pretrained, job: Job) -> None:
    model = pretrained.model(hf.AutoModel, DTYPES[job.precision])
    encoder = Encoder(pretrained.tokenizer, pretrained.max_length(model, job.max_length))
    (probe,) = answers(model, [Encoded([0, 0, 0], [])], mean_states, 1)
    zeros = np.zeros_like(probe)

    def vectors(_: Sequence[Example], encoded: list[Encoded]) -> list[Any]:
        found = answers(model, encoded, mean_states, job.batch_size)
        return [zeros if own is None else own for own in found]

    results = _results(job, encoder, vectors, "their vectors stand for no text")
    job.table.write(job.file, results, pa.list_(pa.float32(), len(zeros)))


def predict(pretrained: Pretrained, job: Job) -> None:
    model, config = pretrained.model(head_of(pretrained), DTYPES[job.precision]), pretrained.config
    length = pretrained.max_length(model, job.max_length)
    encoder = Encoder(pretrained.tokenizer, length, by_word=tags(pretrained))
    names = [config.id2label[at] for at in range(config.num_labels)]
    classes = getattr(config, "label_values", names)
    if [*map(str, classes)] != names:  # someone has renamed them since
        classes = names
    is_regression = config.problem_type == "regression" or config.num_labels == 1

    def named(found: Any) -> Any:
        if isinstance(found, list):
            return list(map(named, found))
        return classes[found] if isinstance(found, int) else found

    def labels(window: Sequence[Example], encoded: list[Encoded]) -> list[Any]:
        pairs = zip(window, predictions(model, encoded, job.batch_size), strict=True)
        return [named(found) if example.text.strip() else None for example, found in pairs]

    kind = pa.float64() if is_regression else pa.array(classes).type
    is_several = config.problem_type == "multi_label_classification" or tags(pretrained)
    kind = pa.list_(kind) if is_several or (is_regression and len(names) > 1) else kind
    job.table.write(job.file, _results(job, encoder, labels, "they get no prediction"), kind)


def head_of(pretrained: Pretrained) -> Any:
    for name in pretrained.config.architectures or ():
        for ending, auto in _HEADS.items():
            if name.endswith(ending):
                return auto
    raise headless(pretrained.name)


def tags(pretrained: Pretrained) -> bool:
    return head_of(pretrained) is hf.AutoModelForTokenClassification


def headless(name: str) -> UserError:
    return UserError(
        f"{name} has no head that classifies, regresses or tags. Train one with megalm finetune, "
        "and name the folder that it writes."
    )


def _results(
    job: Job,
    encoder: Encoder,
    answer: Callable[[Sequence[Example], list[Encoded]], list[Any]],
    if_empty: str,
) -> Results:
    total, done, empty = job.table.count, 0, Tally(f"have an empty text, so {if_empty}")
    log.info("Reading %s record(s) on the %s, in %s", f"{total:,}", device_name(), job.precision)
    with closing(ProgressDisplay(total)) as display:
        for window in windows(job.examples):
            for example in window:
                if not example.text.strip():
                    empty.add(example.place)
            yield window, answer(window, encoder.encode(window))
            display.show(done := done + len(window), f"{done:,}/{total:,} records")
    if done != total:
        raise UserError(f"{job.examples.name} changed while it was read. Run the command again.")
    encoder.report()
    empty.report()
