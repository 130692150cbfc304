"""Compare the last checkpoint of a constant-rate run with a mean of checkpoints and an anneal.

    OMP_NUM_THREADS=1 python benchmarks/averaging.py TRAINING_TEXT HELD_OUT_TEXT

The mean is that of five checkpoints, which span the last tenth of the run. The anneal branches from
the first of them and ends at the run's last step, so all three models have read the same samples.
`megalm eval` prints their scores on the held-out text.
"""

import argparse
import logging
import tempfile
from pathlib import Path

from small_llama import small_llama_sections

import megalm
from megalm import cli
from megalm.config import parse_config

STEPS = 600
CHECKPOINTS = 5
CHECKPOINT_EVERY = 15
ANNEAL_STEPS = (CHECKPOINTS - 1) * CHECKPOINT_EVERY


def train_at_a_constant_rate(args: argparse.Namespace, folder: Path) -> Path:
    sections = {
        "run": {"dir": str(folder), "seed": args.seed},
        **small_llama_sections(args.training, args.held_out, STEPS),
        "optimizer": {"lr": args.lr, "weight_decay": 0.1},
        "schedule": {"kind": "constant", "warmup_share": 0.1},
        "checkpoint": {"every": CHECKPOINT_EVERY, "keep": CHECKPOINTS},
    }
    return megalm.train(parse_config(sections, __file__))


def anneal(run: Path, folder: Path) -> Path:
    checkpoint = run / "checkpoints" / f"step_{STEPS - ANNEAL_STEPS:08d}"
    overrides = [
        f"run.dir={folder}",
        f"anneal.checkpoint={checkpoint}",
        f"anneal.steps={ANNEAL_STEPS}",
    ]
    return megalm.train(megalm.load_config(run / "config.yaml", overrides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--lr", type=float, default=8e-3)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        run = train_at_a_constant_rate(args, Path(folder, "last"))
        annealed = anneal(run, Path(folder, "anneal"))
        mean = Path(folder, "mean")
        cli.main(["average", str(run), f"--last={CHECKPOINTS}", f"--to={mean}"])
        cli.main(["eval", str(run), str(mean), str(annealed)])


if __name__ == "__main__":
    main()
