"""A source that changes under a running job."""

from functools import partial

import pytest

from megalm.data import corpus
from megalm.training.trainer import Trainer
from tests.data.test_corpus import cut_short, replace, rewrite
from tests.faults.jobs import SMALL, saved_steps, started
from tests.helpers import extra, series, train, write_config


def changing(change, file, rank):
    def step(trainer, *arguments, real=Trainer.step):
        if trainer.progress.step == 4 and rank == 0:
            change(file)
        return real(trainer, *arguments)

    Trainer.step, corpus._CHECK_SECONDS = step, 0


@pytest.mark.parametrize(
    ("family", "change", "name", "ranks", "workers"),
    [
        ("gpt", rewrite, "source0.bin", 2, 1),
        ("bert", cut_short, "source0.idx", 1, 0),
        extra("bert", cut_short, "source1.bin", 2, 0),
        extra("gpt", replace, "source0.bin", 1, 2),
    ],
)
def test_the_job_ends_with_the_files_name_and_takes_no_step_on_it(
    tmp_path, family, change, name, ranks, workers
):
    config, file = write_config(tmp_path, family), tmp_path / name
    settings = (*SMALL, "model.dropout=0", "train.steps=14")
    settings += ("checkpoint.every=2", f"data.workers={workers}")
    content = file.read_bytes()
    with started(config, *settings, ranks=ranks, fault=partial(changing, change, file)) as job:
        assert job.statuses() == [1] * ranks
    errors = [line for line in job.output.splitlines() if line.startswith("megalm: error:")]
    assert len(errors) == ranks and all(f"{file} was " in line for line in errors), job.output
    assert "Traceback" not in job.output and saved_steps(job.run)
    file.write_bytes(content)
    unbroken = train(config, *settings, f"run.dir={tmp_path}/unbroken")
    resumed = train(config, *settings)
    assert series(resumed, "loss") == pytest.approx(series(unbroken, "loss"), abs=1e-4)
