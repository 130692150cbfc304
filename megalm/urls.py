"""URLs without their credentials and query, for all that megalm shows or stores."""

import re
from typing import Any

HIDDEN = "***"

# Other schemes use `?` in globs, and `container@account` or `user@host` for a place.
_PORT = r"(?:(?<=http://)|(?<=https://)|(?=localhost|[^\s/:]*\.))[^\s/:]*:\d+/"
_CREDENTIALS = re.compile(
    rf"(?<=://)(?!{_PORT})[^\s/:'\"]*:(?!:\w+://)[^\s@]*(?:@[^\s/@'\"]*)*(?=@)"
    r"|(?:(?<=http://)|(?<=https://)|(?<=hf://|s3://|gs://))[^\s/?'\"]+(?=@)",
    re.IGNORECASE,
)
_IN_LINE = r"(?:(?!://)[^\n?])*"  # a URL may go on after a space
_QUERY = re.compile(
    rf"(https?://[^\s?]*\?|://{_IN_LINE}\?(?=[^\s/]*=))"
    rf"((?:{_IN_LINE}&(?=[\w-]+=))?\S*?)(?=['\"),.:;\]]*(?:\s|$))",
    re.IGNORECASE,
)
_ONLY_VARIABLES = re.compile(r"(?:(?:[\w-]+[=:])?\$\{?\w+\}?[&:]?)*")
_NO_SPACE = "\0"
_spaced: dict[str, str] = {}  # URLs whose end no other text would show, and how they are shown


def without_secrets(text: str) -> str:
    """Of any text. What only names environment variables stays."""
    for url in sorted(_spaced, key=len, reverse=True):
        text = text.replace(url, _spaced[url])
    return _hidden(text)


def note_url(value: str) -> str:
    """Take it for one whole URL, here and in any later text. Returns it without its secrets."""
    if "://" not in value:
        return value
    shown = _hidden(value.replace(" ", _NO_SPACE)).replace(_NO_SPACE, " ")
    if shown != value and " " in value:
        _spaced[value] = shown
    return shown


def tree_without_secrets(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: tree_without_secrets(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(tree_without_secrets, tree))
    return note_url(tree) if isinstance(tree, str) else tree


def _hidden(text: str) -> str:
    def hidden(part: str) -> str:
        return part if _ONLY_VARIABLES.fullmatch(part) else HIDDEN

    text = _CREDENTIALS.sub(lambda found: hidden(found[0]), text)
    return _QUERY.sub(lambda found: found[1] + hidden(found[2]), text)


def has_lost_secrets(url: str) -> bool:
    return f"://{HIDDEN}@" in url or ("://" in url and f"?{HIDDEN}" in url)
