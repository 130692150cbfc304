"""Ending a run that can no longer learn, before its weights replace a good checkpoint."""

import math
from collections import Counter

from megalm.checkpoint.folder import Progress
from megalm.config.run import EvalConfig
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


def lag(limits: EvalConfig, progress: Progress, loss: float) -> TrainingError | None:
    """The error of a run whose validation loss is still too high."""
    if loss <= (limits.abort_above or math.inf) or progress.hours < limits.abort_after_hours:
        return None
    return TrainingError(
        f"The validation loss is {loss:.4g} at step {progress.step}, above eval.abort_above "
        f"({limits.abort_above:g}). The run is saved; to go on, add eval.abort_above=null."
    )


def _diverged(symptom: str, step: int) -> TrainingError:
    return TrainingError(
        f"{symptom}, at step {step}. Lower optimizer.lr, lengthen schedule.warmup_steps, or use "
        "train.precision=bf16 in place of fp16."
    )
