"""A warmup that was set for a longer run is shortened, and one that fills this run is refused."""

import json

import pytest

import megalm
from megalm.cli import main
from megalm.dialects.read_config import read_flags
from megalm.optim.lr_schedule import planned_lr
from megalm.optim.warmup import with_adjusted_warmup
from megalm.training import prepare as preparing
from tests.dialects.configs import BUDGET, read_translated
from tests.helpers import series, train
from tests.training.config_edits import edit_config, prepare_job, write_one_layer_config


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_one_layer_config(tmp_path)


def write_texts(file, texts):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


@pytest.mark.parametrize(
    ("in_file", "overrides", "warmup", "floor"),
    [
        ({"warmup_steps": None}, ["train.steps=150"], 15, 0),
        ({"warmup_steps": None}, ["train.steps=200"], 100, 0),
        ({"warmup_steps": None}, [], 0, 0),
        ({"warmup_steps": 500}, ["train.steps=40"], 4, 0),
        ({"warmup_steps": 500}, [f"train.tokens={40 * 12 * 23}"], 4, 0),
        ({"warmup_steps": 30}, ["train.steps=40"], 30, 0),
        ({"samples": 10**6, "warmup_samples": 10**4}, ["train.steps=40"], 4, 0),
        ({"warmup_steps": 2, "floor_steps": 500}, ["train.steps=40"], 2, 4),
    ],
)
def test_a_warm_up_for_a_longer_run_is_shortened(file, in_file, overrides, warmup, floor):
    config = with_adjusted_warmup(
        megalm.load_config(edit_config(file, schedule=in_file), overrides)
    )
    assert (config.schedule.warmup_steps, config.schedule.floor_steps) == (warmup, floor)
    assert planned_lr(config, warmup) == pytest.approx(3e-3)


@pytest.mark.parametrize(
    ("in_file", "overrides"),
    [
        ({"warmup_steps": 5}, []),
        ({}, ["train.steps=20", "schedule.warmup_steps=20"]),
        ({}, ["train.epochs=1", "schedule.warmup_steps=100"]),
        ({"warmup_share": 1}, []),
        ({"hours": 100}, ["train.hours=10", "schedule.warmup_share=0.1"]),
    ],
)
def test_a_warm_up_that_is_given_for_this_length_must_end_in_it(file, in_file, overrides):
    with pytest.raises(megalm.UserError, match=r"fills the run.*train\.stop_after"):
        prepare_job(edit_config(file, schedule=in_file), *overrides)


@pytest.mark.parametrize("warmup", ["--lr-warmup-iters 3200", "--lr-warmup-fraction 0.01"])
def test_another_trainers_warm_up_is_shortened_only_for_another_length(warmup):
    flags = (
        "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 "
        "--max-position-embeddings 16 --micro-batch-size 2 --tokenizer-type NullTokenizer "
        f"--vocab-size 99 --lr 0.001 --train-iters 50 --lr-decay-iters 320000 {warmup}"
    ).split()
    with pytest.raises(megalm.UserError, match=f"fills the run.*from {warmup.split()[0]}"):
        with_adjusted_warmup(read_flags(flags, "gpt")[0])
    as_advised = with_adjusted_warmup(read_flags([*flags, "schedule.warmup_steps=8"], "gpt")[0])
    assert planned_lr(as_advised, 4) == pytest.approx(5e-4)
    shorter = with_adjusted_warmup(read_flags([*flags, "train.steps=40"], "gpt")[0])
    assert planned_lr(shorter, 4) == pytest.approx(1e-3)


def test_a_warm_up_by_the_clock_is_shortened_for_fewer_hours(file):
    edit_config(file, schedule={"warmup_steps": None, "hours": 100, "warmup_share": 0.1})
    config = with_adjusted_warmup(megalm.load_config(file, ["train.hours=2"]))
    assert planned_lr(config, 0, hours=0.1) == pytest.approx(1.5e-3)


def test_an_assumed_warm_up_is_shortened(tmp_path):
    config, _ = read_translated(tmp_path, BUDGET, {"max_steps": 50, "num_epochs": 10**6})
    assert config.schedule.warmup_steps == 1000
    assert with_adjusted_warmup(config).schedule.warmup_steps == 5


def test_a_warm_up_ends_within_half_of_the_hours_that_alone_end_a_run(file):
    edit_config(file, train={"steps": None, "hours": 8}, schedule={"kind": "constant"})
    config = with_adjusted_warmup(megalm.load_config(file, ["schedule.warmup_steps=300"]))
    in_time = [planned_lr(config, 100 * hour, hour) for hour in range(5)]
    assert in_time == pytest.approx([0, 1e-3, 2e-3, 3e-3, 3e-3])
    too_slow = [planned_lr(config, 10 * hour, hour) for hour in range(6)]
    assert too_slow == pytest.approx([0, 1e-4, 2e-4, 1.5e-3, 3e-3, 3e-3])


@pytest.mark.parametrize(
    ("is_older", "steps", "rate"), [(False, None, 3e-3), (False, 1000, 3e-3), (True, None, 3e-5)]
)
def test_only_a_new_run_by_the_clock_limits_its_warm_up_by_hours(
    file, monkeypatch, is_older, steps, rate
):
    schedule = {"kind": "constant", "warmup_steps": 100}
    edit_config(file, train={"steps": steps, "hours": 8}, schedule=schedule)
    with monkeypatch.context() as earlier_release:
        if is_older:
            earlier_release.setattr(preparing, "with_adjusted_warmup", lambda config, _: config)
        run = train(file, "train.stop_after=1")
    manifest = next(run.glob("checkpoints/*/manifest.json"))
    hours = json.loads(manifest.read_text())["progress"]["hours"]
    train(file, f"train.hours={1.5 * hours}", "train.stop_after=2")
    assert series(run, "lr")[1] == pytest.approx(rate)


def test_train_and_check_both_shorten_the_warm_up(file, capsys):
    edit_config(file, schedule={"warmup_steps": 500})
    main(["check", "--config", str(file), "train.steps=10", "--lr-at", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["lr"] == {"1": pytest.approx(3e-3)}
    train(file, "train.steps=10", "train.stop_after=1")
    rates = series(train(file, "train.steps=10", "train.stop_after=3"), "lr")
    assert rates[:2] == pytest.approx([0, 3e-3])


@pytest.mark.parametrize("hours", [None, 5])
def test_a_resumed_run_that_is_cut_short_keeps_its_warm_up(file, hours):
    edit_config(file, train={"steps": 100, "hours": hours}, schedule={"warmup_steps": 10})
    train(file, "train.stop_after=1")
    rates = series(train(file, "train.steps=3"), "lr")
    assert rates == pytest.approx([0, 3e-4, 6e-4])


def test_an_inverse_power_by_the_clock_needs_a_warm_up(file):
    schedule = "schedule={kind: inverse_power, hours: 1, warmup_share: 0}"
    with pytest.raises(megalm.UserError, match="inverse_power needs a warmup"):
        with_adjusted_warmup(megalm.load_config(file, [schedule]))


def test_a_warm_up_that_is_a_share_is_not_taken_for_the_default(file):
    edit_config(file, schedule={"warmup_steps": None, "warmup_share": 0.3})
    config = with_adjusted_warmup(megalm.load_config(file, ["train.steps=150"]))
    assert planned_lr(config, 15) == pytest.approx(1e-3)


def test_a_run_under_way_keeps_its_warm_up_and_its_files(file, tmp_path, monkeypatch):
    write_texts(tmp_path / "folder/a.jsonl", [f"w{8 + 4 * n} w8 w12 " * 9 for n in range(40)])
    (tmp_path / "folder/b.jsonl.1").write_text("{}")
    edit_config(file, schedule={"warmup_steps": None}, data={"blend": "folder"})
    with pytest.raises(megalm.UserError, match=r"data\.blend: .*such as folder/b\.jsonl\.1"):
        train(file)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(preparing, "with_adjusted_warmup", lambda config, _: config)
        earlier_release.setattr("megalm.training.resolve.check_no_skipped_files", lambda _: None)
        train(file, "train.stop_after=2")
    assert series(train(file), "lr") == pytest.approx([3e-3 * n / 100 for n in range(5)])
