"""The typed description of a run."""

from megalm.config.files import dump_config, parse_config
from megalm.config.layout import Layout
from megalm.config.model import ModelConfig
from megalm.config.run import RunConfig

__all__ = ["Layout", "ModelConfig", "RunConfig", "dump_config", "parse_config"]
