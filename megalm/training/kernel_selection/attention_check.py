"""The kernel check of a model's attention kernels, each by itself, against the written-out formula.

In a whole model's gradients, the rounding of everything else hides a slightly wrong attention. So
each kernel is called again as its layer called it, on synthetic batches and with the run's own
dropout. Nothing here communicates or compiles.

Queries, keys, values, outputs and their gradients are all [tokens, heads, channels], with the
documents packed end to end. `Segments` has their lengths, as Megatron's `PackedSeqParams` does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.kernels.attention import DROPOUT_RATE_RESOLUTION, Attention, AttentionOptions
from megalm.kernels.segments import Segments
from megalm.nn.rope import RopeSelfAttention
from megalm.parallel.context import UlyssesAttention
from megalm.training.kernel_selection import synthetic
from megalm.training.kernel_selection.deviations import MIN_BOUND, ROUNDING_MARGIN, Deviation

# What the kernel and the formula return, in order, under the names that messages give them.
_RESULT_NAMES = (
    "output",
    "gradient of the queries",
    "gradient of the keys",
    "gradient of the values",
)
# An error is measured for each block of this many tokens, so that a fault in a few is not diluted.
_TOKENS_PER_ERROR = 16
_MAX_SCORES_AT_ONCE = 1 << 25  # that the formula holds in memory, unless one head has more
_ALLOWED_STANDARD_ERRORS = 6  # of the measured dropout rate


class _MemoryLayout(NamedTuple):
    """How the queries, keys or values lie in memory, which decides among cuDNN's kernels."""

    buffer: int  # the first of queries (0), keys (1) and values (2) that shares this one's storage
    heads: int
    channels: int
    strides: tuple[int, ...]
    offset: int  # in the storage


@dataclass(frozen=True)
class AttentionCall:
    """How a layer called its attention kernel. Layers that use the same kernel have equal calls."""

    layouts: tuple[_MemoryLayout, ...]  # of the queries, keys and values
    dtype: torch.dtype
    max_length: int  # the limit on a document's tokens
    options: AttentionOptions  # what the kernel ought to compute
    layer_name: str = field(compare=False)
    kernel: torch.nn.Module = field(compare=False)
    keywords: dict[str, Any] = field(compare=False)  # the call's keyword arguments


def attention_options_by_layer(plain_model: torch.nn.Module) -> dict[str, AttentionOptions]:
    """Return each attention's causality, window, dropout and scale, by its module's name.

    `plain_model` is the reference model, which runs on uncompiled torch operations.
    """
    return {
        name: AttentionOptions(kernel.causal, kernel.window, kernel.dropout, kernel.scale)
        for name, _, kernel in _attention_modules(plain_model)
        if isinstance(kernel, Attention)
    }


@contextmanager
def recording_attention_calls(
    model: torch.nn.Module, options_by_layer: dict[str, AttentionOptions]
) -> Iterator[list[AttentionCall]]:
    """Yield a list that collects each distinct call of an attention kernel while the model runs."""
    calls: list[AttentionCall] = []

    def record(
        name: str, options: AttentionOptions, kernel: Any, arguments: Any, keywords: Any
    ) -> None:
        qkv = arguments[:3]
        call = AttentionCall(
            layouts=_memory_layouts(qkv),
            dtype=qkv[0].dtype,
            max_length=keywords["packed_seq_params"].max_seqlen_q,
            options=options,
            layer_name=name,
            kernel=kernel,
            keywords=dict(keywords),
        )
        if call not in calls:
            calls.append(call)

    with ExitStack() as hooks:
        for name, attention, kernel in _attention_modules(model):
            # The options come from a model without dropout, and this model has the run's.
            options = options_by_layer[name]._replace(dropout=attention.config.attention_dropout)
            hook = partial(record, name, options)
            hooks.enter_context(kernel.register_forward_pre_hook(hook, with_kwargs=True))
        yield calls


def check_attention(
    call: AttentionCall, max_length: int, reseed: Callable[[], None]
) -> list[Deviation]:
    """Measure one attention kernel on each synthetic batch, with documents of up to `max_length`.

    Return each measured error with its bound, for the caller to judge. After each call of `reseed`,
    dropout must draw the same mask again.
    """
    deviations = []
    for kind, segments in synthetic.attention_batches(max_length, call.options.window).items():
        trial = _AttentionTrial(call, segments, reseed, subject=f"{call.layer_name} on {kind}")
        deviations.append(trial.leak_between_documents())
        deviations += trial.deviations_from_formula()
    return deviations


class _AttentionTrial:
    """One attention kernel on one packed sequence, with random inputs and output gradient."""

    def __init__(
        self, call: AttentionCall, segments: Segments, reseed: Callable[[], None], subject: str
    ) -> None:
        self._call = call
        self._segments = segments
        self._reseed = reseed
        self._subject = subject  # names the trial in messages
        self._lengths = [length for length in segments.lengths if length]
        self._tokens = sum(self._lengths)

        def random_tensor(layout: _MemoryLayout, seed: int) -> Tensor:
            shape = (self._tokens, layout.heads, layout.channels)
            return synthetic.random_values(shape, seed, call.dtype)

        q_layout, k_layout, v_layout = call.layouts
        self._q = random_tensor(q_layout, seed=0)
        self._k = random_tensor(k_layout, seed=1)
        self._v = random_tensor(v_layout, seed=2)
        self._grad_output = random_tensor(q_layout, seed=3)

    def leak_between_documents(self) -> Deviation:
        """Return the most by which one document changes another's results, which must be 0.

        The even-numbered documents, and then the odd ones, get zeros as their values and output
        gradient. All their results are then zero too, unless the kernel mixes in another document.
        """
        leaks = []
        for first in (0, 1):
            is_zeroed = synthetic.every_other_document(self._segments, first)
            v = self._v * ~is_zeroed
            grad_output = self._grad_output * ~is_zeroed
            results = self._run_kernel(self._q, self._k, v, grad_output)
            leaks += [(result * is_zeroed).abs().max() for result in results]
        complaint = "lets one document change another, by up to {:.2g}"
        return Deviation(self._subject, torch.stack(leaks).max().float(), 0.0, complaint)

    def deviations_from_formula(self) -> list[Deviation]:
        """Compare the output and the three gradients with the formula's in fp32.

        The formula uses the dropout mask of the kernel's forward pass, whose rate is checked too.
        Each bound is `ROUNDING_MARGIN` times the formula's own error in the kernel's dtype.
        """
        deviations = []
        keep_mask = None
        if self._call.options.dropout:
            keep_mask = self._recover_dropout_mask()
            deviations.append(self._dropout_rate_deviation(keep_mask))

        results = self._run_kernel(self._q, self._k, self._v, self._grad_output)
        exact = self._run_formula(torch.float32, keep_mask)
        rounded = exact
        if self._call.dtype != torch.float32:
            rounded = self._run_formula(self._call.dtype, keep_mask)

        for index, name in enumerate(_RESULT_NAMES):
            rounding_error = _worst_error(rounded[index], exact[index])
            bound = (ROUNDING_MARGIN * rounding_error).clamp(min=MIN_BOUND)
            error = _worst_error(results[index], exact[index])
            subject = f"the {name} of {self._subject}"
            deviations.append(Deviation(subject, error, bound, "is {:.1%} off the formula's"))
        return deviations

    def _recover_dropout_mask(self) -> Tensor:
        """Return which attention weights the kernel keeps, as [tokens, heads, the key's position].

        With equal scores and one-hot values, each channel of the output shows one key's weight. So
        each run of the kernel reveals as many key positions as there are channels.
        """
        channels = torch.arange(self._v.shape[2], device=self._v.device)
        positions = self._segments.positions()[:, None, None]
        q = torch.zeros_like(self._q)
        k = torch.zeros_like(self._k)
        masks = []
        for first_position in range(0, max(self._lengths), len(channels)):
            one_hot = (positions == first_position + channels).expand_as(self._v)
            (output,) = self._run_kernel(q, k, one_hot)
            masks.append(output != 0)
        return torch.cat(masks, dim=2)

    def _dropout_rate_deviation(self, keep_mask: Tensor) -> Deviation:
        """Compare the share of attention weights that the kernel dropped with the wanted rate."""
        options = self._call.options
        heads = self._q.shape[1]
        weights_per_head = sum(
            int(_visible_keys(length, options).sum()) for length in self._lengths
        )
        weight_count = heads * weights_per_head
        measured_rate = 1 - keep_mask.count_nonzero() / weight_count
        standard_error = (options.dropout * (1 - options.dropout) / weight_count) ** 0.5
        return Deviation(
            subject=f"the dropout rate of {self._subject}",
            error=(measured_rate - options.dropout).abs(),
            bound=DROPOUT_RATE_RESOLUTION + _ALLOWED_STANDARD_ERRORS * standard_error,
            complaint="is {:.3f} off " + str(options.dropout),
        )

    def _run_kernel(
        self, q: Tensor, k: Tensor, v: Tensor, grad_output: Tensor | None = None
    ) -> list[Tensor]:
        """Return the kernel's output, and with `grad_output` also its three gradients."""
        inputs = self._copy_into_recorded_layouts(q, k, v)
        self._reseed()
        keywords = self._call.keywords | {"packed_seq_params": self._segments}
        output = self._call.kernel(*inputs, None, **keywords).reshape(q.shape)  # None is the mask
        if grad_output is None:
            return [output.detach()]
        return [output.detach(), *torch.autograd.grad(output, inputs, grad_output)]

    def _copy_into_recorded_layouts(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Return copies that require gradients, and lie in memory as the layer's own inputs did."""
        buffers = {}
        copies = []
        for values, layout in zip((q, k, v), self._call.layouts, strict=True):
            if layout.buffer not in buffers:
                elements = layout.offset + self._tokens * layout.strides[0]
                buffers[layout.buffer] = q.new_zeros(elements)
            view = buffers[layout.buffer].as_strided(values.shape, layout.strides, layout.offset)
            copies.append(view.copy_(values))
        return [view.detach().requires_grad_() for view in copies]

    def _run_formula(self, dtype: torch.dtype, keep_mask: Tensor | None) -> list[Tensor]:
        """Return the formula's output and three gradients, computed a document at a time."""
        heads = self._q.shape[1]
        kv_heads = self._k.shape[1]
        # Under grouped-query attention, each query head gets a copy of its key and value.
        k = self._k.repeat_interleave(heads // kv_heads, dim=1)
        v = self._v.repeat_interleave(heads // kv_heads, dim=1)
        inputs = [x.to(dtype) for x in (self._q, k, v, self._grad_output)]
        results = [torch.empty_like(inputs[0]) for _ in _RESULT_NAMES]

        first_token = 0
        for length in self._lengths:
            tokens = slice(first_token, first_token + length)
            heads_at_once = max(_MAX_SCORES_AT_ONCE // length**2, 1)
            for first_head in range(0, heads, heads_at_once):
                block = (tokens, slice(first_head, first_head + heads_at_once))
                mask = None if keep_mask is None else keep_mask[block][..., :length]
                computed = _attention_formula([x[block] for x in inputs], mask, self._call.options)
                for result, values in zip(results, computed, strict=True):
                    result[block] = values
            first_token += length

        output, grad_q, grad_k, grad_v = results
        grad_k = grad_k.unflatten(1, (kv_heads, -1)).sum(dim=2)  # sum over the copies
        grad_v = grad_v.unflatten(1, (kv_heads, -1)).sum(dim=2)
        return [output, grad_q, grad_k, grad_v]


def _attention_formula(
    inputs: Sequence[Tensor], keep_mask: Tensor | None, options: AttentionOptions
) -> list[Tensor]:
    """Return one document's attention output, and the gradients of its queries, keys and values.

    `inputs` are its queries, keys, values and output gradient. `keep_mask` is dropout's, as
    [queries, heads, keys].
    """
    q, k, v, grad_output = inputs
    # A lone token attends only to itself. It is handled apart, because torch would compile kernels
    # for matrix products this thin.
    if len(q) == 1:
        weight = 1.0 if keep_mask is None else keep_mask.to(v.dtype) / (1 - options.dropout)
        return [weight * v, torch.zeros_like(q), torch.zeros_like(k), weight * grad_output]

    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    scores = torch.einsum("qhc,khc->hqk", q, k) * options.scale
    is_hidden = ~_visible_keys(len(q), options, q.device)
    weights = scores.masked_fill(is_hidden, -torch.inf).softmax(dim=2)
    if keep_mask is not None:
        weights = weights * keep_mask.transpose(0, 1) / (1 - options.dropout)
    output = torch.einsum("hqk,khc->qhc", weights, v)
    return [output.detach(), *torch.autograd.grad(output, (q, k, v), grad_output)]


def _visible_keys(
    length: int, options: AttentionOptions, device: torch.device | None = None
) -> Tensor:
    """Return a [queries, keys] mask of the keys that each query of one document attends to."""
    window = options.window if options.window else length
    max_distance = window - 1
    max_distance_ahead = 0 if options.causal else max_distance
    all_pairs = torch.ones(length, length, dtype=torch.bool, device=device)
    return all_pairs.tril(max_distance_ahead).triu(-max_distance)


def _worst_error(result: Tensor, expected: Tensor) -> Tensor:
    """Return the largest relative error in any block of `_TOKENS_PER_ERROR` tokens.

    A block's values may happen to be small, so its error is divided by at least a quarter of the
    blocks' mean norm, and by at least 0.001.
    """
    errors = _norms_by_block(result.float() - expected)
    norms = _norms_by_block(expected)
    return (errors / norms.maximum(0.25 * norms.mean()).clamp(min=1e-3)).max()


def _norms_by_block(x: Tensor) -> Tensor:
    """Return the norm of each block of `_TOKENS_PER_ERROR` tokens. The last may be shorter."""
    squares_by_token = x.flatten(1).square().sum(dim=1)
    padding = -len(squares_by_token) % _TOKENS_PER_ERROR
    return F.pad(squares_by_token, (0, padding)).view(-1, _TOKENS_PER_ERROR).sum(dim=1).sqrt()


def _memory_layouts(qkv: Sequence[Tensor]) -> tuple[_MemoryLayout, ...]:
    """Return the layouts of the queries, keys and values, which may be views of one tensor."""
    addresses = [x.untyped_storage().data_ptr() for x in qkv]
    return tuple(
        _MemoryLayout(
            buffer=addresses.index(address),
            heads=x.shape[1],
            channels=x.shape[2],
            strides=x.stride(),
            offset=int(x.storage_offset()),
        )
        for x, address in zip(qkv, addresses, strict=True)
    )


def _attention_modules(
    model: torch.nn.Module,
) -> Iterator[tuple[str, RopeSelfAttention, torch.nn.Module]]:
    """Yield the name, the module and the kernel (Megatron's `core_attention`) of each attention.

    Under context parallelism, the kernel is the one inside the exchange between the ranks.
    """
    for name, module in model.named_modules():
        if isinstance(module, RopeSelfAttention):
            kernel = module.core_attention
            if isinstance(kernel, UlyssesAttention):
                kernel = kernel.core
            yield name, module, kernel
