"""Restoring YAML's indentation from the keys that a dialect knows.

A key may belong to any section that is still open. All readings are followed side by side, and
those with the fewest unknown keys, and then the fewest faults, must agree on what it all means.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

from megalm.dialects.pasted import UnreadableError, content

_FREE, _UNKNOWN = 1, 3  # the cost of a key in a section that takes any, and in one that does not
_MOST_READINGS = 64
_ENTRY = re.compile(r"""["']?([^\s"':][^"':]*?)["']?\s*:(?:\s+(.*))?""")

Meaning = Callable[[list[str]], tuple[float, object]]  # a reading's faults, and its settings


class Schema:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = set(patterns)
        self._wild = [pattern for pattern in self._patterns if "*" in pattern]
        self.sections = {
            pattern[: dot.start()]
            for pattern in self._patterns
            for dot in re.finditer(r"\.", pattern)
        }
        self.names = {part for pattern in self._patterns for part in pattern.split(".")}
        self.cost = cache(self._cost)

    def _cost(self, key: str) -> int:
        if key in self._patterns or key in self.sections:
            return 0
        matching = [pattern for pattern in self._wild if fnmatchcase(key, pattern)]
        if any(not p.endswith(".*") and p.count(".") == key.count(".") for p in matching):
            return 0
        return _FREE if matching else _UNKNOWN


@dataclass(frozen=True)
class _Reading:
    schema: Schema
    depths: tuple[int, ...] = ()  # of the lines so far
    open: tuple[str, ...] = ()
    seen: frozenset[str] = frozenset()
    cost: int = 0
    expects_child: bool = False


def key_names(lines: list[str]) -> list[str]:
    return [found[1] for line in lines if (found := _ENTRY.fullmatch(content(line).strip()))]


def indented(lines: list[str], schemas: list[Schema], meaning: Meaning) -> list[str]:
    lines, readings = [line.lstrip() for line in lines], list(map(_Reading, schemas))
    filled = [at for at, line in enumerate(lines) if content(line)]
    for at, below in zip(filled, [*filled[1:], None], strict=True):
        entry = None if lines[at].startswith("- ") else _ENTRY.fullmatch(content(lines[at]))
        if entry is None:
            readings = [_as_value(reading) for reading in readings]
            continue
        is_heading = not re.sub(r"^&\S+", "", entry[2] or "") and below is not None
        is_heading = is_heading and not lines[below or 0].startswith("- ")
        readings = [new for old in readings for new in _placed(old, entry[1], is_heading)]
        if not readings:
            raise _ambiguous(at, entry[1])
        readings.sort(key=lambda reading: reading.cost)
        readings = [r for r in readings if r.cost <= readings[0].cost + _UNKNOWN][:_MOST_READINGS]

    def text_of(reading: _Reading) -> list[str]:
        depths = dict(zip(filled, reading.depths, strict=True))
        return ["  " * depths.get(at, 0) + line for at, line in enumerate(lines)]

    texts = [text_of(reading) for reading in readings if reading.cost == readings[0].cost]
    (best, meant), *others = sorted(((t, meaning(t)) for t in texts), key=lambda pair: pair[1][0])
    for other, (faults, config) in others:
        if faults == meant[0] and config != meant[1]:
            at = next(at for at in filled if best[at] != other[at])
            raise _ambiguous(at, lines[at].partition(":")[0])
    return best


def _as_value(reading: _Reading) -> _Reading:
    """A list's item, or the rest of a long value."""
    depths = (*reading.depths, len(reading.open) + 1)
    return replace(reading, depths=depths, expects_child=False)


def _placed(reading: _Reading, name: str, is_heading: bool) -> Iterable[_Reading]:
    schema, innermost = reading.schema, len(reading.open)
    for depth in range(innermost, -1, -1):
        path = (*reading.open[:depth], name)
        key = ".".join(path)
        cost = schema.cost(key)
        # Nothing says where an unknown section would end.
        if key in reading.seen or (cost == _UNKNOWN and (is_heading or depth < innermost)):
            continue
        opens = is_heading and (key in schema.sections or cost == _FREE)
        cost += _FREE * (reading.expects_child and depth < innermost)  # an empty section is rare
        yield _Reading(
            schema,
            (*reading.depths, depth),
            path if opens else path[:-1],
            reading.seen | {key},
            reading.cost + cost,
            expects_child=opens,
        )


def _ambiguous(at: int, name: str) -> UnreadableError:
    return UnreadableError(
        f"the file has lost its indentation, and it is not clear where `{name}` in line {at + 1} "
        "belongs. Indent the file again"
    )
