from torch import Tensor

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
            kv_heads=shape.key_value_heads,
            rms_norm=shape.norm == "rmsnorm",
            rope=rope,
            window=shape.window,
        )
        super().__init__(
            shape, config, site, causal=True, rope_base=shape.rope_base if rope else None
        )
        self.add_output_layer(bias=False)

    def losses(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"next_token": self.token_loss(hidden, batch.tensor("targets"))}
