from collections.abc import Sequence

from megalm.config import GptConfig, RunConfig
from megalm.data.corpus import Corpus
from megalm.data.encoding import IndexOptions
from megalm.data.framing import framed, start_ids
from megalm.data.mixture import Samples
from megalm.data.spans import Spans
from megalm.data.tokenizer import Tokenizer
from megalm.models.family import NO_TARGET, Batch, Family, Site
from megalm.models.flops import matrix_flops, stack_flops
from megalm.models.gpt.model import Gpt
from megalm.models.gpt.samples import DocumentRows, GptRow, Windows
from megalm.models.gpt.text_bytes import TextBytes
from megalm.models.packing import pack, segments_and_positions, step_sizes


class GptFamily(Family[GptRow]):
    terms = ("next_token",)

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        assert isinstance(config.model, GptConfig) and config.model.vocab_size
        self._config, self._shape = config, config.model
        rows = config.model.rows
        self.index_options = IndexOptions(append_eod=rows.append_end)
        self._unscored = NO_TARGET if rows.score_end else tokenizer.special.get("eos", NO_TARGET)
        self._head_weights = config.model.hidden_size * config.model.vocab_size
        self._tokenizer, self._start = tokenizer, start_ids(tokenizer, config.model)
        self._bytes = TextBytes(tokenizer, config.model.vocab_size, self._start)

    @staticmethod
    def build_model(config: RunConfig, site: Site) -> Gpt:
        assert isinstance(config.model, GptConfig)
        return Gpt(config.model, site)

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> Samples[GptRow]:
        length, isolate = self._config.data.seq_length, self._shape.isolate_documents
        rows, end = self._shape.rows, None
        if rows.start and rows.append_end:
            end = self._tokenizer.require("eos", "model.rows.append_end")
        text = framed(corpus, self._start, end) if rows.start else corpus
        if (kind := rows.training if training else rows.held_out) == "documents":
            return DocumentRows(text, documents, length)
        return Windows(text, documents, length, isolate, training, blocks=kind == "blocks")

    def collate(self, micro_batches: Sequence[Sequence[GptRow]]) -> list[Batch]:
        tokens = [sum(len(row.ids) for row in rows) for rows in micro_batches]
        return list(map(self._batch, micro_batches, step_sizes(tokens, self._config)))

    def _batch(self, rows: Sequence[GptRow], size: int) -> Batch:
        shape = self._shape
        lengths = [length for row in rows for length in row.lengths]
        arrays = segments_and_positions(lengths, size, self._config.data.seq_length)
        arrays["ids"] = pack([row.ids for row in rows], size)
        arrays["targets"] = pack([row.targets for row in rows], size, NO_TARGET)
        arrays["targets"][arrays["targets"] == self._unscored] = NO_TARGET
        targets = arrays["targets"][arrays["targets"] != NO_TARGET]
        flops = stack_flops(shape, lengths, causal=True, window=shape.window)
        return Batch(
            arrays=arrays,
            size=size,
            counts={"next_token": len(targets)},
            tokens=sum(lengths),
            flops=flops + matrix_flops(self._head_weights, len(targets)),
            target_bytes=sum(self._bytes.of(row, self._unscored) for row in rows),
        )
