"""Training and scoring on the null GPU, a stand-in for the driver that computes nothing.

torch, Megatron, Transformer Engine and NCCL take their real CUDA branches on it. So these tests see
crashes, waits for the GPU, memory use and collectives, but no value. `make test-cuda` runs them.
"""

import json
import sys
import warnings

import pytest
import torch

import megalm
from megalm.cli import main
from megalm.inference import stages
from megalm.kernels.attention_probe import AttentionProbe
from megalm.models.gpt.model import Gpt
from megalm.run_files import read_starts
from tests.helpers import train, write_config, write_short_texts
from tests.integration.cuda.null_helpers import (
    KERNEL_SETS,
    MICRO_BATCHES,
    MODEL_SIZE,
    NULL_GPU_MARKS,
    assert_no_warnings,
    exhaustive,
    kernel_set,
    launch_like_srun,
    needs_te,
    tiny_run,
    train_on_ranks,
    using,
)
from tests.integration.cuda.null_runs import (
    COUNTED_STEPS,
    LAST_STEP,
    STOP_STEP,
    Counts,
    train_stop_and_resume,
)
from tests.integration.cuda.variants import VARIANTS
from tests.integration.faults.jobs import saved_steps
from tests.null_gpu.agree import find_mismatches, read_calls

pytestmark = [*NULL_GPU_MARKS, pytest.mark.usefixtures("no_remembered_kernel_checks")]

STEP_WITH_GRAPHS = Counts(waits=1, replays=MICRO_BATCHES)
STEP_WITHOUT_GRAPHS = Counts(waits=1, replays=0)
UNCOMPILED = "train={kernels: torch, compile: false}"


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("bert", "bf16"),
        pytest.param("bert", "fp16", marks=exhaustive),
        pytest.param("bert", "fp8", marks=exhaustive),
        ("gpt", "bf16"),
        pytest.param("gpt", "fp16", marks=exhaustive),
        ("gpt", "fp8"),
        ("blt", "bf16"),
        pytest.param("blt", "fp16", marks=exhaustive),
        pytest.param("blt", "fp8", marks=exhaustive),
    ],
)
def test_a_run_saves_and_resumes_and_waits_once_in_a_step(
    tmp_path, capfd, family, precision, kernels
):
    with warnings.catch_warnings(record=True, action="always") as caught:
        steps = train_stop_and_resume(*tiny_run(tmp_path, family), using(kernels, precision))

    assert_no_warnings("".join(capfd.readouterr()))
    te_warnings = [str(item.message) for item in caught if "transformer_engine" in item.filename]
    assert not te_warnings
    has_graphs = (kernels, precision) != ("te", "fp8")
    assert set(steps) == {STEP_WITH_GRAPHS if has_graphs else STEP_WITHOUT_GRAPHS}
    assert saved_steps(tmp_path / "run") == [STOP_STEP, LAST_STEP]
    jobs = [
        (job["step"], job["kernels"], job["compiled"], job["cuda_graphs"])
        for job in read_starts(tmp_path / "run")
    ]
    assert jobs == [(0, kernels, True, has_graphs), (STOP_STEP, kernels, True, has_graphs)]


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("variant", ["qwen", pytest.param("modern-bert", marks=exhaustive)])
def test_newer_architectures_are_compiled_and_wait_once(tmp_path, capfd, variant, kernels):
    steps = train_stop_and_resume(
        write_config(tmp_path, VARIANTS[variant]["family"]),
        f"model={json.dumps(MODEL_SIZE | VARIANTS[variant])}",
        "data.seq_length=32",
        "train.z_loss=0.01",
        using(kernels),
    )
    assert set(steps) == {STEP_WITH_GRAPHS}
    assert_no_warnings("".join(capfd.readouterr()))
    jobs = read_starts(tmp_path / "run")
    assert {(job["kernels"], job["compiled"]) for job in jobs} == {(kernels, True)}


@needs_te
def test_with_the_engine_every_set_is_checked_and_a_resumed_run_keeps_its_choice(tmp_path, capfd):
    steps = train_stop_and_resume(*tiny_run(tmp_path, "bert"), "train.precision=bf16")
    log = "".join(capfd.readouterr())
    assert_no_warnings(log)
    assert set(steps) == {STEP_WITH_GRAPHS}
    assert log.count("Checking the") == 3 + 1  # three sets in the first job, and one in the second
    assert "(as at the run's last start)" in log
    assert len({job["kernels"] for job in read_starts(tmp_path / "run")}) == 1


@needs_te
@pytest.mark.parametrize("kernels", [pytest.param("te", marks=exhaustive), "mixed"])
def test_bert_trains_on_cudnn_where_that_keeps_its_dropout_rate(
    tmp_path, capfd, monkeypatch, kernels
):
    monkeypatch.setattr(AttentionProbe, "drops_at_its_rate", lambda _: True)
    steps = train_stop_and_resume(*tiny_run(tmp_path, "bert"), using(kernels))
    log = "".join(capfd.readouterr())
    assert_no_warnings(log)
    assert "with cuDNN attention" in log
    assert set(steps) == {STEP_WITH_GRAPHS}


TP2_PP2_SETTINGS = {
    "bert": ["parallel.sequence=false", "optimizer.name=adamw"],
    "gpt": ["parallel={sequence: true, interleave: 2}", "optimizer.name=muon"],
    "blt": ["parallel.sequence=true", "optimizer.name=adamw"],
}


@pytest.mark.parametrize(
    ("family", "precision", "kernels"),
    [
        ("bert", "fp16", "torch"),
        pytest.param("bert", "fp16", "te", marks=[needs_te, exhaustive], id="bert-fp16-te"),
        ("gpt", "fp8", "torch"),
        pytest.param("gpt", "fp8", "te", marks=needs_te, id="gpt-fp8-te"),
        pytest.param("blt", "bf16", "torch", marks=exhaustive),
        pytest.param("blt", "bf16", "te", marks=[needs_te, exhaustive], id="blt-bf16-te"),
    ],
)
def test_tensor_2_x_pipeline_2_ranks_agree_and_wait_once(tmp_path, family, precision, kernels):
    settings = (
        *tiny_run(tmp_path, family, layers=4),
        using(kernels, precision),
        "parallel={tensor: 2, pipeline: 2}",
        *TP2_PP2_SETTINGS[family],
    )
    skip_multicast = {"UB_SKIPMC": "1"}  # the null GPU has none
    steps_by_rank = train_on_ranks(tmp_path, 4, *settings, extra_environment=skip_multicast)

    assert steps_by_rank == [[STEP_WITHOUT_GRAPHS] * COUNTED_STEPS] * 4
    should_overlap = (family, kernels) == ("gpt", "te")
    for job in read_starts(tmp_path / "run"):
        assert (job["kernels"], job["compiled"]) == (kernels, True)
        assert job["tp_comm_overlap"] == should_overlap


@pytest.mark.parametrize("kernels", [kernel_set("torch", exhaustive), kernel_set("te")])
def test_context_ranks_agree_and_wait_once(tmp_path, kernels):
    settings = *tiny_run(tmp_path, "gpt"), using(kernels), "parallel.context=2"
    steps_by_rank = train_on_ranks(tmp_path, 2, *settings)
    assert steps_by_rank == [[STEP_WITHOUT_GRAPHS] * COUNTED_STEPS] * 2
    assert {job["kernels"] for job in read_starts(tmp_path / "run")} == {kernels}


@pytest.mark.parametrize("family", ["gpt", pytest.param("blt", marks=exhaustive)])
def test_replicas_replay_their_only_micro_batch_between_the_collectives(tmp_path, family):
    settings = (
        *tiny_run(tmp_path, family),
        "train={precision: bf16, global_batch_size: 6}",
        "log.layer_grad_norms=true",
        "checkpoint.every_minutes=600",
    )
    for steps in train_on_ranks(tmp_path, 2, *settings):
        assert steps
        for step in steps:
            assert step.waits == 1
            assert step.replays > 4  # each bucket's collective ends one graph and begins another


def test_a_pass_that_waits_for_the_gpu_trains_without_graphs_and_its_waits_are_counted(
    tmp_path, capfd, monkeypatch
):
    real_losses = Gpt.losses

    def losses_after_a_wait(*arguments):
        torch.cuda.current_stream().synchronize()
        return real_losses(*arguments)

    monkeypatch.setattr(Gpt, "losses", losses_after_a_wait)
    steps = train_stop_and_resume(*tiny_run(tmp_path, "gpt", attention_dropout=0.1), using("torch"))
    assert set(steps) == {Counts(waits=1 + MICRO_BATCHES, replays=0)}
    assert "CUDA graphs of the torch+triton kernels fail here" in "".join(capfd.readouterr())


def test_patch_eval_and_generate_build_their_models_only_in_bf16(tmp_path, capfd, monkeypatch):
    texts = write_short_texts(tmp_path)
    run = train(
        *tiny_run(tmp_path, "gpt"),
        "tokenizer.name=bytes",
        f"data.blend={texts}",
        "train={steps: 1, precision: bf16}",
        UNCOMPILED,
    )
    built_precisions = []
    real_build_stage = stages.build_stage

    def build_stage(config, context):
        built_precisions.append(context.precision)
        return real_build_stage(config, context)

    monkeypatch.setattr(stages, "build_stage", build_stage)
    patch_flags = f"--input={texts}", f"--output-prefix={tmp_path}/c", f"--entropy-model={run}"
    for command in (["eval", str(run)], ["patch", *patch_flags, "--threshold=0.5"]):
        capfd.readouterr()
        main(command)
        log = "".join(capfd.readouterr())
        assert_no_warnings(log)
        assert ", compiled; bf16" in log
    main(["generate", str(run), "--prompt=Line", "--max-tokens=3"])
    assert built_precisions == ["bf16"] * 5
    assert megalm.load(run).logits([[1, 2]]).dtype == torch.float32


def test_tensor_ranks_score_a_bert_and_the_doctor_times_them(tmp_path):
    file, *overrides = tiny_run(tmp_path, "bert")
    overrides += ["train={steps: 2, precision: bf16}", UNCOMPILED, "log.layer_grad_norms=true"]
    program = f"""
from megalm.cli import main
main(["train", "--config={file}", *{overrides}])
main(["eval", "{tmp_path}/run", "parallel.tensor=2"])
from unittest.mock import patch
from megalm import doctor
with patch("megalm.runtime.collective_test.check_all_reduce"):  # the null GPU sums nothing
    print(doctor._check_collectives(doctor.Coordinator.for_all_ranks()))
"""
    log = launch_like_srun(tmp_path, 2, [sys.executable, "-c", program])
    assert "tensor 2 x pipeline 1. Kernels" in log
    assert "masked token accuracy" in log
    assert "GB/s on the bus: 256 MiB" in log
    assert not find_mismatches(read_calls(tmp_path / "calls"))


def test_every_nccl_group_of_a_run_has_a_finite_timeout(tmp_path):
    file, *overrides = tiny_run(tmp_path, "gpt")
    overrides += ["train.steps=1", UNCOMPILED, "run.timeout_minutes=5"]
    with megalm.open_run(megalm.load_config(file, overrides)) as steps:
        groups = next(steps).model.pg_collection
        for group in (torch.distributed.group.WORLD, groups.tp, groups.pp, groups.dp_cp):
            backend = group._get_backend(torch.device("cuda"))
            assert backend.options._timeout.total_seconds() == 70 * 60
