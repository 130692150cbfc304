"""Completing the config of an anneal: a new run that decays the learning rate from a checkpoint.

The user names `anneal.checkpoint`. The anneal then goes on from that checkpoint's step, learning
rate, phase and batch size, which are recorded in the `anneal` section for later resumes.

A checkpoint has two configs. `saved.config` has the settings of its last step alone, and
`saved.whole_config` is the run's, with all its phases.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from megalm.checkpoint.manifest import Manifest
from megalm.config import RunConfig
from megalm.config.phases import AnnealConfig, Phase, PhaseData
from megalm.config.training import RUN_LENGTHS
from megalm.errors import UserError
from megalm.optim.lr_schedule import next_step_lr

if TYPE_CHECKING:  # that module imports torch, which `megalm check` must not wait for
    from megalm.checkpoint.folder import Checkpoint

# Training passes a checkpoint, and `megalm check` only its manifest.
type _SavedStep = Checkpoint | Manifest

_MIN_SHARE_OF_PEAK_LR = 1e-3  # a learning rate below this share has decayed already


def resolve_anneal(config: RunConfig, saved: _SavedStep, begins_anneal: bool) -> RunConfig:
    """Return the config with the anneal's length, first learning rate, phases and batch size.

    With `begins_anneal`, `saved` is the other run's checkpoint that the anneal branches from.
    Otherwise `saved` is a checkpoint that the anneal wrote itself, and now resumes. Raise
    `UserError` if a new anneal's config does not fit the checkpoint, or would train nothing.
    """
    if begins_anneal:
        anneal = _new_anneal(saved, config)
    else:
        anneal = _resumed_anneal(recorded=saved.config.anneal, requested=config.anneal)
    assert anneal.after_step and anneal.steps

    phases = config.phases[: anneal.after_phases]  # the later ones never begin
    if anneal.blend:
        phases += (Phase(from_step=anneal.after_step + 1, data=PhaseData(blend=anneal.blend)),)
    run_length: dict[str, int | None] = dict.fromkeys(RUN_LENGTHS)  # the other units are unset
    run_length["steps"] = anneal.after_step + anneal.steps
    return config.with_train(**run_length).with_changes(anneal=anneal, phases=phases)


def _resumed_anneal(recorded: AnnealConfig, requested: AnnealConfig) -> AnnealConfig:
    """Return the settings of an anneal under way. What the command leaves out stays as recorded."""
    stated = requested.model_dump(
        include={"checkpoint", "steps", "final_ratio", "blend", "lr"},
        exclude_unset=True,
        exclude_none=True,
    )
    return recorded.with_changes(**stated)


def _new_anneal(saved: _SavedStep, config: RunConfig) -> AnnealConfig:
    """Return a new anneal's settings, with the checkpoint's step, phase and batch size recorded.

    By default the anneal takes a tenth as many steps as the checkpoint has. Raise `UserError` if
    the config does not fit the checkpoint, or if the anneal would train nothing.
    """
    if saved.averaged_steps:
        raise UserError(
            f"anneal.checkpoint: {saved.folder} is a mean of checkpoints, which has no optimizer "
            "state. Name one of the run's own, or start from the mean with train.init_from."
        )
    requested = config.anneal
    step = saved.progress.step
    if requested.after_step not in (None, step):
        raise UserError(
            f"anneal.after_step is {requested.after_step}, and {saved.folder} is of step {step}. "
            "Name the step's own folder in anneal.checkpoint, or add anneal.after_step=null and "
            "anneal.lr=null."
        )
    if config.train.init_from not in (None, saved.config.train.init_from):
        raise UserError(
            f"An anneal starts from anneal.checkpoint, and would ignore train.init_from="
            f"{config.train.init_from}. Add anneal=null to start from those weights, or "
            "train.init_from=null to anneal."
        )
    _refuse_ignored_overrides(config, original=saved.whole_config)
    phase_count = _inherited_phase_count(saved, config)

    default_steps = max(step // 10, 1)
    earlier_blend = saved.config.anneal.blend  # set if the checkpoint is itself an anneal's
    return requested.with_changes(
        steps=requested.steps if requested.steps else default_steps,
        blend=requested.blend if requested.blend else earlier_blend,
        lr=_first_lr(saved, requested),
        after_step=step,
        after_phases=phase_count,
        ramp_size=_frozen_ramp_size(saved, config),
    )


def _refuse_ignored_overrides(config: RunConfig, original: RunConfig) -> None:
    """Raise `UserError` if an override gives a new rate or length, which an anneal would ignore.

    `original` is the config of the checkpoint's run. An override that repeats the value in
    `original` is allowed. So is a new rate beside `anneal.lr`, and a new length beside
    `anneal.steps`.
    """
    origin = config.origin
    has_new_lr = origin.overrides("optimizer.lr") and config.optimizer.lr != original.optimizer.lr
    if has_new_lr and config.anneal.lr is None:
        raise UserError(
            "optimizer.lr does not apply to an anneal. Give its first learning rate in anneal.lr."
        )
    for name in RUN_LENGTHS:
        is_new = getattr(config.train, name) not in (None, getattr(original.train, name))
        if is_new and f"train.{name}" in origin.overridden and config.anneal.steps is None:
            raise UserError(
                f"train.{name} does not apply to an anneal. Give its length in anneal.steps."
            )


def _first_lr(saved: _SavedStep, requested: AnnealConfig) -> float:
    """Return the anneal's first learning rate. Raise `UserError` if it would train nothing."""
    if requested.lr == 0:
        raise UserError("anneal.lr is 0. An anneal needs a learning rate above 0 to start from.")
    if requested.lr is not None:
        return requested.lr
    lr = next_step_lr(saved.whole_config, saved.progress)
    peak_lr = saved.config.optimizer.lr
    if lr == 0 or lr < _MIN_SHARE_OF_PEAK_LR * peak_lr:
        raise UserError(
            f"The learning rate at {saved.folder} is {lr:.3g}, of a peak of {peak_lr:.3g}, so an "
            "anneal from there would train nothing. Name a checkpoint with a higher rate in "
            "anneal.checkpoint, or give the rate to start from in anneal.lr."
        )
    return lr


def _frozen_ramp_size(saved: _SavedStep, config: RunConfig) -> int | None:
    """Return the last step's batch size if `train.rampup_batch_size` limited it, or else None.

    The anneal keeps that size, and does not go on with the ramp.
    """
    batch_size = saved.config.train.global_batch_size
    was_ramping = config.train.ramp_batch_size(_samples_before_last_step(saved)) is not None
    was_frozen_by_earlier_anneal = saved.config.anneal.ramp_size is not None
    return batch_size if was_ramping or was_frozen_by_earlier_anneal else None


def _inherited_phase_count(saved: _SavedStep, config: RunConfig) -> int:
    """Return how many of `phases` the anneal keeps. Raise `UserError` if `config` lacks any."""
    phase_count = _phases_begun_at_last_step(saved)
    earlier_count = saved.config.anneal.after_phases
    if earlier_count is not None:  # the checkpoint is an anneal's, whose blend added a phase
        phase_count = min(phase_count, earlier_count)
    if config.phase_number(saved.progress) < phase_count:
        raise UserError(
            f"An anneal stays in its checkpoint's phase. {saved.folder} is of "
            f"phases.{phase_count - 1}, which this config lacks or begins later. Give the run's "
            "own config.yaml to --config."
        )
    return phase_count


def _phases_begun_at_last_step(saved: _SavedStep) -> int:
    """Return how many phases had begun when the checkpoint's last step began.

    The count of tokens before that step is not recorded, so a phase that begins by tokens may have
    become due only during it. The settings that the step had tell which phase it was in.
    """
    config = saved.whole_config
    at_most = config.phase_number(replace(saved.progress, step=saved.progress.step - 1))
    phase_configs = config.phase_configs()
    for number in range(at_most, 0, -1):
        candidate = config.apply_batch_ramp(phase_configs[number], _samples_before_last_step(saved))
        if _phase_settings(candidate) == _phase_settings(saved.config):
            return number
    return 0


def _samples_before_last_step(saved: _SavedStep) -> int:
    return saved.progress.samples - saved.config.train.global_batch_size


def _phase_settings(config: RunConfig) -> dict[str, object]:
    """Return all that a phase can change, except the micro-batch, which changes no result."""
    return {
        "blend": config.data.blend,
        "seq_length": config.data.seq_length,
        "global_batch_size": config.train.global_batch_size,
        "only": config.train.only,
        "rope_base": config.model.rope_base,
        "local_rope_base": config.model.local_rope_base,
        "rope_scaling": config.model.rope_scaling,
        "masking_rate": config.model.masking_rate,
    }
