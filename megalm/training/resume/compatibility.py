"""Checking that a job's config, tokenizer and data fit the run that it would resume.

Each config key has an `Effect`, which says what changing it means to a run that has begun. The
checks here compare the keys with certain effects between a checkpoint and the new config:

    ARCHITECTURE    the weights would compute something else
    RECIPE          the key is fixed within a run, though the weights would fit
    SAMPLE_ORDER    other samples would be read
    RESULT          the losses change, which a resumed run is allowed
    ONE_JOB         the key is meant for one job, and not for the rest of the run

An override is a `key=value` on the command line, and `config.origin` knows which there were. A
checkpoint's `whole_config` has all phases of the run. An anneal is a new run that branches from
another's checkpoint to decay the learning rate.
"""

from collections.abc import Container
from typing import Any

from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.lineage import location_digest
from megalm.config import RunConfig
from megalm.config.data import parse_split
from megalm.config.parse import flatten_settings
from megalm.config.paths import expand_path
from megalm.config.section import ARCHITECTURE, ONE_JOB, RECIPE, RESULT, SAMPLE_ORDER, Effect
from megalm.config.timeline import planned_steps
from megalm.config.training import RUN_LENGTHS
from megalm.data.paths import named_sources
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.family.base import family_class
from megalm.optim.lr_schedule import next_step_lr
from megalm.pretrained.detect import is_megatron_or_nemo
from megalm.run_files import CONFIG, last_overrides
from megalm.training.data.datasets import SOURCE_FIELDS, Datasets, is_same_data, without_inputs
from megalm.urls import is_redacted

_SOURCE_KEYS = ("data.blend", "data.validation", "data.test")
_LENGTH_KEYS = tuple(f"train.{key}" for key in RUN_LENGTHS)
_PREFIXES_SET_BY_ANNEAL = (*_LENGTH_KEYS, "optimizer.lr", "schedule.", "anneal.")
_FOREIGN_CHECKPOINT_PATTERNS = (
    "checkpoints/*.ckpt",  # Lightning
    "checkpoints/*/*.ckpt",
    "checkpoints/*/metadata.json",  # NeMo on Megatron-Core
    "*rank*.pt",  # Composer
    "checkpoints/*rank*.pt",
    "*/*/*_model_states.pt",  # DeepSpeed
    "iter_[0-9]*/*",  # Megatron-LM
    "latest_checkpointed_iteration.txt",
    "[0-9]*/*.distcp",  # Meta
    "checkpoints/[0-9]*/*.distcp",
)


def check_no_other_trainer(config: RunConfig) -> None:
    """Raise `UserError` if a new run's folder holds another trainer's checkpoint.

    That trainer would resume from the checkpoint, so a user may not notice that megalm begins
    afresh. Nothing is raised if `train.init_from` names a checkpoint of Megatron-LM or NeMo inside
    the folder.
    """
    run_dir = config.run_dir
    if config.train.init_from:
        weights = expand_path(config.train.init_from, "train.init_from")
        if is_megatron_or_nemo(weights) and weights.resolve().is_relative_to(run_dir.resolve()):
            return
    for path in (run_dir, *run_dir.glob("*.nemo"), *run_dir.glob("checkpoints/*.nemo")):
        if is_megatron_or_nemo(path):
            raise UserError(
                f"{path} holds a checkpoint of Megatron-LM or NeMo, and this run would not start "
                f"from it. Add train.init_from={path} to go on from its weights, or choose another "
                "run.dir."
            )
    for pattern in _FOREIGN_CHECKPOINT_PATTERNS:
        if match := next(run_dir.glob(pattern), None):
            raise UserError(
                f"{match} is another trainer's checkpoint, which is not loaded. Choose another "
                "run.dir. To go on from its weights, export them to Hugging Face's format and name "
                "that folder in train.init_from."
            )


def check_urls_are_not_redacted(config: RunConfig) -> None:
    """Raise `UserError` if a new run names a source by a URL whose secrets were removed.

    A resumed run may do so, because its checkpoint's fingerprints show that the cache's copy of
    that URL is the data that is meant.
    """
    for name, key in named_sources(config):
        if is_redacted(name):
            raise UserError(
                f"{key}: {name} is a URL as a run stores it, without its credentials or query. "
                f"Give the whole one in {key}."
            )


def check_finished_run_matches(
    checkpoint: Checkpoint, config: RunConfig, datasets: Datasets
) -> None:
    """Raise `UserError` if a run with no step left is started again with other settings or data."""
    effects = (ARCHITECTURE, RECIPE, SAMPLE_ORDER, RESULT)
    changes = changes_between(_config_as_resumed(checkpoint), config, effects)
    if not is_same_data(checkpoint.data, datasets.identity):
        changes.append("data.blend gave other training data")
    if checkpoint.held_out and checkpoint.held_out != datasets.held_out_identity:
        changes.append("it held out other data; `megalm eval --data` scores new text")
    if changes:
        raise UserError(
            f"{config.run_dir} is already at step {checkpoint.progress.step}, which it reached "
            f"with other settings: {'; '.join(changes)}. Give the new run another run.dir, or go "
            "on with a longer train.steps."
        )


def check_same_anneal(checkpoint: Checkpoint, config: RunConfig) -> None:
    """Raise `UserError` unless the resumed run and `config` have the same `anneal.checkpoint`.

    They also agree if neither sets that key, or if their two paths lead to the same location.
    """
    old = checkpoint.config.anneal.checkpoint
    new = config.anneal.checkpoint
    if old == new:  # equal names count even if the project's folder has moved
        return
    if old and new and location_digest(old, checkpoint.started_in) == location_digest(new):
        return
    content = f"an anneal of {old}" if old else "a run that is no anneal"
    raise UserError(
        f"{config.run_dir} holds {content}, and anneal.checkpoint is {new or 'not set'}. Give "
        "each anneal a run.dir of its own."
    )


def check_settings(checkpoint: Checkpoint, config: RunConfig, tokenizer: Tokenizer) -> None:
    """Raise `UserError` if a run cannot resume from `checkpoint` with this config and tokenizer.

    A change to the model, the tokenizer or the order of the data needs `train.accept_changes`.
    Another optimizer is always refused, and so is a new `train.skip_steps` that begins at a step
    which the checkpoint has already taken.
    """
    old_config = checkpoint.whole_config
    if config.model.positions == "rope":  # RoPE has no table, so a later phase may be longer
        model = old_config.model.with_changes(max_positions=config.model.max_seq_length())
        old_config = old_config.with_changes(model=model)
    if old_config.optimizer.name != config.optimizer.name:
        raise UserError(
            f"{checkpoint.folder} holds the state of optimizer.name={old_config.optimizer.name}, "
            "which no other optimizer can go on from. To keep only its weights, name it in "
            "train.init_from, with another run.dir."
        )

    changes_by_kind = {
        "model": changes_between(old_config, config, (ARCHITECTURE, RECIPE)),
        "tokenizer": _tokenizer_changes(checkpoint, tokenizer),
        "data": changes_between(old_config, config, (SAMPLE_ORDER,)),
    }
    refused = {
        kind: changes
        for kind, changes in changes_by_kind.items()
        if changes and kind not in config.train.accept_changes
    }
    if refused:
        raise _cannot_resume_error(checkpoint, refused)

    skip_steps = config.train.skip_steps
    if skip_steps and skip_steps != old_config.train.skip_steps:
        first_skipped = skip_steps[0]
        if first_skipped <= checkpoint.progress.step:
            raise UserError(
                f"train.skip_steps starts at step {first_skipped}, and {checkpoint.folder} is past "
                f"that. Go back first, by adding train.rewind_to={first_skipped - 1}."
            )


def check_no_forgotten_override(checkpoint: Checkpoint, config: RunConfig, is_branch: bool) -> None:
    """Raise `UserError` if the command leaves out an override of the run's last job that matters.

    Its key would silently fall back to the config file's value. With `is_branch`, `config` is a new
    anneal of the checkpoint's run.
    """
    run_dir = checkpoint.folder.parent.parent if is_branch else config.run_dir
    if config.origin.is_config_of(run_dir):  # that file holds the overrides' values
        return
    left_out = {key for key in last_overrides(run_dir) if not config.origin.overrides(key)}
    if is_branch:
        left_out = {key for key in left_out if not key.startswith(_PREFIXES_SET_BY_ANNEAL)}
    if not left_out:
        return
    old_config = checkpoint.whole_config
    old = _settings_with_phase_keys(old_config)
    new = _settings_with_phase_keys(config.with_saved_values(old_config))
    forgotten = [
        f"{key} was {old.get(key)} and would now be {new.get(key)}"
        for key in sorted(left_out)
        if old.get(key) != new.get(key) and _does_override_matter(key, checkpoint, config)
    ]
    if forgotten:
        raise UserError(
            f"Cannot go on from {checkpoint.folder}: this command leaves out overrides of the "
            f"run's last job, so {'; '.join(forgotten)}. Give them again, with the old value or a "
            f"new one, or use --config {run_dir / CONFIG}."
        )


def check_data(checkpoint: Checkpoint, datasets: Datasets) -> None:
    """Raise `UserError` if a training source has changed since the checkpoint.

    Sources may come and go, and change their shares. One that stays, as its content or its name
    shows, must have the same identity: the dict of its sizes and digests. A new one must match the
    other fields of that dict, which say how the model family prepared the data.
    """
    recorded = without_inputs(checkpoint.data)
    for identity in recorded:
        identity.pop("share", None)
    locations = [location for location, _ in checkpoint.trained_sources().sources]
    by_fingerprint = {identity["fingerprint"]: identity for identity in recorded}
    by_name = dict(zip(checkpoint.sources, recorded, strict=False))
    by_location = dict(zip(locations, recorded, strict=False))
    preparation = {
        field: value for field, value in recorded[0].items() if field not in SOURCE_FIELDS
    }

    for name, identity in zip(datasets.source_names, datasets.identity, strict=True):
        if identity["fingerprint"] in by_fingerprint:
            expected = by_fingerprint[identity["fingerprint"]]
        elif name in by_name:
            expected = by_name[name]
        else:
            expected = by_location.get(location_digest(name), preparation)
        if not expected.items() <= identity.items():
            actual = {field: identity.get(field) for field in expected}
            change = (
                f"the training data of data.blend was {expected} and is now {actual}, in {name}"
            )
            raise _cannot_resume_error(checkpoint, {"data": [change]})


def check_shares_a_source(checkpoint: Checkpoint, config: RunConfig, datasets: Datasets) -> None:
    """Raise `UserError` if a config file would move the run to wholly other data.

    An override of `data.blend` asks for the change, and so does an edit of the run's `config.yaml`.
    """
    if config.origin.overrides("data.blend") or config.origin.is_config_of(config.run_dir):
        return
    old_fingerprints = {identity["fingerprint"] for identity in checkpoint.data}
    new_fingerprints = {identity["fingerprint"] for identity in datasets.identity}
    if old_fingerprints.isdisjoint(new_fingerprints):
        change = (
            f"the run trained on {', '.join(checkpoint.sources)}, and data.blend now has only "
            f"{', '.join(datasets.source_names)}"
        )
        raise _cannot_resume_error(checkpoint, {"data": [change]})


def describe_changes(checkpoint: Checkpoint, config: RunConfig) -> list[str]:
    """Return, for the log, the settings that a resumed run changes, and any jump in its lr.

    The keys that are meant for one job are left out.
    """
    lasting_effects = set(Effect) - {ONE_JOB}
    changes = changes_between(_config_as_resumed(checkpoint), config, lasting_effects)
    old_lr = next_step_lr(checkpoint.whole_config, checkpoint.progress)
    new_lr = next_step_lr(config, checkpoint.progress)
    if old_lr != new_lr:
        changes.append(f"the learning rate jumps from {old_lr:.3g} to {new_lr:.3g}")
    return changes


def changes_between(
    old_config: RunConfig, new_config: RunConfig, effects: Container[Effect] = Effect
) -> list[str]:
    """Return "KEY was A and is now B" for each changed key that has one of `effects`.

    If the model families differ, no key but `model.family` is listed.
    """
    old = _comparable_settings(old_config)
    new = _comparable_settings(new_config)
    # An optional section may be in only one of the two configs.
    key_effects = dict(old_config.key_effects()) | dict(new_config.key_effects())
    keys = [key for key, effect in key_effects.items() if effect in effects]
    if old["model.family"] != new["model.family"]:  # the other differences follow from that
        keys = [key for key in keys if key == "model.family"]
    return [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in keys
        if old.get(key) != new.get(key)
    ]


def _does_override_matter(key: str, checkpoint: Checkpoint, config: RunConfig) -> bool:
    """Return whether leaving out the override of `key` would change the run unnoticed.

    That is so if the run would train differently or end sooner, and `check_settings` would not
    refuse the change. A `data.*` key does not count if `train.accept_changes` has "data".
    """
    old_config = checkpoint.whole_config
    if key == "train.init_from":
        return False
    if key == "train.skip_steps":  # it matters only if those steps are still to come
        skip_steps = old_config.train.skip_steps
        return bool(skip_steps and skip_steps[0] > checkpoint.progress.step)
    if key in _LENGTH_KEYS:  # to go on for longer, as after a trial, loses nothing
        return _ends_sooner(key, old_config, config)
    if key.startswith("data.") and "data" in config.train.accept_changes:
        return False
    if key.startswith("phases."):
        return True
    # Changes with the stronger effects are refused by `check_settings`.
    return key in _SOURCE_KEYS or dict(config.key_effects()).get(key) is RESULT


def _ends_sooner(key: str, old_config: RunConfig, config: RunConfig) -> bool:
    """Return whether the config file's length ends the run sooner than the override of `key`."""
    field = key.removeprefix("train.")
    old_length = getattr(old_config.train, field)
    new_length = getattr(config.train, field)
    if old_length and new_length:
        return bool(new_length < old_length)
    if any(config.origin.overrides(length_key) for length_key in _LENGTH_KEYS):
        return False  # the command gives a new length, in another unit
    old_steps = planned_steps(old_config)
    new_steps = planned_steps(config)
    return new_steps is not None and (old_steps is None or new_steps < old_steps)


def _cannot_resume_error(
    checkpoint: Checkpoint, changes_by_kind: dict[str, list[str]]
) -> UserError:
    """Return the refusal to resume. The kinds are the values of `train.accept_changes`."""
    listed = "; ".join(change for changes in changes_by_kind.values() for change in changes)
    has_copies = checkpoint.config.checkpoint.copy_to
    output_keys = "run.dir and checkpoint.copy_to" if has_copies else "run.dir"
    return UserError(
        f"Cannot resume from {checkpoint.folder}: {listed}. Restore the old settings, give the new "
        f"run another {output_keys}, or go on regardless with "
        f"train.accept_changes={','.join(changes_by_kind)}."
    )


def _config_as_resumed(checkpoint: Checkpoint) -> RunConfig:
    """Return the checkpoint's config, with the model settings that its run decided for itself.

    The stored config may leave those open, and a resumed job that fills them in changes nothing.
    """
    config = checkpoint.whole_config
    model = family_class(config.model).config_for_resumed_run(config.model, checkpoint.folder)
    return config.with_changes(model=model)


def _tokenizer_changes(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[str]:
    """Return a list with one phrase on how `tokenizer` differs from the checkpoint's, or []."""
    old = checkpoint.tokenizer()
    is_same_vocabulary = tokenizer.fingerprint == old.fingerprint
    if is_same_vocabulary and tokenizer.rules_fingerprint == old.rules_fingerprint:
        return []
    difference = "tokenizes differently" if is_same_vocabulary else "has another vocabulary"
    old_name = checkpoint.whole_config.tokenizer.name
    return [f"the tokenizer was {old_name}, and {tokenizer.name} {difference}"]


def _comparable_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings by their dotted keys, in a form in which equivalent values are equal."""
    tree = config.without_secrets().model_dump(mode="json")
    phases = []
    for phase in tree["phases"]:
        # A phase's micro-batch size changes no result, and `auto` sets it.
        phase.get("train", {}).pop("micro_batch_size", None)
        phases.append({key: value for key, value in phase.items() if value})
    tree["phases"] = phases
    settings = dict(flatten_settings(tree))
    shares = parse_split(config.data.split)
    settings["data.split"] = ",".join(f"{float(share):g}" for share in shares)
    return settings


def _settings_with_phase_keys(config: RunConfig) -> dict[str, Any]:
    """Return `_comparable_settings`, and also the keys of the form `phases.0.from_step`."""
    settings = _comparable_settings(config)
    numbered = {str(number): phase for number, phase in enumerate(settings["phases"])}
    return settings | dict(flatten_settings(numbered, "phases."))
