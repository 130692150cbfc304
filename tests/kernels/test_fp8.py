"""The fused layer's matrix products in fp8, alone and in whole runs."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import megalm
from megalm.config import Layout
from megalm.kernels import fp8
from megalm.kernels.fp8 import Operand
from megalm.kernels.torch import TorchKernels
from megalm.nn.fused.linear import Linear
from megalm.parallel.groups import process_groups
from megalm.training.data.loader import Loader
from megalm.training.prepare import prepare
from megalm.training.train_module import TrainModule
from tests.helpers import ROOT, assert_same_bits, exhaustive, series, train, write_config
from tests.integration.cuda.model_outputs import logits_and_gradients
from tests.integration.cuda.variants import VARIANTS

FP8 = "train.precision=fp8"
WIDTHS = {"blt": "model.local={hidden_size: 32, ffn_size: 48}"}


def small_model_settings(directory, family):
    """Return the config file and the overrides of a small model whose widths suit fp8."""
    return write_config(directory, family), WIDTHS.get(family, "model={}"), "model.layers=2"


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@torch.no_grad()
def linear_products(x, weight, grad_output):
    """Return an fp8 linear layer's output, and the gradients of its input and weight."""
    weight = torch.nn.Parameter(weight)
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    single_rank_group = SimpleNamespace(size=lambda: 1)
    config = SimpleNamespace(sequence_parallel=False)
    module = SimpleNamespace(weight=weight, bias=None, tp_group=single_rank_group, config=config)
    linear = Linear(module, TorchKernels(), in_fp8=True)
    linear.convert_weight()
    output, saved_input = linear.forward(linear.input_operand(x))
    grad_input = linear.backward(
        Operand(*fp8.quantize(grad_output, fp8.GRADIENT_DTYPE)), saved_input
    )
    return output, grad_input, weight.main_grad


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_the_products_are_as_exact_as_the_formats_allow_at_any_size(size):
    """Rounding to 3 bits errs by 2.7% on average, and to 2 bits by 5.3%; two operands add up."""
    torch.manual_seed(0)
    x = size * torch.randn(64, 48)
    weight = torch.randn(32, 48)
    grad_output = torch.randn(64, 32) / size
    exact = x @ weight.T, grad_output @ weight, grad_output.T @ x
    errors = list(map(relative_error, linear_products(x, weight, grad_output), exact))
    assert errors == pytest.approx([0.038, 0.06, 0.06], rel=0.12)


def test_the_cuda_operator_accepts_our_three_products():
    """Meta tensors are held to its rules for sizes and strides."""

    def shapes(rows):
        sizes = (rows, 48), (32, 48), (rows, 32)
        inputs = (torch.empty(size, device="meta", dtype=torch.bfloat16) for size in sizes)
        return [x.shape for x in linear_products(*inputs)]

    assert shapes(64) == [(64, 32), (64, 48), (32, 48)]
    with pytest.raises(RuntimeError, match="divisible by 16"):
        shapes(72)


def test_zeros_stay_zeros_and_an_infinity_stays_non_finite():
    x = torch.zeros(16, 16)
    ones = torch.ones(16, 16)
    assert not linear_products(x, ones, ones)[0].any()
    x[0, 0] = torch.inf
    assert not linear_products(x, ones, ones)[0][0].isfinite().any()


def test_the_weights_are_converted_once_in_a_step_and_never_stale(tmp_path):
    def checked_forward(linear, *arguments, forward=Linear.forward):
        fresh = fp8.quantize(linear.weight, fp8.FORWARD_DTYPE)[0]
        assert torch.equal(linear._fp8_weight.data.float(), fresh.float())
        return forward(linear, *arguments)

    config = megalm.load_config(small_model_settings(tmp_path, "gpt")[0], [FP8])
    job = prepare(config, Layout.from_config(config, 1))
    convert = patch.object(
        Linear, "convert_weight", autospec=True, side_effect=Linear.convert_weight
    )
    with process_groups(job.layout) as groups, convert as converted:
        trainer = TrainModule(job, groups)
        with patch.object(Linear, "forward", checked_forward):
            for batches in Loader(job, 0).training_batches(job.datasets.train, 0, 3):
                trainer.step(batches)
            trainer.evaluator.evaluate([batches])
    assert len(batches) == 4
    assert converted.call_count == (3 + 1) * 4 * config.model.layers


@pytest.mark.parametrize(
    ("variant", "compiles"),
    [*((name, False) for name in ("bert", "llama", "blt")), exhaustive("llama", True)],
)
def test_logits_and_gradients_are_near_the_plain_ones(tmp_path, variant, compiles):
    shape = VARIANTS[variant]
    kernels = TorchKernels(compiles=compiles, fuses_layers=True)
    actual = logits_and_gradients(tmp_path, shape, kernels, "fp8")
    plain = logits_and_gradients(tmp_path, shape, TorchKernels(), "fp32")
    errors = {key: relative_error(actual[key], plain[key]) for key in plain}
    assert 0.02 < errors["logits"] < 0.15  # bf16 alone errs by less than 0.02
    assert max(errors.values()) < 0.35, errors


@pytest.mark.extra
@pytest.mark.parametrize("family", ["gpt", exhaustive("bert"), exhaustive("blt")])
def test_a_run_resumes_to_the_same_bits_and_in_another_layout(tmp_path, family):
    settings = *small_model_settings(tmp_path, family), FP8
    unbroken = train(*settings, f"run.dir={tmp_path}/unbroken")
    for name in ("run", "moved"):
        train(*settings, "train.stop_after=2", f"run.dir={tmp_path}/{name}")
    assert_same_bits(train(*settings), unbroken)
    moved = train(*settings, f"run.dir={tmp_path}/moved", "parallel.pipeline=2", ranks=2)
    assert series(moved, "loss") == pytest.approx(series(unbroken, "loss"), abs=0.02)
    in_bf16 = train(*settings, "train.precision=bf16", f"run.dir={tmp_path}/wide")
    assert series(in_bf16, "loss") != series(unbroken, "loss")


@pytest.mark.extra
@pytest.mark.parametrize("sequence", [True, False])
def test_tensor_ranks_multiply_in_fp8_too(tmp_path, sequence):
    settings = small_model_settings(tmp_path, "gpt")
    layout = f"parallel={{tensor: 2, sequence: {sequence}}}"
    whole = train(*settings, FP8, f"run.dir={tmp_path}/whole")
    in_bf16 = train(*settings, layout, "train.precision=bf16", f"run.dir={tmp_path}/wide", ranks=2)
    run = train(*settings, layout, FP8, ranks=2)
    assert series(run, "loss") == pytest.approx(series(whole, "loss"), abs=0.02)
    assert series(run, "grad_norm") == pytest.approx(series(whole, "grad_norm"), rel=0.05)
    assert series(run, "loss") != pytest.approx(series(in_bf16, "loss"), abs=1e-3)


def test_widths_that_the_kernels_refuse_are_named(tmp_path):
    with pytest.raises(
        megalm.UserError, match=r"multiples of 16.*hidden size of the encoder is 24"
    ):
        megalm.load_config(write_config(tmp_path, "blt"), [FP8])


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("family", ["bert", "gpt", "blt"])
def test_300_steps_on_real_text_end_at_the_plain_paths_loss(tmp_path, family):
    paths = {
        "plain": {"precision": "bf16", "compile": False},
        "bf16": {"precision": "bf16", "compile": True},
        "fp8": {"precision": "fp8", "compile": True},
    }
    final_losses = {}
    for name, path in paths.items():
        settings = f"train={json.dumps(path | {'steps': 300})}", f"run.dir={tmp_path}/{name}"
        run = train(ROOT / f"examples/configs/{family}-tiny.yaml", *settings, "eval.every=300")
        final_losses[name] = series(run, "eval_loss")[-1]
    print("held-out losses:", family, final_losses)
    assert final_losses["plain"] < 0.85 * series(run, "loss")[0]
    assert final_losses["bf16"] == pytest.approx(final_losses["plain"], rel=0.01)
    assert final_losses["fp8"] == pytest.approx(final_losses["plain"], rel=0.02)
