"""Random access to an indexed dataset, as one array of tokens divided into documents.

As in Megatron, a document is one or more sequences, such as its sentences. `Spans` are a set of
integers, such as document numbers, that is stored as ranges. The edges are those ranges' bounds.
"""

import hashlib
import logging
import time
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalm.data.cache import Cache
from megalm.data.cache_lock import Build
from megalm.data.indexed.bin_idx import (
    HEADER,
    check_document_index,
    has_conversations_mark,
    parse_header,
    unreadable_dataset_error,
)
from megalm.data.indexed.guarded_file import GuardedFile
from megalm.data.indexed.loss_masks import are_conversations, lengths_to_mask
from megalm.data.indexed.spans import Spans
from megalm.errors import UserError

log = logging.getLogger(__name__)

_SCAN_BLOCK_TOKENS = 1 << 22
_LONG_SCAN_TOKENS = 1 << 26  # a scan of more is announced in the log
_FINGERPRINT_EXCERPTS = 64
_FINGERPRINT_TOKENS = 1 << 16  # in each excerpt
_SMALL_INDEX_BYTES = 1 << 16  # the tables of an .idx up to this size are not cached
_SMALL_DATASET_BYTES = 1 << 20  # up to this size, reading a whole dataset takes next to no time
_PATH_CHECK_SECONDS = 0.05  # between two checks that the paths still lead to the open files


class _TokenScan(NamedTuple):
    """The result of reading every token of a corpus."""

    lowest_id: int
    highest_id: int
    crc32: int


class Corpus:
    """An indexed dataset that is open for reading, with a cache for what is computed from it.

    `tokens` and `documents` are counts, and `name` is for messages. Once the .bin or the .idx has
    changed, reading raises a `TrainingError` that names the file.

    Megatron's reader is not used, as it maps both files and holds three descriptors.
    """

    def __init__(self, name: str, prefix: Path, cache: Cache) -> None:
        self.name = name
        self.prefix = prefix
        self._cache = cache
        self._next_path_check = 0.0  # on the monotonic clock
        try:
            self._bin = GuardedFile(Path(f"{prefix}.bin"), keep_open=True)
            self._idx = GuardedFile(Path(f"{prefix}.idx"))
            if not self._bin.size:
                raise ValueError("the .bin is empty")
            first_bytes = self._idx.read("u1", min(HEADER.size, self._idx.size), 0).tobytes()
            self._header = parse_header(first_bytes, self._idx.size)
            self._dtype = self._header.dtype
            self.has_conversations = has_conversations_mark(self._idx.path, self._header)
            self._file_identities = [self._bin.identity, self._idx.identity]
            self.documents = self._header.documents
            self.tokens = self._bin.size // self._dtype.itemsize
            # [documents + 1]: the token at which each document starts, and then the token count.
            self.document_starts = self._index_table("documents", self._read_document_starts)
        except (ValueError, OSError) as error:
            raise unreadable_dataset_error(prefix, error) from None

    def read(self, start: int, end: int) -> np.ndarray:
        """Return the token ids at the positions `[start, end)`, as int32."""
        return self._read_stored_ids(int(start), int(end)).astype(np.int32, copy=False)

    def read_ranges(self, starts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        """Return the token ids of many short ranges. A small corpus is read once for them all."""
        ranges = zip(starts.tolist(), ends.tolist(), strict=True)
        if self._bin.size <= _SMALL_DATASET_BYTES:
            all_ids = self.read(0, self.tokens)
            return [all_ids[start:end] for start, end in ranges]
        return [self.read(start, end) for start, end in ranges]

    def document_blocks(self, block_tokens: int) -> Iterator[np.ndarray]:
        """Divide the corpus into blocks of whole documents, with about `block_tokens` in each.

        For each block, yield the token positions at which its documents start, followed by the
        position at which its last document ends.
        """
        ideal_starts = np.arange(block_tokens, self.tokens, block_tokens)
        first_documents = self.document_starts.searchsorted(ideal_starts)
        for first, end in pairwise(np.unique([0, *first_documents, self.documents])):
            yield self.document_starts[first : end + 1]

    def sequence_starts(self, sequences: np.ndarray) -> np.ndarray:
        """Return the token position at which each of `sequences` starts.

        A sequence number one past the last gives the number of tokens in the corpus.
        """
        return self._sequence_starts[sequences]

    def sequence_lengths(self) -> np.ndarray:
        """Return the number of tokens in every sequence."""
        return self._idx.read("<i4", self._header.sequences, HEADER.size)

    def first_sequences(self) -> np.ndarray:
        """Return each document's first sequence, followed by the number of sequences."""
        return self._idx.read("<i8", self.documents + 1, self._header.document_index_position)

    @cached_property
    def is_conversation(self) -> np.ndarray:
        """A boolean for each document, which is true for a conversation. Only those have masks."""
        if not self.has_conversations:
            return np.broadcast_to(False, self.documents)  # which takes no memory
        return self._index_table(
            "conversations",
            lambda: are_conversations(self.sequence_lengths(), np.diff(self.first_sequences())),
        )

    def loss_mask(self, conversation: int) -> np.ndarray:
        """Return whether each token is scored, of a document that is a conversation."""
        position = self._header.document_index_position + 8 * int(conversation)
        first, end = self._idx.read("<i8", 2, position).tolist()
        return lengths_to_mask(self._idx.read("<i4", end - first, HEADER.size + 4 * first))

    def id_range(self) -> tuple[int, int]:
        """Return the lowest and the highest token id."""
        return self._token_scan.lowest_id, self._token_scan.highest_id

    def checksum(self) -> str:
        """Return the CRC-32 of all token ids, which does not depend on their stored type."""
        return f"{self._token_scan.crc32:08x}"

    def fingerprint(self) -> str:
        """Return a digest of the document lengths and of evenly spaced excerpts of the tokens.

        The digest identifies the corpus wherever its files lie, and is quick for a .bin of any
        size.
        """

        def compute() -> np.ndarray:
            digest = hashlib.sha256(np.ascontiguousarray(self.document_starts).data)
            if self.has_conversations:  # these lengths are the loss masks
                digest.update(self.sequence_lengths().data)
            starts = np.arange(0, self.tokens, max(self.tokens // _FINGERPRINT_EXCERPTS, 1))
            ends = np.minimum(starts + _FINGERPRINT_TOKENS, self.tokens)
            for excerpt in self.read_ranges(starts, ends):
                digest.update(excerpt.data)
            return np.frombuffer(digest.digest(), np.uint8)

        return self.cached_array("fingerprint", [], compute).tobytes().hex()[:16]

    def sibling(self, suffix: str) -> "Corpus":
        """Open the indexed dataset whose prefix is this one's followed by `suffix`."""
        return Corpus(self.name, Path(f"{self.prefix}{suffix}"), self._cache)

    def cached_array(
        self, kind: str, key: list[object], build: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return `build()`, which is computed only once for these files and this `key`.

        `kind` is a label, with which the name of the cache entry begins.
        """
        # For a small dataset, each rank builds the array itself and does not wait for another.
        is_small = self._bin.size + self._idx.size <= _SMALL_DATASET_BYTES
        return self._cache.array(kind, [*self._file_identities, *key], build, quick=is_small)

    def cached_spans(self, key: list[object], build: Callable[[], Spans]) -> Spans:
        """Return the spans `build()`, which are computed only once for these files and `key`.

        This pays off for spans with many ranges. The result has a `name`, a digest of the key.
        """
        name = hashlib.sha256(repr([*self._file_identities, *key]).encode()).hexdigest()
        table = self.cached_array("spans", key, lambda: build().table)
        return Spans.from_table(table, name)

    def cached_corpus(
        self, kind: str, key: list[object], write: Build, resumes: bool = False
    ) -> "Corpus":
        """Open an indexed dataset in the cache, which is written once for these files and `key`.

        `write` gets the prefix to write at. With `resumes`, whatever a killed job wrote at that
        prefix is still there when `write` is called. `kind` is a label for the cache entry's name.
        """
        whole_key = [*self._file_identities, *key]
        entry = self._cache.entry(kind, whole_key, lambda folder: write(folder / kind), resumes)
        return Corpus(self.name, entry / kind, self._cache)

    def map_spans(
        self, spans: Spans, key: list[object], map_edges: Callable[[np.ndarray], np.ndarray]
    ) -> Spans:
        """Return `spans.map(map_edges)`. The result is cached if `spans` come from the cache.

        This corpus and `key` must determine `map_edges`.
        """
        if spans.name is None:
            return spans.map(map_edges)
        return self.cached_spans([spans.name, *key], lambda: spans.map(map_edges))

    def token_spans(self, documents: Spans) -> Spans:
        """Return the positions of all tokens of some documents."""
        return self.map_spans(documents, ["tokens"], self.document_starts.take)

    @cached_property
    def _token_scan(self) -> _TokenScan:
        """The range and the checksum of the ids. The whole .bin is read once, into the cache."""

        def scan() -> np.ndarray:
            if self.tokens > _LONG_SCAN_TOKENS:
                log.info("Checking the token ids of %s; this happens once", self.name)
            extremes = []
            crc32 = 0
            for start in range(0, self.tokens, _SCAN_BLOCK_TOKENS):
                ids = self._read_stored_ids(start, min(start + _SCAN_BLOCK_TOKENS, self.tokens))
                extremes += [int(ids.min()), int(ids.max())]
                crc32 = zlib.crc32(ids.astype("<i4", copy=False).data, crc32)
            return np.array([min(extremes), max(extremes), crc32])

        return _TokenScan(*self.cached_array("ids", ["crc32"], scan).tolist())

    @cached_property
    def _sequence_starts(self) -> np.ndarray:
        return self._index_table("sequences", self._read_sequence_starts)

    def _index_table(self, kind: str, read: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the table that `read` computes from the .idx. A large one is cached."""
        if self._idx.size <= _SMALL_INDEX_BYTES:  # as quick to read as the cache
            return read()
        return self.cached_array(kind, [], read)

    def _read_stored_ids(self, start: int, end: int) -> np.ndarray:
        """Return the token ids at the positions `[start, end)`, in the type that the .bin has."""
        now = time.monotonic()
        if now >= self._next_path_check:
            self._bin.check_path()
            self._idx.check_path()
            self._next_path_check = now + _PATH_CHECK_SECONDS
        return self._bin.read(self._dtype, end - start, start * self._dtype.itemsize)

    def _read_document_starts(self) -> np.ndarray:
        """Check the .idx against itself and the .bin, and compute `document_starts`."""
        expected_bytes = int(self.sequence_lengths().sum(dtype=np.int64)) * self._dtype.itemsize
        if expected_bytes != self._bin.size:
            raise UserError(
                f"{self._idx.path} describes {expected_bytes:,} bytes, and {self._bin.path} has "
                f"{self._bin.size:,}. One is cut short or from another run: copy or preprocess "
                "them again."
            )
        first_sequences = self.first_sequences()
        check_document_index(first_sequences[0], first_sequences[-1], self._header.sequences)
        if (first_sequences[1:] < first_sequences[:-1]).any():
            raise ValueError("its document index is out of order")
        return self._read_sequence_starts()[first_sequences]

    def _read_sequence_starts(self) -> np.ndarray:
        """Return the token at which each sequence starts, followed by the token count."""
        # The document index follows the offsets, so one more value can be read and overwritten.
        starts = self._idx.read("<i8", self._header.sequences + 1, self._header.offsets_position)
        starts //= self._dtype.itemsize
        starts[-1] = self.tokens
        return starts
