"""Identical documents stay on one side of the split, whichever source or file they come from."""

import json
import shutil
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from megalm import UserError
from megalm.checkpoint.folder import find_checkpoint
from megalm.cli import main
from megalm.data.indexed import hashes
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.split import split_documents
from megalm.report.page import render_page
from megalm.training.data import hashed_source
from megalm.training.data.hashed_source import split_by_content
from tests.helpers import (
    series,
    train,
)
from tests.training.data.numbered_documents import evaluate, prepare, source

SHARES = [Fraction(8, 10), Fraction(1, 10), Fraction(1, 10)]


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


def test_all_files_of_a_checkpoint_have_the_same_permissions(file):
    folder = find_checkpoint(train(file, "train.steps=1")).folder
    assert len({path.stat().st_mode for path in folder.rglob("*") if path.is_file()}) == 1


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


@pytest.mark.extra
def test_a_source_that_is_added_on_resuming_must_be_tokenized_alike(file, monkeypatch):
    texts = [f"Text {number} begins.\nIt ends here." for number in range(80)]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=300, special_tokens=["<|endoftext|>"])
    bpe.save("bpe.json")
    for name, part, flags in (("a", texts[:50], []), ("b", texts[30:], ["--split-sentences"])):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in part))
        arguments = ["--input", f"{name}.jsonl", "--output-prefix", name, *flags]
        main(["preprocess", *arguments, "--tokenizer", "bpe.json"])
    settings = "tokenizer.name=bpe.json", "data.blend=a_text_document", "data.split=80,20,0"
    train(file, *settings, "train.steps=1")

    resumed = *settings, "train.steps=3", "train.accept_changes=data"
    both = "data.blend=[a_text_document,b_text_sentence]"
    for addition in (both, "data.validation=b_text_sentence"):
        with pytest.raises(UserError, match="by whole documents, and b_text_sentence"):
            prepare(file, *resumed, addition)

    # A run that already has both sources goes on.
    with monkeypatch.context() as patch:
        patch.setattr("megalm.training.data.duplicates.check_tokenized_alike", lambda *_: None)
        train(file, *resumed, both, "train.steps=2")
    assert find_checkpoint(train(file, *resumed, both)).progress.step == 3
