"""Which documents a run holds out, and that it has not trained on them."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from megalm.checkpoint.folder import Checkpoint
from megalm.config import RunConfig
from megalm.config.data import Source, parse_split
from megalm.data.corpus import Corpus
from megalm.data.premasked import Shards
from megalm.data.spans import Spans
from megalm.data.split import split_documents
from megalm.errors import UserError
from megalm.runtime.seeds import derive_seed

HELD_OUT = ("validation", "test")
_MANY = 10_000  # held-out documents; drawing more takes longer than a look into the cache


class Part(NamedTuple):
    source: Source
    corpus: Corpus
    documents: Spans


def blend_shares(config: RunConfig) -> list[Fraction]:
    """What the split would have held out for a part with sources of its own is trained on."""
    split = parse_split(config.data.split)
    held = [share * (getattr(config.data, use) is None) for use, share in _by_use(split)]
    return [Fraction(1) - sum(held), *held]


def cut(corpus: Corpus, config: RunConfig) -> list[Spans | None]:
    """A blended source's documents for training, validation and test. None for no such part."""
    shares = blend_shares(config)
    shards = Shards.read(corpus.prefix)
    if shards and shards.training_rows < corpus.documents:  # its files' names divide it
        edges = [0, shards.training_rows, corpus.documents]
        train, validation = (Spans(np.array(pair)) for pair in pairwise(edges))
        return [train, validation if shares[1] else None, None]
    seed = derive_seed(config.run.seed, "split") if config.data.split_order == "random" else None
    parts = _split(corpus, shares, seed)
    return [part if share else None for part, share in zip(parts, shares, strict=True)]


def identity_of(parts: Sequence[Part]) -> list[dict[str, Any]]:
    return [{"documents": len(p.documents), "fingerprint": p.corpus.fingerprint()} for p in parts]


def check_distinct(train: Sequence[Part], own: Sequence[tuple[str, Part]]) -> None:
    """`own` are the held-out sources with their keys. This finds a copy under another name."""
    trained = {part.corpus.fingerprint(): part.corpus.name for part in train} if own else {}
    for key, part in own:
        if name := trained.get(part.corpus.fingerprint()):
            raise UserError(
                f"{key}: {part.corpus.name} holds the same text as {name} in data.blend, and so "
                f"would be trained on. Name other text, or leave {key} out to use data.split."
            )


def check_unseen(saved: Checkpoint, held_out: Sequence[Part]) -> None:
    """That the weights which a job starts from were not trained on what it holds out."""
    trained = {source["fingerprint"] for source in saved.data}
    for _, corpus, documents in held_out:
        before = cut(corpus, saved.config)[0] if corpus.fingerprint() in trained else None
        if before and (count := _count_common(corpus, before, documents)):
            data = saved.config.data
            raise UserError(
                f"{saved.folder} was trained on {count:,} document(s) of {corpus.name} that this "
                f"run would hold out. It had data.split={data.split}, data.split_order="
                f"{data.split_order} and run.seed={saved.config.run.seed}. Keep those, or name "
                "unseen text in data.validation and data.test."
            )


def _split(corpus: Corpus, shares: list[Fraction], seed: int | None) -> list[Spans]:
    parts = cache(partial(split_documents, corpus.documents, shares, seed))
    if seed is None or corpus.documents * (1 - shares[0]) < _MANY:
        return parts()

    def stored(part: int) -> Spans:
        return corpus.derived_spans(["split", *map(str, shares), seed, part], lambda: parts()[part])

    return list(map(stored, range(len(shares))))


def _count_common(corpus: Corpus, one: Spans, other: Spans) -> int:
    if not (one.name or other.name):
        return _common(one, other)
    key: list[object] = [one.key, other.key]
    return int(corpus.derived("common", key, lambda: np.array([_common(one, other)]))[0])


def _by_use[T](parts: Sequence[T]) -> list[tuple[str, T]]:
    return list(zip(HELD_OUT, parts[1:], strict=True))


def _common(one: Spans, other: Spans) -> int:
    """How many members they share."""
    starts, ends = one.edges.T
    before = np.concatenate([[0], np.cumsum(ends - starts)])
    run = ends.searchsorted(other.edges, side="right")
    within = other.edges - np.append(starts, np.iinfo(np.int64).max)[run]
    return int(np.diff(before[run] + within.clip(min=0)).sum())
