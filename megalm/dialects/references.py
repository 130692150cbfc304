"""OmegaConf's `${...}` references, which NeMo's and MosaicML's files use."""

import operator
import re
import warnings
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megalm.config.tracked import Tree

_NEMOS_RESOLVERS = {"multiply": operator.mul, "sum": operator.add, "int_div": operator.floordiv}


def resolved(tree: Tree) -> Tree:
    """One that cannot be resolved stays as it is, and is an error only if its key is used.

    `${NAME}` that is no key is an environment variable, which paths expand when they are opened.
    """
    if "${" not in repr(tree):
        return tree
    # OmegaConf 2.4 deprecates this name for another, which means something else in 2.3.
    with warnings.catch_warnings(action="ignore"):
        for name, function in _NEMOS_RESOLVERS.items():
            if not OmegaConf.has_resolver(name):
                OmegaConf.register_new_resolver(name, function)
    # A dump has the recipe's `model` under `cfg`, and a launcher calls the whole file `training`.
    names = {"model": tree.get("cfg", tree), "training": tree} | tree

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(escaped, value))
        if not isinstance(value, str):
            return value
        return re.sub(r"\$\{(\w+)\}", lambda m: m[0] if m[1] in tree else f"\\{m[0]}", value)

    def walk(node: Any, key: Any, raw: Any) -> Any:
        if "${" not in repr(raw):
            return raw
        if isinstance(raw, dict):
            return {name: walk(node[key], name, item) for name, item in raw.items()}
        if isinstance(raw, list):
            return [walk(node[key], at, item) for at, item in enumerate(raw)]
        try:
            value = node[key]
            is_section = OmegaConf.is_config(value)
            return OmegaConf.to_container(value, resolve=True) if is_section else value
        except OmegaConfBaseException as error:
            is_open = "???" in str(error) or "missing value" in str(error).lower()
            return "???" if is_open else re.sub(r"\$\{(?:oc\.)?env:(\w+)\}", r"${\1}", raw)

    root = OmegaConf.create(escaped(names))
    return {key: walk(root, key, value) for key, value in tree.items()}
