"""The learning rate schedule."""

import math

from megalm.config import RunConfig
from megalm.config.optimizer import ScheduleConfig


def learning_rate(config: RunConfig, update: int, hours: float = 0.0) -> float:
    """Of the update that follows `update` applied ones, so many `hours` into the run."""
    schedule, peak = config.schedule, config.optimizer.lr
    at, length = (hours, schedule.hours) if schedule.hours else (update, config.train.most_steps)
    warmup = warmup_length(config)
    if at < warmup:
        start = 0 if schedule.warmup_from_zero else 1
        return peak * (at + start) / (warmup + start)
    floor = schedule.final_ratio
    if schedule.final_lr is not None:
        floor = schedule.final_lr / peak if schedule.final_lr < peak else 1.0
    return peak * _share_of_peak(schedule, at, warmup, length - _floor_length(config), floor)


def warmup_length(config: RunConfig) -> float:
    """In updates, or in hours if the schedule follows the clock."""
    schedule = config.schedule
    if schedule.warmup_share is None:
        return schedule.warmup_steps
    if schedule.hours:
        return schedule.warmup_share * schedule.hours
    return int(schedule.warmup_share * config.train.most_steps)


def misfits(config: RunConfig) -> list[str]:
    """Warnings of a curve that was made for a longer run, as after an override of the length."""
    schedule, steps = config.schedule, config.train.steps
    if steps is None or schedule.hours:
        return []
    warmup, floor = warmup_length(config), _floor_length(config)
    if warmup >= steps:
        return [
            f"The warm-up of {warmup:,} steps fills the run of {steps:,}, so the learning rate "
            "never reaches optimizer.lr. Lower schedule.warmup_steps."
        ]
    if floor and warmup + floor >= steps:
        return [
            f"The last {floor:,} steps are at the final learning rate, which leaves the run of "
            f"{steps:,} no time to decay. Lower schedule.floor_steps."
        ]
    return []


def _floor_length(config: RunConfig) -> int:
    share = config.schedule.floor_share
    return config.schedule.floor_steps if share is None else int(share * config.train.most_steps)


def _share_of_peak(
    schedule: ScheduleConfig, at: float, warmup: float, end: float, floor: float
) -> float:
    kind, cycle = schedule.kind, schedule.cycle_share
    if kind == "constant":
        return 1.0
    if kind == "inverse_power":
        return max((warmup / at) ** (schedule.power or 0.5), floor) if at else 1.0
    if kind == "wsd_inverse":
        period = max(int(end * cycle), 1)
        cycle_end = period * (at // period + 1)
        gone = (at - cycle_end + int(cycle_end * schedule.decay_share)) / cycle_end
        return 1.0 if gone <= 0 else floor / (gone + floor * (1 - gone))
    start = max(warmup, end - round(schedule.decay_share * end)) if kind == "wsd" else warmup
    span = end - start if end > start else 1
    done = min(max((at - start) / span, 0.0), 1.0)
    height = 1 - done
    if kind == "cosine":
        # Each cycle after the first starts again from near the peak.
        sign = -1 if cycle != 1 and min(at, end) // (end * cycle) % 2 else 1
        height = (1 + sign * math.cos(math.pi * done ** (schedule.power or 1.0) / cycle)) / 2
    return floor + (1 - floor) * height
