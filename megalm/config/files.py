"""From a file and `key=value` overrides to a `RunConfig`, and back to YAML."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from megalm.config.messages import explain
from megalm.config.models import MODEL_CONFIGS
from megalm.config.run import RunConfig
from megalm.errors import UserError


def load_config(
    file: str | os.PathLike[str], overrides: Iterable[str] = (), *, family: str | None = None
) -> RunConfig:
    """Read a YAML or JSON config and apply `key=value` overrides, whose values are YAML.

    `family` is the family that the caller expects; a file that names none gets it.
    """
    path = Path(file)
    tree = _read(path)
    for override in overrides:
        _apply(override, tree)
    # A heading with nothing under it reads as null. The required sections are always present,
    # so that a missing value is reported by its own key.
    for name in RunConfig.model_fields:
        if tree.get(name) is None:
            tree[name] = {}
    if isinstance(tree["run"], dict) and tree["run"].get("dir") is None:
        tree["run"]["dir"] = f"runs/{path.stem}"
    if family and isinstance(tree["model"], dict):
        tree["model"].setdefault("family", family)
    config = parse_config(tree, str(path))
    if family and config.model.family != family:
        raise UserError(
            f"{path}: model.family is {config.model.family}, and this command trains {family}. "
            "`megalm train` takes any family."
        )
    return config


def parse_config(tree: dict[str, Any], origin: str) -> RunConfig:
    model = tree.get("model")
    given = model.get("family") if isinstance(model, dict) else None
    family = str(given).lower()
    if not isinstance(model, dict) or family not in MODEL_CONFIGS:
        found = "it is not set" if given is None else f"got {given!r}"
        raise UserError(
            f"{origin}: model.family must be one of {', '.join(MODEL_CONFIGS)}; {found}"
        )
    required = MODEL_CONFIGS[family].required_tokenizer
    if required and tree.get("tokenizer") in (None, {}, {"name": None}):
        tree = tree | {"tokenizer": {"name": required}}
    try:
        return RunConfig.model_validate(tree | {"model": model | {"family": family}})
    except ValidationError as error:
        raise UserError("\n".join(f"{origin}: {line}" for line in explain(error, family))) from None


def dump_config(config: RunConfig) -> str:
    return OmegaConf.to_yaml(config.model_dump(mode="json"))


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":  # JSON may be indented with tabs, which YAML forbids
            tree = json.loads(text, object_pairs_hook=_without_duplicates)
        else:
            tree = _parse_yaml(text)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is not valid YAML or JSON: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as `model:` and `data:`.")
    return tree


def _parse_yaml(text: str) -> Any:
    """OmegaConf reads `6e-4` as a number and refuses duplicate keys; PyYAML does neither."""
    if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
        return None
    return OmegaConf.to_container(OmegaConf.create(text), resolve=False)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"found duplicate key {key}")
    return dict(pairs)


def _apply(override: str, tree: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise UserError(f"An override has the form key=value, as in train.steps=10; got {override}")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"x={text}"]), resolve=False)
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"The value in {override} is not valid YAML: {error}") from None
    value = parsed["x"]
    for name in reversed(key.strip().split(".")):
        value = {name: value}
    _merge(value, tree)


def _merge(update: dict[str, Any], tree: dict[str, Any]) -> None:
    """Unlike OmegaConf's merge, this lets a list replace a string, or either replace a section."""
    for name, value in update.items():
        if isinstance(value, dict) and isinstance(tree.get(name), dict):
            _merge(value, tree[name])
        else:
            tree[name] = value
