"""Reading Arrow IPC files, in which Meta's BLT tools store texts with their entropies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from megalm.data.jsonl import other_spelling
from megalm.errors import UserError

_ENTROPIES = "entropies"


def is_arrow(file: Path) -> bool:
    return file.suffix.lower() == ".arrow"


def read_texts(file: Path, key: str) -> Iterator[str]:
    for row, text in enumerate(_column(file, key), start=1):
        if not isinstance(value := text.as_py(), str):
            raise UserError(f'{file}, row {row}: "{key}" must be text; got {value!r:.40}.')
        yield value


def has_entropies(file: Path) -> bool:
    with _opened(file) as reader:
        return _ENTROPIES in (name.strip().lower() for name in reader.schema.names)


def read_entropies(file: Path, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """One array for each row, whose document has this many tokens."""
    for row, (cell, count) in enumerate(zip(_column(file, _ENTROPIES), tokens, strict=True), 1):
        values = getattr(cell, "values", None)
        entropies = np.array([]) if values is None else values.to_numpy(zero_copy_only=False)
        if len(entropies) != count:
            raise UserError(
                f"{file}, row {row}: there are {len(entropies):,} entropies, and its text needs "
                f"{count:,}: one for each byte, and one each for its start and end."
            )
        if entropies.dtype.kind not in "fi" or not np.isfinite(entropies).all():
            raise UserError(f"{file}, row {row}: an entropy is not a finite number.")
        yield entropies


def _column(file: Path, key: str) -> Iterator[Any]:
    with _opened(file) as reader:
        names = reader.schema.names
        name = key if key in names else other_spelling(key, names)
        for batch in range(reader.num_record_batches):
            yield from reader.get_batch(batch).column(name)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import pyarrow  # slow to import, and most runs read no Arrow file

    try:
        with pyarrow.memory_map(str(file)) as source:
            yield pyarrow.ipc.open_file(source)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {file} as an Arrow IPC file: {error}.") from None
