"""Putting an export into a folder that may hold an earlier one, and files of its owner's."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from megalm import hub
from megalm.errors import UserError
from megalm.files import first_free, sha256_of
from megalm.history import EXPORT_STAMP, read_stamp

log = logging.getLogger(__name__)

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
    sums = {file.name: _sum(file) for file in files if file.name != EXPORT_STAMP}
    (new / EXPORT_STAMP).write_text(json.dumps(read_stamp(new) | {"sums": sums}))
    stamp = read_stamp(to)
    written = stamp.get("sums", {})
    exported = [*stamp.get("folders", []), *written]
    for file in files:
        if (to / file.name).is_dir() and file.name not in exported:
            raise UserError(f"--to: {to / file.name} is in the way, and no export made it.")
    names = {EXPORT_STAMP, *hub.PROMPTING_FILES, *exported, *sums}
    stale = [old for old in to.iterdir() if old.name in names or re.fullmatch(_WEIGHTS, old.name)]
    ours = [old for old in stale if old.name in written and _sum(old) == written[old.name]]
    if "format_version" in stamp:
        ours.insert(0, to / EXPORT_STAMP)
    others = [old for old in stale if old not in ours]
    aside = _new_folder_beside(to) if others else to
    for old in ours:
        old.rename(new / f".old-{old.name}")
    for old in others:
        shutil.move(old, aside)
    if others:
        log.info("The replaced files that megalm did not write as they were are in %s", aside)
    for file in files:
        file.replace(to / file.name)


def _new_folder_beside(to: Path) -> Path:
    """Not inside it, which would publish them."""
    folder = first_free(lambda n: Path(f"{to.resolve()}.replaced{n or ''}"))
    try:
        folder.mkdir()
    except OSError as error:
        raise UserError(
            f"--to: {to} holds files of a model that megalm did not write, and {folder} cannot be "
            f"made to keep them: {error.strerror}. Move them away, or name another folder."
        ) from None
    return folder


def _sum(path: Path) -> str:
    """Of a file, or of all that a folder holds."""
    if path.is_file():
        return sha256_of(path)
    parts = [(part.name, _sum(part)) for part in sorted(path.glob("*"))]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
