"""Building the validation and test samples, which stay the same through a run's phases and jobs.

A `Mixture` gives the samples of a blend, and each of its `Component`s is one source with its
weight. A `DataState` records those weights for later jobs.
"""

import logging
from fractions import Fraction
from typing import Any

from megalm.config import RunConfig
from megalm.data.sampling.data_state import DataState
from megalm.data.sampling.mixture import Component, Mixture, SampleSet
from megalm.errors import UserError
from megalm.family.base import Family
from megalm.training.data.run_splits import KeyedBlend, RunSplits

log = logging.getLogger(__name__)


def held_out_components(
    config: RunConfig, family: Family[Any, Any], splits: RunSplits, state: DataState
) -> dict[str, list[Component[Any]]]:
    """Return the sources that give held-out samples, under "validation" and "test".

    Raise `UserError` if the validation split gives no sample, or if `eval.abort_above` is set and
    there is no such split.
    """
    components = {
        split_name: _components_of_split(split_name, config, family, splits, state)
        for split_name in splits.held_out
    }
    if splits.validation and not components["validation"]:
        raise UserError(
            "No validation sample can be made of the data's distinct documents. Raise the second "
            "share of data.split, name a source in data.validation, or do without: "
            "data.split=100,0,0."
        )
    if config.eval.abort_above and not splits.validation:
        raise UserError("eval.abort_above needs validation data, and data.split holds none out.")
    return components


def _components_of_split(
    split_name: str,
    config: RunConfig,
    family: Family[Any, Any],
    splits: RunSplits,
    state: DataState,
) -> list[Component[Any]]:
    """Return the sources that give samples to the split "validation" or "test".

    A source of `data.blend` keeps the share and the shuffle that it had in its first blend, so that
    the scored samples do not change with the blend. A source's stream is the number that seeds its
    shuffle. `state` has the stream and the share that earlier jobs gave each source.
    """
    source_splits = splits.held_out[split_name]
    sample_sets = {}
    for split in source_splits:
        samples = family.samples(split.corpus, split.documents, training=False)
        if len(samples):
            sample_sets[split.key] = samples
        else:
            log.info(
                "%s has no %s sample, as only %d of its documents are held out for that",
                split.corpus.name,
                split_name,
                len(split.documents),
            )
    if getattr(config.data, split_name) is not None:
        blends = [{split.key: split.source for split in source_splits}]
        recorded = {}
    else:
        blends = splits.blends
        recorded = state.held_out.get(split_name, {})
    shares = _shares_in_first_blend(blends, sample_sets)

    components = []
    with_samples = [split for split in source_splits if split.key in sample_sets]
    for number, split in enumerate(with_samples):
        stream, weight = recorded.get(split.key, (None, shares[split.key]))
        if stream is None:
            stream = number
        samples = sample_sets[split.key]
        components.append(Component(split.corpus.name, weight, samples, split.key, stream=stream))
    return components


def _shares_in_first_blend(
    blends: list[KeyedBlend], sample_sets: dict[str, SampleSet[Any]]
) -> dict[str, Fraction]:
    """Return the share of each source in `sample_sets`, in the first of the blends that has it."""
    shares: dict[str, Fraction] = {}
    for blend in blends:
        weights = {}
        for key, entry in blend.items():
            if key in sample_sets:
                weights[key] = entry.weight if entry.weight else Fraction(len(sample_sets[key]))
        total_weight = sum(weights.values())
        for key, weight in weights.items():
            shares.setdefault(key, weight / total_weight)
    return shares


def with_held_out_weights(state: DataState, held_out: dict[str, list[Component[Any]]]) -> DataState:
    """Return `state` with each held-out source's stream and weight, which later jobs keep."""
    recorded = {}
    for split_name, components in held_out.items():
        recorded[split_name] = {
            component.key: (component.stream, component.weight) for component in components
        }
    return state.model_copy(update={"held_out": recorded})


def held_out_mixture(components: list[Component[Any]], seed: int) -> Mixture[Any] | None:
    return Mixture(components, seed) if components else None
