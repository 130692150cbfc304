"""Muon on the distributed optimizer's flat shards.

Momentum is elementwise, so it stays in the shards. To be orthogonalised, each tensor goes to one
owner among the ranks of its stage, and the result comes back the same way.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from megalm.checkpoint.tensors import WEIGHTS, Piece, Slices, pieces
from megalm.config import ModelConfig
from megalm.parallel.groups import host_group
from megalm.parallel.shards import Shard
from megalm.runtime.devices import current_device

MOMENTUM = "momentum"
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # Keller Jordan's, as in `torch.optim.Muon`
_ADAMW_RMS = 0.2  # of a typical update, before the learning rate


def is_for_muon(shard: Shard) -> bool:
    """The matrices of attention and MLPs, which Megatron's names tell from those of a head."""
    return shard.role == "matrix" and shard.key.split(".")[-2].startswith("linear_")


class Input(NamedTuple):
    """To a step, for this rank's slice of a parameter."""

    gradient: Tensor
    lr: float
    decay: float


class _Whole(NamedTuple):
    """A tensor whose rows join several matrices: for each of its groups, some rows of each."""

    key: str
    shape: tuple[int, ...]
    outputs: tuple[int, ...]
    groups: int


class _Round(NamedTuple):
    """One exchange, in which each rank owns at most one tensor."""

    sent: list[list[tuple[Parameter, Piece]]]  # to each rank
    owned: _Whole | None
    received: list[list[Piece]]  # from each rank


class Muon:
    def __init__(
        self,
        shards: Sequence[Shard],
        slices: Slices,
        model: ModelConfig,
        momentum: float,
        dtype: torch.dtype,
        group: dist.ProcessGroup,
    ) -> None:
        """`group` holds all pieces of these shards' tensors. Collective over all ranks."""
        self._momentum, self._dtype, self._group = momentum, dtype, group
        self._state = {shard.parameter: slices[shard.parameter].tensors for shard in shards}
        own: dict[_Whole, list[tuple[Parameter, Piece]]] = {}
        for shard in shards:
            for piece in pieces(shard, slices[shard.parameter]):
                own.setdefault(_whole(shard, model), []).append((shard.parameter, piece))
        held = _of_each_rank({whole: [piece for _, piece in own[whole]] for whole in own}, group)
        # A round lasts as long as its largest tensor, so like sizes go together.
        order = sorted(set().union(*held), key=lambda whole: (-math.prod(whole.shape), whole.key))
        self._rounds = []
        for some in batched(order, group.size()):
            wholes = [*some, *[None] * (group.size() - len(some))]
            owned = wholes[group.rank()]
            sent = [own.get(whole, []) if whole else [] for whole in wholes]
            received = [theirs.get(owned, []) if owned else [] for theirs in held]
            self._rounds.append(_Round(sent, owned, received))

    def step(self, inputs: Mapping[Parameter, Input]) -> None:
        """Collective. It overwrites the gradients."""
        if inputs:
            gradients = [own.gradient for own in inputs.values()]
            momenta = [self._state[parameter][MOMENTUM] for parameter in inputs]
            weights = [self._state[parameter][WEIGHTS] for parameter in inputs]
            torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
            torch._foreach_lerp_(gradients, momenta, self._momentum)  # Nesterov's
            torch._foreach_mul_(weights, [1 - own.lr * own.decay for own in inputs.values()])
        for round_ in self._rounds:
            self._exchange(round_, inputs)

    def _exchange(self, round_: _Round, inputs: Mapping[Parameter, Input]) -> None:
        sent = _Buffer([[piece for _, piece in some] for some in round_.sent], self._dtype)
        received = _Buffer(round_.received, self._dtype)
        parameters = [parameter for some in round_.sent for parameter, _ in some]
        for parameter, (piece, data) in zip(parameters, sent.parts, strict=True):
            data.copy_(piece.in_slice(inputs[parameter].gradient))
        received.fill_from(sent, self._group)
        if round_.owned:
            whole = received.flat.new_empty(round_.owned.shape)
            for piece, data in received.parts:
                piece.in_whole(whole).copy_(data)
            _make_update(whole, round_.owned)
            for piece, data in received.parts:
                data.copy_(piece.in_whole(whole))
        sent.fill_from(received, self._group)
        for parameter, (piece, data) in zip(parameters, sent.parts, strict=True):
            piece.in_slice(self._state[parameter][WEIGHTS]).add_(data, alpha=-inputs[parameter].lr)


class _Buffer:
    """One side of an all-to-all: each rank's pieces, end to end."""

    def __init__(self, by_rank: list[list[Piece]], dtype: torch.dtype) -> None:
        self.sizes = [sum(piece.size for piece in some) for some in by_rank]
        self.flat = torch.empty(sum(self.sizes), dtype=dtype, device=current_device())
        every = [piece for some in by_rank for piece in some]
        parts = zip(every, self.flat.split([piece.size for piece in every]), strict=True)
        self.parts = [(piece, data.view(piece.shape)) for piece, data in parts]

    def fill_from(self, other: "_Buffer", group: dist.ProcessGroup) -> None:
        dist.all_to_all_single(self.flat, other.flat, self.sizes, other.sizes, group=group)


def _make_update(data: Tensor, whole: _Whole) -> None:
    """In place. An orthogonal matrix has a mean square of 1 / its longer side."""
    grouped = data.unflatten(-2, (whole.groups, -1))
    for rows in grouped.split([size // whole.groups for size in whole.outputs], dim=-2):
        matrix = rows.flatten(-3, -2)
        scale = _ADAMW_RMS * math.sqrt(max(matrix.shape[-2:]))
        rows.copy_(_orthogonalised(matrix).mul_(scale).unflatten(-2, (whole.groups, -1)))


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz iterations, which take the singular values to about 1."""
    (a, b, c), is_tall = _QUINTIC, matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


def _whole(shard: Shard, model: ModelConfig) -> _Whole:
    key, shape = shard.key, shard.whole_shape
    return _Whole(key, shape, *(model.joined_in(key) or ((shape[-2],), 1)))


def _of_each_rank[T](own: T, group: dist.ProcessGroup) -> list[T]:
    if (hosts := host_group()) is None:
        return [own]
    every = [own] * hosts.size()
    dist.all_gather_object(every, own, hosts)
    dist.destroy_process_group(hosts)
    return [every[rank] for rank in dist.get_process_group_ranks(group)]
