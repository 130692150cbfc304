"""A weighted blend of sources, as one endless, seeded sequence of samples."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import batched
from typing import NamedTuple, Protocol

from megalm.data.sampling.order import Interleaving, shuffled
from megalm.runtime.seeds import derive_seed

_BULK = 64  # samples made at once; the arrays of many more would not fit in a core's cache


class SampleSet[Sample](Protocol):
    """The samples that a family makes of one part of a corpus. An epoch reads each once."""

    @property
    def notes(self) -> Sequence[str]:
        """For the log: what of the text these samples leave out."""
        ...

    def __len__(self) -> int: ...

    def sample(self, item: int, epoch_seed: int, sample_seed: int) -> Sample:
        """All samples of an epoch share `epoch_seed`; `sample_seed` is new for every draw."""
        ...


class Pick(NamedTuple):
    """The arguments of `SampleSet.sample`."""

    item: int
    epoch_seed: int
    sample_seed: int


class BulkSampleSet[Sample](ABC):
    """A base for samples that are cheaper to make several at a time."""

    @abstractmethod
    def sample_many(self, picks: Sequence[Pick]) -> list[Sample]:
        """Of one or more picks. A sample must not depend on the others made with it."""

    def sample(self, item: int, epoch_seed: int, sample_seed: int) -> Sample:
        return self.sample_many([Pick(item, epoch_seed, sample_seed)])[0]


@dataclass(frozen=True)
class Component[Sample]:
    name: str
    weight: Fraction
    samples: SampleSet[Sample]


class Mixture[Sample]:
    def __init__(self, components: Sequence[Component[Sample]], seed: int) -> None:
        self.components = components
        self._seed = seed
        self._order = Interleaving([component.weight for component in components])

    def draw(self, index: int) -> tuple[int, int]:
        """Sample `index`, as its source and the number of earlier draws from that source."""
        return self._order.locate(index)

    def distinct_draws(self, limit: int | None) -> list[tuple[int, int]]:
        """For evaluation: up to `limit` draws, none of them twice."""
        counts = self._distinct_counts(limit)
        return [(source, draw) for source, count in enumerate(counts) for draw in range(count)]

    def sample(self, source: int, draw: int) -> Sample:
        return self.components[source].samples.sample(*self._pick(source, draw))

    def sample_many(self, draws: Sequence[tuple[int, int]]) -> list[Sample]:
        """The sample of each draw, made in bulk where the source can."""
        by_source = defaultdict(list)
        for source, draw in draws:
            by_source[source].append(self._pick(source, draw))
        made = {s: _samples(self.components[s].samples, picks) for s, picks in by_source.items()}
        return [next(made[source]) for source, _ in draws]

    def describe(self, samples: int) -> list[str]:
        """Each source's share, and the epochs over it that the first `samples` draws make."""
        return self._describe([c.weight for c in self.components], self._order.counts(samples))

    def describe_distinct(self, limit: int | None) -> list[str]:
        counts = self._distinct_counts(limit)
        return self._describe(list(map(Fraction, counts)), counts)

    def _pick(self, source: int, draw: int) -> Pick:
        size = len(self.components[source].samples)
        epoch, at = divmod(draw, size)
        epoch_seed = derive_seed(self._seed, source, epoch)
        item = shuffled(at, size, epoch_seed)
        return Pick(item, epoch_seed, derive_seed(epoch_seed, item))

    def _distinct_counts(self, limit: int | None) -> list[int]:
        """By the weights, but the turns of a source that has run out go to the others."""
        sizes = [len(component.samples) for component in self.components]
        if not limit or limit >= sum(sizes):
            return sizes
        counts = [0] * len(sizes)
        while missing := limit - sum(counts):
            left = [source for source, size in enumerate(sizes) if counts[source] < size]
            turns = Interleaving([self.components[source].weight for source in left])
            for source, count in zip(left, turns.counts(missing), strict=True):
                counts[source] = min(sizes[source], counts[source] + count)
        return counts

    def _describe(self, weights: list[Fraction], counts: list[int]) -> list[str]:
        lines, total = [], sum(weights)
        for component, weight, count in zip(self.components, weights, counts, strict=True):
            size = len(component.samples)
            epochs = f"{count / size:,.2f}" if 10 * count >= size else f"{count / size:.2g}"
            lines.append(
                f"{component.name}: share {float(weight / total):.1%}, "
                f"{epochs} epochs over {size:,} samples"
            )
            if not count:
                lines.append("  its weight is too small for it to be drawn")
            lines.extend(f"  {note}" for note in component.samples.notes)
        return lines


def _samples[Sample](samples: SampleSet[Sample], picks: list[Pick]) -> Iterator[Sample]:
    if isinstance(samples, BulkSampleSet):
        return (sample for some in batched(picks, _BULK) for sample in samples.sample_many(some))
    return (samples.sample(*pick) for pick in picks)
