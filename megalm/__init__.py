"""Scale-out pretraining on Megatron-Core.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

from megalm.api import load, load_config, train
from megalm.errors import TrainingError, UserError

__all__ = ["TrainingError", "UserError", "load", "load_config", "train"]
