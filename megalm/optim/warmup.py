"""Shortening a schedule's warmup and floor for a run that is too short for them.

The floor is the steps at the run's end that stay at the final learning rate. Only a length that was
meant for another run is shortened: the default, one that megalm assumed for another trainer's
config, or the config file's when an override changes the run's length. One that the user gave
together with the run's length is refused instead.
"""

import logging

from megalm.config import RunConfig
from megalm.config.timeline import planned_steps
from megalm.config.training import RUN_LENGTHS
from megalm.errors import UserError
from megalm.optim.lr_schedule import floor_length, short_run_warnings, warmup_length

log = logging.getLogger(__name__)

_DEFAULT_WARMUP_DEADLINE = 0.5  # as a share of `train.hours`
_RUN_LENGTH_DIVISOR = 10  # a shortened warmup or floor takes a tenth of the run
_STOP_AFTER_ADVICE = "To try only the first steps of a longer run, use train.stop_after."
# All the keys of `schedule` that can set each of the two lengths, by the key that is in steps.
_KEYS_BY_LENGTH = {
    "warmup_steps": ("warmup_steps", "warmup_share", "warmup_samples"),
    "floor_steps": ("floor_steps", "floor_share"),
}


def with_adjusted_warmup(config: RunConfig, saved: RunConfig | None = None) -> RunConfig:
    """Return the config with a warmup and a floor that leave the run time to learn.

    An anneal's config is returned unchanged. Raise `UserError` if the two lengths fill the run and
    may not be shortened. A new run with `train.hours` also gets a time by which its warmup is
    over. `saved` is the config of the checkpoint that the job resumes, if there is one; such a run
    keeps its curve unless the user changes the schedule.
    """
    schedule = config.schedule
    if config.anneal.checkpoint:
        return config
    if saved is not None and schedule.with_saved_values(saved.schedule) == saved.schedule:
        return config
    if schedule.hours:
        return _with_warmup_inside_hours(config, schedule.hours)

    run_steps = planned_steps(config)
    if config.train.hours and saved is None and not schedule.warmup_deadline:
        schedule = schedule.with_changes(warmup_deadline=_DEFAULT_WARMUP_DEADLINE)
        config = config.with_changes(schedule=schedule)
    if run_steps is None:
        return config

    is_in_steps = schedule.warmup_share is None and schedule.warmup_samples is None
    is_default_warmup = is_in_steps and "warmup_steps" not in schedule.model_fields_set
    default_takes_over_half = is_default_warmup and 2 * schedule.warmup_steps > run_steps
    if short_run_warnings(config) or default_takes_over_half:
        return _with_shortened_lengths(config, run_steps)
    return config


def _with_shortened_lengths(config: RunConfig, run_steps: int) -> RunConfig:
    """Return the config with each adjustable length at a tenth of the run or less.

    Raise `UserError` if the warmup and the floor then still fill the run.
    """
    max_steps = run_steps // _RUN_LENGTH_DIVISOR
    too_long = {
        key: steps for key, steps in _adjustable_lengths(config).items() if steps > max_steps
    }
    changes: dict[str, int | None] = {}
    for key in too_long:
        changes |= dict.fromkeys(_KEYS_BY_LENGTH[key])  # a share or a count of samples is unset
        changes[key] = max_steps
    shortened = config.with_changes(schedule=config.schedule.with_changes(**changes))

    warnings = short_run_warnings(shortened)
    if warnings:
        warmup_fills_run = warmup_length(shortened) >= run_steps
        origin = _warmup_origin_sentence(config) if warmup_fills_run else ""
        raise UserError(f"{warnings[0]}{origin} {_STOP_AFTER_ADVICE}")
    for key, steps in too_long.items():
        message = "schedule.%s is lowered to %d, as %d is too many for a run of %d steps."
        log.info(message, key, max_steps, steps, run_steps)
    return shortened


def _with_warmup_inside_hours(config: RunConfig, schedule_hours: float) -> RunConfig:
    """Return a config that has `schedule.hours`, with a warmup that ends within `train.hours`.

    Raise `UserError` if the warmup is too long and may not be shortened, or if the schedule needs
    one and has none.
    """
    warmup_hours = warmup_length(config)
    if config.schedule.kind == "inverse_power" and not warmup_hours:
        raise UserError(
            "By the clock, inverse_power needs a warmup, or its rate falls to the final one at "
            "once. Set schedule.warmup_share above 0."
        )
    run_hours = config.train.hours
    if run_hours is None or warmup_hours < run_hours:
        return config
    if "warmup_steps" not in _adjustable_lengths(config):
        raise UserError(
            f"The warmup of {warmup_hours:g} hours fills the run of {run_hours:g}, so the "
            "learning rate never reaches optimizer.lr. Lower schedule.warmup_share or "
            f"schedule.hours. {_STOP_AFTER_ADVICE}"
        )
    share = min(run_hours / schedule_hours, 1) / _RUN_LENGTH_DIVISOR
    log.info("schedule.warmup_share is %g, to suit a run of %g hours.", share, run_hours)
    return config.with_changes(schedule=config.schedule.with_changes(warmup_share=share))


def _adjustable_lengths(config: RunConfig) -> dict[str, int]:
    """Return `warmup_steps` and `floor_steps`, without any that the user chose for this run."""
    origin = config.origin  # it tells which keys were overridden on the command line
    is_run_length_overridden = any(origin.overrides(f"train.{key}") for key in RUN_LENGTHS)
    lengths = {"warmup_steps": warmup_length(config), "floor_steps": floor_length(config)}
    adjustable = {}
    for length_key, keys in _KEYS_BY_LENGTH.items():
        stated_keys = [key for key in keys if _is_stated_by_user(config, key)]
        is_overridden = any(origin.overrides(f"schedule.{key}") for key in stated_keys)
        is_for_another_run_length = is_run_length_overridden and not is_overridden
        if not stated_keys or is_for_another_run_length:
            adjustable[length_key] = int(lengths[length_key])
    return adjustable


def _is_stated_by_user(config: RunConfig, key: str) -> bool:
    """Return whether the config file or an override gives this key of `schedule` a value."""
    return (
        key in config.schedule.model_fields_set
        and getattr(config.schedule, key) is not None
        and f"schedule.{key}" not in config.origin.assumed
    )


def _warmup_origin_sentence(config: RunConfig) -> str:
    """Return a sentence that names the key in another trainer's config that set the warmup.

    It is empty if the config is megalm's own, or if an override set the warmup.
    """
    origin = config.origin
    keys = [f"schedule.{key}" for key in _KEYS_BY_LENGTH["warmup_steps"]]
    if any(origin.overrides(key) for key in keys):
        return ""
    for key in keys:
        if key in origin.dialect_keys:
            return f" The warmup comes from {origin.dialect_keys[key]}."
    return ""
