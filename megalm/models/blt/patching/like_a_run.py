"""Giving a corpus the entropies that a run's own model sees in it."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from megalm.data.cache import Cache
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.pair import copy_pair
from megalm.models.blt.config import PatchingConfig
from megalm.models.blt.patching import store
from megalm.models.blt.patching.job import batch_tokens
from megalm.models.blt.patching.online import OnlinePatcher
from megalm.models.blt.patching.patcher import Patcher


def with_entropies(corpus: Corpus, online: OnlinePatcher) -> Corpus:
    """The corpus itself if it has them, or the rule needs none; else a scored copy in the cache."""
    stored = store.stored_patcher(corpus)
    if stored and stored.model_fingerprint == online.patcher.model_fingerprint:
        return corpus
    if (model := online.entropy_model) is None:
        return corpus
    size, patcher = batch_tokens(model), Patcher(PatchingConfig(), "of the run", model.fingerprint)

    def write(prefix: Path) -> None:
        copy_pair(corpus.prefix, prefix)
        parts = (
            model.of_chunks(block.ids, model.chunk_lengths(np.diff(block.edges)), size)
            for block in store.blocks(corpus, with_entropies=False)
        )
        with TemporaryDirectory() as scratch:
            store.write_entropies(Corpus(corpus.name, prefix, Cache(Path(scratch))), parts, patcher)

    return corpus.derived_corpus("scored", [model.fingerprint], write)
