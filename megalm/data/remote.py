"""Building an indexed dataset in the cache from a source's files, which may be remote.

In this module, `key` is the config key or flag that named the source. Messages name it, and it
decides which split of a folder is read.
"""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from megalm.config.paths import expand_name
from megalm.data.cache import Cache
from megalm.data.readers.formats import format_from_name
from megalm.data.readers.input_files import (
    InputFile,
    UnreachableError,
    explain_read_errors,
    is_url,
    list_files,
)
from megalm.urls import without_secrets

log = logging.getLogger(__name__)

# Reads the files, and writes an indexed dataset at the prefix that it is given.
WriteDataset = Callable[[list[InputFile], Path], object]

TEXT_ENTRY = "text"  # the kind of these cache entries, and the dataset's prefix inside each
_COPY_BLOCK_BYTES = 1 << 24


def build_in_cache(
    names: Sequence[str],
    key: str,
    cache: Cache,
    settings: Sequence[object],
    write_dataset: WriteDataset,
    all_splits: bool = False,
) -> Path:
    """Return the prefix of the dataset that `write_dataset` makes of the files that `names` match.

    The dataset is built once for each state of the files and each value of `settings`. If a remote
    source cannot be reached, the dataset that was last built from its URLs is used, through an
    alias in the cache. If there is none, raise `UnreachableError`. With `all_splits`, a folder
    gives its validation and test files too.
    """
    expanded_names = [expand_name(name, key) for name in names]
    urls = [name for name in expanded_names if is_url(name)]
    # A single name may be a folder, and `key` decides which split of a folder's files is read.
    alias_settings = [key, *settings] if len(names) == 1 else settings
    try:
        files = list_files(names, key, all_splits=all_splits)
    except UnreachableError as error:
        last_entry = cache.find_alias([urls, *alias_settings])
        if last_entry is None:
            raise
        log.warning("%s Using its copy in the cache.", error)
        return last_entry / TEXT_ENTRY

    file_identities = [file.identity for file in files]
    entry = cache.entry(
        TEXT_ENTRY,
        [file_identities, *settings],
        lambda folder: write_dataset(files, folder / TEXT_ENTRY),
        resumes=True,
    )
    if urls:
        redacted_urls = [without_secrets(url) for url in urls]  # as a run stores them
        cache.set_alias([urls, *alias_settings], entry)
        cache.set_alias([redacted_urls, *alias_settings], entry)
    return entry / TEXT_ENTRY


def is_spelt_as_raw_files(path: str) -> bool:
    """Return whether a URL without its query is a glob, or has a raw file's extension."""
    is_glob = "*" in path.rpartition("@")[2]  # a password may hold a star too
    return is_glob or format_from_name(path) is not None


def download_if_indexed(name: str, key: str, cache: Cache) -> Path | None:
    """Copy the indexed dataset at the URL `name` into the cache, and return the copy's prefix.

    Return None if `name` is a local path or the URL of raw text. If no .bin and .idx can be reached
    and none is cached, the URL is taken for a folder of raw text, unless it ends in .bin or .idx:
    then raise `UnreachableError`.
    """
    url = expand_name(name, key)
    path, question_mark, query = url.partition("?")
    if not is_url(url) or is_spelt_as_raw_files(path):
        return None

    def download(files: list[InputFile], prefix: Path) -> None:
        log.info("Copying %s into the cache", without_secrets(name))
        for file in files:
            suffix = file.path.partition("?")[0][-len(".bin") :]  # .bin or .idx
            target = Path(f"{prefix}{suffix}")
            with (
                explain_read_errors(file.name, key),
                file.open() as content,
                target.open("wb") as copy,
            ):
                shutil.copyfileobj(content, copy, _COPY_BLOCK_BYTES)

    remote_prefix = path.removesuffix(".bin").removesuffix(".idx")
    names = [f"{remote_prefix}{suffix}{question_mark}{query}" for suffix in (".idx", ".bin")]
    try:
        return build_in_cache(names, key, cache, settings=[], write_dataset=download)
    except UnreachableError:
        if remote_prefix != path:  # the URL ends in .bin or .idx, so it is no raw text
            raise
        return None  # it may be a folder of raw text
