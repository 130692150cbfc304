"""`megalm check`'s estimate of a benchmark case's speed."""

import json
import tempfile
from pathlib import Path

from cases import Case

from megalm.config import Layout
from megalm.dialects.loading import read_config
from megalm.plan.speed import Cluster, run_cost


def estimated_speed(case: Case, tflops: float) -> float:
    """Return tokens per second on one GPU. `check` takes all samples to be full, so it is given
    their mean length as `data.seq_length`."""
    work = case.work
    settings = [f"data.seq_length={round(work.sample_lengths(100_000).mean())}"]
    if work.vocabulary:
        settings.append(f"model.vocab_size={work.vocabulary}")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(work.config(Path(folder))))
        config = read_config(file, [*settings, *case.settings])[0].fitted(1)
    cost = run_cost(config, Layout.of(config, 1), Cluster(1, tflops=tflops))
    return cost.tokens / cost.seconds
