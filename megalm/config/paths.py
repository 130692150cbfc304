"""Finding the files that a config names."""

import os
import re
from pathlib import Path

from megalm.config.data import DataConfig, parse_blend
from megalm.errors import UserError

DEMO_TEXT = "demo:text"


def expand_path(text: str, key: str) -> Path:
    """Expand `~`, `$VAR` and `${VAR}` in the value of `key`."""
    for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text):
        if name not in os.environ:
            raise UserError(f"{key}: {text} uses ${name}, which is not set. Export it first.")
    return Path(os.path.expanduser(os.path.expandvars(text)))  # noqa: PTH111 (Path's may raise)


def check_sources_exist(data: DataConfig) -> None:
    """A missing last source should not wait for the others to be indexed."""
    for key, blend in (("data.blend", data.blend), ("data.validation", data.validation)):
        for source in [] if blend is None else parse_blend(blend):
            find_source(source.name, key)


def find_source(name: str, key: str) -> Path | None:
    """A raw file, or the prefix of an indexed pair; None for the demo's text."""
    if name == DEMO_TEXT:
        return None
    path = expand_path(name, key)
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    if prefix == path and path.is_file():
        return path
    missing = [file for file in (f"{prefix}.bin", f"{prefix}.idx") if not Path(file).is_file()]
    if not missing:
        return prefix
    if len(missing) == 1:
        raise UserError(f"{key}: {missing[0]} does not exist, and its partner needs it.")
    if path.is_dir():
        raise UserError(f"{key}: {path} is a folder. Name JSONL files or indexed prefixes in it.")
    near = sorted(str(f)[:-4] for f in path.parent.glob("*.idx") if f.name.startswith(path.name))
    hint = f" Did you mean {near[0]}?" if near else ""
    raise UserError(f"{key}: there is no file {path}, and no {prefix}.bin with its .idx.{hint}")
