"""What models are built from: batches, transformer layers, a stack, a head and the loss."""

from megalm.nn.batch import NO_TARGET, Batch
from megalm.nn.context import StageContext
from megalm.nn.loss import LossTerm
from megalm.nn.model import Model

__all__ = ["NO_TARGET", "Batch", "LossTerm", "Model", "StageContext"]
