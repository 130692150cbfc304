"""More rows for a table of learned positions. `benchmarks/positions.py` compares the ways."""

import torch
from torch import Tensor

KEY = "embedding.position_embeddings.weight"


def extended(trained: Tensor, rows: int, causal: bool) -> Tensor:
    new = (repeated if causal else _continued)(trained, rows - len(trained))
    return torch.cat([trained.float(), new.float()])


def repeated(trained: Tensor, count: int) -> Tensor:
    return trained[torch.arange(count) % len(trained)]


def _continued(trained: Tensor, count: int) -> Tensor:
    """An encoder's positions are mostly waves, so one rotation of their principal components leads
    from each row to the next. Going on with it tells neighbours apart, and repeats no row."""
    length = len(trained)
    skipped = length // 32  # the rows at both ends also stand for the class and separator tokens
    inner = trained[length // 16 : length - skipped].double()
    mean = inner.mean(dim=0)
    scores, sizes, directions = torch.linalg.svd(inner - mean, full_matrices=False)
    rank = min(5 * length // 8, 3 * len(sizes) // 4)  # with all, the rotation would be a cycle
    scores = scores[:, :rank]
    left, _, right = torch.linalg.svd(scores[:-1].T @ scores[1:])
    rotation, rows = left @ right, [scores[-1]]
    for _ in range(skipped + count):
        rows.append(rows[-1] @ rotation)
    return (torch.stack(rows[-count:]) * sizes[:rank]) @ directions[:rank] + mean
