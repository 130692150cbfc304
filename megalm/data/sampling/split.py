"""Dividing a corpus's documents into training, validation and test parts."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from megalm.data.indexed.spans import Spans


def split_sizes(documents: int, shares: Sequence[Fraction]) -> list[int]:
    """Rounded as Megatron does, but a validation share above 0 gets at least one document."""
    validation, test = (round(share * documents) for share in shares[1:])
    if shares[1]:
        validation = max(validation, 1)
    # Training keeps a document before either of the others gets one.
    validation = min(validation, documents - 1)
    test = min(test, documents - 1 - validation)
    return [documents - validation - test, validation, test]


def split_documents(documents: int, shares: Sequence[Fraction], seed: int | None) -> list[Spans]:
    """The three parts, cut in file order, or at random if there is a seed."""
    train, validation, test = split_sizes(documents, shares)
    if seed is None:
        edges = np.cumsum([0, train, validation, test])
        return [Spans(edges[part : part + 2]) for part in range(3)]
    held_out = np.random.default_rng(seed).choice(documents, validation + test, replace=False)
    gaps = np.sort(held_out)
    kept = Spans(np.stack([np.r_[0, gaps + 1], np.r_[gaps, documents]], axis=1))
    parts = (np.sort(part) for part in np.split(held_out, [validation]))
    return [kept, *(Spans(np.stack([part, part + 1], axis=1)) for part in parts)]
