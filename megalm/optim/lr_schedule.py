"""The learning-rate schedule, as a function of the config and the run's progress. It has no state.

The rate rises linearly during the warmup, decays as `schedule.kind` says, and may spend the last
steps at its *floor*, the final learning rate. A *position* on that curve is counted in updates, or
in samples under `schedule.samples`, or in hours under `schedule.hours`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from megalm.config import RunConfig
from megalm.config.optimizer import ScheduleConfig
from megalm.config.progress import Progress
from megalm.config.timeline import planned_progress, planned_steps, timeline

# The curves of `schedule.decay_shape`. Each falls from 1 to 0 as `done` goes from 0 to 1.
_DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 ** (1 - done) - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


class _Position(NamedTuple):
    """The position of a run on its schedule. All fields are in updates, samples or hours."""

    now: float
    warmup_end: float
    decay_end: float


def next_step_lr(config: RunConfig, progress: Progress) -> float:
    """Return the learning rate of the step that follows `progress`."""
    anneal = config.anneal
    if anneal.steps and anneal.after_step is not None and anneal.lr is not None:
        done = min((progress.step - anneal.after_step) / anneal.steps, 1)
        return anneal.lr * (1 - done * (1 - anneal.final_ratio))

    position = _position(config, progress)
    if position.now < position.warmup_end:
        return max(_warmup_lr(config, position), _min_lr_for_deadline(config, progress.hours))
    floor_ratio = _floor_ratio(config)
    return config.optimizer.lr * _ratio_after_warmup(config.schedule, position, floor_ratio)


def next_step_embedding_lr(config: RunConfig, progress: Progress) -> float:
    """Return the next step's learning rate for the word embeddings.

    It follows the same curve as `next_step_lr`, with `optimizer.embedding_lr` as its peak.
    """
    peak_lr = config.optimizer.embedding_lr
    if peak_lr is None:
        return next_step_lr(config, progress)
    schedule = config.schedule
    if schedule.final_embedding_lr is not None:
        schedule = schedule.with_changes(final_lr=schedule.final_embedding_lr)
        config = config.with_changes(schedule=schedule)
    return _next_step_lr_with_peak(config, progress, peak_lr)


def next_step_head_lr(config: RunConfig, progress: Progress) -> float:
    """Return the next step's learning rate for an untied output layer.

    It follows the same curve as `next_step_lr`, with `optimizer.head_lr` as its peak.
    """
    peak_lr = config.optimizer.head_lr
    if peak_lr is None:
        return next_step_embedding_lr(config, progress)
    return _next_step_lr_with_peak(config, progress, peak_lr)


def next_step_release_factor(config: RunConfig, progress: Progress) -> float:
    """Return the factor on the next step's rate for the weights that `train.only` had frozen.

    They missed the run's warmup, and AdamW has no moments for them. So they get a warmup of their
    own, of as many updates. In a run that never froze them, the factor is 1.
    """
    if not progress.frozen_updates:
        return 1.0
    warmup_updates: float = config.schedule.warmup_steps
    if not config.schedule.hours:
        warmup_updates = warmup_length(config, expected_steps(config, progress))
    return min((progress.full_updates + 1) / (warmup_updates + 1), 1.0)


def _next_step_lr_with_peak(config: RunConfig, progress: Progress, peak_lr: float) -> float:
    """Return the next step's learning rate on the run's curve, with another peak."""
    optimizer = config.optimizer
    if config.anneal.lr is not None:  # an anneal keeps the ratio between the peaks
        if not optimizer.lr:
            return 0.0
        return next_step_lr(config, progress) * peak_lr / optimizer.lr
    return next_step_lr(config.with_changes(optimizer=optimizer.with_changes(lr=peak_lr)), progress)


def planned_lr(config: RunConfig, update: int, hours: float = 0.0) -> float:
    """Return the learning rate that is planned after `update` updates and `hours` of training.

    It needs no running job: it assumes that no update is skipped, and estimates the tokens.
    """
    if config.train.tokens or config.schedule.samples:
        progress = planned_progress(config, update)
    else:
        progress = Progress(step=update, updates=update)
    return next_step_lr(config, replace(progress, hours=hours))


def expected_steps(config: RunConfig, progress: Progress) -> float:
    """Return the number of steps that the whole run is expected to take.

    Under `train.tokens` the number is extrapolated from the tokens per step so far, so that the
    schedule follows the share of the tokens that is done. If no number of steps is planned, as for
    a run that only the clock ends, the result is `train.max_steps`.
    """
    train = config.train
    if train.tokens and progress.tokens:
        return min(progress.step * train.tokens / progress.tokens, train.max_steps)
    steps = planned_steps(config)
    return steps if steps else train.max_steps


def warmup_length(config: RunConfig, run_steps: float | None = None) -> float:
    """Return the length of the warmup in updates, or in hours under `schedule.hours`.

    `run_steps` is the length of the run, and defaults to the planned one.
    """
    schedule = config.schedule
    if schedule.samples:
        return _steps_to_reach(config, _warmup_samples(config))
    if schedule.warmup_share is None:
        return schedule.warmup_steps
    if schedule.hours:
        return schedule.warmup_share * schedule.hours
    return _share_in_steps(config, schedule.warmup_share, run_steps)


def decay_begin(config: RunConfig) -> float:
    """Return where the decay is planned to begin, in the unit that the schedule follows."""
    return _decay_begin(config.schedule, _position(config, Progress()))


def floor_length(config: RunConfig, run_steps: float | None = None) -> float:
    """Return the number of steps at the run's end that stay at the final learning rate.

    `run_steps` is the length of the run, and defaults to the planned one.
    """
    schedule = config.schedule
    if schedule.floor_share is None:
        return schedule.floor_steps
    return _share_in_steps(config, schedule.floor_share, run_steps)


def short_run_warnings(config: RunConfig) -> list[str]:
    """Return a warning if the warmup or the floor fills the run, and otherwise an empty list.

    That happens to a schedule that was made for a longer run, as after an override of the length.
    """
    steps = planned_steps(config)
    if steps is None or config.schedule.hours or config.anneal.checkpoint:
        return []
    warmup_steps = int(warmup_length(config))
    floor_steps = int(floor_length(config))
    if warmup_steps >= steps:
        return [
            f"The warmup of {warmup_steps:,} steps fills the run of {steps:,}, so the learning "
            "rate never reaches optimizer.lr. Lower schedule.warmup_steps."
        ]
    if floor_steps and warmup_steps + floor_steps >= steps:
        return [
            f"The last {floor_steps:,} steps are at the final learning rate, which leaves the run "
            f"of {steps:,} no time to decay. Lower schedule.floor_steps."
        ]
    return []


def _position(config: RunConfig, progress: Progress) -> _Position:
    """Return where the run stands, in the unit that its schedule follows."""
    schedule = config.schedule
    run_steps = expected_steps(config, progress)
    length: float
    if schedule.samples:
        # The samples of a step whose update was skipped do not count.
        now = progress.samples * progress.updates / max(progress.step, 1)
        warmup_end = _warmup_samples(config)
        length = schedule.samples
    elif schedule.hours:
        now = progress.hours
        warmup_end = warmup_length(config, run_steps)
        length = schedule.hours
    else:
        now = progress.updates
        warmup_end = warmup_length(config, run_steps)
        length = run_steps
    # Only a schedule in updates can have steps at the floor.
    return _Position(now, warmup_end, decay_end=length - floor_length(config, run_steps))


def _warmup_lr(config: RunConfig, position: _Position) -> float:
    """Return the rate on the line from `schedule.initial_lr` to the peak."""
    initial_lr = config.schedule.initial_lr
    rise = config.optimizer.lr - initial_lr
    offset = 0 if config.schedule.warmup_from_zero else 1
    return initial_lr + rise * (position.now + offset) / (position.warmup_end + offset)


def _min_lr_for_deadline(config: RunConfig, hours: float) -> float:
    """Return the lowest warmup rate that `schedule.warmup_deadline` allows after `hours`.

    The deadline is a share of `train.hours` by which the warmup must be over, however slow the
    steps are. This minimum is 0 until half that time, and then rises linearly to the peak. So it
    stays below a warmup that ends in time by itself. Without a deadline, the result is 0.
    """
    deadline_share = config.schedule.warmup_deadline
    if deadline_share is None or config.train.hours is None:
        return 0.0
    deadline_hours = deadline_share * config.train.hours
    ratio = 2 * hours / deadline_hours - 1
    return config.optimizer.lr * _clamp_to_unit(ratio)


def _floor_ratio(config: RunConfig) -> float:
    """Return the final learning rate divided by the peak. The result is at most 1."""
    final_lr = config.schedule.final_lr
    if final_lr is None:
        return config.schedule.final_ratio
    peak_lr = config.optimizer.lr
    return final_lr / peak_lr if final_lr < peak_lr else 1.0


def _ratio_after_warmup(schedule: ScheduleConfig, position: _Position, floor_ratio: float) -> float:
    """Return the learning rate divided by the peak, at a position past the warmup."""
    if schedule.kind == "constant":
        return 1.0
    has_floor_steps = schedule.floor_steps or schedule.floor_share
    is_at_peak = position.now == position.warmup_end  # reached even if the floor has begun
    if has_floor_steps and position.now >= position.decay_end and not is_at_peak:
        return floor_ratio
    if schedule.kind == "inverse_power":
        return _inverse_power_ratio(schedule, position, floor_ratio)
    if schedule.kind == "wsd_inverse":
        return _wsd_inverse_ratio(schedule, position, floor_ratio)

    done = _share_of_decay_done(schedule, position)
    if schedule.kind == "cosine":
        height = _cosine_height(schedule, position, done)
    else:  # `linear`, or `wsd` (warmup, stable, decay)
        height = _DECAY_SHAPES[schedule.decay_shape](done)
    return floor_ratio + (1 - floor_ratio) * height


def _inverse_power_ratio(
    schedule: ScheduleConfig, position: _Position, floor_ratio: float
) -> float:
    """Return (the warmup's length / the position) ** `schedule.power`, but at least the floor."""
    warmup_end = position.warmup_end
    if schedule.samples and position.now > position.decay_end:  # as in Megatron's scheduler
        return floor_ratio
    if not schedule.hours:  # without a warmup, the rate falls from the first step or sample
        warmup_end = max(warmup_end, 1)
    if position.now == 0:
        return 1.0
    power = 0.5 if schedule.power is None else schedule.power
    return max((warmup_end / position.now) ** power, floor_ratio)


def _wsd_inverse_ratio(schedule: ScheduleConfig, position: _Position, floor_ratio: float) -> float:
    """Return the learning rate divided by the peak, under Meta's warmup-stable-decay schedule.

    The run consists of cycles, and the result is 1 until the decay at the end of each.

    During the decay, the inverse of the rate grows linearly. As in Meta's code, the time in it is
    divided by the cycle's end and not by the decay's length, so the rate stops short of the floor.
    """
    if position.now >= position.decay_end:  # no further cycle begins
        return floor_ratio
    cycle_length = max(int(position.decay_end * schedule.cycle_share), 1)
    cycle_end = cycle_length * (position.now // cycle_length + 1)
    decay_length = int(cycle_end * schedule.decay_share)
    done = (position.now - cycle_end + decay_length) / cycle_end
    if done <= 0:
        return 1.0
    return floor_ratio / (done + floor_ratio * (1 - done))


def _share_of_decay_done(schedule: ScheduleConfig, position: _Position) -> float:
    """Return how much of the decay has passed, from 0 to 1."""
    decay_end = position.decay_end
    begin = _decay_begin(schedule, position)
    length = decay_end - begin if decay_end > begin else 1
    return _clamp_to_unit((position.now - begin) / length)


def _decay_begin(schedule: ScheduleConfig, position: _Position) -> float:
    """Return where the decay begins: after the warmup, or under `wsd` only near the end."""
    if schedule.kind != "wsd":
        return position.warmup_end
    decay_length = schedule.decay_share * position.decay_end
    if not schedule.hours:  # updates and samples are whole
        decay_length = round(decay_length)
    return max(position.warmup_end, position.decay_end - decay_length)


def _cosine_height(schedule: ScheduleConfig, position: _Position, done: float) -> float:
    """Return the cosine's height between the floor (0) and the peak (1).

    `done` is the share of the decay that has passed. With `schedule.cycle_share` below 1, the curve
    falls several times, and jumps back up in between.
    """
    sign = 1
    if schedule.cycle_share != 1:
        cycle_length = position.decay_end * schedule.cycle_share
        cycle_number = min(position.now, position.decay_end) // cycle_length
        if cycle_number % 2:  # the cosine would rise here. Flipped, it falls from near the peak
            sign = -1
    power = 1.0 if schedule.power is None else schedule.power
    return (1 + sign * math.cos(math.pi * done**power / schedule.cycle_share)) / 2


def _warmup_samples(config: RunConfig) -> float:
    """Return the length of the warmup in samples, for a schedule under `schedule.samples`."""
    schedule = config.schedule
    assert schedule.samples
    if schedule.warmup_samples is not None:
        return schedule.warmup_samples
    if schedule.warmup_share is not None:
        return schedule.warmup_share * schedule.samples
    return schedule.warmup_steps * config.train.global_batch_size


def _steps_to_reach(config: RunConfig, samples: float) -> int:
    """Return the number of steps that read `samples`, as ramps and phases change the batch size."""
    begun_spans = [span for span in timeline(config) if span.start.samples <= samples]
    span = begun_spans[-1]
    steps_in_span = (samples - span.start.samples) / span.config.train.global_batch_size
    return span.start.step + math.ceil(steps_in_span)


def _share_in_steps(config: RunConfig, share: float, run_steps: float | None) -> float:
    """Return a share of the run in steps, rounded down unless the run is measured in tokens."""
    if not run_steps:
        run_steps = expected_steps(config, Progress())
    steps = share * run_steps
    return steps if config.train.tokens else int(steps)


def _clamp_to_unit(value: float) -> float:
    """Return the value, limited to the range from 0 to 1."""
    return min(max(value, 0.0), 1.0)
