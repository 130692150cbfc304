from collections.abc import Sequence

from megalm.config import GptConfig, RunConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.encoding import IndexOptions
from megalm.data.sampling.mixture import SampleSet
from megalm.data.tokenizers.base import Tokenizer
from megalm.family.base import NO_TARGET, Batch, Family, StageContext
from megalm.models.gpt.framing import framed, start_ids
from megalm.models.gpt.model import Gpt
from megalm.models.gpt.samples import DocumentSamples, GptSample, Windows
from megalm.models.gpt.text_bytes import TextBytes
from megalm.nn.flops import matrix_flops, stack_flops
from megalm.nn.packing import pack, segments_and_positions, step_sizes


class GptFamily(Family[GptSample]):
    terms = ("next_token",)

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        assert isinstance(config.model, GptConfig) and config.model.vocab_size
        self._config, self._model_config = config, config.model
        rows = config.model.rows
        self.index_options = IndexOptions(append_eod=rows.append_end)
        self._unscored = NO_TARGET if rows.score_end else tokenizer.special.get("eos", NO_TARGET)
        self._head_weights = config.model.hidden_size * config.model.vocab_size
        self._tokenizer, self._start = tokenizer, start_ids(tokenizer, config.model)
        self._bytes = TextBytes(tokenizer, config.model.vocab_size, self._start)

    @staticmethod
    def build_model(config: RunConfig, context: StageContext) -> Gpt:
        assert isinstance(config.model, GptConfig)
        return Gpt(config.model, context)

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> SampleSet[GptSample]:
        length, isolate = self._config.data.seq_length, self._model_config.isolate_documents
        rows, end = self._model_config.rows, None
        if rows.start and rows.append_end:
            end = self._tokenizer.require("eos", "model.rows.append_end")
        text = framed(corpus, self._start, end) if rows.start else corpus
        if (kind := rows.training if training else rows.held_out) == "documents":
            return DocumentSamples(text, documents, length)
        return Windows(text, documents, length, isolate, training, blocks=kind == "blocks")

    def collate(self, micro_batches: Sequence[Sequence[GptSample]]) -> list[Batch]:
        tokens = [sum(len(sample.ids) for sample in rows) for rows in micro_batches]
        return list(map(self._batch, micro_batches, step_sizes(tokens, self._config)))

    def _batch(self, rows: Sequence[GptSample], size: int) -> Batch:
        config = self._model_config
        lengths = [length for sample in rows for length in sample.lengths]
        arrays = segments_and_positions(lengths, size, self._config.data.seq_length)
        arrays["ids"] = pack([sample.ids for sample in rows], size)
        arrays["targets"] = pack([sample.targets for sample in rows], size, NO_TARGET)
        arrays["targets"][arrays["targets"] == self._unscored] = NO_TARGET
        targets = arrays["targets"][arrays["targets"] != NO_TARGET]
        flops = stack_flops(config, lengths, causal=True, window=config.window)
        return Batch(
            arrays=arrays,
            size=size,
            counts={"next_token": len(targets)},
            tokens=sum(lengths),
            flops=flops + matrix_flops(self._head_weights, len(targets)),
            target_bytes=sum(self._bytes.of(sample, self._unscored) for sample in rows),
        )
