"""Held-out scores, against ones that are worked out by hand."""

import numpy as np
import pytest

from megalm.downstream.labels import LabelOptions
from megalm.downstream.scores import baseline_scores, compute_scores
from megalm.downstream.task import CLASSIFY, Task, build_task
from tests.downstream.helpers import reviews, run, write_records, write_table
from tests.downstream.label_helpers import records_of


def tagging_scores(tmp_path, truth, guess):
    rows = [truth.split(), guess.split()]
    file = write_records(tmp_path / "a.jsonl", tokens=[["w"] * len(rows[0])] * 2, tags=rows)
    task = build_task(records_of(file), None, LabelOptions())
    right, given = task.targets
    return compute_scores(task, [right], [np.eye(len(task.classes))[given]])


# Of the entities P P, P and L, the guess finds the last two, and only a half of the first.
@pytest.mark.parametrize(
    ("truth", "guess"),
    [
        ("B-P I-P B-P O B-L", "B-P O B-P O B-L"),
        ("I-P I-P B-P O I-L", "I-P O I-P O I-L"),
        ("B-P E-P S-P O S-L", "S-P O S-P O S-L"),
        ("B-P L-P U-P O U-L", "U-P O U-P O U-L"),
        ("B-P M-P E-P S-P O S-L", "S-P O O S-P O S-L"),
        ("B_P I_P B_P O B_L", "B_P O B_P O B_L"),
        ("P-B P-I P-B O L-B", "P-B O P-B O L-B"),
        ("P-B P-M P-E P-S O L-S", "P-S O O P-S O L-S"),
        ("P-B P-M P-E P-W O L-W", "P-W O O P-W O L-W"),
        ("b-p i-p b-p o b-l", "b-p o b-p o b-l"),
        ("B I B O B", "B O B O B"),
        ("PER PER O PER O O LOC", "PER O O PER O O LOC"),
    ],
)
def test_entities_count_whole_in_every_scheme(tmp_path, truth, guess):
    found = tagging_scores(tmp_path, truth, guess)
    assert found.overall["f1"] == pytest.approx(2 / 3)
    recalls = sorted((row["support"], row["recall"]) for row in found.by_class.values())
    assert recalls == ([(3, 2 / 3)] if truth[:2] == "B " else [(1, 1), (2, 0.5)])


def test_parts_of_speech_count_by_word(tmp_path):
    found = tagging_scores(tmp_path, "N V O N N", "N O O N V")
    assert found.overall == pytest.approx({"accuracy": 3 / 5, "f1": (4 / 5 + 0 + 2 / 3) / 3})


def test_a_rare_class_that_is_never_the_likelier_is_scored_by_its_ranking():
    truths, task = [0, 0, 0, 1, 0, 1], Task(CLASSIFY, ["safe", "toxic"], [])
    logits = [np.array([0, -margin], np.float32) for margin in (9, 8, 7, 6, 5, 4)]
    found = compute_scores(task, truths, logits)
    assert found.overall == pytest.approx({"accuracy": 4 / 6, "f1": 0.4, "roc_auc": 7 / 8})
    expected = {"precision": 0, "recall": 0, "f1": 0, "support": 2, "roc_auc": 7 / 8}
    assert found.by_class["toxic"] == expected
    assert baseline_scores(task, truths, truths) == found.overall | {"roc_auc": 0.5}


def test_roc_auc_is_over_the_classes_that_are_held_out():
    task = Task(CLASSIFY, [*"abc"], [])
    logits = np.log([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7], [0.2, 0.7, 0.1]])
    assert compute_scores(task, [0, 0, 1], logits).overall["roc_auc"] == (0.5 + 1) / 2
    assert "roc_auc" not in compute_scores(task, [0, 0, 0], logits).overall


@pytest.mark.extra
def test_the_scores_of_each_class_are_printed(tmp_path, capsys, bert):
    file = write_table(tmp_path / "a.csv", **reviews())
    out = run(capsys, "finetune", bert, "--train", file, "--to", tmp_path / "m", "--seeds=2").out
    assert "ROC-AUC 1 ± 0 (majority baseline: 0.5)" in out
    assert ["good", *["1.000"] * 4, "8"] in map(str.split, out.splitlines())
