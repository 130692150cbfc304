"""The output layer over a large vocabulary, whose loss holds only a slice of the logits at a time.

A slice's gradient is known as soon as its softmax is, so the forward pass works out the gradients
and the backward pass only scales them. Nothing is computed twice.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from megalm.config.model import LOGITS_AT_ONCE
from megalm.kernels.base import Kernels
from megalm.kernels.linear import add_product
from megalm.nn.batch import NO_TARGET

_LIFT = 256.0  # keeps small probabilities above fp16's subnormal numbers


class Head(tensor_parallel.ColumnParallelLinear):
    """Rows of the weight beyond `vocab_size` are padding, and take no part in the softmax.

    The z-loss enters the gradient alone.
    """

    def __init__(
        self, *sizes: int, vocab_size: int, kernels: Kernels, z_loss: float, **rest: Any
    ) -> None:
        super().__init__(*sizes, **rest)
        self.z_loss = z_loss
        self.first_id = self.tp_group.rank() * self.output_size_per_partition
        self.real_rows = vocab_size - self.first_id
        self.summary, self.gradient = kernels.fused(_summary), kernels.fused(_gradient)

    def forward(self, hidden: Tensor, tied: Tensor | None, targets: Tensor | None = None) -> Tensor:
        """From [tokens, hidden]: this rank's logits, or with `targets` the summed cross-entropy."""
        weight = self.weight if tied is None else tied
        if self.tp_group.size() > 1:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.tp_group)
        if targets is None:
            return torch.nn.functional.linear(hidden, weight, self.bias)
        return _Loss.apply(hidden, weight, self.bias, targets, self, torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        learns: bool,
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        if learns:
            of_hidden = torch.empty_like(hidden)
            of_weight = torch.zeros_like(weight, dtype=torch.float32)
            of_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
            context.save_for_backward(of_hidden, of_weight, of_bias)
        for rows in _slices(len(hidden), len(weight)):
            logits = torch.nn.functional.linear(hidden[rows], weight, bias)
            ids, is_scored = targets[rows] - head.first_id, targets[rows] != NO_TARGET
            log_total, wanted = _over_ranks(*head.summary(logits, ids, head.real_rows), head)
            loss += torch.where(is_scored, log_total - wanted, 0.0).sum()
            if learns:
                pull = 1 + 2 * head.z_loss * log_total if head.z_loss else None
                logits = head.gradient(logits, ids, head.real_rows, log_total, is_scored, pull)
                torch.mm(logits, weight, out=of_hidden[rows])
                add_product(of_weight, logits.T, hidden[rows])
                if of_bias is not None:
                    of_bias += logits.sum(dim=0, dtype=torch.float32)
            del logits
        return loss

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        kept, factor = context.saved_tensors, factor / _LIFT
        # In place, as a second fp32 gradient of the weight would be the peak of a step's memory.
        scaled = (x if x is None else x.float().mul_(factor).to(kept[0].dtype) for x in kept)
        return *scaled, None, None, None


def _slices(tokens: int, vocabulary: int) -> list[slice]:
    """Of about one size, which suits the matrix kernels."""
    count = -(-tokens * vocabulary // LOGITS_AT_ONCE)
    size = -(-tokens // (16 * count)) * 16
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _summary(logits: Tensor, ids: Tensor, real_rows: int) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, and its target's logit or, if another rank has that, 0."""
    own = ids.clamp(0, logits.shape[1] - 1)
    wanted = torch.where(own == ids, logits.gather(1, own[:, None])[:, 0].float(), 0.0)
    scores = _without_padding(logits, real_rows)
    top = scores.amax(dim=1, keepdim=True)  # written out, the compiler reads the logits only once
    return (top + (scores - top).exp().sum(dim=1, keepdim=True).log())[:, 0], wanted


def _gradient(
    logits: Tensor,
    ids: Tensor,
    real_rows: int,
    log_total: Tensor,
    is_scored: Tensor,
    pull: Tensor | None,
) -> Tensor:
    """`pull` is each row's derivative by its log-sum-exp, where that is not 1."""
    probabilities = (_without_padding(logits, real_rows) - log_total[:, None]).exp()
    if pull is not None:
        probabilities = probabilities * pull[:, None]
    is_target = torch.arange(logits.shape[1], device=ids.device) == ids[:, None]
    errors = torch.where(is_target, probabilities - 1, probabilities)
    return torch.where(is_scored[:, None], _LIFT * errors, 0.0).to(logits.dtype)


def _without_padding(logits: Tensor, real_rows: int) -> Tensor:
    is_real = torch.arange(logits.shape[1], device=logits.device) < real_rows
    return torch.where(is_real, logits.float(), -1e30)


def _over_ranks(log_total: Tensor, wanted: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    if (ranks := head.tp_group.size()) == 1:
        return log_total, wanted
    every = log_total.new_empty(ranks, 2, len(wanted))
    dist.all_gather(list(every), torch.stack([log_total, wanted]), group=head.tp_group)
    return every[:, 0].logsumexp(dim=0), every[:, 1].sum(dim=0)
