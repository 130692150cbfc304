"""The optimizer of a run: AdamW, and optionally Muon, on this rank's slices of the weights.

A `Sharding` holds the slices, reduces their gradients and brings the updates into the models.

Megatron's `step()` is never called. It makes the host wait for the device several times (without
Transformer Engine, once for each tensor), and passes over the gradients once to unscale them and
again to clip them. `TrainModule.step` calls three methods in its place, and reads the norm together
with the step's other figures between the last two:

| Here                       | In Megatron's training step                                        |
|----------------------------|--------------------------------------------------------------------|
| `zero_grad`                | DDP's `zero_grad_buffer`, and the optimizer's `zero_grad`          |
| `grad_norm_and_loss_scale` | The copy to the main gradients in `prepare_grads`; `get_grad_norm` |
| `update`                   | The unscaling and overflow check in `prepare_grads`; the scheduler |
|                            | setting `lr`; `clip_grad_norm`; and `step_with_ready_grads`        |

AdamW is always torch's fused one. It unscales and clips each gradient as it reads it, and unlike
Apex's it also updates the parameter groups that are added after it is built.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer.grad_scaler import (
    ConstantGradScaler,
    DynamicGradScaler,
    MegatronGradScaler,
)
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import get_total_norm

from megalm.checkpoint.tensors import WEIGHTS, Slice, Slices
from megalm.config import RunConfig
from megalm.config.progress import Progress
from megalm.optim.first_update import FirstUpdateCheck, WatchedGroup
from megalm.optim.muon import MOMENTUM, Muon, MuonInput, is_for_muon
from megalm.optim.param_groups import GroupSettings
from megalm.optim.sharding import MainSlice, Sharding
from megalm.parallel.shards import model_shards, unreplicated_parameters
from megalm.runtime.devices import DTYPES, current_device

# A parameter has AdamW's two moments or Muon's one. These names are also keys in checkpoints.
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
_MOMENT_NAMES = (*_ADAM_MOMENTS, MOMENTUM)
_CLIP_EPS = 1e-6  # added to the norm in the clipping coefficient, as in Megatron


class Optimizer:
    """The optimizer of all stages on this rank. All ranks must build one together."""

    def __init__(self, sharding: Sharding, config: RunConfig) -> None:
        self._sharding = sharding
        self._models = sharding.models
        self._settings = config.optimizer
        self._has_checked_first_update = False
        self._is_frozen = False

        # BLT's n-gram embeddings are outside the sharding, as each rank holds other rows of them.
        self._unreplicated_parameters = unreplicated_parameters(self._models)
        self._add_unreplicated_parameters()
        self._configure_param_groups()

        self._muon_slices: dict[Parameter, MainSlice] = {}
        self._muon: Muon | None = None
        if config.optimizer.name == "muon":
            self._muon = self._build_muon(config)
        self._create_adam_moments()
        self._set_update_counts(Progress())

        self._loss_scaler = _loss_scaler(config)
        for model in self._models:  # Megatron's schedules multiply the loss by the loss scale
            model.config.grad_scale_func = lambda loss: self._loss_scaler.scale * loss

    def set_frozen(self, is_frozen: bool) -> None:
        """Freeze or release all weights but the word embeddings and the output layer.

        A frozen weight gets no gradient and no weight decay, and its moments stay as they are.
        """
        if is_frozen != self._is_frozen:
            self._is_frozen = is_frozen
            self._has_checked_first_update = False
            self._sharding.set_frozen(is_frozen)

    # One training step

    def zero_grad(self) -> None:
        """Clear all gradients, before a step's forward passes."""
        self._sharding.zero_grad()

    @torch.no_grad()
    def grad_norm_and_loss_scale(self) -> Tensor:
        """Hand the reduced gradients to the main weights, and return the two numbers for `update`.

        The result is [the norm of the whole model's unscaled gradient, the loss scale], in fp64 on
        the device, so the host does not wait. The norm is not finite if any gradient on any rank is
        not. The loss scale is 1 unless the run is in fp16. This is collective.
        """
        self._sharding.attach_grads()
        squared_norm = self._local_squared_grad_norm()
        dist.all_reduce(squared_norm)
        loss_scale = self._loss_scaler.scale.double()
        return torch.cat([squared_norm.sqrt() / loss_scale, loss_scale])

    def _local_squared_grad_norm(self) -> Tensor:
        """Return this rank's share of the scaled gradient's squared norm, as one fp64 value."""
        counted = {id(gradient): gradient for gradient in self._sharding.grads_for_norm()}
        duplicates = [gradient for gradient in self._main_grads() if id(gradient) not in counted]

        squared_norm = torch.zeros(1, dtype=torch.float64, device=current_device())
        # The duplicates are multiplied by 0. That adds nothing, but turns an overflow into a NaN.
        for factor, gradients in ((1, list(counted.values())), (0, duplicates)):
            if gradients:
                squared_norm += factor * get_total_norm(gradients).double() ** 2
        return squared_norm

    @torch.no_grad()
    def update(
        self,
        lr: float,
        grad_norm: float,
        loss_scale: float,
        embedding_lr: float = 0.0,
        head_lr: float = 0.0,
        release_factor: float = 1.0,
    ) -> bool:
        """Update the weights and the loss scale, and return whether the weights were updated.

        `grad_norm` and `loss_scale` come from `grad_norm_and_loss_scale`, and are the same on all
        ranks. So if the norm is not finite, all ranks skip the update. `embedding_lr` and `head_lr`
        are used only if the config sets the keys of those names. `release_factor` scales the rate
        of the weights that `train.only` would freeze. This is collective.

        Raise `TrainingError` if the job's first update with a learning rate above 0 leaves a
        parameter group unchanged, which shows a faulty kernel.
        """
        has_overflowed = not math.isfinite(grad_norm)
        self._loss_scaler.update(found_inf=has_overflowed)
        if has_overflowed:
            return False

        grad_factor = self._clip_coefficient(grad_norm) / loss_scale  # clips and unscales at once
        rates = {"lr": lr, "embedding_lr": embedding_lr, "head_lr": head_lr}
        for group in self._param_groups():
            lr_key = group.get("lr_key", "lr")  # Megatron's default group has none
            group["lr"] = rates[lr_key] * group["lr_mult"]
            if not _is_vocabulary(group):
                group["lr"] *= release_factor

        if self._has_checked_first_update or lr == 0:
            self._update_weights(grad_factor)
            return True

        # The job's first update with a learning rate must change every parameter group.
        check = FirstUpdateCheck(self._watched_groups(), grad_factor, self._settings.eps)
        self._update_weights(grad_factor)
        check.require_changed_weights()
        self._has_checked_first_update = True
        return True

    def _clip_coefficient(self, grad_norm: float) -> float:
        """Return the factor, at most 1, that brings the norm down to `optimizer.clip`."""
        max_norm = self._settings.clip
        if not max_norm:
            return 1.0
        return min(max_norm / (grad_norm + _CLIP_EPS), 1.0)

    def _update_weights(self, grad_factor: float) -> None:
        """Run Muon and then AdamW on the gradients times `grad_factor`."""
        if self._is_frozen:
            self._drop_frozen_grads()
        elif self._muon:
            self._muon.step(self._take_muon_inputs(grad_factor))

        # The fused AdamW divides each gradient by its `grad_scale` attribute, which is how
        # `torch.amp.GradScaler` hands it a loss scale. With a divisor the kernel also writes each
        # gradient back, so it gets none when the factor is 1.
        grad_divisor = None
        if grad_factor != 1:
            grad_divisor = torch.full((), 1 / grad_factor, device=current_device())
        for adam in self._sharding.adams:
            adam.grad_scale = grad_divisor  # type: ignore[attr-defined]
        self._sharding.step()

    def _drop_frozen_grads(self) -> None:
        """Take the gradients from the frozen main weights, so that AdamW passes over them."""
        for group in self._param_groups():
            if not _is_vocabulary(group):
                for main_param in group["params"]:
                    main_param.grad = None

    def _take_muon_inputs(self, grad_factor: float) -> dict[Parameter, MuonInput]:
        """Take the gradients of Muon's slices from AdamW, and multiply them by `grad_factor`."""
        inputs = {}
        for parameter, main_slice in self._muon_slices.items():
            main_param = main_slice.main_param
            group = main_slice.param_group
            assert main_param.grad is not None
            inputs[parameter] = MuonInput(main_param.grad, group["lr"], group["weight_decay"])
            main_param.grad = None  # AdamW skips a parameter that has no gradient
        if grad_factor != 1 and inputs:
            torch._foreach_mul_([entry.gradient for entry in inputs.values()], grad_factor)
        return inputs

    def _watched_groups(self) -> list[WatchedGroup]:
        """Return this rank's parameter groups, each divided into AdamW's and Muon's weights."""
        all_muon_params = {entry.main_param for entry in self._muon_slices.values()}
        watched = []
        for number, group in enumerate(self._param_groups()):
            trained = [x for x in group["params"] if x.numel() and x.grad is not None]
            adam_params = [x for x in trained if x not in all_muon_params]
            muon_params = [x for x in trained if x in all_muon_params]
            watched += [
                WatchedGroup(f"AdamW's parameter group {number}", group["lr"], adam_params),
                WatchedGroup(f"Muon's parameter group {number}", group["lr"], muon_params),
            ]
        return watched

    # Saving, resuming and reporting

    def slices(self) -> Slices:
        """Return this rank's slice of each parameter: flat views of its main weights and moments.

        A checkpoint is written from these views, and loaded into them.
        """
        slices = {}
        for parameter, main_slice in self._sharding.main_slices.items():
            moments = _moments(main_slice.adam.state[main_slice.main_param])
            slices[parameter] = Slice(main_slice.start, {WEIGHTS: main_slice.main_param} | moments)
        first_adam = self._sharding.adams[0]
        for parameter in self._unreplicated_parameters:  # each is fp32, and whole on this rank
            tensors = {WEIGHTS: parameter.data} | _moments(first_adam.state[parameter])
            flat_tensors = {name: tensor.view(-1) for name, tensor in tensors.items()}
            slices[parameter] = Slice(0, flat_tensors)
        return slices

    def loss_scaler_state(self) -> dict[str, float]:
        """Return fp16's dynamic loss scale and its counters. It is empty in other precisions."""
        state = self._loss_scaler.state_dict()
        return {name: float(value) for name, value in state.items()}

    def resume(self, progress: Progress, loss_scaler_state: dict[str, float]) -> None:
        """Complete a resume, after the checkpoint's tensors have been loaded into `slices()`.

        It brings the main weights into the models, and restores the number of updates so far and
        the loss scaler. This is collective.
        """
        self._sharding.use_loaded_weights()
        self._set_update_counts(progress)
        if loss_scaler_state and self.loss_scaler_state():  # the run was and is in fp16
            counters = {name: int(value) for name, value in loss_scaler_state.items()}
            scale = torch.tensor([loss_scaler_state["scale"]])
            self._loss_scaler.load_state_dict(counters | {"scale": scale})

    def describe(self) -> str:
        """Return a phrase for the log, such as "AdamW from torch, distributed"."""
        adam_class = type(self._sharding.adams[0])
        package = adam_class.__module__.partition(".")[0]
        description = f"{adam_class.__name__} from {package}, {self._sharding.name}"
        return f"Muon and {description}" if self._muon else description

    # Building

    def _add_unreplicated_parameters(self) -> None:
        """Add the parameters outside the sharding to its first AdamW, in groups of their own.

        There they take part in the unscaling, the overflow check and the clipping.
        """
        members_by_group: dict[GroupSettings, list[Parameter]] = {}
        for parameter in self._unreplicated_parameters:
            # Otherwise Megatron's norm would take it for a duplicate on all tensor ranks but one.
            parameter.tensor_model_parallel = True  # type: ignore[attr-defined]
            group = self._sharding.group_settings[parameter]
            members_by_group.setdefault(group, []).append(parameter)
        for group, members in members_by_group.items():
            self._sharding.adams[0].add_param_group({"params": members, **group._asdict()})

    def _configure_param_groups(self) -> None:
        """Set each group's weight decay, which Megatron leaves to its scheduler, and `fused`."""
        weight_decay = self._settings.weight_decay
        if self._settings.decay_ignores_peak and self._settings.lr:
            # AdamW multiplies it by the learning rate, so this leaves decay x lr / peak lr.
            weight_decay /= self._settings.lr
        for group in self._param_groups():
            group["weight_decay"] = weight_decay * group["wd_mult"]
            group["fused"] = True

    def _build_muon(self, config: RunConfig) -> Muon:
        """Give the slices of Muon's matrices a momentum, and return the Muon that updates them.

        They stay in AdamW's parameter groups, so that the sharding includes them in the norm, and
        brings their weights into the models.
        """
        main_slices = self._sharding.main_slices
        shards = []
        for model in self._models:
            for shard in model_shards(model):
                if shard.parameter in main_slices and is_for_muon(shard):
                    shards.append(shard)

        self._muon_slices = {shard.parameter: main_slices[shard.parameter] for shard in shards}
        for main_slice in self._muon_slices.values():
            main_param = main_slice.main_param
            main_slice.adam.state[main_param] = {MOMENTUM: torch.zeros_like(main_param)}

        # An fp16 run orthogonalizes in fp32: fp16 has too little range, and its GPUs may lack bf16.
        is_bf16 = DTYPES[config.train.precision] == torch.bfloat16
        return Muon(
            shards,
            self.slices(),
            config.model,
            momentum=config.optimizer.momentum,
            dtype=torch.bfloat16 if is_bf16 else torch.float32,
            group=self._sharding.slices_group,
        )

    def _create_adam_moments(self) -> None:
        """Give AdamW's moments to each main weight that has no state yet, so not to Muon's."""
        for _, main_param, state in self._states():
            if not state:
                state.update({name: torch.zeros_like(main_param) for name in _ADAM_MOMENTS})

    def _set_update_counts(self, progress: Progress) -> None:
        """Set the counts for AdamW's bias correction, which torch keeps for each parameter."""
        for group, main_param, state in self._states():
            updates = progress.updates if _is_vocabulary(group) else progress.full_updates
            state["step"] = torch.tensor(float(updates), device=main_param.device)

    def _states(self) -> Iterator[tuple[dict[str, Any], Tensor, dict[str, Tensor]]]:
        """Yield the parameter group of each main weight, that weight, and its state in AdamW."""
        for adam in self._sharding.adams:
            for group in adam.param_groups:
                for main_param in group["params"]:
                    yield group, main_param, adam.state[main_param]

    def _param_groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups of all AdamWs. Their parameters are the main weights."""
        return [group for adam in self._sharding.adams for group in adam.param_groups]

    def _main_grads(self) -> list[Tensor]:
        """Return the fp32 gradient of each of this rank's slices."""
        return [main_param.grad for group in self._param_groups() for main_param in group["params"]]


def _is_vocabulary(group: dict[str, Any]) -> bool:
    """Return whether a parameter group is trained under `train.only=embeddings`."""
    return bool(group.get("is_vocabulary"))  # Megatron's default group has no such key


def _loss_scaler(config: RunConfig) -> MegatronGradScaler:
    """Return Megatron's dynamic loss scaler for fp16, and for other types a constant scale of 1."""
    if config.train.precision != "fp16":
        return ConstantGradScaler(1.0)
    return DynamicGradScaler(
        initial_scale=config.optimizer.initial_loss_scale,
        min_scale=1.0,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=config.optimizer.loss_scale_window,
        hysteresis=1,  # every overflow halves the scale
    )


def _moments(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the moments in one parameter's optimizer state, by their names."""
    return {name: state[name] for name in _MOMENT_NAMES if name in state}
