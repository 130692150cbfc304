"""How Muon divides its work, and the memory that this takes. The optimizer follows these rules."""

from collections import Counter

from megalm.config.layer import Matrix

_ROUND_ELEMENTS = 2**24
_SHORTEST_SIDE_ON_GRAM = 1024  # below it, launches and memory traffic outweigh the FLOPs saved


def round_elements(largest: int) -> int:
    """Return how many weights a rank may orthogonalise in one round, given the largest tensor's."""
    return max(largest, _ROUND_ELEMENTS)


def iterates_on_gram(rows: int, columns: int) -> bool:
    """Return whether a bf16 matrix of this shape is cheaper to iterate on its Gram matrix."""
    short, long = sorted((rows, columns))
    return short >= _SHORTEST_SIDE_ON_GRAM and long >= 2 * short


def working_elements(matrix: Matrix, is_bf16: bool) -> int:
    """Return the most values that the iterations on one tensor hold at once, beside the tensor."""
    most = 0
    for rows, count in Counter(matrix.outputs).items():
        size, square = rows * matrix.inputs, min(rows, matrix.inputs) ** 2
        products = 2 * size + square
        if is_bf16 and iterates_on_gram(rows, matrix.inputs):
            products = max(products, size + 5 * square)
        is_interleaved = len(matrix.outputs) == 3  # query, key and value, which are copied apart
        most = max(most, count * (products + size * is_interleaved))
    return most
