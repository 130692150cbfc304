"""How a run is divided over its ranks, and the checks that its sizes divide."""

import heapq
import math
from dataclasses import dataclass
from functools import cache
from typing import Self

from megalm.config.layer import divisors
from megalm.config.run import RunConfig
from megalm.config.timeline import timeline
from megalm.errors import UserError


@dataclass(frozen=True)
class Layout:
    """The number of ranks in each kind of parallelism. The defaults describe a single process."""

    # The layers of each stage, virtual ones included, in forward order. Stage s is on pipeline
    # rank s % pipeline.
    stage_layers: tuple[int, ...]
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    sequence: bool = False  # whether the tensor ranks use sequence parallelism
    micro_batches: int = 1  # in one step, on one data-parallel rank
    context: int = 1
    expert: int = 1  # these ranks are among the data x context ranks, and add no more
    fsdp: int = 1  # those of the data x context ranks that shard one copy of the weights

    @classmethod
    def from_config(cls, config: RunConfig, world_size: int) -> Self:
        """Return the layout of a job of `world_size` ranks.

        Raise `UserError` if the model, or the batch of any phase, does not divide among them.
        """
        parallel = config.parallel
        _check_tensor_size(config)
        _check_context_size(config)
        stage_layers = _stage_layers(config)
        data = _data_parallel_size(config, world_size)
        _check_expert_size(config, data)
        micro_batches = _micro_batch_count(config, data)
        _check_batches_of_phases(config, world_size, data)
        # Experts need sequence parallelism, or every tensor rank would send them the same tokens.
        wants_sequence = parallel.sequence or config.model.experts is not None
        return cls(
            stage_layers=stage_layers,
            data=data,
            tensor=parallel.tensor,
            pipeline=parallel.pipeline,
            sequence=wants_sequence and parallel.tensor > 1,
            micro_batches=micro_batches,
            context=parallel.context,
            expert=parallel.expert,
            fsdp=_fsdp_size(config, data),
        )

    @property
    def world_size(self) -> int:
        return self.data * self.context * self.tensor * self.pipeline

    @property
    def expert_data(self) -> int:
        """The number of ranks that hold the same experts, and divide their optimizer state."""
        return self.data * self.context // self.expert

    @property
    def expert_fsdp(self) -> int:
        """The number of ranks that shard one copy of a rank's experts."""
        return max(self.fsdp // self.expert, 1)

    @property
    def fsdp_replicas(self) -> int:
        """The number of groups that each shard a copy of the weights. It is above 1 if hybrid."""
        return self.data * self.context // self.fsdp if self.fsdp > 1 else 1

    @property
    def chunks(self) -> int | None:
        """The model chunks on each pipeline rank. As in Megatron, None if there is only one."""
        chunks = len(self.stage_layers) // self.pipeline
        return chunks if chunks > 1 else None

    def chunk_layers(self, pipeline_rank: int) -> tuple[int, ...]:
        """Return the number of layers in each of a pipeline rank's model chunks."""
        return self.stage_layers[pipeline_rank :: self.pipeline]

    def __str__(self) -> str:
        text = f"data {self.data} x tensor {self.tensor} x pipeline {self.pipeline}"
        if self.context > 1:
            text += f" x context {self.context}"
        if self.expert > 1:
            text += f", experts over {self.expert}"
        if self.fsdp > 1:
            text += f", FSDP over {self.fsdp}"
        if self.sequence:
            text += ", sequence parallel"
        if self.pipeline > 1:
            text += f", layers per stage {list(self.stage_layers)}"
        return text


def _listed_divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))


def _context_factor_text(config: RunConfig) -> str:
    """Return " x parallel.context (n)" for a message, or nothing without context parallelism."""
    context = config.parallel.context
    return f" x parallel.context ({context})" if context > 1 else ""


def _check_tensor_size(config: RunConfig) -> None:
    tensor = config.parallel.tensor
    sizes = config.model.tensor_split_sizes()
    for key, size in sizes.items():
        if size % tensor:
            raise UserError(
                f"model.{key} ({size}) does not divide by parallel.tensor ({tensor}). "
                f"Tensor sizes that fit this model: {_listed_divisors(math.gcd(*sizes.values()))}."
            )


def _check_context_size(config: RunConfig) -> None:
    """Raise `UserError` unless the context ranks can divide each tensor rank's heads."""
    model = config.model
    parallel = config.parallel
    if parallel.context > 1 and not model.has_context_parallelism:
        raise UserError(
            f"A {model.family} model has no context parallelism. Set parallel.context=1."
        )
    rank_heads = model.heads // parallel.tensor
    if rank_heads % parallel.context:
        raise UserError(
            f"model.heads ({model.heads}) does not divide by parallel.tensor ({parallel.tensor}) x "
            f"parallel.context ({parallel.context}). Context sizes that fit: "
            f"{_listed_divisors(rank_heads)}."
        )


def _data_parallel_size(config: RunConfig, world_size: int) -> int:
    """Return the number of replicas, or raise `UserError` if ranks would be left over."""
    parallel = config.parallel
    if world_size % parallel.replica_ranks:
        raise UserError(
            f"parallel.tensor ({parallel.tensor}) x parallel.pipeline ({parallel.pipeline})"
            f"{_context_factor_text(config)} needs a multiple of {parallel.replica_ranks} "
            f"ranks, and there are {world_size}. Launch them with torchrun --nproc-per-node, "
            "or lower the sizes."
        )
    return world_size // parallel.replica_ranks


def _check_expert_size(config: RunConfig, data: int) -> None:
    """Raise `UserError` unless `parallel.expert` divides the experts and the ranks holding them."""
    size = config.parallel.expert
    if size == 1:
        return
    experts = config.model.experts
    if experts is None:
        raise UserError(
            f"parallel.expert is {size}, and the model has no experts. Set parallel.expert=1, or "
            "give a GPT model.experts."
        )
    ranks = data * config.parallel.context
    advice = f"Expert sizes that fit: {_listed_divisors(math.gcd(ranks, experts.count))}."
    if experts.count % size:
        raise UserError(
            f"model.experts.count ({experts.count}) does not divide by parallel.expert ({size}). "
            + advice
        )
    if ranks % size:
        raise UserError(
            f"parallel.expert ({size}) must divide the {data} data-parallel rank(s)"
            f"{_context_factor_text(config)}, which hold the experts. Launch more ranks, or "
            f"lower it. {advice}"
        )


def _fsdp_size(config: RunConfig, data: int) -> int:
    """Return the number of ranks that shard the weights, which is 1 without FSDP.

    The groups of hybrid sharding must divide the ranks, and each must hold all the experts. So a
    size is rounded up to the next that does, and a job may resume on any number of ranks. `auto`
    counts as false until it has been decided.
    """
    setting = config.parallel.fsdp
    ranks = data * config.parallel.context
    if setting is False or setting == "auto":
        return 1
    if setting is True:
        return ranks
    possible_sizes = [size for size in divisors(ranks) if size % config.parallel.expert == 0]
    return min((size for size in possible_sizes if size >= setting), default=ranks)


def _stage_layers(config: RunConfig) -> tuple[int, ...]:
    """Return the layers of each stage: `parallel.stage_layers` if set, or else balanced ones.

    Raise `UserError` if the pipeline's settings do not fit each other or the model's layers.
    """
    parallel = config.parallel
    layers = config.model.layers
    stages = parallel.pipeline * parallel.interleave
    if parallel.interleave > 1 and parallel.pipeline == 1:
        raise UserError("parallel.interleave above 1 needs parallel.pipeline above 1.")
    configured = parallel.stage_layers
    if configured is not None:
        if len(configured) != stages or sum(configured) != layers:
            raise UserError(
                f"parallel.stage_layers {list(configured)} must have parallel.pipeline x "
                f"parallel.interleave = {stages} entries that sum to model.layers ({layers})."
            )
        if 0 in configured[1:-1]:
            raise UserError("parallel.stage_layers: only the first and last entries may be 0.")
        return configured
    if stages > layers:
        raise UserError(
            f"model.layers ({layers}) is too few for parallel.pipeline x parallel.interleave = "
            f"{stages} stages. Use fewer stages."
        )
    first_cost, last_cost = config.model.end_stage_costs(config.data.seq_length)
    return _balance_layers(layers, stages, first_cost, last_cost)


@cache
def _balance_layers(
    layers: int, stages: int, first_cost: float, last_cost: float
) -> tuple[int, ...]:
    """Return each stage's number of layers, giving each layer to the stage with the least work.

    The costs are the other work of the first and the last stage, in units of one layer. A tie goes
    to the later stage, which holds the activations of fewer micro-batches.
    """
    counts = [0] * stages
    other_work = [0.0] * stages
    other_work[0] += first_cost
    other_work[-1] += last_cost
    heap = [(other_work[stage], -stage) for stage in range(stages)]  # negated for the ties
    heapq.heapify(heap)
    for _ in range(layers):
        _, negated_stage = heap[0]
        stage = -negated_stage
        counts[stage] += 1
        heapq.heapreplace(heap, (counts[stage] + other_work[stage], negated_stage))
    return tuple(counts)


def _check_batches_of_phases(config: RunConfig, world_size: int, data: int) -> None:
    """Raise `UserError` if the batch of a phase, or of a step of the ramp, does not divide."""
    if not config.has_phases:
        return
    for span in timeline(config):
        prefix = f"From step {span.start.step + 1:,}, "
        _micro_batch_count(span.config.fit_micro_batch(world_size), data, prefix)
    # The timeline lacks the phases that the run is not expected to reach.
    for number, phase in enumerate(config.phase_configs()[1:]):
        _micro_batch_count(phase.fit_micro_batch(world_size), data, f"In phases.{number}, ")


def _micro_batch_count(config: RunConfig, data: int, message_prefix: str = "") -> int:
    """Return the number of micro-batches that each of `data` replicas runs in a step.

    Raise `UserError`, beginning with `message_prefix`, if the global batch does not divide into
    whole micro-batches, or if their number does not suit interleaving.
    """
    train = config.train
    parallel = config.parallel
    count, leftover_samples = divmod(train.global_batch_size, train.micro_batch_size * data)
    if leftover_samples:
        remedy = "Add train.micro_batch_size=auto"
        if train.global_batch_size % data:  # then no micro-batch divides it
            remedy = "Use another number of ranks"
        raise UserError(
            f"{message_prefix}train.global_batch_size ({train.global_batch_size}) does not divide "
            f"by train.micro_batch_size ({train.micro_batch_size}) x {data} data-parallel rank(s). "
            f"{remedy}, or make the global batch a multiple of "
            f"{train.micro_batch_size * data}."
        )
    if parallel.interleave > 1 and count % parallel.pipeline:
        raise UserError(
            f"{message_prefix}parallel.interleave needs the micro-batches of a step ({count} on "
            f"each rank) to divide by parallel.pipeline ({parallel.pipeline}). Change "
            "train.micro_batch_size or train.global_batch_size."
        )
    return count
