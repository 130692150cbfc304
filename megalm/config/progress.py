"""The counters that say how far a run has come."""

from dataclasses import dataclass, field

from megalm.config.training import TrainConfig


@dataclass(frozen=True)
class Progress:
    """A run's totals over all of its jobs. Equality compares only the first four fields."""

    step: int = 0  # the number of steps taken
    updates: int = 0  # the steps, less those skipped because the gradient was not finite
    samples: int = 0  # trained on, or passed over under `train.skip_steps`
    tokens: int = 0
    hours: float = field(default=0.0, compare=False)  # wall-clock time
    flops: float = field(default=0.0, compare=False)  # 0 in a checkpoint that did not count them
    frozen_updates: int = field(default=0, compare=False)  # the updates under `train.only`

    @property
    def full_updates(self) -> int:
        """The number of updates that changed all weights."""
        return self.updates - self.frozen_updates

    def has_reached_end(self, train: TrainConfig) -> bool:
        """Return whether the run has reached its `train.steps`, `train.tokens` or `train.hours`."""
        counts_and_limits = (
            (self.step, train.steps),
            (self.tokens, train.tokens),
            (self.hours, train.hours),
        )
        return any(count >= limit for count, limit in counts_and_limits if limit)
