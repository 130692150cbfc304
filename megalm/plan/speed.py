"""Estimates a run's time from its FLOPs, its memory traffic and its collectives.

Matrix products, attention, the kernels that memory bandwidth limits and the optimizer each have
their own rate. `benchmarks/estimates.py` compares the result with measurements and the roofline.
Every config here must be resolved.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from megalm.config import Layout, RunConfig
from megalm.config.model import MAX_FLASH_CHANNELS
from megalm.config.timeline import Span, planned_progress, timeline
from megalm.family.activations import bytes_per_value, checkpointed_layer_count
from megalm.kernels.graph_rule import graphs_obstacle
from megalm.plan.activations import representative_pipeline_ranks
from megalm.plan.fsdp import rank_units
from megalm.plan.micro_batch import fit_phase_to_layout
from megalm.plan.parameters import optimizer_ranks, parameter_count
from megalm.plan.traffic import Exchange, UnitExchanges, step_exchanges, unit_exchanges
from megalm.plan.work import SampleWork, Work

H100_TFLOPS = 989.0
H100_BANDWIDTH = 3.35e12  # of its memory, in bytes per second
# The bytes that one GPU sends in a second.
WITHIN_NODE_BANDWIDTH = 300e9
BETWEEN_NODES_BANDWIDTH = 40e9
_LATENCY_SECONDS = 5e-6  # for each further rank of a collective

# The speed of large matrix products, as a share of the 16-bit peak. Except for fp32, these and
# `_BANDWIDTH_SHARE` are fitted to whole steps on an H200.
_PRODUCT_SHARE = {"bf16": 0.72, "fp16": 0.72, "fp8": 1.05, "fp32": 0.05}
_BANDWIDTH_SHARE = 0.58  # of the memory's bandwidth, in the kernels that it limits
_FP32_ATTENTION_SHARE = 0.1  # of attention's speed in 16 bits
# A rank's matrix products run at half speed with so few rows, and again with so small a width.
_HALF_SPEED_ROWS = 256
_HALF_SPEED_WIDTH = 110
_UPDATE_BYTES_PER_PARAMETER = 46  # moved by clipping, Adam and the copy to 16 bits
# For each weight, times the hidden size: 5 iterations of 2 products, at 2 FLOPs a multiplication.
_MUON_FLOPS = 20
_LAYER_LAUNCH_SECONDS = 1.5e-3  # for the host to launch a layer's two passes without CUDA graphs
_MIN_EXPOSED_SHARE = 0.1  # of a collective's time that remains when it overlaps with compute


@dataclass(frozen=True)
class Cluster:
    """The GPUs that a run is planned for.

    In the methods, a group has `ranks` members whose global ranks are `stride` apart.
    """

    gpus: int
    per_node: int = 8
    tflops: float = H100_TFLOPS  # one GPU's dense 16-bit peak
    bandwidth: float | None = None  # of one GPU's memory, in bytes per second

    @property
    def memory_bandwidth(self) -> float:
        """The value of `bandwidth`. By default it has the same ratio to the peak as an H100's."""
        return self.bandwidth or H100_BANDWIDTH * self.tflops / H100_TFLOPS

    def ring_seconds(self, total_bytes: float, ranks: int, stride: int) -> float:
        """Return the time of an all-gather or a reduce-scatter of a tensor of `total_bytes`."""
        local_ranks = self._ranks_in_one_node(ranks, stride)
        bandwidth = WITHIN_NODE_BANDWIDTH
        if local_ranks < ranks:  # each of the group's ranks in a node brings a network card
            bandwidth = min(local_ranks * BETWEEN_NODES_BANDWIDTH, WITHIN_NODE_BANDWIDTH)
        return (ranks - 1) * (total_bytes / ranks / bandwidth + _LATENCY_SECONDS)

    def exchange_seconds(self, exchanges: list[Exchange]) -> float:
        """Return the time of these exchanges, one after the other."""
        return sum(self.ring_seconds(*exchange) for exchange in exchanges)

    def all_to_all_seconds(self, rank_bytes: float, ranks: int, stride: int) -> float:
        """Return the time of an all-to-all to which each rank brings `rank_bytes`."""
        local_ranks = self._ranks_in_one_node(ranks, stride)
        # A rank sends within its node and beyond it at the same time, and waits for the slower.
        seconds_per_byte = max(
            (local_ranks - 1) / WITHIN_NODE_BANDWIDTH,
            (ranks - local_ranks) / BETWEEN_NODES_BANDWIDTH,
        )
        return rank_bytes / ranks * seconds_per_byte + (ranks - 1) * _LATENCY_SECONDS

    def _ranks_in_one_node(self, ranks: int, stride: int) -> int:
        """Return how many of a group's ranks share a node.

        Groups that do not tile a node evenly are taken to straddle two nodes or more.
        """
        if self.gpus <= self.per_node or self.per_node % (ranks * stride) == 0:
            return ranks
        return max(min(self.per_node // stride, ranks // 2), 1)


class _PassSeconds(NamedTuple):
    """The time of something in a micro-batch's forward pass, and in its backward pass."""

    forward: float
    backward: float


class _GatherSeconds(NamedTuple):
    """The time of FSDP's exchanges for one micro-batch on a pipeline rank. Without FSDP it is 0."""

    layer: _PassSeconds
    ends: _PassSeconds  # of the output layer and BLT's local layers
    exposed: float  # of the root and the embeddings, with which the passes begin and end


class StateSeconds(NamedTuple):
    """The times that a layout spends on the model's state, none of which depends on the batch."""

    sync: float  # of the exchanges that come once in a step
    update: float  # of the optimizer
    gathers: dict[int, _GatherSeconds]  # for each pipeline rank that may be the slowest


class Cost(NamedTuple):
    """The totals of some steps, over all ranks. `seconds` is wall-clock time."""

    tokens: float
    flops: float
    seconds: float


def spans_to_run(config: RunConfig) -> list[Span]:
    """Return the run's spans, each of which is consecutive steps with the same settings.

    An anneal, which branches from another run's checkpoint, takes only the steps after that.
    """
    if not config.anneal.after_step:
        return list(timeline(config))
    progress = planned_progress(config, config.anneal.after_step)
    # An anneal's phases have all begun, even if the planned count of tokens falls short of that.
    phase_boundaries = [phase.from_tokens for phase in config.phases if phase.from_tokens]
    tokens = max([progress.tokens, *phase_boundaries])
    return list(timeline(config, replace(progress, tokens=tokens)))


def run_cost(config: RunConfig, layout: Layout, cluster: Cluster) -> Cost:
    """Return the cost of the whole run, if all of its samples are full."""
    costs = [span_cost(span, layout, cluster) for span in spans_to_run(config)]
    return Cost(
        tokens=sum(cost.tokens for cost in costs),
        flops=sum(cost.flops for cost in costs),
        seconds=sum(cost.seconds for cost in costs),
    )


def span_cost(span: Span, layout: Layout, cluster: Cluster) -> Cost:
    """Return the cost of a span. A span whose end is not known counts as one step."""
    steps = span.steps or 1
    phase, phase_layout = fit_phase_to_layout(span.config, layout)
    work = SampleWork.from_config(phase)
    state = state_seconds(phase, layout, cluster)
    seconds = step_seconds(phase, phase_layout, cluster, work, state)
    samples = steps * phase.train.global_batch_size
    return Cost(
        tokens=steps * span.step_tokens, flops=samples * work.flops, seconds=steps * seconds
    )


def step_seconds(
    phase: RunConfig, layout: Layout, cluster: Cluster, work: SampleWork, state: StateSeconds
) -> float:
    """Return a step's time.

    `work` is the phase's, and `state` is the result of `state_seconds`. They are passed in because
    the search for layouts reuses them.
    """
    micro_batch_seconds = _slowest_rank_seconds(phase, layout, cluster, work, state.gathers)
    chunks = layout.chunks or 1
    bubble_micro_batches = (layout.pipeline - 1) / chunks
    pipeline_seconds = micro_batch_seconds * (layout.micro_batches + bubble_micro_batches)
    # Only the first micro-batch can hide the weights' gathering, and the last the gradients' sum.
    hidden_seconds = micro_batch_seconds / chunks if phase.parallel.overlap else 0
    return pipeline_seconds + _exposed_seconds(state.sync, hidden_seconds) + state.update


def _exposed_seconds(exchange_seconds: float, compute_seconds: float) -> float:
    """Return the time that an exchange adds to the compute that it overlaps with."""
    return max(exchange_seconds - compute_seconds, _MIN_EXPOSED_SHARE * exchange_seconds)


def _with_gathers(seconds: float, gathers: _PassSeconds, recompute_seconds: float = 0) -> float:
    """Return the time of two passes that compute for `seconds`, with FSDP's exchanges."""
    forward = seconds / 3
    backward = seconds - forward + recompute_seconds
    exposed = _exposed_seconds(gathers.forward, forward)
    exposed += _exposed_seconds(gathers.backward, backward)
    return forward + backward + exposed


def _slowest_rank_seconds(
    phase: RunConfig,
    layout: Layout,
    cluster: Cluster,
    work: SampleWork,
    gathers_by_rank: dict[int, _GatherSeconds],
) -> float:
    """Return the time of one micro-batch's two passes on the slowest pipeline rank."""
    model = phase.model
    train = phase.train
    unit_times = _unit_times(phase, layout, cluster)
    hidden_bytes = _rank_tokens(phase, layout) * model.hidden_size * bytes_per_value(phase)

    compute = unit_times.seconds(work.layers) / model.layers
    collectives = _layer_collective_seconds(phase, layout, cluster, hidden_bytes)
    has_flash = train.precision != "fp32" and max(model.head_sizes) <= MAX_FLASH_CHANNELS
    has_cuda_graphs = not graphs_obstacle(phase, layout, train.kernels, has_flash)
    launch = 0 if has_cuda_graphs else _LAYER_LAUNCH_SECONDS
    # A layer takes as long as the GPU's two passes, or as the host needs to launch them.
    layer_seconds = max(compute + 2 * collectives, launch)
    # A forward pass is a third of the two passes' compute.
    recompute_seconds = max(compute / 3 + collectives, launch / 3)
    transfer_seconds = _pipeline_transfer_seconds(layout, cluster, hidden_bytes)

    def rank_seconds(rank: int) -> float:
        gathers = gathers_by_rank[rank]
        chunk_layers = layout.chunk_layers(rank)
        checkpointed = sum(checkpointed_layer_count(train, layers) for layers in chunk_layers)
        seconds = (sum(chunk_layers) - checkpointed) * _with_gathers(layer_seconds, gathers.layer)
        seconds += checkpointed * _with_gathers(layer_seconds, gathers.layer, recompute_seconds)
        end_seconds = 0.0
        if rank == 0:
            end_seconds += unit_times.seconds(work.first)
        if rank == layout.pipeline - 1:
            end_seconds += unit_times.seconds(work.last)
        seconds += _with_gathers(end_seconds, gathers.ends)
        return seconds + gathers.exposed + transfer_seconds

    return max(rank_seconds(rank) for rank in gathers_by_rank)


def _rank_tokens(phase: RunConfig, layout: Layout) -> float:
    """Return the tokens of a micro-batch that one context rank has."""
    return phase.train.micro_batch_size * phase.data.seq_length / layout.context


class _UnitTimes(NamedTuple):
    """The seconds that a rank spends on a micro-batch, for each unit of one sample's `Work`."""

    product_flop: float
    attention_flop: float
    value_moved: float

    def seconds(self, work: Work) -> float:
        """Return a rank's time for a micro-batch of samples that each take this work."""
        return (
            work.product_flops * self.product_flop
            + work.attention_flops * self.attention_flop
            + work.values_moved * self.value_moved
        )


def _unit_times(phase: RunConfig, layout: Layout, cluster: Cluster) -> _UnitTimes:
    """Return a rank's seconds for each unit of each kind of work, at its matrices' sizes."""
    model = phase.model
    train = phase.train
    peak_flops = 1e12 * cluster.tflops

    rows = _rank_tokens(phase, layout)
    if model.experts:  # an expert's products have only the tokens that are routed to it
        rows *= model.experts.active * layout.expert / model.experts.count
    width = model.hidden_size / layout.tensor
    product_rate = peak_flops * _PRODUCT_SHARE[train.precision]
    product_rate *= rows / (rows + _HALF_SPEED_ROWS) * width / (width + _HALF_SPEED_WIDTH)

    attention_rate = peak_flops
    if train.precision == "fp32":
        attention_rate *= _FP32_ATTENTION_SHARE
    value_rate = _BANDWIDTH_SHARE * cluster.memory_bandwidth / bytes_per_value(phase)

    rank_samples = train.micro_batch_size / (layout.tensor * layout.context)
    return _UnitTimes(
        product_flop=rank_samples / product_rate,
        attention_flop=rank_samples / attention_rate,
        value_moved=rank_samples / value_rate,
    )


def _layer_collective_seconds(
    phase: RunConfig, layout: Layout, cluster: Cluster, hidden_bytes: float
) -> float:
    """Return the time of the collectives in a layer's forward pass. The backward's are the same.

    `hidden_bytes` is the size of the layer's input on one context rank. The strides follow from
    Megatron, which numbers the tensor ranks first, and then the context or expert ranks.
    """
    model = phase.model
    tensor = layout.tensor

    # Attention and the MLP each gather their input and reduce their output over the tensor ranks.
    mlp_bytes = hidden_bytes * model.experts.active if model.experts else hidden_bytes
    attention_ring = cluster.ring_seconds(hidden_bytes, tensor, stride=1)
    mlp_ring = cluster.ring_seconds(mlp_bytes, tensor, stride=1)

    # The context ranks exchange queries, keys and values, and then the output. That is counted as
    # two exchanges of equal size.
    kv_heads = max(model.key_value_heads, tensor * layout.context)  # each rank needs at least one
    exchanged_heads = 2 * (model.heads + kv_heads)
    head_bytes = hidden_bytes / model.hidden_size * model.head_size * exchanged_heads / tensor
    context_exchange = cluster.all_to_all_seconds(head_bytes / 2, layout.context, stride=tensor)

    # Tokens go to their experts, and come back.
    expert_exchange = cluster.all_to_all_seconds(mlp_bytes / tensor, layout.expert, stride=tensor)
    return 2 * (attention_ring + mlp_ring) + 2 * context_exchange + 2 * expert_exchange


def _pipeline_transfer_seconds(layout: Layout, cluster: Cluster, hidden_bytes: float) -> float:
    """Return a rank's time to send a micro-batch's activations and gradients to other stages."""
    if layout.pipeline == 1:
        return 0
    is_one_node = cluster.gpus <= cluster.per_node
    bandwidth = WITHIN_NODE_BANDWIDTH if is_one_node else BETWEEN_NODES_BANDWIDTH
    sent_bytes = hidden_bytes / layout.tensor if layout.sequence else hidden_bytes
    transfers = 2 * (layout.chunks or 1)
    return transfers * (sent_bytes / bandwidth + _LATENCY_SECONDS)


def state_seconds(config: RunConfig, layout: Layout, cluster: Cluster) -> StateSeconds:
    """Return the times of the exchanges of weights and gradients, and of the update."""
    ranks = representative_pipeline_ranks(layout)
    return StateSeconds(
        # The first pipeline rank counts, as its backward pass ends last.
        sync=cluster.exchange_seconds(step_exchanges(config, layout, rank=0)),
        update=_update_seconds(config, layout, cluster),
        gathers={rank: _gather_seconds(config, layout, cluster, rank) for rank in ranks},
    )


def _gather_seconds(
    config: RunConfig, layout: Layout, cluster: Cluster, rank: int
) -> _GatherSeconds:
    """Return the time of FSDP's gathers and reductions for one micro-batch on a pipeline rank."""

    def seconds(exchanges: UnitExchanges) -> _PassSeconds:
        return _PassSeconds(
            forward=cluster.exchange_seconds(exchanges.forward),
            backward=cluster.exchange_seconds(exchanges.backward),
        )

    units = rank_units(config.model, layout, rank)
    exposed = unit_exchanges(config, layout, units.root + units.embeddings, gathers_once=True)
    ends = unit_exchanges(config, layout, units.head, gathers_once=True)
    if units.local_layers:  # a BLT has these instead
        ends = unit_exchanges(config, layout, units.local_layers)
    return _GatherSeconds(
        layer=seconds(unit_exchanges(config, layout, units.layer - units.experts, units.experts)),
        ends=seconds(ends),
        exposed=sum(seconds(exposed)),
    )


def _update_seconds(phase: RunConfig, layout: Layout, cluster: Cluster) -> float:
    """Return the optimizer's time for one step.

    All ranks share its work evenly, but under hybrid sharding each shard group does all of it.
    """
    model = phase.model
    moved_bytes = _UPDATE_BYTES_PER_PARAMETER * parameter_count(model)
    seconds = moved_bytes / (_BANDWIDTH_SHARE * cluster.memory_bandwidth)
    if phase.optimizer.name == "muon":
        flops = _MUON_FLOPS * model.hidden_size * model.layers * model.layer_parameters.total
        precision = "fp32" if phase.train.precision in ("fp16", "fp32") else "bf16"
        seconds += flops / (1e12 * cluster.tflops * _PRODUCT_SHARE[precision])
    dense_ranks, _ = optimizer_ranks(layout)
    return seconds / (dense_ranks * layout.tensor * layout.pipeline)
