"""A residual sum with its dropout and the norm after it, in one pass each way.

The backward kernel also sums the gradients of the gain, the shift and the branch's bias. Inductor
reads the inputs again for each of those sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalm.kernels.elementwise import Norm
from megalm.kernels.triton.dropout import load_mask

WIDEST = 8192  # beyond it, a row's sums do not fit the registers


class Tiling(NamedTuple):
    values: int  # that a program holds at once, in whole rows
    values_per_warp: int


FORWARD = Tiling(2048, 512)
BACKWARD = Tiling(2048, 512)
BACKWARD_PROGRAMS = 1056  # each writes its own sums, so that their order is fixed


def add_and_norm(
    stream: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    keep: Tensor | None,
    keep_scale: float,
    gain: Tensor | None,
    shift: Tensor | None,
    norm: Norm,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Return the sum, its norm, and the norm's mean and inverse deviation, of those that exist."""
    stream = stream.contiguous()
    rows, width = stream.shape
    total = stream if branch is None else torch.empty_like(stream)
    normed = mean = inverse = None
    if gain is not None:
        normed = torch.empty_like(stream)
        inverse = stream.new_empty(rows, 1, dtype=torch.float32)
        mean = None if norm.is_rms else torch.empty_like(inverse)
    options = _launch_options(FORWARD, width)
    _add_and_norm[(triton.cdiv(rows, options["ROWS"]),)](
        stream,
        branch,
        bias,
        keep,
        gain,
        shift,
        None if branch is None else total,
        normed,
        mean,
        inverse,
        rows,
        keep_scale,
        norm.eps,
        **options,
    )
    return total, normed, mean, inverse


def add_and_norm_backward(
    grad_stream: Tensor,
    grad_normed: Tensor | None,
    total: Tensor | None,
    mean: Tensor | None,
    inverse: Tensor | None,
    keep: Tensor | None,
    keep_scale: float,
    gain: Tensor | None,
    norm: Norm,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the old stream and of the branch, and a matrix whose rows are those
    of the gain, the shift and the bias. Under RMSNorm without a bias it has only the first."""
    grad_stream = grad_stream.contiguous()
    rows, width = grad_stream.shape
    grad_total = grad_stream if gain is None else torch.empty_like(grad_stream)
    grad_branch = grad_total if keep is None else torch.empty_like(grad_stream)
    options = _launch_options(BACKWARD, width)
    # At least 8 rows each, or the programs' sums would be much of the traffic.
    programs = min(triton.cdiv(rows, max(options["ROWS"], 8)), BACKWARD_PROGRAMS)
    vectors = 3 if has_bias or mean is not None else 1
    sums = grad_stream.new_empty(programs, vectors, width, dtype=torch.float32)
    _add_and_norm_backward[(programs,)](
        grad_stream,
        grad_normed,
        total,
        mean,
        inverse,
        keep,
        gain,
        None if gain is None else grad_total,
        None if keep is None else grad_branch,
        sums,
        rows,
        keep_scale,
        IS_POST=norm.is_post,
        HAS_BIAS=has_bias,
        SUMS=vectors,
        **options,
    )
    return grad_total, grad_branch, sums.sum(dim=0)


def _launch_options(tiling: Tiling, width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    rows = max(tiling.values // columns, 1)
    warps = min(rows * columns // tiling.values_per_warp, 16)
    return {"WIDTH": width, "COLUMNS": columns, "ROWS": rows, "num_warps": warps}


@triton.jit
def _load(matrix, at, inside):
    return tl.load(matrix + at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _add_and_norm(
    stream,
    branch,
    bias,
    keep,
    gain,
    shift,
    total,
    normed,
    mean,
    inverse,
    row_count,
    keep_scale,
    eps,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    at = rows * WIDTH + columns
    values = _load(stream, at, inside)
    if branch is not None:
        added = _load(branch, at, inside)
        if bias is not None:
            added += _load(bias, columns, columns < WIDTH)
        if keep is not None:
            added = tl.where(load_mask(keep, rows, columns, inside, WIDTH), added * keep_scale, 0.0)
        rounded = (values + added).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=inside)
        values = rounded.to(tl.float32)  # as the backward pass will read them
    if gain is not None:
        if mean is not None:
            row_mean = tl.sum(values, axis=1, keep_dims=True) / WIDTH
            tl.store(mean + rows, row_mean, mask=rows < row_count)
            values = tl.where(inside, values - row_mean, 0.0)
        row_inverse = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / WIDTH + eps)
        tl.store(inverse + rows, row_inverse, mask=rows < row_count)
        values = values * row_inverse * _load(gain, columns, columns < WIDTH)
        if shift is not None:
            values += _load(shift, columns, columns < WIDTH)
        tl.store(normed + at, values, mask=inside)


@triton.jit
def _add_and_norm_backward(
    grad_stream,
    grad_normed,
    total,
    mean,
    inverse,
    keep,
    gain,
    grad_total,
    grad_branch,
    sums,
    row_count,
    keep_scale,
    IS_POST: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    SUMS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    columns = tl.arange(0, COLUMNS)[None, :]
    grad_gain = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_shift = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = tl.cast(start, tl.int64) + tl.arange(0, ROWS)[:, None]
        inside = (rows < row_count) & (columns < WIDTH)
        at = rows * WIDTH + columns
        gradient = _load(grad_stream, at, inside)
        if keep is not None:
            is_kept = load_mask(keep, rows, columns, inside, WIDTH)
        if gain is not None:
            unit = _load(total, at, inside)
            row_inverse = _load(inverse, rows, rows < row_count)
            if not IS_POST:
                grad_output = _load(grad_normed, at, inside)
            elif grad_normed is not None:
                grad_output = gradient + _load(grad_normed, at, inside)
            else:
                grad_output = gradient
            if mean is not None:
                unit -= _load(mean, rows, rows < row_count)
            unit *= row_inverse
            grad_gain += grad_output * unit
            grad_shift += grad_output
            grad_unit = grad_output * _load(gain, columns, columns < WIDTH)
            through = grad_unit - unit * (tl.sum(grad_unit * unit, axis=1, keep_dims=True) / WIDTH)
            if mean is not None:
                through -= tl.sum(grad_unit, axis=1, keep_dims=True) / WIDTH
            through *= row_inverse
            gradient = through if IS_POST else gradient + through
            tl.store(grad_total + at, gradient, mask=inside)
        if keep is not None:
            gradient = tl.where(is_kept, gradient * keep_scale, 0.0)
            tl.store(grad_branch + at, gradient, mask=inside)
        if HAS_BIAS:
            grad_bias += gradient

    first_sum = sums + tl.program_id(0) * SUMS * WIDTH + columns
    tl.store(first_sum, tl.sum(grad_gain, axis=0, keep_dims=True), mask=columns < WIDTH)
    if SUMS == 3:
        shift_sum = tl.sum(grad_shift, axis=0, keep_dims=True)
        bias_sum = tl.sum(grad_bias, axis=0, keep_dims=True)
        tl.store(first_sum + WIDTH, shift_sum, mask=columns < WIDTH)
        tl.store(first_sum + 2 * WIDTH, bias_sum, mask=columns < WIDTH)
