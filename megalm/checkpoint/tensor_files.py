"""Whole tensors in plain files: safetensors, or torch's pickles, of which no code is run."""

import json
import math
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from megalm import hub
from megalm.errors import UserError
from megalm.family.adapter import Shapes

INDEX = "model.safetensors.index.json"
_FP32 = 4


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
    folder: Path, shapes: Shapes, values: Iterable[Tensor], shard_bytes: float = math.inf
) -> None:
    """As fp32 safetensors. `values` follow `shapes`, each whole or in runs of rows.

    The library's writer needs a whole file's tensors in memory. This one needs only one value.
    """
    sizes = {name: _FP32 * math.prod(shape) for name, shape in shapes.items()}
    shards, values = _shards(sizes, shard_bytes), iter(values)
    file_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file_of |= dict.fromkeys(names, name := f"model{part}.safetensors")
        with (folder / name).open("wb") as file:
            file.write(_header({name: shapes[name] for name in names}, sizes))
            left = sum(sizes[name] for name in names)
            while left > 0:
                left -= file.write(next(values).float().contiguous().numpy().data)
            assert left == 0
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
        (folder / INDEX).write_text(json.dumps(index, indent=1))


def _shards(sizes: Mapping[str, int], most: float) -> list[list[str]]:
    shards: list[list[str]] = []
    used = 0
    for name, size in sizes.items():
        if not shards or used + size > most:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    return shards


def _header(shapes: Shapes, sizes: Mapping[str, int]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [start, start + sizes[name]],
        }
        start += sizes[name]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
