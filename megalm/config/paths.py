"""Expanding the paths that a config names."""

import os
import re
from pathlib import Path

from megalm.errors import UserError

DEMO_TEXT = "demo:text"
UNSET = "???"  # how OmegaConf marks a value that the user is to fill in


def expand_path(text: str, key: str) -> Path:
    return Path(expand_name(text, key))


def expand_name(text: str, key: str) -> str:
    """Expand `~`, `$VAR` and `${VAR}` in the value of `key`."""
    if UNSET in text:
        raise UserError(f"{key} is left open in the config ({text}). Add {key}=... to the command.")
    for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text):
        if name not in os.environ:
            raise UserError(f"{key}: {text} uses ${name}, which is not set. Export it first.")
    return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111 (Path's may raise)
