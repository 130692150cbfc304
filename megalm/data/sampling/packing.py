"""Packing whole segments into samples, in their order."""

import numpy as np


def pack_in_order(lengths: np.ndarray, sample_length: int) -> np.ndarray:
    """Return each sample's first segment, followed by the number of segments.

    A sample takes as many of the next segments as fit. None may be longer than `sample_length`.
    """
    edges = np.append(0, np.cumsum(lengths))
    # For a sample that begins with each segment: the first segment that does not fit into it.
    next_first = edges.searchsorted(edges + sample_length, side="right") - 1
    first_segments = [0]
    while first_segments[-1] < len(lengths):
        first_segments.append(int(next_first[first_segments[-1]]))
    return np.array(first_segments)
