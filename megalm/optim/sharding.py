"""The interface over the two ways in which data-parallel ranks divide a run's state.

With `Zero1` they divide the main weights and the optimizer's moments. With `FullSharding` they also
divide the model's weights and gradients. Either way, each rank updates a flat slice of a parameter.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from megalm.config.optimizer import OptimizerConfig
from megalm.nn import Model
from megalm.nn.freezing import set_frozen
from megalm.optim.param_groups import settings_by_parameter


class MainSlice(NamedTuple):
    """The slice of a parameter that this rank updates."""

    main_param: Tensor  # its flat fp32 weights
    start: int  # the index of its first element in the flattened parameter
    adam: torch.optim.Optimizer  # the AdamW that holds `main_param`
    param_group: dict[str, Any]  # its group in that AdamW


class Sharding(ABC):
    """A rank's stages with their data parallelism, and the AdamWs over the rank's main weights.

    Building one is collective. It sets the hooks by which Megatron's schedules reduce gradients.
    """

    name: str  # for the log
    wrapped: Sequence[Any]  # the stages as Megatron's schedules call them in training
    adams: Sequence[torch.optim.Optimizer]  # without state, which `Optimizer` creates
    main_slices: dict[Parameter, MainSlice]  # without the parameters that this rank has no slice of
    slices_group: dist.ProcessGroup  # ranks that together hold each slice of this stage just once

    def __init__(self, models: Sequence[Model], settings: OptimizerConfig) -> None:
        self.models = models
        self.group_settings = settings_by_parameter(models, settings)

    def set_frozen(self, is_frozen: bool) -> None:
        """Stop or resume computing all gradients but the vocabulary's. The others stay zero."""
        for model in self.models:
            set_frozen(model, is_frozen)

    @abstractmethod
    def zero_grad(self) -> None:
        """Clear all gradients, before a step's forward passes."""

    @abstractmethod
    def attach_grads(self) -> None:
        """Give each main weight its reduced gradient as `grad`, after a step's backward passes."""

    @abstractmethod
    def grads_for_norm(self) -> list[Tensor]:
        """Return the gradients in `adams`, without those that another rank counts.

        Such duplicates are those of tied embeddings, or of norms under tensor parallelism.
        """

    @abstractmethod
    def step(self) -> None:
        """Step the AdamWs, so that the next forward pass runs on all the updated main weights."""

    @abstractmethod
    def use_loaded_weights(self) -> None:
        """Make the stages run on the main weights, which a checkpoint has been loaded into."""

    @abstractmethod
    def expose_weights(self) -> None:
        """Make the stages' parameters show the updated weights now, for a user's script."""
