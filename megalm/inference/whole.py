"""Building a whole model in one process, from weights that any layout saved."""

from megalm.backends.torch import TorchKernels
from megalm.checkpoint.weights import Weights
from megalm.config import Layout
from megalm.config.run import Precision
from megalm.models.family import Model, Site
from megalm.models.table import stage_of
from megalm.runtime.groups import solitary, solitary_groups


def whole_model(weights: Weights, precision: Precision = "fp32") -> Model:
    """Without dropout. Run it under `solitary()`."""
    layout = Layout(stage_layers=(weights.config.model.layers,))
    site = Site(solitary_groups(), layout, TorchKernels(use_apex=False), precision)
    with solitary():
        model = stage_of(weights.config, site)
        weights.load_into(model)
    return model.eval()
