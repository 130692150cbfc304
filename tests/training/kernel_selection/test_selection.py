"""A run checks its kernels before step 1, and takes the fastest that are right on every rank."""

import json
import os
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import megalm
from megalm.cli import main
from megalm.config import Layout
from megalm.inference import stages
from megalm.kernels import choice, elementwise
from megalm.kernels.torch import TorchKernels
from megalm.nn.fused import linear
from megalm.nn.packing import fixed_padded_size
from megalm.run_files import read_starts
from megalm.runtime import launch
from megalm.training import prepare
from megalm.training.cuda_graphs import CudaGraphs
from megalm.training.kernel_selection import kernel_check, passed_checks
from tests.helpers import assert_same_bits, series, train, write_config, write_short_texts
from tests.ranks import run_ranks
from tests.training.fake_graphs import Graph, graphs_on_cpu

SMALL = "model={layers: 3, dropout: 0.1}", "train.steps=2"


def wrong_gradient(*arguments, real=elementwise.activate_backward):
    grad_bias, gradient, *rest = real(*arguments)
    return grad_bias, gradient.roll(1, 0), *rest


def wrong_value(*arguments, real=elementwise.activate):
    values, *rest = real(*arguments)
    return -3 * values, *rest


def not_a_number(*arguments, real=elementwise.activate_backward):
    grad_bias, *rest = real(*arguments)
    return grad_bias * torch.nan, *rest


def crash(*_):
    raise RuntimeError("no kernel image is available\nand a long trace")


def train_as_on_a_gpu(file, *settings, broken=None, on_rank=0):
    """Train with the compiled layers as the first candidate, although they run uncompiled here.

    `broken` is the name of a kernel in `elementwise` and its replacement, on the rank `on_rank`.
    """
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(file.parent / "compiled")
    breaks = broken and launch.rank() == on_rank
    with (
        patch.object(choice, "can_compile", lambda wanted: wanted is not False),
        patch.object(elementwise, *broken) if breaks else nullcontext(),
        torch.compiler.set_stance("force_eager"),
    ):
        return train(file, *SMALL, *settings)


@pytest.fixture(autouse=True)
def empty_inductor_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))


def last_job(run):
    """Return the record that the run's latest job wrote when it began."""
    return list(read_starts(run))[-1]


@pytest.mark.extra
@pytest.mark.parametrize(
    ("family", "broken", "finding"),
    [
        ("gpt", ("activate_backward", wrong_gradient), "lets one document change another"),
        ("blt", ("activate", wrong_value), "% off the plain path's"),
        ("bert", ("activate_backward", not_a_number), "mlp.linear_fc1.bias is nan% off"),
        ("bert", ("split_qkv_backward", crash), "RuntimeError: no kernel image is available\n"),
    ],
)
def test_a_broken_kernel_is_named_and_the_plain_path_trains(
    tmp_path, capsys, family, broken, finding
):
    file = write_config(tmp_path, family)
    run = train_as_on_a_gpu(file, broken=broken)
    log = "".join(capsys.readouterr())
    assert "Warning: The torch kernels fail here" in log and finding in log
    assert not last_job(run)["compiled"]
    assert_same_bits(run, train(file, *SMALL, f"run.dir={tmp_path}/plain"))
    assert last_job(train_as_on_a_gpu(file, "train.steps=3"))["compiled"]  # it is checked again


@pytest.mark.extra
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_sound_kernels_pass_although_a_cpu_sums_in_16_bits(tmp_path, precision):
    batch = f"train={{precision: {precision}, micro_batch_size: 400, global_batch_size: 400}}"
    run = train_as_on_a_gpu(write_config(tmp_path, "bert"), batch, "train.steps=1")
    assert last_job(run)["compiled"]


def train_with_rank_1_broken(broken, *arguments):
    return train_as_on_a_gpu(*arguments, broken=broken, on_rank=1)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("layout", "broken"),
    [
        ("{}", ("activate_backward", wrong_gradient)),
        ("{tensor: 2, sequence: true}", ("activate", crash)),
        ("{pipeline: 2}", ("activate", crash)),
    ],
)
def test_a_set_that_fails_on_one_rank_is_rejected_on_all(tmp_path, layout, broken):
    settings = write_config(tmp_path, "gpt"), f"parallel={layout}"
    run = run_ranks(2, train_with_rank_1_broken, broken, *settings)[0]
    assert_same_bits(run, train(*settings, *SMALL, f"run.dir={tmp_path}/plain", ranks=2))


@pytest.mark.extra
def test_kernels_that_were_asked_for_are_not_replaced(tmp_path):
    with pytest.raises(megalm.TrainingError, match="No kernels that this run may use pass"):
        train_as_on_a_gpu(
            write_config(tmp_path, "gpt"), "train.compile=true", broken=("activate", wrong_value)
        )


@pytest.mark.extra
def test_an_fp8_run_whose_kernels_all_fail_ends_and_offers_a_path_that_trains(tmp_path):
    file = write_config(tmp_path, "gpt")
    broken = "activate", crash
    with pytest.raises(megalm.TrainingError, match="No kernels that this run may use") as raised:
        train_as_on_a_gpu(file, "train.precision=fp8", broken=broken)
    [offered] = re.findall(r"'(train=.*?)'", str(raised.value))
    run = train_as_on_a_gpu(file, "train.precision=fp8", offered, broken=broken)
    assert megalm.load_config(run / "config.yaml").train.precision == "bf16"
    assert len(series(run, "loss")) == 2


@pytest.mark.extra
def test_a_kernel_that_overwrites_the_accumulated_gradient_is_rejected(tmp_path, capsys):
    def replacing(total, left, right):
        total.copy_(left @ right)

    with patch.object(linear, "add_product", replacing):
        assert not last_job(train_as_on_a_gpu(write_config(tmp_path, "gpt")))["compiled"]
    assert ".weight is 66.7% off the plain path's" in "".join(capsys.readouterr())


def with_one_dropout_mask(graph, replay=Graph.replay):
    torch.manual_seed(5)
    replay(graph)


def with_stale_batch(graphs, batch, *rest, run=CudaGraphs.run):
    """Replay the graph on the first batch that it ever got."""
    return run(graphs, vars(graphs).setdefault("first", batch), *rest)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("fault", "dropout"),
    [((Graph, "replay", with_one_dropout_mask), 0.1), ((CudaGraphs, "run", with_stale_batch), 0)],
)
def test_a_wrong_replay_turns_off_cuda_graphs_and_keeps_the_kernels(
    tmp_path, capsys, fault, dropout
):
    with graphs_on_cpu(), patch.object(*fault):
        run = train_as_on_a_gpu(write_config(tmp_path, "gpt"), f"model.dropout={dropout}")
    assert last_job(run)["compiled"] and not last_job(run)["cuda_graphs"]
    assert re.search(r"\d% off that of the same step unrecorded", "".join(capsys.readouterr()))


@pytest.mark.extra
def test_a_passed_check_is_cached_for_this_machine_and_changes_no_random_state(tmp_path, capsys):
    def checks(name, *settings):
        """Train a run, and return how many times it checked the kernels."""
        train_as_on_a_gpu(file, f"run.dir={tmp_path}/{name}", *settings)
        return "".join(capsys.readouterr()).count("Checking the torch kernels")

    file = write_config(tmp_path, "bert")
    assert [checks("a"), checks("b"), checks("c", "train.precision=bf16")] == [1, 0, 1]
    assert_same_bits(tmp_path / "a", tmp_path / "b")
    for change in (
        patch.object(passed_checks, "device_name", lambda: "another GPU"),
        patch.object(torch.version, "cuda", "99.0"),
    ):
        with (
            change,
            patch.object(
                passed_checks,
                "_machine_fingerprint",
                passed_checks._machine_fingerprint.__wrapped__,
            ),
        ):
            assert checks(str(id(change))) == 1


def train_with_two_sets(times_by_rank, file, *settings):
    """Train with the candidates "a" and "b", and return the name of the chosen one.

    `times_by_rank` gives the seconds that each takes on each rank, or None if it fails there.
    """
    sets = [TorchKernels(compiles=True, fuses_layers=True) for _ in range(2)]
    for kernels, name, seconds in zip(sets, "ab", times_by_rank[launch.rank()], strict=True):
        kernels.name = name
        kernels.seconds = seconds
        if seconds is None:
            kernels.core_attention = None
    with (
        patch.object(prepare, "candidates", lambda *_: [sets]),
        patch.object(
            kernel_check.KernelCheck, "time_eager_pass", lambda _, kernels: kernels.seconds
        ),
        patch.object(passed_checks, "read_seconds", lambda _: None),
    ):
        return last_job(train_as_on_a_gpu(file, "train.steps=4", *settings))["kernels"]


@pytest.mark.extra
def test_the_slowest_ranks_time_decides_and_a_resume_keeps_the_set_while_it_works(tmp_path):
    file = write_config(tmp_path, "gpt")
    first = run_ranks(2, train_with_two_sets, [(1, 2), (3, 2)], file, "train.stop_after=1")
    assert first[0] == "b"
    assert train_with_two_sets([(1, 9)], file, "train.stop_after=2") == "b"
    assert train_with_two_sets([(9, None)], file, "train.stop_after=3") == "a"
    assert train_with_two_sets([(9, 1)], file) == "a"


def train_with_broken_triton(file, *settings):
    """Return the job's record. The `torch` set without its Triton kernels is faster than `te`."""

    def candidate(name, seconds, uses_triton=False):
        kernels = TorchKernels(compiles=True, fuses_layers=True, uses_triton=uses_triton)
        kernels.name = name
        kernels.seconds = seconds
        return kernels

    broken = candidate("torch", 1, uses_triton=True)
    broken.core_attention = crash
    tiers = [[candidate("te", 3), broken], [candidate("torch", 2)]]
    with (
        patch.object(prepare, "candidates", lambda *_: tiers),
        patch.object(
            kernel_check.KernelCheck, "time_eager_pass", lambda _, kernels: kernels.seconds
        ),
    ):
        return last_job(train_as_on_a_gpu(file, *settings))


@pytest.mark.extra
def test_a_set_whose_triton_kernels_fail_competes_and_resumes_without_them(tmp_path):
    file = write_config(tmp_path, "gpt")
    for steps in (1, 2):
        job = train_with_broken_triton(file, f"train.stop_after={steps}")
        assert (job["step"], job["kernels"], job["triton"]) == (steps - 1, "torch", False)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ([], "te, torch+triton, mixed+triton; torch, mixed; uncompiled te; uncompiled torch"),
        (
            ["train.compile=true", "parallel.pipeline=2"],
            "te, torch+triton, mixed+triton; torch, mixed",
        ),
        (["train.compile=false"], "uncompiled te; uncompiled torch"),
        (["train.kernels=te"], "te; uncompiled te"),
        (["train.precision=fp32"], "torch+triton; torch; uncompiled torch"),
        (["train.kernels=mixed"], "mixed+triton; mixed"),
        (
            ["train={kernels: torch, precision: fp8}"],
            "torch+triton; torch; uncompiled fp8 torch",
        ),
    ],
)
def test_the_settings_decide_the_tiers_of_candidates_on_a_gpu(
    tmp_path, monkeypatch, settings, labels
):
    def renamed(name, compiles=True, uses_triton=False):
        kernels = TorchKernels(compiles=compiles, uses_triton=uses_triton)
        kernels.name = name
        return kernels

    engine = SimpleNamespace(
        te_kernel_sets=lambda *_, compiles: [renamed("te", compiles)],
        MixedKernels=lambda _, uses_triton: renamed("mixed", uses_triton=uses_triton),
    )
    config = megalm.load_config(write_config(tmp_path, "gpt"), ["train.precision=bf16", *settings])
    monkeypatch.setitem(sys.modules, "megalm.kernels.te", engine)
    monkeypatch.setattr(choice, "HAVE_TE", True)
    monkeypatch.setattr(choice, "can_compile", lambda wanted: wanted is not False)
    with patch.object(torch.cuda, "is_available", lambda: True):
        tiers = choice.candidates(config, Layout.from_config(config, 2), None)
    assert "; ".join(", ".join(kernels.label for kernels in tier) for tier in tiers) == labels


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.compile=false", "train.compile cannot be false"),
        ("train.compile=true", "is mixed, but Transformer Engine cannot be used"),
    ],
)
def test_the_mixed_set_is_refused_where_it_cannot_run(tmp_path, setting, message):
    with pytest.raises(megalm.UserError, match=message):
        train(write_config(tmp_path, "gpt"), "train.kernels=mixed", setting)


@pytest.mark.parametrize(
    ("family", "setting", "size"),
    [
        ("gpt", "parallel.overlap=true", 96),  # 3 x 23 tokens, in multiples of 2 x 16
        ("gpt", "parallel.overlap=false", None),
        ("gpt", "parallel.sequence=false", None),
        ("gpt", "model.rows.training=documents", None),
        ("bert", "parallel.overlap=true", None),
    ],
)
def test_the_padded_size_is_fixed_only_with_overlap_and_full_samples(
    tmp_path, family, setting, size
):
    layout = "parallel={tensor: 2, sequence: true}"
    assert (
        fixed_padded_size(megalm.load_config(write_config(tmp_path, family), [layout, setting]))
        == size
    )


@pytest.mark.extra
@pytest.mark.parametrize("broken", [None, ("activate", wrong_value), ("activate", crash)])
def test_eval_and_patch_take_the_fast_path_if_it_gives_the_plain_result(tmp_path, capsys, broken):
    def results(name):
        capsys.readouterr()
        main(["eval", str(run), "--json"])
        prefix = tmp_path / name
        main(["patch", f"--input={text}", f"--output-prefix={prefix}", f"--entropy-model={run}"])
        output, log = capsys.readouterr()
        entropies = bytearray(prefix.with_suffix(".entropies.bin").read_bytes())
        loss = json.loads(output.splitlines()[0])["loss"]
        return loss, torch.frombuffer(entropies, dtype=torch.float16), output + log

    text = write_short_texts(tmp_path)
    file = write_config(tmp_path, "gpt")
    run = train(file, "tokenizer.name=bytes", f"data.blend={text}", "train.steps=30")
    assert series(run, "loss")[-1] < 0.7 * series(run, "loss")[0]
    *plain, _ = results("plain")
    with (
        patch.object(stages, "can_compile", lambda _: True),
        patch.object(elementwise, *broken) if broken else nullcontext(),
        torch.compiler.set_stance("force_eager"),
    ):
        *fast, log = results("fast")
    assert log.count("so the plain one is used" if broken else ", compiled; fp32") == 2
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-3)
