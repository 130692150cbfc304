"""A stage's parameters as rectangles of whole, named tensors that are the same in every layout.

Initialisation and checkpoints both work on these pieces.
"""

import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor

from megalm.family.base import Model, Shard
from megalm.runtime.seeds import derive_seed

_BLOCK_ROWS = 256


def shards(model: Model) -> list[Shard]:
    """SwiGLU's gate and value rows are a piece each. Vocabulary padding is in none."""
    sharded = model.sharded_state_dict(
        metadata={"non_homogeneous_layers": True, "dp_cp_group": model.pg_collection.dp_cp}
    )
    found = []
    for name, parameter in model.named_parameters():
        entry, row = sharded[name], 0
        for part in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            whole_shape, rows = part.global_shape, part.local_shape[0]
            if part.allow_shape_mismatch:  # Megatron's mark on what runs over the vocabulary
                whole_shape = (model.vocab_size, *whole_shape[1:])
                rows = min(rows, model.vocab_size - part.global_offset[0])
            if rows > 0:
                held, is_copy = slice(row, row + rows), any(part.replica_id[:2])
                found.append(
                    Shard(part.key, whole_shape, part.global_offset, parameter, held, is_copy)
                )
            row += part.local_shape[0]
    return [*found, *model.unreplicated_shards()]


def fill(
    model: Model,
    read_rows: Callable[[Shard, int, int], Tensor],
    is_wanted: Callable[[str], bool] = bool,
) -> None:
    """Set the parameters from `read_rows(piece, start, end)`: full rows of the whole tensor."""
    for shard in (shard for shard in shards(model) if is_wanted(shard.key)):
        data = shard.data
        rows = read_rows(shard, shard.offset[0], shard.offset[0] + len(data))
        data.copy_(rows if data.ndim == 1 else rows.narrow(1, shard.offset[1], data.shape[1]))


def initialize(model: Model, seed: int, is_wanted: Callable[[str], bool] = bool) -> None:
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as threads:
        fill(model, partial(_initial_rows, model, seed, threads), is_wanted)


def _initial_rows(
    model: Model, seed: int, threads: Executor, shard: Shard, start: int, end: int
) -> Tensor:
    if bound := model.initial_bound(shard):
        generator = np.random.default_rng(derive_seed(seed, "weights", shard.key))
        return torch.from_numpy(
            generator.uniform(-bound, bound, (end, *shard.whole_shape[1:]))[start:]
        )
    if len(shard.whole_shape) == 1:  # a bias, or a norm's gain
        return torch.full((end - start,), 0.0 if shard.key.endswith("bias") else 1.0)
    # Each block of rows has its own seed, so that a rank draws little more than it keeps.
    first, skipped = divmod(start, _BLOCK_ROWS)
    numbers = range(first, -(-end // _BLOCK_ROWS))
    seeds = [derive_seed(seed, "weights", shard.key, block) for block in numbers]
    blocks = np.empty((len(seeds), _BLOCK_ROWS * shard.whole_shape[1]), dtype=np.float32)
    list(threads.map(partial(_draw, model.initial_cutoff), seeds, blocks))
    rows = blocks.reshape(-1, shard.whole_shape[1])[skipped : skipped + end - start]
    return torch.from_numpy(rows).mul_(model.initial_std(shard))


def _draw(cutoff: float | None, seed: int, values: np.ndarray) -> None:
    generator = np.random.default_rng(seed)
    generator.standard_normal(dtype=np.float32, out=values)
    beyond = np.flatnonzero(np.abs(values) > cutoff) if cutoff else np.zeros(0, dtype=int)
    while len(beyond):
        values[beyond] = generator.standard_normal(len(beyond), dtype=np.float32)
        beyond = beyond[np.abs(values[beyond]) > cutoff]
