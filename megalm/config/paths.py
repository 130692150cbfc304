"""Expands the paths that a config names."""

import os
import re
from pathlib import Path

from megalm.errors import UserError

DEMO_TEXT = "demo:text"  # the name of the built-in source
UNSET = "???"  # OmegaConf's placeholder for a value that the user is to fill in


def expand_path(text: str, key: str) -> Path:
    """Return the value of `key` as a path, expanded as by `expand_name`."""
    return Path(expand_name(text, key))


def expand_name(text: str, key: str) -> str:
    """Return `text`, the value of `key`, with `~`, `$VAR` and `${VAR}` expanded.

    Raise `UserError` if a variable is not set, or if the text still has a `???` to fill in.
    """
    if UNSET in text:
        raise UserError(f"{key} is left open in the config ({text}). Add {key}=... to the command.")
    for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text):
        if name not in os.environ:
            raise UserError(f"{key}: {text} uses ${name}, which is not set in the environment.")
    # `Path.expanduser` would raise for an unknown user, where this leaves the text as it is.
    return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111
