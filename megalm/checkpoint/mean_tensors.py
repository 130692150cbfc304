"""Writing the mean of several checkpoints' weights, with one tensor in memory at a time."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import WriteItem

from megalm.checkpoint.tensors import (
    WEIGHTS,
    CauseRaisingWriter,
    reporting_read_errors,
    write_format_file,
)
from megalm.errors import UserError


class _WeightsReader(dcp.FileSystemReader):
    """A reader of one checkpoint's weights. It parses the index, which can be large, only once."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder

    @cached_property
    def _index(self) -> Metadata:
        with reporting_read_errors(self.folder):
            return super().read_metadata()

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index

    def shapes(self) -> dict[str, torch.Size]:
        """Return each weight's shape. A stored object is no weight, and so is never unpickled."""
        return {
            key: entry.size
            for key, entry in self._index.state_dict_metadata.items()
            if key.startswith(f"{WEIGHTS}.") and type(entry) is dcp.TensorStorageMetadata
        }

    def read_into(self, key: str, tensor: Tensor) -> None:
        """Fill `tensor` with the unsharded weight of that key."""
        with reporting_read_errors(self.folder):
            dcp.load({key: tensor}, storage_reader=self, no_dist=True)


class _MeanPlanner(dcp.DefaultSavePlanner):
    """A planner that computes each tensor only when the writer asks for it."""

    def __init__(self, readers: Sequence[_WeightsReader]) -> None:
        super().__init__(flatten_state_dict=False)
        self._readers = readers

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        key = write_item.index.fqn
        weight = torch.empty(self.state_dict[key].shape)
        total = torch.zeros_like(weight, dtype=torch.float64)
        for reader in self._readers:
            reader.read_into(key, weight)
            total += weight
        return weight.copy_(total.div_(len(self._readers)))


def weight_similarity(first: Path, second: Path) -> float:
    """Return the cosine between the first attention matrices in two `tensors` folders.

    It is near 0 for models that were trained apart. Raise `UserError` as `write_mean_weights` does.
    """
    readers = [_WeightsReader(first), _WeightsReader(second)]
    shapes = _common_shapes(readers)
    key = min(key for key in shapes if key.endswith("linear_qkv.weight"))
    matrices = []
    for reader in readers:
        matrix = torch.empty(shapes[key])
        with catch_warnings(action="ignore"):  # torch remarks that there is no process group
            reader.read_into(key, matrix)
        matrices.append(matrix.flatten())
    return torch.cosine_similarity(matrices[0], matrices[1], dim=0).item()


def write_mean_weights(sources: Sequence[Path], folder: Path) -> None:
    """Write into `folder` the mean of the weights in these `tensors` folders, and no other state.

    Raise `UserError` if their shapes differ or one cannot be read, and `OSError` if writing fails.
    """
    readers = [_WeightsReader(source) for source in sources]
    shapes = _common_shapes(readers)
    placeholders = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    # The writer holds all tensors of a file until that file is complete.
    writer = CauseRaisingWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    try:
        with catch_warnings(action="ignore"):  # torch remarks that there is no process group
            dcp.save(
                placeholders, storage_writer=writer, planner=_MeanPlanner(readers), no_dist=True
            )
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from None
    write_format_file(folder)


def _common_shapes(readers: Sequence[_WeightsReader]) -> dict[str, torch.Size]:
    """Return each weight's shape. Raise `UserError` unless all checkpoints have the same."""
    *others, last = readers
    shapes = last.shapes()
    for reader in others:
        if reader.shapes() != shapes:
            raise UserError(
                f"{reader.folder.parent} and {last.folder.parent} have tensors of other shapes, so "
                "they have no mean."
            )
    return shapes
