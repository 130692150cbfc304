"""Compares the output of `megalm check` with built models and with `megalm train`."""

import json
import re
import subprocess
import sys

import pytest
import torch

import megalm
from megalm.cli import main
from megalm.commands.initial_weights_check import check_initial_weights
from megalm.config import Layout
from megalm.config.timeline import timeline
from megalm.data.tokenizers.load import load_tokenizer
from megalm.family.spec import get_spec
from megalm.parallel.shards import model_shards
from megalm.plan.memory import memory_by_rank
from megalm.plan.parameters import parameter_count
from megalm.plan.token_estimates import estimate_token_counts
from megalm.training.data.loader import Loader
from megalm.training.prepare import prepare
from tests.helpers import ROOT, train, write_config
from tests.integration.cuda.variants import VARIANTS
from tests.models.helpers import single_rank_model
from tests.pretrained.hf_folders import UNSET_SHAPE, save_hf_model

CONFIGS = ROOT / "examples/configs"
MORE_VARIANTS = {
    "bert-bare": {
        "family": "bert",
        "sentence_order": False,
        "token_types": 0,
        "output_bias": False,
    },
    "bert-untied": {"family": "bert", "tie_embeddings": False, "embedding_norm": True},
    "gpt-gated": {"family": "gpt", "activation": "swiglu", "kv_heads": 1},
}


def check(capsys, name, *arguments):
    main(["check", "--config", str(CONFIGS / f"{name}.yaml"), *arguments])
    return capsys.readouterr().out


def prepare_job(tmp_path, family, *settings):
    config = megalm.load_config(write_config(tmp_path, family), settings)
    return prepare(config, Layout.from_config(config, 1))


@pytest.mark.parametrize("shape", (VARIANTS | MORE_VARIANTS).values(), ids=VARIANTS | MORE_VARIANTS)
def test_parameters_are_those_of_the_built_model(tmp_path, shape):
    job = prepare_job(tmp_path, shape["family"], f"model={json.dumps(shape)}")
    (planned,) = memory_by_rank(job.config, job.layout)
    with single_rank_model(tmp_path, job.config.model.model_dump(), 23) as (_, model):
        assert parameter_count(job.config.model) == sum(p.data.numel() for p in model_shards(model))
        held = [*model.parameters(), *(piece.parameter for piece in model.unreplicated_shards())]
    assert planned.parameters == sum(parameter.numel() for parameter in held)


@pytest.mark.parametrize(
    ("name", "count", "their_class"),
    [
        ("modernbert-base", 149_655_232, "ModernBert"),
        ("llama-1b", 1_100_048_384, "Llama"),
        ("llama3-8b", 8_030_261_248, "Llama"),
        ("llama3-70b", 70_553_706_496, "Llama"),
    ],
)
def test_a_recipe_has_its_published_size_and_class(capsys, name, count, their_class):
    assert f"{count:,}" in check(capsys, name, "--world-size=8")
    config = megalm.load_config(CONFIGS / f"{name}.yaml")
    assert get_spec(config.model).choose_hf_class(config.data.seq_length).name == their_class


@pytest.mark.parametrize("family", ["gpt", "blt"])
def test_the_activations_estimate_is_near_what_a_pass_saves(tmp_path, family):
    """The bounds allow for torch's CPU RMSNorm, which saves two more copies than the fused one.

    `benchmarks/memory.py` compares the peaks on CUDA."""
    full_rows = ["model={patching: {mode: static}, row_bytes: null}"] if family == "blt" else []
    job = prepare_job(tmp_path, family, "data.seq_length=64", *full_rows)
    batch = next(Loader(job, 0).training_batches(job.datasets.train, 0, 1))[0]
    saved_bytes = {}

    def record_saved(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with single_rank_model(tmp_path, job.config.model.model_dump(), 64) as (_, model):
        with (
            model.during_step([batch]),
            torch.autograd.graph.saved_tensors_hooks(record_saved, lambda x: x),
        ):
            output = model(batch)
        weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        measured = sum(size for pointer, size in saved_bytes.items() if pointer not in weights)
    assert output
    if family == "gpt":  # its logits and their gradient are gone before the pass ends
        measured += 2 * batch.size * 256 * 4
    estimate = memory_by_rank(job.config, job.layout)[0].activations
    assert {"gpt": 0.9, "blt": 0.65}[family] < estimate / measured < 1.1


@pytest.mark.extra
def test_blt_7b_is_counted_without_torch():
    program = (
        "import sys; from megalm.cli import main; main(sys.argv[1:]); "
        "assert 'torch' not in sys.modules"
    )
    arguments = ["--config", CONFIGS / "blt-7b.yaml", "--lr-at", "0,1000,2000", "--json"]
    plan = json.loads(subprocess.check_output([sys.executable, "-c", program, "check", *arguments]))
    assert plan["parameters"] == 10_553_570_560
    assert plan["lr"] == {"0": 0, "1000": 2e-4, "2000": 4e-4}
    assert (plan["family"], plan["steps"], plan["global_batch_size"]) == ("blt", 240_000, 1024)
    assert "data/corpus" in plan["notes"][0]


def test_each_ranks_memory_is_printed(capsys):
    layout = ("--world-size", "256", "parallel={tensor: 2, pipeline: 4, sequence: true}")
    text = check(capsys, "blt-7b", *layout)
    assert "layers per stage [8, 9, 9, 6]" in text
    memory = json.loads(check(capsys, "blt-7b", *layout, "--json"))["memory"]
    assert [rank["ranks"] for rank in memory] == [[0, 63], [64, 127], [128, 191], [192, 255]]
    for rank in memory:
        assert rank["tables"] == pytest.approx(16 * 3_840_015_360 / 256, rel=1e-3)
        line = next(line for line in text.splitlines() if f" {rank['ranks'][0]}-" in line)
        assert line.endswith(f" {rank['total'] / 2**30:.2f}")


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("bert-tiny", [], "Export: as MegatronBertForPreTraining"),
        ("bert-tiny", ["model={qk_norm: true}"], "Export: it would be refused.*model.qk_norm"),
        ("blt-tiny", [], "Export: it would be refused.*--format meta"),
    ],
)
def test_the_class_of_the_export_or_its_obstacle_is_named(capsys, name, settings, expected):
    assert re.search(expected, check(capsys, name, *settings))


def test_a_new_rope_scaling_gives_one_note(tmp_path):
    save_hf_model(tmp_path / "hub", "llama")
    yarn = "model.rope_scaling={rope_type: yarn, factor: 4, original_max_position_embeddings: 16}"
    settings = UNSET_SHAPE, f"train.init_from={tmp_path}/hub", yarn
    notes = check_initial_weights(megalm.load_config(write_config(tmp_path, "gpt"), settings)).notes
    (note,) = [note for note in notes if "RoPE" in note]
    assert re.match(r'RoPE: model.rope_scaling was null and is now .*"factor":4', note)


def test_a_tensor_size_must_divide_blts_local_heads(capsys):
    with pytest.raises(SystemExit, match="2"):
        check(capsys, "blt-7b", "parallel.tensor=8")
    error = capsys.readouterr().err
    assert "model.local.heads (20)" in error and "fit this model: 1, 2, 4." in error


def test_missing_files_give_notes_and_no_error(capsys):
    missing = ("tokenizer.name=./gone.json", "data.blend=$NOT_SET/x", "run.dir=$NEITHER")
    plan = json.loads(check(capsys, "gpt-125m", *missing, "--json"))
    assert plan["parameters"] is None
    assert all(name in " ".join(plan["notes"]) for name in ("gone.json", "NOT_SET", "NEITHER"))
    plan = json.loads(check(capsys, "gpt-125m", *missing, "model.vocab_size=50257", "--json"))
    assert plan["parameters"] == 124_439_808 + 1024 * 768  # GPT-2, with twice its positions


@pytest.mark.extra
def test_initial_weights_that_train_would_refuse_are_refused_without_torch(tmp_path):
    file = write_config(tmp_path, "gpt")
    initial_weights = ROOT / "tests/fixtures/v1/gpt"
    program = (
        "import sys; from megalm.cli import main\n"
        "try: main(sys.argv[1:])\n"
        "finally: assert 'torch' not in sys.modules"
    )
    command = (
        sys.executable,
        "-c",
        program,
        "check",
        "--config",
        file,
        f"train.init_from={initial_weights}",
    )
    done = subprocess.run(command, capture_output=True, text=True)
    with pytest.raises(megalm.UserError, match=r"model\.layers was 1 and is now 4") as refusal:
        prepare_job(tmp_path, "gpt", f"train.init_from={initial_weights}")
    assert (done.returncode, done.stderr) == (2, f"megalm: error: {refusal.value}\n")


def test_fitting_initial_weights_pass_and_a_resumed_run_needs_none(tmp_path, capsys):
    initial_weights = ROOT / "tests/fixtures/v1/gpt"
    settings = [f"tokenizer.name={initial_weights}/tokenizer", f"train.init_from={initial_weights}"]
    (note,) = check_initial_weights(
        megalm.load_config(initial_weights / "config.yaml", settings)
    ).notes
    assert note.startswith("Only the data can tell")
    settings[1] = f"train.init_from={tmp_path}/gone"
    with pytest.raises(megalm.UserError, match="gone does not exist"):
        check_initial_weights(megalm.load_config(initial_weights / "config.yaml", settings))
    main(
        [
            "check",
            "--config",
            str(initial_weights / "config.yaml"),
            f"run.dir={initial_weights}",
            *settings,
        ]
    )
    assert "so train.init_from is not used" in capsys.readouterr().out


@pytest.mark.extra
def test_initial_weights_trained_on_the_held_out_data_are_refused(tmp_path):
    file = write_config(tmp_path, "gpt")
    initial_weights = (
        f"train.init_from={train(file, 'train.steps=1')}",
        f"run.dir={tmp_path}/second",
    )
    for change in ("run.seed=9", "data.split=96,2,2", "data.split=100,0,0"):
        assert (
            check_initial_weights(megalm.load_config(file, [*initial_weights, change])).notes == []
        )
        prepare_job(tmp_path, "gpt", *initial_weights, change)
    other_validation = f"data={{blend: {tmp_path}/source0, validation: {tmp_path}/source1}}"
    for change in ("data.split=50,25,25", "data.split_order=random", other_validation):
        with pytest.raises(megalm.UserError, match="was trained on documents of"):
            check_initial_weights(megalm.load_config(file, [*initial_weights, change]))


@pytest.mark.parametrize("size", [40, 3000, 10**6])
def test_tokens_estimated_from_windows_are_near_the_true_count(size):
    tokenizer = load_tokenizer("demo:bpe")
    text = " ".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    texts = [text[offset : offset + size] for offset in range(0, len(text), size)]
    estimate = estimate_token_counts(texts, tokenizer, len(text) // 3)
    assert len(estimate) == len(texts)
    assert estimate.sum() == pytest.approx(sum(map(len, tokenizer.encode(texts))), rel=0.05)


def test_each_of_many_phases_keeps_what_the_earlier_ones_changed(tmp_path):
    changes = {1: "data: {seq_length: %d}", 0: "train: {global_batch_size: %d}"}
    phases = (f"{{from_step: {2 * n + 1}, {changes[n % 2] % (4 * n)}}}" for n in range(1, 1001))
    file = ROOT / "examples/configs/gpt-tiny.yaml"
    (tmp_path / "run.yaml").write_text(f"{file.read_text()}phases: [{', '.join(phases)}]\n")
    config = megalm.load_config(tmp_path / "run.yaml", ["train.steps=3000"])
    spans = list(timeline(config))
    assert [span.start.step for span in spans] == list(range(0, 2001, 2))
    for number, span in enumerate(spans[2:], 2):
        sizes = span.config.data.seq_length, span.config.train.global_batch_size
        assert sorted(sizes) == [4 * number - 4, 4 * number]
    assert config.for_next_step(spans[500].start) == spans[500].config
