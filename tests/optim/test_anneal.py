"""An anneal trains, and keeps the settings of its checkpoint's last step."""

import json
import shutil
from itertools import pairwise

import pytest
import yaml

import megalm
from megalm import UserError
from megalm.checkpoint.manifest import Manifest, step_folder
from megalm.cli import main
from megalm.config.progress import Progress
from megalm.optim.anneal import resolve_anneal
from tests.helpers import series, shared_run, train, write_config
from tests.training.config_edits import edit_config

EVERY_STEP = "checkpoint={every: 1, keep: null}"
CONSTANT = "schedule.kind=constant", EVERY_STEP
# Steps 1 to 5 have batches of 3, 6, 9, 12 and 12.
RAMP = "train.rampup_batch_size=[3, 3, 9]"


def anneal_arguments(run, step, directory, *settings):
    """Return the config file and the overrides of an anneal from that step of `run`."""
    anneal = f"anneal.checkpoint={step_folder(run, step)}", f"run.dir={directory}/annealed"
    return run / "config.yaml", *anneal, *settings


def resolved_anneal(run, step, file, *settings):
    """Return the config of a new anneal from that step of `run`, without training."""
    config = megalm.load_config(file, settings)
    return resolve_anneal(config, Manifest.read(step_folder(run, step)), begins_anneal=True)


@pytest.mark.extra
@pytest.mark.parametrize("floor", [0, 1e-6])
def test_a_checkpoint_whose_lr_has_decayed_is_refused_without_anneal_lr(tmp_path, floor, capsys):
    run = shared_run(
        write_config(tmp_path, "gpt"), "train.steps=2", f"schedule.final_ratio={floor}"
    )
    file, *settings = anneal_arguments(run, 2, tmp_path, "anneal.steps=2")
    with pytest.raises(UserError, match="would train nothing"):
        train(file, *settings)
    with pytest.raises(SystemExit, match="2"):
        main(["check", f"--config={file}", *settings])
    assert "anneal.lr" in capsys.readouterr().err
    assert series(train(file, *settings, "anneal.lr=0.002"), "lr") == [0.002, 0.001]


@pytest.mark.extra
@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_every_checkpoint_is_annealed_with_the_settings_of_its_last_step(tmp_path, family):
    phases = [
        {"from_tokens": 100, "data": {"seq_length": 30}},
        {"from_tokens": 101, "data": {"seq_length": 34}},
        {"from_tokens": 400, "train": {"global_batch_size": 6}},
        {"from_step": 5, "data": {"seq_length": 23}},
    ]
    run = train(write_config(tmp_path, family), *CONSTANT, RAMP, f"phases={json.dumps(phases)}")
    seen = set()
    for step in range(1, 6):
        saved = Manifest.read(step_folder(run, step))
        config = resolved_anneal(
            run, step, *anneal_arguments(run, step, tmp_path, "anneal.steps=9")
        )
        later = Progress(step=step + 8, updates=step + 8, samples=10**4, tokens=10**6)
        length_and_batch = saved.config.data.seq_length, saved.config.train.global_batch_size
        for next_step in (config.for_next_step(saved.progress), config.for_next_step(later)):
            assert (
                next_step.data.seq_length,
                next_step.train.global_batch_size,
            ) == length_and_batch
        seen.add(length_and_batch)
    assert len(seen) >= 4


@pytest.mark.extra
def test_an_anneal_of_the_last_frozen_step_stays_frozen(tmp_path):
    settings = "train.only=embeddings", "phases=[{from_tokens: 1, train: {only: null}}]"
    run = train(write_config(tmp_path, "gpt"), *CONSTANT, *settings, "train.steps=2")
    for step, only in ((1, "embeddings"), (2, None)):
        config = resolved_anneal(run, step, *anneal_arguments(run, step, tmp_path))
        saved = Manifest.read(step_folder(run, step))
        assert config.for_next_step(saved.progress).train.only == only


@pytest.mark.extra
@pytest.mark.parametrize(
    ("override", "key"),
    [("optimizer.lr=1e-5", "lr"), ("train.steps=50", "steps"), ("train.tokens=9000", "steps")],
)
def test_a_rate_or_length_that_an_anneal_would_ignore_is_refused(tmp_path, override, key):
    run = shared_run(write_config(tmp_path, "gpt"), *CONSTANT, RAMP)
    with pytest.raises(UserError, match=f"does not apply to an anneal.*anneal.{key}"):
        resolved_anneal(run, 2, *anneal_arguments(run, 2, tmp_path, override))
    repeated = anneal_arguments(run, 2, tmp_path, "optimizer.lr=3e-3", "train.steps=5")
    assert resolved_anneal(run, 2, *repeated).anneal.lr == 3e-3


@pytest.mark.extra
def test_the_batch_ramp_stays_frozen_in_an_anneal_and_after_its_resume(tmp_path, capsys):
    run = shared_run(write_config(tmp_path, "gpt"), *CONSTANT, RAMP)
    file, *settings = anneal_arguments(run, 2, tmp_path, "anneal.steps=3")
    train(file, *settings, "train.stop_after=3")
    annealed = train(file, *settings[:-1])  # it keeps its length
    samples = [series(run, "samples")[1], *series(annealed, "samples")]
    assert [after - before for before, after in pairwise(samples)] == [6, 6, 6]


@pytest.mark.extra
def test_initial_weights_that_an_anneal_would_ignore_are_refused(tmp_path):
    file = write_config(tmp_path, "gpt")
    run = shared_run(file, *CONSTANT, RAMP)
    _, *settings = anneal_arguments(run, 2, tmp_path, *CONSTANT, RAMP)
    edit_config(file, train={"init_from": str(run)})
    with pytest.raises(UserError, match=r"would ignore train\.init_from"):
        resolved_anneal(run, 2, file, *settings)
    assert resolved_anneal(run, 2, file, *settings, "train.init_from=null").anneal.after_step == 2


@pytest.mark.extra
def test_an_anneals_blend_does_not_reach_a_later_run(tmp_path):
    run = shared_run(write_config(tmp_path, "gpt"), *CONSTANT, RAMP)
    better = megalm.load_config(run / "config.yaml").sources[1]
    annealed = train(
        *anneal_arguments(run, 2, tmp_path, "anneal.steps=2", f"anneal.blend={better}", EVERY_STEP)
    )
    tree = yaml.safe_load((annealed / "config.yaml").read_text())
    assert "phases" not in tree
    older = tmp_path / "older.yaml"  # as an earlier release wrote it
    older.write_text(json.dumps(tree | {"phases": [{"from_step": 3, "data": {"blend": better}}]}))
    for file in (annealed / "config.yaml", older):
        for ending in (f"train.init_from={annealed}", "anneal=null"):
            assert megalm.load_config(file, [ending]).phases == ()
    # An anneal of the anneal stays on that blend, whichever of the two configs it is given.
    for file in (run / "config.yaml", annealed / "config.yaml"):
        again = resolved_anneal(annealed, 3, file, f"anneal.checkpoint={step_folder(annealed, 3)}")
        assert [(phase.from_step, phase.data.blend) for phase in again.phases] == [(4, better)]
        assert (again.anneal.lr, again.anneal.ramp_size) == (pytest.approx(1.5e-3), 6)


@pytest.mark.extra
def test_a_config_without_the_checkpoints_phase_or_of_another_step_is_refused(tmp_path):
    phase = "phases=[{from_step: 2, data: {seq_length: 9}}]"
    run = shared_run(write_config(tmp_path, "gpt"), *CONSTANT, phase, "train.steps=2")
    with pytest.raises(UserError, match=r"is of phases\.0, which this config lacks"):
        resolved_anneal(run, 2, *anneal_arguments(run, 2, tmp_path, "phases=null"))
    with pytest.raises(UserError, match="is of step 2"):
        resolved_anneal(run, 2, *anneal_arguments(run, 2, tmp_path, "anneal.after_step=1"))


def test_check_plans_from_the_checkpoint_that_train_would_take(tmp_path, capsys):
    run = shared_run(write_config(tmp_path, "gpt"), *CONSTANT, RAMP)
    copy = shutil.copytree(run, tmp_path / "copy")
    next(step_folder(copy, 5).glob("tensors/*.distcp")).write_bytes(b"")
    settings = f"anneal={{checkpoint: {copy}, steps: 3}}", f"run.dir={tmp_path}/annealed"
    capsys.readouterr()
    main(["check", f"--config={copy}/config.yaml", *settings, "--json"])
    assert list(json.loads(capsys.readouterr().out)["lr"]) == ["4", "5", "6"]
