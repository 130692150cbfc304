"""`megalm finetune` and `predict`, against `transformers`' pipelines and scores worked by hand."""

import shutil
import statistics
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.downstream.helpers import (
    FILLERS,
    PEOPLE,
    PLACES,
    finetuned,
    predicted,
    read_table,
    reviews,
    run,
    sentences,
    tags_of,
    write_records,
    write_table,
)
from tests.export.helpers import refusal
from tests.helpers import extra

WORDS = [*FILLERS, *PEOPLE, *PLACES]


@pytest.mark.parametrize("kind", ["bert", "llama", extra("roberta"), extra("modernbert")])
def test_a_classifier_learns_and_answers_in_the_pipeline(tmp_path, capsys, model_of, kind):
    data, to = reviews(), tmp_path / "tuned"
    file = write_table(tmp_path / "a.csv", **data)
    result, _ = finetuned(capsys, model_of(kind), file, to, "--label", "Label")
    assert result["task"] == "classify" and result["accuracy"] == result["f1"] == 1
    assert 0.4 < result["baseline"]["accuracy"] < 0.9
    theirs = [
        answer["label"] for answer in hf.pipeline("text-classification", str(to))(data["text"])
    ]
    assert theirs == predicted(capsys, to, file) == data["label"]
    for saved in to.iterdir():
        assert saved.suffix in (".json", ".safetensors")
        assert saved.stat().st_mode == file.stat().st_mode
        assert str(tmp_path.parent).encode() not in saved.read_bytes()


@pytest.mark.extra
@pytest.mark.parametrize(("kind", "offset"), [("bert", 3000), ("llama", 0)])
def test_a_regressor_answers_in_the_labels_units(tmp_path, capsys, model_of, kind, offset):
    def table(name, seed, count):
        words = sentences(count, ["good", "bad", "old"], seed)
        texts = [" ".join([name, *sentence]) for sentence in words]
        values = np.array(
            [offset + 100 * sentence.count("good") / len(sentence) for sentence in words]
        )
        return write_table(tmp_path / f"{name}.csv", text=texts, value=values), texts, values

    (train, _, trained), (held_out, texts, values) = table("the", 0, 150), table("a", 1, 30)
    flags = "--label=value", "--validation", held_out
    to = tmp_path / "tuned"
    result, _ = finetuned(capsys, model_of(kind), train, to, *flags)
    theirs = np.array(
        [answer["score"] for answer in hf.pipeline("text-classification", str(to))(texts)]
    )
    assert predicted(capsys, to, held_out) == pytest.approx(theirs, abs=1e-2)
    for scored, guess in ((result, theirs), (result["baseline"], trained.mean())):
        error = np.mean((values - guess) ** 2)
        expected = {"r2": 1 - error / values.var(), "rmse": error**0.5}
        assert {name: scored[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert result["r2"] > 0.5
    if kind == "llama":
        years = write_table(tmp_path / "years.csv", text=texts, label=values / 9 + 2000)
        command = "finetune", model_of(kind), "--train", years, "--to", tmp_path / "years"
        assert "has no bias to learn that offset" in refusal(capsys, *command, "--task=regress")


@pytest.mark.extra
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_tagger_learns_from_conll_and_answers_in_the_pipeline(tmp_path, capsys, model_of, kind):
    data, to = sentences(120, WORDS), tmp_path / "tuned"
    blocks = ["".join(map("{} X {}\n".format, words, tags_of(words))) for words in data]
    file = tmp_path / "train.txt"
    file.write_text("\n".join(["-DOCSTART- -X- O\n", *blocks]))
    result, _ = finetuned(capsys, model_of(kind), file, to, "--label=ner")
    assert (result["task"], result["f1_of"], result["f1"]) == ("tag", "entities", 1)
    assert result["baseline"]["f1"] == 0 and result["baseline"]["accuracy"] > 0.5
    assert predicted(capsys, to, file) == list(map(tags_of, data))
    text = "anna sees old lund"
    found = hf.pipeline("token-classification", str(to))(text)
    entities = [
        (text[entity["start"] : entity["end"]].strip(), entity["entity"]) for entity in found
    ]
    assert entities == [("anna", "B-PER"), ("lund", "B-LOC")]
    raw = tmp_path / "raw.txt"
    raw.write_text(f"{text}\n\nthe boats near kiruna\n{'erik ' * 30}")
    short, plural, long = predicted(capsys, to, raw)
    assert short == tags_of(text.split()) and (len(plural), plural[-1]) == (4, "B-LOC")
    assert long == ["B-PER"] * 30


@pytest.mark.extra
def test_seeds_give_the_mean_and_spread_and_the_first_is_saved(tmp_path, capsys, bert):
    def weights(name):
        return load_file(tmp_path / name / "model.safetensors")

    file = write_table(tmp_path / "a.csv", text=reviews()["text"], label=np.arange(120) / 7)
    one, _ = finetuned(capsys, bert, file, tmp_path / "one", "--epochs=1")
    three, _ = finetuned(capsys, bert, file, tmp_path / "three", "--epochs=1", "--seeds=3")
    each = [scores["rmse"] for scores in three["seeds"]]
    assert len(set(each)) == 3 and each[0] == one["rmse"] and "rmse_std" not in one
    assert [three["rmse"], three["rmse_std"]] == [statistics.fmean(each), statistics.stdev(each)]
    torch.testing.assert_close(weights("one"), weights("three"), atol=0, rtol=0)

    command = "finetune", bert, "--train", file, "--epochs=1", "--lr=1e-9", "--to"
    assert "is not empty" in refusal(capsys, *command, tmp_path / "one")
    printed = run(capsys, *command, tmp_path / "one", "--overwrite", "--seeds=2").out
    assert f"(mean baseline: {one['baseline']['rmse']:.4g})" in printed and " ± " in printed
    run(capsys, *command, tmp_path / "random", "--random-weights", "--seed=1")
    key = "bert.embeddings.word_embeddings.weight"
    start = load_file(bert / "model.safetensors")[key]
    assert (weights("one")[key] - start).abs().max() < 1e-6 < (weights("random")[key] - start).std()
    assert not list(tmp_path.glob("*.replaced"))


def test_left_out_and_truncated_records_are_counted(tmp_path, capsys, bert):
    data = reviews(30)
    data["label"][3] = data["label"][8] = data["text"][5] = None
    data["text"][6], data["text"][9] = "boat " * 700, "aspirin"
    file = write_records(tmp_path / "a.jsonl", **data)
    shared = [data["text"][1].upper(), "old", "the"]
    held_out = write_table(tmp_path / "b.csv", text=shared, label=["bad", "good", "new"])
    result, log = finetuned(
        capsys, bert, file, tmp_path / "t", "--validation", held_out, "--epochs=1"
    )
    for count, flaw, line in [
        (2, "have no label", 4),
        (1, "have an empty text", 6),
        (1, "were truncated", 7),
        (2, "have unknown tokens", 10),
        (1, "of --train have a text of --validation", 2),
    ]:
        (said,) = (line for line in log.splitlines() if f"{count} record(s) {flaw}" in line)
        assert said.endswith(f"{file}, line {line}")
    counts = [result[f"{part}_records"] for part in ("train", "held_out", "left_out", "truncated")]
    assert counts == [26, 3, 4, 1]


@pytest.mark.extra
def test_predict_keeps_the_records_and_formulas_stay_text(tmp_path, capsys, bert):
    data, to = reviews(), tmp_path / "tuned"
    labels = [{"good": "=1+1", "bad": "@bad"}[label] for label in data["label"]]
    file = write_table(tmp_path / "a.csv", sentence=data["text"], label=labels)
    finetuned(capsys, bert, file, to, "--text-key=sentence", "--task=classify")
    file = tmp_path / "b.csv"
    file.write_text(
        ';=id;Sentence;n;n;;\n0;-2+3;"the; old\nboat good";-1,5;+7;;\n1; =A1;;-;\tx;;\n'
        "2;å;a boat bad;;\n"
    )
    out = tmp_path / "out.CSV"
    log = run(capsys, "predict", to, "--input", file, "--to", out).out
    assert [list(row.values()) for row in read_table(out)] == [
        ["0", "'-2+3", "the; old\nboat good", "-1,5", "+7", "'=1+1"],
        ["1", "' =A1", "", "'-", "'\tx", ""],
        ["2", "å", "a boat bad", "", "", "'@bad"],
    ]
    assert list(read_table(out)[0]) == ["", "'=id", "Sentence", "n", "n.1", "prediction"]
    assert f"get no prediction. The first: {file}, line 4" in log
    assert predicted(capsys, to, file) == ["=1+1", None, "@bad"]
    again = "predict", to, "--input", out, "--to", tmp_path / "again.parquet"
    assert 'already has a column "prediction"' in refusal(capsys, *again)
    run(capsys, *again, "--column=second")
    assert pq.read_table(again[-1])["second"].to_pylist() == ["=1+1", None, "@bad"]


@pytest.mark.extra
def test_a_fine_tuned_model_gets_a_new_head_and_labels_keep_their_type(tmp_path, capsys, bert):
    data, first, second = reviews(), tmp_path / "first", tmp_path / "second"
    file = write_records(
        tmp_path / "a.jsonl", text=data["text"], label=[1e4 * n for n in range(120)]
    )
    finetuned(capsys, bert, file, first, "--epochs=1")
    labels = [1, -1, -1] * 40
    write_records(file, text=data["text"], label=labels)
    finetuned(capsys, first, file, second)
    assert predicted(capsys, second, file) == labels


def test_mistakes_are_named_and_leave_nothing(tmp_path, capsys, monkeypatch, bert):
    file, to = write_table(tmp_path / "a.csv", **reviews(30)), tmp_path / "tuned"
    for model in (bert, tmp_path):
        command = "predict", model, "--input", file, "--to", tmp_path / "c.csv"
        assert "Train one with megalm finetune" in refusal(capsys, *command)
    command = "finetune", bert, "--train", file, "--to", to
    assert "also in --validation" in refusal(capsys, *command, "--validation", file)
    other = write_table(tmp_path / "b.csv", text=["old", "the"], label=[0, 1])
    flags = "--validation", other, "--task", "classify"
    assert "No held-out label is that of" in refusal(capsys, *command, *flags)
    assert "--step is for a run" in refusal(capsys, *command, "--step=1")
    assert "not finite" in refusal(capsys, *command, "--lr=1e17", "--epochs=2", status="1")
    copy = shutil.copytree(bert, tmp_path / "copy")
    in_place = "finetune", copy, "--train", file, "--to", copy, "--overwrite"
    assert "holds the model" in refusal(capsys, *in_place)
    monkeypatch.setitem(sys.modules, "seqeval", None)
    assert "pip install seqeval" in refusal(capsys, *command)
    assert sorted(tmp_path.iterdir()) == [file, other, copy]


def test_no_entropy_model_is_taken(tmp_path, capsys):
    command = "finetune", tmp_path, "--train", "a.csv", "--to", tmp_path / "to"
    assert "--entropy-model" in refusal(capsys, *command, "--entropy-model", tmp_path)
