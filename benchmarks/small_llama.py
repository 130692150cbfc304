"""The small run on which `muon.py` and `averaging.py` compare held-out losses: a Llama on bytes."""

from pathlib import Path
from typing import Any

SMALL_LLAMA = {
    "family": "gpt",
    "positions": "rope",
    "norm": "rmsnorm",
    "activation": "swiglu",
    "bias": False,
    "layers": 2,
    "hidden_size": 64,
    "heads": 4,
    "ffn_size": 176,
    "tie_embeddings": False,
}


def small_llama_sections(training: Path, held_out: Path, steps: int) -> dict[str, Any]:
    """Return the config's sections for the model, the data, the batches and the evaluation."""
    return {
        "model": SMALL_LLAMA,
        "tokenizer": {"name": "bytes"},
        "data": {
            "blend": str(training.resolve()),
            "validation": str(held_out.resolve()),
            "split": "1,0,0",
            "seq_length": 64,
        },
        "train": {
            "steps": steps,
            "global_batch_size": 32,
            "micro_batch_size": 32,
            "precision": "fp32",
        },
        "eval": {"every": steps, "batches": 80},
    }
