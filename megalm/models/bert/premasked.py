"""BERT's rows, where the source has masked them already."""

import numpy as np

from megalm.config import BertConfig
from megalm.data import premasked
from megalm.data.corpus import Corpus
from megalm.data.sources import check_ids
from megalm.data.spans import Spans
from megalm.errors import UserError
from megalm.models.bert.samples import BertRow


class PremaskedRows:
    notes = ("the rows are masked already, so model.masking.unit and rate do not apply",)

    def __init__(
        self,
        corpus: Corpus,
        documents: Spans,
        length: int,
        shape: BertConfig,
        shards: premasked.Shards,
    ) -> None:
        self._corpus, self._documents = corpus, documents
        self._targets, self._types = map(corpus.sibling, (premasked.TARGETS, premasked.TYPES))
        self._full, self._most = shards.list_length, shape.masking.most
        self.shard_rows = len(documents) / shards.training
        assert shape.vocab_size
        check_ids(self._targets, shape.vocab_size, "data.blend", offset=1)
        if shape.sentence_order:
            raise UserError(f"{corpus.name} is pre-masked, so set model.sentence_order=false.")
        (longest,) = corpus.derived("longest", [], lambda: corpus.sequence_lengths().max()[None])
        if longest > length:
            raise UserError(f"{corpus.name} has rows of {longest} tokens; raise data.seq_length.")
        if (types := self._types.id_range()[1] + 1) > max(shape.token_types, 1):
            raise UserError(f"{corpus.name} has {types} token types; raise model.token_types.")

    def __len__(self) -> int:
        return len(self._documents)

    def row(self, item: int, pass_seed: int, row_seed: int) -> BertRow:
        start, end = self._corpus.document_starts[self._documents[item] :][:2]
        ids, types, targets = (
            c.read(start, end) for c in (self._corpus, self._types, self._targets)
        )
        at = np.flatnonzero(targets)
        if len(at) == self._full:  # the only rows that their own trainer caps
            at = at[: self._most]
        return BertRow(ids, types, at, targets[at] - 1, swapped=False)
