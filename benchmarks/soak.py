"""Kills one run many times, and checks that it ends with the bits of an unbroken one.

    python benchmarks/soak.py [--kills 50] [--config FILE] [--ranks 2] [key=value ...]

It runs on the CPU. Each start is sent SIGKILL at a seeded random moment: a fifth of them while
they start, and the others soon after their first save. The run saves at every step, so most kills
land inside a save.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

import megalm
from megalm.config import RunConfig
from megalm.runtime.libraries import import_megatron

CONFIG = Path(__file__).resolve().parent.parent / "examples/configs/gpt-tiny.yaml"


def train(config: RunConfig, rank: int, ranks: int, port: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    megalm.train(config)


def start(config: RunConfig, ranks: int) -> list[BaseProcess]:
    """Forked, so that Megatron is imported once for all starts."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    job: list[BaseProcess] = [
        fork.Process(target=train, args=(config, rank, ranks, port)) for rank in range(ranks)
    ]
    for process in job:
        process.start()
    return job


def finish(config: RunConfig, ranks: int) -> None:
    for process in start(config, ranks):
        process.join()
        if process.exitcode:
            sys.exit(f"A rank failed with status {process.exitcode}.")


def newest(run: Path) -> Path | None:
    return max(run.glob("checkpoints/step_*"), default=None)


def kill_once(config: RunConfig, ranks: int, rng: random.Random) -> str:
    """Returns what the job was doing."""
    run = config.run_dir
    before, job = newest(run), start(config, ranks)
    is_early = rng.random() < 0.2
    while not is_early and newest(run) == before and all(p.is_alive() for p in job):
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.5))
    if not all(process.is_alive() for process in job):
        sys.exit("The job ended before its kill. If it finished, raise train.steps.")
    for process in rng.sample(job, ranks):
        process.kill()
        process.join()
    if newest(run) == before:
        return "before its first save"
    return "inside a save" if any(run.glob("checkpoints/.partial*")) else "between saves"


def outcome(run: Path) -> tuple[list[bytes], list[dict[str, float]]]:
    """The weights and moments as stored, and each step's metrics."""
    last = newest(run)
    assert last, f"{run} has no checkpoint"
    lines = (run / "metrics.jsonl").read_text().splitlines()
    timed = "tokens_per_s", "slowest_rank", "slowest_lag_s"
    return (
        [file.read_bytes() for file in sorted(last.glob("tensors/*.distcp"))],
        [json.loads(line) | dict.fromkeys(timed, 0) for line in lines],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    import_megatron()
    importlib.import_module("megalm.training.run")

    settings = [f"train.steps={4 * args.kills + 10}", "checkpoint.every=1", "log.every=1"]
    settings += ["model={dropout: 0.1, attention_dropout: 0.1}", *args.overrides]
    with tempfile.TemporaryDirectory() as folder:
        unbroken, killed = (
            megalm.load_config(args.config, [*settings, f"run.dir={folder}/{name}"])
            for name in ("unbroken", "killed")
        )
        finish(unbroken, args.ranks)
        rng = random.Random(args.seed)
        moments = Counter(kill_once(killed, args.ranks, rng) for _ in range(args.kills))
        reached = newest(killed.run_dir)
        finish(killed, args.ranks)
        (tensors, lines), expected = outcome(killed.run_dir), outcome(unbroken.run_dir)
    same = {"same_tensors": bool(tensors) and tensors == expected[0]}
    same["same_metrics"] = lines == expected[1]
    print(json.dumps({"kills": moments, "reached": reached and reached.name} | same))
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()
