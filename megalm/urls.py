"""URLs without their credentials and query, for all that megalm shows or stores."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "***"

# A password may hold any character, so credentials reach to the last `@` before the next URL.
_NEXT_URL = r"(?:::\w+|https?|s3a?|gc?s|hf|s?ftp|az|abfss?|file)://"
_BEFORE_LAST_AT = re.compile(rf"://(?=((?:(?!{_NEXT_URL})\S)+)@)", re.IGNORECASE)
_SCHEME = re.compile(r"[a-z][a-z\d]*$", re.IGNORECASE)
_SERVER = re.compile(r"([\w.-]+|\[[^/]*\])(:\d+)?")
_NAMED_HOST = r"(?:localhost|[\w.-]+\.[a-z]{2,}|[\d.]{7,}|\[[^/]*\])(?::\d+)?"
_AT_HOST = re.compile(rf"@{_NAMED_HOST}/", re.IGNORECASE)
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
    queries = _QUERY.finditer(text) if "?" in text else ()
    spans = [*_credentials(text), *(found.span(2) for found in queries)]
    shown, done = [], 0
    for start, stop in sorted(spans):
        if not _ONLY_VARIABLES.fullmatch(text[start:stop]):
            shown += [text[done:start], HIDDEN] * (start > done)
            done = max(done, stop)
    return "".join(shown) + text[done:]


def _credentials(text: str) -> Iterator[tuple[int, int]]:
    for found in _BEFORE_LAST_AT.finditer(text):
        scheme = _SCHEME.search(text[max(found.start() - 8, 0) : found.start()])
        if _holds_credentials(scheme[0].lower() if scheme else "", found):
            yield found.span(1)


def _holds_credentials(scheme: str, found: re.Match[str]) -> bool:
    """Or else its `@` is part of a path, as in `set@v1`."""
    first, slash, _ = found[1].partition("/")
    if scheme in _CONTAINER_AT_ACCOUNT:
        return ":" in first
    user, at, _ = first.rpartition("@")
    if not (slash and _SERVER.fullmatch(first)):
        return not (at and _ONLY_VARIABLES.fullmatch(user))
    if scheme not in ("http", "https"):
        return ":" in first
    # A secret with a slash in it reads as a host, or as a port, and a path.
    is_named = re.fullmatch(_NAMED_HOST, first, re.IGNORECASE)
    return bool(_AT_HOST.match(found.string, found.end(1)) or not is_named)
