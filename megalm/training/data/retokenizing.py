"""Duplicates that hashes of token ids would miss, because the same text has other tokens.

`Retokenizer` finds the held-out documents that the initial weights saw under another tokenizer.
`check_tokenized_alike` refuses sources of one run that were preprocessed in different ways.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import batched, chain, combinations
from typing import NamedTuple

import numpy as np

from megalm.checkpoint.duplicates import DuplicateRecord, no_hashes
from megalm.checkpoint.folder import Checkpoint
from megalm.config import RunConfig
from megalm.data.cache import digest
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.hashes import difference, framing_ids, hash_block, is_among, union
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.preprocessing.document_encoder import DocumentEncoder, IndexOptions
from megalm.data.sources import find_indexed_dataset, open_source
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.training.data.earlier_sources import EarlierSources, checkpoint_and_ancestors
from megalm.training.data.hashed_source import SourceHasher
from megalm.training.data.source_split import SourceSplit

log = logging.getLogger(__name__)

_BATCH_DOCUMENTS = 256
# A tokenizer may lose the capitals, the white space or the punctuation of this text.
_ROUND_TRIP_PROBE = "The fox said:\nit's  here, Sir."
# Splitting into sentences changes the white space in this text.
_SENTENCE_PROBE = "The rain fell. The road was wet.\n\nThe sun rose.\nThe day began."


def check_tokenized_alike(corpora: Sequence[Corpus], tokenizer: Tokenizer) -> None:
    """Raise `UserError` if one text would have other tokens in one corpus than in another.

    Splitting into sentences changes the white space between them, which some tokenizers keep.
    """
    names: dict[IndexOptions, str] = {}  # of the first corpus that was preprocessed in each way
    for corpus in corpora:
        if sidecar := Sidecar.read(corpus.prefix):
            names.setdefault(_sentence_options(sidecar), corpus.name)
    for first, second in combinations(names, 2):
        if _encode_probe(tokenizer, first) != _encode_probe(tokenizer, second):
            raise UserError(
                f"{names[first]} is tokenized {_describe_options(first)}, and {names[second]} "
                f"{_describe_options(second)}. A text that is in both has other tokens in each, so "
                "a duplicate of a held-out document could be trained on. Run `megalm preprocess` "
                "on all sources with the same --split-sentences and --keep-newlines, or hold "
                "nothing out: data.split=100,0,0, without data.validation and data.test."
            )


def are_tokenized_alike(first: Sidecar, second: Sidecar, tokenizer: Tokenizer) -> bool:
    """Return whether a text has the same tokens in the datasets that the two sidecars describe."""
    first_ids = _encode_probe(tokenizer, _sentence_options(first))
    return first_ids == _encode_probe(tokenizer, _sentence_options(second))


def _sentence_options(sidecar: Sidecar) -> IndexOptions:
    """Return those of a dataset's options that decide what becomes of a text's white space."""
    language = "en" if sidecar.options.get("sentence_language") else None
    return IndexOptions(language, bool(sidecar.options.get("keep_newlines")))


def _encode_probe(tokenizer: Tokenizer, options: IndexOptions) -> list[int]:
    """Return the ids that preprocessing with `options` gives for a text of several sentences."""
    ids: list[int] = DocumentEncoder(tokenizer, options)([_SENTENCE_PROBE]).values.tolist()
    return ids


def _describe_options(options: IndexOptions) -> str:
    if options.sentence_language is None:
        return "by whole documents"
    return f"by sentences {'with' if options.keep_newlines else 'without'} --keep-newlines"


class _RehashedSplit(NamedTuple):
    """The hashes that the documents of a held-out split have under an earlier tokenizer."""

    cache_key: list[object]
    hashes: np.ndarray  # in the documents' order


class Retokenizer:
    """A search for held-out documents that a run's initial weights saw under other tokenizers.

    The held-out documents are tokenized again with each earlier tokenizer, and their hashes are
    compared with those of the sources that were trained on then. `options` say how the run indexes
    raw text, and `hasher` has the run's tokenizer.
    """

    def __init__(self, config: RunConfig, options: IndexOptions, hasher: SourceHasher) -> None:
        self._config = config
        self._options = options
        self._hasher = hasher
        self._tokenizer = hasher.tokenizer
        self.located_fingerprints: set[str] = set()  # of the sources that `seen_by` has compared

    def seen_by(self, initial_weights: Checkpoint, held_out: Sequence[SourceSplit]) -> np.ndarray:
        """Return the held-out documents that the weights were trained on under other tokenizers.

        The result is their sorted hashes under the run's own tokenizer.
        """
        seen = []
        searched = {self._tokenizer.fingerprint}
        for checkpoint in checkpoint_and_ancestors(initial_weights):
            old_tokenizer = checkpoint.tokenizer()
            if old_tokenizer.fingerprint not in searched:
                searched.add(old_tokenizer.fingerprint)
                old_hasher = SourceHasher(old_tokenizer, self._hasher.cache)
                seen.append(self._seen_by_checkpoint(checkpoint, old_hasher, held_out))
        return union(seen)

    def _seen_by_checkpoint(
        self, checkpoint: Checkpoint, old_hasher: SourceHasher, held_out: Sequence[SourceSplit]
    ) -> np.ndarray:
        """Do the search of `seen_by` for one checkpoint, whose tokenizer `old_hasher` has."""
        earlier = EarlierSources(checkpoint, old_hasher)
        trained = list(earlier.trained_documents())
        self.located_fingerprints |= earlier.located_fingerprints
        if not trained:
            return no_hashes()

        rehashed = [self._rehash(split, checkpoint, old_hasher) for split in held_out]
        wanted = cache(lambda: union(split.hashes for split in rehashed))
        wanted_key = digest([split.cache_key for split in rehashed], 32)
        matches = union(source.find(documents, wanted_key, wanted) for source, documents in trained)
        # That run had kept the `reserved` documents out of training, for its own evaluation.
        old_seen = difference(matches, DuplicateRecord.read(checkpoint.folder).reserved)

        # Both tokenizers' hashes are in the documents' order, so a mask carries over.
        seen = []
        for split, old in zip(held_out, rehashed, strict=True):
            hashes = self._hasher.hash(split.corpus).hashes_of(split.documents)
            seen.append(hashes[is_among(old.hashes, old_seen)])
        return union(seen)

    def _rehash(
        self, split: SourceSplit, checkpoint: Checkpoint, old_hasher: SourceHasher
    ) -> _RehashedSplit:
        """Hash a split's documents under the checkpoint's tokenizer, which `old_hasher` has.

        The text comes from the raw files, or else from decoding the split's tokens. A source of
        `data.validation` or `data.test` (`is_named`) always tries its raw files. A source of
        `data.blend` may be large, so its raw files are tried only if decoding would lose text.
        """
        old_tokenizer = old_hasher.tokenizer
        decoded_probe = self._tokenizer.decode(self._tokenizer.encode([_ROUND_TRIP_PROBE])[0])
        original_ids = old_tokenizer.encode([_ROUND_TRIP_PROBE])
        decoding_loses_text = old_tokenizer.encode([decoded_probe]) != original_ids
        # Decoding drops the special tokens that divide a conversation.
        if decoding_loses_text or split.is_named or split.corpus.has_conversations:
            corpus = self._index_raw_text(split, checkpoint, old_tokenizer)
            if corpus is not None:
                source = old_hasher.hash(corpus)
                hashes = source.hashes_of(split.documents)
                return _RehashedSplit([source.key, split.documents.key], hashes)
        if decoding_loses_text:
            log.warning(
                "%s may hold out documents that %s was trained on. Its tokens have lost capitals "
                "or spaces that the earlier tokenizer saw, and its raw text is not at hand.",
                split.corpus.name,
                checkpoint.folder,
            )
        key = [self._hasher.hash(split.corpus).key, split.documents.key, *old_tokenizer.cache_key()]
        compute = partial(_decode_and_rehash, split, self._tokenizer, old_tokenizer)
        return _RehashedSplit(key, self._hasher.cache.array("retokenized", key, compute))

    def _index_raw_text(
        self, split: SourceSplit, checkpoint: Checkpoint, old_tokenizer: Tokenizer
    ) -> Corpus | None:
        """Index the split's source with the checkpoint's tokenizer.

        Return None if the source is no raw text, or if this gives another number of documents.
        """
        name = split.source.name
        # A named source's key has the form "data.test/0".
        config_key = split.key.partition("/")[0] if split.is_named else "data.blend"
        if find_indexed_dataset(name, config_key, self._hasher.cache):
            return None
        append_eod = self._options.append_eod and "eos" in old_tokenizer.special
        options = replace(self._options, append_eod=append_eod)
        config = self._config.with_changes(model=checkpoint.config.model)
        try:
            corpus = open_source(name, config_key, config, old_tokenizer, options, warns=False)
        except UserError:
            if split.corpus.has_conversations:  # which that tokenizer or model may not have read
                return None
            raise
        return corpus if corpus.documents == split.corpus.documents else None


def _decode_and_rehash(
    split: SourceSplit, tokenizer: Tokenizer, old_tokenizer: Tokenizer
) -> np.ndarray:
    """Decode a split's documents with `tokenizer`, and hash their text under `old_tokenizer`."""
    starts = split.corpus.document_starts
    ignored_ids = framing_ids(old_tokenizer)
    hashes = [no_hashes()]
    for documents in batched(split.documents.members(), _BATCH_DOCUMENTS):
        stored = (split.corpus.read(starts[number], starts[number + 1]) for number in documents)
        encoded = old_tokenizer.encode([tokenizer.decode(ids.tolist()) for ids in stored])
        tokens = np.fromiter(chain.from_iterable(encoded), np.int32)
        edges = np.cumsum([0, *map(len, encoded)])
        hashes.append(hash_block(tokens, edges, ignored_ids))
    return np.concatenate(hashes)
