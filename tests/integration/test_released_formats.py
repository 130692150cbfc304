"""A release's files must open in every later release. Never rewrite a folder in `fixtures`.

`v1` is from the first release, and `v1-phases` from the second, which added keys under the same
format version. Each holds datasets, and runs that were stopped halfway. `expected.json` has the
logits that the release gave for each run, and the losses of all of its steps. The corpus of
`v1-phases` has copies of its held-out documents, and a sentence that is longer than a sample.
"""

import json
import shutil

import numpy as np
import pytest
import torch

import megalm
from megalm.cli import main
from megalm.report.runs import RunHistory
from tests.helpers import ROOT, series, train

RUNS = [("v1", name) for name in ("bert", "gpt", "blt")]
RUNS += [("v1-phases", name) for name in ("phases", "anneal", "blt", "muon", "experts")]


@pytest.fixture
def released(request, tmp_path, monkeypatch):
    """Return a copy of one release's folder, which is also made the working directory."""
    folder = shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "moved")
    monkeypatch.chdir(folder)
    return folder


def read_expected(released, name):
    return json.loads((released / "expected.json").read_text())[name]


def json_output(capsys, *arguments):
    """Run a megalm command with `--json`, and return the records that it prints."""
    capsys.readouterr()
    main([*arguments, "--json"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(("released", "name"), RUNS, indirect=["released"])
def test_a_released_run_gives_the_same_logits_and_resumes_to_the_same_losses(released, name):
    expected = read_expected(released, name)
    logits = megalm.load(name).logits([expected["ids"]])[0, -1, :8]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-5, rtol=0)
    config = released / name / "config.yaml"
    train(config, "parallel.expert=1", "train.stop_after=3")
    run = train(config)  # this job resumes from a checkpoint in the current format
    assert series(run, "loss") == pytest.approx(expected["losses"], abs=1e-5)
    for split in ("eval", "test"):
        if f"{split}_losses" in expected:
            last_loss = expected[f"{split}_losses"][-1]
            assert series(run, f"{split}_loss")[-1] == pytest.approx(last_loss, abs=1e-5)


@pytest.mark.parametrize("released", ["v1-phases"], indirect=True)
def test_a_released_run_is_scored_and_shown_on_the_split_that_it_was_trained_with(released, capsys):
    shown = json_output(capsys, "data", "show", "muon", "--step=2")
    train(released / "muon/config.yaml")
    assert json_output(capsys, "data", "show", "muon", "--step=2") == shown
    expected = read_expected(released, "muon")["eval_losses"][-1]
    assert json_output(capsys, "eval", "muon")[0]["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("released", ["v1-phases"], indirect=True)
def test_a_released_classifier_predicts_the_same(released):
    main(["predict", "classifier", "--input=labelled.csv", "--to=predicted.jsonl"])
    lines = (released / "predicted.jsonl").read_text().splitlines()
    predictions = [json.loads(line)["prediction"] for line in lines]
    assert predictions == read_expected(released, "classifier")["predictions"]


@pytest.mark.parametrize("released", ["v1"], indirect=True)
@pytest.mark.parametrize("family", ["gpt", "blt"])
def test_the_flops_of_a_released_run_are_estimated_and_then_counted(released, family):
    last_step = np.array(series(released / family, "step")[-1:])
    estimate = RunHistory.read(released / family).flops(last_step)
    run = train(released / family / "config.yaml")
    assert RunHistory.read(run).flops(last_step) == pytest.approx(estimate, rel=0.25)
    assert series(run, "flops")[0] > estimate[0] > 0


@pytest.mark.parametrize("released", ["v1", "v1-phases"], indirect=True)
def test_a_released_dataset_is_read_whole(released, capsys):
    (counts,) = json_output(capsys, "data", "info", "data/words_text_sentence")
    texts = [json.loads(line)["text"] for line in (released / "text.jsonl").open()]
    assert counts["documents"] == len(texts)
    # Each word is one token. A sentence also has its full stop and two special tokens.
    tokens = " ".join(texts).replace(".", " . [SEP] [CLS]").split()
    assert counts["tokens"] == len(tokens)
