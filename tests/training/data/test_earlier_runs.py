"""Documents that an earlier run was trained on are not scored by a run that starts from it."""

import json
import shutil
from pathlib import Path

import pytest

from megalm.checkpoint.folder import find_checkpoint
from tests.helpers import (
    PIECES,
    train,
    write_vocabulary,
)
from tests.training.data.numbered_documents import source

FROM_FIRST_RUN = ["train.init_from=run", "run.dir=second"]


def raw_source(name, numbers):
    """Write a JSONL file with a distinct text for each number, and return its name."""
    texts = (f"w{5 + 4 * (number // 40)} w{5 + 4 * (number % 40)} w9" for number in numbers)
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def scored_documents(run):
    """Return the number of validation documents of each source, as the checkpoint records it."""
    return [split["documents"] for split in find_checkpoint(run).held_out["validation"]]


@pytest.mark.extra
@pytest.mark.parametrize("write", [source, raw_source])
def test_initial_weights_without_cached_hashes_are_compared_by_their_documents(file, write):
    suffix = ".jsonl" if write is raw_source else ""
    first = f"data.blend={write(f'a{suffix}', range(100))}"
    train(file, first, "data.split=100,0,0", "train.steps=1")
    blend, named = write(f"b{suffix}", range(200, 300)), write(f"v{suffix}", range(95, 115))
    data = f"data={{blend: {blend}, validation: {named}}}"
    second = train(file, data, "train.init_from=run", "run.dir=elsewhere/run", "train.steps=1")
    assert scored_documents(second) == [15]


@pytest.mark.extra
@pytest.mark.parametrize(
    "continuation",
    [FROM_FIRST_RUN, [*FROM_FIRST_RUN, "tokenizer.name=bytes"], []],
    ids=["new run", "new tokenizer", "resumed"],
)
def test_raw_training_text_that_has_left_the_cache_is_not_scored(file, tmp_path, continuation):
    first = f"data.blend={raw_source('a.jsonl', range(100))}"
    train(file, first, "data.split=100,0,0", "train.steps=1")
    shutil.rmtree(tmp_path / ".megalm-cache")
    blend = f"data.blend={raw_source('b.jsonl', range(200, 300))}"
    named = f"data.validation={raw_source('v.jsonl', range(95, 115))}"
    second = train(file, blend, named, "data.split=100,0,0", *continuation, "train.steps=2")
    assert scored_documents(second) == [15]


@pytest.mark.extra
def test_raw_text_of_the_run_before_the_start_is_indexed_again_but_not_at_each_resume(
    file, tmp_path
):
    common = "data.split=100,0,0", "train.steps=1"
    train(file, *common, f"data.blend={raw_source('a.jsonl', range(100))}")
    blend = f"data.blend={raw_source('b.jsonl', range(200, 300))}"
    train(file, *common, blend, *FROM_FIRST_RUN)
    named = f"data.validation={raw_source('v.jsonl', range(95, 115))}"
    third = *common, blend, named, "train.init_from=second", "run.dir=third"
    for steps, is_indexed in [(1, True), (2, False)]:
        shutil.rmtree(tmp_path / ".megalm-cache")
        assert scored_documents(train(file, *third, f"train.steps={steps}")) == [15]
        datasets_in_cache = list(tmp_path.glob(".megalm-cache/text-*/*.bin"))
        assert len(datasets_in_cache) == (3 if is_indexed else 2)


@pytest.mark.extra
def test_a_resume_does_not_score_what_the_start_saw_under_another_tokenizer(file):
    common = "data.split=100,0,0", "train.steps=1"
    train(file, *common, f"data.blend={raw_source('a.jsonl', range(100))}")
    blend = f"data.blend={raw_source('b.jsonl', range(200, 300))}"
    second = *common, blend, "tokenizer.name=bytes", *FROM_FIRST_RUN
    train(file, *second)
    named = f"data.validation={raw_source('v.jsonl', range(95, 115))}"
    for steps in (2, 3):
        assert scored_documents(train(file, *second, named, f"train.steps={steps}")) == [15]


@pytest.mark.extra
@pytest.mark.parametrize("change", ["step deleted", "project moved"])
def test_the_run_before_the_start_is_still_found(file, tmp_path, monkeypatch, change):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    step = "runs/a/checkpoints/step_00000001"
    first = "data.split=100,0,0", f"data.blend={raw_source('a.jsonl', range(100))}"
    train(file, *first, "run.dir=runs/a", "train.steps=1")
    blend = f"data.blend={raw_source('b.jsonl', range(200, 300))}"
    later = "data.split=100,0,0", blend, "tokenizer.name=bytes", "train.steps=1"
    train(file, *later, f"train.init_from={step}", "run.dir=runs/b")
    if change == "step deleted":
        train(file, *first, "run.dir=runs/a", "train.steps=2")
        shutil.rmtree(step)
    else:
        (tmp_path / "old").rename(tmp_path / "new")
        (tmp_path / "old").mkdir()  # as `mv old/* new` leaves it
        monkeypatch.chdir(tmp_path / "new")
    named = f"data.validation={raw_source('v.jsonl', range(95, 115))}"
    third = train(file, *later, named, "train.init_from=runs/b", "run.dir=runs/c")
    assert scored_documents(third) == [15]


@pytest.mark.extra
@pytest.mark.parametrize("write", [source, raw_source])
@pytest.mark.parametrize("is_resumed", [True, False], ids=["left the blend", "start deleted"])
def test_an_earlier_source_is_found_by_its_name_without_a_cache(file, tmp_path, write, is_resumed):
    suffix = ".jsonl" if write is raw_source else ""
    common = "data.split=100,0,0", "train.steps=1"
    train(file, *common, f"data.blend={write('a' + suffix, range(100))}")
    blend = f"data.blend={write('b' + suffix, range(200, 300))}"
    if is_resumed:
        second = train(file, *common, blend, "train.steps=2")
    else:
        second = train(file, *common, blend, *FROM_FIRST_RUN)
        shutil.rmtree("run")
    shutil.rmtree(tmp_path / ".megalm-cache")
    named = f"data.validation={write('v' + suffix, range(95, 115))}"
    third = train(file, *common, blend, named, f"train.init_from={second}", "run.dir=third")
    assert scored_documents(third) == [15]


@pytest.mark.extra
@pytest.mark.parametrize(("was_named", "scored"), [(False, 15), (True, 20)])
def test_trained_documents_stay_unscored_under_a_new_tokenizer(file, tmp_path, was_named, scored):
    # Its last documents are copies, so its test split is not the one that positions would give.
    blend = f"data.blend={raw_source('a.jsonl', [*range(100), *range(40)])}"
    named = f"data.validation={raw_source('v.jsonl', [*range(5), *range(300, 315)])}"
    common = blend, "data.split=90,0,10", "train.steps=1"
    first_validation = [named] if was_named else []
    train(file, *common, *first_validation)
    (tmp_path / "other").mkdir()
    vocabulary = write_vocabulary(tmp_path / "other", [*PIECES[:5], *reversed(PIECES[5:])])
    from_first = "train.init_from=run", "run.dir=second", f"tokenizer.name={vocabulary}"
    assert scored_documents(train(file, *common, named, *from_first)) == [scored]


@pytest.mark.extra
@pytest.mark.parametrize(("before", "after"), [("bytes", "demo:bpe"), ("demo:wordpiece", "bytes")])
def test_documents_seen_in_another_file_under_another_tokenizer_are_not_scored(file, before, after):
    def texts(name, numbers):
        lines = (json.dumps({"text": f"This is text number {n}."}) + "\n" for n in numbers)
        (file.parent / name).write_text("".join(lines))
        return name

    first = f"data={{blend: {texts('a.jsonl', range(100))}, split: '80,10,10'}}"
    train(file, first, f"tokenizer.name={before}", "train.steps=1")
    blend, named = texts("b.jsonl", range(200, 300)), texts("v.jsonl", range(70, 85))
    second = f"data={{blend: {blend}, validation: {named}}}", f"tokenizer.name={after}"
    run = train(file, *second, "train.init_from=run", "run.dir=second", "train.steps=1")
    (manifest,) = run.glob("checkpoints/*/manifest.json")
    (scored,) = json.loads(manifest.read_text())["held_out"]["validation"]
    assert scored["documents"] == 5  # 80 to 84, which the first run held out


def write_verses(file, name, numbers):
    """Write texts with capitals and line breaks, which WordPiece does not give back."""
    lines = (json.dumps({"text": f"Verse {n}:\nIt's  here."}) + "\n" for n in numbers)
    (file.parent / name).write_text("".join(lines))
    return name


@pytest.mark.extra
@pytest.mark.parametrize("is_named", [True, False])
def test_lossy_tokenizer_scores_nothing_that_the_initial_weights_saw(file, is_named):
    first = f"data={{blend: {write_verses(file, 'a.jsonl', range(95))}, split: '100,0,0'}}"
    train(file, first, "tokenizer.name=bytes", "train.steps=1")
    if is_named:
        named = write_verses(file, "v.jsonl", range(90, 100))
        data = (
            f"data={{blend: {write_verses(file, 'b.jsonl', range(200, 300))}, validation: {named}}}"
        )
    else:
        data = f"data={{blend: {write_verses(file, 'b.jsonl', range(100))}, split: '90,10,0'}}"
    from_first = "train.init_from=run", "run.dir=second", "train.steps=1"
    assert scored_documents(train(file, data, "tokenizer.name=demo:wordpiece", *from_first)) == [5]


@pytest.mark.extra
@pytest.mark.parametrize("is_deleted", [False, True])
def test_what_was_seen_before_a_change_of_tokenizer_stays_unscored_in_later_runs(file, is_deleted):
    first = f"data={{blend: {write_verses(file, 'a.jsonl', range(95))}, split: '100,0,0'}}"
    run = train(file, first, "tokenizer.name=demo:bpe", "train.steps=1")
    blend = f"data={{blend: {write_verses(file, 'b.jsonl', range(200, 300))}, split: '100,0,0'}}"
    named = f"data.validation={write_verses(file, 'v.jsonl', range(90, 100))}"
    later = "tokenizer.name=bytes", "train.steps=1", blend
    second_validation = [named] if is_deleted else []
    train(file, *later, *second_validation, "train.init_from=run", "run.dir=second")
    if is_deleted:
        shutil.rmtree(run)
    third = train(file, *later, named, "train.init_from=second", "run.dir=third")
    assert scored_documents(third) == [5]
