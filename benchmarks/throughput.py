"""Training speed on one GPU: real tokens per second, MFU and peak memory, beside other trainers.

    python benchmarks/throughput.py [gpt blt:megalm blt:hf ...] [key=value ...] [--peers SCRIPT]

A `megalm` case is `megalm train` with its defaults, reading indexed files. Any other case goes to
`peers.py`, or to another script that takes case names and prints one JSON line for each. A
workload's name stands for all of its cases. One case is timed at a time, in a process of its own.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from workloads import TARGETS, WORKLOADS, Workload

PEERS = [f"{name}:{peer}" for name, work in WORKLOADS.items() for peer in work.peers]

Result = dict[str, Any]


def workload_of(case: str) -> str:
    return case.partition(":")[0]


def measure_ours(
    case: str, work: Workload, folder: Path, overrides: list[str], environment: dict[str, str]
) -> Result | None:
    """The run is killed after its timed steps, to spare the time and disk of its last save."""
    command = [sys.executable, "-m", "megalm", "train", "--config", str(work.write(folder))]
    command += ["train.precision=fp8"] * case.endswith("-fp8") + overrides
    metrics, started = folder / "run/metrics.jsonl", time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr, env=environment, process_group=0) as job:
        try:
            if line_of(1, metrics, job) is None:
                return None
            start_up = time.perf_counter() - started
            # One line ends the warm-up and the next covers the timed steps, with all their waits.
            if (last := line_of(2 * work.steps, metrics, job)) is None:
                return None
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    return {
        "case": case,
        "tokens_per_s": round(last["tokens_per_s"]),
        "peak_gib": rounded(last.get("peak_memory_gib"), 1),
        "warm_up_s": round(start_up),
        "loss": rounded(last["loss"], 3),
        "mfu": rounded(last.get("mfu"), 4),
        "data_wait_share": rounded(last.get("data_wait_share"), 4),
    }


def line_of(step: int, metrics: Path, job: subprocess.Popen[bytes]) -> Result | None:
    while True:
        has_ended = job.poll() is not None
        whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        found = next((line for line in map(json.loads, whole_lines) if line["step"] == step), None)
        if found or has_ended:
            return found
        time.sleep(0.1)


def rounded(value: float | None, digits: int) -> float | None:
    return value and round(value, digits)


def measure_peers(cases: list[str], script: Path) -> list[Result]:
    done = subprocess.run([sys.executable, script, *cases], stdout=subprocess.PIPE, text=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def gpu_name() -> str:
    """Asked in another process, so that this one holds no GPU memory."""
    program = "from megalm.runtime.devices import device_name; print(device_name())"
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def print_table(cases: list[str], results: dict[str, Result]) -> None:
    titles = "tokens/s", "MFU", "peak GiB", "start-up s", "data wait", "x fastest peer", "target"
    table = Table("case", *titles, box=None)
    for case in cases:
        if (result := results.get(case)) is None:
            table.add_row(case, "failed")
            continue
        candidates = [
            results[p] for p in PEERS if p in results and workload_of(p) == workload_of(case)
        ]
        fastest = max(candidates, key=lambda candidate: candidate["tokens_per_s"], default=None)
        ratio = fastest and result["tokens_per_s"] / fastest["tokens_per_s"]
        verdict = f"{TARGETS[case]}x" if case in TARGETS else ""
        if verdict and fastest and ratio:
            verdict += " met" if ratio >= TARGETS[case] else " MISSED"
            verdict += ", MORE MEMORY" * ((result["peak_gib"] or 0) > fastest["peak_gib"])
        forms = {"tokens_per_s": ",", "mfu": ".1%", "peak_gib": "", "warm_up_s": ""}
        cells = [
            "-" if result.get(key) is None else format(result[key], form)
            for key, form in (forms | {"data_wait_share": ".1%"}).items()
        ]
        table.add_row(case, *cells, f"{ratio:.2f}x" if ratio else "-", verdict)
    Console(width=120).print(table)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, known = parser.add_argument, sorted([*TARGETS, *PEERS], key=workload_of)
    add("words", nargs="*", metavar="CASE|key=value", help=f"default: all of {' '.join(known)}")
    add("--peers", type=Path, default=Path(__file__).with_name("peers.py"))
    add("--cold", action="store_true", help="start each of our cases with empty compiler caches")
    add("--keep", type=Path, metavar="FOLDER", help="a new place for our runs and their profiles")
    add("--shrink", action="store_true", help="tiny models, to try it on a CPU")
    args = parser.parse_intermixed_args()
    args.overrides = [word for word in args.words if "=" in word]
    names = [word for word in args.words if "=" not in word] or list(WORKLOADS)
    for name in names:
        if name not in (*known, *WORKLOADS):
            parser.error(f"unknown case {name}; choose from {' '.join(known)}")
    usable = [case for case in known if case in TARGETS or not args.shrink]
    args.cases = [c for c in known if c in names or (c in usable and workload_of(c) in names)]
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists, and its runs would be resumed")
    args.gpu = gpu_name()
    if not args.shrink and args.gpu == "CPU":
        parser.error("there is no GPU; --shrink tries the script without one")
    return args


def main() -> None:
    args, results = parse_arguments(), {}

    def note(result: Result) -> None:
        print(json.dumps(result), flush=True)
        results[result["case"]] = result

    for name, work in WORKLOADS.items():
        for peer in work.peers:
            if f"{name}:{peer}" in args.cases:
                for result in measure_peers([f"{name}:{peer}"], args.peers):
                    note(result)
        for case in (c for c in args.cases if c in TARGETS and workload_of(c) == name):
            with tempfile.TemporaryDirectory() as scratch:
                folder = (args.keep or Path(scratch)).absolute() / case.replace(":", "-")
                folder.mkdir(parents=True)
                environment = dict(os.environ)
                for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR") * args.cold:
                    environment[cache] = f"{scratch}/{cache}"
                sized = work.shrunk() if args.shrink else work
                if ours := measure_ours(case, sized, folder, args.overrides, environment):
                    note(ours | {"gpu": args.gpu})
    print_table(args.cases, results)
    sys.exit(len(results) < len(args.cases))


if __name__ == "__main__":
    main()
