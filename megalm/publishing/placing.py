"""Putting an export into a folder that may hold an earlier one, and files of its owner's."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from megalm import hub
from megalm.errors import UserError
from megalm.history import EXPORT_STAMP, read_stamp

_PARTIAL = ".megalm-partial-"
_WEIGHTS = r"(pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"


def check_place(to: Path, source: Path, overwrite: bool) -> None:
    place, source = to.resolve(), source.resolve()
    if to.exists() and not to.is_dir():
        raise UserError(f"--to: {to} is a file. Name a folder.")
    if source.is_relative_to(place) or place.is_relative_to(source):
        raise UserError(f"--to: {to} holds the model that is being exported, or lies inside it.")
    if not overwrite and any(to.glob("[!.]*")):
        raise UserError(
            f"--to: {to} is not empty. Name another folder, or add --overwrite to replace the "
            "model, tokenizer and card in it."
        )


@contextmanager
def staged(to: Path) -> Iterator[Path]:
    """A folder to write into. It lies inside `to`, which may be a mount or a repository's clone."""
    is_new = not to.exists()
    try:
        to.mkdir(parents=True, exist_ok=True)
        for killed in to.glob(f"{_PARTIAL}*"):
            shutil.rmtree(killed)
        with TemporaryDirectory(prefix=_PARTIAL, dir=to) as scratch:
            yield (new := Path(scratch))
            _move_in(new, to)
    except OSError as error:
        raise UserError(f"--to: cannot write to {to}: {error.strerror or error}.") from None
    finally:
        if is_new:
            with suppress(OSError):
                to.rmdir()  # only if nothing came of it


def _move_in(new: Path, to: Path) -> None:
    """An earlier model's files go too, as they would be read with the new one's. The stamp is the
    first to go and the last to come."""
    files = sorted(new.iterdir(), key=lambda file: file.name == EXPORT_STAMP)
    exported = read_stamp(to).get("folders", [])
    for file in files:
        if (to / file.name).is_dir() and file.name not in exported:
            raise UserError(f"--to: {to / file.name} is in the way, and no export made it.")
    for old in sorted(to.iterdir(), key=lambda file: file.name != EXPORT_STAMP):
        is_stale = old.name in (EXPORT_STAMP, *hub.PROMPTING_FILES, *exported)
        if is_stale or re.fullmatch(_WEIGHTS, old.name):
            old.rename(new / f".old-{old.name}")
    for file in files:
        file.replace(to / file.name)
