"""Whole tensors in plain files: safetensors, or torch's pickles, of which no code is run."""

import json
import math
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from megalm import hub
from megalm.errors import UserError
from megalm.family.adapter import Shapes

INDEX = "model.safetensors.index.json"


def tensor_files(folder: Path) -> list[Path]:
    if not (files := hub.weight_files(folder)):
        raise UserError(
            f"{folder} has a config, but no .safetensors, pytorch_model.bin or consolidated.pth."
        )
    if missing := next((file for file in files if not file.is_file()), None):
        raise UserError(f"{missing} is missing, and holds weights of the model. Copy it again.")
    return files


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Memory-mapped, so that a rank reads only what it uses."""
    tensors: dict[str, Tensor] = {}
    origins: dict[str, str] = {}
    for file in tensor_files(folder):
        for name, tensor in _read_file(file).items():
            if name in tensors and not torch.equal(tensor, tensors[name]):
                raise UserError(
                    f"{folder} has two values of {name}, in {origins[name]} and in {file.name}. "
                    "Move away the files that are not of this model."
                )
            tensors[name], origins[name] = tensor, file.name
    return tensors


def _read_file(file: Path) -> dict[str, Tensor]:
    if file.stat().st_size < 1024 and b"git-lfs" in file.read_bytes():
        raise UserError(f"{file} is only a pointer to the weights. Run `git lfs pull` there.")
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        saved = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return dict(saved.get("model", saved))
    except pickle.UnpicklingError:
        why = "holds more than tensors, and loading the rest would run its code"
        if not zipfile.is_zipfile(file):  # torch 2.16 no longer reads these safely
            why = "is not in the format of torch 1.6 or later, and cannot be read safely"
        raise UserError(f"{file} {why}. Save the weights alone, as safetensors.") from None
    except Exception as error:  # the unpickler raises whatever a foreign byte leads to
        raise UserError(f"Cannot read the weights in {file}: {error}") from None


def write_tensors(
    folder: Path,
    shapes: Shapes,
    values: Iterable[Tensor],
    shard_bytes: float = math.inf,
    dtype: torch.dtype = torch.float32,
) -> None:
    """As safetensors, a shard at a time. `values` follow `shapes`, or runs of their rows."""
    values, sizes = (
        iter(values),
        {name: dtype.itemsize * math.prod(shape) for name, shape in shapes.items()},
    )
    most = max(int(min(shard_bytes, 2**62)), 1)
    plan = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=lambda size: min(size, most),  # or it is moved ahead of the others
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=most,
    )
    for file, names in plan.filename_to_tensors.items():
        tensors = {name: torch.empty(shapes[name], dtype=dtype) for name in names}
        for left in tensors.values():
            while len(left):
                rows = next(values)
                left[: len(rows)], left = rows, left[len(rows) :]
        _save(tensors, folder / file)
        tensors.clear()
    if plan.is_sharded:
        index = {"metadata": {"total_size": sum(sizes.values())}}
        (folder / INDEX).write_text(json.dumps(index | {"weight_map": plan.tensor_to_filename}))


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # the library's file would be for its owner alone
    try:
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    file.chmod(mode)
