"""BERT's samples of sentences under `model.overflow=trim`, which are those of Megatron-LM.

Each sentence is one sequence of the indexed dataset. `documents` selects one split (training,
validation or test) of the corpus, and `length` is `data.seq_length`. `_build_sample_table`
describes the table that has a column for each sample.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from megatron.core.datasets.helpers import build_mapping
from numpy.random import Generator

from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.mixture import BulkSampleSet, Pick
from megalm.errors import UserError
from megalm.models.bert.config import BertConfig
from megalm.models.bert.masking import Masker
from megalm.models.bert.samples import (
    PAIR_SPECIAL_TOKENS,
    BertSample,
    build_samples,
    cached_totals,
    no_sentence_pairs_error,
    read_texts,
    sample_generators,
)

_MEGATRON_LONGEST_SENTENCE = 512  # `build_mapping` skips a document that has a longer one


class TrimmedSentences(BulkSampleSet[BertSample]):
    """Samples that take sentences of one document until they pass the length, and are then trimmed.

    For the sentence-order head, each reading of a sample splits it in two at a random sentence end,
    and swaps the halves half the time.
    """

    def __init__(
        self,
        corpus: Corpus,
        documents: Spans,
        length: int,
        masker: Masker,
        config: BertConfig,
        seed: int,
    ) -> None:
        self._corpus = corpus
        self._masker = masker
        self._model_config = config
        # The table is random only if `model.short_rows` shortens some samples, so otherwise all
        # seeds share one cached table. `build_mapping` wants a positive int32.
        seed = 1 + seed % 2**30 if config.short_rows else 1
        settings = (config.short_rows, config.sentence_order, config.longest_sentence)
        key: list[object] = [length, *settings, seed]
        build = partial(_build_sample_table, corpus, length - PAIR_SPECIAL_TOKENS, config, seed)
        self._table = corpus.cached_array("sentence-rows", key, build)
        if not self._table.size:
            if config.sentence_order:
                raise no_sentence_pairs_error(corpus)
            raise UserError(f"Every document of {corpus.name} has too long a sentence.")
        sample_documents = self._table[-1]
        # The split's samples, as columns of the table.
        self._samples = corpus.map_spans(
            documents, ["sentences", *key], sample_documents.searchsorted
        )
        self._document_count = len(documents)
        self._token_count = len(corpus.token_spans(documents))
        # The first call builds the cached array of all sentences' starts. It is made here, so that
        # the data loader's processes find that array.
        corpus.sequence_starts(np.array([0]))
        self._used_documents, self._fitting_tokens, self._untrimmed_tokens = cached_totals(
            corpus, "sentence-totals", [*key, documents.key], self._samples, self._count_totals
        )

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def notes(self) -> list[str]:
        """Lines for the log about the documents that are skipped and the tokens trimmed."""
        config = self._model_config
        notes = []
        skipped = self._document_count - self._used_documents
        if skipped:
            reason = "fewer than two sentences" if config.sentence_order else "empty"
            if config.longest_sentence:
                reason += f", or a sentence of over {config.longest_sentence} tokens"
            notes.append(f"{skipped:,} of {self._document_count:,} documents skipped: {reason}")
        if self._fitting_tokens < self._untrimmed_tokens:
            trimmed_share = 1 - self._fitting_tokens / self._untrimmed_tokens
            notes.append(
                f"model.overflow=trim drops {trimmed_share:.1%} of the tokens; carry does not"
            )
        return notes

    def check_coverage(self) -> None:
        """Raise `UserError` if most of the text lies in skipped documents."""
        if self._untrimmed_tokens > 0 and 2 * self._untrimmed_tokens < self._token_count:
            advice = "Raise model.longest_sentence."
            if self._model_config.sentence_order:
                advice = "Set model.sentence_order=false, or give documents of several sentences."
            skipped_share = 1 - self._untrimmed_tokens / self._token_count
            raise UserError(
                f"data.blend: training would skip {skipped_share:.0%} of the tokens "
                f"of {self._corpus.name} ({self.notes[0]}). {advice}"
            )

    def sample_many(self, picks: Sequence[Pick]) -> list[BertSample]:
        """Read, trim and mask one sample for each pick: a sample's number with its seeds."""
        corpus = self._corpus
        rngs = sample_generators(picks)
        columns = self._table[:, self._samples.take([pick.item for pick in picks])]
        first_sentence, end_sentence, token_limits, _ = columns
        max_tokens = token_limits.tolist()
        if not self._model_config.sentence_order:
            edges = corpus.sequence_starts(np.array([first_sentence, end_sentence]))
            untrimmed = read_texts(corpus, edges, self._masker)
            texts = [[text] for text in map(_trim, untrimmed, max_tokens, rngs)]
            return build_samples(texts, [False] * len(texts), max_tokens, self._masker, rngs)

        split_draws, swap_draws = np.array([rng.random(2) for rng in rngs]).T
        split_choices = end_sentence - first_sentence - 1
        middle_sentence = first_sentence + 1 + (split_draws * split_choices).astype(np.int64)
        sentences = np.concatenate([first_sentence, middle_sentence, end_sentence])
        edges = corpus.sequence_starts(sentences).reshape(3, -1)
        # The rows of `edges` are the samples' first, middle and end tokens.
        earlier_half = edges[:2]
        later_half = edges[1:]
        swapped = swap_draws < 0.5
        texts_a = read_texts(corpus, np.where(swapped, later_half, earlier_half), self._masker)
        texts_b = read_texts(corpus, np.where(swapped, earlier_half, later_half), self._masker)
        texts = list(map(_trim_pair, texts_a, texts_b, max_tokens, rngs))
        return build_samples(texts, swapped.tolist(), max_tokens, self._masker, rngs)

    def _count_totals(self) -> np.ndarray:
        """Count the documents that give a sample, and their tokens after and before trimming."""
        first_sentence, end_sentence, max_tokens, document = self._table[:, self._samples.members()]
        starts = self._corpus.sequence_starts(first_sentence)
        tokens = self._corpus.sequence_starts(end_sentence) - starts
        used_documents = np.count_nonzero(np.diff(document, prepend=-1))
        return np.array([used_documents, np.minimum(tokens, max_tokens).sum(), tokens.sum()])


def _build_sample_table(
    corpus: Corpus, max_tokens: int, config: BertConfig, seed: int
) -> np.ndarray:
    """Group sentences into samples with Megatron's helper, and return a table of [4, samples].

    Its rows are a sample's first sentence, the sentence after its last, its limit on tokens and its
    document. The samples are in file order.
    """
    first_sentences = corpus.first_sequences()
    # `model.longest_sentence` replaces the helper's fixed limit on a sentence's length. So the
    # helper is told that each allowed sentence is within its limit, and each other just beyond it.
    lengths = np.minimum(corpus.sequence_lengths(), _MEGATRON_LONGEST_SENTENCE)
    if config.longest_sentence:
        is_too_long = corpus.sequence_lengths() > config.longest_sentence
        lengths[is_too_long] = _MEGATRON_LONGEST_SENTENCE + 1
    samples = build_mapping(
        first_sentences,
        lengths,
        1,  # epochs
        2**62,  # the most samples
        max_tokens,
        config.short_rows,
        seed,
        False,  # verbose
        2 if config.sentence_order else 1,  # the fewest sentences in a sample
    ).astype(np.int64)
    samples = samples[samples[:, 0].argsort()]  # the helper has shuffled them
    documents = first_sentences.searchsorted(samples[:, 0], side="right") - 1
    return np.ascontiguousarray(np.vstack([samples.T, documents]))


def _trim_pair(a: np.ndarray, b: np.ndarray, max_tokens: int, rng: Generator) -> list[np.ndarray]:
    """Trim two texts to `max_tokens` together. The longer loses tokens first, and `b` on a tie."""
    larger_half = (max_tokens + 1) // 2
    room_for_a = max(larger_half, max_tokens - len(b))
    length_a = min(len(a), room_for_a)
    return [_trim(a, length_a, rng), _trim(b, max_tokens - length_a, rng)]


def _trim(tokens: np.ndarray, max_tokens: int, rng: Generator) -> np.ndarray:
    """Trim a text to `max_tokens`. Each surplus token goes from the front or the back at random."""
    if len(tokens) <= max_tokens:
        return tokens
    removed_in_front = rng.binomial(len(tokens) - max_tokens, 0.5)
    return tokens[removed_in_front : removed_in_front + max_tokens]
