from collections.abc import Sequence

import numpy as np

from megalm.config import BertConfig, RunConfig
from megalm.data.corpus import Corpus
from megalm.data.encoding import IndexOptions
from megalm.data.mixture import Samples
from megalm.data.premasked import Shards
from megalm.data.spans import Spans
from megalm.data.tokenizer import Tokenizer
from megalm.models.bert.masking import Masker
from megalm.models.bert.model import Bert
from megalm.models.bert.premasked import PremaskedRows
from megalm.models.bert.samples import BertRow, Passages, SentenceRows
from megalm.models.family import NO_TARGET, Batch, Family, Site
from megalm.models.flops import matrix_flops, stack_flops
from megalm.models.packing import pack, padded_size, segments_and_positions, step_sizes


class BertFamily(Family[BertRow]):
    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        shape = config.model
        assert isinstance(shape, BertConfig) and shape.vocab_size
        self._config, self._shape = config, shape
        self._masker = Masker(shape.masking, tokenizer, shape.vocab_size)
        self._head_weights = shape.hidden_size * (shape.hidden_size + shape.vocab_size)
        self.terms = ("masked_lm", "sentence_order") if shape.sentence_order else ("masked_lm",)
        self.index_options = IndexOptions(
            sentence_language=config.data.language if shape.has_rows_of_sentences else None
        )

    @staticmethod
    def build_model(config: RunConfig, site: Site) -> Bert:
        assert isinstance(config.model, BertConfig)
        return Bert(config.model, site)

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> Samples[BertRow]:
        length, seed = self._config.data.seq_length, self._config.run.seed
        if shards := Shards.read(corpus.prefix):
            return PremaskedRows(corpus, documents, length, self._shape, shards)
        if self._shape.has_rows_of_sentences:
            return SentenceRows(corpus, documents, length, self._masker, self._shape, seed)
        return Passages(corpus, documents, length, self._masker)

    def check_coverage(self, samples: Samples[BertRow]) -> None:
        if isinstance(samples, SentenceRows):
            samples.check_coverage()

    def collate(self, micro_batches: Sequence[Sequence[BertRow]]) -> list[Batch]:
        tokens = [sum(len(row.ids) for row in rows) for rows in micro_batches]
        return list(map(self._batch, micro_batches, step_sizes(tokens, self._config)))

    def _batch(self, rows: Sequence[BertRow], size: int) -> Batch:
        lengths = [len(row.ids) for row in rows]
        starts = np.cumsum([0, *lengths])[:-1]
        counts = {"masked_lm": sum(len(row.targets) for row in rows)}
        scored = padded_size(counts["masked_lm"])
        arrays = segments_and_positions(lengths, size, self._config.data.seq_length) | {
            "ids": pack([row.ids for row in rows], size),
            "token_types": pack([row.token_types for row in rows], size),
            "masked_at": pack([r.masked_at + s for r, s in zip(rows, starts, strict=True)], scored),
            "targets": pack([row.targets for row in rows], scored, NO_TARGET),
        }
        if self._shape.sentence_order:
            room = self._config.train.micro_batch_size
            swapped = np.array([row.swapped for row in rows], dtype=bool)
            arrays |= {
                "row_starts": pack([starts], room),
                "swapped": pack([swapped], room, NO_TARGET),
            }
            counts["sentence_order"] = len(rows)
        flops = stack_flops(self._shape, lengths)
        flops += matrix_flops(self._head_weights, counts["masked_lm"])
        return Batch(arrays, size, counts, sum(lengths), flops)
