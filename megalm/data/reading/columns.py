"""Finding the column, or the JSON key, that holds the text."""

import json
import re
from collections.abc import Sequence

_HOW = "with --json-keys (in a config, data.text_key)"
# A name of an earlier rank settles the matter, whatever else there is.
_EVIDENT = (
    re.compile("text|smiles"),
    re.compile("(raw|full|body)text|texts|contents?|(canonical|isomeric)smiles"),
)


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def candidates(names: Sequence[str], key: str | None) -> list[int]:
    """The columns that could be meant."""
    if key is not None:
        exact = [at for at, name in enumerate(names) if name == key]
        return exact or [at for at, name in enumerate(names) if plain(name) == plain(key)]
    for pattern in _EVIDENT:
        if found := [at for at, name in enumerate(names) if pattern.fullmatch(plain(name))]:
            return found
    return []


def find_column(names: Sequence[str], key: str | None, noun: str = "column") -> int:
    """Raises ValueError with the names to choose from."""
    found = candidates(names, key)
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(
            f"the {noun}s {_listed([names[at] for at in found])} could each hold the text. "
            f"Choose one {_HOW}"
        )
    wanted = f'{noun} "{key}"' if key else f"evident text or smiles {noun}"
    raise ValueError(f"no {wanted} among {_listed(names)}. Name the right one {_HOW}")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return json.dumps([name[:60] for name in names[:30]], ensure_ascii=False) + more
