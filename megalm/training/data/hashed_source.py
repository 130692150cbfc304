"""A source's document hashes, and the split that keeps its identical documents together."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from megalm.checkpoint.lineage import SplitSettings
from megalm.data.cache import Cache, digest
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.hashes import (
    framing_ids,
    hash_documents,
    is_among,
    is_first_occurrence,
    union,
)
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing import premasked
from megalm.data.sampling.split import split_documents, split_sizes
from megalm.data.tokenizers.base import Tokenizer

# Returns a sorted array of distinct hashes. It is called only if the cache lacks the answer.
LazyHashes = Callable[[], np.ndarray]

_MANY_DOCUMENTS = 10_000  # working through more takes longer than a look into the cache
_QUICK_TOKENS = 1 << 19  # hashing fewer is quicker than waiting for another rank to do it


class HashedSource:
    """The hash of each document of a source, with cached splits and searches by those hashes.

    `key` is a digest of the source's content and its tokenizer. A `Corpus` keys its cache entries
    by its files instead, but these entries must still be found once the files are gone.
    """

    def __init__(self, key: str, hashes: np.ndarray, cache: Cache) -> None:
        self.key = key
        self.hashes = hashes
        self._cache = cache

    def split(self, settings: SplitSettings) -> list[Spans]:
        """Return the training, validation and test documents."""

        @cache
        def compute_splits() -> list[Spans]:
            if needs_hashes(settings):
                return split_by_content(self.hashes, settings.shares, settings.seed)
            return split_documents(len(self.hashes), settings.shares, settings.seed)

        def cached_split(number: int) -> Spans:
            key = ["split", *map(str, settings.shares), settings.seed, settings.by_content, number]
            return self._cached_spans(key, lambda: compute_splits()[number])

        return [cached_split(number) for number in range(len(settings.shares))]

    def hashes_of(self, documents: Spans) -> np.ndarray:
        """Return the hashes of some documents, in the documents' order."""
        return self.hashes[documents.mask(len(self.hashes))]

    def find(self, documents: Spans, wanted_key: str, wanted: LazyHashes) -> np.ndarray:
        """Return the sorted hashes that are both among `documents` and in `wanted()`.

        `wanted_key` stands for `wanted()` in the cache.
        """

        def compute() -> np.ndarray:
            is_match = documents.mask(len(self.hashes))
            is_match &= is_among(self.hashes, wanted())
            return union([self.hashes[is_match]])

        # This is cached even for a small source, since `wanted()` may take long.
        is_quick = len(self.hashes) < _MANY_DOCUMENTS
        key = [self.key, documents.key, wanted_key]
        return self._cache.array("found", key, compute, quick=is_quick)

    def without(self, documents: Spans, unwanted_key: str, unwanted: LazyHashes) -> Spans:
        """Return those of `documents` whose hash is not in `unwanted()`.

        `unwanted_key` stands for `unwanted()` in the cache.
        """
        matches = self.find(documents, unwanted_key, unwanted)
        if not len(matches):
            return documents

        def compute() -> Spans:
            is_kept = documents.mask(len(self.hashes))
            is_kept &= ~is_among(self.hashes, matches)
            return Spans.from_mask(is_kept)

        return self._cached_spans(["without", documents.key, unwanted_key], compute)

    def _cached_spans(self, key: Sequence[object], compute: Callable[[], Spans]) -> Spans:
        """Return `compute()`, through the cache if the source has many documents."""
        if len(self.hashes) < _MANY_DOCUMENTS:
            return compute()
        name = digest([self.key, *key], 64)
        table = self._cache.array("spans", [name], lambda: compute().table)
        return Spans.from_table(table, name)


class SourceHasher:
    """The maker of `HashedSource`s for the corpora of one tokenizer. It hashes each only once."""

    def __init__(self, tokenizer: Tokenizer, cache: Cache) -> None:
        self.tokenizer = tokenizer
        self.cache = cache
        self._sources: dict[Corpus, HashedSource] = {}

    def hash(self, corpus: Corpus) -> HashedSource:
        """Return the hashes of a corpus's documents, and compute them if the cache lacks them."""

        def compute() -> np.ndarray:
            # BERT's pre-masked samples keep the true ids of their masks in a second dataset.
            is_premasked = premasked.PremaskedShards.read(corpus.prefix) is not None
            targets = corpus.sibling(premasked.TARGETS) if is_premasked else None
            return hash_documents(corpus, framing_ids(self.tokenizer), targets)

        if corpus not in self._sources:
            key = self._content_key(corpus.fingerprint(), corpus.checksum())
            hashes = self.cache.array("hashes", [key], compute, quick=corpus.tokens < _QUICK_TOKENS)
            self._sources[corpus] = HashedSource(key, hashes, self.cache)
        return self._sources[corpus]

    def find_cached(self, identity: dict[str, Any], caches: Sequence[Cache]) -> HashedSource | None:
        """Return the source that a checkpoint records as `identity`, if a cache has its hashes.

        Whichever of `caches` has them, all that is computed from them goes into `self.cache`.
        """
        key = self._content_key(identity["fingerprint"], identity.get("checksum"))
        for candidate in caches:
            hashes = candidate.existing_array("hashes", [key])
            if hashes is not None:
                return HashedSource(key, hashes, self.cache)
        return None

    def _content_key(self, fingerprint: str, checksum: str | None) -> str:
        """Return the `HashedSource.key` of the corpus that has these two digests of its tokens."""
        tokenizer = self.tokenizer
        return digest([fingerprint, checksum, tokenizer.fingerprint, framing_ids(tokenizer)], 32)


def needs_hashes(settings: SplitSettings) -> bool:
    """Return whether a split depends on the documents' content, and not only on their number."""
    _, *held_out_shares = settings.shares
    return settings.by_content and any(held_out_shares)


def split_by_content(
    hashes: np.ndarray, shares: Sequence[Fraction], seed: int | None
) -> list[Spans]:
    """Return the training, validation and test documents, with all copies of one in one split.

    `split_documents` first divides them by position: in order, or at random if there is a `seed`.
    A document belongs to the split that its first occurrence falls into, and a held-out split lists
    it once. If a corpus repeats itself so much that a held-out split would get less than half of
    its share, the last of the distinct documents are held out instead.
    """
    is_first = is_first_occurrence(hashes)
    _, *held_out_by_position = split_documents(len(hashes), shares, seed)
    held_out = []  # the document numbers of the validation split, and those of the test split
    for spans in held_out_by_position:
        documents = spans.members()
        held_out.append(documents[is_first[documents]])

    _, *wanted_sizes = split_sizes(int(np.count_nonzero(is_first)), shares)
    is_too_small = any(
        2 * len(documents) < size for documents, size in zip(held_out, wanted_sizes, strict=True)
    )
    if is_too_small:
        distinct = Spans.from_mask(is_first)
        _, *last_distinct = split_documents(len(distinct), shares, seed=None)
        held_out = [distinct.take(spans.members()) for spans in last_distinct]

    held_out_hashes = np.sort(hashes[np.concatenate(held_out)])
    training = Spans.from_mask(~is_among(hashes, held_out_hashes))
    return [training, *map(Spans.from_members, held_out)]
