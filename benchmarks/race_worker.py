"""One case of `race.py`, in a process of its own. It asks the race before it takes GPU memory.

It sends pairs of a kind and a payload. The race answers those of the first three kinds, when the
case may go on.

  imported  it wants a share of its memory, to compile in
  compiled  it wants all of its memory, to warm up
  ready     it wants the GPU to itself
  timed     the figures
  profiled  the GPU is free for the others
  kernels   the costliest kernels; this is the last message
  failed    the error, and whether it was a lack of memory
"""

import re
import statistics
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import stepping
import torch
from cases import Case
from workloads import MICRO_BATCHES

WARM_UP_STEPS, MOST_WARM_UP_STEPS = 3, 16
FEWEST_TIMED, MOST_TIMED, TIMED_SECONDS = 3, 15, 2.5
KERNELS_KEPT = 40
NO_MEMORY = re.compile("out of (GPU )?memory|ALLOC_FAILED|OutOfMemory")
# A case may be paused, or wait for memory, for longer than the watchdog allows.
SETTINGS = ["data.workers=2", "run.timeout_minutes=null"]


class Contestant(stepping.Observer):
    def __init__(self, case: Case, race: Connection) -> None:
        self._case, self._race = case, race
        self._has_all_memory = False
        self._steps = 0
        self._warm_up_steps: int | None = None
        self._replays: list[int] = []  # of CUDA graphs, by the end of each step
        self._figures: dict[str, Any] = {}
        self._trainer: Any = None
        self._timed: list[tuple[float, int]] = []  # each step's seconds and tokens
        self._last_end = 0.0
        self._muon_events: list[tuple[Any, Any]] = []

    def imported(self) -> None:
        if self._case.is_ours:
            _hide_other_processes()
        elif self._case.trainer in ("compiled", "flex"):
            _before_compiled_code(self._claim_all_memory)
        self._ask("imported")
        if self._case.trainer in ("hf", "megatron"):
            self._claim_all_memory()

    def building(self, job: Any) -> None:
        _require_no_memory_shortage()  # which would have made the check refuse good kernels
        self._claim_all_memory()
        self._figures["kernel_set"] = job.kernels.label

    def built(self, trainer: Any) -> None:
        from megalm.optim.muon import Muon

        self._trainer, update = trainer, Muon.step

        def timed_update(*arguments: Any, **options: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            result = update(*arguments, **options)
            end.record()
            self._muon_events.append((start, end))
            return result

        Muon.step = timed_update  # type: ignore[method-assign]

    def step(self, run: Callable[[], float], tokens: int) -> None:
        """A timed step lasts from the end of the one before, so it includes the loop's own work."""
        if "tokens_per_s" in self._figures:
            self._profile(run)
            raise stepping.Finished
        loss = run()
        torch.cuda.synchronize()
        now, self._steps = time.perf_counter(), self._steps + 1
        if self._warm_up_steps is None and self._is_warm():
            self._warm_up_steps = self._steps
            if self._case.is_ours:
                _require_no_memory_shortage()  # which would have cost it its CUDA graphs
            self._ask("ready")
        elif self._warm_up_steps and self._steps > self._warm_up_steps + 1:
            # In the step between, the others' kernels drain.
            self._timed.append((now - self._last_end, tokens))
        self._last_end = now
        is_long_enough = sum(seconds for seconds, _ in self._timed) >= TIMED_SECONDS
        if len(self._timed) >= (FEWEST_TIMED if is_long_enough else MOST_TIMED):
            self._send_figures(loss)

    def _is_warm(self) -> bool:
        """Return whether the warm-up is over. With CUDA graphs it lasts while they are recorded."""
        graphs = self._trainer and self._trainer.graphs
        if not graphs or graphs.problem:
            return self._steps >= WARM_UP_STEPS
        self._replays.append(graphs.replays)
        if self._steps < WARM_UP_STEPS:
            return False
        only_replayed = self._replays[-1] - self._replays[-3] == 2 * MICRO_BATCHES
        return only_replayed or self._steps == MOST_WARM_UP_STEPS

    def _send_figures(self, loss: float) -> None:
        speeds = [tokens / seconds for seconds, tokens in self._timed]
        self._figures |= {
            "tokens_per_s": round(statistics.median(speeds)),
            "step_ms": [round(1000 * seconds, 1) for seconds, _ in self._timed],
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
            "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
            "loss": f"{loss:.3f}",  # as text, since JSON has no NaN
        }
        if self._trainer:
            graphs = self._trainer.graphs
            self._figures["graphs"] = bool(graphs and graphs.replays and not graphs.problem)
        if events := self._muon_events[-len(self._timed) :]:
            times = [start.elapsed_time(end) for start, end in events]
            self._figures["muon_ms"] = round(statistics.median(times), 1)
        self._race.send(("timed", self._figures))

    def _profile(self, run: Callable[[], float]) -> None:
        if stepping.ON_NULL_GPU:  # where the profiler sees nothing, and in some versions crashes
            self._race.send(("kernels", None))
            return
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
            torch.cuda.synchronize()
            self._race.send(("profiled", None))
        spent: dict[str, float] = defaultdict(float)
        calls: Counter[str] = Counter()
        for event in profile.events() or ():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                spent[event.name] += event.device_time / 1000
                calls[event.name] += 1
        costliest = sorted(spent, key=spent.__getitem__, reverse=True)[:KERNELS_KEPT]
        figures = {
            "kernel_ms": round(sum(spent.values()), 1),
            "launches": calls.total(),
            "kernels": [(name[:200], round(spent[name], 2), calls[name]) for name in costliest],
        }
        self._race.send(("kernels", figures))

    def _claim_all_memory(self) -> None:
        if not self._has_all_memory:
            self._has_all_memory = True
            torch.cuda.empty_cache()
            self._ask("compiled")

    def _ask(self, kind: str) -> None:
        self._race.send((kind, None))
        self._race.recv()


def _before_compiled_code(callback: Callable[[], None]) -> None:
    """Call back whenever Inductor's code is about to run. Until the first time, a peer holds only
    its weights. Its backward pass is compiled by then too, and not on first use."""
    import torch._functorch.config
    from torch._inductor.output_code import CompiledFxGraph

    torch._functorch.config.force_non_lazy_backward_lowering = True
    run = CompiledFxGraph.__call__

    def call(graph: Any, inputs: Any) -> Any:
        callback()
        return run(graph, inputs)

    CompiledFxGraph.__call__ = call  # type: ignore[method-assign, assignment]


def _hide_other_processes() -> None:
    """Count their memory as free, since megalm records no CUDA graphs on a GPU that looks full."""
    real = torch.cuda.mem_get_info

    def as_if_alone(device: Any = None) -> tuple[int, int]:
        _, total = real(device)
        return total - torch.cuda.memory_reserved(device), total

    torch.cuda.mem_get_info = as_if_alone


def _ran_out_of_memory() -> bool:
    return bool(torch.cuda.memory_stats().get("num_ooms"))


def _require_no_memory_shortage() -> None:
    if _ran_out_of_memory():
        raise torch.OutOfMemoryError("It ran out of memory, and went on by a slower path.")


def main() -> None:
    race = Connection(int(sys.argv[1]))
    case = race.recv()
    try:
        stepping.train(case, Contestant(case, race), SETTINGS)
    except Exception as error:
        traceback.print_exc()
        lacks_memory = _ran_out_of_memory() or bool(NO_MEMORY.search(traceback.format_exc()))
        summary = f"{type(error).__name__}: {str(error).strip()}"
        race.send(("failed", {"error": summary[:600], "lacks_memory": lacks_memory}))


if __name__ == "__main__":
    main()
