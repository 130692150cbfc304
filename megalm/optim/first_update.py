"""The check that a job's first update moves every parameter group, on the job's own device.

A fused optimizer kernel that passes over a group raises nothing, and the loss still falls.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megalm.errors import TrainingError

_WATCHED_VALUES = 1024  # of each tensor
_VISIBLE_STEP = 2.0**-12  # of a weight's size; fp32 rounds away a step below 2**-24 of it


class Group(NamedTuple):
    """Weights that one optimizer updates at one rate. Each has its gradient."""

    name: str
    lr: float
    weights: Sequence[Tensor]


class FirstUpdate:
    """Notes some weights of each group before an update. It changes nothing."""

    def __init__(self, groups: Sequence[Group], gradient_factor: float, eps: float) -> None:
        """`gradient_factor` unscales and clips the gradients, and `eps` is AdamW's."""
        self._groups = [group for group in groups if group.weights]
        self._places = [[_watched_places(x) for x in group.weights] for group in self._groups]
        self._before, self._must_move = [], []
        for group, places in zip(self._groups, self._places, strict=True):
            weights = _values_at(group.weights, places)
            gradients = [x.grad for x in group.weights if x.grad is not None]
            sizes = gradient_factor * _values_at(gradients, places).abs()
            steps = group.lr * sizes / (sizes + eps)  # AdamW's, from empty moments
            self._before.append(weights)
            self._must_move.append((steps > _VISIBLE_STEP * weights.abs()).any())

    def require_movement(self) -> None:
        """Raise `TrainingError` if the update left a group as it was. It waits for the device."""
        for at, group in enumerate(self._groups):
            after = _values_at(group.weights, self._places[at])
            if self._must_move[at] & (after == self._before[at]).all():
                raise TrainingError(
                    f"The optimizer's update did not change {group.name}, although it has a "
                    "gradient and a learning rate. Its kernel is faulty with this build of torch "
                    "on this device: try another release of torch."
                )


def _watched_places(weight: Tensor) -> Tensor:
    """Return indices from the largest gradient on, as most rows of a table get none."""
    assert weight.grad is not None
    offsets = torch.arange(min(_WATCHED_VALUES, weight.numel()), device=weight.device)
    return (weight.grad.argmax() + offsets) % weight.numel()


def _values_at(tensors: Sequence[Tensor], places: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.take(at) for tensor, at in zip(tensors, places, strict=True)])
