"""Ending a run that can no longer learn."""

from collections import Counter

from megalm.errors import TrainingError
from megalm.training.trainer import StepResult

# Steps in a row. Halving a loss scale from 2^32 down to 1 takes 32 overflowing gradients.
_PATIENCE = {"loss": 3, "gradient": 50}


class Divergence:
    """All ranks see the same results, so all stop at the same step."""

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()

    def check(self, result: StepResult) -> None:
        finite = {"loss": result.loss_is_finite, "gradient": result.grad_norm is not None}
        for name, patience in _PATIENCE.items():
            self._streaks[name] = 0 if finite[name] else self._streaks[name] + 1
            if self._streaks[name] >= patience:
                raise TrainingError(
                    f"The {name} has not been finite for {patience} steps, up to step "
                    f"{result.progress.step}. Lower optimizer.lr, lengthen schedule.warmup_steps, "
                    "or use train.precision=bf16 in place of fp16."
                )
