"""A linear map whose three matrix products run in fp8.

Each operand is scaled by its own largest value, as in Transformer Engine's current scaling. No
scale outlives a product, so a checkpoint needs none.
"""

from typing import Any

import torch
from torch import Tensor

_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2

Scaled = tuple[Tensor, Tensor]  # in fp8, and the factor that restores its size


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """[rows, in] and [out, in], all multiples of 16, to [rows, out]."""
    return _Linear.apply(inputs, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        x, w = _scaled(inputs, _VALUES), _scaled(weight, _VALUES)
        context.save_for_backward(*x, *w)
        return _product(x, w, inputs.dtype, fast=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, x_factor, w, w_factor = context.saved_tensors
        g, g_factor = _scaled(gradient, _GRADIENTS)
        return (
            _product((g, g_factor), (w.T, w_factor), gradient.dtype),
            _product((g.T, g_factor), (x.T, x_factor), gradient.dtype),
        )


def _scaled(values: Tensor, dtype: torch.dtype) -> Scaled:
    most = torch.finfo(dtype).max
    factor = values.abs().amax().float().clamp(min=1e-30) / most
    return (values.float() / factor).clamp(-most, most).to(dtype), factor


def _product(left: Scaled, right: Scaled, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """left @ right.T. The kernel wants both contiguous along the dimension that it sums over."""
    return torch._scaled_mm(
        left[0].contiguous(),
        right[0].contiguous().T,
        left[1],
        right[1],
        out_dtype=dtype,
        use_fast_accum=fast,
    )
