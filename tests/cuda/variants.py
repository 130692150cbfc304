"""Between them, these use every layer that the two kernel sets implement differently."""

LLAMA = {"positions": "rope", "norm": "rmsnorm", "activation": "swiglu", "bias": False}
VARIANTS = {
    "bert": {"family": "bert"},
    "bert-post-norm": {"family": "bert", "norm_position": "post", "activation": "gelu_tanh"},
    "gpt": {"family": "gpt", "activation": "gelu_tanh"},
    "llama": {"family": "gpt", **LLAMA, "kv_heads": 2, "window": 9, "tie_embeddings": False},
}
