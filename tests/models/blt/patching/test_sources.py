"""A run patches raw text as `megalm patch` does, and can later be given another threshold."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import megalm
from megalm.cli import main
from megalm.config.model import ENTROPY_CONTEXT
from megalm.models.blt.patching import entropy
from megalm.models.blt.patching.entropy import EntropyModel
from tests.evaluation.helpers import eval_figures
from tests.helpers import ROOT, extra, series, train
from tests.models.blt.helpers import (
    META_ENTROPY,
    byte_ids,
    texts,
    write_arrow,
    write_jsonl,
    write_meta_model,
)
from tests.models.blt.patching.helpers import SHORT, TEXTS, TINY, patch, record, refused

NAMED = "model.patching.entropy_model=judge"


def run_of(name, *overrides, ranks=1):
    return train(TINY, *SHORT, f"run.dir={name}", *overrides, ranks=ranks)


def losses(name, *overrides):
    return series(run_of(name, *overrides), "loss")


def write_more():
    write_jsonl(Path("more.jsonl"), texts(60)[30:])


@pytest.fixture
def scored(monkeypatch):
    """The bytes of each part that is scored."""
    sizes, score = [], EntropyModel.chunk_entropies

    def counting(self, ids, *rest):
        entropies = score(self, ids, *rest)
        sizes.append(len(ids))
        return entropies

    monkeypatch.setattr(EntropyModel, "chunk_entropies", counting)
    monkeypatch.setattr("megalm.models.blt.patching.sources.scoring_batch_tokens", lambda _: 1024)
    return sizes


@pytest.mark.extra
def test_a_named_model_scores_once_ahead_and_the_run_then_needs_only_itself(scored, capsys):
    patch("c")
    expected, raw = losses("ahead", "data.blend=c", "train.steps=4"), "data.blend=text.jsonl"
    scored.clear()
    main(["data", "prepare", "--config", str(TINY), *SHORT, "run.dir=run", raw, NAMED])
    assert sum(scored) == sum(len(byte_ids(text)) for text in TEXTS)
    scored.clear()
    settings = raw, NAMED, "train.steps=4", "checkpoint={every: 1, keep: 1}"
    run = run_of("run", *settings, "train.stop_after=1")
    main(["eval", "run"])
    assert not scored
    assert record(run / "patcher")["rule"] == record("c.patcher")["rule"]

    shutil.rmtree("judge")
    shutil.rmtree(".megalm-cache")
    assert series(run_of("run", *settings), "loss")[-1] == expected[-1]
    main(["export", "run", "--format", "meta", "--to", "out"])
    assert "judge" not in Path("out/README.md").read_text()


@pytest.mark.extra
def test_new_text_follows_a_patched_source_or_the_initial_weights(scored):
    write_more()
    rule = "--threshold", "0.5", "--monotonic", "--max-length", "5"
    patch("a", *rule)
    patch("b", *rule, source="more.jsonl")
    shutil.rmtree("judge")
    assert losses("mixed", "data.blend=[more.jsonl, a]") == losses("both", "data.blend=[b, a]")
    for _ in range(2):  # a finished run has nothing to do
        run_of("start", "data.blend=a")
    expected = losses("patched", "train.init_from=start", "data.blend=b")
    assert losses("raw", "train.init_from=start", "data.blend=more.jsonl") == expected
    accepting = "train={steps: 3, accept_changes: data}", "data.cache_dir=empty"
    resumed = run_of("start", "data.blend=more.jsonl", *accepting)
    assert record(resumed / "patcher")["rule"] == record("b.patcher")["rule"]


@pytest.mark.parametrize(
    "form", [extra("transformers"), pytest.param("meta", marks=pytest.mark.slow)]
)
def test_exported_initial_weights_bring_their_entropy_model(form, scored):
    write_jsonl(Path("more.jsonl"), texts(60, 200)[30:])  # each within one chunk
    patch("a", "--threshold", "3")
    run_of("start", "data.blend=a")
    main(["export", "start", "--format", form, "--to", "out"])
    expected = losses("native", "train.init_from=start", "data.blend=more.jsonl")
    assert losses("run", "train.init_from=out", "data.blend=more.jsonl") == expected
    main(["generate", "run", "--max-tokens", "2"])


@pytest.mark.parametrize("form", [extra("transformers"), extra("meta")])
def test_an_export_is_known_by_its_entropy_model(form, capsys):
    patch("a", "--threshold", "3")
    run_of("start", "data.blend=a")
    main(["export", "start", "--format", form, "--to", "out"])
    capsys.readouterr()
    settings = "train.init_from=out", "data.blend=text.jsonl"
    assert record(run_of("same", *settings, NAMED) / "patcher")["rule"]["threshold"] == 3
    assert "finds a new threshold" not in "".join(capsys.readouterr())
    write_meta_model(Path("other"), META_ENTROPY, seed=1)
    run_of("changed", *settings, "model.patching.entropy_model=other")
    assert "finds a new threshold" in "".join(capsys.readouterr())


@pytest.mark.extra
def test_an_export_is_scored_by_its_own_entropy_model_and_not_by_a_files_entropies():
    patch("a", "--threshold", "3")
    run_of("start", "data.blend=a")
    main(["export", "start", "--format", "meta", "--to", "out"])
    write_arrow("flat.arrow", TEXTS, [np.zeros(len(byte_ids(text)), np.float16) for text in TEXTS])
    arrow, raw = (
        eval_figures("out", "--data", name, "data.seq_length=28")["loss"]
        for name in ("flat.arrow", "text.jsonl")
    )
    assert arrow == raw


@pytest.mark.slow
def test_one_of_two_ranks_scores_with_a_run_as_the_entropy_model(tmp_path, monkeypatch):
    monkeypatch.setattr(entropy, "ENTROPY_CONTEXT", ENTROPY_CONTEXT)  # as the ranks have it
    text = f"data.blend={tmp_path}/text.jsonl"
    judge = train(
        ROOT / "examples/configs/entropy-small.yaml",
        text,
        "train={steps: 1, global_batch_size: 16}",
    )
    settings = text, f"model.patching.entropy_model={judge.absolute()}", "train.micro_batch_size=1"
    two = run_of(tmp_path / "two", *settings, ranks=2)
    alone = losses("one", *settings, "data.cache_dir=other")
    assert series(two, "loss") == pytest.approx(alone, rel=1e-5)


@pytest.mark.extra
def test_a_killed_job_keeps_its_parts_and_a_named_model_outranks_stored_entropies(
    scored, monkeypatch
):
    write_meta_model(Path("other"), META_ENTROPY, seed=1)
    patch("a", "--threshold", "3")
    patch("b", "--threshold", "2", model="other")
    scored.clear()
    score, settings = (
        EntropyModel.chunk_entropies,
        ("data.blend=b", NAMED, "model.patching.threshold=3"),
    )

    def failing(*arguments):
        if len(scored) == 2:
            raise InterruptedError
        return score(*arguments)

    with monkeypatch.context() as context, pytest.raises(megalm.UserError, match="Cannot write"):
        context.setattr(EntropyModel, "chunk_entropies", failing)
        run_of("run", *settings)
    assert losses("run", *settings) == losses("ahead", "data.blend=a")
    assert sum(scored) == sum(len(byte_ids(text)) for text in TEXTS)
    with pytest.raises(megalm.UserError, match=r"patching\.entropy_model.*nowhere does not exist"):
        run_of("lost", "data.blend=a", "model.patching.entropy_model=nowhere")


@pytest.mark.extra
def test_eval_and_generate_take_another_threshold(scored, capsys):
    def printed(*words):
        capsys.readouterr()
        main(list(words))
        return capsys.readouterr().out

    patch("c", "--threshold", "3")
    run_of("run", "data.blend=c")
    main(["export", "run", "--format", "meta", "--to", "out"])
    config = json.loads((file := Path("out/config.json")).read_text())
    file.write_text(json.dumps({"args": config["args"] | {"patching_threshold": 1.5}}))

    def loss(*words):
        text = "--json", "--data", "text.jsonl", "--keep-trained", "data.seq_length=28"
        return json.loads(printed("eval", *words, *text))["loss"]

    expected = pytest.approx(loss("out"), abs=1e-5)
    assert loss("run", "--threshold", "1.5") == expected
    assert loss("run", "model.patching.threshold=1.5") == expected
    assert loss("run") != expected
    assert printed("eval", "run", "--threshold", "1.5") != printed("eval", "run")
    prompt = "--prompt", TEXTS[0][:40], "--max-tokens", "20"
    expected = printed("generate", "out", *prompt)
    assert printed("generate", "run", *prompt, "--threshold", "1.5") == expected
    assert printed("generate", "run", *prompt) != expected
    assert "takes no --threshold" in refused(capsys, main, ["generate", "judge", "--threshold=1"])
