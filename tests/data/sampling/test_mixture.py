"""A mixture reads whole epochs of its sources, in the ratio of their weights."""

from collections import Counter
from fractions import Fraction
from itertools import batched, pairwise

import numpy as np
import pytest

from megalm.data.sampling.mixture import Component, Mixture
from tests.data.sampling.fake_samples import BulkNumbers, Numbers


def mixture(seed=1):
    sources = [Component("a", Fraction(3), Numbers(20)), Component("b", Fraction(1), Numbers(50))]
    return Mixture(sources, seed)


def test_each_epoch_reads_every_sample_once_in_a_new_order():
    samples = [mixture().sample(0, draw) for draw in range(40)]
    first = [item for item, _ in samples[:20]]
    second = [item for item, _ in samples[20:]]
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert len({seed for _, seed in samples}) == 40
    assert first != [mixture(seed=2).sample(0, draw)[0] for draw in range(20)]


def random_sources(seed):
    """Return sources with weights from 1 to 10,000, and with 1 to 40 samples."""
    rng = np.random.default_rng(seed)
    return [
        Component(
            f"s{n}",
            Fraction(int(10 ** rng.uniform(0, 4))),
            (Numbers, BulkNumbers)[n % 2](int(rng.integers(1, 41))),
        )
        for n in range(rng.integers(2, 7))
    ]


@pytest.mark.parametrize("seed", range(8))
def test_a_blend_reads_whole_epochs_and_nothing_past_the_end_of_a_source(seed):
    sources = random_sources(seed)
    blend = Mixture(sources, seed)
    draws = [blend.draw(index) for index in range(500)]
    samples = blend.sample_many(draws)
    items = [[] for _ in sources]
    assert samples == [blend.sample(*draw) for draw in draws]
    assert blend.sample_many([]) == []
    for (source, _), (item, _) in zip(draws, samples, strict=True):
        items[source].append(item)
    for source, read in zip(sources, items, strict=True):
        share = source.weight / sum(other.weight for other in sources)
        assert abs(len(read) - 500 * share) <= len(sources) / 2
        for epoch in batched(read, len(source.samples)):
            assert len(set(epoch)) == len(epoch)
            assert set(epoch) <= set(range(len(source.samples)))


@pytest.mark.parametrize("seed", range(8))
def test_log_names_exactly_the_sources_that_are_never_drawn(seed):
    sources = random_sources(seed)
    blend = Mixture(sources, seed)
    for samples in (1, 10, 100, 1000):
        drawn = {sources[blend.draw(index)[0]].name for index in range(samples)}
        lines = pairwise(blend.describe(samples))
        named_in_log = {line.partition(":")[0] for line, note in lines if "too small" in note}
        assert named_in_log == {source.name for source in sources} - drawn


def test_shares_and_epochs_are_described():
    assert mixture().describe(80) == [
        "a: share 75.0%, 3.00 epochs over 20 samples each",
        "b: share 25.0%, 0.40 epochs over 50 samples each",
    ]
    assert mixture().describe(1)[-1] == "  its share is too small to give any of these samples"


@pytest.mark.parametrize(("limit", "counts"), [(8, [6, 2]), (40, [20, 20]), (None, [20, 50])])
def test_evaluation_draws_no_sample_twice(limit, counts):
    draws = mixture().distinct_draws(limit)
    assert len(set(draws)) == len(draws)
    assert list(Counter(source for source, _ in draws).values()) == counts
