from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megalm.kernels import fp8
from megalm.models.bert.config import BertConfig
from megalm.nn import NO_TARGET, Batch, StageContext
from megalm.nn.stack import Stack
from megalm.parallel.context import own_tokens, rows_at, share_of_rows

_AT_ONCE = 1024  # masked tokens whose logits are held


class _ScoredStates(NamedTuple):
    """The final states that this rank's losses read, each [rows, 1, hidden]."""

    masked: Tensor
    first_tokens: Tensor | None = None  # of each sample, if the sentence order is predicted
    swapped: Tensor | None = None  # their targets; NO_TARGET where another context rank has one


class Bert(Stack):
    def __init__(self, config: BertConfig, context: StageContext) -> None:
        super().__init__(config, context, config.has_embedding_norm, config.token_types)
        self._gelu_form = "tanh" if config.activation == "gelu_tanh" else "none"
        width = config.hidden_size
        if context.is_last:
            if config.sentence_order:
                self.pooler = torch.nn.Linear(width, width)
                self.order_head = torch.nn.Linear(width, 2)
            self.head_dense = torch.nn.Linear(width, width, bias=config.bias)
            self.head_norm = self.norm(self.head_config)
        self.add_output_layer(bias=config.output_bias)

    def forward(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        if not self.post_process:
            return self.states(batch)
        return self._losses(self._scored_states(batch), batch)

    def assess(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        states = self._scored_states(batch)
        guesses = torch.cat([self._best_ids(some) for some in states.masked.split(_AT_ONCE)])
        targets = own_tokens(batch.tensor("targets"), self.context_group)
        hits = {"masked_lm": (guesses == targets).sum()}
        if states.first_tokens is not None and states.swapped is not None:
            orders = self._order_logits(states.first_tokens).argmax(dim=1)
            hits["sentence_order"] = (orders == states.swapped).sum()
        return self._losses(states, batch), hits

    def _losses(self, states: _ScoredStates, batch: Batch) -> dict[str, Tensor]:
        losses = {}
        if states.first_tokens is not None and states.swapped is not None:
            logits = self._order_logits(states.first_tokens)
            losses["sentence_order"] = F.cross_entropy(
                logits, states.swapped, ignore_index=NO_TARGET, reduction="sum"
            )
        losses["masked_lm"] = self.token_loss(states.masked, batch.tensor("targets"))
        return losses

    def _scored_states(self, batch: Batch) -> _ScoredStates:
        """Run the last stage. If it can, its last MLP sees only the tokens that are read."""
        masked_at, has_order = batch.tensor("masked_at"), "swapped" in batch.arrays
        if self.can_select and not has_order:
            return _ScoredStates(self.states(batch, masked_at))
        if self.can_select:
            starts = batch.tensor("sample_starts")
            padded_starts = F.pad(starts, (0, -len(starts) % fp8.ALIGNMENT))
            hidden = self.states(batch, torch.cat([masked_at, padded_starts]))
            masked, first_tokens = hidden.split([len(masked_at), len(padded_starts)])
            return _ScoredStates(masked, first_tokens[: len(starts)], batch.tensor("swapped"))
        hidden = self.states(batch)
        masked = share_of_rows(hidden, masked_at, self.context_group)
        if not has_order:
            return _ScoredStates(masked)
        first_tokens, is_here = rows_at(hidden, batch.tensor("sample_starts"), self.context_group)
        swapped = torch.where(is_here, batch.tensor("swapped"), NO_TARGET)
        return _ScoredStates(masked, first_tokens, swapped)

    def _best_ids(self, hidden: Tensor) -> Tensor:
        """Over the rows of the vocabulary that all tensor ranks hold."""
        logits, head = self._head(hidden, None), self.output_layer
        logits[:, max(head.real_rows, 0) :] = -torch.inf
        best, ids = logits.max(dim=1)
        if (ranks := self.tp_group.size()) == 1:
            return ids
        own = torch.stack([best.double(), (ids + head.first_id).double()])
        dist.all_gather(list(every := own.new_empty(ranks, *own.shape)), own, group=self.tp_group)
        return every[:, 1].gather(0, every[:, 0].argmax(dim=0, keepdim=True))[0].long()

    def _order_logits(self, first_tokens: Tensor) -> Tensor:
        return self.order_head(torch.tanh(self.pooler(first_tokens[:, 0]))).float()

    def before_output_layer(self, hidden: Tensor) -> Tensor:
        return self.head_norm(F.gelu(self.head_dense(hidden), approximate=self._gelu_form))
