"""The learning-rate curve."""

import math

from megalm.config import RunConfig


def learning_rate(config: RunConfig, update: int) -> float:
    """The rate of the update that follows `update` applied ones. A warm-up starts from 0."""
    schedule, steps, peak = config.schedule, config.train.steps, config.optimizer.lr
    if update < schedule.warmup_steps:
        return peak * update / schedule.warmup_steps
    if schedule.kind == "constant":
        return peak
    decay_from = schedule.warmup_steps
    if schedule.kind == "wsd":
        decay_from = max(decay_from, steps - round(schedule.decay_share * steps))
    done = min(max((update - decay_from) / max(steps - decay_from, 1), 0.0), 1.0)
    height = (1 + math.cos(math.pi * done)) / 2 if schedule.kind == "cosine" else 1 - done
    return peak * (schedule.final_ratio + (1 - schedule.final_ratio) * height)
