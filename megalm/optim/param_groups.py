"""The optimizer's parameter groups: which learning rate and weight decay each parameter gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch.nn import Parameter

from megalm.config.optimizer import OptimizerConfig
from megalm.family.adapter import WORD_EMBEDDINGS
from megalm.nn import Model
from megalm.nn.stack import VOCABULARY_KEYS
from megalm.parallel.shards import Shard, model_shards

_OUTPUT_LAYER = "output_layer.weight"


class GroupSettings(NamedTuple):
    """The settings that all parameters of one group share. The factors have Megatron's names.

    Megatron only stores them in each group, for its scheduler. Here, `Optimizer` applies them.
    """

    lr_mult: float  # the factor on the learning rate
    wd_mult: float  # the factor on the weight decay, 0 or 1
    lr_key: str  # the key of `optimizer` that has its peak rate: lr, embedding_lr or head_lr
    is_vocabulary: bool  # whether it is still trained under `train.only=embeddings`


def settings_by_parameter(
    models: Sequence[Model], config: OptimizerConfig
) -> dict[Parameter, GroupSettings]:
    """Return the group of each parameter of these stages.

    A parameter that is all vocabulary padding on this rank has none, and gets Megatron's default.
    """
    settings = {}
    for model in models:
        for shard in model_shards(model):
            settings[shard.parameter] = GroupSettings(
                lr_mult=model.learning_rate_factor(shard.key),
                wd_mult=1.0 if _has_weight_decay(shard, config) else 0.0,
                lr_key=_lr_key(shard, config),
                is_vocabulary=shard.key in VOCABULARY_KEYS,
            )
    return settings


def megatron_overrides(settings: dict[Parameter, GroupSettings]) -> dict[ParamKey, Any]:
    """Return the groups as the `config_overrides` of Megatron's `get_megatron_optimizer`."""

    def key_matching(group: GroupSettings) -> ParamKey:
        """Return the key that matches exactly the parameters of `group`."""
        predicate = ParamPredicate(str(group), lambda parameter: settings.get(parameter) == group)
        return ParamKey(predicate=predicate)

    return {key_matching(group): group._asdict() for group in set(settings.values())}


def _lr_key(shard: Shard, config: OptimizerConfig) -> str:
    """Return the key of `optimizer` that has the shard's peak learning rate."""
    if shard.key == _OUTPUT_LAYER and config.head_lr is not None:
        return "head_lr"
    if shard.key in (WORD_EMBEDDINGS, _OUTPUT_LAYER) and config.embedding_lr is not None:
        return "embedding_lr"
    return "lr"


def _has_weight_decay(shard: Shard, config: OptimizerConfig) -> bool:
    """Return whether the shard decays. Matrices and an untied output layer always do."""
    is_embedding_table = shard.role == "embedding" and not shard.key.startswith("output_layer.")
    if is_embedding_table:
        return config.decay_embeddings
    if shard.role in ("norm", "bias"):
        return bool(config.decay_all)
    return True
