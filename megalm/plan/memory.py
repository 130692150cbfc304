"""The memory that each rank needs. The state is counted, and the activations are estimated."""

from dataclasses import dataclass

from megalm.config import LayerConfig, Layout, RunConfig, spec_of
from megalm.config.model import FP32, LOGITS_AT_ONCE
from megalm.plan.parameters import held_by_rank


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
    activations, peers = Activations(config, layout), layout.world_size // layout.pipeline
    tables = spec_of(config.model).unreplicated_parameters(layout.world_size)
    state = 2 * FP32 if activations.value == FP32 else 3 * FP32  # moments, and master weights

    def of_rank(rank: int) -> RankMemory:
        held = held_by_rank(config.model, layout, rank)
        muon = muon_buffers(config, layout, rank) - FP32 * _muon_share(config, layout, rank)
        return RankMemory(
            ranks=(rank * peers, (rank + 1) * peers - 1),
            parameters=held + tables,
            weights=held * activations.value,
            gradients=held * FP32,
            optimizer=held * state // (layout.data * layout.context) + muon,
            tables=tables * 4 * FP32,
            activations=round(activations.of_rank(rank)),
        )

    return list(map(of_rank, range(layout.pipeline)))


def muon_buffers(config: RunConfig, layout: Layout, rank: int) -> int:
    """What a rank sends in one exchange, the tensor that it owns, and an iteration's products."""
    if not (share := _muon_share(config, layout, rank)):
        return 0
    matrices = config.model.matrices.values()
    whole = max(sum(matrix.outputs) * matrix.inputs for matrix in matrices)
    sides = [(rows, matrix.inputs) for matrix in matrices for rows in matrix.outputs]
    products = max(2 * m * n + 2 * min(m, n) ** 2 for m, n in sides)
    value = 2 if config.train.precision in ("bf16", "fp8") else FP32
    return value * (min(share, whole * layout.data) + 2 * whole + products)


def _muon_share(config: RunConfig, layout: Layout, rank: int) -> int:
    """The weights of which a rank keeps one moment, and not two."""
    if config.optimizer.name != "muon":
        return 0
    # Without a vocabulary, all that the tensor ranks divide beside the layers is such matrices.
    model, parts = config.model, spec_of(config.model).parameters(0)
    count = model.layer_matrix_weights * sum(layout.stage_layers[rank :: layout.pipeline])
    count += parts.first.split * (rank == 0) + parts.last.split * (rank == layout.pipeline - 1)
    return count // (layout.data * layout.tensor)


class Activations:
    """The bytes that full samples keep for their backward pass, under fused attention and without
    dropout."""

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.value = FP32 if config.train.precision == "fp32" else 2
        self.layout, self.samples = layout, config.train.micro_batch_size
        self.positions = self.samples * config.data.seq_length
        self._model, self._is_checkpointed = config.model, config.train.recompute == "full"

    def of_rank(self, rank: int) -> float:
        layout, chunks, spec = self.layout, self.layout.chunks or 1, spec_of(self._model)
        # Forward passes that a schedule makes before its first backward pass, and one more.
        ahead = layout.pipeline - rank - 1
        passes = 1 + (2 * ahead + (chunks - 1) * layout.pipeline if chunks > 1 else ahead)
        in_flight = min(passes / chunks, layout.micro_batches)
        layers = sum(layout.stage_layers[rank :: layout.pipeline])
        total = self.stack(self._model.changed(layers=layers), self.positions, in_flight)
        if rank == 0:
            total += spec.first_stage_activations(self, in_flight)
        return total + (spec.last_stage_activations(self) if rank == layout.pipeline - 1 else 0)

    def stack(self, stack: LayerConfig, tokens: int, in_flight: float) -> float:
        matrices = stack.matrices.values()
        inner = sum(sum(m.outputs) if m.is_column_parallel else m.inputs for m in matrices)
        layer = self.size(tokens, 4 * stack.hidden_size, inner)
        if self._is_checkpointed and stack.layers:
            return in_flight * stack.layers * self.size(tokens, stack.hidden_size, 0) + layer
        return in_flight * stack.layers * layer

    def head(self, scored_share: float) -> float:
        """A slice of the logits, and the gradient of the output layer."""
        vocabulary = self._model.stored_vocabulary(self.layout.tensor) / self.layout.tensor
        logits = min(self.positions * scored_share * vocabulary, LOGITS_AT_ONCE)
        return 2 * logits * self.value + vocabulary * self._model.hidden_size * FP32

    def size(self, tokens: int, outer: int, inner: int) -> float:
        """Tensor ranks divide the `inner` values; the `outer` ones only with the sequence."""
        tensor = self.layout.tensor
        shares = tensor if self.layout.sequence else 1
        return tokens * self.value * (outer / shares + inner / tensor)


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
