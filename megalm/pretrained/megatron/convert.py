"""Converting the tensors of a Megatron checkpoint to those of megalm's model."""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from megalm.config import StackConfig
from megalm.errors import UserError
from megalm.family.adapter import WORD_EMBEDDINGS, Shapes
from megalm.family.spec import StackSpec, get_spec
from megalm.nn.stack import VOCABULARY_KEYS
from megalm.pretrained.megatron.settings import RecordedSettings
from megalm.pretrained.megatron.stored_tensors import StoredTensor, StoredTensors
from megalm.pretrained.weights import TensorReader

_OUTPUT_LAYER = "output_layer.weight"
_VALUE_SUFFIX = "_v"  # after the key of `linear_fc1`: the value half of a gated MLP, saved apart
_MAX_PROBLEMS_SHOWN = 4
_MAX_SHARE_NOT_POSITIVE = 0.1  # of the norms' weights, if they are not zero-centered


def converting_reader(
    tensors: StoredTensors, model: StackConfig, recorded: RecordedSettings, folder: Path
) -> TensorReader:
    """Return a function that reads the tensor of a checkpoint key, in fp32 and megalm's form.

    That form has no rows beyond the model's vocabulary, RoPE's channels in two halves, and norm
    weights that are not zero-centered. Raise `UserError` at once unless the checkpoint has exactly
    the tensors of `model`, or if its norms look zero-centered and nothing says whether they are.
    """
    tensors = _join_gates_and_values(tensors)
    if model.tie_embeddings and _OUTPUT_LAYER in tensors:
        _check_output_layer_is_tied(tensors, recorded, folder)
        del tensors[_OUTPUT_LAYER]
    _check_shapes(tensors, _expected_shapes(model), folder)
    if recorded.zero_centered is None:
        _check_norms_are_not_zero_centered(tensors, folder)

    @lru_cache(maxsize=1)  # the gate and value shards of one tensor are read one after the other
    def read_tensor(key: str) -> Tensor:
        tensor = tensors[key].read().float()
        if key in VOCABULARY_KEYS:
            return tensor[: model.vocabulary]
        if recorded.interleaved:
            tensor = _deinterleave_rope(key, tensor, model)
        if recorded.zero_centered and _is_norm_weight(key):
            tensor = tensor + 1
        return tensor

    return read_tensor


def _expected_shapes(model: StackConfig) -> Shapes:
    """Return the shape of each of the model's unsharded tensors, by checkpoint key."""
    spec = get_spec(model)
    assert isinstance(spec, StackSpec)
    shapes = spec.end_shapes()
    for index in range(model.layers):
        layer = f"decoder.layers.{index}"
        if index > 0 or not model.skip_first_norm:
            shapes |= spec.norm_shapes(f"{layer}.input_layernorm")
        shapes |= spec.norm_shapes(f"{layer}.pre_mlp_layernorm")
        if model.qk_norm:
            shapes |= spec.norm_shapes(f"{layer}.self_attention.q_layernorm", model.head_size)
            shapes |= spec.norm_shapes(f"{layer}.self_attention.k_layernorm", model.head_size)
        for name, matrix in model.matrices.items():
            shapes[f"{layer}.{name}.weight"] = (sum(matrix.outputs), matrix.inputs)
            if matrix.has_bias:
                shapes[f"{layer}.{name}.bias"] = (sum(matrix.outputs),)
    return shapes


def _join_gates_and_values(tensors: StoredTensors) -> StoredTensors:
    """Return the tensors with each gate and value that were saved apart as one `linear_fc1`."""

    def join(gate: StoredTensor, value: StoredTensor) -> StoredTensor:
        shape = (gate.shape[0] + value.shape[0], *gate.shape[1:])
        return StoredTensor(gate.name, shape, lambda: torch.cat([gate.read(), value.read()]))

    joined = dict(tensors)
    for key, tensor in tensors.items():
        value_key = key + _VALUE_SUFFIX
        if value_key in tensors:
            joined[key] = join(tensor, tensors[value_key])
            del joined[value_key]
    return joined


def _check_output_layer_is_tied(
    tensors: StoredTensors, recorded: RecordedSettings, folder: Path
) -> None:
    """Raise `UserError` unless the stored output layer is a copy of the embeddings.

    The tensors are not compared if the checkpoint records that they were tied.
    """
    if recorded.settings.get("tie_embeddings"):
        return
    if not torch.equal(tensors[_OUTPUT_LAYER].read(), tensors[WORD_EMBEDDINGS].read()):
        raise UserError(
            f"{folder} has an {_OUTPUT_LAYER} of its own. Set model.tie_embeddings=false."
        )


def _check_shapes(tensors: StoredTensors, expected: Shapes, folder: Path) -> None:
    """Raise `UserError` for missing, surplus and misshapen tensors. Vocabulary padding is fine."""
    problems = []
    for key, tensor in tensors.items():
        wanted = expected.get(key)
        if not wanted:
            renamed = "" if key == tensor.name else f", as {key},"
            problems.append(f"{tensor.name}{renamed} has no place in the model")
            continue
        shape = tensor.shape
        if key in VOCABULARY_KEYS:
            shape = (min(shape[0], wanted[0]), *shape[1:])
        if shape != wanted:
            problems.append(f"{tensor.name} is {list(tensor.shape)} and should be {list(wanted)}")
    problems += [f"{key} is missing" for key in expected if key not in tensors]
    problems = list(dict.fromkeys(problems))  # stacked layers share one name
    if problems:
        listed = "; ".join(problems[:_MAX_PROBLEMS_SHOWN])
        if len(problems) > _MAX_PROBLEMS_SHOWN:
            listed += f", and {len(problems) - _MAX_PROBLEMS_SHOWN} more"
        raise UserError(
            f"The weights in {folder} do not fit the model: {listed}. Give the settings that it "
            "was trained with."
        )


def _is_norm_weight(key: str) -> bool:
    return key.endswith("norm.weight")


def _check_norms_are_not_zero_centered(tensors: StoredTensors, folder: Path) -> None:
    """Raise `UserError` if the norms' weights look zero-centered, as in `x * (1 + weight)`.

    Weights that began at 1 seldom cross 0, while those that began at 0 lie on both sides of it.
    """
    weights = [tensor.read().float() for key, tensor in tensors.items() if _is_norm_weight(key)]
    share = float((torch.cat(weights) <= 0).float().mean())
    if share > _MAX_SHARE_NOT_POSITIVE:
        raise UserError(
            f"{share:.0%} of the norms' gains in {folder} are not positive, as under "
            "--apply-layernorm-1p, and it records no arguments that would tell. Set "
            "train.init_zero_centered to true or false."
        )


def _deinterleave_rope(key: str, tensor: Tensor, model: StackConfig) -> Tensor:
    """Reorder the channels of queries and keys from interleaved RoPE to megalm's.

    Interleaved RoPE pairs channel 2i with 2i + 1, and megalm's pairs i with i + head_size / 2.
    Queries and keys are reordered alike, so their products stay. Other tensors are not changed.
    """
    order = torch.arange(model.head_size).view(-1, 2).T.flatten()  # the even, then the odd
    if ".q_layernorm." in key or ".k_layernorm." in key:
        return tensor[order]
    if ".linear_qkv." not in key:
        return tensor
    # [key-value heads, query heads of each + 2, head_size, ...]; the last two are key and value.
    groups = tensor.unflatten(0, (model.key_value_heads, -1, model.head_size))
    queries_and_keys = groups[:, :-1, order]
    values = groups[:, -1:]
    return torch.cat([queries_and_keys, values], dim=1).flatten(0, 2)
