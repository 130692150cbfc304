"""Applies `key=value` overrides to a file's settings, and drops the settings that they supersede.

An override must take effect. `train.steps=10` would not, if the file's `train.tokens` stayed.

A `Tree` is a nested dictionary of settings. A `Translation` is what a file in a dialect, which is
another trainer's format, was turned into. A native config, in megalm's own format, has none.
"""

from typing import Any

from megalm.config.parse import flatten_settings, merge_into
from megalm.config.phases import AnnealConfig
from megalm.config.tracked import Translation, Tree
from megalm.dialects.anneals import drop_stale_anneal

# For each overridden key, the file's settings that would defeat it or no longer fit it.
_SUPERSEDED = {
    "schedule.warmup_steps": ["schedule.warmup_share", "schedule.warmup_samples"],
    "schedule.warmup_share": ["schedule.warmup_samples"],
    "schedule.floor_steps": ["schedule.floor_share"],
    "train.steps": ["train.tokens", "train.epochs"],
    "train.tokens": ["train.steps", "train.epochs"],
    "train.epochs": ["train.steps", "train.tokens"],
    "train.recompute": ["train.recompute_layers"],
    "train.init_from": [f"anneal.{key}" for key in AnnealConfig.model_fields],
    "schedule.final_ratio": ["schedule.final_lr"],
    "schedule.kind": ["schedule.power", "schedule.cycle_share", "schedule.decay_shape"],
    "model.ffn_size": ["model.experts.ffn_size"],
    "model.ffn_scale": ["model.ffn_size", "model.experts.ffn_size"],
    "model.patching.mode": [
        f"model.patching.{key}"
        for key in ("threshold", "monotonic", "min_rise", "size", "entropy_model")
    ],
}
# In a translated config an override supersedes more, since the user never wrote the native keys.
_SUPERSEDED_IN_A_DIALECT = _SUPERSEDED | {
    "data.blend": ["data.validation", "data.test", "data.cache_dir"],
    "train.steps": [*_SUPERSEDED["train.steps"], "train.hours", "schedule.hours"],
    "train.tokens": [*_SUPERSEDED["train.tokens"], "train.hours", "schedule.hours"],
    "train.epochs": [*_SUPERSEDED["train.epochs"], "train.hours", "schedule.hours"],
    "model.dropout": ["model.embedding_dropout"],
}
# An override of one of these supersedes nothing if it only repeats the file's value.
_ONLY_IF_CHANGED = (
    "schedule.kind",
    "model.ffn_size",
    "model.ffn_scale",
    "model.patching.mode",
    "train.recompute",
    "train.init_from",
)


def apply_overrides(tree: Tree, overrides: Tree, translation: Translation | None) -> None:
    """Merge the overrides into `tree`, in place. `translation` is None for a native config."""
    overridden = dict(flatten_settings(overrides))
    _rescale_schedule_hours(tree, overridden)
    drop_stale_anneal(tree, overridden)
    _drop_superseded(tree, overridden, _superseded_by_key(translation))
    merge_into(overrides, tree)


def replaced_keys(overrides: Tree, translation: Translation) -> set[str]:
    """Return the dotted keys of a translation that the overrides set or supersede."""
    superseded = _superseded_by_key(translation)
    keys = set()
    for key, value in flatten_settings(overrides):
        keys.add(key)
        if value is not None:
            keys.update(superseded.get(key, []))
    return keys


def _superseded_by_key(translation: Translation | None) -> dict[str, list[str]]:
    """Return the settings that an override of each key supersedes.

    In a dialect, another `data.blend` also supersedes those that suit only the file's own data.
    """
    if translation is None:
        return _SUPERSEDED
    by_blend = _SUPERSEDED_IN_A_DIALECT["data.blend"] + translation.tied_to_blend
    return _SUPERSEDED_IN_A_DIALECT | {"data.blend": by_blend}


def _rescale_schedule_hours(tree: Tree, overridden: dict[str, Any]) -> None:
    """Make a schedule that spans the run's hours span an overridden `train.hours` too."""
    settings = dict(flatten_settings(tree))
    hours = settings.get("train.hours")
    if overridden.get("train.hours") and hours and settings.get("schedule.hours") == hours:
        tree["schedule"]["hours"] = overridden["train.hours"]


def _drop_superseded(
    tree: Tree, overridden: dict[str, Any], superseded: dict[str, list[str]]
) -> None:
    """Remove from `tree` the settings that `superseded` lists for the overridden keys."""
    settings = dict(flatten_settings(tree))
    for key, value in overridden.items():
        if value is None:  # it only unsets its own key
            continue
        if key in _ONLY_IF_CHANGED and value == settings.get(key):
            continue
        for stale_key in superseded.get(key, []):
            if stale_key in settings:
                _remove_key(tree, stale_key)


def _remove_key(tree: Tree, dotted_key: str) -> None:
    *section_names, name = dotted_key.split(".")
    section = tree
    for section_name in section_names:
        section = section.get(section_name, {})
    section.pop(name, None)
