"""The settings of a planned run, each with its reason, and the config file that they make."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, Self

import yaml

from megalm.config import RunConfig, parse_config
from megalm.config.parse import flatten_settings, merge_into, nest_dotted_keys
from megalm.errors import UserError

_PINNED_REASON = "as you set it"


class Choices:
    """Settings by their dotted keys. A key that the user has pinned keeps the user's value."""

    def __init__(self, pinned: Mapping[str, Any]) -> None:
        self.pinned = pinned
        # What the run will take from `train.init_from`. It is in `config`, and not in the file.
        self.inherited: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._reasons: dict[str, str] = {}

    def copy(self) -> Self:
        return deepcopy(self)

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        """Set a key unless it is pinned, and return the value that it then has."""
        self._values[key] = self.pinned.get(key, value)
        self._reasons[key] = reason
        return self._values[key]

    def choose_number[T: (int, float)](self, key: str, value: T, reason: str) -> T:
        """Do as `choose`, for a number above 0 from which other choices follow."""
        return self.choose(key, self.pinned_number(key) or value, reason)

    def choose_all(self, section: str, values: Mapping[str, Any], reason: str) -> None:
        """Set several keys of a section for one reason, which stands beside the first."""
        for number, (name, value) in enumerate(values.items()):
            self.choose(f"{section}.{name}", value, reason if number == 0 else "")

    def pinned_number(self, key: str) -> Any:
        """Return a key's pinned value, or None. Raise `UserError` unless it is a number above 0."""
        if key not in self.pinned:
            return None
        value = self.pinned[key]
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and 0 < value < math.inf):
            raise UserError(f"{key}: expected a number above 0; got {value!r}")
        return value

    def has_chosen(self, key: str) -> bool:
        """Return whether `choose` has been called for the key."""
        return key in self._values

    def pins_any(self, prefix: str) -> bool:
        """Return whether the user has pinned a key that begins so."""
        return any(key.startswith(prefix) for key in self.pinned)

    def tree(self) -> dict[str, Any]:
        """Return all settings as a config's tree, also those that only the user has set."""
        tree = nest_dotted_keys(deepcopy(self._values))
        merge_into(nest_dotted_keys(deepcopy(self.pinned)), tree)
        return {section: tree[section] for section in _in_config_order(tree)}

    def config(self, tokenizer_size: int) -> RunConfig:
        """Return the resolved config. Raise `UserError` if a pinned value makes it invalid."""
        tree = nest_dotted_keys(deepcopy(self.inherited))
        merge_into(self.tree(), tree)
        config = parse_config(tree, "the plan")
        config.check_vocabulary(tokenizer_size)
        return config.resolve_defaults(tokenizer_size)

    def to_yaml(self, header: str) -> str:
        """Return the config file: the lines of `header` as comments, and then the settings."""
        lines = [f"# {line}".rstrip() for line in header.splitlines()]
        lines += self._section_lines(self.tree(), prefix="", indent="")
        return "\n".join(lines) + "\n"

    def _section_lines(self, section: dict[str, Any], prefix: str, indent: str) -> Iterator[str]:
        for name, value in section.items():
            key = f"{prefix}{name}"
            if isinstance(value, dict) and value:
                yield f"{indent}{name}:"
                yield from self._section_lines(value, f"{key}.", f"{indent}  ")
                continue
            reason = _PINNED_REASON if key in self.pinned else self._reasons.get(key)
            comment = f"  # {reason}" if reason else ""
            yield f"{indent}{name}: {_on_one_line(value)}{comment}"


def pinned_settings(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a tree of overrides by their dotted keys."""
    return dict(flatten_settings(overrides))


def _in_config_order(tree: dict[str, Any]) -> list[str]:
    """Return the tree's sections in the order of `RunConfig`, with any unknown ones last."""
    known = [section for section in RunConfig.model_fields if section in tree]
    return known + [section for section in tree if section not in known]


def _on_one_line(value: Any) -> str:
    """Return a value as YAML. It is dumped inside a list, where no text may span lines."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(
        [value],
        default_flow_style=True,
        default_style=style,
        sort_keys=False,
        allow_unicode=True,
        width=math.inf,
    )
    return text.strip()[1:-1]
