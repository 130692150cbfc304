"""The hashed n-gram tables, divided by rows among all ranks of a run.

They stay outside Megatron's DDP, which would keep them whole on each replica and reduce their
whole gradient. The first stage fetches the rows that it looks up, and sends their gradients back.
Each rank then makes the ordinary dense AdamW update of its share.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megalm.config.blt import NgramConfig
from megalm.models.family import Piece, Site
from megalm.runtime.devices import DTYPES, current_device


@dataclass(frozen=True)
class _Loan:
    """Rows that this rank has borrowed, and which of its own it has lent."""

    addresses: Tensor  # of the borrowed ones, sorted, and so grouped by owner
    rows: Tensor
    gradient: Tensor | None
    borrowed_counts: list[int]  # from each rank
    lent: Tensor
    lent_counts: list[int]


class NgramTables:
    """One rank's share, in fp32, which is also the optimizer's copy. It is not a torch module."""

    def __init__(self, ngrams: NgramConfig, width: int, site: Site) -> None:
        self._group = site.groups.intra_dist_opt
        self._dtype, self._replicas = DTYPES[site.precision], site.layout.data
        self._per_step = site.layout.pipeline > 1
        self._tables, self._share = ngrams.tables, -(-ngrams.rows // self._group.size())
        self._weight = torch.zeros(self._tables * self._share, width, device=current_device())
        self._gradient: Tensor | None = None
        self._loan: _Loan | None = None
        self.pieces = []
        first = self._group.rank() * self._share
        if (held := min(self._share, ngrams.rows - first)) > 0:
            for table, rows in enumerate(self._weight.split(self._share)[: self._tables]):
                own = torch.nn.Parameter(rows[:held], requires_grad=False)
                key, whole = f"ngrams.{table}.weight", (ngrams.rows, width)
                self.pieces.append(Piece(key, whole, (first, 0), own, slice(0, held), False))

    @contextmanager
    def serving(self, lookups: Iterable[Tensor]) -> Iterator[None]:
        """Around the passes of a step, on every rank. Leaves the pieces' gradients in place.

        Pipeline stages do not run in step with each other, so all that the first will look up is
        fetched beforehand. Without a pipeline, each micro-batch fetches its own rows.
        """
        if torch.is_grad_enabled():
            self._clear_gradient()
        if self._per_step:
            nothing = torch.empty(0, self._tables, dtype=torch.long, device=current_device())
            self._borrow(self._addresses(torch.cat([nothing, *lookups])))
        yield
        self._give_back()

    def look_up(self, rows: Tensor) -> Tensor:
        """[tokens, tables] to the sum of those rows, [tokens, width]."""
        at, source, gradient = self._addresses(rows), self._weight, self._gradient
        if self._group.size() > 1:
            if not self._per_step:
                self._give_back()
                self._borrow(at)
            assert self._loan is not None
            at = torch.searchsorted(self._loan.addresses, at)
            source, gradient = self._loan.rows, self._loan.gradient
        total = F.embedding_bag(at, source, mode="sum").to(self._dtype)
        if not torch.is_grad_enabled():
            return total
        assert gradient is not None, "a training pass runs inside `serving`"

        def collect(leaf: Tensor) -> None:
            assert leaf.grad is not None
            own, leaf.grad = leaf.grad.float(), None
            for table in at.unbind(dim=1):  # DDP averages the other gradients over the replicas
                gradient.index_add_(0, table, own, alpha=1 / self._replicas)

        total.requires_grad_().register_post_accumulate_grad_hook(collect)
        return total

    def _addresses(self, rows: Tensor) -> Tensor:
        """Places in all ranks' `_weight`, laid end to end."""
        owner, row = rows // self._share, rows % self._share
        table = torch.arange(self._tables, device=rows.device)
        return (owner * self._tables + table) * self._share + row

    def _clear_gradient(self) -> None:
        if self._gradient is None:
            self._gradient = torch.empty_like(self._weight)
        self._gradient.zero_()
        for piece, rows in zip(self.pieces, self._gradient.split(self._share), strict=False):
            piece.parameter.grad = rows[piece.rows]

    def _borrow(self, addresses: Tensor) -> None:
        wanted, ranks, span = addresses.unique(), self._group.size(), len(self._weight)
        edges = torch.searchsorted(wanted, span * torch.arange(ranks + 1, device=wanted.device))
        asked, ones = edges.diff(), [1] * ranks
        borrowed, lending = torch.stack([asked, self._exchange(asked, ones, ones)]).tolist()
        lent = self._exchange(wanted % span, borrowed, lending)
        rows = self._exchange(self._weight[lent].to(self._dtype), lending, borrowed)
        gradient = torch.zeros_like(rows, dtype=torch.float32) if torch.is_grad_enabled() else None
        self._loan = _Loan(wanted, rows, gradient, borrowed, lent, lending)

    def _give_back(self) -> None:
        loan, self._loan = self._loan, None
        if loan is not None and loan.gradient is not None:
            assert self._gradient is not None
            returned = self._exchange(loan.gradient, loan.borrowed_counts, loan.lent_counts)
            self._gradient.index_add_(0, loan.lent, returned)

    def _exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = values.new_empty(sum(received), *values.shape[1:])
        dist.all_to_all_single(result, values, received, sent, group=self._group)
        return result
