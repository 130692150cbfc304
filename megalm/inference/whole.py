"""Building a whole model in one process, from weights that any layout saved."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from megalm.checkpoint.weights import Weights
from megalm.config import Layout, Precision
from megalm.errors import summary_of
from megalm.family.base import build_stage
from megalm.kernels.base import Kernels
from megalm.kernels.choice import can_compile
from megalm.kernels.torch import TorchKernels
from megalm.nn import Model, StageContext
from megalm.parallel.groups import solitary, solitary_groups
from megalm.runtime.devices import DTYPES

log = logging.getLogger(__name__)

_BOUND = 0.05  # on the probe's error, over its norm


def whole_model(
    weights: Weights, precision: Precision = "fp32", kernels: Kernels | None = None
) -> Model:
    """Without dropout. Run it under `solitary()`."""
    layout = Layout(stage_layers=(weights.config.model.layers,))
    kernels = kernels or TorchKernels(use_apex=False)
    context = StageContext(solitary_groups(), layout, kernels, precision)
    with solitary():
        model = build_stage(weights.config, context)
        weights.load_into(model)
    return model.eval()


@torch.no_grad()
def fast_model(
    weights: Weights, plain: Model, precision: Precision, probe: Callable[[Model], Tensor]
) -> Model:
    """The same model in that precision and, on a GPU, with compiled layers. If it fails, or its
    `probe` is not that of `plain`, it says so and returns `plain`."""
    compiles = can_compile(None)
    if not compiles and next(plain.parameters()).dtype == DTYPES[precision]:
        return plain
    with solitary():
        expected = probe(plain).cpu().float()
        try:
            kernels = TorchKernels(compiles=compiles, fuses_layers=compiles, use_apex=False)
            model = whole_model(weights, precision, kernels)
            error = float((probe(model).cpu() - expected).norm() / expected.norm())
            problem = None if error <= _BOUND else f"Its result is {error:.1%} off."
        except Exception as failure:  # a compiler's, or a lack of memory
            problem = summary_of(failure)
    if problem:
        subject = f"The fast path in {precision}"
        log.warning("%s fails here, so the plain one is used. %s", subject, problem)
        return plain
    log.info("Kernels: %s; %s", kernels.describe(), precision)
    return model
