"""`megalm plan` writes a config that runs as it is, within the budget and the worth of the data."""

import json
import random
import shlex
from pathlib import Path

import pytest
import yaml

import megalm
from megalm.cli import main
from megalm.data import demo
from megalm.data.readers.record import ReadOptions
from megalm.family.spec import get_spec
from megalm.plan.recipe import corpus
from tests.data.readers.sample_files import preprocess
from tests.helpers import exhaustive, extra, series
from tests.plan.helpers import check_json

BYTES = "--tokenizer", "bytes"
SPACE = "model.patching.mode=space"


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    """Work in a folder with 400 kB of different documents in corpus.jsonl."""
    monkeypatch.chdir(tmp_path)
    words = " ".join(demo.documents()).split()
    rng = random.Random(0)
    starts = [rng.randrange(len(words) - 80) for _ in range(1000)]
    write_texts(
        "corpus.jsonl", [f"{n} " + " ".join(words[i : i + 80]) for n, i in enumerate(starts)]
    )


@pytest.fixture
def vast_corpus(monkeypatch):
    """Take every corpus for one of 10 million times its size."""
    size = corpus.CorpusSample.size

    def vast_size(sample, tokenizer):
        real = size(sample, tokenizer)
        return real._replace(tokens=1e7 * real.tokens, documents=1e7 * real.documents)

    monkeypatch.setattr(corpus.CorpusSample, "size", vast_size)


def write_texts(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def plan_words(*words, family="gpt", data="corpus.jsonl", to="run.yaml"):
    return ["plan", "--family", family, "--data", data, "--to", to, *map(str, words)]


def plan(capsys, *words, **flags):
    """Plan a run, and return what --json prints."""
    capsys.readouterr()
    main([*plan_words(*words, **flags), "--json"])
    return json.loads(capsys.readouterr().out)


def printed_commands(capsys, *words, **flags):
    """Plan a run, and return the words of each command that it prints."""
    capsys.readouterr()
    main(plan_words(*words, **flags))
    _, commands = capsys.readouterr().out.split("Next:\n")
    return [words for line in commands.splitlines() if (words := shlex.split(line, comments=True))]


def refusal(capsys, *words, **flags):
    with pytest.raises(SystemExit) as exit_info:
        main(plan_words(*words, **flags))
    assert exit_info.value.code == 2
    return capsys.readouterr().err


def write_molecules(name):
    rng = random.Random(0)
    groups = ["C", "CC", "O", "N", "C(=O)", "c1ccccc1", "C(Cl)", "[NH3+]", "C(F)(F)"]
    molecules = ["".join(rng.choices(groups, k=rng.randint(4, 14))) for _ in range(3000)]
    Path(name).write_text("smiles,label\n" + "".join(f"{m},1\n" for m in molecules))


@pytest.mark.parametrize(
    ("family", "data", "flops", "exported_type"),
    [
        extra("gpt", "corpus.jsonl", 6e9, "qwen3"),
        extra("bert", "corpus.jsonl", 6e9, "modernbert"),
        extra("bert", "molecules.csv", 6e9, "modernbert"),
        exhaustive("gpt", "molecules.csv", 6e9, "qwen3"),
        exhaustive("blt", "corpus.jsonl", 6e10, "blt"),
    ],
)
def test_the_printed_commands_train_and_export_a_model_within_the_flops(
    capsys, family, data, flops, exported_type
):
    write_molecules("molecules.csv")
    for program, *words in printed_commands(capsys, "--flops", flops, family=family, data=data):
        assert program == "megalm"
        main(words)
    run = Path("runs/run")
    assert series(run, "flops")[-1] == pytest.approx(flops, rel=0.05)
    losses = series(run, "eval_loss")
    assert losses[-1] < 0.95 * losses[0]
    assert json.loads(Path("runs/run-hf/config.json").read_text())["model_type"] == exported_type


@pytest.mark.parametrize("family", ["gpt", "bert", "blt"])
def test_check_finds_the_plans_figures_in_its_config(capsys, vast_corpus, family):
    flags = ["--tokenizer", "demo:wordpiece"]
    if family == "blt":  # `check` does not allow for attention that ends with a document
        flags = ["model.patching.mode=space", "model.isolate_documents=false"]
    planned = plan(capsys, "--flops", 1e19, *flags, family=family)
    checked = check_json(capsys, "run.yaml")
    assert planned["limit"] == "compute"
    assert checked["parameters"] == planned["parameters"]
    assert checked["tokens"] == pytest.approx(planned["tokens"], rel=0.01)
    assert checked["flops"] == pytest.approx(1e19, rel=0.03)
    config = megalm.load_config("run.yaml")
    hf_class = get_spec(config.model).choose_hf_class(config.data.seq_length)
    assert hf_class.model_type == {"gpt": "qwen3", "bert": "modernbert", "blt": "blt"}[family]


@pytest.mark.parametrize(("gpus", "hours", "gib"), [(1, 2, 24), (8, 24, 80), extra(48, 200, 40)])
def test_a_run_fits_its_allocation_and_decays_by_the_clock(capsys, vast_corpus, gpus, hours, gib):
    flags = "--gpus", gpus, "--hours", hours, "--gpu-memory", gib
    commands = printed_commands(capsys, *flags, *BYTES)
    config = megalm.load_config("run.yaml")
    assert 0.85 * hours < config.train.hours == config.schedule.hours < hours
    assert (config.schedule.kind, config.schedule.final_ratio) == ("wsd", 0)
    assert config.train.steps is config.train.tokens is None

    checked = check_json(capsys, "run.yaml", f"--gpus={gpus}", f"--gpu-memory={gib}")
    assert checked["fits"]
    assert 9 < checked["tokens"] / checked["parameters"] < 20

    (sbatch,) = [words for words in commands if words[0] == "sbatch"]
    options = dict(word.split("=") for word in sbatch if word.startswith("--"))
    assert int(options["--nodes"]) * int(options["--ntasks-per-node"]) == gpus
    assert int(options["--time"]) == 60 * hours
    assert Path(sbatch[-3]).is_file()


def test_pinned_warmup_steps_become_a_share_of_the_hours(capsys, vast_corpus):
    planned = plan(capsys, "--gpus", 8, "--hours", 24, *BYTES, "schedule.warmup_steps=2000")
    config = megalm.load_config("run.yaml")
    steps = planned["tokens"] / (config.train.global_batch_size * config.data.seq_length)
    assert config.schedule.warmup_share * steps == pytest.approx(2000, rel=0.05)


def test_a_model_of_molecules_stays_small_on_a_large_budget(capsys, vast_corpus):
    write_molecules("molecules.csv")
    plan(capsys, "--flops", 1e20, family="bert", data="molecules.csv")
    assert megalm.load_config("run.yaml").model.hidden_size == 768


def test_many_molecules_beside_fewer_and_longer_texts_are_planned_as_text():
    write_molecules("molecules.csv")
    prose = Path("corpus.jsonl").read_text().splitlines(keepends=True)[:100]
    Path("prose.jsonl").write_text("".join(prose))
    options = ReadOptions()
    assert corpus.sample_corpus(["molecules.csv"], options, False).is_molecules
    assert not corpus.sample_corpus(["molecules.csv", "prose.jsonl"], options, False).is_molecules


def test_slower_gpus_get_a_smaller_model(capsys, vast_corpus):
    flags = "--gpus", 8, "--hours", 24, *BYTES
    on_a100 = plan(capsys, *flags, "log.peak_tflops=312", to="a100.yaml")
    on_h100 = plan(capsys, *flags)
    assert 2 < on_h100["flops"] / on_a100["flops"] < 4.5
    assert on_a100["parameters"] < on_h100["parameters"]


def test_a_small_corpus_limits_the_run_whatever_its_copies(capsys):
    flags = "--gpus", 8, "--hours", 24, *BYTES
    planned = plan(capsys, *flags)
    assert (planned["limit"], planned["gpus"]) == ("data", 1)
    assert planned["epochs"] == pytest.approx(8)
    assert planned["parameters"] < 1e6

    Path("copies.jsonl").write_text(10 * Path("corpus.jsonl").read_text())
    main(plan_words(*flags, data="copies.jsonl", to="copies.yaml"))
    output = capsys.readouterr().out
    assert "90% of the text is in duplicates" in output
    assert "99.9% of the allocation is not needed" in output
    assert "train.init_from" in output
    tokens = megalm.load_config("copies.yaml").train.tokens
    assert tokens == pytest.approx(planned["tokens"], rel=0.01)


def test_the_other_choices_follow_a_pin(capsys, vast_corpus):
    def planned(*pins):
        name = f"{len(list(Path().glob('*.yaml')))}.yaml"
        figures = plan(capsys, "--flops", 1e18, *BYTES, *pins, to=name)
        assert 0.8e18 < figures["flops"] <= 1.001e18
        return megalm.load_config(name)

    free = planned()
    narrow = planned("model.hidden_size=256")
    assert narrow.train.tokens > 5 * free.train.tokens
    assert narrow.optimizer.lr > free.optimizer.lr
    longer = planned(f"train.tokens={4 * free.train.tokens}")
    assert longer.model.hidden_size < free.model.hidden_size
    assert planned("model.heads=10").model.hidden_size % 10 == 0
    few_steps = planned("train.steps=1000")
    tokens = 1000 * few_steps.train.global_batch_size * few_steps.data.seq_length
    assert tokens == pytest.approx(free.train.tokens, rel=0.03)
    faster = planned(f"optimizer.lr={2 * free.optimizer.lr}")
    assert faster.optimizer.weight_decay == pytest.approx(free.optimizer.weight_decay / 2, rel=0.06)
    assert planned("optimizer.name=adamw").optimizer.lr == pytest.approx(1.75e-3, rel=0.05)
    assert planned("run.seed=7", "schedule.kind=cosine").run.seed == 7


@pytest.mark.parametrize(
    ("budget", "pin", "gpus"),
    [
        (["--flops", 1e18], "train.micro_batch_size=32", 1),
        (["--flops", 1e18], "parallel.tensor=4", 4),
        (["--flops", 1e18], "model.kv_heads=4", 1),
        (["--flops", 1e18], "model.max_positions=512", 1),
        (["--flops", 1e18], "train.steps=1001", 8),
        (["--gpus", 8, "--hours", 24], "train.micro_batch_size=3", 8),
        (["--gpus", 8, "--hours", 24], "parallel.tensor=4", 8),
        (["--gpus", 8, "--hours", 500], "parallel.overlap=false", 8),
    ],
)
def test_a_pin_gives_a_run_that_fits_with_a_model_of_the_right_size(
    capsys, vast_corpus, budget, pin, gpus
):
    planned = plan(capsys, *budget, *BYTES, pin)
    checked = check_json(capsys, "run.yaml", f"--gpus={gpus}", "--gpu-memory=80")
    assert checked["fits"]
    assert checked["tokens"] == pytest.approx(planned["tokens"], rel=0.02)
    assert 7 < checked["tokens"] / checked["parameters"] < 25


@pytest.mark.parametrize("pins", [[], ["train.micro_batch_size=2"]])
def test_a_model_that_does_not_fit_gives_way_to_a_smaller_one(capsys, vast_corpus, pins):
    main(plan_words("--gpus", 1, "--hours", 168, "--gpu-memory", 16, *BYTES, *pins))
    assert "A larger model does not fit" in capsys.readouterr().out
    assert check_json(capsys, "run.yaml", "--gpus=1", "--gpu-memory=16")["fits"]


def test_the_search_for_a_layout_keeps_to_pinned_checkpointing(capsys):
    flags = "--gpus", 1, "--hours", 24, "--gpu-memory", 4, *BYTES
    pins = "model.hidden_size=768", "data.seq_length=8192", "train.tokens=1e8"
    plan(capsys, *flags, *pins, to="free.yaml")
    assert megalm.load_config("free.yaml").train.recompute_layers
    assert "No layout fits" in refusal(capsys, *flags, *pins, "train.recompute=none")

    plan(capsys, *flags, *pins, "train.recompute=full")
    train = megalm.load_config("run.yaml").train
    assert (train.recompute, train.recompute_layers) == ("full", None)
    assert check_json(capsys, "run.yaml", "--gpus=1", "--gpu-memory=4")["fits"]


@pytest.mark.parametrize("family", ["gpt", extra("bert")])
def test_indexed_molecules_are_planned_as_molecules(capsys, vast_corpus, family):
    write_molecules("molecules.csv")
    plan(capsys, "--flops", 1e20, family=family, data="molecules.csv", to="raw.yaml")
    indexed = preprocess("molecules.csv", Path("molecules"), tokenizer="raw-tokenizer")
    plan(capsys, "--flops", 1e20, "--tokenizer", "raw-tokenizer", family=family, data=str(indexed))
    raw, config = megalm.load_config("raw.yaml"), megalm.load_config("run.yaml")
    assert config.model == raw.model
    assert config.data.seq_length == raw.data.seq_length


def test_a_dataset_of_another_tokenizer_is_refused(capsys):
    indexed = str(preprocess("corpus.jsonl", Path("corpus"), tokenizer="demo:wordpiece"))
    assert "was made with" in refusal(capsys, "--flops", 1e12, family="blt", data=indexed)
    assert "was made with" in refusal(capsys, "--flops", 1e12, *BYTES, data=indexed)
    plan(capsys, "--flops", 1e12, "--tokenizer", "demo:wordpiece", data=indexed)


def test_an_epoch_has_the_share_that_a_named_source_frees(capsys):
    write_texts("unseen.jsonl", ["some other text"])
    flags = "--flops", 1e13, *BYTES, "train.epochs=1", "data.split=2,1,1"
    held_out = plan(capsys, *flags)
    named = plan(capsys, *flags, "data.validation=unseen.jsonl", to="named.yaml")
    assert named["tokens"] == pytest.approx(1.5 * held_out["tokens"], rel=0.02)


def test_an_encoder_is_no_longer_than_its_documents(capsys, vast_corpus):
    plan(capsys, "--flops", 1e20, "--tokenizer", "demo:wordpiece", family="bert")
    assert megalm.load_config("run.yaml").data.seq_length <= 256


def test_the_hours_hold_where_the_speed_depends_on_the_batch(capsys):
    flags = "--gpus", 1, "--hours", 0.01, "--tokenizer", "demo:wordpiece", "log.peak_tflops=0.01"
    planned = plan(capsys, *flags, family="bert")
    assert planned["hours"] == pytest.approx(megalm.load_config("run.yaml").train.hours, rel=0.01)


def test_pinned_epochs_count_the_copies_as_the_run_does(capsys):
    Path("copies.jsonl").write_text(10 * Path("corpus.jsonl").read_text())
    planned = plan(capsys, "--flops", 1e13, *BYTES, "train.epochs=2", data="copies.jsonl")
    assert planned["tokens"] == pytest.approx(check_json(capsys, "run.yaml")["tokens"], rel=0.02)


def test_a_pinned_length_that_may_outlast_the_allocation_is_noted(capsys, vast_corpus):
    flags = "--gpus", 8, "--hours", 24, *BYTES
    main(plan_words(*flags, "train.steps=10000"))
    assert "may need a second job" in capsys.readouterr().out
    main(plan_words(*flags, "train.tokens=1e9", to="short.yaml"))
    assert "may need a second job" not in capsys.readouterr().out


def test_the_decay_of_very_many_epochs_leaves_the_weights_standing(capsys):
    plan(capsys, "--flops", 1e18, *BYTES, "train.tokens=1e10")
    optimizer = megalm.load_config("run.yaml").optimizer
    assert optimizer.lr * optimizer.weight_decay < 0.11


def test_the_entropy_model_has_the_pinned_precision(capsys):
    plan(capsys, "--gpus", 1, "--hours", 1, "train.precision=fp16", family="blt")
    assert megalm.load_config("run-entropy.yaml").train.precision == "fp16"


def test_each_number_that_follows_from_a_rule_has_a_comment(capsys):
    plan(capsys, "--flops", 1e11, *BYTES, "run.seed=7")
    lines = Path("run.yaml").read_text().splitlines()
    comments = {line.split(":")[0].strip(): line.partition("#")[2] for line in lines}
    for key in ("hidden_size", "layers", "seq_length", "tokens", "global_batch_size", "lr"):
        assert comments[key], key
    assert comments["seed"] == " as you set it"


@pytest.mark.parametrize("name", ["a: b #c", "it's $HOME; rm", "två\nrader", "1e3"])
def test_an_odd_name_stays_text_in_the_config_and_the_commands(capsys, name):
    pin = f"log.wandb_project={json.dumps(name)}"
    commands = printed_commands(capsys, "--flops", 1e11, *BYTES, pin, to="my run's.yaml")
    assert yaml.safe_load(Path("my run's.yaml").read_text())["log"]["wandb_project"] == name
    assert megalm.load_config("my run's.yaml").log.wandb_project == name
    assert commands[1] == ["megalm", "train", "--config", "my run's.yaml"]


def test_overrides_may_follow_the_sources(capsys):
    main(["plan", "--family", "GPT", "--flops", "1e11", *BYTES, "--to", "run.yaml",
          "--data", "corpus.jsonl", "data.seq_length=32"])  # fmt: skip
    assert megalm.load_config("run.yaml").data.seq_length == 32


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either as --gpus and --hours, or as --flops"),
        (["--gpus", 8], "either as --gpus and --hours, or as --flops"),
        (["--flops", 1e11, "--gpu-memory", 80], "are for --gpus"),
        (["--flops", 1e11, "--gpus-per-node", 8], "are for --gpus"),
        (["--flops", 1e6], "The budget is too small"),
        (["--flops", 1e11, "train.tokens=1e12"], "Pin a shorter run"),
        (["--flops", 1e11, "train.steps=1000000"], "Pin fewer steps"),
        (["--flops", 1e11, "train.tokens=null"], "train.tokens"),
        (["--flops", 1e11, "phases=[{from_step: 9, data: {seq_length: 512}}]"], "no phase that"),
        (["--flops", 1e15, "model.hidden_size=1000"], "pin model.heads too"),
        (["--gpus", 1, "--hours", 1, "model.hidden_size=8192"], "No layout fits"),
        (["--flops", 1e11, "model.hidden=64"], "model.hidden"),
        (["--flops", 1e11, "model.layers=0"], "model.layers"),
        (["--flops", 1e11, "optimizer.lr=fast"], "optimizer.lr"),
        (["--flops", 1e11, "data.text_key=body"], "body"),
        (["--flops", 1e11, "data.blend=other.jsonl"], "Give --data"),
        (["--flops", 1e11, "--data", "missing.jsonl"], "there is no file missing.jsonl"),
    ],
)
def test_a_mistake_is_refused_by_name_and_leaves_no_file(capsys, words, message):
    assert message in refusal(capsys, *words)
    assert [file.name for file in Path().iterdir()] == ["corpus.jsonl"]


def test_an_existing_config_or_tokenizer_is_not_replaced(capsys):
    plan(capsys, "--flops", 1e11)
    Path("run.yaml").write_text("edited")
    assert "run.yaml exists" in refusal(capsys, "--flops", 2e11)
    assert Path("run.yaml").read_text() == "edited"
    Path("run.yaml").unlink()
    assert "add --tokenizer run-tokenizer" in refusal(capsys, "--flops", 2e11)


def test_a_single_document_is_refused_with_the_key_that_divides_it(capsys):
    write_texts("one.jsonl", ["one long document " * 5000])
    assert "data.text_unit=paragraph" in refusal(capsys, "--flops", 1e11, data="one.jsonl")


def test_a_plan_for_fewer_gpus_than_were_given_also_runs_on_all_of_them(capsys):
    assert plan(capsys, "--gpus", 8, "--hours", 24, *BYTES)["gpus"] == 1
    on_one, on_eight = (check_json(capsys, "run.yaml", "--gpus", n) for n in ("1", "8"))
    assert on_one["micro_batch_size"] == 8 * on_eight["micro_batch_size"]


def test_only_patching_by_entropy_is_left_to_the_job(capsys):
    flags = "--gpus", 1, "--hours", 1
    commands = printed_commands(capsys, *flags, family="blt")
    assert ["megalm", "data", "prepare", "--config", "run.yaml"] not in commands
    assert "--format" not in commands[-1]

    commands = printed_commands(capsys, *flags, SPACE, family="blt", to="space.yaml")
    assert commands[0] == ["megalm", "data", "prepare", "--config", "space.yaml"]
    assert "--format meta" in shlex.join(commands[-1])


@pytest.mark.extra
def test_the_printed_export_keeps_patching_by_spaces(capsys):
    for _, *words in printed_commands(capsys, "--flops", 6e10, SPACE, "train.steps=2",
                                      "train.global_batch_size=2", family="blt"):  # fmt: skip
        main(words)
    assert '"space"' in Path("runs/run-meta/config.json").read_text()


def test_no_export_is_printed_for_a_model_that_no_class_expresses(capsys):
    flags = "--flops", 1e11, "--tokenizer", "demo:wordpiece", "model.qk_norm=true"
    main(plan_words(*flags, family="bert"))
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.startswith("  # megalm export would refuse") and "qk_norm" in last_line
