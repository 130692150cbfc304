"""A CUDA graph's behaviour on a CPU: a replay repeats the recorded operators on the same tensors,
and runs none of the Python around them."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalm.backends import attention
from megalm.training import graphs

aten = torch.ops.aten
HOST_READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal)


class HostCopies(TorchFunctionMode):
    """On a CPU these reach no operator."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("tolist", "cpu", "numpy")
        return function(*args, **(kwargs or {}))


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket not in (*HOST_READS, aten.lift_fresh), operator
        if operator._schema.is_mutable:
            changed = (kwargs or {}).get("out", args[0])
            self.overwritten.append((changed, changed.clone()))
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operator, args, kwargs, result in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if old is not None:
                    old.data.copy_(new)


@contextmanager
def record(graph, *_, **__):
    """Recording changes nothing."""
    with graph, HostCopies() as copies:
        yield
    assert not copies.count
    for tensor, before in reversed(graph.overwritten):
        tensor.data.copy_(before)


def flash_attention(q, k, v, segments, causal, window, dropout, scale):
    """Like the real one, it knows the rows only from the device's copy of their ends."""
    at = torch.arange(len(q))
    row, back = torch.searchsorted(segments.cu_seqlens_q, at, right=True), at[:, None] - at
    visible = (row[:, None] == row) & ((back >= 0) | (not causal)) & (back < (window or len(q)))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, visible, dropout, scale=scale, enable_gqa=True)[0].transpose(0, 1)


@contextmanager
def graphs_on_cpu():
    stream = SimpleNamespace(wait_stream=lambda _: None)
    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        graph=record,
        graph_pool_handle=object,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=nullcontext,
    )
    with (
        patch.multiple(graphs, torch=SimpleNamespace(cuda=cuda), flash_takes=lambda *_: True),
        patch.multiple(attention, flash_attention=flash_attention, flash_takes=lambda *_: True),
        torch.compiler.set_stance("force_eager"),
    ):
        yield
