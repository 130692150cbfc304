"""What surrounds the kernels: graphs, the choice between the sets, waits and the profiler."""

import gzip
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megalm
from megalm.backends import choice
from megalm.backends.torch import TorchKernels
from megalm.config import Layout
from megalm.runtime import launch
from megalm.runtime.groups import process_groups
from megalm.training import prepare, trial
from megalm.training.loader import Loader
from megalm.training.trainer import Trainer
from tests.cuda.variants import VARIANTS
from tests.fast.recording import HOST_READS, Graph, HostCopies, graphs_on_cpu
from tests.helpers import ROOT, assert_same_bits, extra, series, train, write_config
from tests.ranks import run_ranks


def train_with_graphs(*arguments):
    Graph.replays = 0
    with graphs_on_cpu():
        return train(*arguments, "train={compile: true, cuda_graphs: true}"), Graph.replays


@pytest.mark.parametrize(
    ("variant", "ranks", "setting"),
    [
        ("bert", 1, "optimizer.clip=0"),
        ("llama", 1, "model.isolate_documents=true"),
        ("gpt", 2, "train.global_batch_size=24"),
        extra("gpt", 1, "train.precision=fp16"),
    ],
)
def test_replayed_passes_give_the_plain_numbers(tmp_path, variant, ranks, setting):
    file, model = write_config(tmp_path, VARIANTS[variant]["family"]), VARIANTS[variant]
    scale = "optimizer={initial_loss_scale: 64, loss_scale_window: 2}"
    settings = file, f"model={json.dumps(model | {'layers': 2})}", setting, scale, "eval.every=2"
    plain = train(*settings, f"run.dir={tmp_path}/plain")
    run, replays = run_ranks(ranks, train_with_graphs, *settings)[0]
    assert replays >= 9
    for name in ("loss", "grad_norm", "eval_loss"):
        bound = 5e-3 if "fp16" in setting else 1e-5
        assert series(run, name) == pytest.approx(series(plain, name), abs=bound), name


def test_graphs_step_aside_and_say_why(tmp_path, capsys):
    settings = write_config(tmp_path, "gpt"), "train={steps: 2, recompute: full}"
    assert train_with_graphs(*settings)[1] == 0
    assert "no CUDA graphs in this run: recomputation" in "".join(capsys.readouterr())


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.overloadpacket in HOST_READS
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["bert", "gpt", extra("blt")])
def test_no_value_is_read_until_the_gradient_is_measured(tmp_path, family):
    config = megalm.load_config(write_config(tmp_path, family), ["train.precision=fp16"])
    job = prepare.prepare(config, Layout.of(config, 1))
    with process_groups(job.layout) as groups:
        trainer = Trainer(job, groups)
        (batches,) = Loader(job, 0).training(job.datasets.train, 0, 1)
        with HostReads() as reads, HostCopies() as copies:
            trainer._forward_backward(batches, torch.ones(1))
            trainer.optimizer.measure()
            assert (reads.count, copies.count) == (0, 0)
            trainer.step(batches)
    assert reads.count and copies.count


def train_after_a_trial(times_by_rank, file, *settings):
    """Each rank's clock says what the two sets took. None stands for a set that fails."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(file.parent)
    sets, times = (TorchKernels(), TorchKernels(fuses_layers=True)), times_by_rank[launch.rank()]
    sets[1].name = "fused"
    if None in times:
        sets[times.index(None)].core_attention = None
    clock = iter([at for taken in times if taken for at in (0, 3 * taken / 1000)])
    trial.time = SimpleNamespace(perf_counter=clock.__next__)
    prepare.choose_kernels = lambda *_: choice.Choice(sets[0], "untimed", sets[1:])
    build, chosen = Trainer.__init__, []

    def noting(self, job, groups):
        chosen.append((job.kernels.name, job.choice.reason.rpartition(": ")[2]))
        build(self, job, groups)

    Trainer.__init__ = noting
    return train(file, *settings), chosen[0]


def test_all_ranks_take_the_set_whose_slowest_rank_is_fastest_and_remember_it(tmp_path):
    settings = (
        write_config(tmp_path, "blt"),
        "train.steps=2",
        "model.layers=1",
        "data={blend: 'demo:text', split: 100}",
    )
    first = run_ranks(2, train_after_a_trial, [(3, 2), (1, 2)], *settings, "train.stop_after=1")
    ((run, later),) = run_ranks(1, train_after_a_trial, [(1, 9)], *settings)
    assert {first[0][1], first[1][1], later} == {("fused", "torch 3.0, fused 2.0")}
    plain = train(*settings, f"run.dir={tmp_path}/plain")
    assert series(run, "grad_norm") == pytest.approx(series(plain, "grad_norm"), abs=1e-5)


def test_a_set_that_fails_is_passed_over(tmp_path):
    settings = write_config(tmp_path, "bert"), "train.steps=1"
    ((_, chosen),) = run_ranks(1, train_after_a_trial, [(None, 5)], *settings)
    assert chosen == ("fused", "torch inf, fused 5.0")
    assert not list(tmp_path.glob("megalm-trial-*"))


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ([], "te or torch or mixed"),
        (["train.precision=fp8"], "te or torch or mixed"),
        (["parallel.tensor=2"], "te"),
        (["parallel.pipeline=2"], "te"),
        (["train.compile=false"], "te"),
        (["train.cuda_graphs=true"], "torch"),
        (["train.kernels=torch"], "torch"),
        (["train.kernels=te"], "te"),
    ],
)
def test_the_sets_that_stand_for_a_trial(tmp_path, monkeypatch, settings, names):
    engine = SimpleNamespace(
        EngineKernels=lambda _: SimpleNamespace(name="te"),
        MixedKernels=lambda: SimpleNamespace(name="mixed"),
    )
    monkeypatch.setitem(sys.modules, "megalm.backends.te", engine)
    monkeypatch.setattr(choice, "HAVE_TE", True)
    monkeypatch.setattr(choice, "why_not_compile", lambda: None)
    config = megalm.load_config(write_config(tmp_path, "gpt"), ["train.compile=true", *settings])
    chosen = choice.choose_kernels(config.train, Layout.of(config, 2), config.train.cuda_graphs)
    assert chosen.names == names


def test_the_chosen_steps_are_traced_and_the_run_is_the_same(tmp_path):
    file, small = write_config(tmp_path, "gpt"), "model.layers=1"
    train(file, small, "log.profile_steps=2-3", "train.stop_after=4")
    run = train(file, small, "log.profile_steps=[4, 9]")
    for stem, steps in (("steps_2-3_rank0", 2), ("steps_5-5_rank0", 1)):
        trace = json.loads(gzip.decompress((run / f"profile/{stem}.json.gz").read_bytes()))
        assert sum(e.get("name") == "c10d::broadcast_" for e in trace["traceEvents"]) == steps
        assert "aten::mm" in (run / f"profile/{stem}.txt").read_text()
    assert_same_bits(run, train(file, small, "train.steps=5", f"run.dir={tmp_path}/plain"))


def test_loader_processes_give_the_same_batches_and_their_wait_is_logged(tmp_path):
    file = write_config(tmp_path, "bert")
    run, plain = train(file, "data.workers=2"), train(file, f"run.dir={tmp_path}/plain")
    assert series(run, "loss") == series(plain, "loss")
    assert [0 < share < 1 for share in series(run, "data_wait_share")] == [True] * 5


@pytest.mark.extra
def test_the_benchmark_runs_every_case_beside_a_peer(tmp_path):
    peers = tmp_path / "peers.py"
    peers.write_text(
        "import json, sys\n"
        "for case in sys.argv[1:]:\n"
        "    speed = 40 if 'compiled' in case else 10\n"
        "    print(json.dumps({'case': case, 'tokens_per_s': speed, 'peak_gib': 1}))"
    )
    ours = ["gpt:megalm", "gpt:megalm-fp8", "bert:megalm", "smiles:megalm", "blt:megalm"]
    command = [sys.executable, ROOT / "benchmarks/throughput.py", "--shrink", "--peers", peers]
    output = subprocess.check_output([*command, *ours, "gpt:hf", "gpt:compiled"], text=True)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    speeds = {line["case"]: line["tokens_per_s"] for line in lines}
    assert speeds.keys() == {*ours, "gpt:hf", "gpt:compiled"}
    assert f"{speeds['gpt:megalm'] / 40:.2f}x" in output
