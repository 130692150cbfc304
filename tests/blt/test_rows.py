"""Patch rules over many documents, and the rows that are cut from them."""

import numpy as np
import pytest

from megalm.config import PatchingConfig
from megalm.data.patches import store
from megalm.data.patches.rules import finished_lengths, patch_ends
from megalm.data.spans import Spans
from megalm.models.blt import samples
from megalm.models.blt.samples import ScoredRows, TrainingRows
from tests.blt.making import byte_ids, texts
from tests.helpers import corpus_of

RULES = [
    {"threshold": 1.5},
    {"threshold": 0.5, "monotonic": True},
    {"threshold": 1.0, "min_rise": 0.0, "max_length": 3},
    {"mode": "space"},
    {"mode": "space", "max_length": 2},
    {"mode": "static", "size": 5},
]


def lengths_alone(rule, ids, entropies=None):
    return finished_lengths(patch_ends(rule, np.array(ids), entropies, np.array([0]))).tolist()


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_documents_get_the_same_patches_alone_and_together(rule):
    rule, rng = PatchingConfig(**rule), np.random.default_rng(0)
    documents = [byte_ids(text) for text in ["", *texts(20, 40), "a", "", " b"]]
    entropies = [rng.exponential(size=len(ids)).astype(np.float16) for ids in documents]
    edges = np.cumsum([0, *map(len, documents)])
    together = store.Block(np.concatenate(documents), np.concatenate(entropies), edges)
    alone = [lengths_alone(rule, *pair) for pair in zip(documents, entropies, strict=True)]
    assert together.patch_lengths(rule).tolist() == [n for lengths in alone for n in lengths]


@pytest.fixture(params=[{"mode": "space"}, {"mode": "static", "size": 13}], ids=str)
def patched(request, tmp_path, monkeypatch):
    """Some documents of a corpus, with each of their patches as a list of ids."""
    monkeypatch.setattr(store, "_BLOCK_TOKENS", 500)
    monkeypatch.setattr(samples, "_MARK_EVERY", 16)
    monkeypatch.setattr(samples, "_SCAN_PATCHES", 64)
    rule, documents = PatchingConfig(**request.param), [byte_ids(text) for text in texts()]
    corpus = corpus_of(tmp_path, [[ids[:3], ids[3:]] for ids in documents])
    chosen = Spans(np.array([[2, 9], [11, 12], [20, 30]]))
    own = [documents[n] for n in chosen]
    patches = [p.tolist() for d in own for p in np.split(d, np.cumsum(lengths_alone(rule, d))[:-1])]
    return (corpus, store.open_patches(corpus, rule)[0], chosen), patches


@pytest.mark.parametrize("most_bytes", [40, 1000])
@pytest.mark.parametrize("pass_seed", [0, 12345])
def test_training_rows_follow_the_packing_steps(patched, most_bytes, pass_seed):
    part, patches = patched
    rows = TrainingRows(*part, 8, most_bytes)
    assert len(rows) == -(-len(patches) // 8)
    dropped = cut = 0
    for item in range(len(rows)):
        own = [patches[(pass_seed + 8 * item + n) % len(patches)] for n in range(8)]
        cut += sum(map(len, own))
        if len(own[0]) > 1:
            own = [own[0][:1], own[0][1:], *own[1:-1]]
        tokens = [token for patch in own for token in patch][: most_bytes + 1]
        ends = [n == len(patch) - 1 for patch in own for n in range(len(patch))]
        row = rows.row(item, pass_seed, 0)
        assert (row.ids.tolist(), row.targets.tolist()) == (tokens[:-1], tokens[1:])
        assert row.ends.tolist() == ends[: len(tokens) - 1]
        dropped += row.dropped
    kept = sum(len(rows.row(item, pass_seed, 0).ids) + 1 for item in range(len(rows)))
    assert kept + dropped == cut
    if not pass_seed:
        assert f"drops about {dropped / cut:.1%} of the bytes" in rows.notes[0]
        assert ("model.row_bytes" in rows.notes[0]) == (most_bytes == 40)


@pytest.mark.parametrize(("length", "most_bytes"), [(2, 1), (8, 5), (8, 40), (500, 10_000)])
def test_evaluation_has_every_token_as_a_target_once(patched, length, most_bytes):
    part, patches = patched
    scored = ScoredRows(*part, length, most_bytes)
    rows = [scored.row(item, 0, 0) for item in range(len(scored))]
    tokens = [token for patch in patches for token in patch]
    assert np.concatenate([row.ids for row in rows]).tolist() == tokens[:-1]
    assert np.concatenate([row.targets for row in rows]).tolist() == tokens[1:]
    ends = np.array([n == len(patch) - 1 for patch in patches for n in range(len(patch))])
    ends[np.cumsum([0, *(len(row.ids) for row in rows)])] = True
    assert np.concatenate([row.ends for row in rows]).tolist() == ends[:-1].tolist()
    assert all(len(row.ids) <= most_bytes and row.ends.sum() < length for row in rows)
