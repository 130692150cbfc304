"""Finding the data files among all that a glob matches or a folder holds."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from megalm.data.readers.formats import format_from_name, split_extensions
from megalm.errors import UserError

_MDS_INDEX = "index.json"  # lists the shards of a dataset in MosaicML's MDS format
# A hidden file or folder, or one of megalm's working folders.
_HIDDEN_PATH = re.compile(r"/\.|\.(partial|patcher|scoring)/")

# Files that lie beside data and are passed over in silence: descriptions, the caches of `datasets`,
# and megalm's output.
_COMPANION_FILE = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_infos?\.json|cache-[0-9a-f]{16}.*\.arrow|_success"
    r"|.*\.(megalm\.json|rejects\.jsonl|source\.json|complete)",
    re.IGNORECASE,
)
# Names that probably are those of descriptions too, such as README_zh.md and LICENSE-DATA.txt.
# Letter case tells them from a corpus's own files, such as license_plates.txt.
_DESCRIPTION = re.compile(
    r"(.*[-_. ])?((?i:readme)|LICEN[CS]ES?|COPYING|NOTICE|CHANGELOG|CITATION|AUTHORS)([-_. ].*)?"
)
# Files that never hold text to train on.
_NEVER_DATA = re.compile(
    r"(md5|sha\d*|b2|check)_?sums|thumbs\.db"
    r"|_(common_)?metadata|.*\.(png|jpe?g|gif|svg|webp|tiff?|ico|mp[34]|wav|flac|pyc"
    r"|lock|md5|sha\d*|crc|model|vocab|idx)",
    re.IGNORECASE,
)
# Files that usually only lie beside the data, but may be the data: a corpus of code, or of tokens.
# Each pattern has a factor. Its files are taken to be no data if their total size is at most that
# factor times the size of the folder's data files.
_PROJECT_FILE = r"(readme|licen[cs]e|copying|notice|changelog|citation|authors|makefile)\b.*"
_SELDOM_DATA = {
    re.compile(_PROJECT_FILE, re.IGNORECASE): 0.05,
    _DESCRIPTION: 0.05,
    re.compile(r".*\.(py|ipynb|sh|sbatch|log|out|err|ya?ml|toml|ini|cfg)", re.IGNORECASE): 0.05,
    re.compile(r".*\.(bin|npy)", re.IGNORECASE): 10.0,
}
_NEGLIGIBLE_BYTES = 1 << 16  # up to this total, a pattern's files are always taken to be no data


def is_local(filesystem: Any) -> bool:
    """Return whether an fsspec file system is the local disk."""
    return isinstance(filesystem, LocalFileSystem)


def find_descriptions(paths: Sequence[str]) -> list[str]:
    """Return the text files whose names suggest that they describe the other paths, if any."""
    descriptions = [
        path
        for path in paths
        if format_from_name(path) == "text" and _DESCRIPTION.fullmatch(posixpath.basename(path))
    ]
    return descriptions if len(descriptions) < len(paths) else []


class DataFileFinder:
    """The search for the data files that one flag or config key names.

    Attributes:
        key: The flag or config key, for messages.
        check_folders: Whether to refuse a folder in which a file of no known format may hold text,
            and two compressed copies of one file.
        skipped: The files in folders that were passed over so far, for a warning.
    """

    def __init__(self, key: str, *, check_folders: bool) -> None:
        self.key = key
        self.check_folders = check_folders
        self.skipped: list[str] = []

    def find(self, filesystem: Any, pattern: str) -> list[str]:
        """Return the data files of a path or a glob on an fsspec file system.

        They are sorted by name, except that MDS shards keep the order of their index. Raise
        `UserError` if a file lies beside its compressed copy, or if a folder is not one dataset in
        one format.
        """
        all_paths = []
        for match in _expand_glob(filesystem, pattern):
            all_paths += self._expand_path(filesystem, match)
        paths = list(dict.fromkeys(all_paths))
        self._check_no_copies(paths)
        return paths

    def _check_no_copies(self, paths: list[str]) -> None:
        """Raise `UserError` if two paths differ only in compression, and so hold the same text.

        Two compressed copies are refused only with `check_folders`, as a run under way may have
        read both.
        """
        first_copies: dict[str, str] = {}  # by the path of the uncompressed file
        for path in paths:
            compression = split_extensions(path).compression
            uncompressed = path[: len(path) - len(compression)]
            first = first_copies.setdefault(uncompressed, path)
            if first != path and (self.check_folders or uncompressed in (first, path)):
                raise UserError(
                    f"{self.key}: {first} lies beside {path}. Name only one of the two."
                )

    def _expand_path(self, filesystem: Any, path: str) -> list[str]:
        """Return the file itself, the shards of an MDS dataset, or a folder's data files."""
        if posixpath.basename(path) == _MDS_INDEX:
            return self._mds_shards(filesystem, posixpath.dirname(path))
        # A URL that ends in a known extension is taken for a file without asking the server.
        is_remote_file = not is_local(filesystem) and format_from_name(path.partition("?")[0])
        if is_remote_file or not filesystem.isdir(path):
            return [path]
        if filesystem.exists(posixpath.join(path, _MDS_INDEX)):
            return self._mds_shards(filesystem, path)
        return self._folder_data_files(filesystem, path)

    def _folder_data_files(self, filesystem: Any, folder: str) -> list[str]:
        """Return the data files in a folder and below it, which must all have one format.

        Other files are added to `skipped`, apart from hidden ones, descriptions and indexed
        datasets. With `check_folders`, raise `UserError` if one of the other files may hold text.
        """
        all_paths = _walk(folder) if is_local(filesystem) else filesystem.find(folder)
        paths = [path for path in all_paths if not _HIDDEN_PATH.search(path.removeprefix(folder))]
        self._check_one_dataset(folder, paths)
        paths = _without_companions(filesystem, paths)

        data_paths = [path for path in paths if format_from_name(path)]
        premasked_paths = [path for path in data_paths if format_from_name(path) == "hdf5"]
        if premasked_paths:
            # These are BERT's pre-masked samples, whose writer leaves logs and text among them.
            data_paths = premasked_paths
        data_paths = self._without_descriptions(filesystem, data_paths)
        self._check_one_format(folder, data_paths)

        other_paths = sorted(set(paths) - set(data_paths))
        if self.check_folders and not premasked_paths:
            unread = _possible_data(filesystem, other_paths, data_paths)
            if unread:
                raise UserError(
                    f"{self.key}: the folder {folder} has {len(unread)} file(s) of no known "
                    f"format, such as {max(unread, key=filesystem.size)}, whose text would be left "
                    "out. Unpack, rename or move them, or name the files to read with a glob."
                )
        self.skipped += [path for path in other_paths if not path.endswith((".bin", ".idx"))]
        return data_paths

    def _without_descriptions(self, filesystem: Any, data_paths: list[str]) -> list[str]:
        """Return a folder's data files without the small descriptions beside another format.

        Among other text files, only a name suggests that a file is no data. So it stays, or with
        `check_folders` is a `UserError`.
        """
        descriptions = find_descriptions(data_paths)
        if not descriptions:
            return data_paths
        others = sorted(set(data_paths) - set(descriptions))
        if "text" not in map(format_from_name, others):
            return data_paths if _possible_data(filesystem, descriptions, others) else others
        if self.check_folders:
            raise UserError(
                f"{self.key}: {descriptions[0]} may describe the data beside it, or be part of it. "
                "Move or rename it, or name the files to read with a glob."
            )
        return data_paths

    def _check_one_dataset(self, folder: str, paths: list[str]) -> None:
        """Raise `UserError` if subfolders are MDS datasets, or the splits of a `DatasetDict`."""
        dataset_files = [f"/{_MDS_INDEX}"]
        if any(path.endswith("/dataset_dict.json") for path in paths):
            dataset_files.append("/dataset_info.json")
        endings = tuple(dataset_files)
        datasets = sorted(posixpath.dirname(path) for path in paths if path.endswith(endings))
        if datasets:
            raise UserError(
                f"{self.key}: {folder} holds several datasets. Name one of them: "
                f"{', '.join(datasets)}."
            )

    def _check_one_format(self, folder: str, data_paths: list[str]) -> None:
        """Raise `UserError` if the folder has no data files, or has them in several formats."""
        example_by_format = {format_from_name(path): path for path in data_paths}
        if len(example_by_format) == 1:
            return
        content = "no raw text"
        if example_by_format:
            content = f"files of several kinds ({', '.join(example_by_format.values())})"
        raise UserError(
            f"{self.key}: the folder {folder} holds {content}. Name its files, a glob such as "
            f"'{folder}/*.jsonl', or an indexed dataset's prefix."
        )

    def _mds_shards(self, filesystem: Any, folder: str) -> list[str]:
        """Return the shards that an MDS dataset's index lists, in order, or raise `UserError`."""
        index = posixpath.join(folder, _MDS_INDEX)
        shards = []
        try:
            for entry in json.loads(filesystem.cat_file(index))["shards"]:
                # A shard may be there uncompressed, compressed, or both.
                forms = [form for form in (entry["raw_data"], entry["zip_data"]) if form]
                paths = [posixpath.join(folder, form["basename"]) for form in forms]
                path = next(filter(filesystem.exists, paths), None)
                if path is None:
                    raise UserError(f"{self.key}: {index} lists {paths[-1]}, which is missing.")
                if format_from_name(path) != "mds":
                    raise UserError(
                        f"{self.key}: {path} is no MDS shard in plain, gz, bz2 or zstd form."
                    )
                shards.append(path)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.key}: {index} is not the index of MDS shards ({error!r})."
            ) from None
        return shards


def _expand_glob(filesystem: Any, pattern: str) -> list[str]:
    """Return `[pattern]` if that path exists, and else the sorted matches of the glob.

    Files that only describe the data beside them, such as a README, are left out of the matches.
    """
    if filesystem.exists(pattern):
        return [pattern]
    if is_local(filesystem):
        # Unlike fsspec's, the standard glob follows links, of which the hub's cache is made.
        matches = glob.glob(pattern, recursive=True)  # noqa: PTH207
    else:
        matches = filesystem.glob(pattern)
    return _without_companions(filesystem, matches)


def _without_companions(filesystem: Any, paths: list[str]) -> list[str]:
    """Return the paths sorted, without the files that only describe the data beside them."""

    def is_companion(path: str) -> bool:
        folder, name = posixpath.split(path)
        if name == "state.json":  # it is data, unless `datasets` wrote the folder
            return filesystem.exists(posixpath.join(folder, "dataset_info.json"))
        return bool(_COMPANION_FILE.fullmatch(name))

    return sorted(path for path in paths if not is_companion(path))


def _possible_data(filesystem: Any, other_paths: list[str], data_paths: list[str]) -> list[str]:
    """Return those of a folder's unread files, `other_paths`, that may hold some of its text."""

    def file_size(path: str) -> int:
        return filesystem.size(path) or 0  # a server may not tell the size

    suspects = [path for path in other_paths if not _NEVER_DATA.fullmatch(posixpath.basename(path))]
    sizes = {path: file_size(path) for path in suspects}
    for pattern, multiple in _SELDOM_DATA.items():
        matches = [path for path in suspects if pattern.fullmatch(posixpath.basename(path))]
        size = sum(sizes[path] for path in matches)
        if size <= _NEGLIGIBLE_BYTES or size <= multiple * sum(map(file_size, data_paths)):
            suspects = sorted(set(suspects) - set(matches))
    return [path for path in suspects if sizes[path] > 0]


def _walk(top: str) -> list[str]:
    """Return all files below a local folder, following links and skipping hidden folders."""

    def raise_error(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    paths = []
    for folder, subfolders, names in os.walk(top, onerror=raise_error, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths += [posixpath.join(folder, name) for name in names]
    return paths
