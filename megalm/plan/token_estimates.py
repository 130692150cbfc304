"""Estimating how many tokens texts have, from a part of them."""

import numpy as np

from megalm.data.tokenizers.base import Tokenizer

_WINDOW_CHARACTERS = 1 << 10  # that are tokenized in a row


def estimate_token_counts(
    texts: list[str], tokenizer: Tokenizer, max_characters: int
) -> np.ndarray:
    """Return each text's number of tokens, while tokenizing only about `max_characters`.

    If the texts together are longer than that, each count is an estimate: the text's characters
    times the tokens per character in evenly spaced windows.
    """
    sizes = np.array([len(text) for text in texts])
    if sizes.sum() <= max_characters:
        return np.array([len(ids) for ids in tokenizer.encode(texts)])
    fragments = _window_fragments(texts, sizes, max(max_characters // _WINDOW_CHARACTERS, 1))
    tokens = sum(len(ids) for ids in tokenizer.encode(fragments))
    characters = sum(len(fragment) for fragment in fragments)
    # Rounding the running sum keeps the total right, however short the texts are.
    running_totals = np.rint(sizes.cumsum() * tokens / characters).astype(int)
    return np.diff(running_totals, prepend=0)


def _window_fragments(texts: list[str], sizes: np.ndarray, windows: int) -> list[str]:
    """Return the text within so many evenly spaced windows over all of `texts`.

    `sizes` are the texts' lengths. A window that spans several texts gives a fragment of each, so
    that short texts stay apart as they do in the data.
    """
    ends = sizes.cumsum()
    fragments = []
    for position in np.linspace(0, ends[-1], windows, endpoint=False, dtype=int):
        index = int(ends.searchsorted(position, side="right"))
        offset = position - (ends[index] - sizes[index])
        remaining = _WINDOW_CHARACTERS
        while remaining and index < len(texts):
            fragment = texts[index][offset : offset + remaining]
            fragments.append(fragment)
            remaining -= len(fragment)
            index += 1
            offset = 0
    return fragments
