"""The typed description of a run, and how it is read from a file."""

from megalm.config.files import dump_config, load_config, parse_config
from megalm.config.layout import Layout
from megalm.config.models import BertConfig, GptConfig, MaskingConfig, TransformerShape
from megalm.config.run import RunConfig

__all__ = [
    "BertConfig",
    "GptConfig",
    "Layout",
    "MaskingConfig",
    "RunConfig",
    "TransformerShape",
    "dump_config",
    "load_config",
    "parse_config",
]
