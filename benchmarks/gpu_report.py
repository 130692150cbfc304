"""Test and time megalm on this machine's GPU, and write a report that can be posted.

    python benchmarks/gpu_report.py                 # both parts, each in under 10 minutes
    python benchmarks/gpu_report.py tests -k blt
    python benchmarks/gpu_report.py speed gpt bert:compiled 'bert:megalm train.kernels=te'

A case is described in `cases.py`, and a workload's name stands for its usual cases. One of ours
that names no kernels runs alone, as it times them.

The folder gets report.md, results.jsonl, profiles.txt and log.txt, which grow as results come in.
None names a host, a user or a path. A run of some cases or tests adds to the folder's report.
The exit status is 1 if a test or a case failed. Any Python with megalm's dependencies,
transformers and pytest will do, and no network is needed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(1, str(ROOT))  # megalm need not be installed
if missing := [name for name in ("numpy", "pydantic", "torch") if not find_spec(name)]:
    sys.exit(f"This Python lacks {', '.join(missing)}. Run `make setup` first.")

import report_page  # noqa: E402
from cases import Case  # noqa: E402
from estimates import estimated_speed, gpu_of  # noqa: E402
from gpu_tests import run_tests  # noqa: E402
from race import Race  # noqa: E402
from redacting import redacted  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

from megalm.data.cache import user_cache_folder  # noqa: E402

Record = dict[str, Any]
PARTS = ("tests", "speed")
SPARE_GIB = 2
TEST_GIB = 7  # for each of the tests that run side by side
# The most telling first: each target beside its likeliest rival, and then the other contenders.
USUAL_CASES = """
    gpt:compiled
    gpt:megalm train.kernels=torch
    bert:compiled
    bert:megalm train.kernels=torch
    smiles:compiled
    smiles:megalm train.kernels=torch
    gpt:megalm-fp8 train.kernels=torch
    blt:megalm train.kernels=torch
    blt:compiled
    modernbert:flex
    modernbert:megalm train.kernels=torch
    chembl:megalm train.kernels=torch
    chembl:compiled
    llama-muon:compiled
    llama-muon:megalm train.kernels=torch
    gpt:megatron
    gpt:megalm train.kernels=te
    gpt:megalm-layers
    bert:megatron
    bert:megalm train.kernels=te
    gpt:megalm train.kernels=mixed
    smiles:megatron
    smiles:megalm train.kernels=te
    smiles:megalm-layers
    gpt:megalm-fp8 train.kernels=te
    bert:megalm-layers
    modernbert:compiled
    blt:megalm train.kernels=mixed
    chembl:megatron
""".strip().splitlines()


class Report:
    """The folder's files. Each record is on the disk at once."""

    def __init__(self, folder: Path, machine: Record) -> None:
        self._folder, self._machine = folder, machine
        self._records: list[Record] = [{"machine": machine}]
        self._started = time.monotonic()
        self.has_failures = False
        folder.mkdir(parents=True, exist_ok=True)
        earlier = []
        if (file := folder / "results.jsonl").exists():
            earlier = [json.loads(line) for line in file.read_text().splitlines()]
        if earlier[:1] == self._records:
            self._records = earlier
        else:  # results of two machines or versions must not be compared
            (folder / "log.txt").write_text("")
        self._write()

    def forget(self, *keys: str) -> None:
        """Drop the records that have any of these keys."""
        self._records = [record for record in self._records if not record.keys() & keys]

    def add_test(self, record: Record) -> None:
        if output := record.pop("output", None):
            self.log(record["test"], output)
        self._add(record)

    def add_case(self, case: Case, result: Record) -> None:
        gpu = gpu_of(self._machine)
        if gpu and case.is_ours and result["outcome"] == "timed" and not self._machine["is_null"]:
            result["estimated_tokens_per_s"] = round(estimated_speed(case, gpu))
        self._add({"case": str(case)} | result)

    def log(self, title: object, text: str) -> None:
        with (self._folder / "log.txt").open("a") as file:
            file.write(redacted(f"===== {title}\n{text[-20_000:]}\n"))

    def _add(self, record: Record) -> None:
        for key in record.keys() & {"error", "case"}:
            if key == "error" or "/" in record[key]:  # an override may be a path
                record[key] = redacted(record[key])
        self._records.append(record)
        self._write()
        if "outcome" in record:
            self.has_failures |= record["outcome"] == "failed"
            speed = f"{record['tokens_per_s']:,} tokens/s" if "tokens_per_s" in record else ""
            subject = record.get("case") or record["test"].rpartition("::")[2]
            clock = f"{time.monotonic() - self._started:4.0f} s"
            print(clock, record["outcome"], subject, speed, flush=True)

    def _write(self) -> None:
        texts = {
            "results.jsonl": "".join(json.dumps(record) + "\n" for record in self._records),
            "report.md": report_page.page(self._records),
            "profiles.txt": report_page.profiles(self._records),
        }
        for name, text in texts.items():
            partial = self._folder / f".{name}"
            partial.write_text(text)
            partial.replace(self._folder / name)


def worker_environment() -> dict[str, str]:
    """The compiler's cache is kept apart from that of real runs, since the kernel check stores its
    timings there, and those taken among other processes would mislead `train.kernels=auto`."""
    cache = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or user_cache_folder())
    paths = [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "gpu-report"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }


def examine_machine(environment: dict[str, str]) -> Record:
    """Ask in another process, so that this one holds no GPU memory."""
    script = Path(__file__).with_name("machine.py")
    done = subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout.splitlines()[-1])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="[tests|speed] CASE", help="default: both, and the usual cases")
    add("--to", type=Path, default=Path("gpu-report"), metavar="DIR", help="default: gpu-report")
    add("--seconds", type=float, default=570, metavar="N", help="for each part; default: 570")
    add("-k", default="", metavar="EXPRESSION", help="which tests to run, as for pytest")
    add("--at-once", type=int, metavar="N", help="the most processes; default: by the cores")
    add("--shrink", action="store_true", help="tiny models in the speed part, to try the script")
    args = parser.parse_intermixed_args()
    if args.at_once is not None and args.at_once < 1:
        parser.error("--at-once must be 1 or more")
    names = [word for word in args.words if word not in PARTS]
    args.parts = [part for part in PARTS if part in args.words]
    if not args.parts:
        implied = ["tests"] * bool(args.k) + ["speed"] * bool(names)
        args.parts = implied or list(PARTS)
    if names and "speed" not in args.parts:
        parser.error(f"'{names[0]}' is no part. Cases are for `speed`; choose tests with -k.")
    usual = [Case.parse(text, args.shrink) for text in USUAL_CASES]
    cases = []
    for name in names:
        try:
            if name in WORKLOADS:
                cases += [case for case in usual if case.workload == name]
            else:
                cases.append(Case.parse(name, args.shrink))
        except ValueError as error:
            parser.error(str(error))
    args.cases, args.names_cases = list(dict.fromkeys(cases or usual)), bool(names)
    return args


def main() -> None:
    started = time.monotonic()
    args, environment = parse_arguments(), worker_environment()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are ended too
    machine = examine_machine(environment) | {"is_shrunk": args.shrink}
    room = machine.pop("free_gib") - SPARE_GIB
    report = Report(args.to, machine)
    if machine["is_null"]:
        print(report_page.NOT_MEASURED.replace("**", ""))
    cores = len(os.sched_getaffinity(0))
    if "tests" in args.parts:
        if not args.k:
            report.forget("test", "collected")
        workers = args.at_once or max(min(cores, int(room // TEST_GIB)), 1)
        seconds = args.seconds - (time.monotonic() - started)
        report.log(
            "pytest", run_tests(ROOT, environment, workers, seconds, args.k, report.add_test)
        )
        started = time.monotonic()
    if "speed" in args.parts:
        if not args.names_cases:
            report.forget("case")
        cases = []
        for case in args.cases:
            needs_engine = case.trainer == "megatron" or case.kernels in ("te", "mixed")
            if needs_engine and not machine["has_engine"]:
                report.add_case(case, {"outcome": "skipped"})
            else:
                cases.append(case)
        race = Race(room, args.at_once or min(cores, 14), environment, report.add_case, report.log)
        race.run(cases, args.seconds - (time.monotonic() - started))
    print(f"The report is {args.to / 'report.md'}")
    sys.exit(report.has_failures)


if __name__ == "__main__":
    main()
