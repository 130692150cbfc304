"""A stage's parameters as rectangles of whole, named tensors that are the same in every layout.

Initialisation and checkpoints both work on these pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor

from megalm.models.family import Model
from megalm.runtime.seeds import derive_seed

_BLOCK_ROWS = 256


@dataclass(frozen=True)
class Piece:
    key: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]  # in the whole tensor
    parameter: torch.nn.Parameter
    rows: slice  # of the parameter
    is_copy: bool  # another tensor or pipeline rank holds the original

    @property
    def data(self) -> Tensor:
        return self.parameter.data[self.rows]


def pieces(model: Model) -> list[Piece]:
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
                    Piece(part.key, whole_shape, part.global_offset, parameter, held, is_copy)
                )
            row += part.local_shape[0]
    return found


def fill(model: Model, read_rows: Callable[[Piece, int, int], Tensor]) -> None:
    """Set every parameter from `read_rows(piece, start, end)`: full rows of the whole tensor."""
    for piece in pieces(model):
        data = piece.data
        rows = read_rows(piece, piece.offset[0], piece.offset[0] + len(data))
        data.copy_(rows if data.ndim == 1 else rows.narrow(1, piece.offset[1], data.shape[1]))


def initialize(model: Model, seed: int) -> None:
    fill(model, partial(_initial_rows, model, seed))


def _initial_rows(model: Model, seed: int, piece: Piece, start: int, end: int) -> Tensor:
    if len(piece.whole_shape) == 1:  # a bias, or a norm's gain
        return torch.full((end - start,), 0.0 if piece.key.endswith("bias") else 1.0)
    # Each block of rows has its own seed, so that a rank draws little more than it keeps.
    first, skipped = divmod(start, _BLOCK_ROWS)
    blocks = [
        np.random.default_rng(derive_seed(seed, "weights", piece.key, block)).standard_normal(
            (_BLOCK_ROWS, piece.whole_shape[1]), dtype=np.float32
        )
        for block in range(first, -(-end // _BLOCK_ROWS))
    ]
    rows = np.concatenate(blocks)[skipped : skipped + end - start]
    return torch.from_numpy(rows) * model.initial_std(piece.key)
