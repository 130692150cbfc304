"""The training, validation and test data of a run."""

import logging
import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np

from megalm.checkpoint.folder import Progress
from megalm.config import RunConfig
from megalm.config.data import Source, parse_blend, parse_split
from megalm.data.corpus import Corpus
from megalm.data.mixture import Component, Mixture
from megalm.data.premasked import Shards
from megalm.data.sources import open_source
from megalm.data.spans import Spans
from megalm.data.split import split_documents
from megalm.data.tokenizer import Tokenizer
from megalm.errors import UserError
from megalm.models.family import Family
from megalm.runtime.seeds import derive_seed

log = logging.getLogger(__name__)

Part = tuple[Source, Corpus, Spans]


@dataclass(frozen=True)
class Datasets:
    train: Mixture[Any]
    validation: Mixture[Any] | None
    test: Mixture[Any] | None
    identity: list[dict[str, Any]]  # unlike the paths, this stays when the files move


def open_parts(config: RunConfig, tokenizer: Tokenizer, family: Family[Any]) -> list[list[Part]]:
    """The documents for training, for validation and for testing."""
    data = config.data
    shares = parse_split(data.split)
    if data.validation is not None:  # what the split would have held out is trained on
        shares = [shares[0] + shares[1], Fraction(0), shares[2]]

    def corpus_of(source: Source, key: str, used_tokens: float = math.inf) -> Corpus:
        return open_source(source.name, key, config, tokenizer, family.index_options, used_tokens)

    sources = parse_blend(data.blend)
    rows = config.train.most_steps * config.train.global_batch_size
    tokens = rows * (getattr(config.model, "row_bytes", None) or data.seq_length) / shares[0]

    train: list[Part] = []
    validation: list[Part] = []
    test: list[Part] = []
    for source in sources:
        weight = source.weight / sum(s.weight or 0 for s in sources) if source.weight else 1
        corpus = corpus_of(source, "data.blend", float(tokens * weight))
        split_seed = derive_seed(config.run.seed, "split") if data.split_order == "random" else None
        cut = split_documents(corpus.documents, shares, split_seed)
        wanted = list(map(bool, shares))
        shards = Shards.read(corpus.prefix)
        if shards and shards.training_rows < corpus.documents:  # its files' names divide it
            edges = [0, shards.training_rows, corpus.documents, corpus.documents]
            cut, wanted[2] = [Spans(np.array(pair)) for pair in pairwise(edges)], False
        for parts, is_wanted, documents in zip((train, validation, test), wanted, cut, strict=True):
            if is_wanted:
                parts.append((source, corpus, documents))
    for source in parse_blend(data.validation) if data.validation is not None else []:
        corpus = corpus_of(source, "data.validation")
        validation.append((source, corpus, Spans(np.array([0, corpus.documents]))))
    return [train, validation, test]


def build_datasets(config: RunConfig, tokenizer: Tokenizer, family: Family[Any]) -> Datasets:
    train, validation, test = open_parts(config, tokenizer, family)
    preparation = family.accept(list(dict.fromkeys(part[1] for part in train + validation)))
    mixtures = [
        _mixture(family, parts, use, derive_seed(config.run.seed, use))
        for parts, use in ((train, "training"), (validation, "validation"), (test, "test"))
    ]
    if validation and mixtures[1] is None:
        raise UserError(
            "No validation sample can be made of the data. Raise the second share of data.split, "
            "name a source in data.validation, or do without: data.split=100,0,0."
        )
    if config.eval.abort_above and not validation:
        raise UserError("eval.abort_above needs validation data, and data.split holds none out.")
    assert mixtures[0] is not None
    total = sum(component.weight for component in mixtures[0].components)
    identity = [
        {
            "share": float(component.weight / total),
            "documents": len(documents),
            "tokens": corpus.tokens,
            "fingerprint": corpus.fingerprint(),
            **preparation,
        }
        for component, (_, corpus, documents) in zip(mixtures[0].components, train, strict=True)
    ]
    return Datasets(mixtures[0], mixtures[1], mixtures[2], identity)


def with_steps(config: RunConfig, training: Mixture[Any]) -> RunConfig:
    """With the steps that its epochs take. An epoch is a pass, or shards of pre-masked rows."""
    train = config.train
    if train.epochs is None:
        return config
    rows = sum(
        getattr(c.samples, "shard_rows", 0) * config.data.shards_per_epoch or len(c.samples)
        for c in training.components
    )
    steps = math.ceil(round(train.epochs * rows / train.global_batch_size, 6))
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


def _mixture(family: Family[Any], parts: list[Part], use: str, seed: int) -> Mixture[Any] | None:
    components = []
    for source, corpus, documents in parts:
        samples = family.samples(corpus, documents, training=use == "training")
        if len(samples):
            components.append(
                Component(source.name, source.weight or Fraction(len(samples)), samples)
            )
        elif use == "training":
            reasons = "".join(f" ({note})" for note in samples.notes)
            raise UserError(
                f"data.blend: the {len(documents)} training document(s) of {source.name} give no "
                f"sample{reasons}. Raise the first share of data.split, or leave the source out."
            )
        else:
            log.info("%s gives no %s sample from %d document(s)", source.name, use, len(documents))
    return Mixture(components, seed) if components else None
