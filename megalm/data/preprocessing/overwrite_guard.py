"""Deciding whether the dataset at an output prefix may be overwritten.

A dataset's sidecar records its origin, which is a digest of the names of its inputs. Only a command
with the same inputs may overwrite it.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from megalm.data.cache import digest
from megalm.data.indexed.bin_idx import rejects_file
from megalm.data.indexed.bin_idx_writer import was_killed_in_commit
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.readers.input_files import is_url
from megalm.errors import UserError


def origin_digest(names: Iterable[str | Path]) -> str:
    """Return the origin of a command that reads these paths and URLs.

    Their content does not count, so that a user can mend or add files and run the command again.
    """
    locations = [name if is_url(name) else os.path.realpath(name) for name in map(str, names)]
    return digest(locations)


def is_replaceable(prefix: Path, origin: str) -> bool:
    """Return whether a command with this origin may write its dataset at the prefix.

    The command may if no finished dataset is there, or if that dataset has the same origin. Raise
    `UserError` if a sidecar is there and cannot be read.
    """
    try:
        sidecar = Sidecar.read(prefix)
    except UserError:
        raise UserError(
            f"{Sidecar.path(prefix)} is not a record that this megalm can read, so it is not "
            "overwritten. Choose another --output-prefix, or first delete it."
        ) from None
    if not _existing_files(prefix) or was_killed_in_commit(prefix):
        return True
    # A dataset that was copied here has no sidecar, and is protected. One that was written here and
    # then damaged still has its sidecar, and can be made again.
    return sidecar is not None and sidecar.origin == origin


def check_replaceable(prefix: Path, origin: str) -> None:
    """Raise `UserError` if a dataset of another or of unknown origin is at the prefix."""
    if is_replaceable(prefix, origin):
        return
    sidecar = Sidecar.read(prefix)
    reason = "was made of another input" if sidecar and sidecar.origin else "records no input"
    raise UserError(
        f"{prefix} exists and {reason}, so it is not overwritten. Choose another "
        f"--output-prefix, or first delete {' and '.join(map(str, _existing_files(prefix)))}."
    )


def _existing_files(prefix: Path) -> list[Path]:
    """Return those of a dataset's .bin, .idx and rejects files that exist, even as broken links."""
    files = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx"), rejects_file(prefix)]
    return [file for file in files if os.path.lexists(file)]
