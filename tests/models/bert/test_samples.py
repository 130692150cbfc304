"""BERT's masking follows its rule, and its passages, pairs and batches hold the right tokens."""

from collections import Counter
from dataclasses import astuple
from fractions import Fraction
from itertools import batched

import numpy as np
import pytest

from megalm.data.indexed.spans import Spans
from megalm.data.sampling.mixture import Component, Mixture
from megalm.models.bert.config import BertConfig
from megalm.models.bert.samples import PassageSamples
from megalm.models.bert.trimmed_samples import TrimmedSentences
from megalm.nn.packing import padded_size
from tests.helpers import CLS, MASK, PIECES, SEP, corpus_of, uneven_documents
from tests.models.bert.helpers import masker, original
from tests.models.helpers import single_rank_model


def mask_one(masks, ids, seed=0):
    return masks.mask([ids], [np.random.default_rng(seed)])[0]


def masked_rows(directory, count, **settings):
    """Rows of 512 tokens in two parts. Ids that leave 3 when divided by 4 continue a word."""
    rng, masks = np.random.default_rng(0), masker(directory, **settings)
    for seed in range(1, count + 1):
        ids = rng.integers(5, len(PIECES), size=512)
        ids[[0, 200, -1]] = CLS, SEP, SEP
        yield ids, *mask_one(masks, ids, seed)


@pytest.mark.parametrize("unit", ["token", "word", "ngram"])
def test_masking_holds_its_budget_and_its_80_10_10(tmp_path, unit):
    fates = Counter()
    for ids, hidden, chosen in masked_rows(tmp_path, 200, unit=unit):
        assert len(set(chosen)) == len(chosen) == 77
        assert not {0, 200, 511} & set(chosen)
        assert np.array_equal(np.delete(hidden, chosen), np.delete(ids, chosen))
        kept = hidden[chosen] == ids[chosen]
        fates.update(np.where(hidden[chosen] == MASK, "mask", np.where(kept, "kept", "other")))
    shares = {fate: count / fates.total() for fate, count in fates.items()}
    assert shares == pytest.approx({"mask": 0.8, "kept": 0.1, "other": 0.1}, abs=0.012)


@pytest.mark.parametrize(("unit", "whole"), [("token", False), ("word", True), ("ngram", True)])
def test_words_are_masked_whole(tmp_path, unit, whole):
    split_words = 0
    for ids, _, chosen in masked_rows(tmp_path, 20, unit=unit):
        is_chosen = np.isin(np.arange(512), chosen)
        joined = (ids[1:] % 4 == 3) & (ids[:-1] > SEP)
        split_words += (joined & (is_chosen[1:] != is_chosen[:-1])).sum()
    assert (split_words == 0) == whole


def plainly_chosen(ids, rng, unit, rate, max_words):
    """The rule, one token at a time. It shares only the order of its draws with the masker."""
    budget, chosen = max(1, round(rate * len(ids))), []
    text = [at for at, token in enumerate(ids) if token not in (CLS, SEP)]
    if unit != "token":
        words = []
        for at, token in enumerate(ids):
            if PIECES[token].startswith("##") and at - 1 in text:
                words[-1].append(at)
            else:
                words.append([at])
        odds = [1 / n for n in range(1, 1 + (max_words if unit == "ngram" else 1))]
        for first, draw in zip(rng.permutation(len(words)), rng.random(len(words)), strict=True):
            span = next(n for n in range(1, 99) if draw < sum(odds[:n]) / sum(odds))
            taken = []
            for word in words[first : first + span]:
                if word[0] not in text or len(chosen + taken + word) > budget:
                    break
                taken += word
            chosen += [] if set(taken) & set(chosen) else taken
    if len(chosen) < budget / 2:
        chosen = [text[at] for at in rng.permutation(len(text))[:budget]]
    return sorted(chosen)


@pytest.mark.parametrize("unit", ["token", "word", "ngram"])
@pytest.mark.parametrize("seed", range(6))
def test_rows_masked_together_each_follow_the_plain_rule(tmp_path, unit, seed):
    rng = np.random.default_rng(seed)
    settings = {"unit": unit, "rate": [0.15, 0.5, 1][seed % 3], "max_words": 2 + seed}

    def part():  # from empty to long, and from no word pieces to nothing else
        is_piece = rng.random(rng.choice([0, 1, 5, 60])) < rng.choice([0, 0.3, 0.9, 1])
        return [*np.where(is_piece, 7, 6), SEP]

    rows = [np.array([CLS, *part(), *(part() if n % 2 else [])]) for n in range(40)]
    rngs = [np.random.default_rng([seed, n]) for n in range(40)]
    for n, (hidden, chosen) in enumerate(masker(tmp_path, **settings).mask(rows, rngs)):
        expected = plainly_chosen(rows[n].tolist(), np.random.default_rng([seed, n]), **settings)
        assert chosen.tolist() == expected
        assert np.array_equal(np.delete(hidden, chosen), np.delete(rows[n], chosen))


def test_random_tokens_come_evenly_from_the_tokenizer_and_not_its_padding(tmp_path):
    hidden, _ = mask_one(masker(tmp_path, rate=1), np.array([CLS, *[6] * 200_000, SEP]))
    counts = np.bincount(hidden[1:-1])
    assert len(counts) == len(PIECES)
    assert np.delete(counts, [MASK, 6]) == pytest.approx(20_000 / len(PIECES), abs=40)


def test_a_row_that_is_one_long_word_is_masked_by_tokens(tmp_path):
    ids = np.array([CLS, 6, *[7] * 97, SEP])
    assert len(mask_one(masker(tmp_path, unit="word"), ids, 0)[1]) == 15


def test_ngram_lengths_fall_off_as_one_over_n(tmp_path):
    # So low a rate that spans seldom touch, on words of one token.
    masks, runs = masker(tmp_path, unit="ngram", rate=0.01), []
    for seed in range(30):
        _, chosen = mask_one(masks, np.array([CLS, *[6] * 20_000, SEP]), seed)
        runs += map(len, np.split(chosen, np.flatnonzero(np.diff(chosen) > 1) + 1))
    shares = np.bincount(runs)[1:4] / len(runs)
    assert shares == pytest.approx(np.array([6, 3, 2]) / 11, abs=0.03)


@pytest.mark.parametrize(
    ("length", "count"), [(3, 1), (10, 2), (22, 3), (30, 4), (50, 8), (128, 19)]
)
def test_the_count_is_the_rounded_rate_and_at_least_one(tmp_path, length, count):
    ids = np.array([CLS, *[6] * (length - 2), SEP])
    assert len(mask_one(masker(tmp_path), ids, 0)[1]) == count


@pytest.mark.parametrize("pad", [0, 4, 150])
def test_the_pad_id_makes_no_difference(tmp_path, pad):
    """Id 0 is an ordinary word unless it is the pad."""
    shards = ["w0", *PIECES[1:4], "w4", *PIECES[5:], "[UNK]"]
    ids = np.array([CLS, *[0, 8, 9] * 20, SEP])
    expected = mask_one(masker(tmp_path, shards, rate=0.5), ids, 1)
    shards[pad] = "[PAD]"
    hidden, chosen = mask_one(masker(tmp_path, shards, rate=0.5), ids, 1)
    assert np.array_equal(hidden, expected[0])
    assert np.array_equal(chosen, expected[1])
    assert 0 in ids[chosen]


def numbered(shape):
    """Documents whose tokens count upwards from 1000 times their number, plus 10."""
    starts = [np.cumsum([1000 * d + 10, *lengths]) for d, lengths in enumerate(shape)]
    return [[list(range(a, b)) for a, b in zip(s, s[1:], strict=False)] for s in starts]  # noqa: RUF007


def test_passages_lose_no_token_and_join_no_documents(tmp_path):
    documents = numbered([[3, 20], [8]])
    corpus = corpus_of(tmp_path, [[], *documents, [[7, 7]]])
    samples = PassageSamples(corpus, Spans(np.array([0, 3])), 10, masker(tmp_path))
    rows = [samples.sample(item, 0, item) for item in range(len(samples))]
    texts = [range(10, 18), range(18, 26), range(26, 33), range(1010, 1018)]
    assert [original(row) for row in rows] == [[CLS, *text, SEP] for text in texts]
    assert not any(row.token_types.any() for row in rows)


@pytest.mark.parametrize("stored_with_markers", [False, True])
def test_a_pair_is_two_neighbouring_halves_swapped_half_the_time(tmp_path, stored_with_markers):
    documents = numbered([[4, 3, 5], [6]])
    if stored_with_markers:
        documents = [[[CLS, *sentence, SEP] for sentence in document] for document in documents]
    corpus = corpus_of(tmp_path, documents)
    samples = TrimmedSentences(
        corpus, Spans(np.array([0, 2])), 32, masker(tmp_path), BertConfig(short_rows=0.0), 1
    )
    assert len(samples) == 1
    assert samples.notes == ["1 of 2 documents skipped: fewer than two sentences"]
    seen, masks = Counter(), set()
    for seed in range(400):
        row = samples.sample(0, 0, seed)
        ids = original(row)
        middle = ids.index(SEP)
        a, b = ids[1:middle], ids[middle + 1 : -1]
        assert (b + a if row.swapped else a + b) == list(range(10, 22))
        assert row.token_types.tolist() == [False] * (len(a) + 2) + [True] * (len(b) + 1)
        seen[row.swapped, len(b if row.swapped else a)] += 1
        masks.add(tuple(row.masked_at))
    assert seen == pytest.approx({(s, cut): 100 for s in (False, True) for cut in (4, 7)}, abs=30)
    assert len(masks) > 30


def test_the_longer_half_is_trimmed_at_both_ends_and_the_share_is_reported(tmp_path):
    corpus = corpus_of(tmp_path, numbered([[3, 597]]))  # Megatron would pass over this document
    samples = TrimmedSentences(
        corpus, Spans(np.array([0, 1])), 63, masker(tmp_path), BertConfig(short_rows=0.0), 1
    )
    assert samples.notes == ["model.overflow=trim drops 90.0% of the tokens; carry does not"]
    for seed in range(10):
        text = sorted(set(original(samples.sample(0, 0, seed))) - {CLS, SEP})
        assert text == [10, 11, 12, *range(text[3], text[3] + 57)]
        assert 200 < text[3] < 360


@pytest.mark.parametrize("seed", range(4))
def test_pairs_are_trimmed_as_if_one_token_at_a_time(tmp_path, seed):
    rng = np.random.default_rng(seed)
    documents, length = numbered(rng.integers(1, 30, size=(2, 2))), int(rng.integers(8, 40))
    corpus = corpus_of(tmp_path, documents)
    samples = TrimmedSentences(
        corpus, Spans(np.array([0, 2])), length, masker(tmp_path), BertConfig(short_rows=0.0), 1
    )
    for row in Mixture([Component("a", Fraction(1), samples)], seed).sample_many(
        [(0, n) for n in range(20)]
    ):
        ids = original(row)
        halves = documents[ids[1] // 1000][:: -1 if row.swapped else 1]
        sizes = [len(half) for half in halves]
        while sum(sizes) > length - 3:
            sizes[sizes[1] >= sizes[0]] -= 1
        expected = [CLS]
        for half, size in zip(halves, sizes, strict=True):
            expected += [*half[half.index(ids[len(expected)]) :][:size], SEP]
        assert ids == expected
        assert len(ids) == sum(sizes) + 3


@pytest.mark.parametrize("seed", range(3))
def test_a_row_is_the_same_whatever_is_made_with_it(tmp_path, seed):
    rng, masks = np.random.default_rng(seed), masker(tmp_path, unit="ngram")
    corpus = corpus_of(tmp_path, uneven_documents(seed))
    documents = Spans(np.array([[0, 20], [35, 60]]))
    sources = (
        PassageSamples(corpus, documents, 24, masks),
        TrimmedSentences(corpus, documents, 24, masks, BertConfig(short_rows=0.2), 1),
    )
    mixture = Mixture([Component("a", Fraction(1), samples) for samples in sources], seed)
    draws = [mixture.draw(index) for index in rng.integers(500, size=200).tolist()]
    alone = [astuple(mixture.sample(*draw)) for draw in draws]
    for size in (7, 200):
        together = [
            astuple(row) for some in batched(draws, size) for row in mixture.sample_many(some)
        ]
        np.testing.assert_equal(together, alone)


def test_short_rows_have_their_share(tmp_path):
    corpus = corpus_of(tmp_path, [[[6] * 10] * 8] * 500)
    samples = TrimmedSentences(
        corpus, Spans(np.array([0, 500])), 23, masker(tmp_path), BertConfig(short_rows=0.25), 1
    )
    lengths = np.array([len(samples.sample(item, 0, item).ids) for item in range(len(samples))])
    assert (lengths.min(), lengths.max()) == (5, 23)
    assert (lengths < 23).mean() == pytest.approx(0.25 * 18 / 19, abs=0.03)


def test_short_rows_cost_their_tokens_and_only_masked_ones_reach_the_head(tmp_path):
    corpus = corpus_of(tmp_path, [[[6] * length] for length in (40, 18, 75)])
    shape = {"family": "bert", "layers": 1, "hidden_size": 8, "heads": 2, "vocab_size": 203}
    with single_rank_model(tmp_path, shape | {"sentence_order": False}, 512) as (family, model):
        samples, seen = family.samples(corpus, Spans(np.array([0, 3])), True), []
        for module in (model.decoder, model.head_dense, model.output_layer):
            module.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        (batch,) = family.collate([[samples.sample(item, 0, 0) for item in range(3)]])
        model(batch)
    assert (batch.tokens, batch.counts) == (139, {"masked_lm": 6 + 3 + 12})
    assert seen == [144, 32, 32]


@pytest.mark.parametrize("tensor", [1, 2, 3, 8])
def test_batches_come_in_few_sizes_with_little_filler(tensor):
    sizes = {count: padded_size(count, tensor) for count in range(4096, 8192)}
    assert len(set(sizes.values())) <= 17
    assert all(
        size % (8 * tensor) == 0 and count <= size < 1.07 * count for count, size in sizes.items()
    )
