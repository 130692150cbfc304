"""Ending a run that can no longer learn, before its weights replace a good checkpoint."""

import logging
import math
from collections import Counter, deque

from megalm.config import RunConfig
from megalm.config.evaluation import EvalConfig
from megalm.config.progress import Progress
from megalm.errors import TrainingError
from megalm.optim.lr_schedule import planned_lr
from megalm.training.train_module import StepResult

log = logging.getLogger(__name__)

# The symptoms of divergence, as the error words them.
_LOSS_NOT_FINITE = "The loss has not been finite"
_GRADIENT_NOT_FINITE = "The gradient has not been finite"
_LOSS_TOO_HIGH = "The loss has been far too high"
# So many steps in a row with a symptom end the run. The gradient needs many, because halving a loss
# scale from 2^32 down to 1 takes 32 overflows.
_PATIENCE_STEPS = {_LOSS_NOT_FINITE: 3, _GRADIENT_NOT_FINITE: 50, _LOSS_TOO_HIGH: 50}
_WINDOW_STEPS = 20  # the mean loss of so many steps shows what the run has reached
_USUAL_OVERFLOWS = 2  # in a row, as a loss scale finds its level


class RunAborted(TrainingError):
    """The end that `eval.abort_above` asks for. All ranks raise it, once the last step is saved."""


class DivergenceMonitor:
    """Watches the steps' losses and gradients, and raises `TrainingError` if the run diverges.

    All ranks see the same results, so all raise at the same step.
    """

    def __init__(self, vocab_size: int) -> None:
        self._uniform_loss = math.log(vocab_size)  # of a model that finds all tokens equally likely
        self._spike_threshold: float | None = None  # None until a step has had a finite loss
        self._recent_losses: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._steps_in_a_row: Counter[str] = Counter()  # with each symptom

    def is_spike(self, loss: float) -> bool:
        """Return whether a loss is far too high for this run, or is not finite.

        The first finite loss sets the threshold, to twice itself or twice that of a uniform guess,
        whichever is higher. `check_step` lowers the threshold as the run improves.
        """
        if not math.isfinite(loss):
            return True
        if self._spike_threshold is None:
            self._spike_threshold = 2 * max(self._uniform_loss, loss)
        return loss >= self._spike_threshold

    def check_step(self, result: StepResult) -> None:
        """Raise `TrainingError` if a symptom has now lasted for too many steps."""
        loss = result.scores.loss
        has_symptom = {
            _LOSS_NOT_FINITE: not math.isfinite(loss),
            _GRADIENT_NOT_FINITE: result.grad_norm is None,
            _LOSS_TOO_HIGH: self.is_spike(loss),
        }
        for symptom, patience in _PATIENCE_STEPS.items():
            if has_symptom[symptom]:
                self._steps_in_a_row[symptom] += 1
            else:
                self._steps_in_a_row[symptom] = 0
            if self._steps_in_a_row[symptom] >= patience:
                raise _divergence_error(f"{symptom} for {patience} steps", result.progress.step)
        self._lower_spike_threshold(loss)

    def check_last_weights(self, step: int, loss: float) -> None:
        """Raise `TrainingError` if the job's last weights have diverged.

        `loss` is the loss of those weights, on samples that earlier weights scored without a spike.
        """
        if self.is_spike(loss):
            state = f"{loss:.4g}, far too high" if math.isfinite(loss) else "not finite"
            raise _divergence_error(f"The last loss is {state}", step)
        skipped = self._steps_in_a_row[_GRADIENT_NOT_FINITE]
        if skipped > _USUAL_OVERFLOWS:
            log.warning(
                "The last %d updates were skipped: their gradients were not finite.", skipped
            )

    def check_evaluation(self, step: int, loss: float) -> None:
        """Raise `TrainingError` if a held-out loss is not finite."""
        if not math.isfinite(loss):
            raise _divergence_error("The held-out loss is not finite", step)

    def _lower_spike_threshold(self, loss: float) -> None:
        """Add a step's loss to the recent ones, and let the threshold follow their mean down."""
        self._recent_losses.append(loss)
        if len(self._recent_losses) < _WINDOW_STEPS:
            return
        mean = sum(self._recent_losses) / _WINDOW_STEPS
        if not math.isfinite(mean):
            return
        # A collapsed model still knows how common each token is, and so beats a uniform guess.
        halfway_to_uniform = (mean + self._uniform_loss) / 2
        threshold = max(2 * mean, halfway_to_uniform)
        self._spike_threshold = min(threshold, self._spike_threshold or math.inf)


def check_run_learnt(progress: Progress, config: RunConfig) -> None:
    """Raise `TrainingError` if the run is complete, and overflows left it without a real update."""
    if not progress.has_reached_end(config.train):
        return
    # A warmup from zero gives the first update a learning rate of 0.
    warms_up_from_zero = config.optimizer.lr > 0 and planned_lr(config, 0) == 0
    idle_updates = 1 if warms_up_from_zero else 0
    has_skipped_updates = progress.updates < progress.step
    if has_skipped_updates and progress.updates <= idle_updates:
        raise TrainingError(
            f"Every update of the run's {progress.step} steps was skipped, as its gradient "
            "overflowed, or had a learning rate of 0. Nothing was learnt. Lower "
            "optimizer.initial_loss_scale, take more steps, or use train.precision=bf16."
        )


def abort_error(settings: EvalConfig, progress: Progress, loss: float) -> RunAborted | None:
    """Return the error that ends a run whose validation `loss` is above `eval.abort_above`.

    Return None if that key is unset, if the loss is not above it, or if the run has not yet trained
    for `eval.abort_after_hours`. The caller raises the error once the step is saved.
    """
    if not settings.abort_above or loss <= settings.abort_above:
        return None
    if progress.hours < settings.abort_after_hours:
        return None
    return RunAborted(
        f"The validation loss is {loss:.4g} at step {progress.step}, above eval.abort_above "
        f"({settings.abort_above:g}). The run is saved; to go on, add eval.abort_above=null."
    )


def _divergence_error(symptom: str, step: int) -> TrainingError:
    return TrainingError(
        f"{symptom}, at step {step}, which is not saved. Lower optimizer.lr, lengthen "
        "schedule.warmup_steps, use train.precision=bf16 in place of fp16, or pass over the data "
        "with train.skip_steps."
    )
