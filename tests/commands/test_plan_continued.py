"""`megalm plan` with `train.init_from` plans a continued run, which trains as it is written."""

import json
import random
from pathlib import Path

import pytest
import transformers as hf
import yaml

import megalm
from megalm.cli import main
from megalm.data import demo
from tests.export.helpers import refusal
from tests.helpers import extra, metrics, series, shared_run, train, write_config

ON_TEXT = "tokenizer.name=bytes", "data.blend=demo:text"


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = " ".join(demo.documents()).split()
    rng = random.Random(0)
    for name, count in (("new", 300), ("more", 100), ("old", 200), ("little", 5)):
        starts = [rng.randrange(len(words) - 40) for _ in range(count)]
        texts = [" ".join([name, str(n), *words[i : i + 40]]) for n, i in enumerate(starts)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))


def model(tmp_path, family="gpt"):
    """Return the override that names a small run on the built-in text."""
    file = write_config(tmp_path, family)
    if family == "bert":  # which needs a class token
        main(["tokenizer", "--input", "new.jsonl", "--kind", "bpe", "--to", "first"])
        run = train(file, *ON_TEXT, "tokenizer.name=first", "run.dir=first-run")
        return f"train.init_from={run}"
    return f"train.init_from={shared_run(file, *ON_TEXT)}"


def plan(capsys, *words):
    """Plan a run on new.jsonl, and return what --json prints and the config's tree."""
    capsys.readouterr()
    main(["plan", "--to", "run.yaml", "--json", "--data", "new.jsonl", *map(str, words)])
    return json.loads(capsys.readouterr().out), yaml.safe_load(Path("run.yaml").read_text())


@pytest.mark.parametrize("family", [extra("gpt"), extra("bert"), extra("blt")])
def test_the_planned_run_trains_the_named_model_within_the_budget(tmp_path, capsys, family):
    start = model(tmp_path, family)
    summary, tree = plan(capsys, "--flops", 1e10, start, "--replay", "demo:text")
    assert tree["model"] == {"family": family}
    assert "tokenizer" not in tree
    assert "phases" not in tree
    assert tree["optimizer"]["lr"] == 6e-4  # 0.2 / its width would be ten times that
    run = train("run.yaml")
    assert summary["limit"] == "compute"
    assert series(run, "flops")[-1] == pytest.approx(1e10, rel=0.15 if family == "blt" else 0.05)
    assert len(metrics(run)[0]["eval_loss_by_source"]) == 2  # step 0


@pytest.mark.extra
def test_a_new_tokenizer_gets_the_embeddings_trained_first(tmp_path, capsys):
    main(
        ["tokenizer", "--input", "new.jsonl", "--kind", "bpe", "--vocab-size", "300", "--to", "bpe"]
    )
    summary, tree = plan(capsys, "--flops", 4e9, model(tmp_path), "--tokenizer", "bpe")
    assert tree["train"]["only"] == "embeddings"
    assert tree["optimizer"]["embedding_lr"] > tree["optimizer"]["lr"]
    run = train("run.yaml")
    progress = json.loads(max(run.glob("checkpoints/*/manifest.json")).read_text())["progress"]
    assert progress["frozen_updates"] / progress["updates"] == pytest.approx(0.2, abs=0.02)
    assert progress["flops"] == pytest.approx(summary["flops"], rel=0.02)


@pytest.mark.parametrize(
    ("words", "shares"),
    [
        (["--replay", "old.jsonl"], [0.75, 0.25]),
        (["more.jsonl", "--replay", "old.jsonl"], [0.5625, 0.1875, 0.25]),
        (["--replay", "old.jsonl", "--replay-share", "0.1"], [0.9, 0.1]),
        (["--replay", "little.jsonl"], [300 / 310, 10 / 310]),  # its 5 documents twice
    ],
)
def test_the_replay_share(tmp_path, capsys, words, shares):
    _, tree = plan(capsys, *words, "--flops", 1e12, model(tmp_path))
    weights = tree["data"]["blend"][::2]
    assert [weight / sum(weights) for weight in weights] == pytest.approx(shares, abs=0.02)


@pytest.mark.extra
def test_an_encoders_few_long_replayed_texts_are_read_twice_an_epoch(tmp_path, capsys):
    start = model(tmp_path, "bert")
    texts = [json.dumps({"text": f"new {n}"}) + "\n" for n in range(3000)]
    Path("new.jsonl").write_text("".join(texts))
    plan(capsys, "--replay", "little.jsonl", "--flops", 1e11, start)
    main(["check", "--config", "run.yaml", "--json"])
    new, replayed = json.loads(capsys.readouterr().out)["epochs"].values()
    assert replayed / new == pytest.approx(2, rel=0.3)


def test_a_wide_model_gets_a_lower_rate_with_and_without_a_plan(tmp_path, capsys):
    config = hf.LlamaConfig(hidden_size=4096, vocab_size=1000, architectures=["LlamaForCausalLM"])
    config.save_pretrained("wide")
    megalm.load(shared_run(write_config(tmp_path, "gpt"))).tokenizer.save(Path("wide"))
    summary, tree = plan(capsys, "--flops", 1e18, "train.init_from=wide")
    assert tree["train"]["init_from"] == str(tmp_path / "wide")
    assert tree["optimizer"]["lr"] == 4.9e-5
    assert summary["parameters"] == 32 * 202_383_360 + 2 * 1000 * 4096 + 4096

    Path("bare.yaml").write_text("train: {init_from: wide}\ndata: {blend: new.jsonl}\n")
    assert megalm.load_config("bare.yaml").optimizer.lr == 4.9e-5
    assert megalm.load_config("bare.yaml", ["optimizer.lr=6e-4"]).optimizer.lr == 6e-4


def test_a_run_that_began_under_another_default_keeps_its_rate(tmp_path):
    wide = "model={layers: 1, hidden_size: 400}", "train.steps=1"
    start = train(write_config(tmp_path, "gpt"), *ON_TEXT, *wide)
    Path("more.yaml").write_text(
        f"train: {{init_from: {start}, steps: 1, global_batch_size: 2, micro_batch_size: 2}}\n"
        "data: {blend: new.jsonl}\n"
    )
    assert megalm.load_config("more.yaml").optimizer.lr == 5e-4
    train("more.yaml", "optimizer.lr=6e-4")
    assert megalm.load_config("more.yaml").optimizer.lr == 6e-4


@pytest.mark.extra
def test_a_plan_keeps_the_named_held_out_text_of_a_run_on_the_same_data(tmp_path, capsys):
    named = "data.validation=little.jsonl", "data.test=[1, more.jsonl, 3, old.jsonl]"
    start = train(write_config(tmp_path, "gpt"), *ON_TEXT, "data.blend=new.jsonl", *named)
    _, tree = plan(capsys, "--flops", 4e9, f"train.init_from={start}")
    assert tree["data"]["test"] == [1, f"{tmp_path}/more.jsonl", 3, f"{tmp_path}/old.jsonl"]
    run = train("run.yaml", "run.dir=second", "train.stop_after=1")
    assert list(metrics(run)[0]["eval_loss_by_source"]) == [f"{tmp_path}/little.jsonl"]


def test_a_plan_without_replay_says_so(tmp_path, capsys):
    main(["plan", "--to", "run.yaml", "--data", "new.jsonl", "--flops", "1e12", model(tmp_path)])
    assert "Nothing is replayed" in capsys.readouterr().out


def test_mistakes_are_named(tmp_path, capsys):
    words = "plan", "--to", "run.yaml", "--flops", 1e12, "--data", "new.jsonl"
    start = model(tmp_path)
    assert "Give --family" in refusal(capsys, *words)
    assert "is for continuing" in refusal(capsys, *words, "--replay", "old.jsonl")
    assert "needs --replay" in refusal(capsys, *words, start, "--replay-share", 0.3)
    assert "is a gpt model" in refusal(capsys, *words, start, "--family", "bert")
    assert "has 4, not 2" in refusal(capsys, *words, start, "model.layers=2")
    assert "in both" in refusal(capsys, *words, start, "--replay", "new.jsonl")
    assert "train.init_from: " in refusal(capsys, *words, "train.init_from=./absent")
    assert not Path("run.yaml").exists()
