"""A micro-batch as one row: the samples end to end, then filler up to one of a few sizes."""

from collections.abc import Iterable, Sequence

import numpy as np

from megalm.config import RunConfig

_ALIGNMENT = 8  # rows on each tensor rank; matrix kernels are slow on other multiples


def padded_size(count: int, tensor: int = 1) -> int:
    """One of 16 sizes for each doubling, so that allocators and kernel caches see few shapes."""
    unit = _ALIGNMENT * tensor
    unit <<= max((count // unit).bit_length() - 5, 0)
    return max(-(-count // unit), 1) * unit


def common_size(counts: Iterable[int], config: RunConfig) -> int:
    """A size for all of a step's micro-batches. Full ones get no more filler than they must."""
    tensor = config.parallel.tensor
    capacity, unit = config.train.micro_batch_size * config.data.seq_length, _ALIGNMENT * tensor
    return min(padded_size(max(counts), tensor), -(-capacity // unit) * unit)


def pack(parts: Sequence[np.ndarray], size: int, filler: int = 0) -> np.ndarray:
    spare = np.full(size - sum(map(len, parts)), filler)
    return np.concatenate([*parts, spare], dtype=np.int32)


def with_filler(lengths: Sequence[int], size: int, longest: int) -> np.ndarray:
    """The filler forms segments of its own, so real tokens never attend to it."""
    whole, rest = divmod(size - sum(lengths), longest)
    return np.array([*lengths, *[longest] * whole, *[rest] * bool(rest)], dtype=np.int32)


def segments_and_positions(
    lengths: Sequence[int], size: int, longest: int
) -> dict[str, np.ndarray]:
    filled = with_filler(lengths, size, longest)
    starts = np.cumsum(filled, dtype=np.int32) - filled
    return {"lengths": filled, "positions": np.arange(size, dtype=np.int32) - starts.repeat(filled)}
