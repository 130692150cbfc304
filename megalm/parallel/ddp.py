"""Megatron's DDP around one stage, with its collectives kept out of CUDA graphs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import distributed
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import PARAM_READY_CALLBACK_ATTR
from torch import Tensor

from megalm.kernels.graph_capture import Recording

# A bucket's size is Megatron's default: so many elements for each rank, counting at least 40 ranks.
_BUCKET_ELEMENTS_PER_RANK = 1_000_000
_BUCKET_MIN_RANKS = 40


class StageDDP(distributed.DistributedDataParallel):
    """Data parallelism for one stage, with the distributed optimizer and fp32 gradients.

    With `overlap`, a pass waits for each bucket's gathered weights when it first needs them, and
    reduces each bucket's gradients as soon as they are complete. While CUDA graphs are recorded,
    both become host calls between the graphs.

    In this file, a `bucket` argument is one of Megatron's bucket groups.
    """

    def __init__(self, model: MegatronModule, overlap: bool) -> None:
        ranks = model.pg_collection.dp_cp.size()
        overlap = overlap and ranks > 1
        # Only the first stage's backward pass is on the critical path, so only it gains by buckets.
        uses_buckets = overlap and model.pre_process
        bucket_size = None
        if uses_buckets:
            bucket_size = _BUCKET_ELEMENTS_PER_RANK * max(ranks, _BUCKET_MIN_RANKS)
        config = distributed.DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
        )
        param_layout = DistributedOptimizer.compute_full_param_layout(
            list(model.parameters()), bucket_size, ranks, config, model.pg_collection.expt_dp.size()
        )
        super().__init__(
            model.config,
            config,
            model,
            disable_bucketing=not uses_buckets,
            full_param_layout=param_layout,
        )
        self._overlaps = overlap
        if overlap:
            for bucket in self.bucket_groups:
                self._install_callbacks(bucket)

    def set_frozen(self, is_frozen: bool) -> None:
        """Say whether some parameters are frozen, so that their buckets would never be complete.

        The gradients are then reduced after the last backward pass, and not during it.
        """
        self.ddp_config.overlap_grad_reduce = self._overlaps and not is_frozen

    def finish_grad_sync(self, force_all_reduce: bool | None = False) -> None:
        """Finish reducing the gradients, except in buckets whose parameters are all frozen."""
        for bucket in self.bucket_groups + self.expert_parallel_bucket_groups:
            if any(parameter.requires_grad for parameter in bucket.params):
                bucket.finish_grad_sync(force_all_reduce=force_all_reduce)
            else:
                bucket.param_gather_dispatched = False  # which that call would have reset

    def _make_forward_pre_hook(self) -> Callable[..., None]:
        """Return the hook that waits for a module's weights. Megatron's own refuses frozen ones."""

        def wait_for_weights(module: torch.nn.Module, *_: Any) -> None:
            for parameter in module.parameters(recurse=False):
                self._finish_param_sync_for_bucket_group(self.param_to_bucket_group[parameter])

        return wait_for_weights

    def _install_callbacks(self, bucket: Any) -> None:
        """Make a bucket's reduction recordable, and give its parameters two callbacks.

        `FusedLayer`, megalm's fused transformer layer, bypasses DDP's hooks and calls these
        instead: one to wait for a parameter's gathered values, and one to report that the
        parameter's gradient is complete.
        """
        bucket.register_grad_ready = partial(_on_grad_ready, bucket, bucket.register_grad_ready)
        wait_for_weights = partial(self._finish_param_sync_for_bucket_group, bucket)
        for parameter in bucket.params:
            setattr(parameter, PARAM_READY_CALLBACK_ATTR, wait_for_weights)
            parameter.report_gradient = partial(bucket.register_grad_ready, parameter)

    def _finish_param_sync_for_bucket_group(self, bucket: Any) -> None:
        """Wait for the all-gather of the bucket's weights, as Megatron's DDP does before a forward.

        While CUDA graphs are being recorded, do not wait now. Instead, the first call for each
        bucket inserts the wait between two graphs, where each replay then runs it on the host.
        """
        wait = super()._finish_param_sync_for_bucket_group
        if Recording.active is None:
            wait(bucket)
        elif Recording.active.count_event(("weights", bucket)) == 1:
            Recording.active.insert_host_call(partial(wait, bucket))


def wrap_in_ddp(models: Sequence[MegatronModule], overlap: bool) -> list[StageDDP]:
    """Wrap each of a rank's stages in DDP, and set the hooks that Megatron's schedules call."""
    wrapped = [StageDDP(model, overlap) for model in models]
    set_schedule_hooks(wrapped)
    return wrapped


def set_schedule_hooks(wrapped: Sequence[Any]) -> None:
    """Tell Megatron's schedules how to put off and to finish the reduction of these stages."""
    no_sync_funcs = [partial(_no_sync, stage) for stage in wrapped]
    for stage in wrapped:
        # Megatron expects a list only with interleaved stages.
        stage.config.no_sync_func = no_sync_funcs if len(wrapped) > 1 else no_sync_funcs[0]
        stage.config.finalize_model_grads_func = distributed.finalize_model_grads


def _no_sync(stage: Any) -> AbstractContextManager[None]:
    """Return a stage's `no_sync` context in training, and an empty context in an evaluation.

    A forward-only pipeline schedule never leaves this context. `no_sync` would then end whenever it
    is garbage-collected, and inside a later step that would reduce the gradients too early.
    """
    return stage.no_sync() if torch.is_grad_enabled() else nullcontext()


def _on_grad_ready(
    bucket: Any, register_grad_ready: Callable[..., None], parameter: Tensor, *args: Any
) -> None:
    """Report a finished gradient to the bucket's original `register_grad_ready`.

    That method reduces the bucket once all its gradients are reported. While CUDA graphs are being
    recorded, nothing is reported now. Instead, the bucket's last gradient inserts one host call
    between two graphs, which reports them all in each replay of a step's last micro-batch.
    """

    def register_all() -> None:
        if bucket.is_last_microbatch:
            for bucket_parameter in bucket.params:
                register_grad_ready(bucket_parameter, *args)

    if Recording.active is None:
        register_grad_ready(parameter, *args)
    elif Recording.active.count_event(("gradient", bucket)) == len(bucket.params):
        Recording.active.insert_host_call(register_all)
