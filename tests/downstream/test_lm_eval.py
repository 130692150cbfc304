"""The manual's two lines for lm-eval, on a local task, against megalm's own log-probabilities."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import megalm
from megalm.cli import main
from tests.downstream.helpers import read_records, write_records
from tests.helpers import ROOT, train
from tests.models.blt.helpers import texts, write_jsonl

QUESTIONS = {
    "question": ["The boat", "A naïve river runs by the", "It"],
    "choices": [["sails", "is a house"], ["town", "日本 again"], ["was", "no"]],
    "answer": [0, 0, 1],
}
TASK = {
    "task": "local",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}


def trained(family):
    text, configs = write_jsonl(Path("corpus.jsonl"), texts(50)), ROOT / "examples/configs"
    small = f"data.blend={text}", "train={steps: 25, global_batch_size: 8}", "model.layers=1"
    if family == "gpt":
        return train(configs / "gpt-tiny.yaml", *small)
    judge = train(configs / "entropy-small.yaml", *small)
    patching = f"model.patching.entropy_model={judge}"
    return train(configs / "blt-small.yaml", *small, patching, "train.steps=3")


@pytest.mark.extra
@pytest.mark.parametrize("family", ["gpt", "blt"], ids=["decoder", "bytes"])
def test_lm_eval_scores_an_export_as_megalm_would(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_records(tmp_path / "questions.jsonl", **QUESTIONS)
    Path("tasks").mkdir()
    Path("tasks/local.yaml").write_text(json.dumps(TASK))
    folder = trained(family)
    lines = re.search(
        r"megalm (export .*)\n(lm_eval .*)", (ROOT / "docs/evaluating.md").read_text()
    )
    main(shlex.split(lines[1].replace("RUN", str(folder))))
    command = shlex.split(lines[2].replace("hellaswag", "local"))
    command += ["--include_path", "tasks", "--log_samples", "--output_path", "out"]
    subprocess.run([sys.executable, "-m", *command], check=True)

    model, (samples,) = megalm.load(folder), Path("out").rglob("samples_*")
    records = read_records(samples)
    assert len(records) == 3
    for record in records:
        question, start = record["doc"]["question"], model.framing.bos_ids
        for choice, (theirs, _) in zip(
            record["doc"]["choices"], record["filtered_resps"], strict=True
        ):
            given, whole = (
                [*start, *ids] for ids in model.tokenizer.encode([question, f"{question} {choice}"])
            )
            scores = model.logits([whole])[0].log_softmax(dim=-1)
            ours = sum(scores[at - 1, whole[at]].item() for at in range(len(given), len(whole)))
            assert float(theirs) == pytest.approx(ours, abs=1e-3)
