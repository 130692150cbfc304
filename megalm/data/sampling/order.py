"""Which source a sample comes from, and where in that source.

Both are arithmetic on the sample's index, so sample i is the same for any run length and layout,
and costs the same to find at any point in the run.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

_WORD = (1 << 64) - 1
_ROUNDS = 6


class Interleaving:
    """Takes turns between sources so that every prefix of the run holds their weights."""

    def __init__(self, weights: Sequence[Fraction]) -> None:
        # Each source takes its share of the turns that the sources before it passed on.
        left = reversed(list(accumulate(reversed(weights))))
        shares = (weight / rest for weight, rest in zip(weights, left, strict=True))
        # So that `(turns * step + half) // whole` is `turns * share`, rounded with halves up.
        self._shares = [(2 * s.numerator, s.denominator, 2 * s.denominator) for s in shares]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of sample `index`, and how many samples it gave before."""
        for source, (step, half, whole) in enumerate(self._shares):
            taken, rest = divmod(index * step + half, whole)
            if rest + step >= whole:
                return source, taken
            index -= taken
        raise AssertionError("the last source takes every turn that is left")

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each source gives."""
        counts = []
        for step, half, whole in self._shares:
            counts.append((samples * step + half) // whole)
            samples -= counts[-1]
        return counts


def shuffled(index: int, size: int, seed: int) -> int:
    """Item `index` of a seeded permutation of `range(size)`.

    A Feistel network permutes the next power of four; results beyond `size` go through again.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 3)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(_ROUNDS):
            left, right = right, left ^ (_mix(seed + (round_ << 40) + right) & low)
        index = left << half | right
        if index < size:
            return index


def _mix(value: int) -> int:
    """SplitMix64's finaliser."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31
