"""The mean of several checkpoints, as a checkpoint without the optimizer's state."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megalm.checkpoint import checksums
from megalm.checkpoint.duplicates import DuplicateRecord
from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.lineage import merge_by_split
from megalm.checkpoint.mean_tensors import weight_similarity, write_mean_weights
from megalm.data.indexed.hashes import difference
from megalm.data.tokenizers.load import TOKENIZER_FOLDER
from megalm.errors import UserError
from megalm.pretrained.inherit import weights_settings

log = logging.getLogger(__name__)

# The entries of a checkpoint that are written anew. The others, such as BLT's patcher, are copied.
_REWRITTEN = ("tensors", TOKENIZER_FOLDER, checksums.MANIFEST, checksums.SUMS_FILE)
# The `weight_similarity` below which two runs count as unrelated.
_MIN_SIMILARITY = 0.1


def write_average(checkpoints: Sequence[Checkpoint], folder: Path) -> None:
    """Write the checkpoints' mean into the empty `folder`.

    It has the settings and the place in the data of the checkpoint with the highest step, and
    records the training data of all. Raise `UserError` if the checkpoints are not of one model.
    """
    checkpoints = sorted(checkpoints, key=lambda checkpoint: checkpoint.progress.step)
    *others, last = checkpoints
    for other in others:
        _check_same_model(other, last)
        _warn_of_other_named_text(other, last)
    _check_common_origin(checkpoints)
    for other in others:
        _check_related_weights(other, last)

    trained_by_others = [
        sources for other in others if other.run_id != last.run_id for sources in other.lineage()
    ]
    average = replace(
        last,
        folder=folder,
        validation_loss=None,
        earlier_sources=merge_by_split([*last.earlier_sources, *trained_by_others]),
        recorded_positions=last.trained_positions,
        averaged_steps=[checkpoint.progress.step for checkpoint in checkpoints],
    )
    write_mean_weights([checkpoint.tensors for checkpoint in checkpoints], average.tensors)
    for name in checksums.read_sums(last.folder):
        if Path(name).parts[0] not in _REWRITTEN:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(last.folder / name, folder / name)
    average.write_tokenizer_and_manifest(last.tokenizer())
    checksums.seal(folder)


def _check_same_model(first: Checkpoint, second: Checkpoint) -> None:
    """Raise `UserError` unless the same weights would compute the same in both checkpoints."""
    settings = weights_settings(first.config)
    other_settings = weights_settings(second.config)
    differences = [
        f"{key} is {settings.get(key)} and {other_settings.get(key)}"
        for key in settings | other_settings
        if settings.get(key) != other_settings.get(key)
    ]
    if first.tokenizer().fingerprint != second.tokenizer().fingerprint:
        differences.append("their tokenizers differ")
    if differences:
        raise UserError(
            f"{first.folder} and {second.folder} are not of one model: {'; '.join(differences)}."
        )


def _warn_of_other_named_text(other: Checkpoint, last: Checkpoint) -> None:
    """Warn if `other` did not keep the named held-out text of `last` out of its training.

    The mean takes over the record of `last`, by which that text counts as unseen.
    """
    reserved = DuplicateRecord.read(last.folder).reserved
    if len(difference(reserved, DuplicateRecord.read(other.folder).reserved)):
        log.warning(
            "%s did not hold out the data.validation and data.test of %s. If it was trained on "
            "that text, the mean scores too well on it.",
            other.folder,
            last.folder,
        )


def _check_common_origin(checkpoints: Sequence[Checkpoint]) -> None:
    """Raise `UserError` if two checkpoints are of runs that each began from random weights.

    Such runs learn the same things in different neurons, so their mean is no model.
    """
    by_run = {
        checkpoint.run_id: checkpoint.folder
        for checkpoint in checkpoints
        if not (checkpoint.config.train.init_from or checkpoint.config.anneal.checkpoint)
    }
    if len(by_run) > 1:
        first, second, *_ = by_run.values()
        raise UserError(
            f"{first} and {second} are of two runs that each began from random weights, and the "
            "mean of those predicts nothing. Average one run, or runs that began from one model."
        )


def _check_related_weights(first: Checkpoint, second: Checkpoint) -> None:
    """Raise `UserError` if the checkpoints are of two runs whose weights have nothing in common.

    The runs' `train.init_from` cannot tell that. One model may have several paths, and two models
    may both come from a third.
    """
    if first.run_id == second.run_id:
        return
    similarity = weight_similarity(first.tensors, second.tensors)
    if similarity < _MIN_SIMILARITY:
        raise UserError(
            f"{first.folder} and {second.folder} have unrelated weights (a cosine similarity of "
            f"{similarity:.2f}), and the mean of those predicts nothing. Average one run, or runs "
            "that began from one model."
        )
