"""Our tensors under another implementation's names, both ways."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from megalm.config import ModelConfig

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class TensorMapping:
    """One of our tensors from some of theirs, and back."""

    shapes: Shapes  # by their names
    join: Callable[..., Tensor] = lambda only: only
    split: Callable[[Tensor], Sequence[Tensor]] = lambda ours: [ours]

    def make(self, theirs: Mapping[str, Tensor]) -> Tensor:
        return self.join(*(theirs[name] for name in self.shapes))

    def renamed(self, rename: Callable[[str], str]) -> Self:
        return replace(self, shapes={rename(name): size for name, size in self.shapes.items()})

    def transposed(self) -> "TensorMapping":
        return TensorMapping(
            {name: size[::-1] for name, size in self.shapes.items()},
            lambda *theirs: self.join(*(x.t() for x in theirs)),
            lambda ours: [x.t() for x in self.split(ours)],
        )


@dataclass(frozen=True)
class StateDictAdapter:
    """All tensors of a model. Recipes that share one of theirs each have a run of its rows."""

    mappings: dict[str, TensorMapping]  # by our checkpoint keys
    zeros: Shapes = field(default_factory=dict)  # theirs, for parts that our model goes without

    @property
    def shapes(self) -> Shapes:
        made = {name: s for mapping in self.mappings.values() for name, s in mapping.shapes.items()}
        return made | dict(self.zeros)


def same(name: str, *shape: int) -> TensorMapping:
    return TensorMapping({name: shape})


def grouped(groups: int, shapes: Shapes) -> TensorMapping:
    """Megatron's order: for each group of heads, its rows of each of their tensors."""
    rows = [size[0] // groups for size in shapes.values()]

    def join(*theirs: Tensor) -> Tensor:
        return torch.cat([x.unflatten(0, (groups, -1)) for x in theirs], dim=1).flatten(0, 1)

    def split(ours: Tensor) -> list[Tensor]:
        return [x.flatten(0, 1) for x in ours.unflatten(0, (groups, -1)).split(rows, dim=1)]

    return TensorMapping(shapes, join, split)


def linear(
    ours: str, rows: Mapping[str, int], inputs: int, groups: int = 1
) -> dict[str, TensorMapping]:
    """A weight and a bias of ours, from those of their modules with so many rows each."""
    return {
        f"{ours}.{kind}": grouped(
            groups, {f"{name}.{kind}": (n, *more) for name, n in rows.items()}
        )
        for kind, more in (("weight", (inputs,)), ("bias", ()))
    }


def norm(ours: str, theirs: str, width: int) -> dict[str, TensorMapping]:
    return {f"{ours}.{kind}": same(f"{theirs}.{kind}", width) for kind in ("weight", "bias")}


def layer(
    ours: str, theirs: str, modules: Sequence[str], stack: ModelConfig
) -> dict[str, TensorMapping]:
    """With every bias. `modules` are their names for the attention's norm, query, key, value and
    output, then the MLP's norm, its gate if it has one, its input and its output."""
    first_norm, q, k, v, output, second_norm, *inputs, last = (f"{theirs}.{m}" for m in modules)
    width, ffn, groups = stack.hidden_size, stack.ffn_width, stack.key_value_heads
    qkv = {q: width, k: groups * stack.head_size, v: groups * stack.head_size}
    return {
        **norm(f"{ours}.input_layernorm", first_norm, width),
        **linear(f"{ours}.self_attention.linear_qkv", qkv, width, groups),
        **linear(f"{ours}.self_attention.linear_proj", {output: width}, width),
        **norm(f"{ours}.pre_mlp_layernorm", second_norm, width),
        **linear(f"{ours}.mlp.linear_fc1", dict.fromkeys(inputs, ffn), width),
        **linear(f"{ours}.mlp.linear_fc2", {last: width}, ffn),
    }


def without_biases(mappings: Mapping[str, TensorMapping]) -> dict[str, TensorMapping]:
    return {key: mapping for key, mapping in mappings.items() if not key.endswith(".bias")}


def with_zeros_for(
    lacking: Callable[[str], bool], mappings: Mapping[str, TensorMapping]
) -> StateDictAdapter:
    """For an implementation that cannot go without the tensors that we lack."""
    absent = StateDictAdapter({key: mapping for key, mapping in mappings.items() if lacking(key)})
    return StateDictAdapter(
        {key: r for key, r in mappings.items() if not lacking(key)}, absent.shapes
    )
