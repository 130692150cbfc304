"""`torch.compile` for functions of rows, compiled once for any number of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch._dynamo
import torch._inductor
from torch import Tensor

from megalm.errors import summary_of
from megalm.runtime.devices import current_device

# With one thread, a CPU adds the rows of a scatter in one order, so resuming stays exact.
# Dynamo has checked the sizes before the kernels get them.
_OPTIONS: dict[str, Any] = {"cpp.threads": 1, "size_asserts": False}

_Call = tuple[Callable[..., Any], Sequence[Any], Sequence[Any]]  # code, inputs and outputs


@functools.cache
def compiled[F: Callable[..., Any]](function: F, deterministic: bool = False) -> F:
    """The first dimension of its tensor arguments may vary; all else is fixed in the kernels.

    Its other arguments are hashable, and it returns a tensor or a flat tuple. `deterministic`
    kernels sum in an order that does not depend on the timings of a process.
    """
    return cast(F, _Compiled(function, _OPTIONS | {"deterministic": deterministic}))


class _Compiled:
    """Dynamo's checks take longer than a small kernel does. Where no gradient is needed, it sees
    each signature only once, and later calls go straight to the code that it chose."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        allow_recompiling()
        self._options = options
        self._traced = torch.compile(function, backend=self._backend, fullgraph=True, dynamic=False)
        self._shortcuts: dict[tuple[object, ...], Callable[[Sequence[Any]], Any]] = {}
        self._calls: list[_Call] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return self._traced(*map(_with_any_rows, arguments))
        signature = tuple(
            [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in arguments]
        )
        if shortcut := self._shortcuts.get(signature):
            return shortcut(arguments)
        given = list(map(_detached, arguments))
        calls: list[_Call] = []
        self._calls = calls
        try:
            result = self._traced(*given)
        finally:
            self._calls = None
        if len(calls) == 1 and (shortcut := _shortcut(given, result, *calls[0])):
            self._shortcuts[signature] = shortcut
        return result

    def _backend(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        code = torch._inductor.compile(graph, examples, self._options)

        def run(*inputs: Any) -> Any:
            outputs = code(*inputs)
            if self._calls is not None:
                self._calls.append((code, inputs, outputs))
            return outputs

        return run


def _with_any_rows(argument: Any) -> Any:
    if type(argument) is Tensor and argument.ndim:
        torch._dynamo.maybe_mark_dynamic(argument, 0)
    return argument


def _detached(argument: Any) -> Any:
    """So that training and evaluation share their code, and each argument is its own object."""
    if not isinstance(argument, Tensor):
        return argument
    is_fixed = isinstance(argument, torch.nn.Parameter)
    return argument.detach() if is_fixed else _with_any_rows(argument.detach())


def _shortcut(
    arguments: Sequence[Any],
    result: Any,
    code: Callable[..., Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
) -> Callable[[Sequence[Any]], Any] | None:
    """One call shows how Dynamo ordered the code's inputs and outputs. None if a tensor came from
    elsewhere. What is no tensor follows from the signature, and so is a constant."""
    is_tuple = isinstance(result, tuple)
    results = result if is_tuple else (result,)
    constants = [x for x in (*inputs, *results) if not isinstance(x, Tensor)]
    places = {id(x): at for at, x in enumerate((*arguments, *constants, *outputs))}
    places |= {id(x): at for at, x in enumerate((*arguments, *constants))}
    if any(id(x) not in places for x in (*inputs, *results)):
        return None
    taken, given = ([places[id(x)] for x in side] for side in (inputs, results))

    def call(arguments: Sequence[Any]) -> Any:
        values = [*arguments, *constants]
        values += code(*[values[at] for at in taken])
        return tuple([values[at] for at in given]) if is_tuple else values[given[0]]

    return call


def allow_recompiling() -> None:
    """Each stack and mode compiles anew. Past torch's limit of 8 a function would run eagerly,
    and a recomputation would draw other dropout than its forward pass did."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)


@functools.cache
def why_not_compile() -> str | None:
    """Compute nodes often lack the C compiler or the Python headers that it needs."""
    try:
        with torch.no_grad():
            compiled(_doubled)(torch.ones(8, device=current_device()))
    except Exception as error:  # torch has no one class for a compiler's failures
        return summary_of(error)
    return None


def _doubled(values: Tensor) -> Tensor:
    return 2 * values
