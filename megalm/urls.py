"""Redacting the credentials and query of URLs, in all that megalm shows or stores."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "***"

# A password may hold any character, so credentials reach to the last `@` before the next URL.
_NEXT_URL = r"(?:::\w+|https?|s3a?|gc?s|hf|s?ftp|az|abfss?|file)://"
# Matches `://`. Group 1 is all that follows it, up to that last `@`.
_BEFORE_LAST_AT = re.compile(rf"://(?=((?:(?!{_NEXT_URL})\S)+)@)", re.IGNORECASE)
_SCHEME = re.compile(r"[a-z][a-z\d]*$", re.IGNORECASE)
# Anything that could be a host: a name or a bracketed IPv6 address, with an optional port.
_SERVER = re.compile(r"([\w.-]+|\[[^/]*\])(:\d+)?")
# What is certainly a host: localhost, a name with a top-level domain, or an IP address.
_NAMED_HOST = r"(?:localhost|[\w.-]+\.[a-z]{2,}|[\d.]{7,}|\[[^/]*\])(?::\d+)?"
_AT_HOST = re.compile(rf"@{_NAMED_HOST}/", re.IGNORECASE)
# In these schemes, `container@account` is an address and no user name.
_CONTAINER_AT_ACCOUNT = ("abfs", "abfss", "az", "wasb", "wasbs", "oci")
# In these, a path follows `://`, and no server.
_PATH_ONLY = ("file", "local", "zip", "tar")
_IN_LINE = r"(?:(?!://)[^\n?])*"  # the rest of one URL, which may go on after a space
# Group 2 is a URL's query. Outside http, `?` may be a glob's, so it counts only before `key=`.
# The query ends at the first space after its last `&key=`, less any closing punctuation.
_QUERY = re.compile(
    rf"(https?://[^\s?]*\?|://(?:(?!://).)*?\?(?=[^\s/]*=))"
    rf"((?:{_IN_LINE}&(?=[\w-]+=))?\S*?)(?=['\"),.:;\]]*(?:\s|$))",
    re.IGNORECASE,
)
# Text such as `$USER:$TOKEN`, which names secrets and holds none.
_ONLY_VARIABLES = re.compile(r"(?:(?:[\w-]+[=:])?\$\{?\w+\}?[&:]?)*")
_SPACE_PLACEHOLDER = "\0"
_LONGEST_SCHEME = 8

# URLs with spaces, and their redacted forms. Within a message, nothing else shows where they end.
_urls_with_spaces: dict[str, str] = {}


def without_secrets(text: str) -> str:
    """Return `text` with every URL in it redacted. Names of environment variables stay."""
    for url in sorted(_urls_with_spaces, key=len, reverse=True):
        text = text.replace(url, _urls_with_spaces[url])
    return _redact(text)


def redact_url(value: str) -> str:
    """Redact `value` as one whole URL, spaces included, and remember it for `without_secrets`."""
    if "://" not in value:
        return value
    redacted = _redact(value.replace(" ", _SPACE_PLACEHOLDER))
    redacted = redacted.replace(_SPACE_PLACEHOLDER, " ")
    if redacted != value and " " in value:
        _urls_with_spaces[value] = redacted
    return redacted


def tree_without_secrets(tree: Any) -> Any:
    """Return nested dicts and lists with each URL among their values redacted."""
    if isinstance(tree, dict):
        return {key: tree_without_secrets(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [tree_without_secrets(item) for item in tree]
    return redact_url(tree) if isinstance(tree, str) else tree


def is_redacted(url: str) -> bool:
    """Return whether `url` has lost its credentials or query, and so can no longer be opened."""
    return f"://{HIDDEN}" in url or ("://" in url and f"?{HIDDEN}" in url)


def _redact(text: str) -> str:
    """Replace each URL's credentials and query by `HIDDEN`.

    With `?` in a password or `@` in a query, the two overlap, and are replaced as one.
    """
    secret_spans = list(_credential_spans(text))
    if "?" in text:
        secret_spans += [match.span(2) for match in _QUERY.finditer(text)]
    pieces = []
    position = 0  # up to which `text` has been copied or replaced
    for begin, end in sorted(secret_spans):
        if _ONLY_VARIABLES.fullmatch(text[begin:end]):
            continue
        if begin > position:
            pieces += [text[position:begin], HIDDEN]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _credential_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each `user:password` between `://` and `@` begins and ends."""
    for match in _BEFORE_LAST_AT.finditer(text):
        before = text[max(match.start() - _LONGEST_SCHEME, 0) : match.start()]
        scheme_match = _SCHEME.search(before)
        scheme = scheme_match[0].lower() if scheme_match else ""
        if _holds_credentials(scheme, match):
            yield match.span(1)


def _holds_credentials(scheme: str, match: re.Match[str]) -> bool:
    """Return whether the text between a URL's `://` and its last `@` is a secret.

    That text is group 1 of `match`, which is a match of `_BEFORE_LAST_AT`. The text is no secret if
    the `@` belongs to the path, as in `https://host.org/set@v1`, or to an address, as in
    `abfs://container@account`. A password may itself hold `/` or `@`, so this is a guess.
    """
    authority, slash, _ = match[1].partition("/")
    if scheme in _CONTAINER_AT_ACCOUNT or scheme in _PATH_ONLY:
        return ":" in authority
    looks_like_host_and_path = slash and _SERVER.fullmatch(authority)
    if not looks_like_host_and_path:
        # The text is a secret, except as in `https://$USER:$TOKEN@host/set@v1`, where variables
        # stand for the credentials and the last `@` is in the path.
        user, at_sign, _ = authority.rpartition("@")
        return not (at_sign and _ONLY_VARIABLES.fullmatch(user))
    if scheme not in ("http", "https"):
        # `s3://KEY:12/x@bucket/a` has a secret, and `s3://bucket/a@b` has none.
        return ":" in authority
    # The secret in `https://to/ken@host.org/a` also looks like a host and a path. So the text is
    # no secret only if it begins with a `_NAMED_HOST`, and no such host follows the `@`.
    is_host_name = re.fullmatch(_NAMED_HOST, authority, re.IGNORECASE)
    is_followed_by_host = _AT_HOST.match(match.string, match.end(1))
    return bool(is_followed_by_host or not is_host_name)
