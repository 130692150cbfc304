"""What all peers train on: random micro-batches of a workload's shape, at one rate."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from workloads import Workload

LR, LOSS_SCALE = 1e-4, 1024

Step = Callable[[], Tensor]  # returns a loss


class Batch(NamedTuple):
    ids: Tensor  # [rows, length]
    real: Tensor  # false on the padding
    scored: Tensor  # true where the loss is taken
    order: Tensor  # [rows], the label of the sentence-order head


def random_ids(work: Workload, shape: Sequence[int]) -> Tensor:
    return torch.randint(5, work.vocabulary or 260, tuple(shape))


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def scored_share(work: Workload) -> float:
    return work.model["masking"]["rate"] if work.model["family"] == "bert" else 1.0


def has_order_head(shape: dict[str, Any]) -> bool:
    return shape["family"] == "bert" and shape.get("sentence_order", True)


def padded_batches(work: Workload, lengths: np.ndarray) -> list[Batch]:
    """Pad each micro-batch to its longest sample and a multiple of 8, as a data collator does."""
    batches = []
    for row_lengths in torch.from_numpy(lengths):
        width = round_up(int(row_lengths.max()), 8)
        real = torch.arange(width) < row_lengths[:, None]
        scored = real & (torch.rand(real.shape) < scored_share(work))
        order = torch.randint(0, 2, (work.rows,))
        batch = Batch(*(x.cuda() for x in (random_ids(work, real.shape), real, scored, order)))
        batches.append(batch)
    return batches
