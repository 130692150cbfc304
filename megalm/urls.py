"""URLs without their credentials and query, for all that megalm shows or stores."""

import re
from typing import Any

HIDDEN = "***"

# Other schemes use `?` in globs, and `container@account` for a place.
_CREDENTIALS = re.compile(
    r"(?<=://)[^\s/:@'\"]*:(?!\d+/|:\w+://)[^\s@]*(?:@[^\s/@'\"]*)*(?=@)"
    r"|(?:(?<=http://)|(?<=https://))[^\s/?'\"]+(?=@)",
    re.IGNORECASE,
)
_QUERY = re.compile(
    r"(https?://[^\s?]*\?|://[^\s?]*\?(?=[^\s/]*=))(\S*?)(?=['\"),.:;\]]*(?:\s|$))", re.IGNORECASE
)
_ONLY_VARIABLES = re.compile(r"(?:(?:[\w-]+[=:])?\$\{?\w+\}?[&:]?)*")


def without_secrets(text: str) -> str:
    """Of any text. What only names environment variables stays."""

    def hidden(part: str) -> str:
        return part if _ONLY_VARIABLES.fullmatch(part) else HIDDEN

    text = _CREDENTIALS.sub(lambda found: hidden(found[0]), text)
    return _QUERY.sub(lambda found: found[1] + hidden(found[2]), text)


def tree_without_secrets(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: tree_without_secrets(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(tree_without_secrets, tree))
    return without_secrets(tree) if isinstance(tree, str) else tree


def has_lost_secrets(url: str) -> bool:
    return f"://{HIDDEN}@" in url or ("://" in url and f"?{HIDDEN}" in url)
