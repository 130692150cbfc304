"""`transformers`' Llama: RoPE, RMSNorm and SwiGLU."""

from typing import ClassVar

from megalm.config import LayerConfig
from megalm.config.tracked import TrackedConfig
from megalm.family.adapter import WORDS, StateDictAdapter, layer, norm, same
from megalm.family.hf_class import Keys, Settings, stack_keys
from megalm.models.gpt.config import GptConfig
from megalm.models.gpt.hf.decoder import Decoder

SILU = ("silu", "swish")
GATED = {"positions": "rope", "norm": "rmsnorm", "activation": "swiglu"}
_LAYER = (
    *("input_layernorm", "post_attention_layernorm"),
    *(f"self_attn.{x}_proj" for x in "qkvo"),
    *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
)


class Llama(Decoder):
    name, model_type = "Llama", "llama"
    fixed: ClassVar[Settings] = GATED
    handled: ClassVar[tuple[str, ...]] = ("kv_heads", "rope_base")
    keys: ClassVar[Keys] = {
        **stack_keys(32, 4096, 32, 11008),
        "vocab_size": ("vocab_size", 32_000),
        "max_positions": ("max_position_embeddings", 2048),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tie_embeddings": ("tie_word_embeddings", False),
        "bias": ("attention_bias", False),
        "attention_dropout": ("attention_dropout", 0.0),
    }

    def read(self, file: TrackedConfig) -> None:
        super().read(file)
        read_gated(file, 10_000.0)
        file.only(is_causal=True)
        file.choose("mlp_bias", {file.result.native["model.bias"]: None}, False)

    def write(self, config: GptConfig, seq_length: int) -> Settings:
        own = gated_settings(config, config.max_positions) | {"mlp_bias": config.bias}
        return super().write(config, seq_length) | own

    def adapter(self, config: GptConfig) -> StateDictAdapter:
        mappings = {WORDS: same("model.embed_tokens.weight", config.vocabulary, config.hidden_size)}
        for n in range(config.layers):
            mappings |= layer(f"decoder.layers.{n}", f"model.layers.{n}", _LAYER, config)
        mappings |= norm("decoder.final_layernorm", "model.norm", config)
        return StateDictAdapter(mappings | self.output_layer(config))


def read_gated(file: TrackedConfig, rope_base: float) -> None:
    """What every stack of such layers has beside its sizes."""
    settings = file.result.native
    file.map("model.kv_heads", "num_key_value_heads")
    rope = "rope_scaling" if file.peek("rope_scaling") else "rope_parameters"
    file.map("model.rope_base", f"{rope}.rope_theta", file.get("rope_theta", rope_base))
    head_size = settings["model.hidden_size"] // max(settings["model.heads"], 1)
    file.only(hidden_act=SILU, head_dim=(None, head_size), partial_rotary_factor=1.0)
    for section in ("rope_parameters", "rope_scaling"):
        file.under(section).only(rope_type="default", type="default", partial_rotary_factor=1.0)


def gated_settings(stack: LayerConfig, positions: int | None) -> Settings:
    return {
        "num_hidden_layers": stack.layers,
        "hidden_size": stack.hidden_size,
        "num_attention_heads": stack.heads,
        "num_key_value_heads": stack.key_value_heads,
        "intermediate_size": stack.ffn_width,
        "max_position_embeddings": positions,
        "hidden_act": "silu",
        "rms_norm_eps": stack.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": stack.rope_base},
        "rope_theta": stack.rope_base,  # where releases before 5, and most servers, look for it
    }
