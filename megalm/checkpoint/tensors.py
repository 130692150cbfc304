"""Saving and loading a checkpoint's tensors, in Megatron's distributed format.

A checkpoint holds the fp32 weights and the optimizer's moments as unsharded tensors, under keys
such as `weights.decoder.layers.0.mlp.linear_fc1.weight`. Each rank reads and writes only its share
of them, so any layout can load what any other saved. Megatron's own optimizer formats either gather
the whole state on one rank or fix the tensor and pipeline sizes.

The distributed optimizer gives a rank a flat range of each parameter, a `Slice`. The format stores
rectangular blocks, so each slice is cut into `Rectangle`s.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing import core as mcore
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistLoadShardedStrategy,
    mcore_to_pyt_state_dict,
)
from torch import Tensor
from torch.distributed import ProcessGroup

from megalm.errors import UserError
from megalm.nn import Model
from megalm.nn.router import find_routers
from megalm.parallel.groups import single_rank
from megalm.parallel.shards import Shard, model_shards
from megalm.runtime.coordinator import Coordinator

WEIGHTS = "weights"  # the name of the fp32 weights, beside those of the optimizer's moments
_READ_ERRORS = (CheckpointingException, OSError, UnpicklingError, EOFError, AttributeError)
# Tensors are read in groups, as each read parses the whole index, which is large for many ranks.
_ELEMENTS_AT_ONCE = 2**28


@dataclass(frozen=True)
class Slice:
    """A rank's share of one parameter in the distributed optimizer: a flat range of it."""

    start: int  # the index of its first element in the flattened parameter
    tensors: Mapping[str, Tensor]  # `WEIGHTS` and each moment, all flat and of one length


@dataclass(frozen=True)
class Rectangle:
    """Consecutive elements of a `Slice` that form a rectangular block of the unsharded tensor."""

    start: int  # the index of its first element in the slice
    shape: tuple[int, ...]
    offset: tuple[int, ...]  # the index of its first element in the unsharded tensor

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def in_slice(self, flat: Tensor) -> Tensor:
        """Return a view of this block in one of the slice's flat tensors."""
        return flat.narrow(0, self.start, self.size).view(self.shape)

    def in_whole(self, whole: Tensor) -> Tensor:
        """Return a view of this block in the unsharded tensor."""
        sides = zip(self.offset, self.shape, strict=True)
        return whole[tuple(slice(first, first + length) for first, length in sides)]


Slices = Mapping[torch.nn.Parameter, Slice]
Snapshot = dict[str, list[Any]]  # a rank's blocks of each tensor as `ShardedTensor`s, by its key


def take_snapshot(models: Sequence[Model], slices: Slices) -> Snapshot:
    """Copy this rank's share of the state to host memory, so that training can go on."""
    copies: Snapshot = {}
    for tensor in _sharded_state(models, slices):
        if not tensor.replica_id:  # of identical replicas, only the first is saved
            data = tensor.data.detach().to("cpu", copy=True)
            copies.setdefault(tensor.key, []).append(replace(tensor, data=data))
    return copies


def write_snapshot(
    state: Snapshot, folder: Path, coordinator: Coordinator, group: ProcessGroup | None
) -> None:
    """Write all ranks' snapshots into `folder`. Each rank must call this with its own `state`.

    This repeats the steps of Megatron's `dist_checkpointing.save`, but over `group`: that function
    can only use the process group that training is using at the same time. `group` is None in a job
    of one process. Raise `OSError` if any rank fails to write.
    """
    if coordinator.rank == 0:  # Megatron's own loader expects this entry
        common = ShardedObject("common_state", {}, (1,), (0,))
        state = state | {common.unique_key: [common]}
    writer = CauseRaisingWriter(folder, per_thread_copy_ahead=0)  # 0 makes no CUDA calls
    try:
        dcp.save(
            mcore_to_pyt_state_dict(state),
            storage_writer=writer,
            planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=group,
            no_dist=group is None,
        )
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"Rank {rank}: {cause}") from None
    coordinator.run_on_rank0(lambda: write_format_file(folder))


def write_format_file(folder: Path) -> None:
    """Write the file by which Megatron knows the folder's format and its version."""
    mcore.save_config(mcore.CheckpointingConfig("torch_dist", 1), str(folder))


class CauseRaisingWriter(dcp.FileSystemWriter):
    """A writer that raises the cause of a failure, such as a full disk.

    `torch.save` hides that cause behind a `RuntimeError` of its own.
    """

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            cause = error.__context__ or error
            raise cause from None


def load_state(models: Sequence[Model], slices: Slices, folder: Path) -> None:
    """Load the weights and moments into the optimizer's slices, to resume a run.

    The routers of a mixture of experts also get their experts' last load. The optimizer must then
    copy the weights to the models.
    """
    _load_sharded(_sharded_state(models, slices), folder)


def load_weights(
    model: Model, folder: Path, is_wanted: Callable[[str], bool] | None = None
) -> None:
    """Load the weights into this rank's parameters. `is_wanted` selects tensors by their keys."""
    tensors = [
        _sharded_tensor(WEIGHTS, shard, shard.data, shard.offset)
        for shard in model_shards(model)
        if is_wanted is None or is_wanted(shard.key)
    ]
    _load_sharded(tensors, folder)


def read_weights(keys: Iterable[str], folder: Path) -> Iterator[Tensor]:
    """Yield the unsharded weight of each key, read by this process without the other ranks."""
    names = [f"{WEIGHTS}.{key}" for key in keys]
    with reporting_read_errors(folder):
        shapes = _stored_shapes(names, folder)
    for group in _group_by_size(names, shapes):
        tensors = {name: torch.empty(shapes[name]) for name in group}
        with single_rank():
            _load_sharded(
                [ShardedTensor.from_rank_offsets(name, data) for name, data in tensors.items()],
                folder,
            )
        yield from tensors.values()


def _group_by_size(names: list[str], shapes: dict[str, torch.Size]) -> Iterator[list[str]]:
    """Yield the names in groups of at most `_ELEMENTS_AT_ONCE` elements, or of one tensor."""
    group: list[str] = []
    elements = 0
    for name in names:
        if group and elements + shapes[name].numel() > _ELEMENTS_AT_ONCE:
            yield group
            group = []
            elements = 0
        group.append(name)
        elements += shapes[name].numel()
    if group:
        yield group


def _load_sharded(tensors: Iterable[ShardedTensor], folder: Path) -> None:
    """Fill the tensors in place from the checkpoint. Raise `UserError` if one does not fit.

    `dist_checkpointing.load` is avoided because it also unpickles stored objects, which can run
    code. Its load strategy reads the index and the tensors through restricted unpicklers. That is
    safe once `_stored_shapes` has shown that the index calls none of these tensors an object.
    """
    # Megatron finds a tensor by its `key` attribute, so the dictionary's keys only have to differ.
    state_dict = {str(number): tensor for number, tensor in enumerate(tensors)}
    # The warnings are torch's, about Megatron's use of it.
    with reporting_read_errors(folder), warnings.catch_warnings(action="ignore"):
        shapes = _stored_shapes([tensor.key for tensor in state_dict.values()], folder)
        for tensor in state_dict.values():
            shape = tuple(shapes[tensor.key])
            if shape != tensor.global_shape:
                raise UserError(
                    f"{folder.parent} does not fit this model: its {tensor.key} has the shape "
                    f"{shape}, and the model's {tensor.global_shape}. Restore the settings that "
                    "change that. data.seq_length is one, unless model.max_positions is set."
                )
        TorchDistLoadShardedStrategy().load(state_dict, folder)


def _stored_shapes(keys: Iterable[str], folder: Path) -> dict[str, torch.Size]:
    """Return each key's shape from the checkpoint's index. Raise if one is not a tensor there."""
    index = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    shapes = {}
    for key in keys:
        entry = index.get(key)
        if type(entry) is not dcp.TensorStorageMetadata:
            raise CheckpointingException(f"it has no tensor {key}")
        shapes[key] = entry.size
    return shapes


@contextmanager
def reporting_read_errors(folder: Path) -> Iterator[None]:
    """Turn the errors of reading the tensors into a `UserError` that names the folder."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
    except _READ_ERRORS as error:
        cause = error
    else:
        return
    raise UserError(
        f"Cannot load {folder}: it is damaged, or not of this model ({str(cause)[:200]})."
    ) from None


def _sharded_state(models: Sequence[Model], slices: Slices) -> Iterator[ShardedTensor]:
    """Yield views of all state that this rank saves and loads, as `ShardedTensor`s."""
    for model in models:
        for shard in model_shards(model):
            optimizer_slice = slices.get(shard.parameter)
            if optimizer_slice is None:
                continue
            for rectangle in rectangles_in_slice(shard, optimizer_slice):
                for kind, flat in optimizer_slice.tensors.items():
                    yield _sharded_tensor(kind, shard, rectangle.in_slice(flat), rectangle.offset)
    # The next step's load-balancing loss needs the experts' load in the last step.
    for router in find_routers(models):
        key = f"expert_load.{router.layer_index}"
        replica = models[0].pg_collection.tp_dp_cp.rank()
        yield ShardedTensor.from_rank_offsets(key, router.load, replica_id=replica)


def rectangles_in_slice(shard: Shard, optimizer_slice: Slice) -> Iterator[Rectangle]:
    """Yield the elements of a shard that lie in a slice of its parameter, as rectangles.

    A parameter may hold several shards, such as the gate and the value rows of a gated MLP.
    """
    width = math.prod(shard.parameter.shape[1:])  # 1 for a vector
    # These are indices into the flattened parameter.
    shard_start = shard.rows.start * width
    shard_end = shard.rows.stop * width
    slice_end = optimizer_slice.start + len(optimizer_slice.tensors[WEIGHTS])
    start = max(optimizer_slice.start, shard_start)
    end = min(slice_end, shard_end)
    for first, shape in split_into_rectangles(start, end, width):
        row_and_column = divmod(first - shard_start, width)
        # A vector's offset has one dimension, so `zip` drops the column.
        offset = tuple(a + b for a, b in zip(shard.offset, row_and_column, strict=False))
        yield Rectangle(first - optimizer_slice.start, shape[: len(offset)], offset)


def split_into_rectangles(
    start: int, end: int, width: int
) -> Iterator[tuple[int, tuple[int, int]]]:
    """Cut a flat range of a matrix into rectangles, and yield the first index and shape of each.

    There are at most three: the end of a row, some full rows, and the beginning of a row.
    """
    while start < end:
        column = start % width
        if column == 0 and end - start >= width:
            shape = ((end - start) // width, width)
        else:
            shape = (1, min(end - start, width - column))
        yield start, shape
        start += math.prod(shape)


def _sharded_tensor(
    kind: str, shard: Shard, data: Tensor, offset: tuple[int, ...]
) -> ShardedTensor:
    """Describe `data` to Megatron as the block at `offset` in the shard's unsharded tensor.

    `kind` is `WEIGHTS` or the name of a moment.
    """
    return ShardedTensor(
        key=f"{kind}.{shard.key}",
        data=data,
        dtype=data.dtype,
        local_shape=tuple(data.shape),
        global_shape=shard.whole_shape,
        global_offset=offset,
        axis_fragmentations=None,  # it may be any rectangle, and not only a cell of a grid
        replica_id=int(shard.is_copy),
    )
