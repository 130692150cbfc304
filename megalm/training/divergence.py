"""Ending a run that can no longer learn, before its weights replace a good checkpoint."""

import math
from collections import Counter

from megalm.errors import TrainingError
from megalm.training.trainer import StepResult

# Steps in a row. Halving a loss scale from 2^32 down to 1 takes 32 overflowing gradients.
_PATIENCE = {"loss": 3, "gradient": 50}


class Divergence:
    """All ranks see the same results, so all stop at the same step."""

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()

    def check(self, result: StepResult, is_last: bool) -> None:
        step = result.progress.step
        finite = {"loss": result.loss_is_finite, "gradient": result.grad_norm is not None}
        for name, patience in _PATIENCE.items():
            self._streaks[name] = 0 if finite[name] else self._streaks[name] + 1
            if self._streaks[name] >= patience:
                raise _diverged(f"The {name} has not been finite for {patience} steps", step)
        if is_last and not result.loss_is_finite:
            raise _diverged("The last loss is not finite", step)

    def check_evaluation(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            raise _diverged("The held-out loss is not finite", step)


def _diverged(symptom: str, step: int) -> TrainingError:
    return TrainingError(
        f"{symptom}, at step {step}. Lower optimizer.lr, lengthen schedule.warmup_steps, or use "
        "train.precision=bf16 in place of fp16."
    )
