"""Helpers that export a model, load it in `transformers` and compare the two."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from megalm.cli import main
from tests.helpers import write_config

OLDER = Path(os.environ.get("MEGALM_OLDER_TRANSFORMERS", Path(sys.prefix, "transformers-4.57")))
needs_older = pytest.mark.skipif(
    not (OLDER / "transformers").is_dir(),
    reason=f"transformers 4.57 is not in {OLDER}, where `make setup` puts it",
)

LLAMA = {"positions": "rope", "norm": "rmsnorm", "activation": "swiglu", "bias": False}
CLASSES = {
    "MegatronBert": {"family": "bert"},
    "Bert": {"family": "bert", "norm_position": "post", "activation": "gelu_tanh"},
    "GPT2": {"family": "gpt", "activation": "gelu_tanh"},
    "Llama": {"family": "gpt", **LLAMA, "kv_heads": 2, "tie_embeddings": False, "rope_base": 500},
    "Blt": {"family": "blt", "local": {"window": 64}},
}


def config_of(directory, model):
    settings = f"model={json.dumps({'layers': 2} | model)}", "train.steps=2"
    return write_config(directory, model["family"]), *settings


def export(source, to, *flags):
    main(["export", str(source), "--to", str(to), *flags])
    return to


def refusal(capsys, *words, status="2"):
    """Run a command that must exit with `status`, and return its standard error."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match=status):
        main(list(map(str, words)))
    return capsys.readouterr().err


def load_theirs(folder, is_bert):
    auto = hf.AutoModelForMaskedLM if is_bert else hf.AutoModelForCausalLM
    model, loading = auto.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not loading["missing_keys"]
    return model


@torch.no_grad()
def largest_difference(ours, theirs, length=20, lowest=4):
    """Return the largest difference between two models' logits on a padded batch."""
    shape, generator = ours.config.model, torch.Generator().manual_seed(1)
    ids = torch.randint(lowest, shape.vocab_size, (3, length), generator=generator)
    real = torch.arange(length) < torch.tensor([[length], [7], [12]])
    inputs = {"input_ids": ids, "attention_mask": real.long()}
    if getattr(shape, "token_types", 0) > 1:
        inputs["token_type_ids"] = ids % 2
    if shape.family == "blt":
        inputs["patch_lengths"] = torch.tensor([[1, 4, 2, 6, length - 12]] * 3)
    return (theirs(**inputs).logits - ours.logits(**inputs))[real].abs().max().item()
