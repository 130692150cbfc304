"""Identical documents stay on one side of the split, whichever source or file they come from."""

import json
import shutil
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from megalm import UserError, load_config
from megalm.checkpoint.folder import find_checkpoint
from megalm.cli import main
from megalm.data.indexed import hashes
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.split import split_documents
from megalm.report.page import render_page
from megalm.training.data import datasets, duplicates, hashed_source
from megalm.training.data.hashed_source import split_by_content
from megalm.training.prepare import prepare_data
from tests.helpers import (
    PIECES,
    series,
    train,
    write_config,
    write_documents,
    write_vocabulary,
)

SHARES = [Fraction(8, 10), Fraction(1, 10), Fraction(1, 10)]


def document(number):
    """Return the ids of two sentences that no other number gives."""
    return [[5 + number // 150, 5 + number % 150, 9, 10], [11, 12, 13]]


def source(name, numbers):
    """Write an indexed dataset of the documents with these numbers, and return its name."""
    write_documents(name, [document(number) for number in numbers])
    return name


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_config(tmp_path, "gpt")


@pytest.fixture
def numbers_by_split(monkeypatch):
    """Return a dict that gets the `document` numbers in each split of the latest job."""
    recorded = {}

    def numbers(split):
        starts = split.corpus.document_starts[split.documents.members()]
        firsts = [split.corpus.read(start, start + 2) - 5 for start in starts]
        return [int(150 * high + low) for high, low in firsts]

    def recording(*arguments):
        splits, record = duplicates.separate_duplicates(*arguments)
        for split_name in ("train", "validation", "test"):
            recorded[split_name] = [
                number for split in getattr(splits, split_name) for number in numbers(split)
            ]
        return splits, record

    monkeypatch.setattr(datasets, "separate_duplicates", recording)
    return recorded


def prepare(file, *settings):
    prepare_data(load_config(file, ["data.split=80,10,10", *settings]))


def evaluate(capsys, *arguments):
    capsys.readouterr()
    main(["eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.mark.parametrize("seed", range(30))
def test_the_split_agrees_with_python_sets(seed, monkeypatch):
    monkeypatch.setattr(hashes, "_BLOCK_DOCUMENTS", 17)
    monkeypatch.setattr(hashes, "_BUCKET_DOCUMENTS", 40)
    rng = np.random.default_rng(seed)
    pool = rng.integers(2**64, size=rng.choice([2, 15, 100, 2000]), dtype=np.uint64)
    values = rng.choice(pool, rng.integers(2, 300))
    listed = values.tolist()
    is_first = [listed.index(value) == position for position, value in enumerate(listed)]
    assert hashes.is_first_occurrence(values).tolist() == is_first

    splits = split_by_content(values, SHARES, seed if seed % 2 else None)
    training, validation, test = (values[split.members()].tolist() for split in splits)
    held_out = validation + test
    assert len(held_out) == len(set(held_out))
    assert training == [value for value in listed if value not in held_out]
    assert 2 * len(validation) >= min(max(round(sum(is_first) / 10), 1), sum(is_first) - 1)
    for split in splits:
        assert Spans.from_mask(split.mask(len(values))).edges.tolist() == split.edges.tolist()


@pytest.mark.parametrize("seed", [None, 3])
def test_a_corpus_without_copies_is_split_by_position(seed):
    splits = split_by_content(np.arange(200, dtype=np.uint64), SHARES, seed)
    for split, expected in zip(splits, split_documents(200, SHARES, seed), strict=True):
        assert split.members().tolist() == expected.members().tolist()


@pytest.mark.parametrize("order", ["file", "random"])
@pytest.mark.parametrize("many", [3, 10_000], ids=["cached", "direct"])
def test_no_document_is_on_two_sides_across_sources(
    file, numbers_by_split, monkeypatch, order, many
):
    monkeypatch.setattr(hashed_source, "_MANY_DOCUMENTS", many)
    rng = np.random.default_rng(0)
    first, second = rng.integers(400, size=(2, 200)).tolist()
    settings = f"data.blend={source('a', first)}", f"data.split_order={order}"
    phase = f"phases=[{{from_step: 3, data: {{blend: {source('b', second)}}}}}]"
    prepare(file, *settings, phase)
    training, validation, test = map(set, numbers_by_split.values())
    assert validation and test
    assert not (training & validation or training & test or validation & test)
    assert training | validation | test == {*first, *second}


def test_named_validation_data_is_scored_whole_and_its_copies_leave_the_blend(
    file, numbers_by_split
):
    blend, named = [*range(100), 5, 5], [5, 6, 95, 300]
    prepare(file, f"data={{blend: {source('a', blend)}, validation: {source('v', named)}}}")
    assert numbers_by_split["validation"] == named
    assert Counter(numbers_by_split["train"] + numbers_by_split["test"]) == Counter(
        set(blend) - set(named)
    )


def test_a_source_that_only_repeats_another_is_refused_by_its_cause(file):
    forwards, backwards = source("a", range(50)), source("b", reversed(range(50)))
    with pytest.raises(UserError, match="Every validation document is a duplicate"):
        prepare(file, f"data.blend=[{forwards}, {backwards}]")
    with pytest.raises(UserError, match="every training document of a is also in"):
        prepare(file, f"data={{blend: {forwards}, validation: {backwards}}}")


@pytest.mark.extra
@pytest.mark.parametrize("continuation", [[], ["train.init_from=run", "run.dir=elsewhere/second"]])
def test_documents_of_an_earlier_source_are_not_scored(
    file, numbers_by_split, tmp_path, capsys, continuation
):
    """The first source's files are gone by the second job, and the cache by the third."""
    train(file, f"data.blend={source('a', range(100))}", "data.split=80,10,10", "train.steps=1")
    (tmp_path / "a.bin").unlink()
    later = [*range(200, 280), *range(75, 85), *range(300, 310)]
    settings = f"data.blend={source('b', later)}", "data.split=80,10,10", *continuation
    train(file, *settings, "train.steps=2")
    assert numbers_by_split["validation"] == [
        80,
        81,
        82,
        83,
        84,
    ]  # which the first job held out too
    for cache in tmp_path.rglob(".megalm-cache"):
        shutil.rmtree(cache)
    run = train(file, *settings, "train.steps=3", "eval.batches=null")
    assert numbers_by_split["validation"] == [80, 81, 82, 83, 84]
    assert evaluate(capsys, run) == pytest.approx(series(run, "eval_loss")[-1], abs=1e-5)


@pytest.mark.extra
def test_new_validation_data_on_a_resume_changes_no_training_document(file, numbers_by_split):
    blend = f"data.blend={source('a', range(100))}"
    train(file, blend, f"data.validation={source('v', [1, 2, 300])}", "train.steps=1")
    before = numbers_by_split["train"]
    train(file, blend, f"data.validation={source('w', [2, 3, 301])}", "train.steps=2")
    assert numbers_by_split["train"] == before and 1 not in before
    assert numbers_by_split["validation"] == [2, 301]


@pytest.mark.extra
def test_second_job_hashes_nothing(file, monkeypatch):
    monkeypatch.setattr(hashed_source, "_MANY_DOCUMENTS", 3)
    blend = [source("a", [*range(100), 85]), source("b", range(90, 200))]
    settings = f"data={{blend: {blend}, validation: {source('v', [1, 300])}}}", "train.steps=1"
    train(file, *settings)
    for name in ("hash_documents", "is_among", "is_first_occurrence"):
        monkeypatch.delattr(hashed_source, name)
    assert len(series(train(file, *settings, "train.steps=2"), "loss")) == 2


@pytest.mark.extra
def test_the_report_warns_exactly_when_runs_held_out_different_text(file, tmp_path):
    blend = "train.steps=2", f"data.blend={source('a', range(100))}"
    plain = train(file, *blend)
    moved = train(file, "train.steps=2", f"data.blend={source('c', range(100))}", "run.dir=moved")
    phase = f"phases=[{{from_step: 2, data: {{blend: {source('b', range(200, 300))}}}}}]"
    phased = train(file, *blend, phase, "run.dir=phased")
    source("a", range(1, 101))
    rewritten = train(file, *blend, "run.dir=rewritten")
    assert "different text" not in render_page([plain, moved])
    assert "different text" in render_page([plain, phased])
    assert "different text" in render_page([plain, rewritten])
    for run in (plain, phased):  # as a release that recorded no digest left them
        (run / "starts.jsonl").unlink()
    assert "different text" in render_page([plain, phased])


@pytest.mark.extra
def test_the_report_does_not_warn_of_an_older_run_that_was_resumed(file):
    run = train(file, "train.steps=1")
    start = json.loads((run / "starts.jsonl").read_text())
    del start["held_out"]
    (run / "starts.jsonl").write_text(json.dumps(start) + "\n")
    assert "different text" not in render_page([train(file, "train.steps=2")])
    changed = train(file, "train.steps=3", f"data.blend={source('a', range(99))}")
    assert "different text" in render_page([changed])


@pytest.mark.extra
def test_a_job_without_held_out_data_does_not_train_on_what_the_run_reserved(
    file, numbers_by_split
):
    settings = f"data.blend={source('a', range(100))}", "data.split=100,0,0"
    train(file, *settings, f"data.validation={source('v', [1, 2, 300])}", "train.steps=1")
    train(file, *settings, "data.validation=null", "train.steps=2")
    assert numbers_by_split["train"] == [0, *range(3, 100)]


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


FROM_FIRST_RUN = ["train.init_from=run", "run.dir=second"]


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


def test_all_files_of_a_checkpoint_have_the_same_permissions(file):
    folder = find_checkpoint(train(file, "train.steps=1")).folder
    assert len({path.stat().st_mode for path in folder.rglob("*") if path.is_file()}) == 1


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


@pytest.mark.parametrize("flags", [[], ["--split-sentences", "--keep-newlines"]])
def test_sources_whose_copies_would_have_other_tokens_are_refused(file, flags):
    texts = [f"Text {number} begins.\nIt ends here." for number in range(40)]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:20]))
    Path("b.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[10:]))
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=300, special_tokens=["<|endoftext|>"])
    bpe.save("bpe.json")
    words = BertWordPieceTokenizer()
    words.train_from_iterator(texts)
    words.save("words.json")

    def prepare_both(tokenizer, flags_of_b, *settings):
        prefixes = []
        for name, source_flags in (("a", ["--split-sentences"]), ("b", flags_of_b)):
            prefix = f"{name}-{tokenizer}-{len(source_flags)}"
            if not [*Path().glob(f"{prefix}*.bin")]:
                arguments = ["--input", f"{name}.jsonl", "--output-prefix", prefix, *source_flags]
                main(["preprocess", *arguments, "--tokenizer", f"{tokenizer}.json"])
            prefixes.append(next(Path().glob(f"{prefix}*.bin")).stem)
        blend = f"data.blend=[{','.join(prefixes)}]"
        prepare(file, f"tokenizer.name={tokenizer}.json", blend, *settings)

    with pytest.raises(UserError, match=r"a-bpe.* without --keep-newlines, and b-bpe.* by "):
        prepare_both("bpe", flags)
    prepare_both("bpe", flags, "data.split=100,0,0")
    prepare_both("bpe", ["--split-sentences"])
    prepare_both("words", flags)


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
