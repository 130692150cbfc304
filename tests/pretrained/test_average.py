"""`megalm average` writes the mean of checkpoints, as a model that the other commands take."""

import json
import shutil
import weakref

import pytest
import torch

import megalm
from megalm.checkpoint import mean_tensors
from megalm.checkpoint.folder import find_checkpoint
from megalm.checkpoint.manifest import checkpoint_folders
from megalm.checkpoint.tensors import read_weights
from megalm.cli import main
from megalm.errors import UserError
from tests.evaluation.helpers import eval_figures
from tests.export.helpers import export, refusal
from tests.helpers import (
    extra,
    saved_tensors,
    shared_run,
    train,
    uneven_documents,
    write_config,
    write_documents,
)

KEEP_ALL = "checkpoint.every=1", "checkpoint.keep=9"


def average(*words):
    main(["average", *map(str, words)])
    return words[-1]


def eval_loss(capsys, model):
    capsys.readouterr()
    main(["eval", str(model), "--json"])
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.fixture
def run(tmp_path):
    return shared_run(write_config(tmp_path, "gpt"), *KEEP_ALL)


@pytest.mark.parametrize(
    ("family", "layout", "ranks"),
    [("gpt", (), 1), extra("bert", ("parallel.tensor=2",), 4), extra("blt", (), 1)],
)
def test_every_weight_is_the_mean_and_the_result_exports(tmp_path, family, layout, ranks):
    run = shared_run(write_config(tmp_path, family), *KEEP_ALL, *layout, ranks=ranks)
    mean = average(run, "--last", 3, "--to", tmp_path / "mean")
    saved = [saved_tensors(folder) for folder in checkpoint_folders(run)[-3:]]
    keys = [key for key in saved[0] if key.startswith("weights.")]
    ours = read_weights([key.removeprefix("weights.") for key in keys], mean / "tensors")
    for key, weight in zip(keys, ours, strict=True):
        torch.testing.assert_close(weight, torch.stack([each[key] for each in saved]).mean(0))

    flags = ["--allow-differences"] if family == "blt" else []
    card = (export(mean, tmp_path / "hf", *flags) / "README.md").read_text()
    assert "the mean of those at steps 3, 4, 5" in card
    assert "This step was not evaluated" in card


@pytest.mark.extra
def test_the_mean_of_a_constant_rate_run_beats_its_last_checkpoint(tmp_path, capsys):
    run = train(
        write_config(tmp_path, "gpt"),
        "data={blend: 'demo:text', seq_length: 32}",
        "tokenizer.name=bytes",
        "model.layers=1",
        "train={steps: 120, micro_batch_size: 12}",
        "optimizer.lr=0.01",
        "schedule.kind=constant",
        "checkpoint={every: 4, keep: 5}",
    )
    mean = average(run, "--last", 5, "--to", tmp_path / "mean")
    assert eval_loss(capsys, mean) < eval_loss(capsys, run) - 0.01


def test_a_run_starts_from_the_mean_and_an_anneal_is_refused(tmp_path, run):
    mean = average(*checkpoint_folders(run)[::2], "--to", tmp_path / "mean")
    file = write_config(tmp_path, "gpt")
    with pytest.raises(UserError, match="is a mean of checkpoints"):
        train(file, f"anneal.checkpoint={mean}")
    started = train(file, f"train.init_from={mean}", "optimizer.lr=0", "train.steps=1")
    ids = torch.arange(5, 15)[None]
    assert torch.equal(megalm.load(started).logits(ids), megalm.load(mean).logits(ids))


def test_the_mean_of_two_branches_records_the_data_of_both(tmp_path, run):
    file = write_config(tmp_path, "gpt")
    branches = []
    for seed in (7, 8):
        data = write_documents(tmp_path / f"data{seed}", uneven_documents(seed))
        overrides = f"data.blend={data}", f"run.dir={tmp_path / f'branch{seed}'}", "train.steps=1"
        branches.append(train(file, f"train.init_from={run}", *overrides))
    mean = find_checkpoint(average(*branches, "--to", tmp_path / "mean"))
    names = {name for name, _ in mean.named_lineage()}
    assert {str(tmp_path / "data7"), str(tmp_path / "data8")} <= names


@pytest.mark.extra
def test_a_mean_is_not_scored_on_text_that_another_of_its_runs_was_trained_on(
    tmp_path, capsys, run
):
    file = write_config(tmp_path, "gpt")
    data = write_documents(tmp_path / "data", uneven_documents(7))
    settings = f"train.init_from={run}", f"data.blend={data}", "train.steps=1"
    wide = train(file, *settings, "data.split=75,25,0", f"run.dir={tmp_path}/wide")
    narrow = train(file, *settings, "data.split=50,50,0", f"run.dir={tmp_path}/narrow")
    mean = average(wide, narrow, "--to", tmp_path / "mean")
    # Of the second half, which the last run held out, the other run held out only the last quarter.
    tokens = [eval_figures(model)["tokens"] for model in (mean, wide, narrow)]
    assert tokens[0] == tokens[1] < tokens[2]

    assert "did not hold out" not in "".join(capsys.readouterr())
    unseen = write_documents(tmp_path / "unseen", uneven_documents(8))
    named = train(file, *settings, f"data.validation={unseen}", f"run.dir={tmp_path}/named")
    average(wide, named, "--to", tmp_path / "second")
    assert "did not hold out" in "".join(capsys.readouterr())


@pytest.mark.extra
def test_eval_warns_of_different_held_out_text_only_if_it_differs(tmp_path, capsys, run):
    mean = average(run, "--last", 2, "--to", tmp_path / "mean")
    other = train(write_config(tmp_path, "gpt"), "data.split=50,50,0", "train.steps=1")
    for model, differs in ((mean, False), (other, True)):
        capsys.readouterr()
        main(["eval", str(run), str(model)])
        assert ("its own held-out text" in "".join(capsys.readouterr())) == differs


def test_each_mean_is_freed_before_the_next_but_one_is_made(tmp_path, run, monkeypatch):
    made = []
    most_alive = 0
    resolve_data = mean_tensors._MeanPlanner.resolve_data

    def watched(planner, item):
        nonlocal most_alive
        mean = resolve_data(planner, item)
        made.append(weakref.ref(mean.untyped_storage()))
        most_alive = max(most_alive, sum(reference() is not None for reference in made))
        return mean

    monkeypatch.setattr(mean_tensors._MeanPlanner, "resolve_data", watched)
    average(run, "--last", 2, "--to", tmp_path / "mean")
    assert len(made) > 40
    assert most_alive <= 2


@pytest.mark.parametrize(
    ("override", "message"),
    [("model.layers=2", "model.layers is"), ("run.seed=2", "each began from random weights")],
)
def test_checkpoints_of_different_models_are_refused(tmp_path, capsys, run, override, message):
    other = train(write_config(tmp_path, "gpt"), override, "train.steps=1")
    assert message in refusal(capsys, "average", run, other, "--to", tmp_path / "mean")
    assert not (tmp_path / "mean").exists()


@pytest.mark.parametrize("family", ["gpt", extra("bert"), extra("blt")])
def test_runs_that_began_from_different_models_are_refused(tmp_path, capsys, family):
    file = write_config(tmp_path, family)
    run = shared_run(file, *KEEP_ALL)

    def one_step(name, *overrides):
        return train(file, "train.steps=1", f"run.dir={tmp_path / name}", *overrides)

    copy = shutil.copytree(run, tmp_path / "copy")
    related = one_step("related", f"train.init_from={copy}")
    shutil.rmtree(copy)
    average(run, related, "--to", tmp_path / "mean")
    unrelated = one_step("unrelated", f"train.init_from={one_step('other', 'run.seed=2')}")
    for first in (run, related):
        message = refusal(capsys, "average", first, unrelated, "--to", tmp_path / "second")
        assert "unrelated weights" in message


def test_mistakes_are_named(tmp_path, capsys, run):
    to = "--to", tmp_path / "mean"
    assert "steps 1, 2, 3, 4, 5" in refusal(capsys, "average", run, "--last", 6, *to)
    assert "two checkpoints or more" in refusal(capsys, "average", run, *to)
    assert "named twice" in refusal(capsys, "average", run, checkpoint_folders(run)[-1], *to)
    assert "does not exist" in refusal(capsys, "average", run, tmp_path / "absent", *to)
    assert "already holds files" in refusal(capsys, "average", run, "--last", 2, "--to", tmp_path)
