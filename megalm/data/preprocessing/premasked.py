"""Converting HDF5 shards of BERT samples that are masked already into indexed datasets.

In the result each sample is a document, without its padding. Two more datasets have a value for
each of its tokens. `PREFIX.targets` has the original id plus 1 where the token is masked, and 0
elsewhere. `PREFIX.types` has the token type.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

import numpy as np

from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.readers.formats import format_from_name
from megalm.data.readers.input_files import InputFile
from megalm.data.readers.splits import detect_splits
from megalm.errors import UserError

FORMAT_VERSION = 1
TARGETS = ".targets"
TYPES = ".types"
_ARRAY_NAMES = ("input_ids", "input_mask", "segment_ids", "masked_lm_positions", "masked_lm_ids")
_SAMPLES_PER_BLOCK = 8192


@dataclass(frozen=True)
class PremaskedShards:
    """A description of the shards that a dataset was made of. The fields' names are stored."""

    training: int  # the number of shards for training
    training_rows: int  # their samples, which come first; the rest are those of held-out shards
    list_length: int  # the most masked positions that a sample's list has room for

    @classmethod
    def read(cls, prefix: Path) -> Self | None:
        """Return the description beside a dataset, or None if it was not made of such shards."""
        file = _description_file(prefix)
        if not file.exists():
            return None
        return cls(**json.loads(file.read_bytes())["shards"])


class _SampleBlock(NamedTuple):
    """Some consecutive samples of a shard, padded to one length."""

    ids: np.ndarray  # [samples, length]
    is_token: np.ndarray  # [samples, length]: false for padding
    token_types: np.ndarray  # [samples, length]
    masked_positions: np.ndarray  # [samples, list length], padded with 0
    masked_ids: np.ndarray  # [samples, list length]: the original ids at those positions


def are_premasked(files: Sequence[InputFile]) -> bool:
    """Return whether any of the files is named as an HDF5 shard."""
    return any(format_from_name(file.path) == "hdf5" for file in files)


def write_premasked(files: Sequence[InputFile], prefix: Path) -> int:
    """Write the shards as datasets at `prefix`, and return the number of samples."""
    training_files, held_out_files = _split_files(files)
    # A file that is in both lists is written once.
    samples_by_file = dict.fromkeys([*training_files, *held_out_files], 0)
    list_length = 0
    with (
        BinIdxWriter(Path(f"{prefix}{TARGETS}"), np.int32) as targets_writer,
        BinIdxWriter(Path(f"{prefix}{TYPES}"), np.uint8) as types_writer,
        BinIdxWriter(prefix, np.int32) as ids_writer,
    ):
        for file in samples_by_file:
            for block in _read_blocks(file):
                targets = _make_targets(block, file, samples_before=samples_by_file[file])
                _append_unpadded(targets_writer, targets, block.is_token)
                _append_unpadded(types_writer, block.token_types, block.is_token)
                _append_unpadded(ids_writer, block.ids, block.is_token)
                samples_by_file[file] += len(block.ids)
                list_length = block.masked_positions.shape[1]

        training_rows = sum(samples_by_file[file] for file in training_files)
        if training_rows == 0:
            raise UserError(f"{training_files[0].name} holds no samples.")
        shards = PremaskedShards(len(training_files), training_rows, list_length)
        description = {"format_version": FORMAT_VERSION, "shards": asdict(shards)}
        _description_file(prefix).write_text(json.dumps(description))
        targets_writer.commit()
        types_writer.commit()
        ids_writer.commit()
    return sum(samples_by_file.values())


def _append_unpadded(writer: BinIdxWriter, values: np.ndarray, is_token: np.ndarray) -> None:
    """Write each row of `values`, [samples, length], as a document without its padding."""
    writer.add_values(values[is_token])
    writer.add_lengths(is_token.sum(axis=1))


def _split_files(files: Sequence[InputFile]) -> tuple[list[InputFile], list[InputFile]]:
    """Return the shards for training and the held-out shards, as their names show.

    If no shard is named for training, those of no clear split are trained on, provided that they
    are all named alike. If every shard is named as held out, they are returned in both lists. Raise
    `UserError` if a name leaves in doubt whether its shard is to be trained on.
    """
    splits = dict(zip(files, detect_splits([file.path for file in files]), strict=True))
    training = [file for file in files if splits[file] == "training"]
    held_out = [file for file in files if splits[file] in ("validation", "test")]
    unclear = [file for file in files if splits[file] not in ("training", "validation", "test")]
    if not unclear:
        return (training if training else held_out), held_out

    # An unclear name shows no split (None) or several. Two are named alike if they show the same
    # splits, and both or neither have `test` anywhere in them, as `wikitest` has.
    namings = {(splits[file], "test" in PurePosixPath(file.path).name.lower()) for file in unclear}
    names_several_splits = any(splits[file] for file in unclear)
    if training or len(namings) > 1 or (held_out and names_several_splits):
        # The message shows the name that is the likeliest to be held out.
        example = max(unclear, key=lambda file: (bool(splits[file]), "test" in file.name.lower()))
        raise UserError(
            f"The name of {example.name} does not tell whether it is to be trained on or held out. "
            "Give each shard one of the words `train`, `validation` and `test`, or move it away."
        )
    return unclear, held_out


def _read_blocks(file: InputFile) -> Iterator[_SampleBlock]:
    """Yield a shard's samples, some thousands at a time. Raise `UserError` if it is malformed."""
    import h5py  # slow to import

    try:
        with file.open() as stream, h5py.File(stream) as shard:
            missing = [name for name in _ARRAY_NAMES if name not in shard]
            if missing:
                raise ValueError(f"it has no {' and no '.join(missing)}")
            _check_shapes([shard[name].shape for name in _ARRAY_NAMES])
            for first in range(0, len(shard["input_ids"]), _SAMPLES_PER_BLOCK):
                rows = slice(first, first + _SAMPLES_PER_BLOCK)
                arrays = {name: shard[name][rows].astype(np.int32) for name in _ARRAY_NAMES}
                yield _SampleBlock(
                    ids=arrays["input_ids"],
                    is_token=arrays["input_mask"] != 0,  # id 0 may be a real token
                    token_types=arrays["segment_ids"],
                    masked_positions=arrays["masked_lm_positions"],
                    masked_ids=arrays["masked_lm_ids"],
                )
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{file.name} is not a shard of pre-masked samples ({error}).") from None


def _check_shapes(shapes: list[Any]) -> None:
    """Raise `ValueError` unless a shard's arrays, in the order of `_ARRAY_NAMES`, fit together."""
    token_shape = shapes[0]
    list_shape = shapes[-1]
    expected = [token_shape, token_shape, token_shape, list_shape, list_shape]
    if shapes != expected or token_shape[:1] != list_shape[:1] or len(token_shape) != 2:
        raise ValueError(f"the shapes of its arrays do not fit: {shapes}")


def _make_targets(block: _SampleBlock, file: InputFile, samples_before: int) -> np.ndarray:
    """Return [samples, length]: the original id plus 1 at each masked position, and else 0.

    Raise `UserError` for a malformed sample. `file` and `samples_before` are for that message.
    """
    # A sample's list of masked positions ends at its first 0. The next arrays are [masked tokens].
    is_listed = np.logical_and.accumulate(block.masked_positions != 0, axis=1)
    samples, slots = is_listed.nonzero()
    positions = block.masked_positions[samples, slots]
    original_ids = block.masked_ids[samples, slots]

    lengths = block.is_token.sum(axis=1)
    is_before_end = np.arange(block.is_token.shape[1]) < lengths[:, None]
    has_inner_padding = (block.is_token != is_before_end).any(axis=1)
    is_bad_sample = (lengths == 0) | has_inner_padding
    is_bad_entry = (positions < 0) | (positions >= lengths[samples]) | (original_ids < 0)
    is_bad_sample[samples[is_bad_entry]] = True
    if is_bad_sample.any():
        raise UserError(
            f"{file.name}, sample {samples_before + is_bad_sample.argmax() + 1}: its tokens must "
            "come before its padding, and its masked positions must lie among them."
        )

    targets = np.zeros(block.is_token.shape, np.int32)
    targets[samples, positions] = original_ids + 1
    return targets


def _description_file(prefix: Path) -> Path:
    return Path(f"{prefix}.premasked.json")
