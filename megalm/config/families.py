"""The table of model families. Nothing else in megalm knows which ones there are.

A row names its family's `Spec`, which is imported when a config first needs it.
"""

from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from megalm.config.model import ModelConfig
from megalm.errors import UserError

if TYPE_CHECKING:
    from megalm.family.spec import Spec

_FAMILIES = {
    "bert": "megalm.models.bert.spec:BertSpec",
    "gpt": "megalm.models.gpt.spec:GptSpec",
    "blt": "megalm.models.blt.spec:BltSpec",
}
META_FORMAT = "megalm.models.blt.meta"  # reads and writes the one format that is a family's own


@cache
def families() -> dict[str, "type[Spec[Any]]"]:
    """By `model.family`. An installed package adds its own as `megalm.families` entry points."""
    installed = {own.name.lower(): own.value for own in entry_points(group="megalm.families")}
    return {name: resolve_name((installed | _FAMILIES)[name]) for name in _FAMILIES | installed}


def register_family(name: str, spec: "type[Spec[Any]]") -> None:
    """Adds a row, for this process."""
    if families().setdefault(name.lower(), spec) is not spec:
        raise UserError(f"There is already a model family called {name}.")


def spec_of(config: ModelConfig) -> "Spec[Any]":
    return families()[config.family](config)
