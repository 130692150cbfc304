"""Takes the names of the machine, its user and its folders out of a text that is to be posted."""

import getpass
import ipaddress
import re
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# It may follow a compiler's flag, as in -I/usr/include. A folder's name may have a few words.
_PATH = re.compile(
    r"(?:(?<![\w.>\]/])|(?<=-[A-Z]))(?:~|\.\.?)?(?:/[\w.+@=~-]+(?:(?: [\w()&-]+){1,4}(?=/\w))?)+/?"
)
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s'\"]+")
_IPV4 = re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)")
_MAYBE_IPV6 = re.compile(r"(?<![\w:])[\da-f]*:[\da-f:]*:[\da-f]+(?:%\w+)?(?![\w:])")
_TORCHRUNS_HOST = re.compile(r"(?<=\bhost)( *: )\S+")  # its full name, which may be another


def redacted(text: str) -> str:
    """Keep of a path only what lies inside this project or a library, or else its file's name."""
    text = _URL.sub("<url>", text)
    text = text.replace(f"{ROOT}/", "")
    text = text.replace(str(ROOT), "<project>")
    if len(Path.home().parts) > 1:  # it may hold spaces, at which the pattern would stop
        text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?!\w)", "~", text)
    text = _PATH.sub(_shortened, text)
    text = _IPV4.sub("<address>", text)
    text = _MAYBE_IPV6.sub(_without_address, text)
    text = _TORCHRUNS_HOST.sub(r"\1<host>", text)
    for name, placeholder in _names().items():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", placeholder, text)
    return re.sub(r"<host>(?:\.[A-Za-z][\w-]*)+", "<host>", text)  # with its domain


def _without_address(match: re.Match[str]) -> str:
    try:
        ipaddress.IPv6Address(match[0])
    except ValueError:  # such as a time of day
        return match[0]
    return "<address>"


def _shortened(match: re.Match[str]) -> str:
    in_library = re.search(
        r"(?:site-packages|dist-packages|python3\.\d+)/(?!.*-packages/)(.+)", match[0]
    )
    if in_library:
        return in_library[1]
    path = Path(match[0])
    return f"<folder>/{path.name}" if path.suffix else "<folder>"


@cache
def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return {name: placeholder for name, placeholder in names.items() if name}
