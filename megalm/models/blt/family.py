import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megalm.config import BltConfig, RunConfig
from megalm.data.corpus import Corpus
from megalm.data.encoding import IndexOptions
from megalm.data.mixture import Samples
from megalm.data.patches.patcher import FOLDER, Patcher, folder_beside
from megalm.data.patches.store import open_patches
from megalm.data.spans import Spans
from megalm.data.tokenizer import ByteTokenizer, Tokenizer
from megalm.errors import UserError
from megalm.models.blt.batches import byte_segments, patch_segments, row_arrays
from megalm.models.blt.model import Blt
from megalm.models.blt.pipeline import sent_rows
from megalm.models.blt.samples import BltRow, MetasRows, ScoredRows, TrainingRows
from megalm.models.family import Batch, Family, Site
from megalm.models.flops import attention_flops, matrix_flops, stack_flops
from megalm.models.packing import fitted_size, padded_size

log = logging.getLogger(__name__)


class BltFamily(Family[BltRow]):
    terms = ("next_byte",)
    index_options = IndexOptions()

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        assert isinstance(config.model, BltConfig) and config.model.row_bytes
        self._config, self._shape = config, config.model
        self._longest = config.model.row_bytes, config.data.seq_length
        self._patches: dict[Corpus, Corpus] = {}
        self._patcher = Patcher(config.model.patching)

    @staticmethod
    def build_model(config: RunConfig, site: Site) -> Blt:
        assert isinstance(config.model, BltConfig)
        return Blt(config.model, config.data.seq_length, site)

    def accept(self, corpora: Sequence[Corpus]) -> dict[str, Any]:
        rule, patchers = self._shape.patching, []
        for corpus in corpora:
            self._patches[corpus], patcher = open_patches(corpus, rule)
            patchers.append(patcher)
            if patcher.identity != patchers[0].identity:
                raise UserError(
                    f"The sources are patched differently. {corpora[0].name}: {patchers[0]}. "
                    f"{corpus.name}: {patcher}. Run `megalm patch` on all of them with one "
                    "--entropy-model and one --threshold."
                )
            if rule.mode != "entropy" and folder_beside(corpus.prefix).exists():
                log.warning(
                    "model.patching.mode is %s, so the entropies of %s are not used.",
                    rule.mode,
                    corpus.name,
                )
        self._patcher = max(patchers, key=lambda patcher: patcher.model_folder is not None)
        log.info("Patches: %s", self._patcher)
        return {"patches": self._patcher.identity}

    def save_preparation(self, folder: Path) -> None:
        self._patcher.copy_model(folder / FOLDER)
        self._patcher.write_record(folder / FOLDER)

    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> Samples[BltRow]:
        most_bytes, length = self._longest
        part = corpus, self._patches[corpus], documents, length, most_bytes
        if not training:
            return ScoredRows(*part)
        return MetasRows(*part) if self._shape.packing == "meta" else TrainingRows(*part)

    def collate(self, micro_batches: Sequence[Sequence[BltRow]]) -> list[Batch]:
        """Each has the size that its own rows need. Only what stages send is of one size."""
        tensor = self._config.parallel.tensor
        sizes = [
            (
                padded_size(sum(len(row.ids) for row in rows), tensor),
                fitted_size(1 + sum(int(row.ends.sum()) for row in rows), self._config),
            )
            for rows in micro_batches
        ]
        sent = max(sent_rows(self._shape, *size, tensor) for size in sizes)
        return [self._batch(*pair, sent) for pair in zip(micro_batches, sizes, strict=True)]

    def _batch(self, rows: Sequence[BltRow], sizes: tuple[int, int], sent: int) -> Batch:
        tokens = sum(len(row.ids) for row in rows)
        return Batch(
            arrays=row_arrays(rows, self._shape, sizes, self._longest),
            size=sent,
            counts={"next_byte": tokens},
            tokens=tokens,
            flops=self._flops(rows),
            target_bytes=sum(int((row.targets != ByteTokenizer.BOS).sum()) for row in rows),
            dropped_tokens=sum(row.dropped for row in rows),
            inner_size=sizes[1],
        )

    def _flops(self, rows: Sequence[BltRow]) -> float:
        shape = self._shape
        in_bytes = [length for row in rows for length in byte_segments(row)]
        in_patches = [n for row in rows for n in patch_segments(row, shape.isolate_documents)]
        around = sum(shape.multiplications_around(sum(in_bytes), sum(in_patches)))
        local = (
            attention_flops(stack, in_bytes, causal=True, window=shape.local.window)
            for stack in (shape.encoder, shape.decoder)
        )
        return matrix_flops(around, 1) + sum(local) + stack_flops(shape, in_patches, causal=True)
