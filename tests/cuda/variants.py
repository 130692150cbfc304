"""Between them, these use every layer that the two kernel sets implement differently."""

LLAMA = {"positions": "rope", "norm": "rmsnorm", "activation": "swiglu", "bias": False}
VARIANTS = {
    "bert": {"family": "bert"},
    "bert-post-norm": {"family": "bert", "norm_position": "post", "activation": "gelu_tanh"},
    "gpt": {"family": "gpt", "activation": "gelu_tanh"},
    "llama": {"family": "gpt", **LLAMA, "kv_heads": 2, "window": 9, "tie_embeddings": False},
    "blt": {
        "family": "blt",
        "kv_heads": 2,
        "local": {"hidden_size": 64, "heads": 4, "decoder_layers": 2, "window": 9},
        "ngrams": {"rows": 101},
    },
}
