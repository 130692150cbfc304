"""Scoring a whole model on rows. Several processes share them out, each with its own model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from megalm.data.mixture import Samples
from megalm.models.family import Family, Model
from megalm.runtime.groups import solitary
from megalm.runtime.seeds import derive_seed
from megalm.runtime.team import Team

_ACCURACIES = {"masked_lm": "masked_token_accuracy", "sentence_order": "sentence_order_accuracy"}

Sums = dict[tuple[str, str], float]  # by kind and loss term


@dataclass(frozen=True)
class Assessment:
    terms: Sequence[str]  # the first is over the vocabulary
    batches: list[Sums]

    def figures(self) -> dict[str, float]:
        """The sums are exact, so the same however the batches were shared out."""
        sums = {key: math.fsum(b[key] for b in self.batches) for key in self.batches[0]}

        def mean(kind: str, term: str) -> float:
            return sums[kind, term] / max(sums["targets", term], 1)

        losses = {f"{term}_loss": mean("loss", term) for term in self.terms}
        first = self.terms[0]
        figures = {"loss": sum(losses.values()), **(losses if len(losses) > 1 else {})}
        figures["perplexity"] = math.exp(min(mean("loss", first), 700))
        if sums["bytes", first]:
            figures["bits_per_byte"] = sums["loss", first] / math.log(2) / sums["bytes", first]
        figures |= {_ACCURACIES[term]: mean(kind, term) for kind, term in sums if kind == "hits"}
        return figures | {kind: int(sums[kind, first]) for kind in ("samples", "tokens", "targets")}


def together(parts: Iterable[Assessment]) -> Assessment:
    first, *others = parts
    return Assessment(first.terms, [*first.batches, *chain(*(part.batches for part in others))])


@torch.no_grad()
def assess(
    model: Model, family: Family[Any], samples: Samples[Any], rows: int, seed: int, team: Team
) -> Assessment:
    """Every sample once, `rows` at a time. Collective."""

    def sums_from(start: int) -> Sums:
        items = range(start, min(start + rows, len(samples)))
        (batch,) = family.collate([[samples.row(i, seed, derive_seed(seed, i)) for i in items]])
        losses, hits = model.assess(batch)
        tallies = {"samples": len(items), "tokens": batch.tokens, "bytes": batch.target_bytes}
        kinds: dict[str, dict[str, Any]] = {"loss": losses, "hits": hits, "targets": batch.counts}
        sums = {(kind, term): float(own[term]) for kind, own in kinds.items() for term in own}
        return sums | {(kind, family.terms[0]): count for kind, count in tallies.items()}

    with solitary():
        return Assessment(family.terms, team.map(sums_from, range(0, len(samples), rows)))
