"""A new run with `train.init_from`: inheriting settings, and resizing the embeddings."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

import megalm
from megalm.cli import main
from megalm.commands.initial_weights_check import check_initial_weights
from megalm.data.tokenizers.load import load_tokenizer
from megalm.pretrained.resize import extend_positions
from tests.export.helpers import export
from tests.helpers import (
    PIECES,
    ROOT,
    SPECIAL,
    extra,
    saved_tensors,
    series,
    shared_run,
    train,
    write_config,
    write_vocabulary,
)
from tests.pretrained.hf_folders import UNSET_SHAPE, save_hf_model

WORDS = "weights.embedding.word_embeddings.weight"
POSITIONS = "weights.embedding.position_embeddings.weight"
FROZEN = "train.steps=1", "optimizer.lr=0"


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_short_config(family, init_from):
    """Write the usual test config, without its model's shape, tokenizer and sequence length."""
    tree = json.loads(write_config(Path.cwd(), family).read_text())
    del tree["tokenizer"], tree["data"]["seq_length"]
    tree["run"]["dir"] = str(Path("second").absolute())
    tree["model"] = {"family": family}
    tree["train"]["init_from"] = str(init_from)
    file = Path("short.json").absolute()
    file.write_text(json.dumps(tree))
    return file


@pytest.mark.extra
@pytest.mark.parametrize("family", ["gpt", extra("bert"), extra("blt")])
def test_short_config_inherits_from_a_run_and_resumes_after_its_checkpoints_are_gone(
    tmp_path, monkeypatch, family
):
    vocabulary = [] if family == "blt" else ["tokenizer.name=vocab.txt", "model.vocab_size=210"]
    first = train(
        write_config(tmp_path, family), "train.steps=1", "model.norm_eps=0.01", *vocabulary
    )
    file = write_short_config(family, first)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    settings = file, "train.steps=2", "optimizer.lr=0"
    train(*settings, "train.stop_after=1")
    weights = {k: x for k, x in saved_tensors(first).items() if k.startswith("weights.")}
    shutil.rmtree(first / "checkpoints")
    second = train(*settings)
    assert series(second, "samples") == [12, 24]
    assert megalm.load(second).config.model.norm_eps == 0.01
    torch.testing.assert_close({k: saved_tensors(second)[k] for k in weights}, weights)
    assert len(load_tokenizer(megalm.load_config(file).tokenizer.name)) > 200


@pytest.mark.extra
def test_step_folder_gives_the_settings_that_it_was_saved_with(tmp_path):
    settings = write_config(tmp_path, "gpt"), "model.positions=rope", "checkpoint.every=1"
    first = train(*settings, "model.dropout=0.2", "train.steps=1")
    file = write_short_config("gpt", first)
    train(file, *FROZEN)
    changes = "model={rope_base: 99, dropout: 0.2}", "train.accept_changes=model"
    train(*settings, "train.steps=2", *changes)
    step = f"train.init_from={first}/checkpoints/step_00000001"
    bases = [
        megalm.load_config(file, overrides).model.rope_base
        # Without another run.dir, the config is that of the run that has already begun.
        for overrides in (["run.dir=third"], ["run.dir=third", step], [])
    ]
    assert bases == [99, 10_000, 10_000]
    assert megalm.load_config(file, ["run.dir=third", step]).model.dropout == 0


def test_changed_rope_settings_give_the_logits_of_transformers(tmp_path):
    save_hf_model(tmp_path / "hub", "llama")
    rope = "model.rope_base=70", "model.rope_scaling={rope_type: linear, factor: 2}"
    from_hub = UNSET_SHAPE, "train.init_from=hub", "data.seq_length=64"
    run = train(write_config(tmp_path, "gpt"), *from_hub, *rope, *FROZEN)
    changed = {"rope_type": "linear", "factor": 2.0, "rope_theta": 70.0}
    theirs = hf.LlamaForCausalLM.from_pretrained("hub", rope_parameters=changed)
    ids = torch.arange(5, 69)[None]
    torch.testing.assert_close(megalm.load(run).logits(ids), theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [("tensor: 1", 1), extra("tensor: 2, pipeline: 2", 4)],
)
@pytest.mark.parametrize(("family", "tied"), [("bert", False), ("gpt", True)])
def test_embedding_rows_follow_their_tokens_and_positions_when_resized(
    tmp_path, capsys, family, tied, layout, ranks
):
    settings = [f"model.tie_embeddings={tied}", "train.steps=2"]
    if family == "bert":
        settings.append("model.sentence_order=false")
    first = shared_run(write_config(tmp_path, family), *settings)
    file = write_short_config(family, first)
    (tmp_path / "new").mkdir()
    pieces = [*SPECIAL[::-1], *PIECES[:4:-1], "w2007", "w511", "zz"]
    write_vocabulary(tmp_path / "new", pieces)
    text = " ".join(f"w{n} w511 w8" for n in range(8, 200, 4))
    Path("new.jsonl").write_text("".join(f'{{"text": "{text}\\n{text}"}}\n' for _ in range(20)))
    changes = ["tokenizer.name=new/vocab.txt", "data.seq_length=92", "data.blend=new.jsonl"]
    changes += ["data.split=1,0,0", *FROZEN]
    notes = check_initial_weights(megalm.load_config(file, changes)).notes
    assert "203 tokens keep their embeddings, and 2 new ones" in notes[0]
    assert "1 more have no old pieces" in notes[0]
    second = train(file, *changes, f"parallel={{{layout}}}", ranks=ranks)
    if ranks == 1:
        output = capsys.readouterr().out
        assert all(note in output for note in notes)

    old = saved_tensors(first)
    new = saved_tensors(second)
    old_pieces = {piece: [piece] for piece in PIECES} | {"w511": ["w5", "##11"]}
    old_pieces |= {"w2007": ["w200", "##7"], "zz": PIECES}
    tables = [WORDS]
    if not tied:
        tables += ["weights.output_layer.weight", "weights.output_layer.bias"]
    for key in tables:
        rows = [
            old[key][[PIECES.index(p) for p in old_pieces[piece]]].mean(dim=0) for piece in pieces
        ]
        torch.testing.assert_close(new[key], torch.stack(rows))
    assert len(new[POSITIONS]) == 92 and torch.equal(new[POSITIONS][:23], old[POSITIONS])
    assert new[POSITIONS][23:].abs().amax(dim=1).all()
    others = [k for k in old if k.startswith("weights.") and k not in (*tables, POSITIONS)]
    torch.testing.assert_close({k: new[k] for k in others}, {k: old[k] for k in others})

    out = export(second, tmp_path / "out")
    assert hf.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("w511") == len(pieces) - 2
    exported = hf.AutoConfig.from_pretrained(out)
    assert (exported.vocab_size, exported.pad_token_id) == (len(pieces), 0)


@pytest.mark.slow
def test_check_counts_spare_rows_of_initial_weights_only_under_their_tokenizer(tmp_path, capsys):
    first = shared_run(write_config(tmp_path, "gpt"), "model.vocab_size=256", "train.steps=1")
    file = str(write_short_config("gpt", first))
    counts = []
    for tokenizer in ("vocab.txt", "bytes"):
        capsys.readouterr()
        main(["check", "--json", "--config", file, f"tokenizer.name={tokenizer}"])
        counts.append(json.loads(capsys.readouterr().out)["parameters"])
    weights = (x for key, x in saved_tensors(first).items() if key.startswith("weights."))
    total = sum(x.numel() for x in weights)
    assert counts == [total, total + (260 - 256) * 32]


def test_impossible_resizing_is_refused(tmp_path):
    save_hf_model(tmp_path / "hub", "gpt2")
    file = write_config(tmp_path, "gpt")
    for change, message in (
        ("model.max_positions=24", "max_positions was 32 and is now 24"),
        ("tokenizer.name=bytes", "hub holds no tokenizer"),
        ("model.vocab_size=100", "Raise it, or set it to null"),
    ):
        with pytest.raises(megalm.UserError, match=message):
            check_initial_weights(
                megalm.load_config(file, [UNSET_SHAPE, "train.init_from=hub", change])
            )


def test_encoder_positions_are_extrapolated_along_their_waves():
    angles = torch.arange(512)[:, None] * torch.tensor([0.37, 0.9, 1.7, 2.3])
    waves = torch.cat([angles.sin(), angles.cos(), torch.zeros(512, 3)], dim=1) + 3
    assert (extend_positions(waves[:128], 512, causal=False) - waves).abs().mean() < 0.1
    for length in (1, 2, 3):
        assert extend_positions(waves[:length], 9, causal=False).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "bert"])
def test_loss_stays_close_when_the_sequence_length_is_quadrupled(tmp_path, family):
    config = ROOT / f"examples/configs/{family}-tiny.yaml"
    first = train(config, "data.seq_length=32", "train.steps=300", f"run.dir={tmp_path}/short")
    frozen = f"train={{init_from: {first}, steps: 1}}", "optimizer.lr=0", "data.seq_length=128"
    longer = train(config, *frozen, f"run.dir={tmp_path}/long")
    before = series(first, "eval_loss")[-1]
    after = series(longer, "eval_loss")[0]
    print(family, before, after)
    assert after < before + 0.5 < series(first, "loss")[0] - 0.5
