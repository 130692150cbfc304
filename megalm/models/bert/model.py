import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megalm.models.bert.config import BertConfig
from megalm.nn import NO_TARGET, Batch, StageContext
from megalm.nn.stack import Stack
from megalm.parallel.context import own_tokens, rows_at, share_of_rows

_AT_ONCE = 1024  # masked tokens whose logits are held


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

    def losses(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        losses = {}
        if "swapped" in batch.arrays:
            logits, is_own = self._order_logits(hidden, batch)
            swapped = torch.where(is_own, batch.tensor("swapped"), NO_TARGET)
            loss = F.cross_entropy(logits, swapped, ignore_index=NO_TARGET, reduction="sum")
            losses["sentence_order"] = loss
        masked = share_of_rows(hidden, batch.tensor("masked_at"), self.context_group)
        return losses | {"masked_lm": self.token_loss(masked, batch.tensor("targets"))}

    def assess(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        hidden = self.states(batch)
        masked = share_of_rows(hidden, batch.tensor("masked_at"), self.context_group)
        guesses = torch.cat([self._best_ids(some) for some in masked.split(_AT_ONCE)])
        targets = own_tokens(batch.tensor("targets"), self.context_group)
        hits = {"masked_lm": (guesses == targets).sum()}
        if "swapped" in batch.arrays:
            logits, is_own = self._order_logits(hidden, batch)
            is_hit = logits.argmax(dim=1) == batch.tensor("swapped")
            hits["sentence_order"] = (is_hit & is_own).sum()
        return self.losses(hidden, batch), hits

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

    def _order_logits(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """And whether each sample begins on this context rank."""
        first_tokens, is_own = rows_at(hidden, batch.tensor("sample_starts"), self.context_group)
        return self.order_head(torch.tanh(self.pooler(first_tokens[:, 0]))).float(), is_own

    def before_output_layer(self, hidden: Tensor) -> Tensor:
        return self.head_norm(F.gelu(self.head_dense(hidden), approximate=self._gelu_form))
