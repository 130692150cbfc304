"""`torch.compile` for functions of rows, compiled once for any number of them."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch._dynamo

from megalm.runtime.devices import current_device

# With one thread, a CPU adds the rows of a scatter in one order, so resuming stays exact.
_OPTIONS: dict[str, Any] = {"cpp.threads": 1}


@functools.cache
def compiled[F: Callable[..., Any]](function: F) -> F:
    """The first dimension of its tensor arguments may vary; all else is fixed in the kernels."""
    allow_recompiling()
    fused = torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if type(argument) is torch.Tensor:
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return fused(*arguments)

    return cast(F, call)


def allow_recompiling() -> None:
    """Each stack and mode compiles anew. Past torch's limit of 8 a function would run eagerly,
    and a recomputation would draw other dropout than its forward pass did."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


@functools.cache
def why_not_compile() -> str | None:
    """Compute nodes often lack the C compiler or the Python headers that it needs."""
    try:
        compiled(_doubled)(torch.ones(8, device=current_device()))
    except Exception as error:  # torch has no one class for a compiler's failures
        return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
    return None


def _doubled(values: torch.Tensor) -> torch.Tensor:
    return 2 * values
