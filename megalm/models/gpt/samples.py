"""GPT's samples: windows of `seq_length` tokens over packed documents, or single documents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.models.gpt.config import GptConfig
from megalm.models.gpt.framing import FramedCorpus
from megalm.nn import NO_TARGET


@dataclass(frozen=True)
class GptSample:
    """One input of GPT, with the next token at each position as its target."""

    ids: np.ndarray
    targets: np.ndarray
    lengths: list[int]  # of the segments that attention and positions stay within
    first_token_targets: Sequence[int] = ()  # the positions whose target begins a document
    # Only for a sample of conversations: the positions whose target ends an answer.
    turn_end_targets: Sequence[int] | None = None


class WindowSamples:
    """Samples of `length` consecutive tokens of the documents, which lie end to end.

    A window reads one token of the next as its last target, so an epoch has every token as a
    target. There are two exceptions: a full sample of the kind `blocks` has no target at its last
    position, and under `model.isolate_documents` no document's first token is a target.

    For training, the text wraps round and the boundaries move with each epoch, so that all samples
    are full. For evaluation the boundaries are fixed, and the last sample may be short.
    """

    notes = ()  # lines for the log, of which this kind has none

    def __init__(
        self,
        corpus: Corpus | FramedCorpus,
        documents: Spans,
        length: int,
        config: GptConfig,
        training: bool,
    ) -> None:
        self._corpus = corpus
        self._length = length
        self._is_training = training
        self._isolates_documents = config.isolate_documents
        self._is_blocks = config.sample_kind(training) == "blocks"
        self._tokens = corpus.token_spans(documents)
        self._target_count = len(self._tokens) if training else max(len(self._tokens) - 1, 0)

    def __len__(self) -> int:
        return math.ceil(self._target_count / self._length)

    def sample(self, item: int, epoch_seed: int, sample_seed: int) -> GptSample:
        """Return sample number `item` of the epoch that has this seed."""
        first_token = item * self._length
        length = self._length
        if self._is_training:
            first_token += epoch_seed % self._target_count
        else:
            length = min(length, self._target_count - first_token)
        ranges = list(self._tokens.ranges(first_token, length + 1))
        tokens = np.concatenate([self._corpus.read(start, end) for start, end in ranges])
        ids = tokens[:-1]
        targets = tokens[1:].copy()
        if self._is_blocks and len(ids) == self._length:
            targets[-1] = NO_TARGET
        starts = self._inner_document_starts(ranges)
        if not self._isolates_documents:
            return GptSample(ids, targets, [len(ids)], first_token_targets=(starts - 1).tolist())
        # A document's last token sees only that document, so it cannot predict the next one.
        targets[starts - 1] = NO_TARGET
        segment_edges = np.union1d(starts, [0, len(ids)])
        return GptSample(ids, targets, np.diff(segment_edges).tolist())

    def _inner_document_starts(self, ranges: list[tuple[int, int]]) -> np.ndarray:
        """Return the positions above 0 at which documents begin, in these ranges end to end."""
        document_starts = self._corpus.document_starts
        starts_by_range = []
        tokens_before = 0
        for start, end in ranges:
            first, last = document_starts.searchsorted([start, end])
            starts_by_range.append(document_starts[first:last] - start + tokens_before)
            tokens_before += end - start
        starts = np.concatenate(starts_by_range)
        return starts[starts > 0]


class DocumentSamples:
    """One sample for each document, truncated to `length` tokens.

    A document of fewer than two tokens has nothing to predict, and is skipped.
    """

    def __init__(self, corpus: Corpus | FramedCorpus, documents: Spans, length: int) -> None:
        self._corpus = corpus
        self._length = length
        self._usable_documents = corpus.cached_array(
            "scorable", [], lambda: np.flatnonzero(np.diff(corpus.document_starts) > 1)
        )
        # The split's samples, as indices into `_usable_documents`.
        self._samples = corpus.map_spans(
            documents, ["scorable"], self._usable_documents.searchsorted
        )
        self.notes = [f"a sample is one document, cut off after {length:,} tokens"]
        skipped = len(documents) - len(self._samples)
        if skipped:
            self.notes.append(f"{skipped:,} documents skipped: fewer than two tokens")

    def __len__(self) -> int:
        return len(self._samples)

    def sample(self, item: int, epoch_seed: int, sample_seed: int) -> GptSample:
        """Return sample number `item`, which does not depend on the seeds."""
        document = self._usable_documents[self._samples[item]]
        start, end = self._corpus.document_starts[document : document + 2]
        ids = self._corpus.read(start, min(end, start + self._length))
        targets = np.append(ids[1:], np.int32(NO_TARGET))
        return GptSample(ids, targets, [len(ids)])
