"""BERT's `Family`: its samples, its batches and its loss terms."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from megalm.config import RunConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.preprocessing.premasked import PremaskedShards
from megalm.data.sampling.mixture import SampleSet
from megalm.data.tokenizers.base import Tokenizer
from megalm.family.base import Family
from megalm.family.flops import matrix_flops, stack_flops
from megalm.models.bert.carried_samples import CarriedSentences
from megalm.models.bert.config import BertConfig
from megalm.models.bert.masking import Masker
from megalm.models.bert.model import Bert
from megalm.models.bert.premasked import PremaskedSamples
from megalm.models.bert.samples import (
    BertSample,
    PassageSamples,
)
from megalm.models.bert.trimmed_samples import TrimmedSentences
from megalm.nn import NO_TARGET, Batch, LossTerm, StageContext
from megalm.nn.packing import pack, padded_size, padded_step_sizes, segments_and_positions

_MASKED_LM = LossTerm("masked_lm", accuracy="masked_token_accuracy")
_SENTENCE_ORDER = LossTerm("sentence_order", accuracy="sentence_order_accuracy")


class BertFamily(Family[BertConfig, BertSample]):
    """Makes masked samples and their batches, with sentence order as an optional second loss."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        model = self.model_config
        self._masker = Masker(model.masking, tokenizer, model.vocabulary)
        # The weights that each masked token passes through: a dense layer and the output layer.
        self._head_weights = model.hidden_size * (model.hidden_size + model.vocabulary)
        self.terms = (_MASKED_LM, _SENTENCE_ORDER) if model.sentence_order else (_MASKED_LM,)
        language = config.data.language if model.gathers_sentences else None
        self.index_options = IndexOptions(sentence_language=language)

    @staticmethod
    def build_model(config: BertConfig, seq_length: int, context: StageContext) -> Bert:
        return Bert(config, context)

    def for_phase(self, config: RunConfig) -> Self:
        """Return a copy with a phase's config, which masks at that phase's rate."""
        family = super().for_phase(config)
        family._masker = self._masker.with_rate(family.model_config.masking.rate)
        return family

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> SampleSet[BertSample]:
        """Return the kind of samples that the source and the config call for."""
        model = self.model_config
        length = self.config.data.seq_length
        if PremaskedShards.read(corpus.prefix):
            return PremaskedSamples(corpus, documents, length, model)
        if not model.gathers_sentences:
            return PassageSamples(corpus, documents, length, self._masker)
        sample_class = CarriedSentences if model.overflow == "carry" else TrimmedSentences
        return sample_class(corpus, documents, length, self._masker, model, self.config.run.seed)

    def check_coverage(self, samples: SampleSet[BertSample]) -> None:
        """Raise `UserError` if sentence-based samples leave out most of their source."""
        if isinstance(samples, CarriedSentences | TrimmedSentences):
            samples.check_coverage()

    def sample_token_ids(self, sample: BertSample) -> list[int]:
        """Return the sample's ids as they were before masking."""
        ids = sample.ids.copy()
        ids[sample.masked_at] = sample.targets
        return ids.tolist()

    def collate(self, micro_batches: Sequence[Sequence[BertSample]]) -> list[Batch]:
        """Pack each of a step's micro-batches into a `Batch`."""
        tokens = [sum(len(sample.ids) for sample in samples) for samples in micro_batches]
        sizes = padded_step_sizes(tokens, self.config)
        return list(map(self._collate_micro_batch, micro_batches, sizes))

    def _collate_micro_batch(self, samples: Sequence[BertSample], size: int) -> Batch:
        """Pack the samples end to end, padded to `size` tokens.

        `masked_at` and `targets` have a row for each masked token. `sample_starts` and `swapped`
        have one for each sample, and exist only for the sentence-order head.
        """
        seq_length = self.config.data.seq_length
        lengths = [len(sample.ids) for sample in samples]
        starts = np.cumsum([0, *lengths])[:-1]
        masked_at = [
            sample.masked_at + start for sample, start in zip(samples, starts, strict=True)
        ]
        masked_count = sum(len(sample.targets) for sample in samples)
        masked_size = padded_size(masked_count, self.config.parallel.context)
        counts = {"masked_lm": masked_count}
        arrays = segments_and_positions(lengths, size, seq_length) | {
            "ids": pack([sample.ids for sample in samples], size),
            "token_types": pack([sample.token_types for sample in samples], size),
            "masked_at": pack(masked_at, masked_size),
            "targets": pack([sample.targets for sample in samples], masked_size, NO_TARGET),
        }
        if self.model_config.sentence_order:
            max_samples = self.config.train.micro_batch_size
            orders = [NO_TARGET if sample.swapped is None else sample.swapped for sample in samples]
            arrays["sample_starts"] = pack([starts], max_samples)
            arrays["swapped"] = pack([np.array(orders, dtype=np.int64)], max_samples, NO_TARGET)
            counts["sentence_order"] = len(orders) - orders.count(NO_TARGET)
        flops = stack_flops(self.model_config, lengths, is_frozen=bool(self.config.train.only))
        flops += matrix_flops(self._head_weights, masked_count)
        return Batch(arrays, size, counts, tokens=sum(lengths), flops=flops, max_length=seq_length)
