"""Uploading checkpoints to `checkpoint.copy_to`, and resuming from the copies."""

import json
import shutil
import threading
import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from megalm import TrainingError, UserError
from megalm.training import run as running
from tests.checkpoint.damage import SAVE_EVERY_2, flip_bit
from tests.helpers import series, train, write_config
from tests.integration.faults.jobs import families, manifest, saved_steps


def copied_steps(bucket):
    return sorted(
        int(sums_file.parent.name.removeprefix("step_"))
        for sums_file in bucket.glob("*/SHA256SUMS")
    )


@pytest.mark.extra
@pytest.mark.parametrize("family", families(quick="gpt"))
def test_a_lost_run_folder_resumes_from_its_newest_good_copy(tmp_path, family):
    file = write_config(tmp_path, family)
    url = f"file://{tmp_path}/bucket/a"
    settings = (*SAVE_EVERY_2, f"checkpoint.copy_to={url}")
    unbroken = train(file, *settings, ranks=2).rename(tmp_path / "unbroken")
    (tmp_path / "bucket/a/step_00000006/SHA256SUMS").unlink()  # its upload was cut short
    flip_bit(tmp_path / "bucket/a/step_00000004/tensors/__0_0.distcp")
    run = train(file, *settings, ranks=2)
    assert series(run, "loss") == series(unbroken, "loss")[2:]


@pytest.mark.extra
def test_copies_after_a_rewind_are_replaced(tmp_path):
    file = write_config(tmp_path, "gpt")
    url = f"memory://{tmp_path.name}"
    settings = (*SAVE_EVERY_2, f"checkpoint={{keep: null, copy_to: '{url}'}}")
    run = train(file, *settings)
    shutil.rmtree(run / "checkpoints/step_00000002")
    back = (*settings, "train={rewind_to: 2, skip_steps: 3}")
    train(file, *back, "train.stop_after=4")
    shutil.rmtree(run)
    assert series(train(file, *back), "samples") == [36, 42]
    with fsspec.open(f"{url}/step_00000006/manifest.json") as copy:
        assert json.load(copy) == manifest(run, 6)


@pytest.mark.extra
def test_a_job_fails_after_its_last_save_if_that_is_not_copied(tmp_path, capsys):
    file = write_config(tmp_path, "gpt")
    run = train(file, "train.stop_after=1")
    with pytest.raises(TrainingError, match=r"Could not copy \S+step_00000005"):
        train(file, f"checkpoint.copy_to={file}/bucket")
    assert "Warning: Could not copy" in capsys.readouterr().out and saved_steps(run) == [1, 5]
    train(file, f"checkpoint.copy_to={tmp_path}/bucket")  # the run is finished
    assert copied_steps(tmp_path / "bucket") == [5]
    with pytest.raises(UserError, match=r"checkpoint\.copy_to: cannot open"):
        train(file, "checkpoint.copy_to=nothing://a")
    with pytest.raises(UserError, match=r"checkpoint\.copy_to: .*NO_SUCH_VARIABLE, which is not"):
        train(file, "checkpoint.copy_to=$NO_SUCH_VARIABLE/bucket")


@pytest.mark.extra
def test_run_folder_that_is_behind_or_damaged_resumes_from_a_copy(tmp_path):
    file = write_config(tmp_path, "gpt")
    settings = (*SAVE_EVERY_2, f"checkpoint.copy_to={tmp_path}/b")
    run = train(file, *settings, "train.stop_after=2")
    train(file, *settings, "train.stop_after=4", f"run.dir={tmp_path}/elsewhere")
    train(file, *settings, "train.stop_after=5", "checkpoint.keep=1")
    assert series(run, "step") == [1, 2, 5]
    flip_bit(run / "checkpoints/step_00000005/tensors/.metadata")
    train(file, *settings)
    assert saved_steps(run) == [4, 5, 6] and (run / "set_aside/damaged/step_00000005").is_dir()
    assert copied_steps(tmp_path / "b") == [2, 4, 5, 6]


@pytest.mark.extra
def test_another_runs_url_is_refused(tmp_path):
    file = write_config(tmp_path, "gpt")
    url = f"checkpoint.copy_to={tmp_path}/bucket"
    run = train(file, url, "train.steps=2")
    other = f"run.dir={tmp_path}/other"
    with pytest.raises(UserError, match="holds another run"):
        train(file, url, other, f"train.init_from={run}")
    train(file, other, "train.stop_after=1")
    with pytest.raises(UserError, match="holds another run"):
        train(file, url, other)


@pytest.mark.extra
def test_slow_copy_does_not_delay_saves(tmp_path, monkeypatch, capsys):
    put = LocalFileSystem.put_file
    conclude = running._conclude
    concluded = threading.Event()

    def put_late(*arguments, **options):
        assert concluded.wait(60)
        put(*arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "put_file", put_late)
    monkeypatch.setattr(running, "_conclude", lambda *a: conclude(*a) or concluded.set())
    settings = f"checkpoint={{keep: 1, copy_to: {tmp_path}/bucket}}"
    train(write_config(tmp_path, "gpt"), *SAVE_EVERY_2, settings)
    assert copied_steps(tmp_path / "bucket") == [2, 6]
    assert "step_00000004 is not copied" in capsys.readouterr().out


@pytest.mark.extra
def test_a_job_that_its_validation_loss_ends_waits_for_its_copy(tmp_path, monkeypatch):
    put = LocalFileSystem.put_file
    close = running.CheckpointCopier.close
    is_ending = threading.Event()

    def put_late(*arguments, **options):
        assert is_ending.wait(60)
        time.sleep(0.02)
        put(*arguments, **options)

    def note_close(copier):
        is_ending.set()
        close(copier)

    monkeypatch.setattr(LocalFileSystem, "put_file", put_late)
    monkeypatch.setattr(running.CheckpointCopier, "close", note_close)
    settings = "eval={every: 2, abort_above: 0.1}", f"checkpoint.copy_to={tmp_path}/bucket"
    with pytest.raises(TrainingError, match=r"above eval\.abort_above"):
        train(write_config(tmp_path, "gpt"), *settings)
    assert copied_steps(tmp_path / "bucket") == [2]


@pytest.mark.extra
def test_an_aborted_runs_next_job_makes_a_missing_copy(tmp_path):
    file = write_config(tmp_path, "gpt")
    for bucket in ("null", tmp_path / "bucket"):
        with pytest.raises(TrainingError, match=r"above eval\.abort_above"):
            train(file, "eval={every: 2, abort_above: 0.1}", f"checkpoint.copy_to={bucket}")
    assert copied_steps(tmp_path / "bucket") == [2]


@pytest.mark.extra
def test_stalled_copy_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFileSystem, "put_file", lambda *_, **__: threading.Event().wait(60))
    settings = (f"checkpoint.copy_to={tmp_path}/bucket", "run.timeout_minutes=0.08")
    with pytest.raises(TrainingError, match=r"no progress within run\.timeout_minutes"):
        train(write_config(tmp_path, "gpt"), "train.steps=1", *settings)
