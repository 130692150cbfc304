"""A 64-bit hash of each document, and the set operations that find duplicates by those hashes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from megalm.data.indexed.corpus import Corpus
from megalm.data.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_BLOCK_TOKENS = 1 << 17  # so that a block stays in the CPU's cache
_LONG_SCAN_TOKENS = 1 << 26  # hashing more is announced in the log
# These two bound the temporary arrays, whatever the number of documents.
_BLOCK_DOCUMENTS = 1 << 18
_BUCKET_DOCUMENTS = 1 << 25
# The size of the table with which `is_among` rules out hashes.
_FILTER_SLOTS_PER_HASH = 16
_MAX_FILTER_BITS = 28
_BYTES_PER_ID = 4


class HashSet:
    """A growing set of hashes, which takes 8 bytes for each, and up to twice that as it grows.

    It is a few sorted arrays, each over twice as long as the next. So a hash is moved only a
    logarithmic number of times.
    """

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def add(self, hashes: np.ndarray) -> np.ndarray:
        """Add the hashes, and return for each whether it is the first of its value so far."""
        distinct, positions = np.unique(hashes, return_index=True)
        for array in self._arrays:
            is_unseen = ~_binary_search(distinct, array)
            distinct = distinct[is_unseen]
            positions = positions[is_unseen]
        is_first = np.zeros(len(hashes), bool)
        is_first[positions] = True

        while self._arrays and len(self._arrays[-1]) <= 2 * len(distinct):
            distinct = np.concatenate([self._arrays.pop(), distinct])
            distinct.sort(kind="stable")  # which merges two sorted halves in one pass
        if len(distinct):
            self._arrays.append(distinct)
        return is_first


def framing_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the special ids that preprocessing may put around a text. Hashes leave them out."""
    before, after = tokenizer.template_ids()
    roles = [tokenizer.special.get(role) for role in ("cls", "sep", "eos", "pad")]
    ids = {
        *before,
        *after,
        *roles,
        *tokenizer.generation_eos_ids,
        tokenizer.bos,
        tokenizer.document_bos,
    }
    return sorted(token for token in ids if token is not None)


def hash_documents(
    corpus: Corpus, ignored_ids: Sequence[int], masked_targets: Corpus | None = None
) -> np.ndarray:
    """Return the hash of each document's token ids, as uint64.

    `ignored_ids` are left out, so that a text has one hash with and without BOS and EOS.
    Neither the sentence boundaries nor the type that the ids are stored as matter.
    If the corpus holds BERT samples that are already masked, `masked_targets` has 1 + the true id
    at each masked position and 0 elsewhere, and the true ids are hashed.
    """
    if corpus.tokens > _LONG_SCAN_TOKENS:
        log.info("Hashing the documents of %s; this happens once", corpus.name)
    hashes = np.empty(corpus.documents, np.uint64)
    done = 0
    for edges in corpus.document_blocks(_BLOCK_TOKENS):
        tokens = corpus.read(edges[0], edges[-1])
        if masked_targets is not None:
            targets = masked_targets.read(edges[0], edges[-1])
            tokens = np.where(targets > 0, targets - 1, tokens)
        block_hashes = hash_block(tokens, edges - edges[0], ignored_ids)
        hashes[done : done + len(block_hashes)] = block_hashes
        done += len(block_hashes)
    return hashes


def is_first_occurrence(hashes: np.ndarray) -> np.ndarray:
    """Return, for each hash, whether no earlier one equals it.

    The hashes are sorted in buckets by their highest bits, which bounds the memory that is needed.
    """
    is_first = np.zeros(len(hashes), bool)
    bucket_bits = (max(len(hashes) - 1, 0) // _BUCKET_DOCUMENTS).bit_length()
    for bucket in range(1 << bucket_bits):
        positions = _positions_in_bucket(hashes, bucket, bucket_bits)
        bucket_hashes = hashes[positions]
        order = np.argsort(bucket_hashes)  # a stable sort takes several times as long
        group_starts = np.flatnonzero(differs_from_previous(bucket_hashes[order]))
        is_first_in_bucket = np.zeros(len(positions), bool)
        # Of each group of equal hashes, the first occurrence is the one with the lowest position.
        is_first_in_bucket[np.minimum.reduceat(order, group_starts)] = True
        is_first[positions] = is_first_in_bucket
    return is_first


def is_among(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return, for each hash, whether it is in the sorted array `wanted`."""
    is_wanted = np.zeros(len(hashes), bool)
    if not len(wanted):
        return is_wanted
    if len(hashes) < len(wanted):
        return _binary_search(hashes, wanted)
    # A binary search in a large array is slow. A table of the low bits rules out most hashes first.
    filter_bits = min((_FILTER_SLOTS_PER_HASH * len(wanted)).bit_length(), _MAX_FILTER_BITS)
    low_bits = np.uint64((1 << filter_bits) - 1)
    is_possible = np.zeros(int(low_bits) + 1, bool)
    is_possible[wanted & low_bits] = True
    for start, block in _blocks(hashes):
        possible = np.flatnonzero(is_possible[block & low_bits])
        is_wanted[start + possible] = _binary_search(block[possible], wanted)
    return is_wanted


def union(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return the distinct hashes of all arrays, sorted. `np.unique` is far slower."""
    ordered = np.sort(np.concatenate([np.empty(0, np.uint64), *arrays]))
    return ordered[differs_from_previous(ordered)]


def difference(hashes: np.ndarray, unwanted: np.ndarray) -> np.ndarray:
    """Return the hashes that are not in the sorted array `unwanted`."""
    return hashes[~is_among(hashes, unwanted)]


def differs_from_previous(values: np.ndarray) -> np.ndarray:
    """Return, for each value, whether it is the first or differs from the one before it."""
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _binary_search(hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return, for each hash, whether it is in the sorted and non-empty array `wanted`."""
    nearest = wanted.take(wanted.searchsorted(hashes), mode="clip")
    return nearest == hashes


def hash_block(tokens: np.ndarray, edges: np.ndarray, ignored_ids: Sequence[int]) -> np.ndarray:
    """Return the hashes of the documents that lie between `edges` in `tokens`.

    `edges` has the position at which each document starts, and then the end of the last.
    `ignored_ids` are left out of the hashes.
    """
    if len(edges) == 2 and len(tokens) > _BLOCK_TOKENS:
        return np.array([_hash_long_document(tokens[edges[0] : edges[1]], ignored_ids)], np.uint64)
    is_ignored = np.zeros(len(tokens), bool)
    for token in ignored_ids:
        is_ignored |= tokens == token
    ignored_before = np.flatnonzero(is_ignored).searchsorted(edges)
    byte_edges = (edges - ignored_before) * _BYTES_PER_ID
    text = tokens[~is_ignored].astype("<i4", copy=False).tobytes()
    hashes = (xxh3_64_intdigest(text[start:end]) for start, end in pairwise(byte_edges.tolist()))
    return np.fromiter(hashes, np.uint64, len(edges) - 1)


def _hash_long_document(tokens: np.ndarray, ignored_ids: Sequence[int]) -> int:
    """Return the hash that `hash_block` gives, without copying the document whole."""
    state = xxh3_64()
    for start in range(0, len(tokens), _BLOCK_TOKENS):
        block = tokens[start : start + _BLOCK_TOKENS].astype("<i4")
        state.update(block[~np.isin(block, ignored_ids)].tobytes())
    return state.intdigest()


def _positions_in_bucket(hashes: np.ndarray, bucket: int, bucket_bits: int) -> np.ndarray:
    """Return the positions of the hashes whose highest bits are `bucket`, in order."""
    if not bucket_bits:
        return np.arange(len(hashes))
    shift = np.uint64(64 - bucket_bits)
    positions = [
        start + np.flatnonzero(block >> shift == bucket) for start, block in _blocks(hashes)
    ]
    return np.concatenate(positions)


def _blocks(hashes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the position and the content of each block of a bounded size."""
    for start in range(0, len(hashes), _BLOCK_DOCUMENTS):
        yield start, hashes[start : start + _BLOCK_DOCUMENTS]
