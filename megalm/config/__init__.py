"""The typed description of a run."""

from megalm.config.blt import BltConfig, PatchingConfig
from megalm.config.files import dump_config, parse_config
from megalm.config.layout import Layout
from megalm.config.models import BertConfig, GptConfig, MaskingConfig, StackConfig
from megalm.config.run import RunConfig
from megalm.config.shape import TransformerShape

__all__ = [
    "BertConfig",
    "BltConfig",
    "GptConfig",
    "Layout",
    "MaskingConfig",
    "PatchingConfig",
    "RunConfig",
    "StackConfig",
    "TransformerShape",
    "dump_config",
    "parse_config",
]
