"""Dividing labelled records into those to train on and those to hold out for scoring.

Records with the same text always lie on the same side, or the scores would be too good.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sklearn.model_selection import ShuffleSplit

from megalm.data.tokenizers import smiles
from megalm.downstream.examples import FlawCounter
from megalm.downstream.labels import LabelledExample
from megalm.downstream.task import REGRESS, TAG, Task
from megalm.errors import UserError


@dataclass(frozen=True)
class FinetuneData:
    """The records of a fine-tuning and their split.

    Creating it raises `UserError` if the split leaves nothing to learn or to score.
    """

    records: Sequence[LabelledExample]
    task: Task
    train_indices: list[int]  # into `records`
    held_out_indices: list[int]
    left_out_count: int  # records without a label or a text, and training copies of held-out texts

    def __post_init__(self) -> None:
        if not self.train_indices:
            raise UserError("Every text of --train is also in --validation. Name other records.")
        if self.task.kind != REGRESS:
            self._check_held_out_classes()
        elif len(set(self.held_out_targets)) == 1:
            raise UserError("All held-out labels are equal, so there is no R². Hold out more.")

    @property
    def train_targets(self) -> list[Any]:
        return [self.task.targets[index] for index in self.train_indices]

    @property
    def held_out_targets(self) -> list[Any]:
        return [self.task.targets[index] for index in self.held_out_indices]

    def _check_held_out_classes(self) -> None:
        """Warn of held-out classes that training lacks. Raise `UserError` if it lacks them all."""
        trained_classes: set[int] = set()
        for index in self.train_indices:
            trained_classes.update(self._record_classes(index))
        if all(trained_classes.isdisjoint(self._record_classes(i)) for i in self.held_out_indices):
            first = self.records[self.held_out_indices[0]]
            raise UserError(
                f"No held-out label is that of a training record, such as {first.label!r:.60} in "
                f"{first.example.location}. Spell the labels of both alike."
            )
        with_new_class = FlawCounter(
            "are held out with a label that no training record has, and count as misses"
        )
        for index in self.held_out_indices:
            if not trained_classes.issuperset(self._record_classes(index)):
                with_new_class.add(self.records[index].example.location)
        with_new_class.report()

    def _record_classes(self, index: int) -> list[int]:
        """Return the class indices in a record's target: one, or one for each word."""
        target = self.task.targets[index]
        return target if self.task.kind == TAG else [target]


def split_by_share(
    records: Sequence[LabelledExample],
    share: float,
    seed: int,
    classes: Sequence[int] | None = None,
) -> tuple[list[int], list[int]]:
    """Hold out `share` of the distinct texts. Return the indices to train on and to hold out.

    The choice depends neither on the model nor on the order of the records. Given each record's
    class index in `classes`, the share is taken of each class, rounded up, so that a rare one is
    scored too. A class that this would leave no text to train on is not held out at all. Raises
    `UserError` if nothing is held out.
    """
    keys = [_duplicate_key(record) for record in records]
    held_out_keys: set[str] = set()
    for class_keys in _group_by_class(keys, classes):
        if math.ceil(share * len(class_keys)) >= len(class_keys):
            continue  # nothing of this class would be left to train on
        splitter = ShuffleSplit(n_splits=1, test_size=share, random_state=seed)
        _, chosen = next(splitter.split(class_keys))
        held_out_keys.update(class_keys[index] for index in chosen)
    if not held_out_keys:
        of_each_class = " of each class" if classes else ""
        raise UserError(f"--train has too few different texts{of_each_class} to hold some out.")
    train_indices = [index for index, key in enumerate(keys) if key not in held_out_keys]
    held_out_indices = [index for index, key in enumerate(keys) if key in held_out_keys]
    return train_indices, held_out_indices


def indices_not_in_validation(
    train: Sequence[LabelledExample], validation: Sequence[LabelledExample]
) -> list[int]:
    """Return the indices of the `train` records whose text is not in `validation`.

    A warning counts the others.
    """
    validation_keys = {_duplicate_key(record) for record in validation}
    duplicates = FlawCounter("of --train have a text of --validation, and are not trained on")
    indices = []
    for index, record in enumerate(train):
        if _duplicate_key(record) in validation_keys:
            duplicates.add(record.example.location)
        else:
            indices.append(index)
    duplicates.report()
    return indices


def _group_by_class(keys: list[str], classes: Sequence[int] | None) -> list[list[str]]:
    """Return the distinct keys of each class, sorted. Without `classes`, all are one group.

    `keys` has each record's `_duplicate_key`, and `classes` its class index. A key that occurs with
    several classes counts for the lowest index, whichever record comes first.
    """
    if not classes:
        classes = [0] * len(keys)
    class_by_key: dict[str, int] = {}
    for key, class_index in zip(keys, classes, strict=True):
        class_by_key[key] = min(class_index, class_by_key.get(key, class_index))
    keys_by_class = defaultdict(list)
    for key in sorted(class_by_key):
        keys_by_class[class_by_key[key]].append(key)
    return list(keys_by_class.values())


def _duplicate_key(record: LabelledExample) -> str:
    """Return a key that is equal for records that must stay on one side of the split.

    The key ignores case and spacing, because many tokenizers do. A text of only SMILES tokens keeps
    its case, which tells molecules apart. A pair is the same in either order.
    """
    word_lists = [record.example.words]
    word_lists += [text.split() for text in record.example.texts[1:]]
    text_keys = []
    for words in word_lists:
        joined = "".join(words)
        text_keys.append(joined if smiles.could_be_molecule(joined) else joined.casefold())
    return "\n".join(sorted(text_keys))
