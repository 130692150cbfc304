"""The training, validation and test data of a run."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from megalm.checkpoint.folder import Checkpoint, Progress
from megalm.checkpoint.lineage import HELD_OUT, Exposure, Split
from megalm.config import RunConfig
from megalm.config.data import Source, parse_blend
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.sampling.mixture import Component, Mixture
from megalm.data.sources import check_known, open_source
from megalm.errors import UserError
from megalm.family.base import Family
from megalm.runtime.seeds import derive_seed
from megalm.training import held_out
from megalm.training.held_out import Part

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Datasets:
    train: Mixture[Any]
    validation: Mixture[Any] | None
    test: Mixture[Any] | None
    identity: list[dict[str, Any]]  # unlike the paths, this stays when the files move
    held_out: dict[str, list[dict[str, Any]]]  # likewise, of the other two parts
    earlier: Sequence[Exposure]  # what else the weights were trained on


def open_parts(config: RunConfig, family: Family[Any, Any]) -> list[list[Part]]:
    """The documents for training, for validation and for testing."""

    def corpus_of(source: Source, key: str, used_tokens: float = math.inf) -> Corpus:
        return open_source(source.name, key, config, family.tokenizer, *indexing, used_tokens)

    data, sources = config.data, parse_blend(config.data.blend)
    indexing = family.index_options, family.after_indexing
    samples = config.train.most_steps * config.train.global_batch_size
    read = samples * config.model.most_tokens(data.seq_length)
    trained_share, *held_shares = Split.of(config).shares
    tokens, total = read / trained_share, sum(s.weight or 0 for s in sources)

    parts: list[list[Part]] = [[], [], []]
    for source in sources:
        weight = source.weight / total if source.weight else 1
        corpus = corpus_of(source, "data.blend", float(tokens * weight))
        for own, documents in zip(parts, held_out.cut(corpus, Split.of(config)), strict=True):
            if documents is not None:
                own.append(Part(source, corpus, documents))
    named = []
    for use, own in zip(HELD_OUT, parts[1:], strict=True):
        for source in parse_blend(blend) if (blend := getattr(data, use)) else ():
            corpus = corpus_of(source, key := f"data.{use}")
            own.append(Part(source, corpus, Spans(np.array([0, corpus.documents]))))
            named.append((key, own[-1]))
    held_out.check_distinct(parts[0], named, any(held_shares))
    return parts


def build_datasets(
    config: RunConfig, family: Family[Any, Any], start: Checkpoint | None, resumes: bool
) -> Datasets:
    """`start` has the weights that the job starts from."""
    train, validation, test = open_parts(config, family)
    earlier: Sequence[Exposure] = ()
    if start:
        may_differ = not resumes or "data" in config.train.accept_changes
        earlier = start.lineage() if may_differ else start.earlier
        held_out.check_unseen(start, validation + test, may_differ)
    for part in () if resumes else train:
        check_known(part.corpus, family.tokenizer)
    preparation = family.accept(list(dict.fromkeys(p.corpus for p in train + validation + test)))
    training_mix, validation_mix, test_mix = (
        _mixture(family, parts, use, derive_seed(config.run.seed, use))
        for parts, use in ((train, "training"), (validation, "validation"), (test, "test"))
    )
    if validation and validation_mix is None:
        raise UserError(
            "No validation sample can be made of the data. Raise the second share of data.split, "
            "name a source in data.validation, or do without: data.split=100,0,0."
        )
    if config.eval.abort_above and not validation:
        raise UserError("eval.abort_above needs validation data, and data.split holds none out.")
    assert training_mix is not None
    for component in () if resumes else training_mix.components:
        family.check_coverage(component.samples)
    total = sum(component.weight for component in training_mix.components)
    identity = [
        {
            "share": float(component.weight / total),
            "documents": len(documents),
            "tokens": corpus.tokens,
            "fingerprint": corpus.fingerprint(),
            "checksum": corpus.checksum(),
            "inputs": [list(own) for own in held_out.inputs_of(corpus)],
            **preparation,
        }
        for component, (_, corpus, documents) in zip(training_mix.components, train, strict=True)
    ]
    others = dict(zip(HELD_OUT, map(held_out.identity_of, (validation, test)), strict=True))
    return Datasets(training_mix, validation_mix, test_mix, identity, others, earlier)


def brief(identity: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the raw files, as others may give the same tokens."""
    return [{field: own[field] for field in own if field != "inputs"} for own in identity]


def is_same_data(saved: list[dict[str, Any]], identity: list[dict[str, Any]]) -> bool:
    """By all that the checkpoint records of each source."""
    pairs = zip(brief(saved), identity, strict=False)
    return len(saved) == len(identity) and all(then.items() <= now.items() for then, now in pairs)


def with_steps(config: RunConfig, training: Mixture[Any]) -> RunConfig:
    """With the steps that its epochs take. For pre-masked data, an epoch is some shards."""
    train = config.train
    if train.epochs is None:
        return config
    samples = sum(
        getattr(c.samples, "shard_samples", 0) * config.data.shards_per_epoch or len(c.samples)
        for c in training.components
    )
    steps = math.ceil(round(train.epochs * samples / train.global_batch_size, 6))
    return config.with_train(steps=min(max(steps, 1), train.most_steps))


def log_datasets(datasets: Datasets, config: RunConfig, start: Progress) -> None:
    train = config.train
    samples = start.samples + (train.most_steps - start.step) * train.global_batch_size
    log.info("Training data, in 1,000 steps:" if train.hours else "Training data:")
    for line in datasets.train.describe(1000 * train.global_batch_size if train.hours else samples):
        log.info("  %s", line)
    for title, mixture in (("Validation", datasets.validation), ("Test", datasets.test)):
        if mixture is None:
            log.info("%s data: none", title)
            continue
        log.info("%s data:", title)
        for line in mixture.describe_distinct(config.eval_samples):
            log.info("  %s", line)


def _mixture(
    family: Family[Any, Any], parts: list[Part], use: str, seed: int
) -> Mixture[Any] | None:
    components = []
    for source, corpus, documents in parts:
        samples = family.samples(corpus, documents, training=use == "training")
        if len(samples):
            weight = source.weight or Fraction(len(samples))
            components.append(Component(corpus.name, weight, samples))
        elif use == "training":
            reasons = "".join(f" ({note})" for note in samples.notes)
            raise UserError(
                f"data.blend: the {len(documents)} training document(s) of {source.name} give no "
                f"sample{reasons}. Raise the first share of data.split, or leave the source out."
            )
        else:
            log.info("%s gives no %s sample from %d document(s)", corpus.name, use, len(documents))
    return Mixture(components, seed) if components else None
