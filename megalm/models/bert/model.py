import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.config import BertConfig
from megalm.models.family import NO_TARGET, Batch, Site
from megalm.models.layers import transformer_config
from megalm.models.stack import Stack


class Bert(Stack):
    def __init__(self, shape: BertConfig, site: Site) -> None:
        super().__init__(
            shape,
            transformer_config(shape, site, activation=shape.activation),
            site,
            causal=False,
            post_norm=shape.norm_position == "post",
            embedding_norm=shape.has_embedding_norm,
            token_types=shape.token_types,
        )
        self._gelu_form = "tanh" if shape.activation == "gelu_tanh" else "none"
        self._has_order_head = shape.sentence_order
        width = shape.hidden_size
        if site.is_last:
            if shape.sentence_order:
                self.pooler = torch.nn.Linear(width, width)
                self.order_head = torch.nn.Linear(width, 2)
            self.head_dense = torch.nn.Linear(width, width)
            self.head_norm = self.norm(self.head_config)
        self.add_output_layer(bias=shape.output_bias)

    def losses(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        losses = {}
        if self._has_order_head:
            first_tokens = hidden.index_select(0, batch.tensor("row_starts"))[:, 0]
            logits = self.order_head(torch.tanh(self.pooler(first_tokens))).float()
            losses["sentence_order"] = F.cross_entropy(
                logits, batch.tensor("swapped"), ignore_index=NO_TARGET, reduction="sum"
            )
        masked = hidden.index_select(0, batch.tensor("masked_at"))
        return losses | {"masked_lm": self.token_loss(masked, batch.tensor("targets"))}

    def before_output_layer(self, hidden: Tensor) -> Tensor:
        return self.head_norm(F.gelu(self.head_dense(hidden), approximate=self._gelu_form))
