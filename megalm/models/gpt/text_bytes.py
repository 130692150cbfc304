"""Counting the bytes of text that GPT's targets stand for: the denominator of bits per byte."""

import numpy as np

from megalm.data.tokenizers.base import Tokenizer
from megalm.models.gpt.samples import GptSample
from megalm.nn import NO_TARGET

_PROBE_TEXT = "a b\U00013000"  # its last character is too rare to have a piece of its own


class TargetByteCounter:
    """Counts the UTF-8 bytes of a sample's targets. An EOS counts as one byte, and a BOS as none.

    `bos_ids` is what the run puts before a document. The data may have come with a BOS of its own.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, bos_ids: list[int]) -> None:
        template_before, _ = tokenizer.template_ids()
        all_bos_ids = {*bos_ids, *template_before}
        if tokenizer.bos is not None and tokenizer.bos in tokenizer.added_tokens():
            all_bos_ids.add(tokenizer.bos)
        eos = tokenizer.special.get("eos")
        # All four tables are indexed by token id.
        self._is_added = np.isin(np.arange(vocab_size), list(tokenizer.added_tokens()))
        self._is_bos = np.isin(np.arange(vocab_size), list(all_bos_ids))
        self._bytes = np.ones(vocab_size, np.int64)
        self._bytes[: len(tokenizer)] = tokenizer.byte_lengths()
        self._bytes[[token for token in all_bos_ids if token != eos]] = 0
        # A document's first token may hold a space that the tokenizer added to the text.
        self._bytes_if_first = self._bytes.copy()
        self._bytes_if_first[: len(tokenizer)] -= tokenizer.added_spaces()
        self._bytes_if_first[bos_ids] = 0  # also where the EOS serves as the BOS
        self.is_exact = self._counts_probe_exactly(tokenizer)

    def count(self, sample: GptSample, unscored_id: int) -> int:
        """Return the bytes of the scored targets, which are those other than `unscored_id`.

        If the tokenizer loses text, return 0, so that no bits per byte are reported.
        """
        if not self.is_exact:
            return 0
        targets = sample.targets
        # A target is a document's first token if the input there is a BOS, or the sample says so.
        is_first_token = self._is_bos[sample.ids]
        is_first_token[list(sample.first_token_targets)] = True
        lengths = np.where(is_first_token, self._bytes_if_first[targets], self._bytes[targets])
        if sample.turn_end_targets:  # an end-of-turn token counts as an EOS does
            turn_ends = np.array(sample.turn_end_targets)
            lengths[turn_ends[self._is_added[targets[turn_ends]]]] = 1
        is_scored = (targets != NO_TARGET) & (targets != unscored_id)
        return int(lengths[is_scored].sum())

    def _counts_probe_exactly(self, tokenizer: Tokenizer) -> bool:
        """Return whether the tables give the true length of a text with a rare character."""
        try:
            (ids,) = tokenizer.encode([_PROBE_TEXT])
        except Exception:  # `tokenizers` has no class of error for a text that it lacks pieces for
            return False
        counted = self._bytes_if_first[ids[:1]].sum() + self._bytes[ids[1:]].sum()
        return counted == len(_PROBE_TEXT.encode())
