"""An estimate of the GPU time of a benchmark case's step, made on the null GPU.

    tests/null_gpu/run .venv/bin/python benchmarks/roofline.py gpt:megalm [key=value ...]

It records each kernel of one steady step, without CUDA graphs, and prices it by `prices.py`. It
prints the time by kind, the costliest kernels with their callers, and a JSON line. There,
`floor_ms` is the needed FLOPs at the top bf16 rate, and `unpriced` counts the launches whose time
is missing: Transformer Engine's, and Triton kernels that multiply and have no price.

The prices are an H200's. In the environment, GPU=h100 takes an H100's, TOP=40 lists more kernels,
and KERNELS=FILE writes them all as JSON lines. The host's time and collectives are not counted.
Versions of torch choose different attention kernels, so compare cases only within one version.
"""

import ctypes
import json
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import prices
import stepping
import torch
from cases import Case
from prices import Kernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton import JITFunction

WARM_UP_STEPS = 3
BACKWARD_ENTRIES = "_engine_run_backward", "custom_backward"  # torch's and Megatron's
MODEL_PACKAGES = {"megalm", "megatron", "transformers"}


def driver_launches() -> int:
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "null_launches").value


def caller() -> str:
    """Return the innermost line of a model or an optimizer, or else autograd's node."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) and frame.f_code.co_name not in BACKWARD_ENTRIES:
        path = Path(frame.f_code.co_filename)
        if MODEL_PACKAGES & set(path.parts) and not {"kernels", "benchmarks"} & set(path.parts):
            return f"{path.name}:{frame.f_lineno} {frame.f_code.co_name}"
    node = torch._C._current_autograd_node()
    return node.name() if node else ""


class Recorder(TorchDispatchMode):
    """Prices each operator that makes the driver launch something, and each Triton kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self._watch(CachingAutotuner, lambda kernel: (kernel.fn, kernel.triton_meta["signature"]))
        self._watch(JITFunction, lambda kernel: (kernel, kernel.arg_names))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would run eagerly

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        launches_before, priced_before, kwargs = driver_launches(), len(self.kernels), kwargs or {}
        result = operator(*args, **kwargs)
        launches = driver_launches() - launches_before
        has_own_triton_kernels = len(self.kernels) > priced_before  # as a custom operator may
        if launches and not has_own_triton_kernels:
            names = (argument.name for argument in operator._schema.arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            self._add(prices.price_operator(operator, given, result), launches)
        return result

    def _watch(self, launcher: Any, describe: Callable[[Any], tuple[Any, Iterable[str]]]) -> None:
        """`describe` gives a launcher's Triton function and the names of its arguments."""
        launch = launcher.run

        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            result = launch(kernel, *args, **kwargs)
            if not kwargs.get("warmup"):  # which only compiles
                function, names = describe(kernel)
                given = dict(zip(names, args, strict=False)) | kwargs
                self._add(prices.price_triton(function.__name__, function.src, given), 1)
            return result

        launcher.run = run

    def _add(self, kernel: Kernel, launches: int) -> None:
        kernel.launches, kernel.caller = launches, caller()
        kernel.seconds += prices.LAUNCH * launches
        self.kernels.append(kernel)


def seconds_of(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def print_table(kernels: list[Kernel], label_of: Callable[[Kernel], str], most: int = 0) -> None:
    """With `most`, print only so many rows, each with the shapes of its costliest call."""
    groups = defaultdict(list)
    for kernel in kernels:
        groups[label_of(kernel)].append(kernel)
    labels = sorted(groups, key=lambda label: seconds_of(groups[label]), reverse=True)
    print(f"\n{'ms':>7} {'share':>6} {'calls':>6} {'TFLOP':>7} {'GB':>7}")
    for label in labels[: most or None]:
        group = groups[label]
        seconds = seconds_of(group)
        tflops = sum(kernel.flops for kernel in group) / 1e12
        gbytes = sum(kernel.traffic for kernel in group) / 1e9
        row = f"{1e3 * seconds:7.1f} {seconds / seconds_of(kernels):6.1%} {len(group):6}"
        row += f" {tflops:7.1f} {gbytes:7.1f}  {label}"
        if most:
            row += f" | {max(group, key=lambda kernel: kernel.seconds).shapes}"
        print(row)


class Roofline(stepping.Observer):
    """Records and prints the step after the warm-up."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._launches: list[int] = []  # of each step

    def imported(self) -> None:
        if self._case.is_ours:
            _note_segment_lengths()

    def step(self, run: Callable[[], float], tokens: int) -> None:
        if len(self._launches) < WARM_UP_STEPS:
            self._count_launches(run)
            return
        with Recorder() as recorder:
            self._count_launches(run)
        kernels, most = recorder.kernels, int(os.environ.get("TOP", 10))
        print_table(kernels, lambda kernel: kernel.kind)
        print_table(kernels, lambda kernel: f"{kernel.caller} | {kernel.name[:60]}", most)
        if file := os.environ.get("KERNELS"):
            Path(file).write_text("".join(json.dumps(asdict(kernel)) + "\n" for kernel in kernels))
        print(f"\n{json.dumps(self._totals(kernels, tokens))}")
        raise stepping.Finished

    def _count_launches(self, run: Callable[[], float]) -> None:
        before = driver_launches()
        run()
        self._launches.append(driver_launches() - before)

    def _totals(self, kernels: list[Kernel], tokens: int) -> dict[str, Any]:
        seconds, flops = seconds_of(kernels), sum(kernel.flops for kernel in kernels)
        priced = sum(kernel.launches for kernel in kernels if kernel.kind != "unpriced")
        return {
            "case": str(self._case),
            "gpu_ms": round(1e3 * seconds, 1),
            "tokens_per_s": round(tokens / seconds),
            "tokens": tokens,
            "floor_ms": round(1e3 * flops / prices.PRODUCT[2], 1),
            "tflops": round(flops / 1e12, 1),
            "gbytes": round(sum(kernel.traffic for kernel in kernels) / 1e9),
            "launches": self._launches[-1],
            "launches_step_before": self._launches[-2],
            "unpriced": self._launches[-1] - priced,
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
            "gpu": prices.GPU.upper(),
        }


def _note_segment_lengths() -> None:
    from megalm.kernels.band import Band
    from megalm.kernels.segments import Segments

    initialize, band = Segments.__init__, Segments.band

    def noting(segments: Segments, *args: Any, **kwargs: Any) -> None:
        initialize(segments, *args, **kwargs)
        prices.segment_lengths[segments.cu_seqlens_q.data_ptr()] = list(segments.lengths)

    def noting_band(segments: Segments, causal: bool, window: int | None) -> Band:
        found = band(segments, causal, window)
        with _disable_current_modes():
            on_host = Segments.of(segments.lengths, segments.max_seqlen_q, torch.device("cpu"))
            for tensor in (found.first_key, found.first_query):
                prices.host_bands[tensor.data_ptr()] = band(on_host, causal, window)
        return found

    Segments.__init__ = noting  # type: ignore[method-assign, assignment]
    Segments.band = noting_band  # type: ignore[method-assign, assignment]


def main() -> None:
    try:
        case = Case.parse(shlex.join(sys.argv[1:]))
    except ValueError as error:
        sys.exit(f"{error}\n\n{__doc__}")
    if not stepping.ON_NULL_GPU:
        sys.exit("This needs the null GPU: put tests/null_gpu/run before the command.")
    stepping.train(case, Roofline(case), ["train.cuda_graphs=false", "data.workers=1"])


if __name__ == "__main__":
    main()
