"""A micro-batch's forward and backward pass as one CUDA graph, recorded once for each shape.

A small model's kernels end sooner than Python can launch them. A replay launches all at once, and
adds to the gradient buffers as the recorded pass did.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from megalm.backends.attention import flash_takes
from megalm.config import Layout, RunConfig
from megalm.models.family import Batch
from megalm.models.packing import padded_size
from megalm.models.table import is_recordable
from megalm.runtime.devices import DTYPES

_MOST_GRAPHS = 32

Pass = Callable[[Batch, Tensor], Tensor]  # forward and backward: from the terms' weights to sums


def has_graphs(config: RunConfig, layout: Layout) -> bool:
    return config.train.cuda_graphs and not why_no_graphs(config, layout)


def why_no_graphs(config: RunConfig, layout: Layout) -> str | None:
    train = config.train
    obstacles = {
        "they need a GPU from Ampere on, 16 bits or fewer, and heads of at most 192 channels": (
            not flash_takes(DTYPES[train.precision], config.model.head_size)
        ),
        "the model is split over ranks": layout.tensor * layout.pipeline > 1,
        "they need the torch kernels": train.kernels == "te",
        "recomputation reads the random generator on the host": train.recompute != "none",
        "this family's pass depends on more than its batch's shapes": not is_recordable(config),
    }
    return next((why for why, applies in obstacles.items() if applies), None)


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    weights: Tensor
    sums: Tensor


class Graphs:
    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._recordings: dict[object, _Recording] = {}
        self._seen: set[object] = set()

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """The default stream cannot be recorded, and autograd adds to a gradient on the stream
        where DDP was built. So that, and every pass, belongs in here."""
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            yield
        outer.wait_stream(self._stream)

    def run(self, work: Pass, batch: Batch, weights: Tensor) -> Tensor:
        """A shape's first pass is an ordinary one, in which its kernels are compiled or planned."""
        arrays = batch.arrays | {"lengths": self._with_empty_rows(batch)}
        shapes = tuple(array.shape for array in arrays.values())
        if shapes not in self._recordings:
            if shapes not in self._seen or len(self._recordings) == _MOST_GRAPHS:
                self._seen.add(shapes)
                return work(batch, weights)
            padded = replace(batch, arrays=arrays, staged={})
            self._recordings[shapes] = self._record(work, padded, weights)
        recording = self._recordings[shapes]
        recording.batch.staged["lengths"].zero_()
        for name, place in recording.batch.staged.items():
            place[: len(batch.arrays[name])] = batch.tensor(name)
        recording.weights.copy_(weights)
        recording.graph.replay()
        return recording.sums.clone()  # the graphs share their memory

    def _with_empty_rows(self, batch: Batch) -> np.ndarray:
        """So that few counts of rows occur. Full rows stay so, as they have their own kernel."""
        lengths = batch.arrays["lengths"]
        if len(lengths) * self._longest == batch.size:
            return lengths
        return np.pad(lengths, (0, padded_size(len(lengths) + 1) - len(lengths)))

    def _record(self, work: Pass, batch: Batch, weights: Tensor) -> _Recording:
        places = {name: batch.tensor(name).clone() for name in batch.arrays}
        graph = torch.cuda.CUDAGraph()
        batch, weights = replace(batch, staged=places), weights.clone()
        # Other threads go on pinning batches and asking NCCL meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            sums = work(batch, weights)
        return _Recording(graph, batch, weights, sums)
