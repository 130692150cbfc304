"""How many parameters a model has, and where. Every config here must be resolved."""

from dataclasses import dataclass
from typing import Self

from megalm.config import BertConfig, BltConfig, GptConfig, Layout, ModelConfig, StackConfig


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


def parameter_count(config: ModelConfig) -> int:
    """Tied ones once, and without padding."""
    assert config.vocab_size
    parts = _parts(config, config.vocab_size)
    count = parts.first + parts.layer * config.layers + parts.last
    return count.split + count.whole + table_share(config, 1)


def held_by_rank(config: ModelConfig, layout: Layout, pipeline_rank: int) -> int:
    """With padding and tied copies, but without the n-gram tables."""
    parts = _parts(config, config.stored_vocabulary(layout.tensor))
    count = parts.layer * sum(layout.stage_layers[pipeline_rank :: layout.pipeline])
    if pipeline_rank == 0:
        count += parts.first
    if pipeline_rank == layout.pipeline - 1:
        count += parts.last + parts.tied * (layout.pipeline > 1)
    return count.split // layout.tensor + count.whole


def table_share(config: ModelConfig, ranks: int) -> int:
    if not isinstance(config, BltConfig):
        return 0
    return config.ngrams.tables * -(-config.ngrams.rows // ranks) * config.local.hidden_size


def _parts(config: ModelConfig, vocabulary: int) -> Parts:
    if isinstance(config, BltConfig):
        return _blt(config, vocabulary)
    if isinstance(config, BertConfig):
        return _bert(config, vocabulary)
    assert isinstance(config, GptConfig)
    norm = config.hidden_size * (1 if config.norm == "rmsnorm" else 2)
    return _stack(config, vocabulary, _layer(config, norm, config.bias), Count(), Count(0, norm))


def _layer(config: ModelConfig, norm: int, bias: bool) -> Count:
    count = Count(config.layer_matrix_weights, 2 * norm)
    if bias:
        qkv = config.hidden_size + 2 * config.head_size * config.key_value_heads
        count += Count(qkv + (1 + config.is_gated) * config.ffn_width, 2 * config.hidden_size)
    return count


def _stack(config: StackConfig, vocabulary: int, layer: Count, first: Count, last: Count) -> Parts:
    assert config.max_positions
    words = Count(vocabulary * config.hidden_size)
    first += words + Count(0, config.has_position_table * config.max_positions * config.hidden_size)
    tied = config.tie_embeddings
    return Parts(first, layer, last + words * (not tied), words * tied)


def _bert(config: BertConfig, vocabulary: int) -> Parts:
    width = config.hidden_size
    norm, dense = 2 * width, width * width + width
    first = Count(0, config.token_types * width + config.has_embedding_norm * norm)
    head = (config.norm_position == "pre") * norm + dense + norm
    head += config.sentence_order * (dense + 2 * width + 2)
    last = Count(config.output_bias * vocabulary, head)
    return _stack(config, vocabulary, _layer(config, norm, bias=True), first, last)


def _blt(config: BltConfig, vocabulary: int) -> Parts:
    width = config.local.hidden_size
    cross = Count(4 * width * width, 2 * width)
    encoder, decoder = (
        _layer(s, width, False) * s.layers for s in (config.encoder, config.decoder)
    )
    before = (vocabulary + config.slot_width) * width + config.global_projection_weights
    after = config.hidden_size * config.slot_width + width + vocabulary * width
    return Parts(
        first=encoder + cross * config.encoder_crosses + Count(0, before),
        layer=_layer(config, config.hidden_size, bias=False),
        last=decoder + cross * config.decoder_crosses + Count(0, after),
        tied=Count(),
    )
