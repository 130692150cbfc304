"""Writing a GPT sample's text in the tokens of another tokenizer, so that two models score it."""

from itertools import groupby, pairwise

import numpy as np

from megalm.data.tokenizers.base import Tokenizer
from megalm.models.gpt.samples import GptSample
from megalm.nn import NO_TARGET

# What decoding gives for the bytes of a character that the edge of a sample cuts in two.
_PARTIAL_CHARACTER = "\ufffd"


class _Vocabulary:
    """A tokenizer, with the tokens that its model has around a document."""

    def __init__(self, tokenizer: Tokenizer, bos_ids: list[int]) -> None:
        self.tokenizer = tokenizer
        self.bos_ids = bos_ids
        self.eos = tokenizer.special.get("eos")
        self._byte_lengths = np.array(tokenizer.byte_lengths())

    def bytes_after(self, ids: np.ndarray) -> np.ndarray:
        """Return how many bytes of the text follow each of its tokens."""
        lengths = self._byte_lengths[ids]
        return lengths.sum() - lengths.cumsum()


class SampleRetokenizer:
    """Turns a sample of the `source` tokenizer into one of `target`, with the same text scored.

    Each token sees the same text before it as in the given sample. If that takes more than
    `max_length` tokens, the new sample is divided into segments of that length. With
    `isolates_documents`, for a model that was trained so, each document begins a segment too.
    """

    def __init__(
        self,
        source: Tokenizer,
        source_bos_ids: list[int],
        target: Tokenizer,
        target_bos_ids: list[int],
        max_length: int,
        isolates_documents: bool = False,
    ) -> None:
        self._source = _Vocabulary(source, source_bos_ids)
        self._target = _Vocabulary(target, target_bos_ids)
        self._max_length = max_length
        self._isolates_documents = isolates_documents
        # The tokens that stand for no text, as a chat template's do, with the target's id if any.
        target_ids = {piece: token for token, piece in target.added_tokens().items()}
        self._special_ids = {
            token: target_ids.get(piece)
            for token, piece in source.added_tokens().items()
            if not source.decode([token])
        }

    def __call__(self, sample: GptSample) -> GptSample:
        ids: list[int] = []
        targets: list[int] = []
        lengths = []
        first_token_targets = []
        all_starts = np.array(sample.first_token_targets, dtype=int) + 1
        for begin, end in pairwise(np.cumsum([0, *sample.lengths])):
            # A segment's tokens are its inputs, and its last target if that is scored.
            tokens = np.append(sample.ids[begin:end], sample.targets[end - 1])
            is_scored = np.append(False, sample.targets[begin:end] != NO_TARGET)
            if not is_scored[-1]:
                tokens = tokens[:-1]
            starts = all_starts[(begin < all_starts) & (all_starts <= end)] - begin
            new_tokens, new_is_scored, new_starts = self._segment(tokens, is_scored, starts)

            if self._isolates_documents:  # then nothing predicts a document's first token
                for start in new_starts:
                    if start < len(new_is_scored):
                        new_is_scored[start] = False
            first_token_targets += [
                len(ids) + start - 1 for start in new_starts if 0 < start < len(new_tokens)
            ]
            inputs = new_tokens[:-1]
            ids += inputs
            targets += np.where(new_is_scored, new_tokens, NO_TARGET)[1:].tolist()
            lengths += self._segment_lengths(len(inputs), new_starts)
        new_targets = np.array(targets, np.int32)
        turn_ends = None
        if sample.turn_end_targets is not None:
            has_target = new_targets != NO_TARGET
            turn_ends = np.flatnonzero(has_target & ~np.append(has_target[1:], False)).tolist()
        return GptSample(
            np.array(ids, np.int32), new_targets, lengths, first_token_targets, turn_ends
        )

    def _segment_lengths(self, token_count: int, document_starts: list[int]) -> list[int]:
        """Return the lengths of the segments into which so many input tokens are divided."""
        edges = [0, *document_starts, token_count] if self._isolates_documents else [0, token_count]
        lengths = []
        for begin, end in pairwise(edges):
            end = min(end, token_count)
            for first in range(begin, end, self._max_length):
                lengths.append(min(self._max_length, end - first))
        return lengths

    def _segment(
        self, tokens: np.ndarray, is_scored: np.ndarray, starts: np.ndarray
    ) -> tuple[list[int], list[bool], list[int]]:
        """Return a segment's new tokens, whether each is scored, and where documents begin.

        `starts` are the positions above 0 at which documents begin in `tokens`.
        """
        source = self._source
        target = self._target
        new_tokens: list[int] = []
        new_is_scored: list[bool] = []
        new_starts = []
        for begin, end in pairwise([0, *starts, len(tokens)]):
            has_bos = bool(source.bos_ids) and tokens[begin] == source.bos_ids[0]
            text_begin = min(begin + len(source.bos_ids), end) if has_bos else begin
            has_eos = end > text_begin and tokens[end - 1] == source.eos
            text_end = end - 1 if has_eos else end
            if begin > 0 or has_bos:
                new_starts.append(len(new_tokens))
                new_tokens += target.bos_ids
                new_is_scored += [bool(has_bos and is_scored[begin])] * len(target.bos_ids)
            text = slice(text_begin, text_end)
            text_tokens, text_is_scored = self._text(tokens[text], is_scored[text])
            new_tokens += text_tokens
            new_is_scored += text_is_scored
            if has_eos and target.eos is not None:
                new_tokens.append(target.eos)
                new_is_scored.append(bool(is_scored[text_end]))
        return new_tokens, new_is_scored, new_starts

    def _text(self, tokens: np.ndarray, is_scored: np.ndarray) -> tuple[list[int], list[bool]]:
        """Return a document's new tokens, and whether each is scored.

        A special token is kept. One that the target lacks is spelt out, as the target would read it
        in the raw text, unless it is a BOS or ends a turn.
        """
        new_tokens: list[int] = []
        new_is_scored: list[bool] = []
        is_special = np.isin(tokens, list(self._special_ids))
        for are_special, group in groupby(range(len(tokens)), key=is_special.__getitem__):
            positions = list(group)
            if not are_special:
                ids, flags = self._plain_text(tokens[positions], is_scored[positions])
                new_tokens += ids
                new_is_scored += flags
                continue
            for position in positions:
                ends_turn = is_scored[position] and not is_scored[position + 1 : position + 2].any()
                ids = self._special_token(tokens[position], ends_turn)
                new_tokens += ids
                new_is_scored += [bool(is_scored[position])] * len(ids)
        return new_tokens, new_is_scored

    def _special_token(self, token: int, ends_turn: bool) -> list[int]:
        """Return the target's tokens for a special token of the source."""
        same_token = self._special_ids[token]
        if same_token is not None:
            return [same_token]
        source = self._source.tokenizer
        if ends_turn or token in (source.bos, self._source.eos):
            return []
        (spelling,) = self._target.tokenizer.encode([source.pieces[token]])
        return spelling

    def _plain_text(
        self, tokens: np.ndarray, is_scored: np.ndarray
    ) -> tuple[list[int], list[bool]]:
        """Return the new tokens of a text. Each is scored if the one with its last byte was."""
        text = self._source.tokenizer.decode(tokens.tolist()).strip(_PARTIAL_CHARACTER)
        if not text:
            return [], []
        (new_tokens,) = self._target.tokenizer.encode([text])
        # Bytes are counted from the end, as a tokenizer may add or drop a space at the beginning.
        old_after = self._source.bytes_after(tokens)
        new_after = self._target.bytes_after(np.array(new_tokens, dtype=int))
        holders = np.searchsorted(-old_after, -new_after)
        return new_tokens, is_scored[holders].tolist()
