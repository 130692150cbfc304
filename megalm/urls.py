"""URLs without their credentials and query, for all that megalm shows or stores."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "***"

# A password may hold any character, so credentials reach to the last `@` before the next URL.
_BEFORE_LAST_AT = re.compile(r"(\w*)://((?:(?!(?:::|,['\"]?)[a-z]\w+://)\S)+)@")
_WEB = ("http", "https")
_HOST = re.compile(r"(?:localhost|[^:]*\.[^:]*|\[.*\])(:\d+)?")
_CONTAINER_AT_ACCOUNT = ("abfs", "abfss", "az", "wasb", "wasbs", "oci")
_IN_LINE = r"(?:(?!://)[^\n?])*"  # a URL may go on after a space
# Other schemes use `?` in globs.
_QUERY = re.compile(
    rf"(https?://[^\s?]*\?|://(?:(?!://).)*?\?(?=[^\s/]*=))"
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


def has_lost_secrets(url: str) -> bool:
    return f"://{HIDDEN}" in url or ("://" in url and f"?{HIDDEN}" in url)


def _hidden(text: str) -> str:
    """With `?` in a password or `@` in a query, the two overlap and are hidden as one."""
    spans = [*_credentials(text), *(found.span(2) for found in _QUERY.finditer(text))]
    shown, done = [], 0
    for start, stop in sorted(spans):
        if not _ONLY_VARIABLES.fullmatch(text[start:stop]):
            shown += [text[done:start], HIDDEN] * (start > done)
            done = max(done, stop)
    return "".join(shown) + text[done:]


def _credentials(text: str) -> Iterator[tuple[int, int]]:
    for found in _BEFORE_LAST_AT.finditer(text):
        scheme, before = found[1].lower(), found[2]
        first, slash, path = before.partition("/")
        if scheme in _CONTAINER_AT_ACCOUNT:
            is_place = ":" not in first
        elif host := slash and "@" not in first and _HOST.fullmatch(first):
            # What reads as a port may begin a password, unless `@` begins a name or is in a query.
            is_place = not host[1] or bool(re.search(r"/$|\?.*=", slash + path))
        else:  # a bucket, or a secret with a slash in it
            is_place = bool(slash) and scheme not in _WEB and not {":", "@"} & {*first}
        if not is_place:
            yield found.span(2)
