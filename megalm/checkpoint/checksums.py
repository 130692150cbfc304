"""A checkpoint's `SHA256SUMS`, in the form that `sha256sum --check` reads."""

import re
from pathlib import Path

from megalm.files import flush, sha256_of
from megalm.runtime.coordinator import ALONE, Coordinator

FILE, MANIFEST = "SHA256SUMS", "manifest.json"
_LINE = re.compile(r"([0-9a-f]{64})  ([^/\0][^\0]*)")


def digest(folder: Path) -> str:
    """Stands for all of a sealed folder."""
    return sha256_of(folder / FILE)


def seal(folder: Path, coordinator: Coordinator = ALONE) -> None:
    """Flush all of the folder to the disk, and list its files' sums."""

    def flushed_sum(name: str) -> str:
        flush(folder / name)
        return sha256_of(folder / name)

    def write() -> None:
        (folder / FILE).write_text("".join(map("{}  {}\n".format, sums, names)))
        for path in (folder / FILE, *filter(Path.is_dir, folder.rglob("*")), folder):
            flush(path)

    names = coordinator.lead(lambda: _files(folder))
    sums = coordinator.map(flushed_sum, names)
    coordinator.lead(write)


def damage(folder: Path, coordinator: Coordinator = ALONE) -> str | None:
    """What is wrong with the folder, if anything."""

    def check(name: str) -> None:
        if sha256_of(folder / name) != sums[name]:
            raise OSError(f"{name} does not match its checksum")

    try:
        sums = coordinator.lead(lambda: listed(folder))
        coordinator.map(check, list(sums))
    except OSError as error:
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return None


def listed(folder: Path) -> dict[str, str]:
    """Each file's sum. The manifest comes last, which shows that the list is whole."""
    lines = (folder / FILE).read_text(errors="replace").splitlines()
    found = [entry for line in lines if (entry := _LINE.fullmatch(line))]
    sums = {entry[2]: entry[1] for entry in found if ".." not in entry[2]}
    if len(sums) != len(lines) or list(sums)[-1:] != [MANIFEST]:
        raise OSError(f"{FILE} is incomplete")
    return sums


def _files(folder: Path) -> list[str]:
    names = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    return [*sorted(names - {FILE, MANIFEST}), MANIFEST]
