"""Training stages whose weights FSDP has sharded. `nn.fsdp` does that as a stage is built.

A rank's fp32 rows of a parameter are its main weights. So an update copies nothing: the next
forward pass gathers those rows, in the run's type.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from torch import Tensor
from torch.nn import Parameter

from megalm.config import RunConfig
from megalm.nn import Model
from megalm.nn.fsdp import allocate_gradients
from megalm.optim.param_groups import GroupSettings
from megalm.optim.sharding import MainSlice, Sharding
from megalm.parallel.ddp import set_schedule_hooks
from megalm.parallel.shards import model_shards, unreplicated_parameters
from megalm.runtime.devices import DTYPES


class _StageFSDP(_BaseDataParallel):
    """A sharded stage, with what Megatron's schedules expect of a DDP wrapper."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.config, model)
        self.ddp_config = DistributedDataParallelConfig()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Mark the backward passes before a step's last one.

        They still reduce-scatter, since keeping whole gradients would undo most of the saving. But
        the next forward pass does not wait for that, and replicas do not all-reduce yet.
        """
        self._set_last_backward(False)
        try:
            yield
        finally:
            self._set_last_backward(True)

    def _set_last_backward(self, is_last: bool) -> None:
        self.module.set_is_last_backward(is_last)
        self.module.set_requires_all_reduce(is_last)

    def finish_grad_sync(self, force_all_reduce: bool | None = False) -> None:
        """Do nothing, as FSDP has waited for its reductions in the last backward pass."""


class FullSharding(Sharding):
    """Stages under FSDP, with one AdamW over flat views of this rank's rows."""

    name = "fully sharded"

    def __init__(self, models: Sequence[Model], config: RunConfig) -> None:
        super().__init__(models, config.optimizer)
        self.wrapped = [_StageFSDP(model) for model in models]
        set_schedule_hooks(self.wrapped)

        shards = [shard for model in models for shard in model_shards(model)]
        unreplicated = set(unreplicated_parameters(models))
        sharded = [shard.parameter for shard in shards if shard.parameter not in unreplicated]
        main_params = {parameter: parameter.data.view(-1) for parameter in sharded}
        self._copies = {main_params[shard.parameter] for shard in shards if shard.is_copy}
        # Initial weights are rounded to the run's type in every other layout too.
        for main_param in main_params.values():
            main_param.copy_(main_param.to(DTYPES[config.train.precision]))
        self._build_adam(main_params, config)

        self._gradients = [gradient for model in models for gradient in allocate_gradients(model)]
        groups = models[0].pg_collection
        is_hybrid = groups.intra_dp_cp.size() < groups.dp_cp.size()
        # Megatron's group of one replica's ranks also spans the other pipeline stages.
        self.slices_group = groups.intra_dist_opt if is_hybrid else groups.tp_dp_cp

    def _build_adam(self, main_params: dict[Parameter, Tensor], config: RunConfig) -> None:
        """Build the AdamW, with a parameter group for each `GroupSettings`, and `main_slices`."""
        param_groups: dict[GroupSettings, dict[str, Any]] = {}
        for parameter, main_param in main_params.items():
            settings = self.group_settings[parameter]
            param_group = param_groups.setdefault(settings, {"params": [], **settings._asdict()})
            param_group["params"].append(main_param)
        # AdamW needs a group, also on a rank whose rows are all the vocabulary's padding.
        empty_group = {"params": [], **GroupSettings(1.0, 1.0, "lr", False)._asdict()}
        adam = torch.optim.AdamW(
            list(param_groups.values()) or [empty_group],
            betas=config.optimizer.betas,
            eps=config.optimizer.eps,
        )
        self.adams = [adam]
        self.main_slices = {
            parameter: MainSlice(main_param, 0, adam, param_groups[self.group_settings[parameter]])
            for parameter, main_param in main_params.items()
        }

    def set_frozen(self, is_frozen: bool) -> None:
        """Mark the sharded parameters, from which FSDP takes the mark whenever it gathers them."""
        self.expose_weights()
        super().set_frozen(is_frozen)

    def zero_grad(self) -> None:
        """Clear this rank's rows of the gradients."""
        torch._foreach_zero_(self._gradients)

    def attach_grads(self) -> None:
        """Give each main weight a flat view of its rows' gradient."""
        for parameter, main_slice in self.main_slices.items():
            assert parameter.grad is not None
            main_slice.main_param.grad = parameter.grad.view(-1)

    def grads_for_norm(self) -> list[Tensor]:
        """Return the gradients of the rows that this rank would write to a checkpoint."""
        return [
            main_param.grad
            for param_group in self.adams[0].param_groups
            for main_param in param_group["params"]
            if main_param not in self._copies
        ]

    def step(self) -> None:
        """Step the AdamW."""
        self.adams[0].step()

    def use_loaded_weights(self) -> None:
        """Do nothing, as the main weights are the stages' own."""

    def expose_weights(self) -> None:
        """Put the sharded parameters back into each root, which an evaluation leaves gathered."""
        for stage in self.wrapped:
            stage.module.reshard()
