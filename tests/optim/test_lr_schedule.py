"""The learning-rate schedule gives the values of Megatron's scheduler and of Mosaic's."""

import json
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

import megalm
from megalm.cli import main
from megalm.config.progress import Progress
from megalm.optim.lr_schedule import next_step_lr, planned_lr
from megalm.training import train_module
from tests.helpers import ROOT, SHARED, extra, needs_shared, series, train, write_config


def curve(*overrides):
    """Return a function from the number of updates to the planned learning rate."""
    config = megalm.load_config(ROOT / "examples/configs/gpt-tiny.yaml", overrides)
    return lambda update: planned_lr(config, update)


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant", "wsd"])
def test_the_schedule_matches_megatrons_scheduler(kind):
    ours = curve(f"schedule={{kind: {kind}, final_ratio: 0.05, decay_share: 0.25}}")
    group = {}
    megatron_scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[group]),
        init_lr=0.0,
        max_lr=2e-3,
        min_lr=1e-4,
        lr_warmup_steps=10,
        lr_decay_steps=100,
        lr_decay_style="WSD" if kind == "wsd" else kind,
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=25,
        lr_wsd_decay_style="linear",
    )
    for update in range(105):
        assert ours(update) == pytest.approx(group["lr"], rel=1e-9), update
        megatron_scheduler.step(1)


def test_an_inverse_power_without_a_warm_up_falls_from_the_first_step():
    ours = curve("schedule={kind: inverse_power, warmup_steps: 0, final_ratio: 0}")
    assert [ours(update) for update in (0, 1, 4)] == pytest.approx([2e-3, 2e-3, 1e-3])


@pytest.mark.parametrize(
    "kind", ["cosine", "cosine, cycle_share: 0.5", "linear", "wsd", "wsd_inverse", "inverse_power"]
)
def test_the_floor_steps_have_the_final_rate(kind):
    ours = curve(f"schedule={{kind: {kind}, final_ratio: 0.05, floor_steps: 20}}")
    assert ours(79) > 1e-4
    assert [ours(update) for update in range(80, 100)] == pytest.approx([1e-4] * 20)


def test_a_warm_up_may_outlast_the_run():
    assert curve("train.steps=5", "schedule.warmup_steps=1000")(4) == pytest.approx(2e-3 * 4 / 1000)


@needs_shared
def test_the_cosine_schedule_matches_mosaics():
    golden = json.loads((SHARED / "reference/golden-bert-gpt.json").read_text())
    ours = curve("train.steps=4800", "schedule.warmup_steps=100", "optimizer.lr=6e-4")
    for update, rate in golden["mosaic_gpt"]["lr_curve_by_batch_counter"]["values"].items():
        assert ours(int(update)) == pytest.approx(rate, rel=1e-9)


# Rounded to whole hours, this decay would have no length.
BY_THE_CLOCK = (
    "train={steps: null, hours: 0.5}",
    "schedule={kind: wsd, hours: 0.5, warmup_share: 0.1, decay_share: 0.4, final_ratio: 0}",
    "phases=[{from_tokens: 800, train: {global_batch_size: 6}}]",
)


@pytest.mark.parametrize(("step_seconds", "steps"), [(240, 8), extra(120, 15)])
def test_wsd_by_the_clock_ends_as_the_time_does(tmp_path, monkeypatch, step_seconds, steps):
    """The steps take a third more, or a third less, than the 3 minutes that would make 10."""
    clock = SimpleNamespace(monotonic=count(0, step_seconds).__next__)
    monkeypatch.setattr(train_module, "time", clock)
    run = train(write_config(tmp_path, "gpt"), *BY_THE_CLOCK, "model.layers=1")
    minutes = np.arange(steps) * step_seconds / 60
    expected = np.interp(minutes, [0, 3, 18, 30], [0, 3e-3, 3e-3, 0])
    assert series(run, "lr") == pytest.approx(expected)
    assert np.diff(series(run, "tokens")).tolist() == [12 * 23] * 2 + [6 * 23] * (steps - 3)


def test_check_shows_where_a_decay_by_the_clock_begins(tmp_path, capsys):
    main(["check", "--config", str(write_config(tmp_path, "gpt")), *BY_THE_CLOCK])
    line = "Learning rate, by hour: 0 at 0, 0.003 at 0.05, 0.003 at 0.3, 0.0015 at 0.4, 0 at 0.5"
    assert line in capsys.readouterr().out


def test_metas_wsd_cannot_follow_the_clock():
    with pytest.raises(megalm.UserError, match=r"with schedule\.hours .* kind=wsd_inverse"):
        curve("schedule={kind: wsd_inverse, hours: 2, warmup_share: 0.1}")


def test_modernberts_recipe_decays_over_its_long_samples_at_the_published_mean_rate():
    config = megalm.load_config(ROOT / "examples/configs/modernbert-base.yaml")

    def after(billions):
        step = round(billions * 200)
        return Progress(step, step, samples=step * 4608, tokens=round(billions * 1e9))

    def length_and_base(billions):
        phase = config.for_next_step(after(billions))
        return phase.data.seq_length, phase.model.rope_base

    assert length_and_base(1718) == (1024, 10_000)
    assert length_and_base(1719) == (8192, 160_000)
    rates = [next_step_lr(config, after(billions)) for billions in (1.5, 3, 1719, 2019)]
    assert rates == pytest.approx([4e-4, 8e-4, 8e-4, 3e-7], rel=1e-2)
    long_rates = [next_step_lr(config, after(billions + 0.5)) for billions in range(1719, 2019)]
    published_mean = (250 * 3e-4 + 50 * 3e-4 / 3) / 300  # the mean of 1 - sqrt is a third
    assert np.mean(long_rates) == pytest.approx(published_mean, rel=1e-2)
