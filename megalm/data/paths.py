"""Resolving a source's name to its files: whether it is indexed or raw, and whether it exists.

Nothing here uses the network. `key` is the config key or flag that named the source, such as
"data.blend". With `all_splits`, a folder gives all of its files, and not only those whose names
show the split that `key` is for. `DEMO_TEXT` names the built-in text, which has no files.
"""

import glob
import os
from contextlib import suppress
from pathlib import Path

from megalm.config import RunConfig
from megalm.config.data import parse_blend
from megalm.config.paths import DEMO_TEXT, expand_name
from megalm.data.readers.input_files import is_url, list_files
from megalm.errors import UserError
from megalm.urls import without_secrets

NO_DATA = "The config names no training data. Add data.blend=PATH to the command."


def indexed_prefix(name: str, key: str) -> Path | None:
    """Return the prefix of the local indexed dataset that `name` means; None for raw text or a URL.

    `name` may be the prefix, the .bin or the .idx. Raise `UserError` if it leads to nothing.
    """
    if not _is_local_path(name, key):
        return None
    expanded = expand_name(name, key)
    path = Path(expanded)
    has_indexed_suffix = path.suffix in (".bin", ".idx")
    prefix = path.with_suffix("") if has_indexed_suffix else path
    try:
        if not has_indexed_suffix and path.is_file():
            return None
    except OSError as error:  # such as a name that is too long
        raise UserError(f"{key}: cannot read {path} ({error.strerror}).") from None

    missing = [file for file in (f"{prefix}.bin", f"{prefix}.idx") if not Path(file).is_file()]
    if not missing:
        return prefix
    if len(missing) == 1:
        raise UserError(f"{key}: {missing[0]} does not exist, and its partner needs it.")
    is_raw_glob = not has_indexed_suffix and glob.escape(expanded) != expanded
    if path.exists() or is_raw_glob:
        return None
    hint = _suggest_longer_prefix(path)
    raise UserError(f"{key}: there is no file {path}, and no {prefix}.bin with its .idx.{hint}")


def check_source(name: str, key: str, all_splits: bool = False) -> None:
    """Raise `UserError` if a local source does not exist. A URL is not checked."""
    if _is_local_path(name, key):
        resolve_files(name, key, all_splits)


def named_sources(config: RunConfig) -> list[tuple[str, str]]:
    """Return (name, config key) for every source of a run, with the training sources first.

    The sources of a phase count as those of "data.blend".
    """
    sources = [(name, "data.blend") for name in config.sources]
    held_out_blends = {"data.validation": config.data.validation, "data.test": config.data.test}
    for key, blend in held_out_blends.items():
        if blend:
            sources += [(entry.name, key) for entry in parse_blend(blend)]
    return sources


def canonical_location(name: str, folder: str = ".") -> str:
    """Return a string that is equal for all names of one source, which need not exist.

    A relative `name` is taken from `folder`.
    """
    with suppress(UserError):  # an environment variable of an earlier job may be unset
        name = expand_name(name, "data.blend")
    if name == DEMO_TEXT:
        return without_secrets(name)
    name = name.removeprefix("file://")
    if is_url(name):
        return without_secrets(name)
    return os.path.realpath(Path(folder, name.removesuffix(".bin").removesuffix(".idx")))


def absolute_source(name: str, folder: str = ".") -> str:
    """Return the absolute name of a local source, which lies in `folder` if it is relative.

    A URL, and a name with `~` or a variable, stay as they were typed.
    """
    is_path = name != DEMO_TEXT and name == expand_name(name, "--data") and not is_url(name)
    return str(Path(folder, name).absolute()) if is_path else name


def resolve_files(name: str, key: str, all_splits: bool = False) -> list[str]:
    """Return the real paths of a source's raw files, or the real path of its .bin.

    A URL or `DEMO_TEXT` is returned as the only entry, except for a `file://` URL of raw files.
    Raise `UserError` if a local path leads to nothing.
    """

    def raw_files() -> list[str]:
        files = list_files([name], key, quiet=True, all_splits=all_splits)
        return [str(Path(file.path).resolve()) for file in files]

    expanded = expand_name(name, key)
    if expanded.startswith("file://"):
        with suppress(UserError):  # it may be an indexed prefix
            return raw_files()
    if not _is_local_path(name, key):
        return [expanded]
    if prefix := indexed_prefix(name, key):
        return [str(Path(f"{prefix}.bin").resolve())]
    return raw_files()


def _is_local_path(name: str, key: str) -> bool:
    return name != DEMO_TEXT and not is_url(expand_name(name, key))


def _suggest_longer_prefix(path: Path) -> str:
    """Return a hint if a dataset's prefix begins with `path`, as `a_text_document` does for `a`."""
    indexes = [file for file in path.parent.glob("*.idx") if file.name.startswith(path.name)]
    prefixes = sorted(str(file).removesuffix(".idx") for file in indexes)
    return f" Did you mean {prefixes[0]}?" if prefixes else ""
