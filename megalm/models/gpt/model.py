import torch
from torch import Tensor

from megalm.backends.segments import KeyValueCache, Segments
from megalm.config import GptConfig
from megalm.models.family import Batch, Site
from megalm.models.layers import transformer_config
from megalm.models.stack import Stack


class Gpt(Stack):
    def __init__(self, shape: GptConfig, site: Site) -> None:
        rope = shape.positions == "rope"
        config = transformer_config(
            shape,
            site,
            activation=shape.activation,
            bias=shape.bias,
            rms_norm=shape.norm == "rmsnorm",
            rope="halves" if rope else None,
            window=shape.window,
        )
        super().__init__(
            shape, config, site, causal=True, rope_base=shape.rope_base if rope else None
        )
        self.add_output_layer(bias=False)

    def losses(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"next_token": self.token_loss(hidden, batch.tensor("targets"))}

    def packed_logits(self, ids: Tensor, positions: Tensor, segments: Segments) -> Tensor:
        """For a whole model: [tokens, vocabulary] from [tokens]."""
        hidden = self._transform(self._embed(ids, positions, None), segments)
        return self.vocabulary_logits(hidden)

    def continued_logits(self, ids: Tensor, cache: KeyValueCache) -> Tensor:
        """Of the ids that follow those in the cache."""
        segments = cache.next(len(ids), ids.device)
        positions = segments.first_position + torch.arange(len(ids), device=ids.device)
        return self.packed_logits(ids, positions, segments)
