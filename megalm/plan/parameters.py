"""How many parameters a model has, and where. Every config here must be resolved."""

from dataclasses import dataclass
from typing import Self

from megalm.config import BertConfig, BltConfig, GptConfig, Layout, StackConfig, TransformerShape


@dataclass(frozen=True)
class Count:
    split: int = 0  # divided among the tensor ranks
    whole: int = 0  # on each of them

    def __add__(self, other: Self) -> Self:
        return type(self)(self.split + other.split, self.whole + other.whole)

    def __mul__(self, times: int) -> Self:
        return type(self)(self.split * times, self.whole * times)


@dataclass(frozen=True)
class Parts:
    first: Count  # what the first stage holds beside its layers
    layer: Count
    last: Count
    tied: Count  # the last stage's copy of the first one's embeddings


def parameter_count(shape: TransformerShape) -> int:
    """Tied ones once, and without padding."""
    assert shape.vocab_size
    parts = _parts(shape, shape.vocab_size)
    count = parts.first + parts.layer * shape.layers + parts.last
    return count.split + count.whole + table_share(shape, 1)


def held_by_rank(shape: TransformerShape, layout: Layout, pipeline_rank: int) -> int:
    """With padding and tied copies, but without the n-gram tables."""
    parts = _parts(shape, shape.stored_vocabulary(layout.tensor))
    count = parts.layer * sum(layout.stage_layers[pipeline_rank :: layout.pipeline])
    if pipeline_rank == 0:
        count += parts.first
    if pipeline_rank == layout.pipeline - 1:
        count += parts.last + parts.tied * (layout.pipeline > 1)
    return count.split // layout.tensor + count.whole


def table_share(shape: TransformerShape, ranks: int) -> int:
    if not isinstance(shape, BltConfig):
        return 0
    return shape.ngrams.tables * -(-shape.ngrams.rows // ranks) * shape.local.hidden_size


def _parts(shape: TransformerShape, vocabulary: int) -> Parts:
    if isinstance(shape, BltConfig):
        return _blt(shape, vocabulary)
    if isinstance(shape, BertConfig):
        return _bert(shape, vocabulary)
    assert isinstance(shape, GptConfig)
    norm = shape.hidden_size * (1 if shape.norm == "rmsnorm" else 2)
    return _stack(shape, vocabulary, _layer(shape, norm, shape.bias), Count(), Count(0, norm))


def _layer(shape: TransformerShape, norm: int, bias: bool) -> Count:
    count = Count(shape.layer_matrix_weights, 2 * norm)
    if bias:
        qkv = shape.hidden_size + 2 * shape.head_size * shape.key_value_heads
        count += Count(qkv + (1 + shape.is_gated) * shape.ffn_width, 2 * shape.hidden_size)
    return count


def _stack(shape: StackConfig, vocabulary: int, layer: Count, first: Count, last: Count) -> Parts:
    assert shape.max_positions
    words = Count(vocabulary * shape.hidden_size)
    first += words + Count(0, shape.has_position_table * shape.max_positions * shape.hidden_size)
    tied = shape.tie_embeddings
    return Parts(first, layer, last + words * (not tied), words * tied)


def _bert(shape: BertConfig, vocabulary: int) -> Parts:
    width = shape.hidden_size
    norm, dense = 2 * width, width * width + width
    first = Count(0, shape.token_types * width + shape.has_embedding_norm * norm)
    head = (shape.norm_position == "pre") * norm + dense + norm
    head += shape.sentence_order * (dense + 2 * width + 2)
    last = Count(shape.output_bias * vocabulary, head)
    return _stack(shape, vocabulary, _layer(shape, norm, bias=True), first, last)


def _blt(shape: BltConfig, vocabulary: int) -> Parts:
    width = shape.local.hidden_size
    cross = Count(4 * width * width, 2 * width)
    encoder, decoder = (_layer(s, width, False) * s.layers for s in (shape.encoder, shape.decoder))
    before = (vocabulary + shape.slot_width) * width + shape.global_projection_weights
    after = shape.hidden_size * shape.slot_width + width + vocabulary * width
    return Parts(
        first=encoder + cross * shape.encoder_crosses + Count(0, before),
        layer=_layer(shape, shape.hidden_size, bias=False),
        last=decoder + cross * shape.decoder_crosses + Count(0, after),
        tied=Count(),
    )
