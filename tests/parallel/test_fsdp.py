"""A run under FSDP gives the losses, gradient norms and gradients of a run on one rank."""

import functools
import json
import os
import runpy
import sys
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import megalm
from megalm.config import Layout
from megalm.nn import fsdp
from megalm.nn.fused import layer as fused_layer
from megalm.nn.fused import linear as fused_linear
from megalm.training.train_module import TrainModule
from tests.export.helpers import export
from tests.helpers import (
    ROOT,
    assert_same_bits,
    exhaustive,
    extra,
    saved_tensors,
    series,
    train,
    write_config,
)
from tests.parallel import layouts
from tests.parallel.layouts import (
    GATED,
    PIPELINE,
    RAGGED,
    SEQUENCE,
    TENSOR,
    assert_same_losses,
    train_fused,
)
from tests.ranks import run_ranks
from tests.training.phased_runs import phased_run_arguments

FULL = "parallel.fsdp=true"
HYBRID = "parallel.fsdp=2"
EXPERT = "parallel.expert=2"
MUON = "optimizer.name=muon"
RECOMPUTE = "train.recompute=full"
INTERLEAVE = "parallel.interleave=2"

# Adam's larger eps keeps rounding from sending a token to another expert.
EXPERT_RUN = "model.layers=2", "optimizer.eps=1e-2"
MODELS = layouts.MODELS | {
    "muon": (*layouts.MODELS["llama"], "model.qk_norm=true", MUON),
    "padded": (*layouts.MODELS["llama"], "model.vocab_size=257", MUON),  # to 384 rows at tensor 2
    "experts": ("gpt", f"model={json.dumps(GATED)}", *EXPERT_RUN),
    "experts-muon": ("gpt", f"model={json.dumps(GATED)}", *EXPERT_RUN, MUON),
    "ragged": ("gpt", f"model={json.dumps(RAGGED)}", *EXPERT_RUN, "train.micro_batch_size=1"),
}

# The number of ranks of each layout, followed by its overrides. 3 ranks have uneven shards.
LAYOUTS = {
    "2": (2, FULL),
    "3": (3, FULL, "train.micro_batch_size=2"),
    "2-recompute": (2, FULL, RECOMPUTE),
    "2-selective": (2, FULL, "train.recompute=selective"),
    "hybrid": (4, HYBRID, "train.micro_batch_size=1"),
    "tensor": (4, FULL, TENSOR),
    "sequence": (4, FULL, TENSOR, SEQUENCE),
    "context": (2, FULL, "parallel.context=2"),
    "pipeline": (4, FULL, PIPELINE),
    "interleaved": (4, FULL, PIPELINE, INTERLEAVE, RECOMPUTE),
    "head-alone": (4, FULL, PIPELINE, "parallel.stage_layers=[4, 0]"),
    # A rank of the first stage can then hold nothing but the vocabulary's padding.
    "embeddings-alone": (8, FULL, TENSOR, PIPELINE, "parallel.stage_layers=[0, 4]"),
    "expert": (4, FULL, EXPERT),
    "expert-alone": (2, FULL, EXPERT, RECOMPUTE),
    "hybrid-expert": (4, HYBRID, EXPERT),
    "hybrid-interleaved": (8, HYBRID, PIPELINE, INTERLEAVE, "train.micro_batch_size=1",
                           "parallel.context=2"),
    "hybrid-tensor": (8, HYBRID, TENSOR, SEQUENCE),
    "expert-tensor-pipeline": (8, FULL, EXPERT, TENSOR, SEQUENCE, PIPELINE),
}  # fmt: skip

CASES = [
    ("gpt", "2"),
    extra("bert", "3"),
    extra("blt", "3"),
    extra("muon", "3"),
    extra("llama", "2-recompute"),
    extra("llama", "context"),
    extra("gpt", "sequence"),
    extra("gpt", "pipeline"),
    extra("llama", "interleaved"),
    extra("muon", "hybrid"),
    extra("blt", "hybrid"),
    extra("experts", "expert"),
    exhaustive("padded", "embeddings-alone"),
    exhaustive("gpt", "3"),
    exhaustive("gpt", "head-alone"),
    exhaustive("gpt", "hybrid-interleaved"),
    exhaustive("post-norm", "2-selective"),
    *(exhaustive("bert", name) for name in ("hybrid", "sequence", "context", "interleaved")),
    *(exhaustive("blt", name) for name in ("2-recompute", "tensor", "pipeline", "interleaved")),
    exhaustive("blt-variant", "sequence"),
    *(exhaustive("muon", name) for name in ("tensor", "hybrid-tensor", "hybrid-interleaved")),
    *(exhaustive("experts", name) for name in ("3", "expert-alone", "expert-tensor-pipeline")),
    *(exhaustive("experts-muon", name) for name in ("expert", "hybrid-expert")),
    *(exhaustive("ragged", name) for name in ("2", "expert")),
]


def model_arguments(directory, model):
    """Return the config file and the overrides of one of `MODELS`."""
    family, *settings = MODELS[model]
    return write_config(directory, family), *settings, "eval.every=2"


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """Return a function that trains a model on one rank, only once for the same arguments."""

    @functools.cache
    def run(model, *overrides):
        return train(*model_arguments(tmp_path_factory.mktemp(model), model), *overrides)

    return run


def assert_same_state(run, expected_run):
    """Assert that two runs saved the same weights and moments, which are means of gradients."""
    expected = saved_tensors(expected_run)
    torch.testing.assert_close(saved_tensors(run), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_a_sharded_run_gives_one_ranks_numbers(one_rank, tmp_path, model, layout):
    ranks, *overrides = LAYOUTS[layout]
    layer_norms = "log.layer_grad_norms=true"
    run = train(*model_arguments(tmp_path, model), *overrides, layer_norms, ranks=ranks)
    alone = one_rank(model, layer_norms)
    assert_same_losses(run, alone)
    assert_same_state(run, alone)
    (*_, expected) = series(alone, "grad_norm_by_layer")
    assert series(run, "grad_norm_by_layer")[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        extra("muon", "2-recompute"),
        extra("bert", "sequence"),
        exhaustive("blt", "3"),
        exhaustive("post-norm", "pipeline"),
    ],
)
def test_fused_layers_give_one_ranks_numbers(one_rank, tmp_path, model, layout):
    ranks, *overrides = LAYOUTS[layout]
    run, *_ = run_ranks(ranks, train_fused, *model_arguments(tmp_path, model), *overrides)
    assert_same_losses(run, one_rank(model))


# Three faults that raise no error


def train_with_unreduced_buffers(*arguments):
    """Let the hand-written backward pass add to buffers that FSDP does not see."""

    def unseen_buffer(parameter):
        if hasattr(parameter, "main_grad"):  # in the kernel check
            return parameter.main_grad
        return torch.zeros_like(parameter, dtype=torch.float32)

    fused_layer.gradient_buffer = fused_linear.gradient_buffer = unseen_buffer
    # The check of the first update would stop a run whose whole group has no gradient.
    return train_fused(*arguments, "optimizer.lr=0")


def train_without_marks(*arguments):
    """Leave `sequence_parallel` off the sharded parameters."""
    fsdp._copy_marks = lambda *_: None
    return train(*arguments)


def train_with_torchs_divisor(*arguments):
    """Let each unit divide its gradients by the size of its own mesh."""
    fsdp._average_gradients = lambda unit, _: unit.set_force_sum_reduction_for_comms(True)
    return train(*arguments)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("train_wrongly", "model", "layout"),
    [
        (train_with_unreduced_buffers, "gpt", "2"),
        (train_without_marks, "gpt", "sequence"),
        (train_with_torchs_divisor, "experts", "expert"),
    ],
)
def test_a_silent_fault_shows_in_the_gradient_norm(
    one_rank, tmp_path, train_wrongly, model, layout
):
    ranks, *overrides = LAYOUTS[layout]
    arguments = *model_arguments(tmp_path, model), *overrides, "train.stop_after=1"
    run, *_ = run_ranks(ranks, train_wrongly, *arguments)
    alone = one_rank(model)
    assert series(run, "loss")[0] == pytest.approx(series(alone, "loss")[0], abs=1e-4)
    assert series(run, "grad_norm")[0] != pytest.approx(series(alone, "grad_norm")[0], abs=1e-3)


# Precisions


@pytest.mark.parametrize(
    ("model", "precision", "train_on_rank"),
    [
        extra("gpt", "bf16", train_fused),
        extra("llama", "fp8", train),
        exhaustive("llama", "bf16", train),
        exhaustive("blt", "bf16", train),
    ],
)
def test_low_precision_follows_the_distributed_optimizer(tmp_path, model, precision, train_on_rank):
    arguments = *model_arguments(tmp_path, model), f"train.precision={precision}"
    plain, _ = run_ranks(2, train_on_rank, *arguments, f"run.dir={tmp_path}/plain")
    sharded, _ = run_ranks(2, train_on_rank, *arguments, FULL)
    # Both begin with the same rounded weights, and sum their gradients in fp32.
    assert series(sharded, "loss")[0] == series(plain, "loss")[0]
    for name in ("loss", "grad_norm", "eval_loss"):
        assert series(sharded, name) == pytest.approx(series(plain, name), rel=2e-3), name


@pytest.mark.extra
def test_fp16_skips_the_steps_that_overflow_under_the_distributed_optimizer(tmp_path):
    fp16 = "train={precision: fp16, steps: 8}", f"optimizer.initial_loss_scale={2**21}"
    arguments = *model_arguments(tmp_path, "gpt"), *fp16
    plain = train(*arguments, f"run.dir={tmp_path}/plain", ranks=2)
    sharded = train(*arguments, FULL, ranks=2)
    scales = series(sharded, "loss_scale")
    assert scales == series(plain, "loss_scale")
    assert scales[0] > scales[-2] == scales[-1]
    assert series(sharded, "loss") == pytest.approx(series(plain, "loss"), abs=1e-3)


# Checkpoints


@pytest.mark.parametrize("model", [extra("muon"), exhaustive("bert"), exhaustive("blt")])
def test_a_run_moves_into_and_out_of_fsdp(one_rank, tmp_path, model):
    arguments = model_arguments(tmp_path, model)
    path = [LAYOUTS["2"], (2, TENSOR), LAYOUTS["hybrid"], LAYOUTS["3"], (1,)]
    for step, (ranks, *overrides) in enumerate(path, start=1):
        run = train(*arguments, *overrides, f"train.stop_after={step}", ranks=ranks)
    assert_same_losses(run, one_rank(model))
    assert_same_state(run, one_rank(model))


@pytest.mark.parametrize("family", [extra("gpt"), exhaustive("bert"), exhaustive("blt")])
def test_a_run_with_phases_gives_one_ranks_numbers_and_resumes_to_the_bit(tmp_path, family):
    arguments = phased_run_arguments(tmp_path, family)
    unbroken = train(*arguments, FULL, f"run.dir={tmp_path}/unbroken", ranks=2)
    assert_same_losses(unbroken, train(*arguments, f"run.dir={tmp_path}/alone"))
    train(*arguments, FULL, "train.stop_after=3", ranks=2)
    assert_same_bits(train(*arguments, FULL, ranks=2), unbroken)


@pytest.mark.parametrize("source", [extra("checkpoint"), extra("export")])
def test_init_from_fills_uneven_shards(one_rank, tmp_path, source):
    start = one_rank("llama")
    if source == "export":
        export(start, tmp_path / "export")
        start = tmp_path / "export"
    arguments = *model_arguments(tmp_path, "llama"), f"train.init_from={start}", "train.steps=2"
    ranks, *overrides = LAYOUTS["3"]
    run = train(*arguments, *overrides, ranks=ranks)
    assert_same_losses(run, train(*arguments, f"run.dir={tmp_path}/alone"))


# Memory


class PeakMemory(TorchDispatchMode):
    """Records the most bytes that the tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._storages = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:  # it calls again with its rows
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._storages.add(StorageWeakRef(tensor.untyped_storage()))
        alive = [torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for ref in self._storages]
        self._storages = {StorageWeakRef(storage) for storage in alive if storage is not None}
        self.peak = max(
            self.peak, sum(storage.nbytes() for storage in alive if storage is not None)
        )
        return result


def peak_of_building(*arguments):
    """Return the peak bytes of building and initializing a stage, over its whole weights' bytes."""
    build_stage = TrainModule._build_stage
    shares = []

    def measured(*args):
        with PeakMemory() as memory:
            model = build_stage(*args)
        shares.append(memory.peak / sum(4 * parameter.numel() for parameter in model.parameters()))
        return model

    with patch.object(TrainModule, "_build_stage", measured):
        train(*arguments)
    return shares[0]


@pytest.mark.extra
def test_no_rank_builds_its_whole_stage(tmp_path):
    deep = "model={layers: 16, hidden_size: 128}", "train.steps=1"
    arguments = *model_arguments(tmp_path, "llama"), *deep
    assert peak_of_building(*arguments, f"run.dir={tmp_path}/alone") >= 1
    assert max(run_ranks(4, peak_of_building, *arguments, FULL)) < 0.5


# Scripts and settings


def norms_seen_by_a_script(*arguments):
    norms = []
    with megalm.open_run(megalm.load_config(arguments[0], arguments[1:])) as steps:
        for step in steps:
            norms.append(float(torch.nn.utils.get_total_norm(step.model.parameters())))
            first_norm = next(step.model.parameters()).detach().norm()
            if isinstance(first_norm, DTensor):
                with pytest.raises(megalm.UserError, match="only this rank's rows"):
                    step.log(first_norm=first_norm)
                first_norm = first_norm.full_tensor()
            norms.append(float(first_norm))
    return norms


@pytest.mark.extra
def test_a_script_reads_the_whole_models_weights(tmp_path):
    arguments = model_arguments(tmp_path, "gpt")
    expected = norms_seen_by_a_script(*arguments, f"run.dir={tmp_path}/alone")
    for norms in run_ranks(2, norms_seen_by_a_script, *arguments, FULL):
        assert norms == pytest.approx(expected, rel=1e-5)


def run_example_loop(*arguments):
    sys.argv = ["", *map(str, arguments)]
    runpy.run_path(str(ROOT / "examples/own_loop.py"))


@pytest.mark.extra
def test_the_example_loop_reads_experts_that_have_their_own_mesh(tmp_path):
    arguments = *model_arguments(tmp_path, "experts"), EXPERT, "train.steps=2"
    run_ranks(2, run_example_loop, *arguments, f"run.dir={tmp_path}/plain")
    run_ranks(2, run_example_loop, *arguments, f"run.dir={tmp_path}/sharded", FULL)
    expected = series(tmp_path / "plain", "weight_norm")
    assert len(expected) == 2
    assert series(tmp_path / "sharded", "weight_norm") == pytest.approx(expected, rel=1e-5)


def train_with_one_cuda_queue(*arguments):
    """Return the warnings of a job whose launch script has set the variable, as Megatron's do."""
    with (
        patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"),
        patch("megalm.training.run.log") as log,
    ):
        train(*arguments)
    return str(log.warning.call_args_list)


@pytest.mark.extra
def test_a_sharded_run_warns_of_a_single_cuda_queue(tmp_path):
    arguments = *model_arguments(tmp_path, "gpt"), "train.steps=1"
    plain = train_with_one_cuda_queue(*arguments, f"run.dir={tmp_path}/plain")
    sharded, _ = run_ranks(2, train_with_one_cuda_queue, *arguments, FULL)
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in plain
    assert "CUDA_DEVICE_MAX_CONNECTIONS" in sharded


@pytest.mark.parametrize(
    ("size", "expert", "expected"), [(4, 1, 4), (5, 1, 6), (8, 1, 12), (3, 2, 4), (64, 1, 12)]
)
def test_a_groups_size_is_rounded_up_to_one_that_can_be_made(tmp_path, size, expert, expected):
    file, *settings = model_arguments(tmp_path, "ragged")
    parallel = f"parallel={{fsdp: {size}, expert: {expert}}}"
    layout = Layout.from_config(megalm.load_config(file, [*settings, parallel]), world_size=12)
    assert layout.fsdp == expected
    assert f"FSDP over {expected}" in str(layout)
