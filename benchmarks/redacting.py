"""Takes the names of the machine, its user and its folders out of a text that is to be posted."""

import getpass
import re
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# It may follow a compiler's flag, as in -I/usr/include.
_PATH = re.compile(r"(?:(?<![\w.>\]/])|(?<=-[A-Z]))(?:~|\.\.?)?(?:/[\w.+@=~-]+)+/?")
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s'\"]+")
_ADDRESS = re.compile(
    r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)|(?<=\[)[\da-f]*:[\da-f:]*:[\da-f:.]+(?=\])"
)


def redacted(text: str) -> str:
    """Keep of a path only what lies inside this project or a library, or else its file's name."""
    text = _URL.sub("<url>", text)
    text = text.replace(f"{ROOT}/", "")
    text = text.replace(str(ROOT), "<project>")
    if len(Path.home().parts) > 1:  # it may hold spaces, at which the pattern would stop
        text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?!\w)", "~", text)
    text = _PATH.sub(_shortened, text)
    text = _ADDRESS.sub("<address>", text)
    for name, placeholder in _names().items():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", placeholder, text)
    return text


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
