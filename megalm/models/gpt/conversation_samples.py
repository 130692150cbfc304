"""GPT's samples of a source with conversations, in which only the assistant's tokens are scored.

A window of packed text would cut answers off from their questions. So these samples hold whole
conversations, and each is a segment of its own for attention and positions.
"""

from collections.abc import Iterator

import numpy as np

from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.loss_masks import FIRST_SCORED_SEQUENCE
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.packing import pack_in_order
from megalm.models.gpt.framing import FramedCorpus
from megalm.models.gpt.samples import GptSample
from megalm.nn import NO_TARGET

# The columns of the table of segments. The last three count tokens from the document's start. A
# segment scores no token before its first target, as an earlier segment has done so.
_DOCUMENT, _START, _FIRST_TARGET, _END = range(4)


class ConversationSamples:
    """Samples of as many consecutive segments as fit into `length` tokens.

    A segment is a whole document if that fits. A longer conversation gives several segments, which
    overlap so that each answer's token is scored once, after half a sample or more of its context.
    Every segment has a target. Without `packs`, a sample is the start of one document.

    `text` is the `corpus`, with a BOS and an EOS around any of its documents that are plain text.
    """

    def __init__(
        self,
        corpus: Corpus,
        text: Corpus | FramedCorpus,
        documents: Spans,
        length: int,
        packs: bool,
    ) -> None:
        self._corpus = corpus
        self._text = text
        self._length = length
        self._packs = packs
        key: list[object] = [documents.key, length, packs]
        self._segments = text.cached_array("segments", key, lambda: self._find_segments(documents))
        self._first_segments = text.cached_array("packing", key, self._pack)
        self.notes = self._describe(documents)

    def __len__(self) -> int:
        return len(self._first_segments) - 1

    def sample(self, item: int, epoch_seed: int, sample_seed: int) -> GptSample:
        """Return sample number `item`, which does not depend on the seeds."""
        first_segment, end_segment = self._first_segments[item : item + 2]
        all_ids = []
        masks = []
        turn_ends = []
        for document, start, first_target, end in self._segments[first_segment:end_segment]:
            offset = self._text.document_starts[document]
            all_ids.append(self._text.read(offset + start, offset + end))
            mask = self._loss_mask(document)
            is_turn_end = mask & ~np.append(mask[1:], False)
            mask[:first_target] = False
            masks.append(mask[start:end])
            turn_ends.append(is_turn_end[start:end])

        ids = np.concatenate(all_ids)
        # No segment's first token is scored, so no target lies across two of them.
        scored_ids = np.where(np.concatenate(masks), ids, np.int32(NO_TARGET))
        return GptSample(
            ids=ids,
            targets=np.append(scored_ids[1:], np.int32(NO_TARGET)),
            lengths=[len(segment_ids) for segment_ids in all_ids],
            turn_end_targets=np.flatnonzero(np.concatenate(turn_ends)[1:]).tolist(),
        )

    def _loss_mask(self, document: int) -> np.ndarray:
        """Return whether each token of a document is scored. In plain text, all are."""
        if self._corpus.is_conversation[document]:
            return self._corpus.loss_mask(document)
        start, end = self._text.document_starts[document : document + 2]
        return np.ones(end - start, bool)

    def _find_segments(self, documents: Spans) -> np.ndarray:
        """Return the table of [segments, 4], in the documents' order."""
        numbers = documents.members()
        lengths = np.diff(self._text.document_starts)[numbers]
        has_answer = np.diff(self._corpus.first_sequences())[numbers] > FIRST_SCORED_SEQUENCE
        has_target = np.where(self._corpus.is_conversation[numbers], has_answer, lengths > 1)
        fits = lengths <= self._length

        whole = np.zeros((np.count_nonzero(has_target & fits), 4), np.int64)
        whole[:, _DOCUMENT] = numbers[has_target & fits]
        whole[:, _FIRST_TARGET] = 1
        whole[:, _END] = lengths[has_target & fits]
        parts = [part for number in numbers[has_target & ~fits] for part in self._divide(number)]
        table = np.concatenate([whole, np.array(parts, np.int64).reshape(-1, 4)])
        return table[np.argsort(table[:, _DOCUMENT], kind="stable")]

    def _divide(self, document: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield the segments of a document that is longer than a sample."""
        if self._length < 2:  # there is no room for a target
            return
        mask = self._loss_mask(document)
        targets = np.flatnonzero(mask[1:]) + 1
        context = self._length // 2 if self._corpus.is_conversation[document] else 1
        while len(targets):
            first_target = int(targets[0])
            if first_target < self._length:
                start = 0
            elif not self._packs:
                return
            else:
                # The last segment takes all the context that its room allows.
                start = min(first_target - context, int(targets[-1]) + 1 - self._length)
            end = start + self._length
            yield document, start, first_target, end
            targets = targets[targets.searchsorted(end) :]

    def _pack(self) -> np.ndarray:
        """Return each sample's first segment, followed by the number of segments."""
        if not self._packs:
            return np.arange(len(self._segments) + 1)
        return pack_in_order(self._segments[:, _END] - self._segments[:, _START], self._length)

    def _describe(self, documents: Spans) -> list[str]:
        """Return the lines for the log, on the documents that are not read whole."""
        numbers = self._segments[:, _DOCUMENT]
        used = numbers[np.diff(numbers, prepend=-1) > 0]
        starts = self._text.document_starts
        long_count = np.count_nonzero(starts[used + 1] - starts[used] > self._length)

        notes = ["conversations, in which only the assistant's tokens are scored"]
        if long_count:
            fate = "read in overlapping parts" if self._packs else "cut off there"
            notes.append(f"{long_count:,} longer than {self._length:,} tokens, and {fate}")
        if skipped := len(documents) - len(used):
            place = "" if self._packs else f" in the first {self._length:,} tokens"
            notes.append(f'{skipped:,} skipped: no message of the role "assistant"{place}')
        return notes
