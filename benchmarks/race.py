"""Runs many benchmark cases in little GPU time.

Most of a case's time goes to importing and compiling, on the host. So the cases do that side by
side, each in a `race_worker.py`, and claim GPU memory only as they need it: none while they import,
a share while they compile, and all of it from their first step. When one has warmed up, the others
are paused, and it is timed and profiled alone. Its loader's queue is full by then, so a race says
nothing about waiting for data.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple

from cases import Case

WORKER = Path(__file__).with_name("race_worker.py")
COMPILING_SHARE = 0.3  # of a case's memory, for the kernel check or a peer's weights
CONTEXT_GIB = 1.0  # what a process takes beside torch's allocator
MOST_SECONDS_ALONE = 90


class Claim(NamedTuple):
    """GiB of GPU memory."""

    held: float
    most: float


@dataclass(frozen=True)
class Entry:
    case: Case
    compiling_gib: float
    gib: float
    attempt: int = 1

    @classmethod
    def of(cls, case: Case, room: float) -> "Entry":
        if case.is_ours and case.kernels == "auto":  # it times its candidates, so it runs alone
            return cls(case, room, room)
        need = case.work.gib if case.is_ours else case.work.peers[case.trainer]
        compiling, most = (min(CONTEXT_GIB + share * need, room) for share in (COMPILING_SHARE, 1))
        return cls(case, compiling, most)

    def retried(self, room: float) -> "Entry":
        """Return it with more memory: half as much again, and the next time all of the GPU."""
        gib = min(1.5 * self.gib, room) if self.attempt == 1 else room
        return replace(self, compiling_gib=gib, gib=gib, attempt=self.attempt + 1)


def all_can_finish(claims: Sequence[Claim], room: float) -> bool:
    """Return whether the cases can get all their memory in some order: the banker's algorithm."""
    free = room - sum(claim.held for claim in claims)
    for claim in sorted(claims, key=lambda claim: claim.most - claim.held):
        if claim.most - claim.held > free + 1e-6:
            return False
        free += claim.held
    return True


class Runner:
    """A worker's process, and what the race knows of it."""

    def __init__(self, entry: Entry, environment: dict[str, str]) -> None:
        self.entry, self.held_gib = entry, 0.0
        self.request: str | None = None  # the message that it awaits an answer to
        self.result: dict[str, Any] = {}
        self.is_over = False
        self.timeline: dict[str, int] = {}  # the race's second at each message and answer
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self.connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-W", "ignore", WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=environment | {"TMPDIR": self._folder.name},
                process_group=0,
            )
        self.connection.send(entry.case)

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self) -> str:
        """Kill it, which frees its memory, and return its output."""
        self.send_signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        output = self._log.read_text(errors="replace")
        self._folder.cleanup()
        return output


@dataclass
class Race:
    room: float  # GiB of GPU memory
    at_once: int  # processes
    environment: dict[str, str]
    on_result: Callable[[Case, dict[str, Any]], None]
    on_output: Callable[[Case, str], None]

    def run(self, cases: Sequence[Case], seconds: float) -> None:
        """Give each case one result, the earlier ones first as far as the memory allows."""
        self._started = time.monotonic()
        self._waiting = [Entry.of(case, self.room) for case in cases]
        self._running: list[Runner] = []
        self._alone: Runner | None = None
        self._alone_since = 0.0
        try:
            while (self._waiting or self._running) and self._clock() < seconds:
                if self._alone is None:
                    self._time_next()
                if self._alone is None:
                    self._start_more()
                    self._grant_memory()
                wait([runner.connection for runner in self._running], timeout=0.5)
                for runner in list(self._running):
                    self._attend_to(runner)
        finally:
            outputs = [runner.end() for runner in self._running]
            for runner, output in zip(self._running, outputs, strict=True):
                self.on_output(runner.entry.case, output)
                self._report(runner)
            for entry in self._waiting:
                self.on_result(entry.case, {"outcome": "not reached"})

    def _clock(self) -> float:
        return time.monotonic() - self._started

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self.at_once:
            self._running.append(Runner(self._waiting.pop(0), self.environment))

    def _grant_memory(self) -> None:
        """No case begins to compile while an earlier one waits, or large ones would wait for ever.

        A full claim that fits is always safe, as that case needs nothing more in order to end.
        """
        is_blocked = False
        for runner in self._running:
            others = [Claim(r.held_gib, r.entry.gib) for r in self._running if r is not runner]
            others = [claim for claim in others if claim.held]
            entry = runner.entry
            if runner.request == "compiled":
                wanted = entry.gib
            elif runner.request == "imported" and not is_blocked:
                wanted = entry.compiling_gib
            else:
                continue
            if all_can_finish([*others, Claim(wanted, entry.gib)], self.room):
                runner.held_gib = wanted
                self._answer(runner)
            else:
                is_blocked = True

    def _time_next(self) -> None:
        ready = [runner for runner in self._running if runner.request == "ready"]
        if not ready:
            return
        self._alone, self._alone_since = ready[0], self._clock()
        for runner in self._running:
            if runner is not self._alone:
                runner.send_signal(signal.SIGSTOP)
        self._answer(ready[0])

    def _resume_others(self, runner: Runner) -> None:
        if runner is self._alone:
            self._alone = None
            for other in self._running:
                other.send_signal(signal.SIGCONT)

    def _answer(self, runner: Runner) -> None:
        runner.timeline[f"went on from {runner.request}"] = round(self._clock())
        runner.request = None
        with suppress(OSError):  # it has died, which `_attend_to` will see
            runner.connection.send(None)

    def _attend_to(self, runner: Runner) -> None:
        has_exited = runner.process.poll() is not None
        try:
            while runner.connection.poll():
                self._receive(runner, *runner.connection.recv())
        except (EOFError, OSError):
            has_exited = True
        if runner is self._alone and self._clock() - self._alone_since > MOST_SECONDS_ALONE:
            runner.result["error"] = f"It was not done after {MOST_SECONDS_ALONE} seconds alone."
        elif not (runner.is_over or has_exited):
            return
        output = runner.end()
        self._running.remove(runner)
        self._resume_others(runner)
        self.on_output(runner.entry.case, output)
        if not runner.is_over:
            last_line = output.strip().rpartition("\n")[2][:300]
            died = f"Its process ended with status {runner.process.returncode}: {last_line}"
            runner.result.setdefault("error", died)
        lacks_memory = runner.result.pop("lacks_memory", False)
        was_alone = runner.entry.compiling_gib >= self.room
        if lacks_memory and not was_alone and "tokens_per_s" not in runner.result:
            self._waiting.insert(0, runner.entry.retried(self.room))
        else:
            self._report(runner)

    def _receive(self, runner: Runner, kind: str, payload: Any) -> None:
        runner.timeline[kind] = round(self._clock())
        runner.result |= payload or {}
        if kind in ("imported", "compiled", "ready"):
            runner.request = kind
        elif kind == "profiled":
            self._resume_others(runner)
        elif kind in ("kernels", "failed"):
            runner.is_over = True

    def _report(self, runner: Runner) -> None:
        if "tokens_per_s" in runner.result:
            outcome = "timed"
        else:
            outcome = "failed" if "error" in runner.result else "not reached"
        course = {"attempts": runner.entry.attempt, "timeline": runner.timeline}
        self.on_result(runner.entry.case, {"outcome": outcome} | runner.result | course)
