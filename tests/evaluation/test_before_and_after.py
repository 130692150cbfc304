"""The scores of a run's start and of the published model, in the metrics, log and report."""

import math
import re
import shutil

import numpy as np
import pytest
import torch

from megalm.data.tokenizers.load import load_tokenizer
from megalm.evaluation.tables import before_and_after
from megalm.models.gpt.retokenizing import SampleRetokenizer
from megalm.models.gpt.samples import GptSample
from megalm.nn import NO_TARGET
from megalm.report.page import _read_runs, render_page
from tests.evaluation.helpers import call_in_turn, command_output, eval_figures
from tests.evaluation.two_languages import WORDS, published_and_adapted, write_tokenizer
from tests.helpers import (
    exhaustive,
    extra,
    metrics,
    saved_tensors,
    series,
    shared_run,
    train,
    write_config,
)
from tests.ranks import run_ranks


@pytest.mark.extra
def test_the_published_model_is_scored_with_its_own_tokenizer(tmp_path):
    published, adapted = published_and_adapted(tmp_path)
    adapted = *adapted, "data.seq_length=2048", "train={global_batch_size: 1, micro_batch_size: 1}"
    train(*adapted, "train.stop_after=2")
    lines = command_output("train", "--config", *adapted).splitlines()
    run = tmp_path / "run"
    (start,) = [line for line in metrics(run) if line["step"] == 0]
    own = metrics(published)[-1]["eval_bits_per_byte_by_source"]
    # Each source is one sample here, so no word is cut in two.
    english, swedish = own
    scored = start["published_bits_per_byte_by_source"]
    assert scored[english] == pytest.approx(own[english], rel=1e-5)
    # A sample's first token is no target, and in the Swedish vocabulary that is a whole word.
    assert scored[swedish] == pytest.approx(own[swedish], rel=1e-3)
    assert start["eval_bits_per_byte_by_source"][english] > 2 * own[english]

    after = metrics(run)[-1]["eval_bits_per_byte_by_source"]
    by_command = eval_figures(run)["sources"]
    page = render_page([run])
    assert "may have held out different text" not in page
    for name, line in zip((english, swedish), lines[-3:-1], strict=True):
        assert after[name] == by_command[name]["bits_per_byte"]
        figures = [start[f"{key}_bits_per_byte_by_source"][name] for key in ("published", "eval")]
        cells = [f"{figure:.4f}" for figure in (*figures, after[name])]
        cells.append(f"{after[name] - figures[0]:+.4f}")
        assert line.split() == [name, "bits", "per", "byte", *cells]
        assert "</td><td>".join([name, "bits per byte", *cells]) in page


@pytest.mark.extra
def test_the_published_model_has_one_score_in_any_layout(tmp_path):
    _, adapted = published_and_adapted(tmp_path)
    layouts = ["{}", "{tensor: 2, sequence: true}", "{pipeline: 2}", "{fsdp: true}", "{context: 2}"]
    calls = [
        (train, *adapted, "train.steps=1", f"parallel={layout}", f"run.dir={tmp_path}/{number}")
        for number, layout in enumerate(layouts)
    ]
    runs = run_ranks(2, call_in_turn, calls)[0]
    first, *others = (series(run, "published_bits_per_byte_by_source")[0] for run in runs)
    assert others == [pytest.approx(first, rel=1e-5)] * len(others)


def test_a_retokenized_sample_has_the_same_text_and_scores_the_same_part(tmp_path):
    swedish, english = (load_tokenizer(str(write_tokenizer(tmp_path, n))) for n in reversed(WORDS))
    question, answer, other = swedish.encode(["båten seglar", " på älven", "the night"])
    end = swedish.special["eos"]
    tokens = np.array([*question, *answer, end, *other])
    targets = tokens[1:].copy()
    targets[: len(question) - 1] = NO_TARGET
    sample = GptSample(tokens[:-1], targets, [len(targets)], [len(question) + len(answer)])

    new = SampleRetokenizer(swedish, [], english, [], max_length=10)(sample)
    first, second, scored = english.encode(["båten seglar på älven", "the night", " på älven"])
    expected = [*first, english.special["eos"], *second]
    assert new.ids.tolist() == expected[:-1]
    assert new.targets[new.targets != NO_TARGET].tolist() == [*scored, *expected[len(first) :]]
    assert new.lengths == [10, 10, len(expected) - 21]
    assert new.first_token_targets == [len(first)]


def test_a_new_special_token_is_spelt_out_for_the_published_model(tmp_path):
    file = write_tokenizer(tmp_path, "english")
    command_output("tokenizer", "--extend", file, "--special-tokens", "<a>", "--to", tmp_path / "x")
    published, extended = load_tokenizer(str(file)), load_tokenizer(str(tmp_path / "x"))
    text = "the boat<a>by night"
    tokens = np.array(extended.encode([text])[0])
    assert len(published) in tokens
    sample = GptSample(tokens[:-1], tokens[1:], [len(tokens) - 1])
    new = SampleRetokenizer(extended, [], published, [], max_length=99)(sample)
    assert new.targets.tolist() == published.encode([text])[0][1:]


def assert_same_training(run, other):
    for name in ("loss", "grad_norm"):
        assert series(run, name) == series(other, name)
    assert series(run, "eval_loss")[1:] == series(other, "eval_loss")
    torch.testing.assert_close(saved_tensors(run), saved_tensors(other), atol=0, rtol=0)


EXPERTS = "model={bias: false, experts: {count: 4, active: 2, ffn_size: 24}}"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        extra("bert", ["parallel.overlap=true"]),
        extra("gpt", ["parallel.fsdp=true"]),
        exhaustive("gpt", [EXPERTS, "parallel.expert=2"]),
        exhaustive("blt", []),
    ],
)
def test_scoring_the_start_changes_no_bit_of_the_run(tmp_path, family, settings):
    run = write_config(tmp_path, family), *settings, "model.dropout=0.1", "train.steps=3"
    calls = [
        (train, *run, "eval.at_start=true"),
        (train, *run, f"run.dir={tmp_path}/unscored"),
    ]
    scored, unscored = run_ranks(2, call_in_turn, calls)[0]
    assert metrics(scored)[0]["step"] == 0
    assert_same_training(scored, unscored)


@pytest.mark.extra
def test_step_0_is_the_initial_model_and_is_logged_once_by_a_run_that_begins_again(tmp_path):
    file = write_config(tmp_path, "bert")
    initial = shared_run(file)
    settings = f"train.init_from={initial}", "train.steps=1"
    run = train(file, *settings)
    shutil.rmtree(run / "checkpoints")
    (run / "status").write_text("started\n")
    train(file, *settings)
    assert [line["step"] for line in metrics(run)] == [0, 1, 1]
    assert series(run, "eval_loss")[0] == series(initial, "eval_loss")[-1]
    table = before_and_after(metrics(run), [], 0)
    assert table.titles == ["Held out", "Score", "Step 0", "Step 1", "Change"]
    assert [row[1] for row in table.rows] == ["loss", "loss"]


@pytest.mark.parametrize(
    ("override", "is_comparable"),
    [
        extra("eval.batches=2", False),
        extra("train.global_batch_size=6", False),
        extra("train.micro_batch_size=1", True),
    ],
)
def test_no_change_is_shown_between_scores_of_different_samples(tmp_path, override, is_comparable):
    run = write_config(tmp_path, "gpt"), "eval={at_start: true, batches: 1}", "train.steps=2"
    train(*run, "train.stop_after=1")
    log = command_output("train", "--config", *run, override)
    for text in (log, render_page([tmp_path / "run"])):
        assert "Change" in text
        assert text.count("other samples") == (0 if is_comparable else 2)


@pytest.mark.extra
def test_a_source_of_a_tiny_weight_has_a_score(tmp_path):
    blend = f"data.blend=[9999, {tmp_path}/source0, 1, {tmp_path}/source1]"
    settings = "train={steps: 1, global_batch_size: 3}", "eval.batches=1"
    run = train(write_config(tmp_path, "gpt"), blend, *settings)
    (losses,) = series(run, "eval_loss_by_source")
    assert len(losses) == 2 and all(map(math.isfinite, losses.values()))


@pytest.mark.extra
def test_the_report_finds_an_anneals_parent_and_joins_their_curves(tmp_path):
    file = write_config(tmp_path, "gpt")
    parent = train(file, "schedule.kind=constant")
    settings = f"anneal={{checkpoint: {parent}, steps: 2}}", f"run.dir={tmp_path}/branch"
    branch = train(file, "schedule.kind=constant", *settings, "eval.at_start=true")
    assert metrics(branch)[0]["step"] == 5
    assert series(branch, "eval_loss")[0] == series(parent, "eval_loss")[-1]
    page = render_page([branch])
    text = re.sub("<[^>]*>|&#9632;|&nbsp;", "", page)
    assert "branch is an anneal from step 5 of run, at the diamond" in text
    assert "<th>Step 5</th><th>Step 7</th>" in page
    _, anneal = _read_runs([parent, branch])
    assert anneal.branch_point("loss").tolist() == [[5], [series(parent, "loss")[-1]]]
