"""Estimates a run's steps, tokens, epochs and FLOPs, in whichever unit its length is given."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from megalm.config import Layout, RunConfig
from megalm.config.timeline import Span
from megalm.plan.source_sizes import SourceSizes
from megalm.plan.speed import Cluster, Cost, span_cost, spans_to_run

SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class SpanEstimate:
    """The totals of consecutive steps with the same settings. None means that one is not known."""

    config: RunConfig  # the phase's, with the batch size of the ramp
    first_step: int  # counted from 1
    steps: int | None
    tokens: int | None
    epochs: dict[str, float | None]  # by source
    cost: Cost | None


@dataclass(frozen=True)
class RunLength:
    """The totals of a whole run, or of an anneal from its checkpoint on.

    A total is None if it cannot be told before the run.
    """

    # The config as the run is expected to go: with steps instead of epochs, and with the samples'
    # mean length as `data.seq_length`. The expected learning rates follow from it.
    expected: RunConfig
    spans: list[SpanEstimate]
    has_exact_steps: bool

    @property
    def steps(self) -> int | None:
        return _sum_if_all_known([span.steps for span in self.spans])

    @property
    def tokens(self) -> int | None:
        return _sum_if_all_known([span.tokens for span in self.spans])

    @property
    def flops(self) -> float | None:
        return _sum_if_all_known([span.cost.flops if span.cost else None for span in self.spans])

    @property
    def seconds(self) -> float | None:
        return _sum_if_all_known([span.cost.seconds if span.cost else None for span in self.spans])

    @property
    def epochs(self) -> dict[str, float | None]:
        """The epochs over each source."""
        counts_by_source = defaultdict(list)
        for span in self.spans:
            for name, count in span.epochs.items():
                counts_by_source[name].append(count)
        return {name: _sum_if_all_known(counts) for name, counts in counts_by_source.items()}


def estimate_run_length(
    config: RunConfig, sizes: SourceSizes, layout: Layout | None, cluster: Cluster
) -> RunLength:
    """Estimate the run's length. Without a `layout`, its FLOPs and its time are not known."""
    expected = _with_mean_sample_lengths(_with_steps_for_epochs(config, sizes), sizes)
    phases = config.phase_configs()
    phase_number = 0
    estimates = []
    for span in _expected_spans(expected, layout, cluster):
        phase_number = config.phase_number(span.start, at_least=phase_number)
        # The span's own config has the mean length, where this one has the configured length.
        phase = config.apply_batch_ramp(phases[phase_number], span.start.samples)
        estimate = SpanEstimate(
            config=phase,
            first_step=span.start.step + 1,
            steps=span.steps,
            tokens=None if span.steps is None else span.steps * span.step_tokens,
            epochs=sizes.epochs(phase, span.steps),
            cost=span_cost(span, layout, cluster) if layout and span.steps else None,
        )
        estimates.append(estimate)

    train = config.train
    has_uneven_samples = sizes.has_conversations or not config.model.has_full_sequences
    depends_on_sample_lengths = train.tokens and has_uneven_samples
    has_exact_steps = not (train.epochs or train.hours or depends_on_sample_lengths)
    return RunLength(expected, estimates, has_exact_steps)


def _with_steps_for_epochs(config: RunConfig, sizes: SourceSizes) -> RunConfig:
    """Return the config with steps in place of `train.epochs`, if the sources' sizes are known."""
    train = config.train
    if train.epochs is None:
        return config
    epoch_samples = sizes.epoch_samples(config)
    if epoch_samples is None:
        return config
    steps = max(math.ceil(train.epochs * epoch_samples / train.global_batch_size), 1)
    return config.with_train(steps=min(steps, train.max_steps), epochs=None)


def _with_mean_sample_lengths(config: RunConfig, sizes: SourceSizes) -> RunConfig:
    """Return the config with each phase's `data.seq_length` at the mean length of its samples.

    For BLT, all phases get the mean patch size of the first phase's data.
    """
    first_length, *later_lengths = [sizes.mean_length(phase) for phase in config.phase_configs()]
    phases = tuple(
        phase.with_changes(data=phase.data.with_changes(seq_length=length))
        for phase, length in zip(config.phases, later_lengths, strict=True)
    )
    patch_size = sizes.patch_size(config)
    if patch_size:
        config = config.with_changes(model=config.model.with_patch_size(patch_size))
    return config.with_seq_length(first_length).with_changes(phases=phases)


def _expected_spans(expected: RunConfig, layout: Layout | None, cluster: Cluster) -> list[Span]:
    """Return the run's spans, each of which is consecutive steps with the same settings.

    The result is one span of unknown length if the run's end cannot be estimated: epochs over data
    of unknown size, or hours without a `layout`.
    """
    spans = spans_to_run(expected)
    hours = expected.train.hours
    if expected.train.epochs or (hours and layout is None):
        return [spans[0]._replace(steps=None)]
    if hours and layout:
        return list(_spans_within_hours(spans, hours, layout, cluster))
    return spans


def _spans_within_hours(
    spans: list[Span], hours: float, layout: Layout, cluster: Cluster
) -> Iterator[Span]:
    """Yield the spans that begin within so many hours. The last is shortened to end with them."""
    seconds_left = SECONDS_PER_HOUR * hours
    for span in spans:
        step_seconds = span_cost(span._replace(steps=1), layout, cluster).seconds
        steps_left = max(math.ceil(seconds_left / step_seconds), 1)
        if span.steps is None or steps_left <= span.steps:
            yield span._replace(steps=steps_left)
            return
        yield span
        seconds_left -= span.steps * step_seconds


def _sum_if_all_known[T: (int, float)](values: list[T | None]) -> T | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None
