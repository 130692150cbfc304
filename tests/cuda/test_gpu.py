"""`pytest -m gpu`, on one Hopper or later GPU with Transformer Engine, and with no network."""

import json
import shutil

import pytest
import torch

import megalm
from megalm.backends.attention import flash_attention, grouped_attention
from megalm.backends.choice import choose_kernels
from megalm.backends.segments import Segments
from megalm.runtime.devices import current_device
from tests.cuda.comparison import logits_and_gradients
from tests.cuda.variants import VARIANTS
from tests.helpers import ROOT, series, train, write_config
from tests.models.test_attention import CASES, LENGTHS, dense_attention, random_inputs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
# Relative errors. Transformer Engine multiplies fp32 matrices in TF32.
TOLERANCES = {"fp32": 1e-2, "fp16": 2e-2, "bf16": 8e-2}
ON_CUDNN = "; cuDNN attention)"


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Else earlier tests use up the recompilations, and later ones run the fusions eagerly."""
    torch.compiler.reset()


def relative_error(found, expected):
    return ((found.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("causal", "window"), [case for case in CASES if case[1] != 1])
@pytest.mark.parametrize(
    ("attend", "dtype"),
    [
        (flash_attention, torch.bfloat16),
        (grouped_attention, torch.float16),
        (grouped_attention, torch.float32),
    ],
)
def test_torch_attention_is_the_definition(attend, dtype, causal, window):
    qkv = random_inputs(sum(LENGTHS), device=current_device())
    segments = Segments.of(LENGTHS, 600, current_device())
    ours = attend(*(x.to(dtype) for x in qkv), segments, causal, window, 0.0, 0.25).float()
    expected = dense_attention(*qkv, LENGTHS, causal, window)
    seed = torch.randn_like(ours)
    results = [(output, *torch.autograd.grad(output, qkv, seed)) for output in (ours, expected)]
    assert max(map(relative_error, *results)) < (1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_te_and_torch_agree_in_logits_and_gradients(tmp_path, variant, precision):
    expected = logits_and_gradients(tmp_path, VARIANTS[variant], choose_kernels("torch"), "fp32")
    for name in ("te",) if precision == "fp32" else ("te", "torch"):
        kernels = choose_kernels(name)
        found = logits_and_gradients(tmp_path, VARIANTS[variant], kernels, precision)
        assert (ON_CUDNN in kernels.describe()) == (name == "te" and precision != "fp32")
        assert found.keys() == expected.keys()
        errors = {key: relative_error(found[key], expected[key]) for key in expected}
        assert all(error < TOLERANCES[precision] for error in errors.values()), (name, errors)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("name", "tokenizer"), [("bert-base", "wordpiece"), ("gpt-125m", "bpe")])
def test_full_size_models_learn_real_text(tmp_path, name, tokenizer, precision, capsys):
    ends = {}
    for kernels in ("te", "torch"):
        run = train(
            ROOT / f"examples/configs/{name}.yaml",
            f"run.dir={tmp_path}/{kernels}",
            f"tokenizer.name=demo:{tokenizer}",
            f"model.vocab_size={28996 if name == 'bert-base' else 50257}",
            "data={blend: 'demo:text', split: '90,10,0'}",
            "train={steps: 100, global_batch_size: 16, micro_batch_size: 8}",
            f"train={{precision: {precision}, kernels: {kernels}}}",
            "optimizer.lr=3e-4",
            "schedule.warmup_steps=20",
        )
        assert (ON_CUDNN in capsys.readouterr().out) == (kernels == "te")
        assert series(run, "skipped_updates")[-1] < 10
        ends[kernels] = series(run, "loss")[-1]
        assert series(run, "eval_loss")[-1] < 0.75 * series(run, "loss")[0]
        shutil.rmtree(run)
    assert ends["te"] == pytest.approx(ends["torch"], rel=0.05)
    if name == "gpt-125m":  # without context this text costs about 6.4; BERT takes far longer
        assert ends["te"] < 6.0


@pytest.mark.parametrize("order", [("te", "torch"), ("torch", "te")])
@pytest.mark.parametrize("variant", ["bert", "llama"])
def test_a_checkpoint_moves_between_the_kernel_sets(tmp_path, variant, order):
    file = write_config(tmp_path, VARIANTS[variant]["family"])
    model = VARIANTS[variant] | {"hidden_size": 256, "init_std": 0.02}
    settings = (
        f"model={json.dumps(model)}",
        "train={steps: 12, precision: bf16}",
        "optimizer.lr=1e-3",
    )
    unbroken = train(file, *settings, f"train.kernels={order[0]}", f"run.dir={tmp_path}/unbroken")
    train(file, *settings, f"train.kernels={order[0]}", "train.stop_after=6")
    moved = train(file, *settings, f"train.kernels={order[1]}")
    assert series(moved, "loss") == pytest.approx(series(unbroken, "loss"), abs=0.03)
    logits = (megalm.load(run).logits([[1, 5, 12, 19, 2]]) for run in (moved, unbroken))
    assert relative_error(*logits) < 0.1


@pytest.mark.parametrize("kernels", ["te", "torch"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("window", ["null", "128"])
def test_a_long_row_builds_no_square_matrix(tmp_path, kernels, precision, window):
    length = 2**15
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    train(
        write_config(tmp_path, "gpt"),
        f"model={{layers: 1, hidden_size: 64, heads: 2, kv_heads: 1, window: {window}}}",
        "model.attention_dropout=0.1",
        f"data={{seq_length: {length}, split: 100}}",
        "train={steps: 1, global_batch_size: 1, micro_batch_size: 1}",
        f"train={{kernels: {kernels}, precision: {precision}}}",
    )
    assert torch.cuda.max_memory_allocated() - before < length**2  # one byte for each pair
