"""What each release wrote must open in every later one. Never rewrite a folder in `fixtures`.

Each holds datasets, and runs that two ranks stopped halfway. `expected.json` has the logits that
the release gave for each run, and the losses of its remaining steps.
"""

import json
import shutil

import numpy as np
import pytest
import torch

import megalm
from megalm.cli import main
from megalm.report.runs import Run
from tests.helpers import ROOT, series, train


@pytest.fixture(params=sorted((ROOT / "tests/fixtures").iterdir()), ids=lambda path: path.name)
def released(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "moved"))
    return folder


@pytest.mark.parametrize("family", ["bert", "gpt", "blt"])
def test_a_released_run_loads_and_goes_on(released, family):
    expected = json.loads((released / "expected.json").read_text())[family]
    logits = megalm.load(family).logits([expected["ids"]])[0, -1, :8]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-5, rtol=0)
    run = train(released / family / "config.yaml")
    assert series(run, "loss") == pytest.approx(expected["losses"], abs=1e-5)


@pytest.mark.parametrize("family", ["gpt", "blt"])
def test_the_flops_of_a_released_run_are_estimated_and_then_counted(released, family):
    steps = np.array(series(released / family, "step")[-1:])
    estimate = Run.read(released / family, family, "").flops(steps)
    run = train(released / family / "config.yaml")
    assert Run.read(run, family, "").flops(steps) == pytest.approx(estimate, rel=0.25)
    assert series(run, "flops")[0] > estimate[0] > 0


def test_a_released_dataset_is_read_whole(released, capsys):
    main(["data", "info", "data/words_text_sentence", "--json"])
    counts = json.loads(capsys.readouterr().out)
    texts = [json.loads(line)["text"] for line in (released / "text.jsonl").open()]
    assert counts["documents"] == len(texts)
    assert counts["tokens"] == len(" ".join(texts).replace(".", " . [SEP] [CLS]").split())
