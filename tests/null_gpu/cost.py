"""What one step of a benchmark case costs the host, on a null GPU. From the project's root:

    tests/null_gpu/run .venv/bin/python tests/null_gpu/cost.py smiles:megalm [key=value ...]

Prints kernel launches, waits for the GPU, host milliseconds (the median of the last steps), peak
memory, allocated and reserved, and the CPU seconds until step 1 ended. The host's time is a floor
under a real step's. Peers' cases work too.
"""

import ctypes
import json
import os
import shlex
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import stepping
from cases import Case

STEPS, TIMED = int(os.environ.get("STEPS", 9)), 4


def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_{name}").value


class HostCost(stepping.Observer):
    def __init__(self, case):
        self.case, self.marks, self.start_cpu_s = case, [], None

    def step(self, run, tokens):
        run()
        host_ms = 1000 * time.process_time()
        self.marks.append({name: counter(name) for name in ("launches", "waits")})
        self.marks[-1]["host_ms"] = host_ms
        if self.start_cpu_s is None:
            self.start_cpu_s = round(sum(os.times()[:4]))  # with that of ended child processes
        if len(self.marks) == STEPS:
            print(json.dumps(self.figures()))
            raise stepping.Finished

    def figures(self):
        figures = {"case": str(self.case)}
        steps = list(pairwise(self.marks[-TIMED - 1 :]))
        for name in self.marks[0]:
            figures[name] = round(
                statistics.median(end[name] - start[name] for start, end in steps)
            )
        return figures | {
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
            "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
            "start_cpu_s": self.start_cpu_s,
        }


if __name__ == "__main__":
    case = Case.parse(shlex.join(sys.argv[1:]))
    stepping.train(case, HostCost(case), ["log.every=1", "data.workers=1"])
