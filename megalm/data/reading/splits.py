"""Telling a dataset's training, validation and test files apart by their names, as the hub does."""

import posixpath
import re
from collections.abc import Sequence

from megalm.data.reading.formats import named_format
from megalm.errors import UserError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORDS = "|".join(_SPLITS)
_FOLDER = re.compile(rf"(?:^|[/=])({_WORDS})(?=/)")
_ANYWHERE = re.compile(rf"(?<![^\W\d_])({_WORDS})(?![^\W\d_])")
_WHOLE_NAME = re.compile(rf"(?:^|/)({_WORDS})(?=[./]|[-_]?\d)")
_WANTED = {
    "data.blend": "training",
    "--input": "training",
    "data.validation": "validation",
    "data.test": "test",
}


def splits_of(paths: Sequence[str]) -> list[str | None]:
    """The folders that they all lie in do not count."""
    shared = posixpath.commonprefix(list(paths)).rfind("/") + 1
    names = [path[shared:].lower() for path in paths]
    splits = [_split(name, _ANYWHERE) for name in names]
    are_titles = 10 * sum(map(bool, splits)) < len(paths) and named_format(paths[0]) == "text"
    # Among many articles, `Test_cricket.txt` is just one more.
    return [_split(name, _WHOLE_NAME) for name in names] if are_titles else splits


def one_split(paths: Sequence[str], name: str, key: str, *, is_folder: bool) -> list[str]:
    """Of a folder's files, those that `key` is for. A glob must itself keep to one split."""
    splits = splits_of(paths)
    if len(set(splits)) < 2 or set(splits) == {"training", None}:
        return list(paths)
    wanted = _WANTED.get(key)
    if is_folder and None not in splits and wanted in splits:
        return [path for path, split in zip(paths, splits, strict=True) if split == wanted]
    examples = dict(reversed(list(zip(splits, paths, strict=True))))
    listed = ", ".join(f"{path} ({split or 'no split named'})" for split, path in examples.items())
    raise UserError(
        f"{key}: {name} mixes held-out files with others: {listed}. Name the files of one split, "
        "as with a narrower glob."
    )


def _split(name: str, pattern: re.Pattern[str]) -> str | None:
    words = _FOLDER.findall(name) or pattern.findall(name)
    return _SPLITS[words[-1]] if words else None
