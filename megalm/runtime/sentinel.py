"""A small process that kills its rank once none of the rank's Python threads can run.

Inductor launches kernels with the interpreter's lock held, so a stalled GPU freezes the watchdog's
threads too. `faulthandler.dump_traceback_later` needs no lock, but it goes by the clock, and would
end a job that the scheduler had only suspended. This process is suspended along with the job.

The file is also the process's program, so it imports only the standard library.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ALIVE, _PAUSE, _RESUME = b".", b"(", b")"
_SHOW_STACKS = signal.SIGRTMIN
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


class Sentinel:
    def __init__(self, beats: float, beat_seconds: float, message: str) -> None:
        """After so many beats without `beat`, it prints the message and the rank's stacks."""
        faulthandler.register(_SHOW_STACKS, file=2)
        arguments = map(str, (os.getpid(), beats, beat_seconds, message))
        # Launchers signal every process of a rank. The new one inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, *arguments], bufsize=0, stdin=subprocess.PIPE
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def beat(self) -> None:
        self._send(_ALIVE)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._send(_PAUSE)
        try:
            yield
        finally:
            self._send(_RESUME)

    def close(self) -> None:
        with self._process:
            self._process.kill()
        faulthandler.unregister(_SHOW_STACKS)

    def _send(self, sign: bytes) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # it has ended, or the pipe is closed
            self._process.stdin.write(sign)


def _watch(rank: int, beats: float, beat_seconds: float, message: str) -> None:
    silence = pauses = 0
    while os.getppid() == rank:
        if select.select([0], [], [], beat_seconds)[0]:
            if not (signs := os.read(0, 4096)):
                return
            silence, pauses = 0, pauses + signs.count(_PAUSE) - signs.count(_RESUME)
        elif not pauses and (silence := silence + 1) > beats:
            with suppress(OSError):  # the log's reader may be gone
                os.write(2, f"{message}\n".encode())
            with suppress(ProcessLookupError):
                os.kill(rank, _SHOW_STACKS)
                time.sleep(beat_seconds)
                os.kill(rank, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
