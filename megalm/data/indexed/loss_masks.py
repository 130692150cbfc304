"""How an indexed dataset records which tokens of a conversation are scored.

The loss mask lies in the .idx, so no file can be lost without the dataset. A conversation is a
document whose first sequence is empty. Its other sequences are unscored and scored by turns, and
begin with an unscored one. This holds only if the .idx ends with the mark that `bin_idx` describes.

`lengths` has the tokens of each sequence, and `counts` the sequences of each document.
"""

import numpy as np

FIRST_SCORED_SEQUENCE = 2


def mask_to_lengths(is_scored: np.ndarray) -> np.ndarray:
    """Return the lengths of a conversation's sequences. Its first token is never scored."""
    changes = np.flatnonzero(np.diff(is_scored[1:], prepend=False)) + 1
    return np.diff([0, 0, *changes, len(is_scored)])


def lengths_to_mask(lengths: np.ndarray) -> np.ndarray:
    """Return whether each token of a conversation is scored, given its sequences' lengths."""
    return (np.arange(len(lengths)) % 2 == 0).repeat(lengths)


def are_conversations(lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return, for each document, whether it is a conversation."""
    first_sequences = np.cumsum(counts) - counts
    is_conversation = counts > 0
    is_conversation[is_conversation] = lengths[first_sequences[is_conversation]] == 0
    return is_conversation


def count_scored_tokens(lengths: np.ndarray, counts: np.ndarray) -> int:
    """Return how many tokens are scored in those of the documents that are conversations."""
    first_sequences = np.cumsum(counts) - counts
    number_in_document = np.arange(len(lengths)) - first_sequences.repeat(counts)
    is_scored = are_conversations(lengths, counts).repeat(counts) & (number_in_document % 2 == 0)
    return int(lengths[is_scored].sum())
