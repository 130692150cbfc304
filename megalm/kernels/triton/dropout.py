"""Dropout masks of one bit for each value, drawn 32 at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A rate is rounded to a multiple of 2^-16. FlashAttention's is one of 2^-8.
_RATE_BITS = tl.constexpr(16)
_PHILOX_ROUNDS = tl.constexpr(7)  # as in FlashAttention
_WORDS_PER_PROGRAM = 256


def draw_seed(device: torch.device) -> Tensor:
    """Draw a seed from torch's generator, on the device, so that a CUDA graph draws a new one."""
    return torch.randint(2**62, (1,), device=device)


def fixed_point(rate: float) -> int:
    """Return the dropout rate in the form that `keep_word` takes."""
    steps = 2**_RATE_BITS.value
    return min(round(rate * steps), steps - 1)


@triton.jit
def keep_word(
    seed: tl.tensor, rate: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor
) -> tl.tensor:
    """Return 32 bits for each of the counters, of which each is 0 with the probability `rate`.

    An OR with a random word takes the probability of a set bit from p to (p + 1) / 2, and an AND
    takes it to p / 2. So the rate's binary digits, from the lowest up, build it from 16 words.
    """
    zeros = tl.zeros_like(first)
    dropped = zeros.to(tl.uint32)
    for draw in tl.static_range(_RATE_BITS // 4):
        words = tl.philox(seed, first, zeros + second, zeros + third, zeros + draw, _PHILOX_ROUNDS)
        for part in tl.static_range(4):
            digit = (rate >> (4 * draw + part)) & 1
            dropped = tl.where(digit == 1, dropped | words[part], dropped & words[part])
    return dropped.to(tl.int32, bitcast=True) ^ -1


@triton.jit(do_not_specialize=["rate"])
def _draw_mask(
    mask: tl.tensor, seed: tl.tensor, rate: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(mask + at, keep_word(tl.load(seed), rate, at, 0, 0), mask=at < words)


def draw_mask(rows: int, width: int, rate: float, device: torch.device) -> Tensor:
    """Draw the mask of a matrix, as [rows, words of 32 bits]. A set bit keeps its value."""
    mask = torch.empty(rows, triton.cdiv(width, 32), dtype=torch.int32, device=device)
    grid = (triton.cdiv(mask.numel(), _WORDS_PER_PROGRAM),)
    _draw_mask[grid](mask, draw_seed(device), fixed_point(rate), mask.numel(), _WORDS_PER_PROGRAM)
    return mask


@triton.jit
def load_mask(
    mask: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Return which values of a row `draw_mask`'s mask keeps.

    It reads bytes, as a thread holds 8 neighbouring values of 16 bits.
    """
    row_bytes: tl.constexpr = (WIDTH + 31) // 32 * 4
    at = tl.arange(0, COLUMNS // 8)
    first = mask.to(tl.pointer_type(tl.uint8)) + row * row_bytes
    eights = tl.load(first + at, mask=at < row_bytes, other=0).to(tl.int32)
    bits = (eights[:, None] >> tl.arange(0, 8)[None, :]) & 1
    return tl.reshape(bits, [COLUMNS]) == 1
