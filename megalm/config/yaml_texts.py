"""Reading YAML with every value but a null left as text, for the schema to give it a type."""

from contextlib import suppress
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer

# libyaml's parser is several times as fast as PyYAML's own, whose messages are clearer.
_FastLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _PlainLoader(_FastLoader, Composer):
    """Refuses aliases, tags and repeated keys, which need OmegaConf's checks."""

    yaml_implicit_resolvers = _TextLoader.yaml_implicit_resolvers
    get_single_node = Composer.get_single_node  # libyaml's would crash on very deep nesting

    def __init__(self, source: str) -> None:
        _FastLoader.__init__(self, source)
        Composer.__init__(self)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent) or event.tag:
            raise yaml.YAMLError
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = len(node.value)
        mapping = super().construct_mapping(node, deep)
        if len(mapping) != keys or None in mapping:
            raise yaml.YAMLError
        return mapping


def as_texts(source: str) -> Any:
    """Return the document, or raise `yaml.YAMLError`."""
    return yaml.load(source, _TextLoader)


def as_texts_if_plain(source: str) -> Any:
    """Return the same quickly, or None if it is not valid or has aliases, tags or repeated keys."""
    with suppress(yaml.YAMLError, RecursionError):
        return yaml.load(source, _PlainLoader)
    return None
