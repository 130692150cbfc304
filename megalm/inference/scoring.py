"""Scoring a whole model on rows, in one process."""

from itertools import batched
from typing import Any

import torch

from megalm.data.mixture import Samples
from megalm.models.family import Family, Model
from megalm.models.scores import Amounts, Scores
from megalm.runtime.groups import solitary
from megalm.runtime.seeds import derive_seed


@torch.no_grad()
def score(model: Model, family: Family[Any], samples: Samples[Any], rows: int, seed: int) -> Scores:
    """Every sample once, `rows` at a time."""
    amounts = Amounts.of([], family.terms)
    sums = torch.zeros_like(amounts.counts)
    with solitary():
        for items in batched(range(len(samples)), rows):
            (batch,) = family.collate([[samples.row(i, seed, derive_seed(seed, i)) for i in items]])
            losses = model(batch)
            sums += torch.stack([losses[term] for term in family.terms])
            amounts += Amounts.of([batch], family.terms)
    return amounts.scores(sums)
