"""The values that the kernels compute on one real GPU, against definitions and the plain path.

`pytest -m gpu` runs these. They need a Hopper or later GPU with Transformer Engine, and no network.
"""

import gc
import json
import shutil
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import megalm
from megalm.cli import main
from megalm.config import Layout
from megalm.inference.generation import Sampling, generate
from megalm.kernels.attention import (
    AttentionOptions,
    batched_attention,
    bucketed_attention,
    flash_attention,
)
from megalm.kernels.segments import Segments
from megalm.kernels.torch import TorchKernels
from megalm.models.blt.patching.entropy import EntropyModel
from megalm.nn import head
from megalm.parallel.groups import process_groups
from megalm.runtime.devices import current_device
from megalm.training.data.loader import Loader
from megalm.training.prepare import prepare
from megalm.training.train_module import TrainModule
from tests.helpers import ROOT, series, train, write_config
from tests.integration.cuda.model_outputs import logits_and_gradients
from tests.integration.cuda.variants import VARIANTS
from tests.kernels.attention_reference import CASES, LENGTHS, dense_attention, random_inputs
from tests.models.blt.helpers import byte_ids, texts, uncached_greedy
from tests.nn.head_reference import head_and_reference

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
EXAMPLES = ROOT / "examples/configs"
FAMILIES = ["bert", "gpt", "blt"]
# Relative errors, by precision. fp32's is loose, as Transformer Engine multiplies in TF32.
TOLERANCES = {"fp32": 1e-2, "fp16": 2e-2, "bf16": 8e-2, "fp8": 0.5}
CUDNN_MESSAGE = "with cuDNN attention"


@pytest.fixture(autouse=True)
def fresh_compiler_and_memory():
    """Reset the compiler, or earlier tests use up its recompilations and later ones run eagerly."""
    torch.compiler.reset()
    gc.collect()  # a finished trainer holds its GPU memory until it is collected


def compiled_kernel_sets():
    """Return a new instance of each kernel set, by its name."""
    from megalm.kernels.te import MixedKernels, TEKernels  # which needs Transformer Engine

    return {
        "te": TEKernels(compiles=True),
        "torch": TorchKernels(compiles=True, fuses_layers=True, uses_triton=True),
        "mixed": MixedKernels(uses_triton=True),
    }


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def largest_error(actual, expected, inputs, grad_output):
    """Return the largest relative error of an output and of its gradients for `inputs`."""
    actual_grads = torch.autograd.grad(actual, inputs, grad_output)
    expected_grads = torch.autograd.grad(expected, inputs, grad_output)
    return max(relative_error(actual, expected), *map(relative_error, actual_grads, expected_grads))


@contextmanager
def open_train_module(example, overrides):
    """Yield the job and the `TrainModule` of an example config, without a run around them."""
    config = megalm.load_config(EXAMPLES / f"{example}.yaml", overrides)
    job = prepare(config, Layout.from_config(config, 1))
    with process_groups(job.layout) as groups:
        yield job, TrainModule(job, groups)


def first_steps(job, steps):
    """Return an iterator over the micro-batches of each of the job's first steps."""
    loader = Loader(job, data_rank=0)
    return loader.training_batches(job.datasets.train, consumed_samples=0, steps=steps)


# Single kernels against their definitions


@pytest.mark.parametrize(
    ("causal", "window"), [(causal, window) for causal, window in CASES if window != 1]
)
@pytest.mark.parametrize(
    ("attend", "dtype"),
    [
        (flash_attention, torch.bfloat16),
        (bucketed_attention, torch.float16),
        (bucketed_attention, torch.float32),
    ],
)
def test_torch_attention_matches_the_definition(attend, dtype, causal, window):
    qkv = random_inputs(sum(LENGTHS), device=current_device())
    q, k, v = (x.to(dtype) for x in qkv)
    segments = Segments.of(LENGTHS, max(LENGTHS), current_device())
    options = AttentionOptions(causal, window, dropout=0.0, scale=0.25)
    actual = attend(q, k, v, segments, options).float()
    expected = dense_attention(*qkv, LENGTHS, causal, window)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    assert largest_error(actual, expected, qkv, torch.randn_like(actual)) < tolerance


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_matches_the_definition_on_views_of_one_qkv_tensor(causal):
    torch.manual_seed(0)
    lengths = [256] * 3
    # [tokens, heads, 3, channels]
    qkv = torch.randn(sum(lengths), 4, 3, 64, device=current_device(), requires_grad=True)
    q, k, v = qkv.bfloat16().unbind(2)
    segments = Segments.of(lengths, max(lengths), current_device())
    options = AttentionOptions(causal, window=None, dropout=0.0, scale=0.125)
    actual = batched_attention(q, k, v, segments, options).float()
    expected = dense_attention(*qkv.unbind(2), lengths, causal, window=None)
    assert largest_error(actual, expected, qkv, grad_output=actual.detach()) < 2e-2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_heads_sliced_loss_matches_the_definition(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 20_000)
    actual, expected, _ = head_and_reference(
        tmp_path, vocabulary=203, tokens=1040, precision=precision, loss_scale=0.37
    )
    assert max(map(relative_error, actual, expected)) < 2e-2


# Whole models


def grad_norms_of_a_repeated_step(directory, family, *, cuda_graphs, dropout):
    """Take four steps on one batch without changing the weights. Return their gradient norms."""
    overrides = [
        f"run.dir={directory}",
        "optimizer.lr=0",
        f"train={{precision: bf16, kernels: torch, cuda_graphs: {cuda_graphs}}}",
        f"model={{dropout: {dropout}, attention_dropout: {dropout}}}",
    ]
    with open_train_module(f"{family}-tiny", overrides) as (job, train_module):
        (batches,) = first_steps(job, 1)
        norms = [train_module.step(batches).grad_norm for _ in range(4)]
        # As after a resume, taking the fourth step again must draw the same dropout.
        train_module.progress = replace(train_module.progress, step=3)
        assert train_module.step(batches).grad_norm == pytest.approx(norms[3], rel=1e-3)
    has_replayed = train_module.graphs is not None and train_module.graphs.replays > 0
    assert has_replayed == cuda_graphs
    return norms


@pytest.mark.parametrize("family", FAMILIES)
def test_replays_give_the_same_gradients_and_draw_new_dropout(tmp_path, family):
    replayed = grad_norms_of_a_repeated_step(tmp_path, family, cuda_graphs=True, dropout=0)
    eager = grad_norms_of_a_repeated_step(tmp_path, family, cuda_graphs=False, dropout=0)
    assert replayed == pytest.approx(eager, rel=5e-3)
    with_dropout = grad_norms_of_a_repeated_step(tmp_path, family, cuda_graphs=True, dropout=0.3)
    assert with_dropout[2] != pytest.approx(with_dropout[3], rel=1e-3)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_set_gives_the_plain_logits_and_gradients(tmp_path, variant, precision):
    expected = logits_and_gradients(tmp_path, VARIANTS[variant], TorchKernels(), "fp32")
    for name, kernels in compiled_kernel_sets().items():
        actual = logits_and_gradients(tmp_path, VARIANTS[variant], kernels, precision)
        should_use_cudnn = name != "torch" and precision != "fp32"
        assert (CUDNN_MESSAGE in kernels.describe()) == should_use_cudnn
        assert actual.keys() == expected.keys()
        errors = {key: relative_error(actual[key], expected[key]) for key in expected}
        # Written with `not`, so that a NaN counts as too large.
        too_large = {key: e for key, e in errors.items() if not e < TOLERANCES[precision]}
        assert not too_large, name


@pytest.mark.parametrize("choice", ["kernels: te", "kernels: torch", "cuda_graphs: false"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_host_waits_once_in_a_step(tmp_path, family, choice):
    overrides = [f"run.dir={tmp_path}", f"train={{precision: bf16, {choice}}}"]
    with open_train_module(f"{family}-tiny", overrides) as (job, train_module):
        (batches,) = first_steps(job, 1)
        for _ in range(3):  # these compile and record
            train_module.step(batches)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            train_module.step(batches)
            torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(waits) == 1


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_kernel_selection_rejects_no_set_and_no_graphs(tmp_path, capsys, family, precision):
    overrides = f"run.dir={tmp_path}", f"train={{steps: 2, precision: {precision}}}"
    train(EXAMPLES / f"{family}-tiny.yaml", *overrides)
    log = "".join(capsys.readouterr())
    was_te_timed = "of a shallow model: te" in log
    assert was_te_timed == (precision != "fp32")
    assert "fail here" not in log


@pytest.mark.parametrize("kernels", ["te", "torch"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("window", ["null", "128"])
def test_a_long_sample_builds_no_square_matrix(tmp_path, kernels, precision, window):
    length = 2**15
    torch.cuda.reset_peak_memory_stats()
    bytes_before = torch.cuda.memory_allocated()
    train(
        write_config(tmp_path, "gpt"),
        f"model={{layers: 1, hidden_size: 64, heads: 2, kv_heads: 1, window: {window}}}",
        "model.attention_dropout=0.1",
        f"data={{seq_length: {length}, split: 100}}",
        "train={steps: 1, global_batch_size: 1, micro_batch_size: 1}",
        f"train={{kernels: {kernels}, precision: {precision}}}",
    )
    peak_bytes = torch.cuda.max_memory_allocated() - bytes_before
    assert peak_bytes < length**2  # one byte for each pair of tokens


# Learning real text. `benchmarks/gpu_tests.py` knows the longest tests by words in their names.


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("example", "tokenizer", "vocab_size"),
    [("bert-base", "wordpiece", 28996), ("gpt-125m", "bpe", 50257)],
)
def test_full_size_models_learn_real_text(
    tmp_path, capsys, example, tokenizer, vocab_size, precision
):
    last_losses = {}
    for kernels in ("te", "torch"):
        run = train(
            EXAMPLES / f"{example}.yaml",
            f"run.dir={tmp_path}/{kernels}",
            f"tokenizer.name=demo:{tokenizer}",
            f"model.vocab_size={vocab_size}",
            "data={blend: 'demo:text', split: '90,10,0'}",
            "train={steps: 100, global_batch_size: 16, micro_batch_size: 8}",
            f"train={{precision: {precision}, kernels: {kernels}}}",
            "optimizer.lr=3e-4",
            "schedule.warmup_steps=20",
        )
        log = capsys.readouterr().out
        if kernels == "te" and example == "bert-base":  # some GPUs' cuDNN would round its dropout
            assert CUDNN_MESSAGE in log or "would round the dropout rate" in log
        else:
            assert (CUDNN_MESSAGE in log) == (kernels == "te")
        assert series(run, "skipped_updates")[-1] < 10
        assert series(run, "eval_loss")[-1] < 0.75 * series(run, "loss")[0]
        last_losses[kernels] = series(run, "loss")[-1]
        shutil.rmtree(run)  # its checkpoint is large

    assert last_losses["te"] == pytest.approx(last_losses["torch"], rel=0.05)
    # A model without context scores about 6.4 on this text. BERT takes far longer to beat that.
    if example == "gpt-125m":
        assert last_losses["te"] < 6.0


@pytest.mark.parametrize("family", FAMILIES)
def test_300_steps_on_real_text_end_at_the_plain_paths_loss(tmp_path, family):
    def final_loss(run_name, override):
        run = train(
            EXAMPLES / f"{family}-tiny.yaml",
            f"run.dir={tmp_path}/{run_name}",
            "train={steps: 300, precision: bf16}",
            "eval.every=300",
            override,
        )
        return series(run, "eval_loss")[-1]

    plain_loss = final_loss("plain", "train={kernels: torch, compile: false}")
    for kernels in ("te", "torch"):
        bf16_loss = final_loss(kernels, f"train.kernels={kernels}")
        assert bf16_loss == pytest.approx(plain_loss, rel=0.01)
        fp8_loss = final_loss(f"{kernels}-fp8", f"train={{kernels: {kernels}, precision: fp8}}")
        assert fp8_loss == pytest.approx(plain_loss, rel=0.02)
    loss_without_graphs = final_loss("without-graphs", "train.cuda_graphs=false")
    assert loss_without_graphs == pytest.approx(plain_loss, rel=0.01)


def losses_of_blt_1b(directory, kernels):
    """Return the losses of BLT-1B's first 20 steps.

    It has a tenth of its n-gram rows, as one GPU cannot hold the optimizer's state for them all.
    The steps are taken without `train`, which would save a checkpoint of 22 GB.
    """
    overrides = [
        f"run.dir={directory}/{kernels}",
        "model={ngrams: {rows: 50002}, patching: {mode: space}}",
        "data={blend: 'demo:text', split: 100, workers: 0}",
        f"train={{steps: 20, global_batch_size: 2, kernels: {kernels}}}",
        "schedule.warmup_steps=5",
    ]
    with open_train_module("blt-1b", overrides) as (job, train_module):
        steps = [train_module.step(batches) for batches in first_steps(job, 20)]
    assert (CUDNN_MESSAGE in job.kernels.describe()) == (kernels == "te")
    assert steps[-1].progress.updates == 20
    return [step.scores.loss for step in steps]


def test_blt_1b_learns_in_bf16_alike_on_both_kernel_sets(tmp_path):
    losses = {}
    for kernels in ("te", "torch"):
        losses[kernels] = losses_of_blt_1b(tmp_path, kernels)
        gc.collect()
        torch.cuda.empty_cache()
    assert losses["te"][0] == pytest.approx(losses["torch"][0], rel=0.005)
    assert losses["te"][-1] == pytest.approx(losses["torch"][-1], rel=0.05)
    assert losses["te"][-1] < 0.65 * losses["te"][0]


def test_text_is_patched_trained_on_and_continued(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(EXAMPLES / "entropy-small.yaml", "train.steps=50")
    entropy_run = Path("runs/entropy-small")
    ids = np.array(byte_ids(texts()[0]))
    fp32_entropies = EntropyModel(entropy_run).document_entropies(ids)
    bf16_entropies = EntropyModel(entropy_run, "bf16").document_entropies(ids)
    np.testing.assert_allclose(bf16_entropies, fp32_entropies, atol=0.15)

    main(["patch", "--input=demo:text", "--output-prefix=c", f"--entropy-model={entropy_run}"])
    run = train(EXAMPLES / "blt-small.yaml", "data.blend=c", "train={steps: 50, precision: bf16}")
    model = megalm.load(run)
    prompt = byte_ids("The value")[:-1]  # without the EOS
    assert generate(model, prompt, 20, Sampling()) == uncached_greedy(model, prompt, 20)


# Resuming


@pytest.mark.parametrize(("first_set", "second_set"), [("te", "torch"), ("torch", "te")])
@pytest.mark.parametrize("variant", ["bert", "llama", "blt"])
def test_a_checkpoint_moves_between_the_kernel_sets(tmp_path, variant, first_set, second_set):
    model = VARIANTS[variant] | {"hidden_size": 256}
    if variant != "blt":
        model["init_std"] = 0.02
    settings = (
        write_config(tmp_path, model["family"]),
        f"model={json.dumps(model)}",
        "train={steps: 12, precision: bf16}",
        "optimizer.lr=1e-3",
    )
    unbroken = train(*settings, f"train.kernels={first_set}", f"run.dir={tmp_path}/unbroken")
    train(*settings, f"train.kernels={first_set}", "train.stop_after=6")
    moved = train(*settings, f"train.kernels={second_set}")

    assert series(moved, "loss") == pytest.approx(series(unbroken, "loss"), abs=0.03)
    ids = [[1, 5, 12, 19, 2]]
    assert relative_error(megalm.load(moved).logits(ids), megalm.load(unbroken).logits(ids)) < 0.1


@pytest.mark.parametrize("kernels", ["te", "torch"])
@pytest.mark.parametrize("precision", ["fp16", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_resumed_run_draws_the_same_dropout(tmp_path, family, precision, kernels):
    settings = [
        write_config(tmp_path, family),
        "model={dropout: 0.3, attention_dropout: 0.3}",
        f"train={{steps: 8, precision: {precision}, kernels: {kernels}}}",
    ]
    if family == "blt":
        settings.append("model.local={hidden_size: 32, ffn_size: 48}")
    unbroken = train(*settings, "checkpoint.every=2", f"run.dir={tmp_path}/unbroken")
    train(*settings, "train.stop_after=3")
    resumed = train(*settings)
    assert series(resumed, "loss_scale") == series(unbroken, "loss_scale")
    assert series(resumed, "loss") == pytest.approx(series(unbroken, "loss"), abs=5e-3)
