"""Scale-out pretraining on Megatron-Core.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megalm.errors import TrainingError, UserError

if TYPE_CHECKING:
    from megalm.api import load, load_config, train

__all__ = ["TrainingError", "UserError", "load", "load_config", "train"]


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that `megalm --help` waits for nothing."""
    if name not in __all__:
        raise AttributeError(f"module 'megalm' has no attribute {name!r}")
    return getattr(import_module("megalm.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
