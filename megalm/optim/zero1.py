"""ZeRO-1, by Megatron's DDP and its `DistributedOptimizer`.

Every rank has all weights and gradients of its stage. DDP reduce-scatters the gradients, each rank
updates the fp32 main weights of its flat slice of each parameter, and DDP all-gathers the results.
Megatron builds the slices and does all copying and gathering.
"""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

from megatron.core import optimizer as megatron_optimizer
from torch import Tensor
from torch.nn import Parameter

from megalm.config import Precision, RunConfig
from megalm.config.optimizer import OptimizerConfig
from megalm.nn import Model
from megalm.optim.param_groups import megatron_overrides
from megalm.optim.sharding import MainSlice, Sharding
from megalm.parallel.ddp import wrap_in_ddp
from megalm.runtime.devices import DTYPES


class Zero1(Sharding):
    """Stages in Megatron's DDP, with the main weights in its `DistributedOptimizer`s."""

    name = "distributed"

    def __init__(self, models: Sequence[Model], config: RunConfig) -> None:
        super().__init__(models, config.optimizer)
        self.wrapped = wrap_in_ddp(models, config.parallel.overlap)
        # Megatron has no setting for this, and would take Transformer Engine's Adam or Apex's.
        with patch.object(megatron_optimizer, "USING_PYTORCH_OPTIMIZER", True):
            self._chained_optimizer = megatron_optimizer.get_megatron_optimizer(
                _megatron_config(config.optimizer, config.train.precision),
                self.wrapped,
                megatron_overrides(self.group_settings),
                use_gloo_process_groups=False,
            )
        # Under expert parallelism a second `DistributedOptimizer` shards the experts, over fewer
        # ranks.
        self._distributed_optimizers = [
            distributed
            for distributed in self._chained_optimizer.chained_optimizers
            if distributed.optimizer
        ]
        self.adams = [distributed.optimizer for distributed in self._distributed_optimizers]
        self.main_slices = {}
        for distributed in self._distributed_optimizers:
            for parameter in distributed.model_param_group_index_map:
                self.main_slices[parameter] = _main_slice(distributed, parameter)
        self.slices_group = models[0].pg_collection.tp_dp_cp

    def set_frozen(self, is_frozen: bool) -> None:
        """Freeze or release the weights, and tell DDP which gradients to reduce."""
        super().set_frozen(is_frozen)
        for stage in self.wrapped:
            stage.set_frozen(is_frozen)

    def zero_grad(self) -> None:
        """Clear DDP's gradient buffers and the main gradients."""
        for stage in self.wrapped:
            stage.zero_grad_buffer()
        self._chained_optimizer.zero_grad()

    def attach_grads(self) -> None:
        """Give each main weight its slice of DDP's gradient buffer."""
        for distributed in self._distributed_optimizers:
            distributed._copy_model_grads_to_main_grads()

    def grads_for_norm(self) -> list[Tensor]:
        """Return the gradients that Megatron does not take for duplicates."""
        return [
            gradient
            for distributed in self._distributed_optimizers
            for gradient in distributed.get_grads_for_grad_norm()
        ]

    def step(self) -> None:
        """Step the AdamWs, copy all main weights into the models' buffers, and all-gather them.

        With `parallel.overlap`, they are gathered during the next forward pass.
        """
        self._chained_optimizer.step_with_ready_grads()

    def use_loaded_weights(self) -> None:
        """Copy the main weights into the models' buffers, and all-gather them."""
        self._chained_optimizer.quantize_and_sync_model_params_from_main_params()

    def expose_weights(self) -> None:
        """Gather the weights that `parallel.overlap` would leave to the next forward pass."""
        for stage in self.wrapped:
            if stage.ddp_config.overlap_param_gather:
                stage.start_param_sync(force_sync=True)


def _main_slice(distributed: Any, parameter: Parameter) -> MainSlice:
    """Return the slice of a parameter that a `DistributedOptimizer` holds on this rank."""
    group_index, index_in_group = distributed.model_param_group_index_map[parameter]
    param_group = distributed.optimizer.param_groups[group_index]
    return MainSlice(
        main_param=param_group["params"][index_in_group],
        start=distributed._get_model_param_range_map(parameter)["param"].start,
        adam=distributed.optimizer,
        param_group=param_group,
    )


def _megatron_config(
    settings: OptimizerConfig, precision: Precision
) -> megatron_optimizer.OptimizerConfig:
    """Translate the `optimizer` section into Megatron's `OptimizerConfig`."""
    return megatron_optimizer.OptimizerConfig(
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.betas[0],
        adam_beta2=settings.betas[1],
        adam_eps=settings.eps,
        use_distributed_optimizer=True,
        params_dtype=DTYPES[precision],
        fp16=precision == "fp16",
        bf16=precision == "bf16",
        loss_scale=1.0,  # Megatron's scaler goes unused, as `Optimizer` has its own
    )
