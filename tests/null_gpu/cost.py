"""What one step of a benchmark case costs the host, on a null GPU. From the project's root:

    tests/null_gpu/run .venv/bin/python tests/null_gpu/cost.py smiles:megalm [key=value ...]

Prints kernel launches, waits for the GPU, host milliseconds (the median of the last steps), peak
memory, allocated and reserved, and the CPU seconds until step 1 ended. The host's time is a floor
under a real step's. Peers' cases work too.
"""

import ctypes
import json
import logging
import multiprocessing
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

STEPS, TIMED = int(os.environ.get("STEPS", 9)), 4
case, *overrides = sys.argv[1:]
marks = []
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))


def mark():
    counts = [
        ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_{name}").value
        for name in ("launches", "waits")
    ]
    spent = sum(
        sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    marks.append((*counts, 1000 * time.process_time(), spent))
    if len(marks) < STEPS:
        return
    steps = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(marks[-TIMED - 1 :])]
    launches, waits, host_ms, _ = (
        round(statistics.median(column)) for column in zip(*steps, strict=True)
    )
    peak = round(torch.cuda.max_memory_allocated() / 2**30, 1)
    figures = {
        "launches": launches,
        "waits": waits,
        "host_ms": host_ms,
        "peak_gib": peak,
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
        "start_cpu_s": round(marks[0][3]),
    }
    print(json.dumps({"case": " ".join(sys.argv[1:])} | figures), flush=True)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)  # before the run saves


class AtEachStep(logging.Filter):
    def filter(self, record):
        if re.match(r"step \d+/\S+ \| loss", record.getMessage()) and not hasattr(record, "marked"):
            record.marked = mark()
        return True


def ours():
    from workloads import WORKLOADS

    import megalm

    file = WORKLOADS[case.partition(":")[0]].write(Path(tempfile.mkdtemp()))
    handle = logging.Logger.handle
    logging.Logger.handle = lambda logger, record: (
        AtEachStep().filter(record) and handle(logger, record)
    )
    megalm.train(
        megalm.load_config(
            file,
            [
                "log.every=1",
                "data.workers=1",
                *["train.precision=fp8"] * case.endswith("fp8"),
                *overrides,
            ],
        )
    )


def peer():
    import peers

    step, _ = peers.build(case)
    while True:
        step().item()
        mark()


ours() if ":megalm" in case else peer()
