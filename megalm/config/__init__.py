"""The typed description of a run."""

from megalm.config.families import spec_of
from megalm.config.files import dump_config, parse_config
from megalm.config.layer import LayerConfig
from megalm.config.layout import Layout
from megalm.config.model import ModelConfig, StackConfig
from megalm.config.run import RunConfig
from megalm.config.training import Precision

__all__ = [
    "LayerConfig",
    "Layout",
    "ModelConfig",
    "Precision",
    "RunConfig",
    "StackConfig",
    "dump_config",
    "parse_config",
    "spec_of",
]
