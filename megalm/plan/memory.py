"""The memory that each rank needs. The state is counted, and the activations are estimated."""

import math
from dataclasses import dataclass

from megalm.config import BertConfig, BltConfig, Layout, ModelConfig, RunConfig
from megalm.plan.parameters import held_by_rank, table_share

LOGITS_AT_ONCE = 2**28  # of the output layer over a large vocabulary
_FP32 = 4
_DISTINCT_NGRAMS = 1 / 3  # of the lookups in four rows of English


@dataclass(frozen=True)
class RankMemory:
    """In bytes."""

    ranks: tuple[int, int]  # the first and the last that hold this stage
    parameters: int  # a count, with the share of the n-gram tables
    weights: int
    gradients: int
    optimizer: int
    tables: int  # their weights, gradients and moments
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.tables + self.activations


def memory_by_rank(config: RunConfig, layout: Layout) -> list[RankMemory]:
    """One entry for each pipeline rank. `config` must be resolved."""
    activations, peers = _Activations(config, layout), layout.data * layout.tensor
    tables = table_share(config.model, peers * layout.pipeline)
    state = 2 * _FP32 if activations.value == _FP32 else 3 * _FP32  # moments, and master weights
    memory = []
    for rank in range(layout.pipeline):
        held = held_by_rank(config.model, layout, rank)
        memory.append(
            RankMemory(
                ranks=(rank * peers, (rank + 1) * peers - 1),
                parameters=held + tables,
                weights=held * activations.value,
                gradients=held * _FP32,
                optimizer=held * state // layout.data,
                tables=tables * 4 * _FP32,
                activations=round(activations.of_rank(rank)),
            )
        )
    return memory


class _Activations:
    """What full rows keep for their backward pass, under fused attention and without dropout."""

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.value = _FP32 if config.train.precision == "fp32" else 2
        self._model_config, self._layout = config.model, layout
        self._rows = config.train.micro_batch_size
        self._positions = self._rows * config.data.seq_length
        self._recomputes = config.train.recompute == "full"

    def of_rank(self, rank: int) -> float:
        layout, chunks = self._layout, self._layout.chunks or 1
        # Forward passes that a schedule makes before its first backward pass, and one more.
        ahead = layout.pipeline - rank - 1
        passes = 1 + (2 * ahead + (chunks - 1) * layout.pipeline if chunks > 1 else ahead)
        in_flight = min(passes / chunks, layout.micro_batches)
        layers = sum(layout.stage_layers[rank :: layout.pipeline])
        total = self._stack(self._model_config, self._positions, layers, in_flight)
        if rank == 0:
            total += self._before(in_flight)
        return total + (self._after() if rank == layout.pipeline - 1 else 0)

    def _stack(self, stack: ModelConfig, tokens: int, layers: int, in_flight: float) -> float:
        width, keys = stack.hidden_size, stack.head_size * stack.key_value_heads
        inner = 2 * (width + keys) + (3 if stack.is_gated else 2) * stack.ffn_width
        layer = self._size(tokens, 4 * width, inner)
        if self._recomputes and layers:
            return in_flight * layers * self._size(tokens, width, 0) + layer
        return in_flight * layers * layer

    def _before(self, in_flight: float) -> float:
        config, layout = self._model_config, self._layout
        if not isinstance(config, BltConfig):
            return 0
        bytes_, width = self._bytes(config), config.local.hidden_size
        kept = config.encoder_crosses * self._cross(
            config, self._positions * config.cross.slots, bytes_
        )
        kept += self._size(self._positions, 2 * config.slot_width, 0)
        total = self._stack(config.encoder, bytes_, config.encoder.layers, in_flight)
        if layout.data * layout.tensor * layout.pipeline > 1:  # borrowed rows, and their gradient
            lookups = bytes_ / layout.tensor * (layout.micro_batches if layout.pipeline > 1 else 1)
            rows = config.ngrams.rows * -math.expm1(
                -_DISTINCT_NGRAMS * lookups / config.ngrams.rows
            )
            total += config.ngrams.tables * rows * width * (self.value + _FP32)
        return total + in_flight * kept + self._cross_core(config) * (layout.pipeline > 1)

    def _after(self) -> float:
        config, tensor = self._model_config, self._layout.tensor
        vocabulary = config.stored_vocabulary(tensor)
        if not isinstance(config, BltConfig):  # a slice of the logits, and the gradients of all
            scored = self._positions * (
                config.masking.rate if isinstance(config, BertConfig) else 1
            )
            logits = min(scored * vocabulary / tensor, LOGITS_AT_ONCE)
            return 2 * logits * self.value + vocabulary / tensor * config.hidden_size * _FP32
        bytes_, logits = self._bytes(config), vocabulary * (self.value + _FP32)
        cross = self._cross(config, bytes_, self._positions * config.cross.slots)
        blocks = self._stack(config.decoder, bytes_, config.decoder.layers, 1)
        return blocks + config.decoder_crosses * cross + self._cross_core(config) + bytes_ * logits

    def _cross(self, config: BltConfig, queries: int, keys: int) -> float:
        width = config.local.hidden_size
        return self._size(queries + keys, 2 * width, 2 * width)

    def _cross_core(self, config: BltConfig) -> float:
        """One at a time holds gathered keys and values, and a gradient, in fp32."""
        return 3 * _FP32 * self._bytes(config) * config.slot_width / self._layout.tensor

    def _bytes(self, config: BltConfig) -> int:
        assert config.row_bytes
        return self._rows * config.row_bytes

    def _size(self, tokens: int, outer: int, inner: int) -> float:
        """Tensor ranks divide the `inner` values; the `outer` ones only with the sequence."""
        tensor = self._layout.tensor
        return (
            tokens
            * self.value
            * (outer / (tensor if self._layout.sequence else 1) + inner / tensor)
        )


def remedies(config: RunConfig, layout: Layout) -> list[str]:
    """The settings that would still save memory, the cheapest first."""
    train = config.train
    helps = {
        f"train.micro_batch_size below {train.micro_batch_size}": train.micro_batch_size > 1,
        "train.precision=bf16": train.precision == "fp32",
        "parallel.sequence=true": layout.tensor > 1 and not config.parallel.sequence,
        "train.recompute=full": train.recompute != "full",
        f"parallel.tensor above {layout.tensor}": True,
        f"parallel.pipeline above {layout.pipeline}": True,
        "more GPUs, which share the optimizer's state": True,
    }
    return [remedy for remedy, applies in helps.items() if applies]
