"""Opening all sources of a run, and dividing them into training, validation and test documents.

A source of `data.blend` is divided by the three shares of `data.split`. A source that
`data.validation` or `data.test` lists is called named, and goes whole to that split. The validation
and test splits are the held-out ones. A phase is a part of the run that may have its own blend.
"""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megalm.checkpoint.lineage import HELD_OUT, SplitSettings
from megalm.config import RunConfig
from megalm.config.data import BlendEntry, parse_blend
from megalm.config.timeline import timeline
from megalm.data.cache import Cache
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.premasked import PremaskedShards
from megalm.data.sampling.mixture import source_keys
from megalm.data.sampling.split import split_sizes
from megalm.data.sources import open_source
from megalm.family.base import Family
from megalm.training.data import held_out
from megalm.training.data.hashed_source import SourceHasher
from megalm.training.data.source_split import DocumentSplits, SourceSplit, split_source

log = logging.getLogger(__name__)

KeyedBlend = dict[str, BlendEntry]  # a blend's entries in order, by their `SourceSplit.key`


@dataclass(frozen=True)
class RunSplits:
    """The splits of the sources of all phases. Each source is listed once, as it first appears."""

    hasher: SourceHasher  # hashes the documents of these sources, to find duplicates
    train: list[SourceSplit] = field(default_factory=list)
    validation: list[SourceSplit] = field(default_factory=list)
    test: list[SourceSplit] = field(default_factory=list)
    # The blend with which the run begins, and then that of each of `config.phases`.
    blends: list[KeyedBlend] = field(default_factory=list)

    @property
    def held_out(self) -> dict[str, list[SourceSplit]]:
        """The two held-out splits, under the names "validation" and "test"."""
        return dict(zip(HELD_OUT, (self.validation, self.test), strict=True))


def open_splits(config: RunConfig, family: Family[Any, Any], by_content: bool = True) -> RunSplits:
    """Open every source, and split each source of `data.blend` independently of the others.

    With `by_content`, the identical documents of a source stay in one split.
    """
    settings = SplitSettings.from_config(config, by_content)
    splits = RunSplits(SourceHasher(family.tokenizer, Cache(config.cache_dir)))
    _add_blended_sources(splits, config, family, settings)

    named = []  # each named source, as (its config key, its split)
    for split_name, held_out_splits in splits.held_out.items():
        config_key = f"data.{split_name}"
        blend = getattr(config.data, split_name)
        if not blend:
            continue
        for number, entry in enumerate(parse_blend(blend)):
            corpus = _open_corpus(entry, config_key, config, family)
            documents = Spans(np.array([0, corpus.documents]))
            split = SourceSplit(entry, corpus, documents, f"{config_key}/{number}", is_named=True)
            held_out_splits.append(split)
            named.append((config_key, split))
    _, validation_share, test_share = settings.shares
    split_holds_out = bool(validation_share or test_share)
    held_out.check_distinct(splits.train, named, split_holds_out)  # no file may be on both sides
    return splits


def _add_blended_sources(
    splits: RunSplits, config: RunConfig, family: Family[Any, Any], settings: SplitSettings
) -> None:
    """Open and split the sources of `data.blend` in every phase, and add them to `splits`."""
    # The tokens that a source must hold, held-out ones included, to feed the whole run alone.
    training_share, _, _ = settings.shares
    needed_tokens = _max_tokens_read(config) / training_share
    corpora: dict[str, Corpus] = {}  # by their names
    added_keys: set[str] = set()
    for phase in config.phase_configs():
        entries = parse_blend(phase.data.blend)
        total_weight = sum(entry.weight for entry in entries if entry.weight)
        for entry in entries:
            if entry.name not in corpora:
                # Without a weight, or if phases may change it, the share is only known to be <= 1.
                share = entry.weight / total_weight if entry.weight and not config.phases else 1
                used_tokens = float(needed_tokens * share)
                corpora[entry.name] = _open_corpus(entry, "data.blend", config, family, used_tokens)

        keys = source_keys(corpora[entry.name].fingerprint() for entry in entries)
        blend = dict(zip(keys, entries, strict=True))
        splits.blends.append(blend)
        for key, entry in blend.items():
            if key in added_keys:
                continue
            added_keys.add(key)
            corpus = corpora[entry.name]
            documents = split_source(corpus, settings, splits.hasher)
            _log_effect_of_duplicates(corpus, documents, settings)
            splits.train.append(SourceSplit(entry, corpus, documents.train, key))
            if documents.validation is not None:
                splits.validation.append(SourceSplit(entry, corpus, documents.validation, key))
            if documents.test is not None:
                splits.test.append(SourceSplit(entry, corpus, documents.test, key))


def _open_corpus(
    entry: BlendEntry,
    config_key: str,
    config: RunConfig,
    family: Family[Any, Any],
    used_tokens: float = math.inf,
) -> Corpus:
    """Open a source. Raw text is first tokenized in the way that the model family needs.

    `used_tokens` is the most that the run needs of the source. It only serves to warn the user
    before a far larger text is tokenized.
    """
    return open_source(
        entry.name,
        config_key,
        config,
        family.tokenizer,
        family.index_options,
        after_indexing=family.after_indexing,
        used_tokens=used_tokens,
    )


def _log_effect_of_duplicates(
    corpus: Corpus, documents: DocumentSplits, settings: SplitSettings
) -> None:
    """Log the sizes of a source's splits if its duplicates have changed them.

    BERT's pre-masked HDF5 shards may be split by their file names, so their sizes show nothing.
    """
    sizes = [0 if spans is None else len(spans) for spans in documents]
    sizes_by_position = split_sizes(corpus.documents, settings.shares)
    if sizes != sizes_by_position and not PremaskedShards.read(corpus.prefix):
        log.info(
            "%s repeats documents, and duplicates stay on one side: of %s, %s are for training, "
            "%s for validation and %s for the test.",
            corpus.name,
            f"{corpus.documents:,}",
            *(f"{size:,}" for size in sizes),
        )


def _max_tokens_read(config: RunConfig) -> float:
    """Return the most tokens that the run can read, or infinity if its steps are not known."""
    tokens: float = 0
    for span in timeline(config):  # each is a series of steps with the same settings
        if not span.steps:
            return math.inf
        phase = span.config
        sample_tokens = phase.model.max_sample_tokens(phase.data.seq_length)
        tokens += span.steps * phase.train.global_batch_size * sample_tokens
    return tokens
