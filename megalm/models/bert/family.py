from collections.abc import Sequence

import numpy as np

from megalm.config import BertConfig, RunConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.encoding import IndexOptions
from megalm.data.preprocessing.premasked import PremaskedShards
from megalm.data.sampling.mixture import SampleSet
from megalm.data.tokenizers.base import Tokenizer
from megalm.family.base import NO_TARGET, Batch, Family, StageContext
from megalm.models.bert.masking import Masker
from megalm.models.bert.model import Bert
from megalm.models.bert.premasked import PremaskedSamples
from megalm.models.bert.samples import BertSample, Passages, SentenceSamples
from megalm.nn.flops import matrix_flops, stack_flops
from megalm.nn.packing import pack, padded_size, segments_and_positions, step_sizes


class BertFamily(Family[BertSample]):
    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        model_config = config.model
        assert isinstance(model_config, BertConfig) and model_config.vocab_size
        self._config, self._model_config = config, model_config
        self._masker = Masker(model_config.masking, tokenizer, model_config.vocab_size)
        self._head_weights = model_config.hidden_size * (
            model_config.hidden_size + model_config.vocab_size
        )
        self.terms = (
            ("masked_lm", "sentence_order") if model_config.sentence_order else ("masked_lm",)
        )
        self.index_options = IndexOptions(
            sentence_language=config.data.language if model_config.gathers_sentences else None
        )

    @staticmethod
    def build_model(config: RunConfig, context: StageContext) -> Bert:
        assert isinstance(config.model, BertConfig)
        return Bert(config.model, context)

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> SampleSet[BertSample]:
        length, seed = self._config.data.seq_length, self._config.run.seed
        if shards := PremaskedShards.read(corpus.prefix):
            return PremaskedSamples(corpus, documents, length, self._model_config, shards)
        if self._model_config.gathers_sentences:
            return SentenceSamples(
                corpus, documents, length, self._masker, self._model_config, seed
            )
        return Passages(corpus, documents, length, self._masker)

    def check_coverage(self, samples: SampleSet[BertSample]) -> None:
        if isinstance(samples, SentenceSamples):
            samples.check_coverage()

    def collate(self, micro_batches: Sequence[Sequence[BertSample]]) -> list[Batch]:
        tokens = [sum(len(sample.ids) for sample in samples) for samples in micro_batches]
        return list(map(self._batch, micro_batches, step_sizes(tokens, self._config)))

    def _batch(self, samples: Sequence[BertSample], size: int) -> Batch:
        lengths = [len(sample.ids) for sample in samples]
        starts = np.cumsum([0, *lengths])[:-1]
        counts = {"masked_lm": sum(len(sample.targets) for sample in samples)}
        scored = padded_size(counts["masked_lm"])
        arrays = segments_and_positions(lengths, size, self._config.data.seq_length) | {
            "ids": pack([sample.ids for sample in samples], size),
            "token_types": pack([sample.token_types for sample in samples], size),
            "masked_at": pack(
                [r.masked_at + s for r, s in zip(samples, starts, strict=True)], scored
            ),
            "targets": pack([sample.targets for sample in samples], scored, NO_TARGET),
        }
        if self._model_config.sentence_order:
            room = self._config.train.micro_batch_size
            swapped = np.array([sample.swapped for sample in samples], dtype=bool)
            arrays |= {
                "row_starts": pack([starts], room),
                "swapped": pack([swapped], room, NO_TARGET),
            }
            counts["sentence_order"] = len(samples)
        flops = stack_flops(self._model_config, lengths)
        flops += matrix_flops(self._head_weights, counts["masked_lm"])
        return Batch(arrays, size, counts, sum(lengths), flops)
