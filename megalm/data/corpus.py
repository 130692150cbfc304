"""An indexed dataset, seen as one run of tokens that is cut into sequences and documents."""

import hashlib
import logging
import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megalm.data.cache import Cache, file_identity
from megalm.errors import UserError

log = logging.getLogger(__name__)
_SCAN_TOKENS = 1 << 26
_FINGERPRINT_SAMPLES, _FINGERPRINT_TOKENS = 64, 1 << 16


class Corpus:
    """Megatron unmaps its arrays when the dataset is collected, so only copies leave this class."""

    def __init__(self, name: str, prefix: Path, cache: Cache) -> None:
        self.name, self.prefix = name, prefix
        self._cache = cache
        files = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
        try:
            self._identity = [file_identity(file) for file in files]
            if not files[0].stat().st_size:  # Megatron would add a traceback to this error
                raise ValueError("the .bin is empty")
            self._dataset = _Dataset(str(prefix))
        except (AssertionError, ValueError, OSError, struct.error) as error:
            raise UserError(
                f"{prefix}.bin and .idx are not a readable indexed dataset ({error}). "
                "Copy or preprocess them again."
            ) from None
        self._index = self._dataset.index
        self.tokens = int(self._index.sequence_lengths.sum(dtype=np.int64))
        self.documents = len(self._index.document_indices) - 1
        expected, found = self.tokens * self._index.dtype_size, files[0].stat().st_size
        if expected != found:
            raise UserError(
                f"{files[1]} describes {expected:,} bytes, and {files[0]} has {found:,}. "
                "One is cut short or from another run: copy or preprocess them again."
            )
        if not np.issubdtype(self._index.dtype, np.integer):
            raise UserError(f"{files[0]} holds {self._index.dtype.__name__} values, not token ids.")
        # The token at which each document starts, and after them the token count.
        self.document_starts = self.derived(
            "documents", [], lambda: self.sequence_starts(self._index.document_indices)
        )

    def derived(self, kind: str, key: list[object], build: Callable[[], np.ndarray]) -> np.ndarray:
        """An array that is computed once from this corpus and `key`."""
        return self._cache.array(kind, [*self._identity, *key], build)

    def derived_corpus(
        self, kind: str, key: list[object], write: Callable[[Path], object]
    ) -> "Corpus":
        """An indexed dataset that is written once, at the prefix that `write` is given."""
        entry = self._cache.entry(kind, [*self._identity, *key], lambda at: write(at / kind))
        return Corpus(self.name, entry / kind, self._cache)

    def sibling(self, suffix: str) -> "Corpus":
        """An indexed dataset that lies beside this one."""
        return Corpus(self.name, Path(f"{self.prefix}{suffix}"), self._cache)

    def read(self, start: int, end: int) -> np.ndarray:
        return self._view(int(start), int(end)).astype(np.int32)

    def document_blocks(self, tokens: int) -> Iterator[np.ndarray]:
        """Runs of whole documents with about this many tokens, as slices of `document_starts`."""
        cuts = self.document_starts.searchsorted(np.arange(tokens, self.tokens, tokens))
        for first, last in pairwise(np.unique([0, *cuts, self.documents])):
            yield self.document_starts[first : last + 1]

    def sequence_starts(self, sequences: np.ndarray) -> np.ndarray:
        """The token at which each sequence starts; one past the last gives the token count."""
        pointers = self._index.sequence_pointers
        starts = pointers[np.minimum(sequences, len(pointers) - 1)] // self._index.dtype_size
        return np.where(sequences < len(pointers), starts, self.tokens)

    def sequence_lengths(self) -> np.ndarray:
        return self._index.sequence_lengths.copy()

    def first_sequences(self) -> np.ndarray:
        """Each document's first sequence, and after them the sequence count."""
        return self._index.document_indices.copy()

    def id_range(self) -> tuple[int, int]:
        """The lowest and the highest token id. Finding them reads the whole file, once."""

        def scan() -> np.ndarray:
            if self.tokens > _SCAN_TOKENS:
                log.info("Checking the token ids of %s; this happens once", self.name)
            starts = range(0, self.tokens, _SCAN_TOKENS)
            parts = [self._view(at, min(at + _SCAN_TOKENS, self.tokens)) for at in starts]
            ends = np.array([(part.min(), part.max()) for part in parts], dtype=np.int64)
            return np.array([ends.min(), ends.max()])

        lowest, highest = self.derived("ids", [], scan).tolist()
        return lowest, highest

    def fingerprint(self) -> str:
        """Of the document lengths and a sample of the tokens, so that it is quick for any size."""

        def take() -> np.ndarray:
            digest = hashlib.sha256(np.ascontiguousarray(self.document_starts).data)
            for at in range(0, self.tokens, max(self.tokens // _FINGERPRINT_SAMPLES, 1)):
                digest.update(self.read(at, min(at + _FINGERPRINT_TOKENS, self.tokens)).data)
            return np.frombuffer(digest.digest(), np.uint8)

        return self.derived("fingerprint", [], take).tobytes().hex()[:16]

    def _view(self, start: int, end: int) -> np.ndarray:
        offset = start * self._index.dtype_size
        return self._dataset.bin_reader.read(self._index.dtype, end - start, offset)


class _Dataset(IndexedDataset):
    def __del__(self) -> None:
        """Megatron's destructor prints a traceback for a dataset that failed to open."""
