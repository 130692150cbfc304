"""Step 0, the published model and tasks on the null GPU."""

import pytest

from megalm.run_files import read_metrics
from tests.evaluation.helpers import write_tasks
from tests.evaluation.two_languages import write_texts, write_tokenizer
from tests.helpers import train
from tests.integration.cuda.null_helpers import (
    NULL_GPU_MARKS,
    exhaustive,
    tiny_run,
    train_on_ranks,
    using,
)
from tests.integration.cuda.null_runs import COUNTED_STEPS, train_stop_and_resume

pytestmark = NULL_GPU_MARKS


def swedish_run(directory):
    """Return the config and overrides of a run with tasks, on a tokenizer that keeps all text."""
    return (
        *tiny_run(directory, "gpt"),
        using("torch"),
        "data.seq_length=256",  # which no prompt exceeds
        f"tokenizer.name={write_tokenizer(directory, 'swedish')}",
        f"data.blend={write_texts(directory, 'swedish', 1)}",
        *write_tasks(directory),
    )


def test_an_adapted_run_scores_its_start_and_keeps_its_graphs(tmp_path):
    settings = swedish_run(tmp_path)
    english = f"tokenizer.name={write_tokenizer(tmp_path, 'english')}", "eval.tasks=[]"
    published = train(*settings, *english, "train.steps=1", f"run.dir={tmp_path}/published")
    steps = train_stop_and_resume(*settings, f"train.init_from={published}")
    assert steps and all(step.waits == 1 and step.replays for step in steps)
    (start,) = [line for line in read_metrics(tmp_path / "run") if line["step"] == 0]
    assert {"eval_loss", "tasks", "published_bits_per_byte", "published_tasks"} <= set(start)


@pytest.mark.parametrize(
    "parallel",
    ["{fsdp: true}", pytest.param("{tensor: 2, sequence: true}", marks=exhaustive)],
)
def test_ranks_score_tasks_together(tmp_path, parallel):
    settings = *swedish_run(tmp_path), f"parallel={parallel}", "eval.at_start=true"
    for steps in train_on_ranks(tmp_path, 2, *settings):
        assert [step.waits for step in steps] == [1] * COUNTED_STEPS
    assert [line["step"] for line in read_metrics(tmp_path / "run") if "tasks" in line] == [0, 9]
