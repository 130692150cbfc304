"""The models and the layouts that the tests compare with training on one rank."""

import pytest

from megalm.kernels.torch import TorchKernels
from megalm.training import prepare
from tests.helpers import series, train
from tests.integration.cuda.variants import LLAMA

# The family of each model, followed by its overrides.
MODELS = {
    "bert": ("bert", "model.short_rows=0.3", "model.masking.unit=ngram"),
    "gpt": ("gpt", "model.isolate_documents=true"),
    "blt": ("blt",),
    "blt-variant": (
        "blt",
        "model={kv_heads: 2, hidden_size: 48, patching: {mode: static}, ngrams: {rows: 3}}",
        "model.local={encoder_layers: 2, kv_heads: 2, decoder_heads: 2}",
        "model.cross={heads: 2, every_encoder_layer: true, every_decoder_layer: false}",
    ),
    "post-norm": ("bert", "model.norm_position=post", "model.sentence_order=false"),
    "llama": (
        "gpt",
        "model={positions: rope, norm: rmsnorm, activation: swiglu, kv_heads: 2, window: 7}",
        "model={bias: false, tie_embeddings: false, isolate_documents: true}",
    ),
}

# The `model` keys of two GPTs with experts.
EXPERTS = {"count": 4, "active": 2, "ffn_size": 24, "balance": 0.5}
GATED = LLAMA | {"kv_heads": 2, "experts": EXPERTS, "rope_base": 20, "init_std": 0.3}
# Micro-batches of many sizes, in which some ranks have only padding and some experts no token.
RAGGED = {
    "experts": EXPERTS | {"count": 8, "active": 1, "renormalize": False},
    "rows": {"training": "documents", "held_out": "documents"},
}

TENSOR = "parallel.tensor=2"
SEQUENCE = "parallel.sequence=true"
PIPELINE = "parallel.pipeline=2"

# The number of ranks of each layout, followed by its overrides.
LAYOUTS = {
    "dp2": (2,),
    "tp2-sequence": (2, TENSOR, SEQUENCE),
    "pp2": (2, PIPELINE),
    "pp2-interleaved": (2, PIPELINE, "parallel.interleave=2"),
    "tp2-pp2": (4, TENSOR, PIPELINE),
    "micro-batch": (1, "train.micro_batch_size=4"),
    "dp3-no-overlap": (3, "train.micro_batch_size=2", "parallel.overlap=false"),
    "pp3-uneven": (3, "parallel.pipeline=3"),
    "pp2-head-alone": (2, PIPELINE, "parallel.stage_layers=[4, 0]"),
    "dp2-pp2-interleaved-uneven": (
        4,
        PIPELINE,
        "parallel.interleave=2",
        "parallel.stage_layers=[0, 2, 1, 1]",
    ),
    "pp4": (4, "parallel.pipeline=4", "parallel.stage_layers=[1, 1, 1, 1]"),
    "dp2-tp2-sequence": (4, TENSOR, SEQUENCE),
    "tp2-pp2-sequence-recompute": (4, TENSOR, PIPELINE, SEQUENCE, "train.recompute=full"),
}


def train_fused(*arguments):
    """Train on uncompiled `FusedLayer`s, whose backward pass is written by hand."""
    prepare.candidates = lambda *_: [[TorchKernels(fuses_layers=True)]]
    return train(*arguments)


def assert_same_losses(run, single_rank_run):
    """Assert that two runs logged the same losses and gradient norms, up to rounding."""
    for key in ("loss", "grad_norm", "eval_loss"):
        expected = series(single_rank_run, key)
        assert series(run, key) == pytest.approx(expected, abs=1e-4), (run, key)
