import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.models.bert.config import BertConfig
from megalm.nn import NO_TARGET, Batch, StageContext
from megalm.nn.stack import Stack
from megalm.parallel.context import rows_at, share_of_rows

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
        masked = hidden.index_select(0, batch.tensor("masked_at"))
        guesses = [self.vocabulary_logits(some).argmax(dim=1) for some in masked.split(_AT_ONCE)]
        hits = {"masked_lm": (torch.cat(guesses) == batch.tensor("targets")).sum()}
        if "swapped" in batch.arrays:
            orders = self._order_logits(hidden, batch)[0].argmax(dim=1)
            hits["sentence_order"] = (orders == batch.tensor("swapped")).sum()
        return self.losses(hidden, batch), hits

    def _order_logits(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """And whether each sample begins on this context rank."""
        first_tokens, is_own = rows_at(hidden, batch.tensor("sample_starts"), self.context_group)
        return self.order_head(torch.tanh(self.pooler(first_tokens[:, 0]))).float(), is_own

    def before_output_layer(self, hidden: Tensor) -> Tensor:
        return self.head_norm(F.gelu(self.head_dense(hidden), approximate=self._gelu_form))
