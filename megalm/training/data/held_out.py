"""Refusing held-out data that the run, or the weights that it loads, would have trained on.

There are two questions, and each is asked early from names alone, and again once the data is open:

                                        from names              from the data
    Does this run train on it?          check_sources           check_distinct
    Were the weights trained on it?     check_unseen_by_name    check_unseen

These checks compare whole sources, raw files and document numbers. Single identical documents in
different sources are no error: `duplicates.py` finds those by their hashes and leaves them out.

A checkpoint records each source by a digest of its location and by its identity, a dict with its
"fingerprint" (a digest of its tokens), its raw "inputs", and its counts of documents: the "total",
the "documents" trained on, and those "reserved", which were left out as copies of held-out ones.
The checkpoint's lineage has these for all earlier runs too, grouped by their split settings.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from megalm.checkpoint.lineage import SplitSettings, TrainedSources, location_digest
from megalm.config import RunConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.sidecar import InputRange
from megalm.data.indexed.spans import Spans
from megalm.data.paths import (
    NO_DATA,
    canonical_location,
    indexed_prefix,
    named_sources,
    resolve_files,
)
from megalm.data.preprocessing.premasked import PremaskedShards, are_premasked
from megalm.data.readers.input_files import is_url, list_files
from megalm.data.sampling.split import split_documents, split_sizes
from megalm.errors import UserError
from megalm.training.data.hashed_source import SourceHasher
from megalm.training.data.source_split import (
    SourceIdentity,
    SourceSplit,
    has_same_files,
    raw_inputs,
    split_source,
)
from megalm.urls import without_secrets

if TYPE_CHECKING:  # this imports torch, and `check_sources` runs before that is loaded
    from megalm.checkpoint.folder import Checkpoint

_MAX_SIMULATED_DOCUMENTS = 10**6  # a split of this many stands for that of more
_ROUNDING_DOCUMENTS = 3  # how far rounding may move a source's size from its estimate


class _RawFileIndex[Source]:
    """An index from ranges of raw files to the sources that were made of them."""

    def __init__(self) -> None:
        self._by_file = defaultdict[str, list[tuple[InputRange, Source]]](list)

    def add(self, inputs: Sequence[InputRange], source: Source) -> None:
        for input_range in inputs:
            self._by_file[input_range.file].append((input_range, source))

    def overlapping(self, inputs: Sequence[InputRange]) -> Iterator[Source]:
        """Yield the sources that were made of some of the same bytes as `inputs`."""
        for input_range in inputs:
            for other_range, source in self._by_file[input_range.file]:
                if input_range.overlaps(other_range):
                    yield source


def check_sources(config: RunConfig) -> None:
    """Raise `UserError` if a source is missing, or if a held-out file would also be trained on.

    The latter happens when a glob matches too much. This check runs before anything is indexed, so
    that a missing last source is reported without waiting for the others.
    """
    if config.data.blend is None:
        raise UserError(NO_DATA)
    _, *held_out_shares = SplitSettings.from_config(config).shares
    split_holds_out = any(held_out_shares)
    # For each file that is trained on: the name of its source, and all files of that source.
    training_sources: dict[str, tuple[str, list[str]]] = {}
    for name, key in named_sources(config):
        files = resolve_files(name, key, config.data.is_legacy(name))
        for file in files:
            if file not in training_sources:
                continue
            other_name, other_files = training_sources[file]
            if key != "data.blend":
                raise UserError(
                    f"{key}: {file} is also part of {other_name} in data.blend, and so would be "
                    "trained on. Move it, or name the training files without it."
                )
            # Two sources with the very same files are split alike, which is harmless.
            if split_holds_out and other_files != files:
                raise UserError(
                    f"data.blend: {file} is part of both {other_name} and {name}, so one would "
                    "train on what data.split holds out of the other. Name each file in one source."
                )
        if key == "data.blend":
            training_sources |= dict.fromkeys(files, (name, files))


def check_distinct(
    train: Sequence[SourceSplit], named: Sequence[tuple[str, SourceSplit]], split_holds_out: bool
) -> None:
    """Raise `UserError` if this run would both train on and hold out the same source or raw file.

    This finds a copy of a source under another name, and a raw file that went into two sources.
    `named` has the sources of `data.validation` and `data.test`, as (config key, source).
    `split_holds_out` is whether `data.split` holds out documents of the `train` sources.
    """
    trained_files = _RawFileIndex[str]()
    # Sources with the very same inputs are split alike, so they count as one.
    names_by_inputs = {raw_inputs(split.corpus): split.corpus.name for split in train}
    for inputs, name in names_by_inputs.items():
        other_name = next(trained_files.overlapping(inputs), None) if split_holds_out else None
        if other_name:
            raise UserError(
                f"data.blend: {other_name} and {name} were made of the same file, or of copies of "
                "it, so one would train on what data.split holds out of the other. Put each file "
                "into one source."
            )
        trained_files.add(inputs, name)
    if not named:
        return

    names_by_fingerprint = {split.corpus.fingerprint(): split.corpus.name for split in train}
    for key, split in named:
        if trained_name := names_by_fingerprint.get(split.corpus.fingerprint()):
            raise UserError(
                f"{key}: {split.corpus.name} holds the same text as {trained_name} in data.blend, "
                f"and so would be trained on. Name other text, or leave {key} out to use "
                "data.split."
            )
        if trained_name := next(trained_files.overlapping(raw_inputs(split.corpus)), None):
            raise UserError(
                f"{key}: a file of {split.corpus.name}, or a copy of it, also went into "
                f"{trained_name} in data.blend, and so would be trained on. Leave it out of one of "
                "them. If they read different keys of it, name the key of each."
            )


def check_unseen(
    checkpoint: "Checkpoint",
    held_out: Sequence[SourceSplit],
    hasher: SourceHasher,
    *,
    sources_may_differ: bool,
) -> None:
    """Raise `UserError` if the checkpoint's weights were trained on documents in `held_out`.

    `sources_may_differ` is whether the job may read other data than the checkpoint's own run did.
    If that is false, a source of that run which has changed is left to the checks on resuming,
    which refuse the change. Any other trained source that has changed raises here, if the change
    leaves unknown which of its documents were trained on.
    """
    for trained in checkpoint.earlier_sources:
        _check_not_trained_on(checkpoint, trained, held_out, hasher, sources_may_differ=True)
    _check_not_trained_on(
        checkpoint,
        checkpoint.trained_sources(),
        held_out,
        hasher,
        sources_may_differ=sources_may_differ,
    )


def check_unseen_by_name(checkpoint: "Checkpoint", config: RunConfig) -> list[str]:
    """Raise `UserError` if names and split settings show that held-out data was trained on.

    This is as much of `check_unseen` as needs no data, for `megalm check`. Return the names of the
    sources for which only the data can tell.
    """
    split = SplitSettings.from_config(config)
    lineage = checkpoint.lineage()
    _, *held_out_shares = split.shares
    undecided = []
    for name, key in named_sources(config):
        if key == "data.blend" and not any(held_out_shares):
            continue
        location_hash = location_digest(name)
        trained = []  # the split settings and the number of documents of each use in training
        for group in lineage:
            record = dict(group.sources).get(location_hash)
            if record is not None:
                trained.append((group.split, record["documents"]))
        if not trained or (not config.model.causal and _may_be_premasked(name, key)):
            undecided.append(without_secrets(name))
            continue
        for old_split, documents in trained:
            if key != "data.blend" or _would_hold_out(old_split, documents, split):
                raise _seen_error(checkpoint, old_split, f"documents of {without_secrets(name)}")
    return undecided


def _may_be_premasked(name: str, key: str) -> bool:
    """Return whether a source may hold BERT's pre-masked samples. It may if that cannot be told.

    Such a source can be split by the names of its files, and not by `data.split`.
    """
    with suppress(UserError):
        prefix = indexed_prefix(name, key)
        if prefix:
            return PremaskedShards.read(prefix) is not None
        if is_url(canonical_location(name)):
            return True
        return are_premasked(list_files([name], key, quiet=True))
    return True


def _seen_error(checkpoint: "Checkpoint", settings: SplitSettings, documents: str) -> UserError:
    """Return the refusal to hold out `documents`, which were trained on under `settings`."""
    return UserError(
        f"{checkpoint.folder} was trained on {documents} that this run would hold out. It, or a "
        f"run that it started from, then had data.split={settings.split}, "
        f"data.split_order={settings.order} and run.seed={settings.run_seed}. Keep those, or name "
        "unseen text in data.validation and data.test. Only the latter helps if the source "
        "consists mostly of duplicates."
    )


def _would_hold_out(old: SplitSettings, trained_documents: int, new: SplitSettings) -> bool:
    """Return whether `new` is sure to hold out some documents that were trained on under `old`.

    This needs no access to the source. Its size is inferred from `trained_documents`, and the
    answer is yes only if it is yes for every size that fits.
    """
    training_share = old.shares[0]
    estimate = min(round(trained_documents / training_share), _MAX_SIMULATED_DOCUMENTS)
    smallest = max(estimate - _ROUNDING_DOCUMENTS, 1)
    # One training document more or less is 1 / `training_share` documents of the source.
    largest = estimate + _ROUNDING_DOCUMENTS + int(1 / training_share)
    sizes = [
        size
        for size in range(smallest, largest + 1)
        if split_sizes(size, old.shares)[0] == trained_documents
    ]
    if not sizes:
        sizes = [estimate]

    def has_overlap(size: int) -> bool:
        trained, _, _ = split_documents(size, old.shares, old.seed)
        _, *held_out = split_documents(size, new.shares, new.seed)
        return any(trained.count_common(documents) for documents in held_out)

    return all(has_overlap(size) for size in sizes)


def _check_not_trained_on(
    checkpoint: "Checkpoint",
    trained: TrainedSources,
    held_out: Sequence[SourceSplit],
    hasher: SourceHasher,
    *,
    sources_may_differ: bool,
) -> None:
    """Raise `UserError` if `held_out` has documents that one group of sources trained on.

    A held-out corpus is matched with the group by its fingerprint. If `sources_may_differ`, it is
    also matched by its location and its raw files, as it may have been edited or tokenized anew.
    """
    identities = [identity for _, identity in trained.sources]
    trained_fingerprints = {identity["fingerprint"] for identity in identities}
    # These two find a trained source's number, which is its index in `identities`.
    numbers_by_location = defaultdict[str, list[int]](list)
    numbers_by_files = _RawFileIndex[int]()
    if sources_may_differ:
        for number, (location, identity) in enumerate(trained.sources):
            numbers_by_location[location].append(number)
            inputs = [InputRange(*fields) for fields in identity.get("inputs", ())]
            numbers_by_files.add(inputs, number)

    for split in held_out:
        if not len(split.documents):
            continue
        corpus = split.corpus
        fingerprint = corpus.fingerprint()
        related = set()
        if sources_may_differ:
            related.update(numbers_by_location[location_digest(split.source.name)])
            related.update(numbers_by_files.overlapping(raw_inputs(corpus)))
        earlier_versions = [
            identities[number]
            for number in related
            if identities[number]["fingerprint"] != fingerprint
        ]
        if not earlier_versions and fingerprint not in trained_fingerprints:
            continue
        trained_documents = _trained_documents(
            checkpoint, corpus, trained.split, earlier_versions, hasher
        )
        if count := _count_common(corpus, trained_documents, split.documents):
            raise _seen_error(checkpoint, trained.split, f"{count:,} document(s) of {corpus.name}")


def _trained_documents(
    checkpoint: "Checkpoint",
    corpus: Corpus,
    settings: SplitSettings,
    earlier_versions: list[SourceIdentity],
    hasher: SourceHasher,
) -> Spans:
    """Return the documents of `corpus` that the checkpoint trained on under `settings`.

    `earlier_versions` are the trained sources with the name or a file of `corpus`, but other
    tokens. Raise `UserError` if one of those had other documents too, since the answer is then
    unknown.
    """
    documents = split_source(corpus, settings, hasher).train
    if not all(_has_same_documents(version, corpus, documents) for version in earlier_versions):
        raise UserError(
            f"{checkpoint.folder} was trained on another source with the name or a file of "
            f"{corpus.name}, so what this run would hold out of it may have been trained on. "
            "Keep that source as it was and add new text as another, or name unseen text in "
            "data.validation and data.test."
        )
    earlier_sizes = [
        version["documents"] + version.get("reserved", 0) for version in earlier_versions
    ]
    if all(size == len(documents) for size in earlier_sizes):
        return documents
    # The earlier tokenizer found other duplicates, so only the split by position is known.
    by_position = settings.model_copy(update={"by_content": False})
    return split_source(corpus, by_position, hasher).train


def _has_same_documents(identity: SourceIdentity, corpus: Corpus, training_split: Spans) -> bool:
    """Return whether a recorded source had the documents of `corpus`, however tokenized.

    Older checkpoints record neither "inputs" nor "total", so only the training split's size tells.
    """
    if "inputs" in identity and not has_same_files(identity, corpus):
        return False
    if "total" in identity:
        return bool(identity["total"] == corpus.documents)
    return bool(identity["documents"] == len(training_split))


def _count_common(corpus: Corpus, first: Spans, second: Spans) -> int:
    """Return how many documents two sets share.

    Only a set that comes from the cache has a `name`. If either has one, the count is cached too.
    """
    if not (first.name or second.name):
        return first.count_common(second)
    key: list[object] = [first.key, second.key]
    counts = corpus.cached_array("common", key, lambda: np.array([first.count_common(second)]))
    return int(counts[0])
