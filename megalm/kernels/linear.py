"""The three matrix products of one of Megatron's linear layers, called by hand.

The weight's gradient is added straight to DDP's fp32 buffer. Between tensor ranks the collectives
are Megatron's, and in the backward pass they run beside the products, as there.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor

from megalm.kernels import fp8
from megalm.kernels.base import Kernels


class Operand(NamedTuple):
    """A matrix of rows. In fp8 it comes with its transpose and its factor."""

    rows: Any
    columns: Any = None
    factor: Any = None


def operand(values: Tensor, narrow: torch.dtype | None) -> tuple[Tensor | None, ...]:
    """The fields of an `Operand`, for the kernel that makes the values to return."""
    return fp8.scaled(values, narrow) if narrow else (values, None, None)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """In fp32: a sum over many tokens would overflow fp16."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        torch.addmm(total, left.float(), right.float(), out=total)


class Linear:
    def __init__(self, module: Any, kernels: Kernels, in_fp8: bool) -> None:
        self.weight, self.bias, self._group = module.weight, module.bias, module.tp_group
        self._ranks, self._in_fp8 = self._group.size(), in_fp8
        self._is_column = isinstance(module, ColumnParallelLinear)
        self._splits_rows = module.config.sequence_parallel
        self._gathers_input = self._splits_rows and self._is_column
        self._gathers_gradient = self._splits_rows and not self._is_column
        # What the kernels before the products convert to. Rows that are still to be gathered
        # stay wide, as each rank would give them a factor of its own.
        self.input_dtype = fp8.VALUES if in_fp8 and not self._gathers_input else None
        self.gradient_dtype = fp8.GRADIENTS if in_fp8 and not self._gathers_gradient else None
        self._scaled = kernels.fused(fp8.scaled)
        self._narrow_weight: Operand | None = None

    @torch.no_grad()
    def convert_weight(self) -> None:
        """To fp8, and always into the same memory, which CUDA graphs read."""
        fresh = Operand(*self._scaled(self.weight, fp8.VALUES))
        if self._narrow_weight is None:
            self._narrow_weight = fresh
        else:
            for place, values in zip(self._narrow_weight, fresh, strict=True):
                place.copy_(values)

    def as_input(self, values: Tensor) -> Operand:
        """For values that no kernel of ours has made."""
        return self._narrowed(values, fp8.VALUES) if self.input_dtype else Operand(values)

    def forward(self, x: Operand, bias: Tensor | None = None) -> tuple[Tensor, Operand]:
        """The output, and what `backward` needs of the input."""
        kept = x._replace(rows=None) if self.input_dtype else x
        if self._gathers_input:
            x = self._narrowed(self._gather(x.rows)[0], fp8.VALUES)
        if (weight := self._narrow_weight) is None:
            output = F.linear(x.rows, self.weight, bias)
        else:
            dtype = self.weight.dtype
            output = fp8.product(x.rows, x.factor, weight.rows, weight.factor, dtype, bias, True)
        if self._ranks > 1 and not self._is_column:
            output = self._sum(output)[0]
        return output, kept

    def backward(self, gradient: Operand, x: Operand) -> Tensor:
        """The input's gradient. The bias is left to the caller."""
        if self._gathers_gradient:
            gradient = self._narrowed(self._gather(gradient.rows)[0], fp8.GRADIENTS)
        if self._gathers_input:
            whole, gathering = self._gather(x.rows, beside=True)
        if (weight := self._narrow_weight) is None:
            partial = gradient.rows @ self.weight
        else:
            partial = fp8.product(
                gradient.rows, gradient.factor, weight.columns, weight.factor, self.weight.dtype
            )
        if self._gathers_input:
            gathering.wait()
            x = self._narrowed(whole, fp8.VALUES)
        of_input, summing = partial, None
        if self._ranks > 1 and self._is_column:
            of_input, summing = self._sum(partial, beside=True)
        total = self.weight.main_grad
        if self._in_fp8:
            fp8.add_product(total, gradient.columns, gradient.factor, x.columns, x.factor)
        else:
            add_product(total, gradient.rows.T, x.rows)
        if summing is not None:
            summing.wait()
        return of_input

    def _narrowed(self, values: Tensor, dtype: torch.dtype) -> Operand:
        return Operand(*self._scaled(values, dtype)) if self._in_fp8 else Operand(values)

    def _gather(self, share: Tensor, beside: bool = False) -> tuple[Tensor, Any]:
        whole = share.new_empty(self._ranks * len(share), share.shape[1])
        return whole, dist.all_gather_into_tensor(whole, share, self._group, beside)

    def _sum(self, partial: Tensor, beside: bool = False) -> tuple[Tensor, Any]:
        """Over the tensor ranks. Under sequence parallelism each gets its share of the rows."""
        if not self._splits_rows:
            return partial, dist.all_reduce(partial, group=self._group, async_op=beside)
        share = partial.new_empty(len(partial) // self._ranks, partial.shape[1])
        return share, dist.reduce_scatter_tensor(share, partial, group=self._group, async_op=beside)
