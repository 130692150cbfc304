"""Reading Megatron-Core's distributed checkpoints, in the `torch_dist` and `zarr` formats.

Both store each unsharded tensor as rectangular blocks. Megatron's own loader is not used, since it
unpickles stored objects, and parses the whole index again for each read.
"""

import io
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalm import hub
from megalm.errors import UserError
from megalm.pretrained.megatron.pickles import StandIn, load_index, load_torch_file
from megalm.pretrained.megatron.stored_tensors import (
    LAYER_KEY,
    StoredTensor,
    StoredTensors,
    add_tensor,
    is_weight,
    megalm_key,
    reporting_read_errors,
)

_INDEX_FILE = ".metadata"
_LAYERS_PREFIX = "decoder.layers."
_COMMON_STATE = "common_state/shard_0_1"
# The formats `torch_dcp` and `fsdp_dtensor` list these in the index, and `torch_dist` does not.
_PLAIN_DCP_ENTRIES = ("args", "checkpoint_version")
_ZARR_DTYPES = {"<f4": torch.float32, "<f2": torch.float16, "bfloat16": torch.bfloat16}


class _Block(NamedTuple):
    """A rectangular block of a tensor, as one rank saved it."""

    offset: tuple[int, ...]  # the index of its first element in the unsharded tensor
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class _BlockedTensor(NamedTuple):
    """An unsharded tensor under its name in the checkpoint, and the blocks that it consists of."""

    name: str
    shape: tuple[int, ...]
    blocks: list[_Block]


def read_distributed(folder: Path) -> tuple[StoredTensors, dict[str, Any]]:
    """Return the weights, and the state that all ranks had in common, such as `args`."""
    with reporting_read_errors(folder):
        zarr_headers = [] if (folder / _INDEX_FILE).exists() else sorted(folder.glob("*/.zarray"))
        if zarr_headers:
            arrays = [header.parent for header in zarr_headers]
            blocked_tensors = [_list_zarr_array(array) for array in arrays if is_weight(array.name)]
            common_state: Any = {}
        else:
            blocked_tensors, common_state = _list_torch_dist(folder)
        if (folder / "common.pt").exists():
            common_state = load_torch_file(folder / "common.pt")

        tensors: StoredTensors = {}
        for blocked in blocked_tensors:
            for key, tensor in _unstack_layers(folder, blocked):
                add_tensor(tensors, key, tensor)
        return tensors, dict(common_state)


def _unstack_layers(folder: Path, blocked: _BlockedTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Yield the tensor as (megalm's key, tensor), or one such pair for each layer of a stack.

    If all layers are alike, Megatron saves each of their parameters as one stack, [layers, ...].
    Raise `ValueError` if some of the tensor's blocks are missing.
    """
    name, shape, blocks = blocked
    if sum(math.prod(block.shape) for block in blocks) != math.prod(shape):
        raise ValueError(f"parts of {name} are missing")
    key = megalm_key(name)
    is_stacked = key.startswith(_LAYERS_PREFIX) and not LAYER_KEY.fullmatch(key)
    if not is_stacked:
        yield key, StoredTensor(name, shape, partial(_assemble, folder, shape, blocks))
        return
    for layer in range(shape[0]):
        layer_blocks = []
        for block in blocks:
            index = layer - block.offset[0]
            if 0 <= index < block.shape[0]:
                read = partial(_read_one_layer, block, index)
                layer_blocks.append(_Block(block.offset[1:], block.shape[1:], read))
        tensor = StoredTensor(name, shape[1:], partial(_assemble, folder, shape[1:], layer_blocks))
        yield key.replace(_LAYERS_PREFIX, f"{_LAYERS_PREFIX}{layer}."), tensor


def _read_one_layer(block: _Block, index: int) -> Tensor:
    return block.read()[index]


def _assemble(folder: Path, shape: tuple[int, ...], blocks: list[_Block]) -> Tensor:
    """Read the blocks, and return the fp32 tensor that they form."""
    whole = torch.zeros(shape)
    with reporting_read_errors(folder):
        for block in blocks:
            sides = zip(block.offset, block.shape, strict=True)
            region = tuple(slice(first, first + length) for first, length in sides)
            whole[region] = block.read().reshape(block.shape)
    return whole


def _list_torch_dist(folder: Path) -> tuple[list[_BlockedTensor], Any]:
    """Return the weights in a `torch_dist` folder, and the state that all ranks had in common.

    That state is {} if the folder's index does not list it. The index is torch's `Metadata`, whose
    `storage_data` gives each block's file and byte range. Raise `UserError` for Megatron-LM's other
    formats that have such an index.
    """
    index = load_index(folder / _INDEX_FILE)
    if any(name in index.state_dict_metadata for name in _PLAIN_DCP_ENTRIES):
        raise UserError(
            f"{folder} is in the format torch_dcp or fsdp_dtensor, which megalm does not read. "
            "Name a checkpoint that was saved with --ckpt-format torch_dist or torch."
        )
    byte_ranges = {}
    for block_id, byte_range in index.storage_data.items():
        offset = getattr(block_id, "offset", None) or ()  # an object that is no tensor has none
        byte_ranges[block_id.fqn, tuple(offset)] = byte_range

    blocked_tensors = []
    for name, entry in index.state_dict_metadata.items():
        if not is_weight(name) or not hasattr(entry, "chunks"):
            continue
        blocks = []
        for chunk in entry.chunks:
            offset = tuple(chunk.offsets)
            shape = tuple(chunk.sizes)
            byte_range = byte_ranges[name, offset]
            _checked_file(folder, byte_range)  # finds a truncated file before anything is loaded
            read = partial(_read_torch_block, folder, byte_range, shape)
            blocks.append(_Block(offset, shape, read))
        blocked_tensors.append(_BlockedTensor(name, tuple(entry.size), blocks))

    common_state = {}
    common_range = byte_ranges.get((_COMMON_STATE, ()))
    if common_range:
        (common_state,) = load_torch_file(_read_bytes(folder, common_range))
    return blocked_tensors, common_state


def _checked_file(folder: Path, byte_range: Any) -> Path:
    """Return the file of a byte range, torch's `_StorageInfo`. Raise if the file is too short."""
    path = byte_range.relative_path
    if isinstance(path, StandIn):  # it was pickled as a `Path`
        path = Path(*path.arguments)
    file = folder / Path(path).name  # the index cannot name a file outside the folder
    if file.stat().st_size < byte_range.offset + byte_range.length:
        raise ValueError(f"{file.name} is cut short")
    return file


def _read_bytes(folder: Path, byte_range: Any) -> io.BytesIO:
    with _checked_file(folder, byte_range).open("rb") as stream:
        stream.seek(byte_range.offset)
        return io.BytesIO(stream.read(byte_range.length))


def _read_torch_block(folder: Path, byte_range: Any, shape: tuple[int, ...]) -> Tensor:
    return torch.load(_read_bytes(folder, byte_range), "cpu", weights_only=True).reshape(shape)


def _list_zarr_array(array: Path) -> _BlockedTensor:
    """Return the tensor in a zarr array's folder.

    Megatron writes each rank's block as one uncompressed file, named after its cell in the grid of
    blocks, so the zarr library is not needed.
    """
    header = hub.read_json(array / ".zarray")
    dtype = _ZARR_DTYPES.get(header["dtype"])
    shape = tuple(header["shape"])
    block_shape = tuple(header["chunks"])
    if not dtype or header.get("compressor") or header.get("filters") or header["order"] != "C":
        raise ValueError(f"{array.name} is no plain zarr array of floats")

    separator = header.get("dimension_separator", ".")
    grid = [range(total // length) for total, length in zip(shape, block_shape, strict=True)]
    blocks = []
    for cell in itertools.product(*grid):
        file = array / separator.join(map(str, cell))
        if file.stat().st_size != math.prod(block_shape) * dtype.itemsize:
            raise ValueError(f"{array.name}/{file.name} is cut short")
        offset = tuple(index * length for index, length in zip(cell, block_shape, strict=True))
        read = partial(_read_zarr_block, file, dtype, block_shape)
        blocks.append(_Block(offset, block_shape, read))
    return _BlockedTensor(array.name, shape, blocks)


def _read_zarr_block(file: Path, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(bytearray(file.read_bytes()), dtype=dtype).view(shape)
