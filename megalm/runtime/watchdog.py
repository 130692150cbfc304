"""Ending a job in which a rank is dead or stuck, with that rank's name.

Each rank posts its state to the store once a second, and listens to the next rank's. Time is
counted in these beats, so a job that the scheduler suspends as a whole is not taken for stuck.
"""

import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from megalm.errors import TrainingError, UserError
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import gpu_is_busy
from megalm.runtime.meeting import named, new_store
from megalm.runtime.sentinel import Sentinel

_BEAT = 1.0  # seconds
_GRACE = 3  # beats, in which a verdict reaches every rank
_COMPILERS = ("torch/_dynamo/convert_frame", "triton/compiler/", "triton/runtime/autotuner")
_WAITERS = ("torch/distributed/", "torch/cuda/")  # graphs have a stream that is not asked
_NO_STORE = "Rank 0 is dead, or its node cannot be reached."


@dataclass(frozen=True)
class _State:
    beat: int = 0
    idle: int = 0  # beats
    ticks: int = 0
    place: str = ""
    waits: bool = False  # for other ranks


class Watchdog:
    def __init__(self, coordinator: Coordinator, minutes: float | None) -> None:
        self._store = new_store()
        self._rank, self._size = coordinator.rank, coordinator.size
        self._main = threading.get_ident()
        self._limit = 60 * minutes / _BEAT if minutes else math.inf
        self._span = f"for {minutes or 0:g} minutes (run.timeout_minutes)"
        self._ticks = self._excuses = self._unanswered = 0
        self._verdict: tuple[int, str] | None = None  # the exit status, and why
        self._joined: int | None = None
        self._over = threading.Event()
        self._sentinel: Sentinel | None = None
        coordinator.each(lambda: self._post(_State()))

    def tick(self) -> None:
        """Every rank ticks at the same points, so the one that is behind has the fewest ticks."""
        self._ticks += 1

    @contextmanager
    def excused(self) -> Iterator[None]:
        """For work that may take any time. A dead rank is still noticed."""
        self._excuses += 1
        try:
            with self._sentinel.paused() if self._sentinel else nullcontext():
                yield
        finally:
            self._excuses -= 1

    def join(self, thread: threading.Thread) -> None:
        """Meanwhile, this rank's place is that thread's."""
        self._joined = thread.ident
        thread.join()
        self._joined = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._limit < math.inf:  # last, after the threads have had their chance to say more
            message = (
                f"megalm: error: Rank {self._rank} is frozen: none of its threads has run "
                f"{self._span}. Its GPU may have stalled."
            )
            self._sentinel = Sentinel(self._limit + 3 * _GRACE, _BEAT, message)
        for work in (self._beat, self._enforce):
            threading.Thread(target=work, daemon=True).start()
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError) and (cause := self._lost_peer()):
                raise TrainingError(cause) from None
            with suppress(RuntimeError):
                status = 2 if isinstance(error, UserError) else 1
                self._rule(f"Rank {self._rank} failed: {str(error) or repr(error)}", status)
            raise
        finally:
            self._over.set()
            if self._sentinel:
                self._sentinel.close()

    def _beat(self) -> None:
        state, heard, silence, patience = _State(), _State(), 0, self._limit
        following = (self._rank + 1) % self._size
        with suppress(RuntimeError):  # `_enforce` notices that the store is gone
            while not self._over.wait(_BEAT):
                self._post(state := self._state_after(state))
                before, (heard,) = heard, self._states([following])
                silence = silence + 1 if heard == before else 0
                if silence > self._limit:
                    self._rule(f"Rank {following} is dead or frozen: no sign of life {self._span}.")
                elif state.idle <= self._limit:
                    patience = self._limit
                elif state.idle > patience:
                    patience = state.idle + self._beats_left()
                self._read_verdict()
                self._unanswered = 0

    def _enforce(self) -> None:
        """Nothing but leaving the process ends a wait in a collective."""
        while not self._over.wait(_BEAT) and not self._verdict:
            if self._sentinel:
                self._sentinel.beat()
            self._unanswered += 1
            if self._unanswered > self._limit + _GRACE:
                self._verdict = 1, _NO_STORE
        if self._verdict and not self._over.wait(_GRACE * _BEAT):
            os.write(2, f"megalm: error: {self._verdict[1]}\n".encode(errors="replace"))
            os._exit(self._verdict[0])

    def _state_after(self, last: _State) -> _State:
        idle = 0 if self._ticks != last.ticks or self._excuses else last.idle + 1
        state = _State(last.beat + 1, idle, self._ticks)
        if idle <= self._limit / 2:  # a running thread's frames are best left alone
            return state
        frame = sys._current_frames().get(self._joined or self._main)
        if not (stack := traceback.extract_stack(frame) if frame else None):
            return state
        if any(mark in call.filename for call in stack for mark in _COMPILERS):
            return replace(state, idle=0)
        inner = stack[-1]
        waits = any(mark in inner.filename for mark in _WAITERS) or ".wait(" in (inner.line or "")
        place = f"{inner.name} ({Path(inner.filename).name}, line {inner.lineno})"
        # NCCL's calls return at once: it is a waiting rank's GPU that has unfinished work.
        return replace(state, place=place, waits=waits or gpu_is_busy())

    def _beats_left(self) -> float:
        """The job is stuck once no rank has moved for the whole timeout."""
        states = self._states(list(range(self._size)))
        if (left := self._limit - min(state.idle for state in states)) < 0:
            least = min((state.ticks, state.waits) for state in states)
            behind = [rank for rank, s in enumerate(states) if (s.ticks, s.waits) == least]
            self._rule(f"{named(behind)}: stuck in {states[behind[0]].place} {self._span}.")
        return left

    def _lost_peer(self) -> str | None:
        """A collective's error names at most an address, so see whose beats have ended."""
        if self._size == 1:
            return None
        ranks = list(range(self._size))
        try:
            before = self._states(ranks)
            time.sleep(_GRACE * _BEAT)
            pairs = zip(ranks, before, self._states(ranks), strict=True)
            if silent := [rank for rank, old, new in pairs if old == new and rank != self._rank]:
                self._rule(f"{named(silent)} died.")
                time.sleep(_BEAT)  # this rank may host the store, which the others still read
            self._read_verdict()
        except RuntimeError:
            return self._verdict[1] if self._verdict else _NO_STORE
        is_own = not self._verdict or self._verdict[1].startswith(f"Rank {self._rank} ")
        return None if is_own or not self._verdict else self._verdict[1]

    def _post(self, state: _State) -> None:
        self._store.set(str(self._rank), json.dumps(astuple(state)))

    def _states(self, ranks: list[int]) -> list[_State]:
        return [_State(*json.loads(self._store.get(str(rank)))) for rank in ranks]

    def _rule(self, why: str, status: int = 1) -> None:
        """The first verdict stands."""
        self._store.compare_set("verdict", "", json.dumps([status, why]))

    def _read_verdict(self) -> None:
        if self._store.check(["verdict"]):
            self._verdict = tuple(json.loads(self._store.get("verdict")))
