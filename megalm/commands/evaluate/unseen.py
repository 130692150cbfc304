"""Leaving the documents that a run was trained on out of the text of `megalm eval --data`.

Documents are compared by the hashes of their tokens. So the training data must be at hand as hashes
or tokens, and the text to score must be tokenized as the training data was.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalm.checkpoint.folder import Checkpoint
from megalm.commands.evaluate.sources import SourceToScore
from megalm.config.data import BlendEntry
from megalm.data.cache import Cache
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.sources import find_indexed_dataset, open_source
from megalm.errors import UserError
from megalm.family.base import Family
from megalm.training.data.duplicates import without_trained_documents
from megalm.training.data.earlier_sources import EarlierSources, checkpoint_and_ancestors
from megalm.training.data.hashed_source import SourceHasher
from megalm.training.data.reindexing import open_training_sources, reindex_missing_sources
from megalm.training.data.retokenizing import are_tokenized_alike
from megalm.training.data.source_split import SourceSplit

log = logging.getLogger(__name__)


def unseen_sources(
    sources: dict[str, SourceToScore],
    checkpoint: Checkpoint,
    family: Family[Any, Any],
    moved_names: Sequence[str],
) -> list[SourceToScore]:
    """Return the sources of `--data` without the documents that the weights were trained on.

    `sources` has them by their names. `moved_names` are the run's training sources, if an override
    of `data.blend` says where they are now. Raises `UserError` if nothing is left of a source, or
    if it is tokenized in such a way that copies would not be found.
    """
    config = family.config
    cache_dir = writable_cache_dir(checkpoint, config.cache_dir)
    hasher = SourceHasher(family.tokenizer, Cache(cache_dir))
    trained = open_training_sources(moved_names, checkpoint, hasher, cache_dir)
    trained += reindex_missing_sources(checkpoint, cache_dir)
    trained += EarlierSources(checkpoint, hasher).corpora_on_disk()
    trained_sidecars = _sidecars_with_distinct_options(trained)

    # Each source is compared as it is, and in every other way that training data was tokenized.
    names = []  # of the source that each of `splits` stands for
    splits = []
    for number, (name, source) in enumerate(sources.items()):
        key = f"--data/{number}"
        for corpus in _tokenized_versions(name, source.corpus, trained_sidecars, family):
            entry = BlendEntry(name=corpus.name, weight=None)
            names.append(name)
            splits.append(SourceSplit(entry, corpus, source.documents, key, is_named=True))
    # Each run is asked by itself, as one may have held out what an earlier one was trained on.
    unseen_splits = splits
    for run in checkpoint_and_ancestors(checkpoint):
        unseen_splits = without_trained_documents(
            unseen_splits, run, config, family.index_options, hasher
        )

    is_unseen = {name: np.ones(source.corpus.documents, bool) for name, source in sources.items()}
    for name, split in zip(names, unseen_splits, strict=True):
        is_unseen[name] &= split.documents.mask(split.corpus.documents)
    return [_select_unseen(source, is_unseen[name]) for name, source in sources.items()]


def common_documents_of(versions: Sequence[SourceToScore]) -> Spans:
    """Return the documents that are in each model's version of a source of `--data`.

    Raises `UserError` if there are none, or if the models divide the source differently.
    """
    name = versions[0].corpus.name
    if len({version.corpus.documents for version in versions}) > 1:
        raise UserError(
            f"--data: the models read {name} as different documents. Give them all one "
            "data.text_key and data.text_unit as overrides, or score them one at a time."
        )
    masks = [version.documents.mask(version.corpus.documents) for version in versions]
    is_common = np.logical_and.reduce(masks)
    if not is_common.any():
        raise UserError(
            f"--data: every document of {name} is in some model's training data. Name unseen "
            "text, or add --keep-trained to score it regardless."
        )
    return Spans.from_mask(is_common)


def _select_unseen(source: SourceToScore, is_unseen: np.ndarray) -> SourceToScore:
    """Return a source with only the documents in the mask. Raise `UserError` if it has none."""
    if is_unseen.all():
        return source
    if not is_unseen.any():
        raise UserError(
            f"--data: every document of {source.corpus.name} is in the model's training data. "
            "Name unseen text, or add --keep-trained to score it regardless."
        )
    log.warning(
        "Only part of %s is scored. For all of it, add --keep-trained.",
        source.corpus.name,
    )
    return source._replace(documents=Spans.from_mask(is_unseen))


def writable_cache_dir(checkpoint: Checkpoint, fallback: Path) -> Path:
    """Return the run's own cache if it can be written, and else `fallback`.

    Hashing and splitting a large training source is slow, and the run's cache keeps the result.
    """
    writable = (folder for folder in checkpoint.cache_dirs() if os.access(folder, os.W_OK))
    return next(writable, fallback.absolute())


def _sidecars_with_distinct_options(corpora: Iterable[Corpus]) -> list[Sidecar]:
    """Return one sidecar for each way in which the corpora were preprocessed."""
    by_options = {}
    for corpus in corpora:
        if sidecar := Sidecar.read(corpus.prefix):
            by_options[IndexOptions(**sidecar.options)] = sidecar
    return list(by_options.values())


def _tokenized_versions(
    name: str, corpus: Corpus, trained_sidecars: Sequence[Sidecar], family: Family[Any, Any]
) -> list[Corpus]:
    """Return `corpus`, and its text again for each way of preprocessing that gives other tokens.

    All have the same documents. Raises `UserError` if a version cannot be made, as the source is no
    raw text.
    """
    config = family.config
    sidecar = Sidecar.read(corpus.prefix)
    versions = [corpus]
    for trained in trained_sidecars:
        if sidecar is None or are_tokenized_alike(sidecar, trained, family.tokenizer):
            continue
        version = None
        if not find_indexed_dataset(name, "--data", Cache(config.cache_dir)):
            options = IndexOptions(**trained.options)
            version = open_source(name, "--data", config, family.tokenizer, options, warns=False)
        if version is None or version.documents != corpus.documents:
            raise UserError(
                f"--data: {corpus.name} and the model's training data differ in --split-sentences "
                "or --keep-newlines, so documents that were trained on would not be found in it. "
                "Name its raw text, or add --keep-trained to score it regardless."
            )
        versions.append(version)
    return versions
