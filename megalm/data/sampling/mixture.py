"""A weighted blend of sources, as one endless, seeded sequence of samples.

A sample is found in three steps. Its index in the run gives a draw: a source, and the number of
earlier draws from that source. The draw gives a `Pick`: an item of the source's shuffled epoch,
with seeds. The source's `SampleSet` makes the sample from the pick.

The `DataState` is what a checkpoint stores, under fixed field names: `places` has a cursor for each
source, `blend` is the `blend_digest`, and `turns` counts the samples since that blend began. In a
cursor, `draws` is the source's position over all epochs, and `text` is its `raw_files_digest`.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import batched
from typing import NamedTuple, Protocol

from megalm.data.cache import digest
from megalm.data.sampling.data_state import DataState, SourceCursor
from megalm.data.sampling.order import Interleaving, shuffled
from megalm.runtime.seeds import derive_seed

Draw = tuple[int, int]  # a source's number in the blend, and the number of earlier draws from it

_BULK_SAMPLES = 64  # made at once; the arrays of many more would not fit in a core's cache


class SampleSet[Sample](Protocol):
    """The samples that a family makes of one split of a corpus. An epoch reads each one once."""

    @property
    def notes(self) -> Sequence[str]:
        """Lines for the log, which say how much of the text these samples leave out."""
        ...

    def __len__(self) -> int: ...

    def sample(self, item: int, epoch_seed: int, sample_seed: int) -> Sample:
        """Make sample number `item`.

        All samples of an epoch share `epoch_seed`, and `sample_seed` is new for every draw.
        """
        ...


class Pick(NamedTuple):
    """The arguments of `SampleSet.sample`."""

    item: int
    epoch_seed: int
    sample_seed: int


class BulkSampleSet[Sample](ABC):
    """A base class for sample sets whose samples are cheaper to make several at a time."""

    @abstractmethod
    def sample_many(self, picks: Sequence[Pick]) -> list[Sample]:
        """Make the sample of each pick. A sample must not depend on the others made with it."""

    def sample(self, item: int, epoch_seed: int, sample_seed: int) -> Sample:
        return self.sample_many([Pick(item, epoch_seed, sample_seed)])[0]


@dataclass(frozen=True)
class Component[Sample]:
    """One source of a mixture, with its weight."""

    name: str
    weight: Fraction
    samples: SampleSet[Sample]
    key: str = ""  # from `source_keys`; the data state stores the source's cursor under it
    raw_files_digest: str = ""  # finds that cursor if another tokenizer has changed the key
    # With the mixture's seed, this seeds a new cursor. None means the source's number in the blend.
    stream: int | None = None


def source_keys(fingerprints: Iterable[str]) -> list[str]:
    """Return a key for each source of a blend, of the form FINGERPRINT/N.

    N counts the earlier sources with that fingerprint, as a blend may list one corpus twice.
    """
    occurrences: Counter[str] = Counter()
    keys = []
    for fingerprint in fingerprints:
        keys.append(f"{fingerprint}/{occurrences[fingerprint]}")
        occurrences[fingerprint] += 1
    return keys


def blend_digest(sources: Iterable[tuple[str, int, Fraction]]) -> str:
    """Return a digest of each source's (key, size, weight). Only the weights' ratios count."""
    sources = list(sources)
    weights = [weight for _, _, weight in sources]
    return digest([[key, size, str(weight / weights[0])] for key, size, weight in sources])


class Mixture[Sample]:
    """The samples of a blend, by their index in the run.

    `state` is the data state after the run's first `consumed_samples`. Each source continues from
    its cursor there, and a source without a cursor starts at its beginning.
    """

    def __init__(
        self,
        components: Sequence[Component[Sample]],
        seed: int,
        state: DataState | None = None,
        consumed_samples: int = 0,
    ) -> None:
        self.components = components
        self._seed = seed
        self._initial_state = DataState() if state is None else state
        self._interleaving = Interleaving([component.weight for component in components])
        self._blend_digest = blend_digest(
            (component.key, len(component.samples), component.weight) for component in components
        )
        # An unchanged blend continues its interleaving, and a changed one begins a new one.
        is_same_blend = self._initial_state.blend == self._blend_digest
        samples_in_blend = self._initial_state.turns if is_same_blend else 0
        # The origin is the sample of the run at which the interleaving began.
        self._origin = consumed_samples - samples_in_blend
        draws_since_origin = self._interleaving.counts(samples_in_blend)
        self._cursors_at_origin = [
            cursor.advanced_by(-draws)
            for cursor, draws in zip(self._initial_cursors(), draws_since_origin, strict=True)
        ]

    def draw(self, index: int) -> Draw:
        """Return the draw that gives the run's sample number `index`."""
        source, draws_since_origin = self._interleaving.locate(index - self._origin)
        return source, self._cursors_at_origin[source].draws + draws_since_origin

    def sample(self, source: int, draw: int) -> Sample:
        """Make the sample that `source` gives after `draw` earlier draws from it."""
        return self.components[source].samples.sample(*self._pick(source, draw))

    def sample_many(self, draws: Sequence[Draw]) -> list[Sample]:
        """Make the sample of each draw, in bulk where the source can."""
        picks_by_source = defaultdict(list)
        for source, draw in draws:
            picks_by_source[source].append(self._pick(source, draw))
        samples_by_source = {
            source: _make_samples(self.components[source].samples, picks)
            for source, picks in picks_by_source.items()
        }
        return [next(samples_by_source[source]) for source, _ in draws]

    def distinct_draws(self, limit: int | None) -> list[Draw]:
        """Return up to `limit` draws for an evaluation, sorted by source, with no sample twice.

        A `limit` of None or 0 takes every sample once.
        """
        counts = self.distinct_counts(limit)
        return [(source, draw) for source, count in enumerate(counts) for draw in range(count)]

    def data_state(self, consumed_samples: int) -> DataState:
        """Return the data state once the run has read `consumed_samples` in all."""
        cursors = dict(self._initial_state.places)
        current_cursors = self._cursors_after(consumed_samples)
        for component, cursor in zip(self.components, current_cursors, strict=True):
            cursors[component.key] = cursor
        samples_in_blend = consumed_samples - self._origin
        return self._initial_state.model_copy(
            update={"places": cursors, "blend": self._blend_digest, "turns": samples_in_blend}
        )

    def followed_by(
        self, components: Sequence[Component[Sample]], consumed_samples: int
    ) -> "Mixture[Sample]":
        """Return the mixture of `components` that takes over after the run's `consumed_samples`."""
        return Mixture(components, self._seed, self.data_state(consumed_samples), consumed_samples)

    def describe(self, consumed_samples: int) -> list[str]:
        """Return log lines with each source's share, and its epochs after `consumed_samples`."""
        weights = [component.weight for component in self.components]
        draws = [cursor.draws for cursor in self._cursors_after(consumed_samples)]
        return self._describe_sources(weights, draws)

    def describe_distinct(self, limit: int | None) -> list[str]:
        """Return log lines with each source's share and epochs in `distinct_draws(limit)`."""
        counts = self.distinct_counts(limit)
        return self._describe_sources([Fraction(count) for count in counts], counts)

    def _initial_cursors(self) -> Iterator[SourceCursor]:
        """Yield each component's cursor from the initial state, or a new one if it has none."""
        by_key = self._initial_state.places
        by_raw_files = {cursor.text: cursor for cursor in by_key.values() if cursor.text}
        for number, component in enumerate(self.components):
            cursor = by_key.get(component.key)
            is_first_listing = component.key.endswith("/0")  # see `source_keys`
            if cursor is None and is_first_listing:  # a new tokenizer has perhaps changed its key
                cursor = by_raw_files.get(component.raw_files_digest)
            if cursor is None:
                stream = number if component.stream is None else component.stream
                cursor = SourceCursor(seed=(self._seed, stream))
            cursor = cursor.with_epoch_size(len(component.samples))
            yield cursor.model_copy(
                update={"text": component.raw_files_digest, "name": component.name}
            )

    def _cursors_after(self, consumed_samples: int) -> list[SourceCursor]:
        """Return each component's cursor once the run has read `consumed_samples` in all."""
        draws_since_origin = self._interleaving.counts(consumed_samples - self._origin)
        return [
            cursor.advanced_by(draws)
            for cursor, draws in zip(self._cursors_at_origin, draws_since_origin, strict=True)
        ]

    def _pick(self, source: int, draw: int) -> Pick:
        """Return the item and the seeds of a draw. Each epoch has a shuffle of its own."""
        size = len(self.components[source].samples)
        epoch, index_in_epoch = divmod(draw, size)
        epoch_seed = derive_seed(*self._cursors_at_origin[source].seed, epoch)
        item = shuffled(index_in_epoch, size, epoch_seed)
        return Pick(item, epoch_seed, derive_seed(epoch_seed, item))

    def distinct_counts(self, limit: int | None) -> list[int]:
        """Divide `limit` samples between the sources by their weights, and return each one's count.

        A source gives at most one epoch, and the others make up for what it lacks. With a `limit`
        of None or 0, each source gives one whole epoch.
        """
        sizes = [len(component.samples) for component in self.components]
        if not limit or limit >= sum(sizes):
            return sizes
        counts = [0] * len(sizes)
        while missing := limit - sum(counts):
            unexhausted = [source for source, size in enumerate(sizes) if counts[source] < size]
            interleaving = Interleaving([self.components[source].weight for source in unexhausted])
            for source, extra in zip(unexhausted, interleaving.counts(missing), strict=True):
                counts[source] = min(sizes[source], counts[source] + extra)
        # Each source is to have a score, so one without a sample takes one from the largest.
        for source, size in enumerate(sizes):
            if size and not counts[source] and max(counts) > 1:
                counts[counts.index(max(counts))] -= 1
                counts[source] = 1
        return counts

    def _describe_sources(self, weights: list[Fraction], draw_counts: list[int]) -> list[str]:
        """Return log lines for sources that have these weights and give so many samples."""
        lines = []
        total_weight = sum(weights)
        for component, weight, draws in zip(self.components, weights, draw_counts, strict=True):
            size = len(component.samples)
            # Below a tenth of an epoch, two decimals would say too little.
            epochs = f"{draws / size:,.2f}" if 10 * draws >= size else f"{draws / size:.2g}"
            lines.append(
                f"{component.name}: share {float(weight / total_weight):.1%}, "
                f"{epochs} epochs over {size:,} samples each"
            )
            if not draws:
                lines.append("  its share is too small to give any of these samples")
            lines.extend(f"  {note}" for note in component.samples.notes)
        return lines


def _make_samples[Sample](samples: SampleSet[Sample], picks: list[Pick]) -> Iterator[Sample]:
    """Yield the sample of each pick, in order."""
    if isinstance(samples, BulkSampleSet):
        for group in batched(picks, _BULK_SAMPLES):
            yield from samples.sample_many(group)
    else:
        for pick in picks:
            yield samples.sample(*pick)
