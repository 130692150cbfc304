"""The most that a step's passes hold at once, for full samples on the compiled `torch` kernels.

That is what the layers keep for their backward passes, and the largest of what comes and goes.
`benchmarks/memory.py` holds it against the allocator.
"""

import math
from functools import cache

from megalm.config import LayerConfig, Layout, RunConfig, spec_of
from megalm.config.model import FP32, LOGITS_AT_ONCE, SHORT_ON_HOPPER
from megalm.config.training import TrainConfig


def value_bytes(config: RunConfig) -> int:
    return FP32 if config.train.precision == "fp32" else 2


def checkpointed(train: TrainConfig, layers: int) -> int:
    """Of a stage's layers."""
    return min(train.recompute_layers or layers, layers) if train.recompute == "full" else 0


def telling_ranks(layout: Layout) -> list[int]:
    """The pipeline ranks that may be the slowest or the fullest: the ends, and between them the
    first with each count of layers."""
    return _telling_ranks(layout.stage_layers, layout.pipeline)


@cache
def _telling_ranks(stage_layers: tuple[int, ...], pipeline: int) -> list[int]:
    kinds = {stage_layers[rank::pipeline]: rank for rank in range(pipeline - 2, 0, -1)}
    return sorted({0, *kinds.values(), pipeline - 1})


class Activations:
    """In bytes. `samples` and `positions` are those of a micro-batch, over all context ranks."""

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.value, self.layout = value_bytes(config), layout
        self.samples = config.train.micro_batch_size
        self.positions = self.samples * config.data.seq_length
        self._length = config.data.seq_length
        self._model, self._train, self._spec = config.model, config.train, spec_of(config.model)
        self._layer = self.layer(config.model, self.positions)
        self._working = self.working(config.model, self.positions)
        self._input = self.size(self.positions, config.model.hidden_size, 0)

    def of_rank(self, rank: int) -> float:
        layout, spec = self.layout, self._spec
        stages, is_last = layout.stage_layers[rank :: layout.pipeline], rank == layout.pipeline - 1
        skipped = [checkpointed(self._train, layers) for layers in stages]
        each = [
            (n - c) * self._layer + c * self._input for n, c in zip(stages, skipped, strict=True)
        ]
        # A layer that is computed again takes the room of the later ones, if those kept all.
        is_redone = any(0 < n == c for n, c in zip(stages, skipped, strict=True))
        passing = self._working + self._layer * is_redone
        if rank == 0:
            each[0] += spec.first_stage_activations(self)
            passing = max(passing, spec.first_stage_working(self) - each[0])
        if is_last:
            passing = max(passing + spec.waiting_gradients(self), spec.last_stage_activations(self))
        transfers = 2 * self._input * (layout.pipeline > 1)
        return self._in_flight(each, rank) + passing + transfers + spec.step_buffers(self, rank)

    def stack(self, stack: LayerConfig, tokens: int) -> float:
        """What layers keep that are each a stage of their own."""
        if checkpointed(self._train, 1):
            return stack.layers * self.size(tokens, stack.hidden_size, 0)
        return stack.layers * self.layer(stack, tokens)

    def backward_in(self, stack: LayerConfig, tokens: int) -> float:
        """What one of those takes besides, in its backward pass."""
        redone = self.layer(stack, tokens) * checkpointed(self._train, 1)
        return self.working(stack, tokens) + redone

    def layer(self, stack: LayerConfig, tokens: int) -> float:
        """What one keeps: the inputs of its norms, products and attention, and dropout's masks."""
        width, ffn, queries = stack.hidden_size, stack.ffn_width, stack.heads * stack.head_size
        mask_bytes = width if stack.experts else width / 8  # ours have a bit for each value
        outer = 4 * width + 2 * mask_bytes / self.value * bool(stack.dropout)
        inner = self._attention(stack) + FP32 * stack.heads / self.value
        if stack.attention_dropout and self._length <= SHORT_ON_HOPPER:  # a bit for each score
            inner += stack.heads * (self._length + 32) / 8 / self.value
        if experts := stack.experts:  # with even loads. Each tensor rank has the routed tokens
            outer += (FP32 * (width + 2 * experts.count)) / self.value - width
            inner += experts.active * (self.layout.tensor * width + (3 + 2 * stack.is_gated) * ffn)
        else:
            inner += (2 + stack.is_gated) * ffn
        if self._train.precision == "fp8":  # the products keep their inputs in one byte
            outer -= width * (not self.layout.sequence)
            inner += queries / 2 - ffn / 2 - queries * (self.layout.context > 1)
        return self.size(tokens, outer, inner)

    def working(self, stack: LayerConfig, tokens: int) -> float:
        """The gradients that one layer's backward pass holds at once."""
        width, tensor = stack.hidden_size, self.layout.tensor
        wide = (1 + stack.is_gated) * stack.ffn_width
        if experts := stack.experts:  # their weights' gradient is not added in place
            weights = wide * width * experts.count / self.layout.expert / tensor
            routed = experts.active * max(2 * tensor * width, wide)
            return self.size(tokens, 2 * width, routed) + weights * self.value
        return self.size(tokens, 2 * width, wide)

    def head(self, scored_share: float) -> float:
        """Return the output layer's gradient in fp32, and beside it a slice of the logits."""
        tokens, weights = self.positions / self.layout.context, self.word_weights
        logits = tokens * scored_share * weights / self._model.hidden_size
        logits /= math.ceil(logits / LOGITS_AT_ONCE)
        in_fp8 = self._train.precision == "fp8"
        if in_fp8 or self.layout.tensor > 1:  # or else their gradient overwrites them
            logits *= 2
        states = tokens * self._model.hidden_size * (1 + 2 * scored_share)
        weight_bytes = FP32 + 3 * in_fp8  # with the weight in fp8, and a slice's gradient of it
        return weight_bytes * weights + self.value * (logits + states) + 2 * self._input

    @property
    def word_weights(self) -> float:
        """A rank's, of the embeddings or of the output layer."""
        tensor = self.layout.tensor
        return self._model.stored_vocabulary(tensor) * self._model.hidden_size / tensor

    def size(self, tokens: int, outer: float, inner: float) -> float:
        """Tensor ranks divide the `inner` values; the `outer` ones only with the sequence."""
        tensor = self.layout.tensor
        shares = tensor if self.layout.sequence else 1
        return tokens / self.layout.context * self.value * (outer / shares + inner / tensor)

    def _attention(self, stack: LayerConfig) -> int:
        """Channels: the queries, keys, values and output, and the copies that are made of them."""
        layout, heads, groups = self.layout, stack.heads, stack.key_value_heads
        count = (heads + 2 * groups) * stack.qk_norm
        # Megatron's own layer, whose norms copy their inputs, and whose values keep the projection.
        if stack.experts and (stack.qk_norm or layout.context == 1):
            count += heads + groups
        groups = math.lcm(groups, layout.tensor * layout.context)
        is_kept = self._train.recompute != "selective"
        count += 2 * heads + 2 * groups + heads * (layout.context > 1 and is_kept)
        if is_kept and groups < heads and self.value == FP32:  # whose kernel takes no grouped keys
            count += 2 * heads - 2 * groups * (layout.context == 1)
        return count * stack.head_size

    def _in_flight(self, each: list[float], rank: int) -> float:
        """The most that Megatron's schedule holds of a rank's stages, which keep so much `each`."""
        ranks, chunks = self.layout.pipeline, len(each)
        ahead, passes = ranks - rank - 1, chunks * self.layout.micro_batches
        warm_up = min(2 * ahead + (chunks - 1) * ranks if chunks > 1 else ahead, passes - 1)
        if min(each) == max(each):
            return (warm_up + 1) * each[0]
        # Each stage takes `ranks` micro-batches in turn, and the backward passes go the other way.
        held = most = sum(each[n // ranks % chunks] for n in range(warm_up + 1))
        for done in range(min(passes - warm_up - 1, ranks * chunks)):
            held += each[(warm_up + 1 + done) // ranks % chunks] - each[~(done // ranks % chunks)]
            most = max(most, held)
        return most
