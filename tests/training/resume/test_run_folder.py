"""What a run writes into its folder, and what a later job makes of it."""

import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megalm
from megalm import UserError
from tests.helpers import (
    PIECES,
    metrics,
    series,
    train,
    write_config,
    write_vocabulary,
)


@pytest.fixture
def file(tmp_path):
    return write_config(tmp_path, "gpt")


def saved_steps(run):
    return sorted(folder.name for folder in (run / "checkpoints").iterdir())


@pytest.mark.extra
def test_run_folder_holds_metrics_checkpoints_tokenizer_and_config(file, capsys):
    every = ("log.every=4", "eval.every=3", "checkpoint={every: 2, keep: 2}")
    run = train(file, "train.steps=7", "log.peak_tflops=1", *every)
    assert [line["step"] for line in metrics(run) if "loss" in line] == [1, 4, 7]
    assert [line["step"] for line in metrics(run) if "eval_loss" in line] == [3, 6, 7]
    assert {"lr", "grad_norm", "tokens_per_s", "mfu"} < metrics(run)[0].keys()
    assert series(run, "tokens") == [step * 12 * 23 for step in (1, 4, 7)]
    assert saved_steps(run) == ["step_00000006", "step_00000007"]
    assert (run / "tokenizer/tokenizer.json").is_file()
    saved = megalm.load_config(run / "config.yaml")
    assert (saved.model.vocab_size, saved.train.steps) == (203, 7)
    output = capsys.readouterr().out
    assert output.index("source0: share 66.7%") < output.index("step 1/7")

    before = metrics(run)
    megalm.train(saved)
    assert "already finished (step 7)" in capsys.readouterr().out
    assert metrics(run) == before


@pytest.mark.extra
def test_after_a_crash_each_step_appears_once(file, tmp_path):
    run = train(file, "checkpoint.every=2", "eval.every=1")
    expected = [(line["step"], line.get("loss"), line.get("eval_loss")) for line in metrics(run)]
    shutil.rmtree(run / "checkpoints/step_00000005")
    (run / "checkpoints/step_00000004").rename(run / "checkpoints/.partial")
    with (run / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 6, "lo')
    (tmp_path / "vocab.txt").unlink()  # the run has its own copy
    train(file, "checkpoint.every=2", "eval.every=1")
    assert [(x["step"], x.get("loss"), x.get("eval_loss")) for x in metrics(run)] == expected
    assert saved_steps(run) == [f"step_0000000{step}" for step in (2, 4, 5)]


def test_resuming_with_another_model_seed_tokenizer_or_length_is_refused(file, tmp_path):
    run = train(file, "train.stop_after=1")
    (tmp_path / "other").mkdir()
    vocabulary = write_vocabulary(tmp_path / "other", [*PIECES[:-1], "new"])
    before = (run / "config.yaml").read_text()
    for change, message in {
        "model.layers=2": "model.layers was 4 and is now 2",
        "model.family=bert": "model.family was gpt and is now bert",
        "run.seed=5": "run.seed was 1 and is now 5",
        f"tokenizer.name={vocabulary}": "has another vocabulary",
        "data.seq_length=9": "data.seq_length was 23 and is now 9",
    }.items():
        with pytest.raises(UserError, match=message):
            train(file, change)
    assert (run / "config.yaml").read_text() == before


@pytest.mark.extra
def test_the_same_settings_spelt_otherwise_resume(file, tmp_path):
    train(file, "train.stop_after=1")
    blend = f"data.blend=[20, {tmp_path}/source0.bin, 10, {tmp_path}/source1]"
    run = train(file, blend, "data.split=[0.8, 0.15, 0.05]", "model={kv_heads: 4, ffn_size: 128}")
    assert series(run, "samples") == [12, 24, 36, 48, 60]


@pytest.mark.extra
def test_users_config_in_the_run_folder_is_backed_up_and_stop_after_is_not_stored(file, tmp_path):
    users_config = tmp_path / "run/config.yaml"
    users_config.parent.mkdir()
    text = "# my notes\n" + file.read_text()
    users_config.write_text(text)
    train(users_config, "train.stop_after=1")
    assert series(train(users_config), "samples")[-1] == 60
    assert users_config.with_name("config.original.yaml").read_text() == text


@pytest.mark.extra
@pytest.mark.parametrize(("positions", "length"), [("rope", 40), ("learned", 10)])
def test_init_from_allows_another_length_that_the_weights_cover(file, tmp_path, positions, length):
    settings = (f"model.positions={positions}", "train.steps=1")
    second = (f"train.init_from={train(file, *settings)}", f"run.dir={tmp_path}/second")
    run = train(file, *settings, *second, f"data.seq_length={length}")
    assert series(run, "tokens") == [12 * length]


@pytest.mark.extra
def test_init_from_takes_the_weights_and_starts_the_count_again(file, tmp_path):
    first = train(file)
    settings = (f"train.init_from={first}", f"run.dir={tmp_path}/second")
    with pytest.raises(UserError, match=r"holds another model: model\.heads was 4"):
        train(file, *settings, "model.heads=2")
    frozen = ("train.steps=1", "optimizer.lr=0", "parallel.tensor=2")
    second = train(file, *settings, *frozen, ranks=2)
    assert series(second, "samples") == [12]
    assert series(second, "eval_loss") == pytest.approx(2 * series(first, "eval_loss"), abs=1e-5)


@pytest.mark.extra
def test_a_job_that_has_lost_its_run_folder_ends_at_its_next_save(file, tmp_path):
    config = megalm.load_config(file, ["checkpoint.every=2"])
    with pytest.raises(UserError, match="no longer holds"), megalm.open_run(config) as steps:
        for _ in steps:
            (tmp_path / "run/.megalm-partial/lease").unlink(missing_ok=True)
    assert series(tmp_path / "run", "step") == [1, 2]


@pytest.mark.extra
def test_tensorboard_and_wandb_get_the_same_losses(file, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run = train(file, "log={tensorboard: true, wandb_project: tests}")
    scalars = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(s.step, s.value) for s in scalars] == [
        (step, pytest.approx(loss)) for step, loss in enumerate(series(run, "loss"), start=1)
    ]
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    assert record.name == f"run-{(run / 'wandb_id').read_text()}.wandb"
    assert all(f"{loss:.12f}"[:10].encode() in record.read_bytes() for loss in series(run, "loss"))


@pytest.mark.extra
def test_a_programs_earlier_runs_leave_no_threads_behind(file, tmp_path):
    counts = []
    for n in range(3):
        train(file, "train.steps=1", f"run.dir={tmp_path}/{n}")
        counts.append(len(list(Path("/proc/self/task").iterdir())))
    assert counts[2] < counts[0] + 10
