"""ModernBERT's peers: padded rows on SDPA, and packed rows on FlexAttention."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peer_inputs import Step, random_ids, round_up, scored_share
from peer_transformers import autocast_step, transformers_model
from torch import Tensor
from workloads import MICRO_BATCHES, Workload


def modernbert_step(work: Workload, attention: str, batches: list[dict[str, Any]]) -> Step:
    """Each batch has the encoder's arguments. The head sees only the masked tokens, as under
    `sparse_prediction`, but with their places known in advance, so that the graph has no break."""
    with torch.device("cuda"):
        model = transformers_model(work.model, work.vocabulary, work.length).train()
    model.set_attn_implementation(attention)

    @torch.compile
    def loss_of(masked_at: Tensor, **inputs: Any) -> Tensor:
        hidden = model.model(**inputs).last_hidden_state.flatten(0, 1)[masked_at]
        logits = model.decoder(model.head(hidden))
        return F.cross_entropy(logits.float(), inputs["input_ids"].flatten()[masked_at])

    return autocast_step(work, model, [partial(loss_of, **batch) for batch in batches])


def masked_places(work: Workload, real: Tensor, tokens: float) -> Tensor:
    """Return indices into the flattened batch: as many in each, so that the shapes are static."""
    places = real.flatten().nonzero()[:, 0]
    count = round_up(round(scored_share(work) * tokens), 8)
    return places[torch.randint(len(places), (count,))].sort().values.cuda()


def padded_modernbert_step(work: Workload, lengths: np.ndarray) -> Step:
    batches = []
    for row_lengths in torch.from_numpy(lengths):
        real = torch.arange(round_up(int(row_lengths.max()), 8)) < row_lengths[:, None]
        batch = {"input_ids": random_ids(work, real.shape).cuda(), "attention_mask": real.cuda()}
        batch["masked_at"] = masked_places(work, real, lengths.sum() / MICRO_BATCHES)
        batches.append(batch)
    return modernbert_step(work, "sdpa", batches)


def packed_modernbert_step(work: Workload, lengths: np.ndarray) -> Step:
    """Pack the step's samples into rows of one length, with their block masks made in advance."""
    rows: list[list[int]] = [[] for _ in range(MICRO_BATCHES)]
    for length in sorted(lengths.tolist(), reverse=True):
        min(rows, key=sum).append(length)
    size = round_up(max(map(sum, rows)), 128)
    batches = []
    for row in rows:
        segments = torch.tensor([*row, size - sum(row)])  # the padding is a segment too
        segment_of = torch.arange(len(segments)).repeat_interleave(segments)
        positions = torch.cat([torch.arange(length) for length in segments.tolist()])
        batch = {
            "input_ids": random_ids(work, (1, size)).cuda(),
            "position_ids": positions[None].cuda(),
            "attention_mask": block_masks(segment_of.cuda(), work.model["window"]),
            "masked_at": masked_places(work, segment_of < len(row), lengths.sum() / len(rows)),
        }
        batches.append(batch)
    return modernbert_step(work, "flex_attention", batches)


def block_masks(segment_of: Tensor, window: int) -> dict[str, Any]:
    """Return FlexAttention's masks for ModernBERT's two kinds of layer."""
    from torch.nn.attention.flex_attention import create_block_mask

    def same_segment(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return segment_of[query] == segment_of[key]

    def nearby(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return same_segment(batch, head, query, key) & ((query - key).abs() < window)

    size = len(segment_of)
    rules = {"full_attention": same_segment, "sliding_attention": nearby}
    masks = {kind: create_block_mask(rule, None, None, size, size) for kind, rule in rules.items()}
    torch.cuda.empty_cache()  # of the dense masks that these were made from
    return masks
