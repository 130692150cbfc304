"""Held-out text is never trained on, and is what a held-out score is computed on."""

import json
import shutil

import numpy as np
import pytest

from megalm import UserError, load_config
from megalm.cli import main
from megalm.commands.initial_weights_check import check_initial_weights
from megalm.data.indexed import corpus
from megalm.training.data.held_out import check_sources
from megalm.training.prepare import prepare_data
from tests.data.readers.sample_files import jsonl, preprocess, save
from tests.helpers import series, train, uneven_documents, write_config, write_documents
from tests.integration.faults.jobs import manifest


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Return a GPT config, beside a folder of raw files and a link to and a copy of the first."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    for name in "abc":
        lines = (json.dumps({"text": f"Text {n} of {name}, " * 4}) + "\n" for n in range(20))
        (tmp_path / f"corpus/{name}.jsonl").write_text("".join(lines))
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "corpus/a.jsonl")
    shutil.copy(tmp_path / "corpus/a.jsonl", tmp_path / "copy.jsonl")
    return write_config(tmp_path, "gpt")


def eval_loss(capsys, *arguments):
    """Return the loss that `megalm eval` prints."""
    capsys.readouterr()
    main(["eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("blend: 'corpus/*.jsonl', validation: corpus/a.jsonl", r"validation: \S+a.jsonl is also"),
        ("blend: corpus, test: link.jsonl", r"data.test: \S+a.jsonl is also part of corpus"),
        ("blend: source0, validation: source0.bin", "is also part of source0"),
        ("blend: corpus/a.jsonl, validation: copy.jsonl", "holds the same text as corpus/a"),
        ("blend: [corpus, corpus/b.jsonl]", r"b.jsonl is part of both corpus and corpus/b"),
    ],
)
def test_held_out_text_in_the_blend_is_refused(file, data, message):
    with pytest.raises(UserError, match=message):
        train(file, "tokenizer.name=bytes", f"data={{{data}}}")


@pytest.mark.extra
def test_data_test_replaces_the_test_split(file, tmp_path, capsys):
    named = write_documents(tmp_path / "named", uneven_documents(7, 9))
    run = train(file, f"data.test={named}")
    assert [source["documents"] for source in manifest(run, 5)["data"]] == [60 - 9] * 2
    expected = pytest.approx(eval_loss(capsys, run, "--data", named), abs=1e-5)
    assert series(run, "test_loss")[0] == expected == eval_loss(capsys, run, "--split=test")


@pytest.mark.extra
@pytest.mark.parametrize("name", ["source0", "named"])
def test_eval_refuses_other_text_of_the_same_size_and_follows_a_move(file, tmp_path, capsys, name):
    write_documents(tmp_path / "named", uneven_documents(7, 9))
    run = train(file, "data={blend: source0, validation: named}")
    for suffix in (".bin", ".idx"):
        shutil.copy(name + suffix, f"moved{suffix}")
    np.fromfile(f"{name}.bin", np.int32)[::-1].tofile(f"{name}.bin")
    with pytest.raises(SystemExit):
        main(["eval", str(run)])
    assert f"{name} has changed since the run" in capsys.readouterr().err
    key = "data.blend" if name == "source0" else "data.validation"
    assert eval_loss(capsys, run, f"{key}=moved") == pytest.approx(series(run, "eval_loss")[0])


@pytest.mark.extra
@pytest.mark.parametrize(
    "change",
    [
        "data.split=50,45,5",
        "data.split_order=random",
        "data={blend: source0, validation: source1}",
    ],
)
def test_what_was_trained_on_does_not_become_held_out(file, tmp_path, change):
    run = train(file, "train.steps=1")
    for settings in (["train.accept_changes=data"], [f"train.init_from={run}", "run.dir=second"]):
        with pytest.raises(UserError, match=r"was trained on \d+ document\(s\) of \S*source"):
            train(file, change, *settings)
    assert len(series(train(file, "data.split=90,5,5", "train.accept_changes=data"), "loss")) == 5


@pytest.mark.extra
@pytest.mark.parametrize(
    "continuation", [["train.init_from=run", "run.dir=b"], ["train.accept_changes=data"]]
)
def test_what_an_earlier_run_or_blend_trained_on_does_not_become_held_out(file, continuation):
    train(file, "train.steps=1")
    train(file, "data.blend=source0", "train.steps=2", *continuation)
    second = train(file, "data.blend=source0", "train.steps=3", *continuation[1:])
    third = [f"train.init_from={second}", "run.dir=c", "data={blend: source0, validation: source1}"]
    with pytest.raises(UserError, match=r"was trained on \d+ document\(s\) of source1"):
        prepare_data(load_config(file, third))
    with pytest.raises(UserError, match="was trained on documents of source1"):
        check_initial_weights(load_config(file, third))
    prepare_data(load_config(file, third[:2]))


@pytest.mark.extra
def test_the_best_checkpoint_is_chosen_among_those_scored_on_the_same_text(file, tmp_path, capsys):
    easy = write_documents(tmp_path / "easy", [[(5 + 7 * np.arange(24)).tolist()]])
    hard = write_documents(tmp_path / "hard", [[list(range(30, 6, -1))]])
    run = train(file, f"data.validation={easy}", "train.steps=20")
    train(file, f"data.validation={hard}", "train.steps=21")
    first, second = series(run, "eval_loss")
    assert first < second == pytest.approx(eval_loss(capsys, run, "--step=best", "--data", hard))


def prepare_with_bytes(file, *settings):
    prepare_data(load_config(file, ["tokenizer.name=bytes", *settings]))


def test_blended_sources_may_overlap_if_both_held_out_splits_are_named(file):
    blend = "data.blend=['corpus/[ab].jsonl', corpus/b.jsonl]"
    save(file.with_name("unseen.jsonl"), jsonl(["Text that no other file has."]))
    settings = [blend, "data.validation=corpus/c.jsonl"]
    with pytest.raises(UserError, match="is part of both"):
        check_sources(load_config(file, settings))
    settings.append("data.test=unseen.jsonl")
    check_sources(load_config(file, settings))
    prepare_with_bytes(file, *settings)


def test_a_url_glob_is_compared_by_its_files(file, tmp_path):
    url = f"file://{tmp_path}/corpus"
    with pytest.raises(UserError, match=r"b\.jsonl is also part of"):
        train(file, f"data.blend={url}/*.jsonl", f"data.validation={url}/b.jsonl")


def test_preprocessed_data_is_compared_by_the_files_that_went_into_it(file, tmp_path):
    for shard in range(2):
        preprocess("corpus", tmp_path / "parts/p", f"--shard={shard}/2")
    first, second = (f"parts/p_0000{n}-of-00002_text_document" for n in range(2))
    main(["data", "merge", "parts", "--to=merged"])
    truncated = preprocess(
        "corpus", tmp_path / "truncated", "--max-tokens=2000"
    )  # a, and a part of b
    assert "corpus" not in (tmp_path / "merged.megalm.json").read_text()
    for blend, held in ((first, second), (first, "corpus/c.jsonl"), (truncated, "corpus/c.jsonl")):
        prepare_with_bytes(file, f"data.blend={blend}", f"data.validation={held}")
    for blend, held in (("merged", "corpus/c.jsonl"), (first, "copy.jsonl"), (truncated, first)):
        with pytest.raises(UserError, match="also went into"):
            prepare_with_bytes(file, f"data.blend={blend}", f"data.validation={held}")
    with pytest.raises(UserError, match="made of the same file"):
        prepare_with_bytes(file, "data.blend=[merged, copy.jsonl]")


def test_another_key_of_a_file_counts_as_other_text(file, tmp_path):
    rows = (json.dumps({"text": f"One {n}. " * 9, "b": f"Two {n}. " * 9}) for n in range(20))
    save(tmp_path / "two.jsonl", "\n".join(rows))
    preprocess("two.jsonl", tmp_path / "p", "--json-keys", "text", "b")
    prepare_with_bytes(file, "data={blend: p_text_document, validation: p_b_document}")


def test_a_source_that_grew_holds_out_nothing_that_was_trained_on(file, tmp_path):
    common = "tokenizer.name=bytes", "data.blend=corpus"
    run = train(file, *common, "train.steps=1")
    new_run = f"train.init_from={run}", "run.dir=second"
    prepare_with_bytes(file, *common, *new_run, "model.rows.append_end=false")  # the same documents
    save(tmp_path / "corpus/0.jsonl", jsonl(["New text."] * 40))
    shutil.copytree("corpus", "moved")
    for settings in (["train.accept_changes=data"], new_run, [*new_run, "data.blend=moved"]):
        with pytest.raises(UserError, match="another source with the name or a file of"):
            prepare_with_bytes(file, *common, *settings)
    save(tmp_path / "unseen.jsonl", jsonl(["Other text."] * 40))
    prepare_with_bytes(file, *common, *new_run, "data={split: '100,0,0', validation: unseen.jsonl}")


def test_one_changed_token_is_refused_by_resume_and_eval(file, monkeypatch, capsys):
    monkeypatch.setattr(corpus, "_FINGERPRINT_TOKENS", 1)
    run = train(file, "train.steps=1")
    tokens = np.fromfile("source0.bin", np.int32)
    tokens[1] = 5 + (tokens[1] == 5)
    tokens.tofile("source0.bin")
    with pytest.raises(UserError, match=r"the training data of data\.blend was"):
        train(file)
    with pytest.raises(SystemExit):
        main(["eval", str(run)])
    assert "source0 has changed since the run" in capsys.readouterr().err
