"""The results of `megalm check --gpu-memory`, `--suggest` and `train.micro_batch_size=auto`."""

from itertools import product

import pytest

import megalm
from megalm.cli import main
from megalm.config import Layout, dump_config
from megalm.config.layer import divisors
from megalm.plan.memory import memory_by_rank, peak_memory
from megalm.plan.micro_batch import USABLE_MEMORY_SHARE, memory_of_largest_phase
from megalm.plan.speed import Cluster, run_cost
from megalm.plan.work import SampleWork
from megalm.training import auto_micro_batch
from megalm.training.data.loader import Loader
from megalm.training.prepare import prepare
from tests.helpers import ROOT, series, train, write_config
from tests.plan.helpers import check_json

CONFIGS = ROOT / "examples/configs"
OFFLINE = "tokenizer.name=bytes"
EXPERTS = "model.experts={count: 16, active: 2, ffn_size: 2048}"
PHASES = "phases=[{from_step: 900, data: {seq_length: 65536}, train: {global_batch_size: 48}}]"
LAYERS_SHARE = 0.8692  # of Llama-3-8B's parameters; FSDP gathers only those twice


def check_recipe(capsys, name, gpus, *arguments):
    """Return the JSON of `megalm check` for one of the example configs."""
    return check_json(capsys, CONFIGS / f"{name}.yaml", f"--world-size={gpus}", OFFLINE, *arguments)


def llama_and_layout(gpus, *settings):
    config = megalm.load_config(CONFIGS / "llama3-8b.yaml", settings).resolve_defaults(1)
    return config, Layout.from_config(config, gpus)


def peak_gib(plan):
    return max(rank["total"] for rank in plan["memory"]) / 2**30


@pytest.mark.parametrize(
    ("name", "gpus", "settings"),
    [
        ("llama3-8b", 4096, ()),  # whose configured layout does not divide the batch
        ("llama3-8b", 24, ("parallel={pipeline: 2, stage_layers: [2, 30]}",)),
        ("llama3-8b", 64, (PHASES, "train={recompute: full, recompute_layers: 3}")),
        ("llama3-8b", 64, (EXPERTS, "train.micro_batch_size=auto")),
        ("llama3-8b", 64, ("train.precision=fp8", "model.ffn_size=14368")),
        ("gpt-125m", 16, ("train.rampup_batch_size=[64, 96, 4096]",)),
        ("blt-7b", 256, ()),
        ("llama3-8b", 16, ("parallel.fsdp=auto",)),
        ("llama3-70b", 128, ()),
    ],
)
def test_a_suggestion_can_be_pasted_and_gives_its_figures(capsys, name, gpus, settings):
    layouts = check_recipe(capsys, name, gpus, *settings, "--gpu-memory=80", "--suggest")["layouts"]
    speeds = [suggestion["tokens_per_s"] for suggestion in layouts]
    assert len(layouts) > 1 and speeds == sorted(speeds, reverse=True)
    for suggestion in layouts:
        pasted = check_recipe(
            capsys, name, gpus, *settings, *suggestion["overrides"], "--gpu-memory=80"
        )
        assert pasted["fits"] and peak_gib(pasted) == suggestion["memory_gib"] < 80
        assert pasted["tokens_per_s"] == suggestion["tokens_per_s"]


@pytest.mark.parametrize("gib", [20, 30, 80])
def test_no_layout_that_fits_is_faster_than_the_first(capsys, gib):
    small = "model.layers=4", "train.global_batch_size=8"
    config, _ = llama_and_layout(4, *small)
    speeds = []
    divisions = product(divisors(4), divisors(4), divisors(4), (1, 2), (False, True))
    for division, size, layers in product(divisions, divisors(8), range(5)):
        tensor, context, pipeline, interleave, fsdp = division
        variant = config.with_train(
            micro_batch_size=size, recompute="full" if layers else "none", recompute_layers=layers
        )
        sizes = {"tensor": tensor, "context": context, "pipeline": pipeline}
        variant = variant.with_changes(
            parallel=variant.parallel.with_changes(**sizes, interleave=interleave, fsdp=fsdp)
        )
        try:
            layout = Layout.from_config(variant, 4)
        except megalm.UserError:
            continue
        peak = max(rank.total for rank in memory_of_largest_phase(variant, layout))
        if peak <= USABLE_MEMORY_SHARE * gib * 2**30:
            cost = run_cost(variant, layout, Cluster(4))
            speeds.append(cost.tokens / cost.seconds)
    plan = check_recipe(capsys, "llama3-8b", 4, *small, f"--gpu-memory={gib}", "--suggest")
    assert plan["layouts"][0]["tokens_per_s"] == pytest.approx(max(speeds))


def test_check_says_when_nothing_fits_and_names_the_fix_for_a_bad_flag(capsys):
    plan = check_recipe(capsys, "llama3-8b", 1, "parallel.tensor=1", "--gpu-memory=80", "--suggest")
    assert (plan["fits"], plan["layouts"]) == (False, [])
    command = ["check", f"--config={CONFIGS}/llama3-8b.yaml", "--world-size=64", OFFLINE]
    main([*command, "parallel.tensor=1", "--gpu-memory=80"])
    text = capsys.readouterr().out
    assert "does not fit" in text and "--suggest" in text and "Speed is an estimate" in text
    for wrong, fix in (
        (["--suggest"], "--gpu-memory 80"),
        (["--gpu-memory=0"], "--gpu-memory"),
        (["train.micro_batch_size=most"], "or auto"),
        (["tokenizer.name=./gone", "model.vocab_size=null", "--gpu-memory=8"], "model.vocab_size"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main([*command, *wrong])
        assert fix in capsys.readouterr().err


def test_the_bubble_and_the_network_cost_time():
    def seconds(*settings, per_node=8):
        config, layout = llama_and_layout(8, *settings)
        cost = run_cost(config, layout, Cluster(8, per_node))
        return cost.seconds / cost.tokens

    staged = "parallel={tensor: 1, pipeline: 8}"
    few, many = (seconds(staged, f"train.global_batch_size={n}") for n in (8, 1024))
    bubble = (1 + 7 / 8) / (1 + 7 / 1024)
    assert bubble < few / many < 1.02 * bubble  # the update also weighs more in a small step
    for split in ("parallel.tensor=8", "parallel={tensor: 1, context: 8}"):
        assert seconds(split, per_node=4) > 1.1 * seconds(split)
    assert 1.2 < seconds("train.recompute=full") / seconds() < 1.4


def test_fsdp_costs_time_once_its_exchanges_outlast_the_compute():
    def slowdown(fsdp, seq_length):
        """Return the time with this setting over that without FSDP, on 8 nodes of 2 GPUs."""
        seconds = []
        for setting in (fsdp, False):
            settings = f"parallel={{tensor: 1, fsdp: {setting}}}", f"data.seq_length={seq_length}"
            seconds.append(run_cost(*llama_and_layout(16, *settings), Cluster(16, 2)).seconds)
        return seconds[0] / seconds[1]

    assert 1 < slowdown(True, 32768) < 1.05
    assert slowdown(True, 2048) > 2
    assert slowdown(2, 2048) < 1.3  # hybrid sharding gathers within a node


@pytest.mark.parametrize(
    ("fsdp", "bytes_per_parameter"),
    [
        (False, (4 + 2) * 15 / 16),
        (True, 8 * (2 + 2 * LAYERS_SHARE + 4) * 15 / 16),  # in each of 8 micro-batches
        (
            4,
            8 * (2 + 2 * LAYERS_SHARE + 4) * 3 / 4 + 2 * (4 / 4) * 3 / 4,
        ),  # and an all-reduce of a quarter
    ],
)
def test_the_traffic_is_that_of_ring_collectives(capsys, fsdp, bytes_per_parameter):
    plan = check_recipe(capsys, "llama3-8b", 16, f"parallel={{tensor: 1, fsdp: {fsdp}}}")
    expected = bytes_per_parameter * plan["parameters"]
    assert plan["traffic_bytes"] == pytest.approx(expected, rel=1e-4)


def test_only_fsdp_fits_the_70b_model_on_16_gpus_of_94_gib(capsys):
    plan = check_recipe(capsys, "llama3-70b", 16, "--gpu-memory=94", "--suggest")
    assert plan["layouts"]
    assert all("parallel.fsdp=true" in layout["overrides"] for layout in plan["layouts"])


@pytest.mark.parametrize("family", ["gpt", "blt"])
def test_flops_are_those_that_a_run_reports(tmp_path, family):
    full = ["model={patching: {mode: static}, row_bytes: null}", "data.blend=demo:text"]
    config = megalm.load_config(write_config(tmp_path, family), full if family == "blt" else [])
    job = prepare(config, Layout.from_config(config, 1))
    batches = next(Loader(job, 0).training_batches(job.datasets.train, 0, 1))
    planned = config.train.global_batch_size * SampleWork.from_config(job.config).flops
    least = {"gpt": 1, "blt": 0.93}[family]  # BLT's attention ends with each document
    assert least <= sum(batch.flops for batch in batches) / planned <= 1


def test_flops_gpu_hours_and_notes_follow_from_the_config(capsys):
    plan = check_recipe(capsys, "llama3-8b", 8, "train={steps: 100, recompute: selective}")
    tokens = 100 * 128 * 8192
    per_token = 6 * (plan["parameters"] - 128256 * 4096) + 6 * 32 * 4096 * 8192
    assert plan["flops"] == pytest.approx(tokens * per_token, rel=1e-3)
    assert plan["gpu_hours"] == pytest.approx(8 * tokens / plan["tokens_per_s"] / 3600)
    assert "selective cannot save" in " ".join(plan["notes"])
    assert max(plan["lr"], key=plan["lr"].get) == "10"  # the warmup takes a tenth of the run
    assert check_recipe(capsys, "llama3-8b", 8, "train.epochs=1")["gpu_hours"] is None


def test_context_and_checkpointing_save_activations():
    def activations(*settings):
        return memory_by_rank(*llama_and_layout(8, "parallel.tensor=1", *settings))[0].activations

    assert activations("parallel.context=4") < 0.35 * activations()
    half = activations("train={recompute: full, recompute_layers: 16}")
    assert half == pytest.approx((activations() + activations("train.recompute=full")) / 2)


@pytest.mark.parametrize("layers", [[1, 4, 9, 4, 4, 4, 4, 2], [0, 2, 2, 2, 2, 12, 12, 0]])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_peak_memory_is_that_of_the_fullest_rank(ranks, layers):
    stages = f"parallel={{pipeline: {ranks}, interleave: {8 // ranks}, stage_layers: {layers}}}"
    sized = llama_and_layout(16, stages)
    assert peak_memory(*sized) == max(rank.total for rank in memory_by_rank(*sized))


def test_auto_is_the_largest_micro_batch_that_fits(capsys):
    def plan(size):
        settings = "model.vocab_size=50257", f"train.micro_batch_size={size}", "--gpu-memory=16"
        return check_recipe(capsys, "gpt-125m", 2, *settings)

    chosen = plan("auto")
    size = chosen["micro_batch_size"]
    assert size > 1 and chosen["fits"] and not plan(2 * size)["fits"]


@pytest.mark.extra
def test_auto_trains_as_a_given_size_does_in_each_phase(tmp_path, monkeypatch):
    file = write_config(tmp_path, "gpt")
    phases = "phases=[{from_step: 3, data: {seq_length: 46}}]", "train.rampup_batch_size=[8, 4, 8]"
    config = megalm.load_config(file, [*phases, "train.micro_batch_size=auto"])
    assert "micro_batch_size: auto" in dump_config(config)
    six = megalm.load_config(file, ["train.micro_batch_size=6", "model.max_positions=46"])
    need = peak_memory(six.resolve_defaults(203), Layout.from_config(six, 1))
    monkeypatch.setattr(auto_micro_batch, "_CPU_GIB", 1.01 * need / USABLE_MEMORY_SHARE / 2**30)
    run = megalm.train(config)
    stored = megalm.load_config(run / "config.yaml")
    assert [phase.train.micro_batch_size for phase in stored.phase_configs()] == [6, 3]
    explicit = train(file, *phases, "train.micro_batch_size=2", f"run.dir={tmp_path}/given")
    assert series(run, "loss") == pytest.approx(series(explicit, "loss"), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "has_graphs"),
    [
        ([], True),
        (["train.compile=false", "train.cuda_graphs=true"], True),
        (["train.cuda_graphs=false"], False),
        (["train.compile=false"], False),
        (["train.precision=fp32"], False),
        (["model.head_dim=256"], False),
        (["train.precision=fp8", "train.kernels=te"], False),
    ],
)
def test_a_tiny_model_waits_for_the_host_without_cuda_graphs(capsys, settings, has_graphs):
    shape = "train={precision: bf16, global_batch_size: 4, micro_batch_size: 4}"
    plan = check_recipe(capsys, "gpt-tiny", 1, shape, *settings)
    step_seconds = 3600 * plan["gpu_hours"] / plan["steps"]
    launch_seconds = 1.5e-3 * megalm.load_config(CONFIGS / "gpt-tiny.yaml").model.layers
    assert (step_seconds < launch_seconds) == has_graphs
