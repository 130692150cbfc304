"""Runs `pytest -m gpu` for `gpu_report.py`. This file is also the plugin that pytest loads there.

The plugin puts the most telling tests first, and writes each result at once, as time may run out.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

RESULTS = "MEGALM_TEST_RESULTS"  # the variable that names the plugin's file
LONG = ("blt_1b", "full_size", "300_steps")  # these take minutes, or much of the GPU's memory
Record = dict[str, Any]


def run_tests(
    root: Path,
    environment: dict[str, str],
    workers: int,
    seconds: float,
    selection: str,
    on_record: Callable[[Record], None],
) -> str:
    """Run the tests that `selection` names, as for pytest's -k. Return pytest's output."""
    files = [
        file
        for file in sorted((root / "tests").rglob("test_*.py"))
        if "mark.gpu" in file.read_text()  # collecting the others would take a while
    ]
    command = [sys.executable, "-m", "pytest", *map(str, files), "-m", "gpu", "-k", selection]
    command += ["-q", "--tb=short", "--continue-on-collection-errors"]
    command += ["-p", "gpu_tests", "-p", "no:cacheprovider"]
    if find_spec("xdist"):
        command += ["-n", str(workers), "--maxschedchunk=1", "--max-worker-restart=1000"]
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        results, log = Path(scratch, "results"), Path(scratch, "log")
        results.touch()
        with log.open("wb") as output, results.open() as lines:
            process = subprocess.Popen(
                command,
                cwd=root,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | {RESULTS: str(results), "TMPDIR": scratch},
                process_group=0,
            )
            try:
                text, is_running = "", True
                while is_running:
                    time.sleep(0.5)
                    is_running = process.poll() is None and time.monotonic() < deadline
                    *whole_lines, text = (text + lines.read()).split("\n")
                    for line in whole_lines:
                        on_record(json.loads(line))
                if process.returncode not in (None, 0, 1):  # 1 means that tests failed
                    error = f"pytest ended with status {process.returncode}; see log.txt."
                    on_record({"test": "pytest", "outcome": "failed", "error": error})
            finally:
                _end(process)
        return log.read_text(errors="replace")


def _end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, so that a test's launcher can end its ranks."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        time.sleep(1)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _write(record: Record) -> None:
    with Path(os.environ[RESULTS]).open("a") as file:
        file.write(json.dumps(record) + "\n")


def _is_xdist_worker() -> bool:
    return "PYTEST_XDIST_WORKER" in os.environ


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Run every test's first case before any test's second, and the long tests last."""
    seen: Counter[str] = Counter()
    places = {}
    for item in items:
        function = item.nodeid.partition("[")[0]
        turn = 0 if "multi_gpu" in function else seen[function]
        places[item.nodeid] = any(word in function for word in LONG), turn
        seen[function] += 1
    items.sort(key=lambda item: places[item.nodeid])


def pytest_collection_finish(session: Any) -> None:
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
        _write({"collected": [item.nodeid for item in session.items]})


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _write({"test": report.nodeid, "outcome": "failed", **_explanation(report)})


def pytest_runtest_logreport(report: Any) -> None:
    if _is_xdist_worker() or (report.passed and report.when != "call"):
        return
    record = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration)}
    if report.failed:
        record |= _explanation(report)
    elif report.skipped and isinstance(report.longrepr, tuple):
        record["error"] = report.longrepr[2].removeprefix("Skipped: ")
    _write(record)


def pytest_runtest_logfinish() -> None:
    """After an illegal memory access, CUDA refuses all work. xdist replaces a worker that exits."""
    import torch

    if _is_xdist_worker() and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def _explanation(report: Any) -> Record:
    crash = getattr(report.longrepr, "reprcrash", None)
    error = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
    output = f"{report.longreprtext[-6000:]}\n{report.capstdout[-2000:]}{report.capstderr[-2000:]}"
    return {"error": error[:600], "output": output}
