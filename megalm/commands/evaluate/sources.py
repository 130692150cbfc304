"""Opening the text that `megalm eval` scores, and making the same samples of it as a run does.

Samples are random, as BERT's masks are. A run seeds those of a held-out source by `run.seed`, the
split's name and the source's *stream*, a number that tells it from the split's other sources.
"""

import logging
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megalm.checkpoint.checksums import MANIFEST
from megalm.checkpoint.duplicates import DuplicateRecord
from megalm.checkpoint.folder import Checkpoint
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.indexed.spans import Spans
from megalm.data.indexed.tokenizer_check import TokenizerCheck
from megalm.data.lost_text import check_unknown_tokens
from megalm.data.paths import named_sources, resolve_files
from megalm.data.preprocessing.premasked import PremaskedShards
from megalm.data.sampling.mixture import Component, Mixture, SampleSet
from megalm.data.sources import open_source
from megalm.errors import UserError
from megalm.family.base import Family
from megalm.inference.model import LoadedModel
from megalm.runtime.seeds import derive_seed
from megalm.training.data.duplicates import separate_duplicates, without_trained_documents
from megalm.training.data.run_splits import open_splits
from megalm.training.data.source_split import SourceSplit, split_identities

log = logging.getLogger(__name__)


class SourceToScore(NamedTuple):
    """Some documents of a corpus, with the split and the stream that seed their samples."""

    corpus: Corpus
    documents: Spans  # their numbers, as ranges
    split: str
    stream: int | None  # None where the checkpoint is too old to record it


class SeededSamples:
    """All samples of a source, in the order and with the seeds of a run's evaluation.

    They are made when they are sliced, so a large source takes no memory.
    """

    def __init__(self, samples: SampleSet[Any], run_seed: int, split: str, stream: int) -> None:
        self._count = len(samples)
        component = Component(split, Fraction(1), samples, stream=stream)
        self._mixture = Mixture([component], derive_seed(run_seed, split))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: slice) -> list[Any]:
        only_source = 0
        draws = [(only_source, number) for number in range(self._count)[indices]]
        return self._mixture.sample_many(draws)


def make_samples(
    sources: Sequence[SourceToScore],
    loaded: LoadedModel,
    family: Family[Any, Any],
    may_skip_empty: bool,
) -> dict[str, SeededSamples]:
    """Return the samples of each source, by its name.

    A source that gives no sample raises `UserError`, or with `may_skip_empty` is left out.
    """
    by_name: dict[str, SeededSamples] = {}
    for source in sources:
        corpus = loaded.prepare_corpus(source.corpus)
        family.prepare_corpora([corpus])
        samples = family.samples(corpus, source.documents, training=False)
        if len(samples):
            for note in samples.notes:
                log.info("%s: %s", corpus.name, note)
            # A run numbers the streams of the sources that have samples, in their order.
            stream = len(by_name) if source.stream is None else source.stream
            run_seed = family.config.run.seed
            by_name[corpus.name] = SeededSamples(samples, run_seed, source.split, stream)
        elif may_skip_empty:
            document_count = len(source.documents)
            log.warning("%s gives no sample from %d document(s).", corpus.name, document_count)
        else:
            reasons = "".join(f" ({note})" for note in samples.notes)
            raise UserError(f"{corpus.name} gives no sample{reasons}. Name other text with --data.")
    return by_name


def held_out_sources(
    checkpoint: Checkpoint, family: Family[Any, Any], split: str
) -> list[SourceToScore]:
    """Return the documents that the run held out of each source for `split`.

    The sources are split again as a resume would split them, which leaves no document in two
    splits. A mean of several runs has the last one's split, less what the others were trained on.
    Raises `UserError` if a source has changed since the run.
    """
    config = family.config
    duplicates = DuplicateRecord.read(checkpoint.folder)
    with_duplicates = open_splits(config, family, duplicates.by_content)
    splits, _ = separate_duplicates(
        with_duplicates, config, family.index_options, checkpoint=None, resumed_record=duplicates
    )
    held_out = splits.test if split == "test" else splits.validation
    _check_sources_unchanged(splits.train, checkpoint.data)
    if checkpoint.held_out:  # the records of the held-out sources, which older checkpoints lack
        _check_sources_unchanged(held_out, checkpoint.held_out[split])
    else:
        _check_files_are_older(checkpoint, split)
    if checkpoint.averaged_steps and checkpoint.earlier_sources:
        held_out = without_trained_documents(
            held_out, checkpoint, config, family.index_options, splits.hasher
        )
    sources = []
    for part in held_out:
        stream = _recorded_stream(checkpoint, split, part.key)
        sources.append(SourceToScore(part.corpus, part.documents, split, stream))
    return sources


def sources_from_flags(
    names: Sequence[str], loaded: LoadedModel, family: Family[Any, Any]
) -> list[SourceToScore]:
    """Return all documents of each source that `--data` names."""
    config = family.config
    tokenizer = family.tokenizer
    sources = []
    for name in dict.fromkeys(names):
        corpus = open_source(
            name, "--data", config, tokenizer, family.index_options, family.after_indexing
        )
        is_indexed_by_megalm = Sidecar.read(corpus.prefix) or PremaskedShards.read(corpus.prefix)
        if not is_indexed_by_megalm:  # so no file beside it records its tokenizer
            TokenizerCheck(tokenizer).check(corpus, "--data")
        check_unknown_tokens(corpus, tokenizer, config.data.max_unknown, "--data")
        all_documents = Spans(np.array([0, corpus.documents]))
        split, stream = _seeding_of_whole_source(corpus, loaded)
        sources.append(SourceToScore(corpus, all_documents, split, stream))
    return sources


def _seeding_of_whole_source(corpus: Corpus, loaded: LoadedModel) -> tuple[str, int]:
    """Return the split and the stream number that seed a source of `--data`.

    A text that the run names in `data.validation` or `data.test` is seeded as the run seeded it.
    Any other text is seeded as a run's only validation source would be.
    """
    checkpoint = loaded.weights
    if isinstance(checkpoint, Checkpoint) and checkpoint.held_out:
        for split in ("validation", "test"):
            if not getattr(checkpoint.config.data, split):
                continue
            for index, record in enumerate(checkpoint.held_out[split]):
                if record["fingerprint"] == corpus.fingerprint():
                    stream = _recorded_stream(checkpoint, split, f"data.{split}/{index}")
                    return split, index if stream is None else stream
    return "validation", 0


def _recorded_stream(checkpoint: Checkpoint, split: str, source_key: str) -> int | None:
    """Return the stream number that the run gave a held-out source, if the checkpoint has it."""
    if checkpoint.data_state is None:
        return None
    streams_and_weights = checkpoint.data_state.held_out.get(split, {})
    if source_key not in streams_and_weights:
        return None
    stream, _ = streams_and_weights[source_key]
    return stream


def _check_sources_unchanged(parts: list[SourceSplit], records: list[dict[str, Any]]) -> None:
    """Raise `UserError` unless `parts` come from the sources that a checkpoint recorded.

    `parts` has one split's documents for each source, and `records` has the checkpoint's record for
    each, in the same order. A changed source splits differently, so its held-out documents may
    include text that was trained on.
    """
    if len(parts) != len(records):
        raise UserError(f"The run had {len(records)} such source(s); got {len(parts)}.")
    for part, identity, record in zip(parts, split_identities(parts), records, strict=True):
        # An older checkpoint lacks some of the fields.
        if any(record.get(field, value) != value for field, value in identity.items()):
            raise UserError(
                f"{part.corpus.name} has changed since the run. Restore it, or name a "
                "held-out text with --data."
            )


def _check_files_are_older(checkpoint: Checkpoint, split: str) -> None:
    """Raise `UserError` if a file that `data.<split>` names is newer than the checkpoint.

    For a checkpoint that records no held-out sources, the files' times are all there is to go by.
    """
    saved_time = (checkpoint.folder / MANIFEST).stat().st_mtime
    for name, key in named_sources(checkpoint.config):
        if key != f"data.{split}":
            continue
        for file in map(Path, resolve_files(name, key, checkpoint.config.data.is_legacy(name))):
            if file.exists() and file.stat().st_mtime > saved_time:
                raise UserError(
                    f"{file} was written after the checkpoint, and may have changed. To score it "
                    "as it is now, name it with --data."
                )
