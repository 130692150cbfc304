"""Opening a run's sources, and dividing them into training, validation and test documents."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from megalm.checkpoint.lineage import HELD_OUT, Split
from megalm.config import RunConfig
from megalm.config.data import Source, parse_blend
from megalm.config.timeline import timeline
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.mixture import keys_of
from megalm.data.sources import open_source
from megalm.family.base import Family
from megalm.training import held_out
from megalm.training.held_out import Part

Weighted = list[tuple[str, Source]]  # a blend's sources, with their keys


class Parts(NamedTuple):
    """Of the sources of all phases, each once, in the order that they first appear."""

    train: list[Part]
    validation: list[Part]
    test: list[Part]
    blends: list[Weighted]  # at the start, and in each phase


def open_parts(config: RunConfig, family: Family[Any, Any]) -> Parts:
    def corpus_of(source: Source, key: str, used_tokens: float = math.inf) -> Corpus:
        return open_source(source.name, key, config, family.tokenizer, *indexing, used_tokens)

    indexing, split = (family.index_options, family.after_indexing), Split.of(config)
    tokens, parts = _most_tokens(config) / split.shares[0], Parts([], [], [], [])
    corpora: dict[str, Corpus] = {}
    known: set[str] = set()
    for sources in (parse_blend(phase.data.blend) for phase in config.in_each_phase()):
        total = sum(source.weight or 0 for source in sources)
        for source in (source for source in sources if source.name not in corpora):
            share = source.weight / total if source.weight and not config.phases else 1
            corpora[source.name] = corpus_of(source, "data.blend", float(tokens * share))
        keys = keys_of(corpora[source.name].fingerprint() for source in sources)
        parts.blends.append(list(zip(keys, sources, strict=True)))
        for key, source in (own for own in parts.blends[-1] if own[0] not in known):
            known.add(key)
            corpus = corpora[source.name]
            for own, documents in zip(parts[:3], held_out.cut(corpus, split), strict=True):
                if documents is not None:
                    own.append(Part(source, corpus, documents, key))
    named = []
    for use, own in zip(HELD_OUT, (parts.validation, parts.test), strict=True):
        for at, source in enumerate(_named(config, use)):
            corpus = corpus_of(source, key := f"data.{use}")
            own.append(Part(source, corpus, Spans(np.array([0, corpus.documents])), f"{key}/{at}"))
            named.append((key, own[-1]))
    held_out.check_distinct(parts.train, named, any(split.shares[1:]))
    return parts


def _named(config: RunConfig, use: str) -> Iterator[Source]:
    if blend := getattr(config.data, use):
        yield from parse_blend(blend)


def _most_tokens(config: RunConfig) -> float:
    """That the run reads."""
    spans = ((span.config, span.steps or math.inf) for span in timeline(config))
    return sum(
        steps * own.train.global_batch_size * own.model.most_tokens(own.data.seq_length)
        for own, steps in spans
    )
