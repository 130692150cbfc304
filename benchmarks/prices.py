"""What each kind of GPU kernel is estimated to cost, for `roofline.py`.

A kernel takes the longer of its arithmetic and its memory traffic. Nothing here knows of caches,
occupancy, clocks under load, or the arithmetic of elementwise kernels. To price a Triton kernel by
more than its tensors' bytes, add it to `TRITON_PRICES` at the end.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# In bytes, FLOPs and seconds. Change one only from a measurement. Their sources:
#   [1] measured on both cards: a large copy, and a bf16 product of 8192^3
#   [2] TileLang's published products of 8192 x 8192 x K on an H800. For K from 256 to 4096 they
#       take about their FLOPs at the top rate plus the time to store the result.
#   [3] torchao's float8 roofline
#   [4] fitted to the H100 charts of the FlashAttention-3 paper, for lengths of 512 to 16k. They
#       are met within 9%, but the causal forward pass comes out 4% to 19% too fast.
#   [5] flash-attention's pull requests 2439 and 2597, on other cards: 12% to 40%
#   [6] a judgement; fp32 is three quarters of the datasheet's rate
GPU = os.environ.get("GPU", "h200")
#   [7] fitted to its kernels' times on an H200, for molecules, BERT's 512 tokens and a window
COPY = {"h200": 4.3e12, "h100": 3.0e12}[GPU]  # [1]
STREAM = 0.9 * COPY  # Triton's kernels, and ATen's on dense tensors of one type [6]
UNEVEN = 2.0e12  # ATen's other kernels: strides, mixed types, reductions, indices [6]
PRODUCT = {1: 1540e12, 2: 790e12, 4: 50e12}  # by the bytes of an element [2], [1], [6]
LAUNCH = 2e-6  # [3]
ATTENTION = {  # forward and backward, by backend and channels [4]; "efficient" is [6]
    "cudnn": {64: (410e12, 440e12), 128: (605e12, 520e12)},
    "flash": {64: (330e12, 303e12), 128: (372e12, 332e12)},
    "efficient": {64: (165e12, 150e12), 128: (185e12, 165e12)},
}
BANDED = 330e12, 430e12  # our own attention, forward and backward [7]
TILE = 128  # attention works on whole tiles of so many queries and keys
TILE_START = 100, 290  # what a tile of queries costs beyond its keys, in keys; both passes [4]
DROPOUT, MASK = 1.3, 1.3  # factors on attention's time [5], [6]

# ATen's operators, by their names.
PRODUCTS = re.compile(r"_?(scaled_)?(grouped_)?(add|badd)?b?mm(_v2|_activation)?_?")
OVERWRITES = re.compile(r"(_foreach_)?(copy|fill|zero|bernoulli|normal|uniform|random)_")
SHAPED_BY_FIRST = re.compile(r"new_.*|.*_like|nll_loss_.*")  # they read little or none of it
GATHERS = re.compile(r"embedding|index|index_select|gather")
SCATTERS = re.compile(r"_?(index_(add|put|put_impl|copy)|scatter(_add|_reduce)?)_")
LISTWISE = re.compile(r"_(foreach|fused_adam|amp_foreach).*|cat")

UNLIMITED = 2**30  # as one side of an attention window
Arguments = dict[str, Any]  # of one call, by name

# The null GPU holds no values, so the lengths of packed segments are noted as they are uploaded.
# The key is the address of their running sums on the device.
segment_lengths: dict[int, list[int]] = {}
host_bands: dict[int, Any] = {}  # a copy of each `Band` of segments, by its tensors' addresses


@dataclass
class Kernel:
    kind: str
    name: str
    shapes: str
    traffic: float  # bytes
    seconds: float
    flops: float = 0  # without scores that are recomputed, in the future or outside a window
    launches: int = 0
    caller: str = ""


class Scores(NamedTuple):
    """Of one attention head."""

    needed: int
    visited: int  # in the tiles that hold a needed one
    rows: int  # queries, filled up to whole tiles


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def bytes_of(values: Any) -> int:
    """Return the size of the tensors among the values. A broadcast dimension counts once."""
    return sum(
        x.itemsize * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors_in(values)
    )


def shapes_of(values: Any) -> str:
    """Describe the three largest tensors."""
    largest = sorted(tensors_in(values), key=bytes_of, reverse=True)[:3]
    return " ".join(f"{_type_of(x)}{list(x.shape)}".replace(" ", "") for x in largest)


def _type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def price_operator(operator: Any, given: Arguments, result: Any) -> Kernel:
    name = operator.overloadpacket.__name__
    if PRODUCTS.fullmatch(name):
        return _product(name, given, result)
    if "attention" in name and any(backend in name for backend in ATTENTION):
        return _attention(name, given, result)
    return _memory_bound(operator, given, result)


def _product(name: str, given: Arguments, result: Tensor) -> Kernel:
    operands = [given[key] for key in ("self", "mat1", "batch1", "mat2", "batch2") if key in given]
    *added, left, right = operands
    if given.get("beta") == 0:
        added = []
    flops = 2 * left.numel() * right.shape[-1]
    if "grouped" in name and (left.ndim, right.ndim) == (3, 2):
        flops //= len(left)  # each of the left matrices meets only its own columns
    stored = bytes_of([added, result])
    traffic = stored + bytes_of([left, right])
    seconds = max(flops / PRODUCT[left.itemsize] + stored / COPY, traffic / STREAM)
    shapes = f"{shapes_of(left)} @ {list(right.shape)} -> {_type_of(result)}"
    return Kernel("product", name, shapes, traffic, seconds, flops)


def count_scores(
    sizes: Iterable[tuple[int, int]],
    before: int = UNLIMITED,
    after: int = UNLIMITED,
    tile: int = TILE,
) -> Scores:
    """`sizes` has each sequence's queries and keys. A query sees so many keys on either side."""
    needed = visited = rows = 0
    for (queries, keys), sequences in Counter(sizes).items():
        places = np.arange(queries)
        first_key, end_key = np.maximum(places - before, 0), np.minimum(places + after + 1, keys)
        first_query = places[::tile]
        last_query = np.minimum(first_query + tile, queries) - 1
        key_tiles = -(-end_key[last_query] // tile) - first_key[first_query] // tile
        needed += sequences * int((end_key - first_key).sum())
        visited += sequences * int(key_tiles.sum()) * tile**2
        rows += sequences * len(first_query) * tile
    return Scores(needed, visited, rows)


def packed_sizes(running_sums: Tensor) -> list[tuple[int, int]]:
    """Return the queries and keys of each segment, for `count_scores`."""
    if running_sums.data_ptr() not in segment_lengths:
        raise LookupError("Attention got segments that are not the cu_seqlens_q of a `Segments`.")
    return [(length, length) for length in segment_lengths[running_sums.data_ptr()] if length]


def _attention(name: str, given: Arguments, result: Any) -> Kernel:
    query, key, is_backward = given["query"], given["key"], "backward" in name
    if query.ndim == 3:  # [tokens, heads, channels], for FlashAttention and cuDNN alike
        heads, sizes = query.shape[1], packed_sizes(given["cum_seq_q"])
    else:
        length_at, heads_at = (2, 1) if "dot_product" in name or "cudnn" in name else (1, 2)
        heads = query.shape[heads_at]
        sizes = [(query.shape[length_at], key.shape[length_at])] * len(query)
    sides = given.get("window_size_left"), given.get("window_size_right")
    before, after = (UNLIMITED if side is None or side < 0 else side for side in sides)
    if given.get("is_causal"):
        after = 0
    scores = count_scores(sizes, before, after)

    backend, channels = next(known for known in ATTENTION if known in name), query.shape[-1]
    rate = ATTENTION[backend][64 if channels <= 64 else 128][is_backward]
    flops_per_score = (10 if is_backward else 4) * heads * channels  # with the recomputed ones
    seconds = flops_per_score * (scores.visited + scores.rows * TILE_START[is_backward]) / rate
    has_dropout, has_mask = bool(given.get("dropout_p")), given.get("attn_bias") is not None
    seconds *= DROPOUT**has_dropout * MASK**has_mask
    traffic = bytes_of([given, result])
    notes = {
        "causal": after == 0,
        f"window {before + 1}": before < UNLIMITED,
        "dropout": has_dropout,
        "mask": has_mask,
    }
    shapes = " ".join([shapes_of(query), *(note for note, holds in notes.items() if holds)])
    label = f"{backend} {'backward' if is_backward else 'forward'}"
    flops = (8 if is_backward else 4) * heads * channels * scores.needed
    return Kernel("attention", label, shapes, traffic, max(seconds, traffic / STREAM), flops)


def _memory_bound(operator: Any, given: Arguments, result: Any) -> Kernel:
    name, arguments = operator.overloadpacket.__name__, operator._schema.arguments
    changed = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    read = {a.name: bytes_of(given.get(a.name)) for a in arguments if not a.is_out}
    # Fused Adam declares that it writes the gradients, but does so only to unscale them.
    written = bytes_of([given.get(key) for key in changed if key != "grads"] if changed else result)
    first = next(iter(read))
    if OVERWRITES.fullmatch(name) or SHAPED_BY_FIRST.fullmatch(name):
        read["self"] = 0
    elif GATHERS.fullmatch(name):
        read[first] = min(read[first], written)
    elif name.startswith("_embedding_bag"):
        read[first] = min(read[first], given["indices"].numel() * bytes_of(given[first][0]))
    elif SCATTERS.fullmatch(name):
        read[first] = written = max(size for key, size in read.items() if key != first)
    traffic = sum(read.values()) + written

    large = [x for x in tensors_in([given, result]) if x.numel() > 1]
    has_one_layout = len({(x.shape, x.stride()) for x in large}) <= 1
    is_dense = all(torch.ops.aten.is_non_overlapping_and_dense(x) for x in large)
    has_one_type = len({x.dtype for x in large if x.is_floating_point()}) <= 1
    is_elementwise = (
        torch.Tag.pointwise in operator.tags or OVERWRITES.fullmatch(name) or "dropout" in name
    )
    is_even = has_one_layout and is_dense and has_one_type and is_elementwise
    rate = STREAM if is_even or LISTWISE.fullmatch(name) else UNEVEN
    return Kernel("aten", name, shapes_of([given, result]), traffic, traffic / rate)


class TritonPrice(NamedTuple):
    flops: float = 0  # that the result needs
    arithmetic_seconds: float = 0  # of all that it computes, padding and recomputation included
    traffic: float | None = None  # bytes; by default as `triton_traffic` counts them
    kind: str = "triton"  # or "attention" or "product", for the table by kind


def price_triton(name: str, source: str, given: Arguments) -> Kernel:
    """One that multiplies matrices and is not in `TRITON_PRICES` is of the kind `unpriced`."""
    if name in TRITON_PRICES:
        price = TRITON_PRICES[name](given)
    else:
        price = TritonPrice(kind="unpriced" if "tl.dot" in source else "triton")
    traffic = triton_traffic(source, given) if price.traffic is None else price.traffic
    seconds = max(price.arithmetic_seconds, traffic / STREAM)
    return Kernel(price.kind, name, shapes_of(given), traffic, seconds, price.flops)


def triton_traffic(source: str, given: Arguments) -> float:
    """A tensor counts once if it is read and once if it is written, and an atomic sum every time.

    Inductor's kernels touch at most one element for each access and point of their range. A tensor
    whose accesses the source does not show, such as one that a helper loads, counts once.
    """
    ranges = [value for key, value in given.items() if re.fullmatch(r"\w+numel", key)]
    points, traffic = math.prod(ranges), 0.0
    for key, tensor in given.items():
        if not isinstance(tensor, Tensor):
            traffic += bytes_of(tensor)  # a tuple may hold some
            continue
        loads, stores, sums = (
            len(re.findall(rf"tl\.{verb}\(\s*{key}\b", source))
            for verb in ("load", "store", r"atomic_\w+")
        )
        size = bytes_of(tensor)
        if ranges and loads + stores + sums:
            traffic += sum(min(size, count * points * tensor.itemsize) for count in (loads, stores))
            traffic += 2 * sums * points * tensor.itemsize
        else:
            traffic += size * max(bool(loads) + bool(stores) + 2 * bool(sums), 1)
    return traffic


def _banded_attention(products: int, needed_products: int, given: Arguments) -> TritonPrice:
    """Price one of the three kernels of our attention, by the tiles that it visits."""
    by_keys = "first_query" in given
    tile, step = given["QUERIES"], given["KEYS"]
    if by_keys:
        tile, step = step, tile
    firsts, ends = _ranges(given, "query" if by_keys else "key")
    starts = np.arange(0, len(firsts), tile)
    span_starts, span_ends = firsts[starts], ends[np.minimum(starts + tile, len(ends)) - 1]
    has_dropout = given["keep"] is not None
    if has_dropout and not by_keys:
        span_starts = span_starts // 32 * 32
    steps = -(-(span_ends - span_starts) // step)
    scores = tile * (step * int(steps.sum()) + len(starts) * TILE_START[0])

    _, heads, channels = given["q"][0].shape
    rate = BANDED[products > 2]
    flops_per_product = 2 * heads * channels
    seconds = products * flops_per_product * scores / rate * DROPOUT**has_dropout
    flops = needed_products * flops_per_product * int((ends - firsts).sum())
    return TritonPrice(flops, seconds, bytes_of(given), "attention")


def _ranges(given: Arguments, other: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the range of keys that each query sees, or the other way round."""
    if given["queries"] == given["keys"]:
        band = host_bands[given[f"first_{other}"].data_ptr()]
        return getattr(band, f"first_{other}").numpy(), getattr(band, f"end_{other}").numpy()
    # BLT's cross-attention, whose patches are taken to be of one length.
    rows, others = given["queries"], given["keys"]
    if other == "query":
        rows, others = others, rows
    firsts = np.arange(rows) * others // rows
    return firsts, firsts + -(-others // rows)


def _operand(given: Arguments) -> TritonPrice:
    """The second launch for fp8 is priced as if every guess of the factor had been right."""
    return TritonPrice(traffic=0 if given["IS_SECOND"] else bytes_of(given))


def _cross_entropy(given: Arguments) -> TritonPrice:
    """It reads the logits, and writes them too if it gives their gradient."""
    return TritonPrice(traffic=bytes_of(given["logits"]) * (1 + (given["is_scored"] is not None)))


def _dropout_mask(name: str, given: Arguments) -> TritonPrice:
    """Its arithmetic is about 190 instructions a word, at the rate of fp32's multiply-adds."""
    return TritonPrice(arithmetic_seconds=2 * 190 * given[name].numel() / PRODUCT[4])


# By the name of the `@triton.jit` function. Each gets the arguments of one launch.
TRITON_PRICES: dict[str, Callable[[Arguments], TritonPrice]] = {
    "_attention_forward": partial(_banded_attention, 2, 2),
    "_attention_backward_queries": partial(_banded_attention, 3, 1),
    "_attention_backward_keys": partial(_banded_attention, 4, 3),
    "_write_operand": _operand,
    "_cross_entropy": _cross_entropy,
    "_draw_mask": partial(_dropout_mask, "mask"),
    "_draw_band_mask": partial(_dropout_mask, "keep"),
}
