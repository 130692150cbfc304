"""Process groups: NCCL on CUDA, gloo on CPU."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from megalm.config import Layout
from megalm.runtime import cpu_shim, launch
from megalm.runtime.devices import current_device
from megalm.runtime.seeds import derive_seed


@contextmanager
def process_groups(layout: Layout) -> Iterator[ProcessGroupCollection]:
    """Join the launcher's other processes and divide them as `layout` says."""
    with cpu_shim.installed(), ExitStack() as cleanup:
        if not dist.is_initialized():
            _join()
            cleanup.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor,
            pipeline_model_parallel_size=layout.pipeline,
            virtual_pipeline_model_parallel_size=layout.chunks,
            create_gloo_process_groups=False,
        )
        cleanup.callback(parallel_state.destroy_model_parallel)
        try:
            yield ProcessGroupCollection.use_mpu_process_groups()
        except BaseException:
            # Closing a group waits for its pending work, which the other ranks may never join.
            if dist.get_world_size() > 1:
                cleanup.pop_all()
            raise


def solitary_groups() -> ProcessGroupCollection:
    """Groups of this process alone, for a whole model. Build and run it under `solitary()`."""
    alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
    return ProcessGroupCollection(
        tp=alone, pp=alone, cp=alone, dp_cp=alone, embd=None, gtp_remat=None
    )


@contextmanager
def solitary() -> Iterator[None]:
    """Megatron's layers ignore their groups unless a default group exists. This lends them one."""
    with cpu_shim.installed(), ExitStack() as cleanup:
        if not dist.is_initialized():
            # torch wraps the exception hook at every start, and never unwraps it.
            cleanup.callback(setattr, sys, "excepthook", sys.excepthook)
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            cleanup.callback(dist.destroy_process_group)
        yield


def seed_dropout(groups: ProcessGroupCollection, seed: int, step: int) -> None:
    """Seeding anew at each step makes a resumed run draw what an unbroken one would."""
    place = groups.dp.rank(), groups.pp.rank()  # Megatron tells the tensor ranks apart
    tensor_parallel.model_parallel_cuda_manual_seed(derive_seed(seed, "dropout", step, *place))


def _join() -> None:
    dist.init_process_group(
        "nccl" if current_device().type == "cuda" else "gloo",
        store=dist.HashStore() if launch.world_size() == 1 else None,
        rank=launch.rank(),
        world_size=launch.world_size(),
    )
