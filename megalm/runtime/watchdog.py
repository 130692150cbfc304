"""Ending a job in which a rank is dead or stuck, with a message that names that rank.

Once a second, each rank posts a heartbeat to the store and reads that of the next rank. Time is
counted in these beats, so a job that the scheduler suspends as a whole is not taken for stuck.
A heartbeat shows that the rank is alive. A tick, which the training loop gives, shows progress.
A rank that finds a fault posts a verdict. Every rank reads it, prints it and exits.
"""

import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from megalm.errors import TrainingError, UserError
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import gpu_is_busy
from megalm.runtime.rendezvous import describe_ranks, new_store
from megalm.runtime.sentinel import Sentinel

_BEAT_SECONDS = 1.0
_GRACE_BEATS = 3  # in which a verdict reaches every rank
# A thread with one of these on its stack is compiling, which may take any time.
_COMPILER_PATHS = ("torch/_dynamo/convert_frame", "triton/compiler/", "triton/runtime/autotuner")
# A thread that stands in one of these waits for other ranks. torch/cuda/ is here because CUDA
# graphs run on a stream that `gpu_is_busy` does not query.
_WAITING_PATHS = ("torch/distributed/", "torch/cuda/")
_STORE_IS_GONE = "Rank 0 is dead, or its node cannot be reached."


@dataclass(frozen=True)
class _Heartbeat:
    """The state that a rank posts about itself."""

    number: int = 0
    idle_beats: int = 0  # since its last tick
    ticks: int = 0
    location: str = ""  # the line at which it stands, once it has been idle for long
    is_waiting: bool = False  # for other ranks, and so not itself the cause


class _Verdict(NamedTuple):
    """The decision to end the job."""

    exit_status: int
    message: str


class Watchdog:
    """One rank's two threads that notice a dead or stuck rank, and then end this process."""

    def __init__(self, coordinator: Coordinator, minutes: float | None) -> None:
        """Post a first heartbeat. This is collective. `minutes` is the timeout, if any."""
        self._store = new_store()
        self._rank = coordinator.rank
        self._world_size = coordinator.size
        self._timeout_beats = 60 * minutes / _BEAT_SECONDS if minutes else math.inf
        self._timeout_text = f"for {minutes or 0:g} minutes (run.timeout_minutes)"
        self._main_thread = threading.get_ident()
        self._joined_thread: int | None = None
        self._ticks = 0
        self._pauses = 0
        self._beats_without_store = 0
        self._verdict: _Verdict | None = None
        self._has_ended = threading.Event()
        self._sentinel: Sentinel | None = None
        coordinator.run_on_every_rank(lambda: self._post(_Heartbeat()))

    def tick(self) -> None:
        """Record progress. All ranks tick at the same points, so the one behind has the fewest."""
        self._ticks += 1

    def ticking[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, with a tick before each."""
        for item in items:
            self.tick()
            yield item

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the block take any time without a tick. A dead rank is still noticed."""
        self._pauses += 1
        try:
            with self._sentinel.paused() if self._sentinel else nullcontext():
                yield
        finally:
            self._pauses -= 1

    def join(self, thread: threading.Thread) -> None:
        """Wait for `thread`. If this rank gets stuck meanwhile, report that thread's location."""
        self._joined_thread = thread.ident
        thread.join()
        self._joined_thread = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the ranks during the block, and tell the others if the block raises.

        A collective raises `RuntimeError` when a peer is gone. So if the block raises one and
        another rank has died or failed, a `TrainingError` that names that rank is raised in its
        place.
        """
        if self._timeout_beats < math.inf:
            self._sentinel = self._start_sentinel()
        threading.Thread(target=self._exchange_heartbeats, daemon=True).start()
        threading.Thread(target=self._exit_on_verdict, daemon=True).start()
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):  # as a collective raises when a peer is gone
                peer_failure = self._find_peer_failure()
                if peer_failure:
                    raise TrainingError(peer_failure) from None
            exit_status = 2 if isinstance(error, UserError) else 1
            with suppress(RuntimeError):  # the store may be gone
                message = f"Rank {self._rank} failed: {str(error) or repr(error)}"
                self._post_verdict(message, exit_status)
            raise
        finally:
            self._has_ended.set()
            if self._sentinel:
                self._sentinel.close()

    def _start_sentinel(self) -> Sentinel:
        """Start the process that kills this rank if even the watchdog's threads cannot run.

        That process waits a little longer than the threads do, since their message would say more.
        """
        message = (
            f"megalm: error: Rank {self._rank} is frozen: none of its threads has run "
            f"{self._timeout_text}. Its GPU may have stalled."
        )
        return Sentinel(self._timeout_beats + 3 * _GRACE_BEATS, _BEAT_SECONDS, message)

    def _exchange_heartbeats(self) -> None:
        """Post this rank's heartbeats, and a verdict if the next rank or the job has stopped."""
        next_rank = (self._rank + 1) % self._world_size
        heartbeat = _Heartbeat()
        neighbour_heartbeat = _Heartbeat()
        neighbour_silent_beats = 0
        # Reading every rank's heartbeat is costly, so it waits until this rank is idle for so long.
        idle_beats_before_check = self._timeout_beats

        with suppress(RuntimeError):  # `_exit_on_verdict` notices that the store is gone
            while not self._has_ended.wait(_BEAT_SECONDS):
                heartbeat = self._next_heartbeat(heartbeat)
                self._post(heartbeat)

                latest = self._read_heartbeat(next_rank)
                if latest == neighbour_heartbeat:
                    neighbour_silent_beats += 1
                else:
                    neighbour_silent_beats = 0
                neighbour_heartbeat = latest

                if neighbour_silent_beats > self._timeout_beats:
                    self._post_verdict(
                        f"Rank {next_rank} is dead or frozen: no sign of life {self._timeout_text}."
                    )
                elif heartbeat.idle_beats <= self._timeout_beats:
                    idle_beats_before_check = self._timeout_beats
                elif heartbeat.idle_beats > idle_beats_before_check:
                    beats_left = self._check_for_stuck_job()
                    idle_beats_before_check = heartbeat.idle_beats + beats_left
                self._read_verdict()
                self._beats_without_store = 0

    def _exit_on_verdict(self) -> None:
        """End the process after a verdict, since nothing else ends a wait in a collective.

        This thread never uses the store, and so notices when the other thread hangs on it.
        """
        while not self._has_ended.wait(_BEAT_SECONDS) and not self._verdict:
            if self._sentinel:
                self._sentinel.beat()
            self._beats_without_store += 1
            if self._beats_without_store > self._timeout_beats + _GRACE_BEATS:
                self._verdict = _Verdict(1, _STORE_IS_GONE)
        if self._verdict and not self._has_ended.wait(_GRACE_BEATS * _BEAT_SECONDS):
            os.write(2, f"megalm: error: {self._verdict.message}\n".encode(errors="replace"))
            os._exit(self._verdict.exit_status)

    def _next_heartbeat(self, last: _Heartbeat) -> _Heartbeat:
        """Return this rank's next heartbeat, given its last one.

        Once the rank has been idle for half the timeout, the heartbeat says where the rank stands.
        A rank that is found compiling then counts as having made progress.
        """
        has_moved = self._ticks != last.ticks or self._pauses > 0
        idle_beats = 0 if has_moved else last.idle_beats + 1
        heartbeat = _Heartbeat(last.number + 1, idle_beats, self._ticks)
        if idle_beats <= self._timeout_beats / 2:  # a running thread's frames are best left alone
            return heartbeat

        frame = sys._current_frames().get(self._joined_thread or self._main_thread)
        if frame is None:
            return heartbeat
        stack = traceback.extract_stack(frame)
        if any(path in call.filename for call in stack for path in _COMPILER_PATHS):
            return replace(heartbeat, idle_beats=0)
        call = stack[-1]
        location = f"{call.name} ({Path(call.filename).name}, line {call.lineno})"
        return replace(heartbeat, location=location, is_waiting=_waits_for_other_ranks(call))

    def _check_for_stuck_job(self) -> float:
        """Post a verdict if no rank has ticked for the whole timeout.

        The verdict names the ranks with the fewest ticks, preferring those that wait for no other.
        Return the beats until the least idle rank reaches the timeout, which is negative after a
        verdict.
        """
        heartbeats = self._read_all_heartbeats()
        beats_left = self._timeout_beats - min(heartbeat.idle_beats for heartbeat in heartbeats)
        if beats_left < 0:
            standings = [(heartbeat.ticks, heartbeat.is_waiting) for heartbeat in heartbeats]
            worst = min(standings)
            stuck_ranks = [rank for rank, standing in enumerate(standings) if standing == worst]
            location = heartbeats[stuck_ranks[0]].location
            self._post_verdict(
                f"{describe_ranks(stuck_ranks)}: stuck in {location} {self._timeout_text}."
            )
        return beats_left

    def _find_peer_failure(self) -> str | None:
        """Return a message if another rank has died or failed, or None if the fault is this one's.

        A collective's error names at most an address. So this method waits a few beats to see whose
        heartbeats have ended, and posts a verdict that names those ranks.
        """
        if self._world_size == 1:
            return None
        try:
            before = self._read_all_heartbeats()
            time.sleep(_GRACE_BEATS * _BEAT_SECONDS)
            after = self._read_all_heartbeats()
            dead_ranks = [
                rank
                for rank in range(self._world_size)
                if rank != self._rank and after[rank] == before[rank]
            ]
            if dead_ranks:
                self._post_verdict(f"{describe_ranks(dead_ranks)} died.")
                time.sleep(_BEAT_SECONDS)  # this rank may host the store that the others read
            self._read_verdict()
        except RuntimeError:
            return self._verdict.message if self._verdict else _STORE_IS_GONE
        if self._verdict is None or self._verdict.message.startswith(f"Rank {self._rank} "):
            return None
        return self._verdict.message

    def _post(self, heartbeat: _Heartbeat) -> None:
        self._store.set(str(self._rank), json.dumps(astuple(heartbeat)))

    def _read_heartbeat(self, rank: int) -> _Heartbeat:
        return _Heartbeat(*json.loads(self._store.get(str(rank))))

    def _read_all_heartbeats(self) -> list[_Heartbeat]:
        return [self._read_heartbeat(rank) for rank in range(self._world_size)]

    def _post_verdict(self, message: str, exit_status: int = 1) -> None:
        """Tell all ranks to exit, unless another verdict came first."""
        self._store.compare_set("verdict", "", json.dumps(_Verdict(exit_status, message)))

    def _read_verdict(self) -> None:
        """Copy the store's verdict, if there is one, to where `_exit_on_verdict` finds it."""
        if self._store.check(["verdict"]):
            self._verdict = _Verdict(*json.loads(self._store.get("verdict")))


def _waits_for_other_ranks(call: traceback.FrameSummary) -> bool:
    """Return whether a rank whose innermost call is `call` is waiting in a collective."""
    if any(path in call.filename for path in _WAITING_PATHS) or ".wait(" in (call.line or ""):
        return True
    return gpu_is_busy()  # NCCL's calls return at once, and leave the GPU to do the waiting
