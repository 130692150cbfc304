"""The families, by `model.family`."""

from typing import Any

from megalm.config import RunConfig
from megalm.data.tokenizers.base import Tokenizer
from megalm.family.base import Family, Model, StageContext
from megalm.models.bert.family import BertFamily
from megalm.models.blt.family import BltFamily
from megalm.models.gpt.family import GptFamily

_FAMILIES: dict[str, type[Family[Any]]] = {
    "bert": BertFamily,
    "gpt": GptFamily,
    "blt": BltFamily,
}


def family_of(config: RunConfig, tokenizer: Tokenizer) -> Family[Any]:
    """`config` must be resolved."""
    return _FAMILIES[config.model.family](config, tokenizer)


def stage_of(config: RunConfig, context: StageContext) -> Model:
    return _FAMILIES[config.model.family].build(config, context)
