"""`megalm eval`: its figures, which text it scores, and that it agrees with the run."""

import json
import math
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import megalm
from megalm.cli import main
from megalm.family.base import build_family
from megalm.inference import stages
from megalm.runtime.seeds import derive_seed
from megalm.training.data.run_splits import open_splits
from tests.evaluation.helpers import command_output, eval_figures, train_small_bert
from tests.export.helpers import export, refusal
from tests.helpers import (
    ROOT,
    metrics,
    series,
    shared_run,
    train,
    uneven_documents,
    write_config,
    write_documents,
)
from tests.models.blt.helpers import texts, write_jsonl
from tests.ranks import run_ranks


@pytest.fixture(scope="module")
def bert_run(tmp_path_factory):
    return train_small_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def bert_export(bert_run):
    return export(bert_run, bert_run.parent / "hub", "--no-check")


def figures_by_transformers(model, samples):
    """Return the figures of `megalm eval` for BERT's samples, from one forward pass for each."""
    token_logits = []
    order_logits = []
    for sample in samples:
        ids = torch.tensor(sample.ids).long()[None]
        output = model(ids, token_type_ids=torch.tensor(sample.token_types).long()[None])
        token_logits.append(output.prediction_logits[0, sample.masked_at])
        if sample.swapped is not None:
            order_logits.append(output.seq_relationship_logits)
    token_logits = torch.cat(token_logits)
    order_logits = torch.cat(order_logits)
    targets = torch.tensor(np.concatenate([sample.targets for sample in samples])).long()
    swapped = torch.tensor([int(s.swapped) for s in samples if s.swapped is not None])
    token_loss = F.cross_entropy(token_logits, targets).item()
    order_loss = F.cross_entropy(order_logits, swapped).item()
    return {
        "loss": token_loss + order_loss,
        "masked_lm_loss": token_loss,
        "sentence_order_loss": order_loss,
        "perplexity": math.exp(token_loss),
        "masked_token_accuracy": (token_logits.argmax(1) == targets).float().mean().item(),
        "sentence_order_accuracy": (order_logits.argmax(1) == swapped).float().mean().item(),
        "samples": len(samples),
        "tokens": sum(len(sample.ids) for sample in samples),
        "targets": len(targets),
    }


@pytest.mark.extra
def test_each_sources_figures_are_those_of_transformers_row_by_row(bert_run, bert_export):
    figures = eval_figures(bert_run)
    ours = megalm.load(bert_run)
    theirs = hf.AutoModelForPreTraining.from_pretrained(bert_export)
    family = build_family(ours.config, ours.tokenizer)
    for stream, part in enumerate(open_splits(ours.config, family).validation):
        sample_set = family.samples(part.corpus, part.documents, False)
        seed = derive_seed(derive_seed(ours.config.run.seed, "validation"), stream, 0)
        samples = [sample_set.sample(i, seed, derive_seed(seed, i)) for i in range(len(sample_set))]
        expected = figures_by_transformers(theirs, samples)
        assert expected["masked_token_accuracy"] > 0
        assert figures["sources"][part.source.name] == pytest.approx(expected, rel=1e-5)
    sources = figures["sources"].values()
    summed_loss = sum(source["masked_lm_loss"] * source["targets"] for source in sources)
    targets = sum(source["targets"] for source in sources)
    assert figures["masked_lm_loss"] == pytest.approx(summed_loss / targets)


def assert_figures_are_the_runs(figures, run, prefix):
    """Every figure of the run's last evaluation is one that `megalm eval` gives, to the bit."""
    line = metrics(run)[-1]
    logged = {key.removeprefix(prefix): line[key] for key in line if key.startswith(prefix)}
    by_source = {name: source["loss"] for name, source in figures["sources"].items()}
    assert logged.pop("loss_by_source") == by_source
    bits_by_source = logged.pop("bits_per_byte_by_source", {})
    sources = figures["sources"].items()
    assert bits_by_source == {
        name: source["bits_per_byte"] for name, source in sources if "bits_per_byte" in source
    }
    assert logged == {name: figures[name] for name in logged}
    return logged


@pytest.mark.parametrize("family", ["bert", "gpt", "blt"])
def test_eval_gives_the_runs_validation_and_test_figures(tmp_path, capsys, family):
    file = write_config(tmp_path, family)
    settings = ["model.layers=1", "train.steps=2", "eval.batches=null"]
    if family == "blt":
        second = write_jsonl(tmp_path / "second.jsonl", texts(40, 60))
        settings.append(f"data.blend=[2, {tmp_path}/short.jsonl, 1, {second}]")
    run = train(file, *settings)
    log = capsys.readouterr().out
    logged = assert_figures_are_the_runs(eval_figures(run), run, "eval_")
    assert_figures_are_the_runs(eval_figures(run, "--split=test"), run, "test_")
    if family == "bert":
        assert {"masked_token_accuracy", "sentence_order_accuracy"} < logged.keys()
        assert f"masked token accuracy {logged['masked_token_accuracy']:.1%}" in log
    else:
        assert not any("accuracy" in name for name in logged)


@pytest.mark.extra
def test_a_held_out_file_has_the_runs_masks_under_the_data_flag(tmp_path):
    first, second, test = (
        write_documents(tmp_path / f"held{seed}", uneven_documents(seed, 10)) for seed in (5, 6, 7)
    )
    held_out = f"data.validation=[{first}, {second}]", f"data.test={test}", "eval.batches=null"
    run = train(write_config(tmp_path, "bert"), "model.layers=1", "train.steps=1", *held_out)
    assert_figures_are_the_runs(eval_figures(run), run, "eval_")
    assert_figures_are_the_runs(eval_figures(run, "--data", second, "--data", first), run, "eval_")
    assert_figures_are_the_runs(eval_figures(run, "--data", test), run, "test_")


@pytest.mark.extra
def test_the_data_flag_scores_no_document_that_was_trained_on(tmp_path, capsys):
    run = shared_run(write_config(tmp_path, "gpt"))
    trained = uneven_documents(0)[:6]
    new = uneven_documents(7, 9)
    copies = write_documents(tmp_path / "copies", trained)
    unseen = write_documents(tmp_path / "unseen", new)
    mixed = write_documents(tmp_path / "mixed", trained + new)
    expected = eval_figures(run, "--data", unseen)
    assert eval_figures(run, "--data", mixed)["loss"] == expected["loss"]
    assert eval_figures(run, "--data", mixed, "--keep-trained")["tokens"] > expected["tokens"]
    assert "--keep-trained" in refusal(capsys, "eval", run, "--data", copies)


def train_on_raw_text(family):
    """Train a run in the current folder, and write `mixed.jsonl`, which is `new.jsonl` and more."""
    documents = [
        f"The file {n} was read.\nIt had {n} lines. Then it was closed." for n in range(12)
    ]
    write_jsonl(Path("text.jsonl"), documents[:8])
    write_jsonl(Path("mixed.jsonl"), documents[4:])
    write_jsonl(Path("new.jsonl"), documents[8:])
    settings = "model.layers=1", "train.steps=1", "data.split=100,0,0", "run.dir=runs/a"
    config = ROOT / f"examples/configs/{family}-tiny.yaml"
    main(["tokenizer", "--input=text.jsonl", "--kind=bpe", "--vocab-size=280", "--to=bpe"])
    train(config, *settings, "data.blend=text.jsonl", "tokenizer.name=bpe")


def scored_tokens(*words):
    return eval_figures(*words)["tokens"]


@pytest.mark.extra
def test_the_data_flag_finds_training_text_that_has_moved(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    train_on_raw_text("gpt")
    expected = scored_tokens("runs/a", "--data", "new.jsonl")
    monkeypatch.chdir(tmp_path)
    Path("old").rename("project")
    words = "project/runs/a", "--data", "project/mixed.jsonl"
    assert scored_tokens(*words) == expected
    shutil.rmtree("project/runs/.megalm-cache")
    assert scored_tokens(*words) == expected
    Path("project/text.jsonl").rename("moved.jsonl")
    assert scored_tokens(*words) > expected
    assert scored_tokens(*words, "data.blend=moved.jsonl") == expected


@pytest.mark.extra
def test_the_data_flag_indexes_the_text_of_an_earlier_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_on_raw_text("gpt")
    write_jsonl(Path("other.jsonl"), texts())
    train(
        "runs/a/config.yaml", "run.dir=runs/b", "train.init_from=runs/a", "data.blend=other.jsonl"
    )
    shutil.rmtree("runs/.megalm-cache")
    expected = scored_tokens("runs/b", "--data", "new.jsonl")
    assert scored_tokens("runs/b", "--data", "mixed.jsonl") == expected


@pytest.mark.extra
@pytest.mark.parametrize("had_its_cache", [True, False])
def test_the_data_flag_finds_the_text_of_an_earlier_run_in_another_folder(
    tmp_path, monkeypatch, had_its_cache
):
    """Without the earlier run's data, the later run held out text that had been trained on."""
    monkeypatch.chdir(tmp_path)
    train_on_raw_text("gpt")
    write_jsonl(Path("other.jsonl"), texts())
    settings = ["run.dir=tuned/b", "train.init_from=runs/a", "data.blend=other.jsonl"]
    settings.append("data.cache_dir=tuned/cache")
    if not had_its_cache:
        shutil.rmtree("runs/.megalm-cache")
        settings.append("data.validation=mixed.jsonl")
    Path("text.jsonl").rename("away.jsonl")
    train("runs/a/config.yaml", *settings)
    Path("away.jsonl").rename("text.jsonl")
    expected = scored_tokens("tuned/b", "--data", "new.jsonl")
    assert scored_tokens("tuned/b", "--data", "mixed.jsonl") == expected


@pytest.mark.extra
def test_the_data_flag_misses_no_copy_that_is_split_otherwise(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_on_raw_text("bert")
    words = "runs/a", "model.sentence_order=false", "--data"
    assert scored_tokens(*words, "mixed.jsonl") == scored_tokens(*words, "new.jsonl")
    reading = "--input", "mixed.jsonl", "--tokenizer-model", "bpe"
    main(["preprocess", *reading, "--output-prefix", "whole"])
    assert "--split-sentences" in refusal(capsys, "eval", *words, "whole_text_document")


@pytest.mark.extra
def test_a_source_keeps_its_masks_when_a_resume_reorders_the_blend(tmp_path):
    file = write_config(tmp_path, "bert")
    settings = "model.layers=1", "train.steps=2", "eval.batches=null"
    train(file, *settings, "train.stop_after=1")
    reordered = f"data.blend=[1, {tmp_path}/source1, 2, {tmp_path}/source0]"
    run = train(file, *settings, reordered, "train.accept_changes=data")
    assert_figures_are_the_runs(eval_figures(run), run, "eval_")


@pytest.mark.extra
def test_three_ranks_print_the_same_figures_once(bert_run):
    words = "eval", bert_run, "--json"
    assert run_ranks(3, command_output, *words) == [command_output(*words), "", ""]


def cuda_queues_after(*words):
    """Run a command, and return the number of CUDA queues that it has asked for, or None."""
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    command_output(*words)
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")


@pytest.mark.extra
def test_a_sharded_evaluation_keeps_the_queues_that_its_gathers_need(bert_run):
    assert run_ranks(2, cuda_queues_after, "eval", bert_run, "parallel.fsdp=true") == [None, None]


def test_eval_refuses_to_decide_on_sharding(bert_run, capsys):
    assert "cannot decide parallel.fsdp" in refusal(capsys, "eval", bert_run, "parallel.fsdp=auto")


def test_any_file_is_scored_as_its_overrides_say(bert_run, bert_export, tmp_path, capsys):
    file = tmp_path / "held out.csv"
    file.write_text("id;words;other\n1;w5 w6 w8;w9\n2;w9 w10;w9\n")
    words = "eval", bert_export, "--data", file, "data.text_key=words"
    assert "model.sentence_order=false" in refusal(capsys, *words)
    assert "2 samples, 9 tokens" in command_output(*words, "model.sentence_order=false")
    assert "cannot change model.layers" in refusal(capsys, *words, "model.layers=2")
    assert "only to another text" in refusal(capsys, "eval", bert_run, "data.text_key=title")


@pytest.mark.extra
def test_eval_finds_the_runs_text_from_anywhere_and_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    file = write_jsonl(tmp_path / "text.jsonl", texts())
    run = train(ROOT / "examples/configs/gpt-tiny.yaml", "train.steps=1", "data.blend=text.jsonl")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_jsonl(tmp_path / "elsewhere/text.jsonl", texts(20))
    capsys.readouterr()
    main(["eval", str(tmp_path / run), "--json"])
    (scores,) = json.loads(capsys.readouterr().out)["sources"].values()
    assert [scores["loss"]] == pytest.approx(series(tmp_path / run, "eval_loss"))
    write_jsonl(file, texts(20))
    with pytest.raises(SystemExit, match="2"):
        main(["eval", str(tmp_path / run)])
    assert "text.jsonl has changed since the run" in capsys.readouterr().err


@pytest.mark.extra
def test_a_bf16_model_is_built_only_in_bf16_and_scores_close_to_fp32(tmp_path, capsys):
    run = shared_run(write_config(tmp_path, "gpt"))
    built = []

    def build(config, context, real=stages.build_stage):
        built.append(context.precision)
        return real(config, context)

    exact = eval_figures(run)["loss"]
    with patch.object(stages, "build_stage", build):
        assert 0 < abs(eval_figures(run, "--precision=bf16")["loss"] - exact) < 0.02
        main(["generate", str(run), "--prompt=w5 w6", "--max-tokens=3", "--precision=bf16"])
    assert built == ["bf16"] * 2
    assert "w5 w6" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        eval_figures(run, "parallel.tensor=2")
    assert "needs a multiple of 2 ranks" in capsys.readouterr().err


def test_keeping_trained_documents_needs_the_data_flag(tmp_path, capsys):
    assert "--keep-trained needs --data" in refusal(capsys, "eval", tmp_path, "--keep-trained")
