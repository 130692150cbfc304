"""Joining indexed datasets end to end, for `megalm data merge`.

A sidecar is the JSON file that records how a dataset was made. Its origin is a digest of the names
of the inputs, and only a command with the same origin may overwrite the dataset. Shards are the
datasets that the jobs of one `megalm preprocess --shard I/N` array make of one input.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from megalm.data.indexed.bin_idx import BLOCK_VALUES, BinIdxReader
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.blocks import DocumentBlock, read_blocks
from megalm.data.indexed.duplicates import HashedBlock
from megalm.data.indexed.hashes import HashSet
from megalm.data.indexed.sidecar import Sidecar, join_adjacent
from megalm.data.indexed.statistics import DatasetStatistics
from megalm.data.preprocessing.cleaning import Cleaning
from megalm.data.preprocessing.joining import Joiner
from megalm.data.preprocessing.overwrite_guard import (
    check_replaceable,
    is_replaceable,
    origin_digest,
)
from megalm.errors import UserError

_MAX_SHARDS_SHOWN = 20
# The options that must be on in all inputs or in none, with their names in messages. The merged
# sidecar records them for all documents, and they change the tokens by which duplicates are found.
_SHARED_OPTIONS = {
    "append_eod": "--append-eod",
    "add_special": "special tokens",
    "sentence_language": "--split-sentences",
    "keep_newlines": "--keep-newlines",
}


def merge_datasets(prefixes: Sequence[Path], output: Path, cleaning: Cleaning) -> DatasetStatistics:
    """Join the datasets at `prefixes` into one at `output`, and return its counts.

    If all inputs have sidecars, the output gets one. If none has, as with Megatron-LM's datasets,
    it gets none. A mix of the two is refused. A killed merge is resumed.
    """
    if output.resolve() in (prefix.resolve() for prefix in prefixes):
        raise UserError(f"{output} is one of the inputs. Choose another --output-prefix.")
    sidecars = _read_sidecars(prefixes)
    _check_made_alike(sidecars)
    _check_shards(sidecars)
    readers = [BinIdxReader(prefix) for prefix in prefixes]
    _check_all_or_none_have_sidecars(prefixes, sidecars)
    chat_template = _shared_chat_template(readers, sidecars)
    cleaning = _with_cleaning_of_shards(cleaning, sidecars)
    ignored_ids = sorted({token for sidecar in sidecars.values() for token in sidecar.framing_ids})

    origin = _merged_origin(prefixes, sidecars)
    # An output without a sidecar records no origin, so a repeated merge is known by its content.
    is_repeat = False
    if not is_replaceable(output, origin):
        is_repeat = _is_already_merged(readers, output, cleaning, ignored_ids)
    if not is_repeat:
        check_replaceable(output, origin)

    dtypes = {reader.dtype for reader in readers}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.int32
    joiner = Joiner(readers, cleaning, ignored_ids)
    with BinIdxWriter(output, dtype, joiner.can_resume) as writer:
        statistics = joiner.run(writer)
        _add_recorded_counts(statistics, list(sidecars.values()), len(prefixes))
        if any(sidecar.counts.get("removed_duplicates") for sidecar in sidecars.values()):
            # A document's count would lack the copies that the inputs had already lost.
            statistics.removed_now = replace(statistics.removed_now, most_repeated=())
        writer.has_conversations = statistics.conversations > 0
        companion_files = {}
        if sidecars:
            inputs = chain.from_iterable(sidecars[prefix].inputs for prefix in prefixes)
            sidecar = replace(
                sidecars[prefixes[0]],
                counts=statistics.counts(),
                shard=None,
                origin=origin,
                inputs=join_adjacent(inputs),
                chat_template=chat_template,
                framing_ids=tuple(ignored_ids),
            )
            companion_files = sidecar.as_companion_file(output)
        elif not is_repeat:
            Sidecar.path(output).unlink(missing_ok=True)  # it would describe an earlier dataset
        writer.commit(companion_files)
    return statistics


def _read_sidecars(prefixes: Sequence[Path]) -> dict[Path, Sidecar]:
    """Return the sidecar of each dataset that has one."""
    sidecars = {}
    for prefix in prefixes:
        sidecar = Sidecar.read(prefix)
        if sidecar is not None:
            sidecars[prefix] = sidecar
    return sidecars


def _with_cleaning_of_shards(cleaning: Cleaning, sidecars: dict[Path, Sidecar]) -> Cleaning:
    """Turn `dedup` on if all inputs are shards that were made with it.

    Each shard's job saw only its own documents, and a single job would have seen all.
    """
    shards = [sidecar.shard or {} for sidecar in sidecars.values()]
    if shards and all(shard.get("cleaning", {}).get("dedup") for shard in shards):
        return replace(cleaning, dedup=True)
    return cleaning


def _add_recorded_counts(
    statistics: DatasetStatistics, sidecars: list[Sidecar], input_count: int
) -> None:
    """Add the counts that only sidecars hold.

    Unknown tokens need a count or an upper bound from every input. Once a merge has removed
    documents, which may have held some of them, their sum is only an upper bound.
    """
    has_removed_tokens = statistics.removed_tokens > 0
    for sidecar in sidecars:
        statistics.add_recorded(sidecar.counts)
    counts = [sidecar.counts["unknown_tokens"] for sidecar in sidecars]
    bounds = [
        sidecar.counts.get("unknown_tokens_at_most", sidecar.counts["unknown_tokens"])
        for sidecar in sidecars
    ]
    if len(bounds) < input_count or None in bounds:
        return
    if None in counts or (has_removed_tokens and any(counts)):
        statistics.unknown_tokens_at_most = sum(bounds)
    else:
        statistics.unknown_tokens = sum(counts)


def _merged_origin(prefixes: Sequence[Path], sidecars: dict[Path, Sidecar]) -> str:
    """Return the origin to record for the merged dataset.

    The shards of one job array keep their shared origin, so that merging them gives the very files
    that a single job would have written. For other inputs it is a digest of their prefixes.
    """
    shard_origins = set()
    for prefix in prefixes:
        sidecar = sidecars.get(prefix)
        if sidecar is None or not sidecar.shard or not sidecar.origin:
            return origin_digest(prefixes)
        shard_origins.add(sidecar.origin)
    return shard_origins.pop() if len(shard_origins) == 1 else origin_digest(prefixes)


def _is_already_merged(
    readers: Sequence[BinIdxReader], output: Path, cleaning: Cleaning, ignored_ids: list[int]
) -> bool:
    """Return whether `output` holds all the readers' documents, or those that `cleaning` keeps."""
    try:
        existing = BinIdxReader(output)
    except UserError:
        return False
    tokens = sum(reader.tokens for reader in readers)
    documents = sum(reader.documents for reader in readers)
    blocks: Iterator[DocumentBlock] = chain.from_iterable(map(read_blocks, readers))
    if cleaning.is_on and existing.documents < documents and existing.tokens <= tokens:
        blocks = _kept_documents(blocks, cleaning, ignored_ids)
    elif existing.documents != documents or existing.tokens != tokens:
        return False
    return _content_digests(blocks) == _content_digests(read_blocks(existing))


def _kept_documents(
    blocks: Iterable[DocumentBlock], cleaning: Cleaning, ignored_ids: list[int]
) -> Iterator[DocumentBlock]:
    """Yield each block without the documents that `cleaning` removes."""
    seen = HashSet()
    for block in blocks:
        hashed = HashedBlock(block.hash(ignored_ids), block.document_lengths)
        yield block.select(cleaning.judge(hashed, seen).is_kept)


def _content_digests(blocks: Iterable[DocumentBlock]) -> list[bytes]:
    """Return digests of the ids, sequences and documents of the blocks, taken end to end."""
    values_hash = hashlib.sha256()
    lengths_hash = hashlib.sha256()
    counts_hash = hashlib.sha256()
    for block in blocks:
        for start in range(0, len(block.values), BLOCK_VALUES):  # a document may have any length
            values = block.values[start : start + BLOCK_VALUES]
            values_hash.update(values.astype(np.int64).data)  # the datasets' dtypes may differ
        lengths_hash.update(block.sequence_lengths.data)
        counts_hash.update(block.sequence_counts.data)
    return [values_hash.digest(), lengths_hash.digest(), counts_hash.digest()]


def _check_all_or_none_have_sidecars(
    prefixes: Sequence[Path], sidecars: dict[Path, Sidecar]
) -> None:
    """Raise `UserError` if some datasets have a sidecar and others do not.

    The merged sidecar would otherwise vouch for a dataset whose tokenizer is unknown.
    """
    without_sidecar = [prefix for prefix in prefixes if prefix not in sidecars]
    if sidecars and without_sidecar:
        raise UserError(
            f"{without_sidecar[0]} cannot be merged with {next(iter(sidecars))}: it records no "
            "tokenizer, and may have been made with another. List them apart in data.blend, which "
            "checks each against the run's tokenizer, or preprocess all with `megalm preprocess`."
        )


def _shared_chat_template(
    readers: Sequence[BinIdxReader], sidecars: dict[Path, Sidecar]
) -> str | None:
    """Return the digest of the chat template that rendered the conversations, if one is recorded.

    Raise `UserError` if there are several, or if the merged loss masks could be wrong.
    """
    with_masks = [reader.prefix for reader in readers if reader.has_conversations]
    without_masks = [reader.prefix for reader in readers if not reader.has_conversations]
    if with_masks and without_masks and not sidecars:
        # Another tool's empty sequences would be taken for the signs of conversations.
        raise UserError(
            f"{with_masks[0]} holds conversations, and {without_masks[0]} has no sidecar to say "
            "how it was made. List them apart in data.blend."
        )
    prefix_by_template = {}
    for reader in readers:
        sidecar = sidecars.get(reader.prefix)
        if sidecar:
            sidecar.check_loss_masks(reader.prefix, reader.has_conversations)
        if sidecar and sidecar.chat_template:
            prefix_by_template[sidecar.chat_template] = reader.prefix
    if len(prefix_by_template) > 1:
        first, second, *_ = prefix_by_template.values()
        raise UserError(f"{first} and {second} were made with different chat templates.")
    return next(iter(prefix_by_template), None)


def _check_made_alike(sidecars: dict[Path, Sidecar]) -> None:
    """Raise `UserError` if the datasets differ in their tokenizer, special tokens or splitting."""
    for first_prefix, second_prefix in pairwise(sidecars):
        first = sidecars[first_prefix]
        second = sidecars[second_prefix]
        difference = second.tokenizer.difference(first.tokenizer)
        if difference:
            raise UserError(
                f"{second_prefix} cannot be merged with {first_prefix}: it was made with "
                f"{difference}."
            )
        for option, shown in _SHARED_OPTIONS.items():
            if bool(first.options.get(option)) != bool(second.options.get(option)):
                raise UserError(
                    f"Of {first_prefix} and {second_prefix}, only one was made with {shown}. "
                    "Preprocess them with the same flags."
                )
    prefix_by_end_id = {
        sidecar.end_id: prefix for prefix, sidecar in sidecars.items() if sidecar.end_id is not None
    }
    if len(prefix_by_end_id) > 1:
        first_prefix, second_prefix, *_ = prefix_by_end_id.values()
        raise UserError(
            f"{first_prefix} and {second_prefix} end their documents with different tokens. "
            "Preprocess them with the same --end-token."
        )


def _check_shards(sidecars: dict[Path, Sidecar]) -> None:
    """Raise `UserError` unless the shards of each input are all there, alike and in order.

    Otherwise the documents of a job that failed would go missing unnoticed.
    """
    shards_by_input: dict[str, dict[Path, dict[str, Any]]] = defaultdict(dict)
    for prefix, sidecar in sidecars.items():
        if sidecar.shard:
            shards_by_input[sidecar.shard["input"]][prefix] = sidecar.shard
    for shards in shards_by_input.values():
        _check_shards_of_one_input(shards)


def _check_shards_of_one_input(shards: dict[Path, dict[str, Any]]) -> None:
    """Raise `UserError` unless one input's shards are all there, made alike and in order.

    `shards` has the `shard` entry of each dataset's sidecar, by the dataset's prefix.
    """
    first_prefix = next(iter(shards))
    count = shards[first_prefix]["count"]
    settings = shards[first_prefix]["settings"]
    cleaning = shards[first_prefix].get("cleaning")
    for prefix, shard in shards.items():
        has_other_flags = shard["settings"] != settings or shard.get("cleaning") != cleaning
        if shard["count"] != count or has_other_flags:
            raise UserError(
                f"{first_prefix} and {prefix} are shards of one input, but differ in their "
                "count, key or flags. Name one set, as with a glob."
            )

    indexes = [shard["index"] for shard in shards.values()]
    missing = sorted(set(range(count)) - set(indexes))
    if missing:
        raise UserError(
            f"Beside {first_prefix}, {len(missing)} of the {count} shards of the same input are "
            f"missing. Run preprocess with --shard I/{count} for I in "
            f"{missing[:_MAX_SHARDS_SHOWN]}."
        )
    if indexes != list(range(count)):
        raise UserError(f"The shards are named in the order {indexes}. Name each once, from 0.")
