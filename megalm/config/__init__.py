"""The typed description of a run."""

from megalm.config.files import dump_config, parse_config
from megalm.config.layout import Layout
from megalm.config.model import ModelConfig
from megalm.config.run import RunConfig
from megalm.config.stack import BertConfig, GptConfig, MaskingConfig, StackConfig
from megalm.models.blt.config import BltConfig, PatchingConfig

__all__ = [
    "BertConfig",
    "BltConfig",
    "GptConfig",
    "Layout",
    "MaskingConfig",
    "PatchingConfig",
    "RunConfig",
    "StackConfig",
    "ModelConfig",
    "dump_config",
    "parse_config",
]
