"""Choosing the tokens that BERT must predict, and hiding them."""

import numpy as np

from megalm.config import MaskingConfig
from megalm.data.tokenizer import Tokenizer

_MASKED, _REPLACED = 0.8, 0.1  # of the chosen tokens; the rest stay as they are


class Masker:
    """Works on unpadded rows, so the pad id plays no part."""

    def __init__(self, config: MaskingConfig, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.cls, self.sep, self._mask = (
            tokenizer.require(role, "BERT") for role in ("cls", "sep", "mask")
        )
        self._rate, self._tokenizer_size = config.rate, len(tokenizer)
        self._by_words = config.unit != "token"
        self._continues_word = np.zeros(vocab_size, dtype=bool)
        self._continues_word[: len(tokenizer)] = tokenizer.word_continuations()
        # A span of n words has a probability in proportion to 1/n.
        odds = 1 / np.arange(1, (config.max_words if config.unit == "ngram" else 1) + 1)
        self._span_thresholds = np.cumsum(odds / odds.sum())[:-1]

    def mask(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The row as the model sees it, and the positions to predict, in order."""
        budget = max(1, round(self._rate * len(ids)))
        is_marker = (ids == self.cls) | (ids == self.sep)
        chosen = self._choose_words(ids, is_marker, budget, rng) if self._by_words else None
        # In text without spaces the words may be too long to fill the budget.
        if chosen is None or 2 * len(chosen) < budget:
            chosen = np.sort(rng.permutation(np.flatnonzero(~is_marker))[:budget])
        fate = rng.random(len(chosen))
        stand_ins = np.where(
            fate < _MASKED, self._mask, rng.integers(self._tokenizer_size, size=len(chosen))
        )
        hidden = ids.copy()
        hidden[chosen] = np.where(fate < _MASKED + _REPLACED, stand_ins, ids[chosen])
        return hidden, chosen

    def _choose_words(
        self, ids: np.ndarray, is_marker: np.ndarray, budget: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Spans of words in random order, each cut short where it would pass the budget, reach
        an earlier span, or cross a [SEP]."""
        begins = is_marker | ~self._continues_word[ids]
        begins[1:] |= is_marker[:-1]  # a passage that was cut may begin inside a word
        word_at = np.flatnonzero(begins)
        edges = [*word_at.tolist(), len(ids)]
        is_free = [*(~is_marker[word_at]).tolist(), False]
        spans = 1 + self._span_thresholds.searchsorted(rng.random(len(word_at)))
        chosen: list[int] = []
        for first, span in zip(rng.permutation(len(word_at)).tolist(), spans.tolist(), strict=True):
            for word in range(first, first + span):
                if not is_free[word] or len(chosen) + edges[word + 1] - edges[word] > budget:
                    break
                is_free[word] = False
                chosen.extend(range(edges[word], edges[word + 1]))
            if len(chosen) == budget:
                break
        return np.array(sorted(chosen), dtype=np.int32)
