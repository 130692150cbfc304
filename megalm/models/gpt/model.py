import torch
from torch import Tensor

from megalm.config import GptConfig
from megalm.family.base import Batch, StageContext
from megalm.kernels.segments import KeyValueCache, Segments
from megalm.nn.layer import transformer_config
from megalm.nn.stack import Stack


class Gpt(Stack):
    def __init__(self, model_config: GptConfig, context: StageContext) -> None:
        rope = model_config.positions == "rope"
        config = transformer_config(
            model_config,
            context,
            activation=model_config.activation,
            bias=model_config.bias,
            rms_norm=model_config.norm == "rmsnorm",
            rope="halves" if rope else None,
            window=model_config.window,
        )
        super().__init__(
            model_config,
            config,
            context,
            causal=True,
            rope_base=model_config.rope_base if rope else None,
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
