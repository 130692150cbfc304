"""The scores of `eval.tasks`, against lm-eval's own on the export, and the refusals."""

import json
import random
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import megalm
from megalm.cli import main
from megalm.evaluation.tasks.scorer import _samples
from megalm.family.base import TextSampler
from megalm.nn import NO_TARGET
from megalm.runtime.watchdog import Watchdog
from tests.evaluation.helpers import call_in_turn, command_output, eval_figures, write_tasks
from tests.evaluation.two_languages import (
    published_and_adapted,
    write_texts,
    write_tokenizer,
)
from tests.helpers import exhaustive, extra, metrics, saved_tensors, series, train, write_config
from tests.ranks import run_ranks

TASKS = ["choice", "last_word", "whole"]


@pytest.fixture(autouse=True)
def own_dataset_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf-cache")


def gpt_with_tasks(directory):
    """Return a config and overrides. Some prompts exceed the run's length, some the model's."""
    return (
        write_config(directory, "gpt"),
        f"tokenizer.name={write_tokenizer(directory, 'english')}",
        f"data.blend={write_texts(directory, 'english', 1)}",
        "model={layers: 2, max_positions: 48, dropout: 0.1}",
        "data.seq_length=16",
        "train.steps=4",
        "eval.every=2",
        "phases=[{from_step: 4, data: {seq_length: 40}}]",
        *write_tasks(directory),
    )


def lm_eval_scores(run, directory):
    """Return the scores of lm-eval's own model class on the run's export."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    export = directory / f"export-of-{run.name}"
    main(["export", str(run), "--to", str(export)])
    results = simple_evaluate(
        "hf",
        f"pretrained={export},dtype=float32",
        TASKS,
        task_manager=TaskManager(include_path=directory / "tasks", include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
    )["results"]
    return {
        task: {
            key.removesuffix(",none"): value
            for key, value in result.items()
            if key.endswith(",none") and "stderr" not in key
        }
        for task, result in results.items()
    }


def assert_same_scores(scores, expected):
    assert sorted(scores) == sorted(expected) == TASKS
    for task in TASKS:
        assert scores[task] == pytest.approx(expected[task], rel=2e-4), task


@pytest.mark.parametrize(
    ("ranks", "setting"),
    [
        extra(1, "model.rows.start=bos"),
        exhaustive(1, "model.rows.start=none"),
        extra(4, "parallel={tensor: 2, pipeline: 2, sequence: true}"),
        extra(2, "parallel.fsdp=true"),
        exhaustive(2, "parallel.context=2"),
    ],
)
def test_a_runs_scores_are_lm_evals_on_its_export(tmp_path, ranks, setting):
    run = train(*gpt_with_tasks(tmp_path), setting, ranks=ranks)
    earlier, last = series(run, "tasks")
    assert earlier != last
    assert_same_scores(last, lm_eval_scores(run, tmp_path))


@pytest.mark.extra
def test_eval_scores_tasks_only_on_request_and_needs_no_text_for_them(tmp_path):
    run = train(*gpt_with_tasks(tmp_path))
    expected = series(run, "tasks")[-1]
    assert "tasks" not in eval_figures(run)
    figures = eval_figures(run, *write_tasks(tmp_path), "data.seq_length=16")
    assert_same_scores(figures["tasks"], expected)
    assert figures["loss"] == series(run, "eval_loss")[-1]
    main(["export", str(run), "--to", str(tmp_path / "export")])
    assert_same_scores(eval_figures(tmp_path / "export", *write_tasks(tmp_path))["tasks"], expected)
    table = command_output("eval", run, tmp_path / "export", *write_tasks(tmp_path))
    accuracy = f"{expected['choice']['acc']:.4f}"
    assert ["choice", "acc", accuracy, accuracy] in [line.split() for line in table.splitlines()]


@pytest.mark.extra
@pytest.mark.parametrize("mode", ["space", "static", "entropy"])
def test_a_blt_is_scored_as_its_logits_say(tmp_path, mode):
    settings = [f"model.patching.mode={mode}", "model.layers=2", "data.seq_length=160"]
    if mode == "entropy":
        judge = "tokenizer.name=bytes", "data={blend: demo:text, seq_length: 140}", "eval.batches=1"
        judge = train(write_config(tmp_path, "gpt"), *judge, f"run.dir={tmp_path}/judge")
        settings += [f"model.patching={{entropy_model: {judge}, threshold: 4.5}}"]
        settings += [f"data.blend={write_texts(tmp_path, 'english', 1)}"]
    run = train(write_config(tmp_path, "blt"), *settings, "train.steps=1", *write_tasks(tmp_path))
    (scores,) = series(run, "tasks")
    assert_same_scores(eval_figures(run, *write_tasks(tmp_path))["tasks"], scores)

    model = megalm.load(run)
    log_probs = []
    for line in (tmp_path / "questions.jsonl").read_text().splitlines():
        record = json.loads(line)
        context, word = model.tokenizer.encode([record["question"], f" {record['word']}"])
        ids = [*model.framing.bos_ids, *context, *word]
        table = model.logits([ids[:-1]])[0].log_softmax(dim=1)[-len(word) :]
        log_probs.append(float(table[range(len(word)), word].sum()))
    assert np.log(scores["last_word"]["perplexity"]) == pytest.approx(-np.mean(log_probs), rel=1e-4)


@pytest.mark.extra
@pytest.mark.parametrize(("patches", "is_cut"), [(401, False), (16, True)])
def test_a_blt_warns_of_prompts_with_more_patches_than_a_sample(tmp_path, capsys, patches, is_cut):
    settings = "model.patching={mode: static, size: 1}", f"data.seq_length={patches}"
    limits = "model.row_bytes=400", "model.layers=2", "train.steps=1"
    train(write_config(tmp_path, "blt"), *settings, *limits, *write_tasks(tmp_path))
    assert ("prompts lose their beginning" in capsys.readouterr().out) == is_cut


def test_a_text_that_fits_no_sample_has_each_token_scored_once():
    sampler = TextSampler(8, lambda ids, targets: (ids, targets) if len(ids) <= 5 else None)
    samples = _samples(sampler, np.arange(30), scored=17)
    scored = [token for _, targets in samples for token in targets if token != NO_TARGET]
    assert scored == list(range(13, 30))
    assert all(ids[-1] + 1 == targets[-1] for ids, targets in samples)


def train_and_draw(*arguments):
    """Return the run, and the next draws of the global generators."""
    random.seed(5)
    np.random.seed(5)
    torch.manual_seed(5)
    run = train(*arguments)
    return run, (random.random(), np.random.rand(), float(torch.rand(())))


@pytest.mark.extra
def test_tasks_change_no_bit_of_the_run_and_no_generator(tmp_path):
    settings = *gpt_with_tasks(tmp_path), "eval={every: 1, at_start: true}", "checkpoint.every=1"
    calls = [
        (train_and_draw, *settings),
        (train_and_draw, *settings, "eval.tasks=[]", f"run.dir={tmp_path}/plain"),
    ]
    (run, draws), (plain, plain_draws) = run_ranks(2, call_in_turn, calls)[0]
    assert (len(series(run, "tasks")), series(plain, "tasks")) == (5, [])
    for name in ("loss", "grad_norm", "eval_loss"):
        assert series(run, name) == series(plain, name)
    torch.testing.assert_close(saved_tensors(run), saved_tensors(plain), atol=0, rtol=0)
    assert draws == plain_draws


@pytest.mark.extra
def test_the_watchdog_hears_of_each_step_of_a_task_and_waits_for_lm_eval(tmp_path):
    from megalm.evaluation.evaluator import ParallelEvaluator
    from megalm.evaluation.tasks.suite import TaskSuite

    watchdogs, ticks, pauses = [], [], []

    def watching(watchdog, real=Watchdog.watching):
        watchdogs.append(watchdog)
        return real(watchdog)

    def forward(*arguments, real=ParallelEvaluator._forward):
        ticks.append(watchdogs[0]._ticks)
        return real(*arguments)

    def scores(*arguments, real=TaskSuite.scores):
        pauses.append(watchdogs[0]._pauses)
        return real(*arguments)

    with (
        patch.object(Watchdog, "watching", watching),
        patch.object(ParallelEvaluator, "_forward", forward),
        patch.object(TaskSuite, "scores", scores),
    ):
        train(*gpt_with_tasks(tmp_path), "train.steps=1", "data.split=100,0,0")
    assert len(set(ticks)) == len(ticks) > 5
    assert pauses == [1, 1]


@pytest.mark.extra
def test_the_published_model_has_its_own_task_scores(tmp_path):
    published, adapted = published_and_adapted(tmp_path)
    run = train(*adapted, "train.steps=1", *write_tasks(tmp_path))
    start = metrics(run)[0]
    expected = eval_figures(published, *write_tasks(tmp_path))["tasks"]
    assert_same_scores(start["published_tasks"], expected)
    assert start["tasks"] != expected


@pytest.mark.extra
def test_a_remote_task_needs_no_network_after_data_prepare(tmp_path, capsys):
    file, *settings = gpt_with_tasks(tmp_path)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        write_tasks(tmp_path, f"http://127.0.0.1:{server.server_port}/missing.jsonl")
        message = refusal(capsys, "train", file, *settings)
        assert "choice does not load" in message and "megalm data prepare" in message
        write_tasks(tmp_path, f"http://127.0.0.1:{server.server_port}/questions.jsonl")
        main(["data", "prepare", "--config", str(file), *settings])
        server.shutdown()
    shutil.rmtree(tmp_path / "hf-cache")
    remote = train(file, *settings)
    local = train(file, *settings, *write_tasks(tmp_path), f"run.dir={tmp_path}/local")
    assert series(remote, "tasks") == series(local, "tasks") != []


def refusal(capsys, command, file, *overrides):
    with pytest.raises(SystemExit) as exit:
        main([command, "--config", str(file), *overrides])
    assert exit.value.code == 2
    assert not Path(file.parent, "run/metrics.jsonl").exists()
    return capsys.readouterr().err


@pytest.mark.extra
@pytest.mark.parametrize("command", ["check", "train"])
def test_a_task_that_cannot_be_scored_is_refused_before_step_1(tmp_path, capsys, command):
    refuse = partial(refusal, capsys, command, *gpt_with_tasks(tmp_path))
    assert "no task helaswag" in refuse("eval.tasks=helaswag")
    assert "gsm8k has the output_type generate_until" in refuse("eval.tasks=choice,gsm8k")
    assert "is no folder" in refuse(f"eval.task_path={tmp_path}/none")
    (tmp_path / "tasks/broken.yaml").write_text("task: [broken\n")
    assert "broken.yaml cannot be read" in refuse("eval.tasks=broken")
    with patch.dict("sys.modules", lm_eval=None):
        assert "pip install 'megalm[tasks]'" in refuse()
    bert = write_config(tmp_path, "bert")
    assert "a bert model does not" in refusal(capsys, command, bert, "eval.tasks=choice")


@pytest.mark.extra
def test_a_task_whose_data_or_prompt_is_broken_is_refused_before_step_1(tmp_path, capsys):
    refuse = partial(refusal, capsys, "train", *gpt_with_tasks(tmp_path))
    task = tmp_path / "tasks/choice.yaml"
    task.write_text(task.read_text().replace("{{question}}", "{{qestion}}"))
    assert "'qestion' is undefined" in refuse()
    (tmp_path / "questions.jsonl").unlink()
    assert "last_word does not load" in refuse("eval.tasks=last_word")


@pytest.mark.extra
@pytest.mark.exhaustive  # a group has lm-eval index all its tasks
def test_a_group_has_its_own_score_beside_its_members(tmp_path):
    settings = gpt_with_tasks(tmp_path)
    group = {"group": "both", "task": TASKS[:2], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "tasks/both.yaml").write_text(json.dumps(group))
    (scores,) = series(train(*settings, "train.steps=1", "eval.tasks=both"), "tasks")
    mean = (scores["choice"]["acc"] + scores["last_word"]["acc"]) / 2
    assert scores["both"] == {"acc": pytest.approx(mean)}
