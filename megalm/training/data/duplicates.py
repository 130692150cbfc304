"""Keeping identical documents of different sources on one side: trained on, or held out.

`HashedSource.split` has done so within each source. Across sources there are two rules:

- The documents of `data.validation` and `data.test` are scored, and their copies leave the blend.
  Their hashes are called *reserved*.
- Any other held-out document is not scored if a copy of it is trained on, in this run or by the
  weights that the job loads. The hashes of such documents are called *seen*.

So a source's training documents never depend on the other blended sources, and a resumed run can
add or remove one. A source is *named* if `data.validation` or `data.test` lists it.
"""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from megalm.checkpoint.duplicates import DuplicateRecord, no_hashes
from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.lineage import location_digest
from megalm.config import RunConfig
from megalm.data.cache import digest
from megalm.data.indexed.hashes import difference, union
from megalm.data.paths import named_sources
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.errors import UserError
from megalm.training.data.earlier_sources import EarlierSources, HashedDocuments
from megalm.training.data.hashed_source import LazyHashes, SourceHasher
from megalm.training.data.reindexing import reindex_missing_sources
from megalm.training.data.retokenizing import Retokenizer, check_tokenized_alike
from megalm.training.data.run_splits import RunSplits
from megalm.training.data.source_split import SourceSplit

log = logging.getLogger(__name__)

# The endings of the log's "N of M documents ...".
_NOT_TRAINED = "are not trained on, as data.validation or data.test has a duplicate"
_NOT_SCORED = "are not scored, as a duplicate is trained on"
_IN_OTHER_SPLIT = "are left out, as the other held-out part has a duplicate"


class _DocumentSet:
    """The set of the document hashes of some splits.

    The hashes are gathered lazily, since the cache may already have the result of a comparison.
    """

    def __init__(self, splits: Iterable[SourceSplit], hasher: SourceHasher) -> None:
        # The hashed source and the document numbers of each split.
        self._members = _hash_splits(splits, hasher)
        member_keys = [[source.key, documents.key] for source, documents in self._members]
        self.key = digest(sorted(member_keys), 32)  # stands for `hashes` in the cache

    @cached_property
    def hashes(self) -> np.ndarray:
        """The distinct hashes, sorted."""
        return union(source.hashes_of(documents) for source, documents in self._members)

    def intersection(self, others: Iterable[HashedDocuments]) -> np.ndarray:
        """Return the hashes of this set that `others` have too."""
        return union(
            source.find(documents, self.key, lambda: self.hashes) for source, documents in others
        )


def separate_duplicates(
    splits: RunSplits,
    config: RunConfig,
    options: IndexOptions,
    checkpoint: Checkpoint | None,
    resumed_record: DuplicateRecord | None,
) -> tuple[RunSplits, DuplicateRecord]:
    """Apply the module's two rules. Return the new splits, and the record for the checkpoints.

    `options` say how the run indexes raw text, and `checkpoint` has the weights that the job loads.
    `resumed_record` is the record of the run that the job continues, and None for a new run.

    An older run, which split its sources by position, keeps its splits as they are. Raise
    `UserError` if the job has a new source and its sources were tokenized in different ways, or if
    the rules empty a blended source or the validation data.
    """
    hasher = splits.hasher
    held_out = splits.validation + splits.test
    # There is nothing to do if nothing is held out or reserved, or for an older run, which split
    # its sources by position and without regard to duplicates.
    if resumed_record is None:
        if not held_out:
            return splits, DuplicateRecord()
    elif not resumed_record.by_content or not (held_out or len(resumed_record.reserved)):
        return splits, resumed_record

    has_new_source = resumed_record is None or (checkpoint and _adds_source(splits, checkpoint))
    if has_new_source and splits.train and held_out:
        corpora = [split.corpus for split in splits.train + held_out]
        check_tokenized_alike(corpora, hasher.tokenizer)

    # Held-out text that is new to the weights is compared with all that they were trained on.
    held_out_set = _DocumentSet(held_out, hasher)
    seen = no_hashes()
    if checkpoint and (resumed_record is None or _has_new_held_out(held_out, checkpoint)):
        reindex_missing_sources(checkpoint, config.cache_dir)
        seen = _seen_in_any_run(checkpoint, splits, held_out_set, config, options)
    elif checkpoint:
        seen = _seen_by_resume_point(checkpoint, splits, held_out_set)

    # A new run reserves the named documents that its initial weights have not seen. A resumed run
    # keeps what it reserved.
    training_documents = _hash_splits(splits.train, hasher)
    if resumed_record is None:
        named = _DocumentSet([split for split in held_out if split.is_named], hasher)
        reserved = difference(named.hashes, seen)
    else:
        reserved = resumed_record.reserved
        seen = union([resumed_record.seen, difference(seen, reserved)])
    also_in_training = held_out_set.intersection(training_documents)
    seen = union([seen, difference(also_in_training, reserved)])

    train = _remove_hashes(splits.train, reserved, hasher, _NOT_TRAINED)
    validation = _remove_hashes(splits.validation, seen, hasher, _NOT_SCORED)
    test = _remove_hashes(splits.test, seen, hasher, _NOT_SCORED)
    validation, test = _separate_validation_and_test(validation, test, hasher)
    separated = replace(splits, train=train, validation=validation, test=test)
    _check_not_emptied(splits, separated)
    return separated, DuplicateRecord(reserved=reserved, seen=seen)


def without_trained_documents(
    held_out: list[SourceSplit],
    checkpoint: Checkpoint,
    config: RunConfig,
    options: IndexOptions,
    hasher: SourceHasher,
) -> list[SourceSplit]:
    """Return the splits without the documents that the checkpoint's weights were trained on.

    These are the documents that a new run from those weights would score as its `data.validation`.
    """
    splits = RunSplits(hasher, validation=held_out)
    held_out_set = _DocumentSet(held_out, hasher)
    seen = _seen_in_any_run(checkpoint, splits, held_out_set, config, options)
    return _remove_hashes(held_out, seen, hasher, _NOT_SCORED)


def _adds_source(splits: RunSplits, resume_point: Checkpoint) -> bool:
    """Return whether a resumed run has a training or held-out source that it did not have."""
    fingerprints = {identity["fingerprint"] for identity in resume_point.data}
    if any(split.corpus.fingerprint() not in fingerprints for split in splits.train):
        return True
    return _has_new_held_out(splits.validation + splits.test, resume_point)


def _has_new_held_out(held_out: Sequence[SourceSplit], resume_point: Checkpoint) -> bool:
    """Return whether a resumed run holds out text of a source that it had not held out."""
    recorded = resume_point.held_out or {}
    fingerprints = {identity["fingerprint"] for split in recorded.values() for identity in split}
    return any(split.corpus.fingerprint() not in fingerprints for split in held_out)


def _seen_by_resume_point(
    checkpoint: Checkpoint, splits: RunSplits, held_out_set: _DocumentSet
) -> np.ndarray:
    """Return the hashes of the held-out documents that a resumed run's weights were trained on.

    Only the training sources that can still be found are searched.
    """
    earlier = _earlier_sources(checkpoint, splits)
    reserved = DuplicateRecord.read(checkpoint.folder).reserved
    return difference(held_out_set.intersection(earlier.trained_documents()), reserved)


def _seen_in_any_run(
    checkpoint: Checkpoint,
    splits: RunSplits,
    held_out_set: _DocumentSet,
    config: RunConfig,
    options: IndexOptions,
) -> np.ndarray:
    """Return the hashes of the held-out documents that the checkpoint's weights were trained on.

    The weights may have had another tokenizer, under which the checkpoint's record means nothing.
    """
    hasher = splits.hasher
    held_out = splits.validation + splits.test
    earlier = _earlier_sources(checkpoint, splits)
    record = DuplicateRecord.read(checkpoint.folder)
    recorded_seen = no_hashes()
    reserved = record.reserved
    if earlier.has_same_tokenizer:
        recorded_seen = record.seen  # the sources in which these were found may be gone
    elif len(reserved):  # hash the sources that the checkpoint reserved with this run's tokenizer
        reserved = _DocumentSet(_also_named_by(checkpoint, held_out), hasher).hashes
    seen = difference(held_out_set.intersection(earlier.trained_documents()), reserved)

    retokenizer = Retokenizer(config, options, hasher)
    seen_under_other_tokenizers = retokenizer.seen_by(checkpoint, held_out)
    earlier.log_missing(earlier.located_fingerprints | retokenizer.located_fingerprints)
    return union([recorded_seen, seen, seen_under_other_tokenizers])


def _earlier_sources(checkpoint: Checkpoint, splits: RunSplits) -> EarlierSources:
    """Return the finder of the sources that the checkpoint was trained on, given the open ones."""
    all_splits = splits.train + splits.validation + splits.test
    open_corpora = list(dict.fromkeys(split.corpus for split in all_splits))
    return EarlierSources(checkpoint, splits.hasher, open_corpora)


def _also_named_by(checkpoint: Checkpoint, held_out: Sequence[SourceSplit]) -> list[SourceSplit]:
    """Return the sources of `data.validation` and `data.test` that the checkpoint had there too."""
    locations = {
        location_digest(name, checkpoint.started_in)
        for name, key in named_sources(checkpoint.config)
        if key != "data.blend"
    }
    return [
        split
        for split in held_out
        if split.is_named and location_digest(split.source.name) in locations
    ]


def _separate_validation_and_test(
    validation: list[SourceSplit], test: list[SourceSplit], hasher: SourceHasher
) -> tuple[list[SourceSplit], list[SourceSplit]]:
    """Return (validation, test), with each document that they share removed from one of them.

    Validation chooses the best checkpoint, so it must not share documents with the test. A named
    source stays whole, though. So the shared documents leave the test split if that is not named,
    or else the validation split if that is not named. If both are named, nothing is removed.
    """

    def remove(splits: list[SourceSplit], others: list[SourceSplit]) -> list[SourceSplit]:
        unwanted = _DocumentSet(others, hasher)
        return [
            _without(split, unwanted.key, lambda: unwanted.hashes, hasher, _IN_OTHER_SPLIT)
            for split in splits
        ]

    if not (validation and test):
        return validation, test
    if not test[0].is_named:
        return validation, remove(test, validation)
    if not validation[0].is_named:
        return remove(validation, test), test
    return validation, test


def _remove_hashes(
    splits: list[SourceSplit], hashes: np.ndarray, hasher: SourceHasher, reason: str
) -> list[SourceSplit]:
    """Return the splits without the documents whose hash is in the sorted array `hashes`."""
    if not len(hashes):
        return splits
    key = hashlib.sha256(hashes.tobytes()).hexdigest()
    return [_without(split, key, lambda: hashes, hasher, reason) for split in splits]


def _without(
    split: SourceSplit, unwanted_key: str, unwanted: LazyHashes, hasher: SourceHasher, reason: str
) -> SourceSplit:
    """Return a split without the documents with `unwanted` hashes, and log how many those are.

    `unwanted_key` stands for those hashes in the cache, and `reason` ends the log's line.
    """
    remaining = hasher.hash(split.corpus).without(split.documents, unwanted_key, unwanted)
    removed_count = len(split.documents) - len(remaining)
    if removed_count:
        counts = f"{removed_count:,} of {len(split.documents):,}"
        log.info("%s: %s documents %s", split.corpus.name, counts, reason)
    return split._replace(documents=remaining)


def _hash_splits(splits: Iterable[SourceSplit], hasher: SourceHasher) -> list[HashedDocuments]:
    """Return each split's document numbers, together with the hashes of its whole source."""
    return [HashedDocuments(hasher.hash(split.corpus), split.documents) for split in splits]


def _check_not_emptied(before: RunSplits, after: RunSplits) -> None:
    """Raise `UserError` if removing duplicates emptied a blended source or the validation data."""
    for old, new in zip(before.train, after.train, strict=True):
        if len(old.documents) and not len(new.documents):
            raise UserError(
                f"data.blend: every training document of {new.corpus.name} is also in "
                "data.validation or data.test. Name other text there, or leave this source out."
            )
    had_validation = any(len(split.documents) for split in before.validation)
    has_validation = any(len(split.documents) for split in after.validation)
    if had_validation and not has_validation:
        raise UserError(
            "Every validation document is a duplicate of one that is trained on, in this run or "
            "by its initial weights. Name unseen text in data.validation, or leave out the "
            "source that repeats another."
        )
