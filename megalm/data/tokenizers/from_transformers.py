"""Loading a folder's tokenizer as `transformers` builds it, through the user's cache.

Each tokenizer class of `transformers` builds its backend in a different way from the files, so only
that library can say what a folder means. Importing it takes seconds, most of them for torch. A
tokenizer's first use therefore builds it in a subprocess that cannot import torch, and later uses
read the result from `disk_cache`.
"""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from megalm import hub
from megalm.data.cache import digest
from megalm.data.tokenizers import disk_cache
from megalm.data.tokenizers.base import ROLES
from megalm.data.tokenizers.disk_cache import CachedTokenizer, TokenizerCacheEntry
from megalm.data.tokenizers.fast import FastTokenizer

# A cached tokenizer is built again if one of these libraries or files changes.
_LIBRARIES = "transformers", "tokenizers", "sentencepiece", "protobuf", "tiktoken", "mistral-common"
_FILE_PATTERNS = (
    *hub.TOKENIZER_FILES,
    *hub.PROMPTING_FILES,
    hub.CONFIG,
    "tekken.json",
    "params.json",
)

# The subprocess takes this process's import path, so that it finds the same libraries.
_SUBPROCESS_CODE = f"""
import json, sys
request = json.load(sys.stdin)
sys.path[:] = request.pop("path")
sys.modules["torch"] = None
from {__name__} import subprocess_main
subprocess_main(**request)
"""


@dataclass(frozen=True)
class TokenizerRequest:
    """The call `tokenizer_class.from_pretrained(folder, **settings)` of `transformers`."""

    folder: str
    tokenizer_class: str | None  # None stands for `AutoTokenizer`
    settings: Mapping[str, bool]


def load_with_transformers(
    name: str, request: TokenizerRequest, fallback: Callable[[], FastTokenizer] | None = None
) -> FastTokenizer:
    """Return the tokenizer from the cache, or build and cache it.

    If building raises any `ValueError` or `AttributeError`, `fallback` reads the folder instead,
    and its result is cached. The usual causes are a class that is remote code, and one that is not
    built on `tokenizers`. Other errors are passed on, and so are these two without a `fallback`.
    """
    key = _cache_key(request)
    folder = Path(request.folder)
    paths = {path for pattern in _FILE_PATTERNS for path in folder.glob(pattern)}
    checksums = disk_cache.file_checksums(paths)
    entry = disk_cache.read_entry(key)
    if entry and entry.is_current(checksums):
        return CachedTokenizer(name, entry)

    entry = _build_in_subprocess(request)
    if entry is not None:
        tokenizer: FastTokenizer = CachedTokenizer(name, entry)
    else:
        try:
            tokenizer, paths = _build(name, request)
        except (ValueError, AttributeError):
            if fallback is None:
                raise
            tokenizer = fallback()
        try:
            entry = TokenizerCacheEntry.from_tokenizer(tokenizer, disk_cache.file_checksums(paths))
        except Exception:
            # A backend with components in Python has no JSON. `tokenizers` raises plain Exception.
            return tokenizer
    disk_cache.write_entry(key, replace(entry, sources=entry.sources | checksums))
    return tokenizer


def _cache_key(request: TokenizerRequest) -> str:
    """Return the name of the request's entry in the cache."""
    # The path as it was typed counts too, since `AutoTokenizer` knows some models by their names.
    paths = [request.folder, str(Path(request.folder).resolve())]
    versions = [_installed_version(library) for library in _LIBRARIES]
    return digest([paths, request.tokenizer_class, request.settings, versions], 32)


def _installed_version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _build_in_subprocess(request: TokenizerRequest) -> TokenizerCacheEntry | None:
    """Build the tokenizer in a subprocess, and return its cache entry.

    Return None if the caller should build the tokenizer itself. That is so if this process has
    already paid for the slow imports, and also if the subprocess fails, since building again raises
    the real error.
    """
    if "torch" in sys.modules or "transformers" in sys.modules or not sys.executable:
        return None
    message = json.dumps({"path": list(map(str, sys.path)), **vars(request)})
    command = [sys.executable, "-P", "-c", _SUBPROCESS_CODE]
    try:
        result = subprocess.run(command, input=message.encode(), capture_output=True)
    except OSError:
        return None
    return TokenizerCacheEntry.from_bytes(result.stdout)


def subprocess_main(**request: Any) -> None:
    """Build the tokenizer, write its cache entry to standard output, and end the process."""
    gc.disable()  # the collector would search the vocabulary's many small objects again and again
    with redirect_stdout(sys.stderr):
        tokenizer, paths = _build("", TokenizerRequest(**request))
    entry = TokenizerCacheEntry.from_tokenizer(tokenizer, disk_cache.file_checksums(paths))
    sys.stdout.buffer.write(entry.to_bytes())
    sys.stdout.flush()
    os._exit(0)  # saves the time that freeing those objects takes


def _build(name: str, request: TokenizerRequest) -> tuple[FastTokenizer, set[Path]]:
    """Return the tokenizer, and the paths at which its class looks for files, existing or not."""
    import transformers  # slow to import, and many folders do without it

    tokenizer_class = getattr(transformers, request.tokenizer_class or "AutoTokenizer")
    loaded = tokenizer_class.from_pretrained(
        request.folder, trust_remote_code=False, **request.settings
    )
    declared_roles = {role: getattr(loaded, f"{role}_token") for role in ROLES}
    paths = {Path(request.folder, file) for file in loaded.vocab_files_names.values()}
    for key, value in loaded.init_kwargs.items():
        if key.endswith("_file") and isinstance(value, str):
            paths.add(Path(value))
    return FastTokenizer(name, loaded.backend_tokenizer, declared_roles), paths
