"""The work of `megalm finetune`: training a model for each seed, scoring each, and saving one.

A window is one input of the model: the token ids of a record, or of a stretch of a long one.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from megalm import hub
from megalm.downstream.batches import compute_logits
from megalm.downstream.encoding import ExampleEncoder, Window
from megalm.downstream.examples import chunk_examples
from megalm.downstream.model_loader import ModelLoader
from megalm.downstream.scores import ClassScores, TaskScores, baseline_scores, compute_scores
from megalm.downstream.split import FinetuneData
from megalm.downstream.task import REGRESS, TAG
from megalm.downstream.train import (
    Hyperparameters,
    TrainingSample,
    build_model_with_head,
    default_epochs,
    default_lr,
    train_model,
)
from megalm.errors import UserError
from megalm.export.transformers4 import adapt_for_transformers4
from megalm.run_files import EXPORT_STAMP
from megalm.runtime.devices import device_name

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # of the saved folder; a model of version 1 never takes pairs


@dataclass(frozen=True)
class FinetuneOptions:
    """The flags of `megalm finetune` that shape the training. None stands for the default."""

    seeds: range
    epochs: int | None
    lr: float | None
    batch_size: int
    max_length: int | None  # in tokens
    has_random_weights: bool  # whether the pretrained weights are left aside
    shows_progress_bar: bool


def finetune(
    loader: ModelLoader, data: FinetuneData, options: FinetuneOptions, folder: Path
) -> dict[str, Any]:
    """Train and score a model for each seed, and return the report that `--json` prints.

    The first seed's model is saved in `folder`, since choosing the best would flatter its score.
    """
    first_seed = options.seeds[0]

    def build_model(seed: int) -> Any:
        return build_model_with_head(
            loader, data.task, seed, has_random_weights=options.has_random_weights
        )

    model = build_model(first_seed)
    max_length = loader.max_length(model, options.max_length)
    encoder = ExampleEncoder(loader.tokenizer, max_length)
    windows_by_record = _encode_records(encoder, data)
    held_out_windows = [windows_by_record[index] for index in data.held_out_indices]
    samples = list(_training_samples(data, windows_by_record))
    hyperparameters = Hyperparameters(
        epochs=options.epochs or default_epochs(len(samples), options.batch_size),
        lr=options.lr or default_lr(loader.config),
        batch_size=options.batch_size,
    )
    log.info(
        "Task: %s. Training on %s records, with %s held out",
        data.task.kind,
        f"{len(data.train_indices):,}",
        f"{len(data.held_out_indices):,}",
    )
    log.info("On the %s: %s", device_name(), hyperparameters)

    scores_by_seed: dict[int, TaskScores] = {}
    for seed in options.seeds:
        if seed != first_seed:
            del model  # so that two models are never in memory
            model = build_model(seed)
        train_model(
            model,
            data.task.kind,
            samples,
            hyperparameters,
            seed=seed,
            shows_progress_bar=options.shows_progress_bar,
        )
        logits = compute_logits(model, held_out_windows, options.batch_size)
        scores_by_seed[seed] = compute_scores(data.task, data.held_out_targets, logits)
        if seed == first_seed:
            _save_model(model, loader, max_length, folder)

    report = _summarize_scores(data, scores_by_seed) | {
        "task": data.task.kind,
        "train_records": len(data.train_indices),
        "held_out_records": len(data.held_out_indices),
        "left_out_records": data.left_out_count,
        "truncated_records": encoder.truncated.count,
        "records_with_unknown_tokens": encoder.with_unknown_tokens.count,
        **asdict(hyperparameters),
        "random_weights": options.has_random_weights,
    }
    stamp = {"format_version": FORMAT_VERSION, "scores": report}
    (folder / EXPORT_STAMP).write_text(json.dumps(stamp))
    return report


def _encode_records(encoder: ExampleEncoder, data: FinetuneData) -> list[list[Window]]:
    """Return each record's windows. Only a long record that is tagged has more than one.

    Raises `UserError` if a record's text gives no token.
    """
    windows_by_record: list[list[Window]] = []
    for chunk in chunk_examples(record.example for record in data.records):
        if data.task.kind == TAG:
            windows_by_record += encoder.encode_words(chunk, [example.words for example in chunk])
        else:
            windows_by_record += [[window] for window in encoder.encode(chunk)]
    encoder.report()
    for record, windows in zip(data.records, windows_by_record, strict=True):
        if not len(windows[0].ids):
            location = record.example.location
            raise UserError(f"{location}: the tokenizer gives no token for its text.")
    return windows_by_record


def _training_samples(
    data: FinetuneData, windows_by_record: list[list[Window]]
) -> Iterator[TrainingSample]:
    """Yield each window of the training records with its target.

    A tagger's window gets the tags of only those words that it tags.
    """
    for index in data.train_indices:
        target = data.task.targets[index]
        first_word = 0
        for window in windows_by_record[index]:
            if window.first_tokens is None:
                yield window, target
            else:
                word_count = len(window.first_tokens)
                yield window, target[first_word : first_word + word_count]
                first_word += word_count


def _summarize_scores(data: FinetuneData, scores_by_seed: dict[int, TaskScores]) -> dict[str, Any]:
    """Return the report's scores: the means over the seeds, the baseline's, and each seed's."""
    all_scores = list(scores_by_seed.values())
    summary = _mean_overall_scores(all_scores)
    if data.task.kind != REGRESS:
        summary["f1_of"] = "entities" if data.task.iobes else "classes"
        summary["classes"] = _mean_class_scores(all_scores)
    summary["baseline"] = baseline_scores(data.task, data.train_targets, data.held_out_targets)
    summary["seeds"] = [{"seed": seed} | scores.overall for seed, scores in scores_by_seed.items()]
    return summary


def _mean_overall_scores(all_scores: list[TaskScores]) -> dict[str, Any]:
    """Return each score's mean over the seeds, and its standard deviation if there are several."""
    values_by_name = {
        name: [scores.overall[name] for scores in all_scores] for name in all_scores[0].overall
    }
    summary = {name: fmean(values) for name, values in values_by_name.items()}
    if len(all_scores) > 1:
        summary |= {f"{name}_std": stdev(values) for name, values in values_by_name.items()}
    return summary


def _mean_class_scores(all_scores: list[TaskScores]) -> ClassScores:
    """Return the mean scores over the seeds of each class that the held-out records have."""
    summary = {}
    for label, first_seed_row in all_scores[0].by_class.items():
        support = first_seed_row["support"]  # the same for every seed
        if support:
            rows = [scores.by_class[label] for scores in all_scores]
            means = {name: fmean(row[name] for row in rows) for name in first_seed_row}
            summary[label] = means | {"support": support}
    return summary


def _save_model(model: Any, loader: ModelLoader, max_length: int, folder: Path) -> None:
    """Save the model and its tokenizer, in a form that `transformers` 4.57 and 5 both read."""
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # which that library makes readable only by the owner
        shutil.copymode(folder / hub.CONFIG, file)
    loader.tokenizer.model_max_length = max_length
    loader.tokenizer.save_pretrained(folder)
    adapt_for_transformers4(folder, source=loader.folder)
    hub.copy_tokenizer_code(loader.folder, folder)
