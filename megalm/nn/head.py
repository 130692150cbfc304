"""The output layer over a large vocabulary, whose loss holds only a slice of the logits at a time.

A slice is the logits of some of the tokens. Its gradient is known as soon as its softmax is, so the
forward pass works out the gradients and the backward pass only scales them. Nothing is computed
twice. In this module, `ids` are the targets minus the first id of this tensor rank's vocabulary.

In an fp8 run, `write_operand` converts a matrix for an fp8 product. It takes a description of the
matrix from `lazy_matrices`, and a `Scaler` that names the fp8 format. It returns an `Operand`, with
the values, their transpose and their scale, and on request the sums of the columns.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megalm.config.model import LOGITS_AT_ONCE
from megalm.kernels import cross_entropy, fp8
from megalm.kernels.base import KernelSet
from megalm.kernels.triton import cross_entropy as triton_cross_entropy
from megalm.kernels.triton import lazy_matrices
from megalm.kernels.triton.operands import write_operand
from megalm.nn.batch import NO_TARGET
from megalm.nn.fused.linear import add_product
from megalm.nn.loss import TargetScores
from megalm.runtime.devices import current_device

# On a CPU a slice should stay in the cache, and yet have enough rows for the matrix kernels.
_CPU_LOGITS_AT_ONCE = 2**21
_CPU_MIN_SLICE_ROWS = 256


class HeadScalers(NamedTuple):
    """The fp8 formats of the three matrices from which the head computes its gradients."""

    weight: fp8.Scaler
    hidden: fp8.Scaler
    grad_logits: fp8.Scaler


class Head(tensor_parallel.ColumnParallelLinear):
    """The output layer and its cross-entropy, with the vocabulary split over the tensor ranks.

    Rows of the weight beyond `vocab_size` are padding, and take no part in the softmax. The z-loss
    enters the gradient alone. With `in_fp8`, on the Triton kernels, the two products that give
    gradients are in fp8 if their sizes are aligned for that. The logits, and so the loss, never
    are.
    """

    def __init__(
        self,
        *sizes: int,
        vocab_size: int,
        kernels: KernelSet,
        z_loss: float,
        in_fp8: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(*sizes, **kwargs)
        self.z_loss = z_loss
        self.kernels = kernels
        self.first_id = self.tp_group.rank() * self.output_size_per_partition
        # This rank's rows from here on are padding. It may be negative, or beyond the last row.
        self.real_rows = vocab_size - self.first_id
        if kernels.uses_triton:
            self._logsumexp_kernel = triton_cross_entropy.logsumexp_and_target_logit
            self.losses_and_gradient = triton_cross_entropy.losses_and_gradient
        else:
            self._logsumexp_kernel = kernels.maybe_compile(cross_entropy.logsumexp_and_target_logit)
            self.losses_and_gradient = kernels.maybe_compile(cross_entropy.losses_and_gradient)
        self.scalers: HeadScalers | None = None
        if in_fp8 and kernels.uses_triton and self.output_size_per_partition % fp8.ALIGNMENT == 0:
            device = current_device()
            self.scalers = HeadScalers(
                weight=fp8.Scaler(fp8.FORWARD_DTYPE, device),
                hidden=fp8.Scaler(fp8.FORWARD_DTYPE, device),
                grad_logits=fp8.Scaler(fp8.GRADIENT_DTYPE, device),
            )

    def forward(
        self,
        hidden: Tensor,
        tied_weight: Tensor | None,
        targets: Tensor | None = None,
        per_target: bool = False,
    ) -> Tensor | TargetScores:
        """Apply the output layer to [tokens, hidden], with `tied_weight` if the model ties it.

        Return this rank's logits, or with `targets` the summed cross-entropy, or with `per_target`
        too the scores of each target. All three go through `forward`, because DDP gathers the
        layer's updated weights in a forward hook.
        """
        weight = self.weight if tied_weight is None else tied_weight
        if self.tp_group.size() > 1:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.tp_group)
        if targets is None:
            return F.linear(hidden, weight, self.bias)
        if per_target:
            return self._score_targets(hidden, weight, targets)
        needs_gradients = torch.is_grad_enabled()
        return _SlicedLoss.apply(hidden, weight, self.bias, targets, self, needs_gradients)

    def slice_logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return this rank's logits for a slice of the tokens, with the padding masked out."""
        logits = F.linear(hidden, weight, bias)
        if self.real_rows < len(weight):
            logits[:, max(self.real_rows, 0) :].fill_(torch.finfo(logits.dtype).min)
        return logits

    def logsumexp_and_target_logit(self, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's log-sum-exp and its target's logit, over all tensor ranks."""
        logsumexp, target_logit = self._logsumexp_kernel(logits, ids)
        ranks = self.tp_group.size()
        if ranks == 1:
            return logsumexp, target_logit
        by_rank = logsumexp.new_empty(ranks, 2, len(logsumexp))
        dist.all_gather(list(by_rank), torch.stack([logsumexp, target_logit]), group=self.tp_group)
        return by_rank[:, 0].logsumexp(dim=0), by_rank[:, 1].sum(dim=0)

    @torch.no_grad()
    def _score_targets(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> TargetScores:
        """Score each target. The slices are `_SlicedLoss`'s, so the losses agree to the bit."""
        ids = targets - self.first_id
        losses = []
        top_ids = []
        for rows in _token_slices(hidden, len(weight)):
            logits = self.slice_logits(hidden[rows], weight, self.bias)
            top_ids.append(self._top_ids(logits))
            logsumexp, target_logit = self.logsumexp_and_target_logit(logits, ids[rows])
            losses.append(logsumexp - target_logit)
            del logits  # before the next slice's are allocated
        target_losses = torch.where(targets != NO_TARGET, torch.cat(losses), 0.0)
        return TargetScores(target_losses, is_hit=torch.cat(top_ids) == targets)

    def _top_ids(self, logits: Tensor) -> Tensor:
        """Return the id with each row's highest logit, over all tensor ranks."""
        top_logits, top_ids = logits.max(dim=1)
        ranks = self.tp_group.size()
        if ranks == 1:
            return top_ids
        candidates = torch.stack([top_logits.double(), (top_ids + self.first_id).double()])
        by_rank = candidates.new_empty(ranks, *candidates.shape)  # [ranks, 2, rows]
        dist.all_gather(list(by_rank), candidates, group=self.tp_group)
        top_ranks = by_rank[:, 0].argmax(dim=0, keepdim=True)
        return by_rank[:, 1].gather(0, top_ranks)[0].long()


class _SlicedLoss(torch.autograd.Function):
    """The summed cross-entropy, whose forward pass also computes any gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        needs_gradients: bool,
    ) -> Tensor:
        """Return the summed loss, and with `needs_gradients` save its gradients for `backward`."""
        ids = targets - head.first_id
        is_scored = targets != NO_TARGET
        gradients: _Gradients | None = None
        if needs_gradients:
            in_fp8 = head.scalers is not None and len(hidden) % fp8.ALIGNMENT == 0
            gradients_class = _Fp8Gradients if in_fp8 else _Gradients
            gradients = gradients_class(head, hidden, weight, bias)
        losses = []
        for rows in _token_slices(hidden, len(weight)):
            logits = head.slice_logits(hidden[rows], weight, bias)
            if gradients is None:
                logsumexp, target_logit = head.logsumexp_and_target_logit(logits, ids[rows])
                losses.append(logsumexp - target_logit)
            else:
                losses.append(gradients.add_slice(rows, logits, ids[rows], is_scored[rows]))
            del logits  # before the next slice's are allocated
        if gradients is not None:
            ctx.weight = weight
            ctx.save_for_backward(gradients.grad_hidden, gradients.grad_weight, gradients.grad_bias)
        return torch.where(is_scored, torch.cat(losses), 0.0).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        """Scale the saved gradients. The weight's goes straight to DDP's buffer, if it has one."""
        grad_hidden, grad_weight, grad_bias = ctx.saved_tensors
        weight = ctx.weight
        factor = grad_loss / cross_entropy.GRAD_SCALE
        # A factor with a dimension makes torch multiply in fp32. In fp16 it could underflow.
        grad_hidden.mul_(factor.view(1))
        if grad_bias is not None:
            grad_bias = (grad_bias * factor).to(weight.dtype)
        if hasattr(weight, "main_grad"):
            weight.main_grad.addcmul_(grad_weight, factor)
            # DDP's hook must run, so it gets zeros that take no memory, as from Megatron's layers.
            grad_weight = torch._efficientzerotensor(
                weight.shape, dtype=weight.dtype, device=weight.device
            )
        else:
            grad_weight.mul_(factor)  # autograd casts it, unless the weight takes fp32 as in FSDP
        return grad_hidden, grad_weight, grad_bias, None, None, None


class _Gradients:
    """The gradients of the summed loss, which are added up slice by slice.

    They are multiplied by `GRAD_SCALE`, so that small probabilities do not underflow in fp16.
    """

    def __init__(self, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._head = head
        self._hidden = hidden
        self._weight = weight
        self.grad_hidden = torch.empty_like(hidden)
        self.grad_weight = torch.empty_like(weight, dtype=torch.float32)  # the first slice sets it
        self.grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)

    def add_slice(self, rows: slice, logits: Tensor, ids: Tensor, is_scored: Tensor) -> Tensor:
        """Add the gradients from the tokens in `rows`, and return the loss of each of them."""
        head = self._head
        if head.tp_group.size() == 1:
            losses, grad_logits = head.losses_and_gradient(logits, ids, is_scored, head.z_loss)
        else:
            logsumexp, target_logit = head.logsumexp_and_target_logit(logits, ids)
            losses = logsumexp - target_logit
            kernel = head.kernels.maybe_compile(cross_entropy.logits_gradient)
            grad_logits = kernel(logits, ids, is_scored, logsumexp, target_logit, head.z_loss)
        torch.mm(grad_logits, self._weight, out=self.grad_hidden[rows])
        is_first_slice = rows.start == 0
        add_product(self.grad_weight, grad_logits.T, self._hidden[rows], overwrite=is_first_slice)
        if self.grad_bias is not None:
            # The bias's gradient is the sum of the rows of `grad_logits`.
            _, grad_bias = head.kernels.layer_kernels().operand_and_bias_grad(
                grad_logits, has_bias=True, scaler=None
            )
            assert grad_bias is not None
            self.grad_bias.add_(grad_bias)
        return losses


class _Fp8Gradients(_Gradients):
    """The same gradients, with the two matrix products in fp8.

    The gradient at each target's own logit stays out of fp8, and is added afterwards. It is most of
    the gradient. For a target of probability p it is p - 1, which fp8's e5m2 format would round
    to -1 for every p under 1/16.
    """

    def __init__(self, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(head, hidden, weight, bias)
        assert head.scalers is not None
        self._scalers = head.scalers
        fp8_weight, _ = write_operand(lazy_matrices.identity(weight), self._scalers.weight)
        self._fp8_weight = fp8_weight._replace(data=None)  # only its transpose is read

    def add_slice(self, rows: slice, logits: Tensor, ids: Tensor, is_scored: Tensor) -> Tensor:
        """Add the gradients from the tokens in `rows`, and return the loss of each of them."""
        head = self._head
        maybe_compile = head.kernels.maybe_compile
        logsumexp, target_logit = head.logsumexp_and_target_logit(logits, ids)
        softmax_scale, grad_target = maybe_compile(cross_entropy.gradient_terms)(
            is_scored, logsumexp, target_logit, head.z_loss
        )

        # Every column but the targets' goes through the fp8 products.
        grad_logits, grad_bias = write_operand(
            lazy_matrices.softmax_off_target(logits, ids, logsumexp, softmax_scale),
            self._scalers.grad_logits,
            sum_columns=self.grad_bias is not None,
        )
        hidden, _ = write_operand(lazy_matrices.identity(self._hidden[rows]), self._scalers.hidden)
        grad_hidden = fp8.matmul(
            grad_logits.data,
            grad_logits.scale,
            self._fp8_weight.transposed,
            self._fp8_weight.scale,
            out_dtype=self.grad_hidden.dtype,
        )
        if rows.start == 0:
            self.grad_weight = fp8.matmul(
                grad_logits.transposed,
                grad_logits.scale,
                hidden.transposed,
                hidden.scale,
                out_dtype=torch.float32,
            )
        else:
            fp8.add_product(self.grad_weight, grad_logits, hidden, maybe_compile)
        if self.grad_bias is not None and grad_bias is not None:
            self.grad_bias += grad_bias

        maybe_compile(cross_entropy.add_target_gradients)(
            ids,
            grad_target,
            self._hidden[rows],
            self._weight,
            grad_hidden,
            self.grad_weight,
            self.grad_bias,
        )
        self.grad_hidden[rows] = grad_hidden
        return logsumexp - target_logit


def _token_slices(hidden: Tensor, vocabulary: int) -> list[slice]:
    """Divide the tokens into slices that each have about `LOGITS_AT_ONCE` logits or fewer.

    The slices are of about one size, which suits the matrix kernels, and aligned for fp8.
    """
    tokens = len(hidden)
    max_logits = LOGITS_AT_ONCE
    if not hidden.is_cuda:
        max_logits = min(max_logits, max(_CPU_LOGITS_AT_ONCE, _CPU_MIN_SLICE_ROWS * vocabulary))
    slice_count = math.ceil(tokens * vocabulary / max_logits)
    slice_rows = math.ceil(tokens / (fp8.ALIGNMENT * slice_count)) * fp8.ALIGNMENT
    return [slice(first, first + slice_rows) for first in range(0, tokens, slice_rows)]
