"""The tokenizers that `transformers` has built, kept in the user's cache folder.

A fault in the cache is never an error. It only means that the tokenizer is built again.
"""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import tokenizers

from megalm.data.cache import user_cache_folder
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.unigram_scores import read_exactly
from megalm.files import atomic_replace, sha256_of

_FOLDER = "tokenizers-1"  # raise the number when an entry's content changes meaning
_MAX_ENTRIES = 32  # each has 1 to 30 MB

# The SHA-256 of each path, or None where there is no readable file.
FileChecksums = dict[str, str | None]


@dataclass(frozen=True)
class TokenizerCacheEntry:
    """All that is needed to make a `FastTokenizer` again. The fields' names are stored as JSON."""

    sources: FileChecksums  # the files that the tokenizer was built from
    pieces: list[str]
    declared: Mapping[str, str]  # the piece that the files name for each role, such as `eos`
    marks: list[tuple[int, str]]  # the added tokens, each as (id, piece)
    definition: bytes  # the content of tokenizer.json

    @classmethod
    def from_tokenizer(cls, tokenizer: FastTokenizer, sources: FileChecksums) -> Self:
        return cls(
            sources=sources,
            pieces=tokenizer.pieces,
            declared=tokenizer.declared_roles,
            marks=list(tokenizer.added_tokens().items()),
            definition=tokenizer.serialize(),
        )

    def is_current(self, folder_checksums: FileChecksums) -> bool:
        """Return whether no source file has changed, and the folder has gained no file.

        `folder_checksums` are those of the tokenizer files that the folder has now.
        """
        other_paths = map(Path, self.sources.keys() - folder_checksums.keys())
        current_checksums = folder_checksums | file_checksums(other_paths)
        return self.sources == current_checksums

    def to_bytes(self) -> bytes:
        """Return a line with the checksum of the rest, a line of JSON, and the definition."""
        fields = {name: value for name, value in vars(self).items() if name != "definition"}
        body = json.dumps(fields).encode() + b"\n" + self.definition
        return hashlib.sha256(body).hexdigest().encode() + b"\n" + body

    @classmethod
    def from_bytes(cls, content: bytes) -> Self | None:
        """Return the entry that `to_bytes` wrote, or None if the content is damaged."""
        checksum, _, body = content.partition(b"\n")
        if checksum != hashlib.sha256(body).hexdigest().encode():
            return None
        fields, _, definition = body.partition(b"\n")
        return cls(**json.loads(fields), definition=definition)


class CachedTokenizer(FastTokenizer):
    """A `FastTokenizer` from the cache, whose backend is parsed when it is first needed.

    Parsing is slow, and `megalm check` needs only the pieces unless a source is raw text.
    """

    def __init__(self, name: str, entry: TokenizerCacheEntry) -> None:
        # `FastTokenizer.__init__` is skipped, as it would need the backend.
        Tokenizer.__init__(self, name, entry.pieces, entry.declared)
        self._entry = entry

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:  # type: ignore[override]
        backend = read_exactly(self._entry.definition.decode())
        backend.encode_special_tokens = not self.parses_special_tokens
        return backend

    def update_settings(self, settings: Mapping[str, object]) -> None:
        """Add or replace entries of tokenizer_config.json, without parsing the backend.

        A backend that is parsed already is updated now. Otherwise it reads the settings when it is
        parsed.
        """
        if "_backend" in vars(self):
            super().update_settings(settings)
        else:
            Tokenizer.update_settings(self, settings)

    def added_tokens(self) -> dict[int, str]:
        return dict(self._entry.marks)

    def serialize(self) -> bytes:
        return self._entry.definition


def file_checksums(paths: Iterable[Path]) -> FileChecksums:
    """Return the SHA-256 of each path, or None for one that is no readable file."""
    checksums: FileChecksums = {}
    for path in paths:
        checksums[str(path)] = None
        with suppress(OSError):
            if path.is_file():
                checksums[str(path)] = sha256_of(path)
    return checksums


def read_entry(key: str) -> TokenizerCacheEntry | None:
    """Return the entry that is stored under `key`, or None if it is missing or damaged."""
    try:
        content = (user_cache_folder() / _FOLDER / key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError means that the user has no home folder
        return None
    return TokenizerCacheEntry.from_bytes(content)


def write_entry(key: str, entry: TokenizerCacheEntry) -> None:
    """Store the entry if the cache can be written, and delete the oldest beyond the limit."""
    with suppress(OSError, RuntimeError):
        folder = user_cache_folder() / _FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        suffix = f".{uuid.uuid4().hex}"  # several ranks or machines may write at once
        try:
            with atomic_replace(folder / key, suffix) as partial:
                partial.write_bytes(entry.to_bytes())
        finally:
            (folder / f"{key}{suffix}").unlink(missing_ok=True)
        oldest_first = sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime)
        for file in oldest_first[:-_MAX_ENTRIES]:
            file.unlink()
