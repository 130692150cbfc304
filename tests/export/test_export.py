"""`megalm export` writes the same model, with its card, in each format."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
import yaml
from safetensors.torch import load_file

import megalm
from megalm.checkpoint import tensors
from megalm.cli import main
from megalm.family.adapter import TensorMapping
from megalm.training import export_at_end
from tests.export.helpers import (
    CLASSES,
    LLAMA,
    config_of,
    export,
    largest_difference,
    load_theirs,
    refusal,
)
from tests.helpers import SHARED, needs_shared, series, train, write_config
from tests.models.blt.helpers import (
    META_BLT,
    META_ENTROPY,
    byte_ids,
    texts,
    write_jsonl,
    write_meta_model,
)

TEXT = "w5 w12 unknown w20"


@pytest.mark.extra
@pytest.mark.parametrize("name", CLASSES)
def test_a_model_trained_in_parallel_is_the_same_in_transformers(tmp_path, name):
    settings = config_of(tmp_path, CLASSES[name])
    run = train(*settings, "parallel={tensor: 2, pipeline: 2}", ranks=4)
    flags = ["--allow-differences"] * (name == "Blt")  # for its space patches
    folder, ours, is_bert = export(run, tmp_path / "hub", *flags), megalm.load(run), "Bert" in name
    theirs = load_theirs(folder, is_bert)
    assert re.fullmatch(f"{name}(For|LM).*", type(theirs).__name__)
    assert len(theirs.get_output_embeddings().weight) == (260 if name == "Blt" else 203)
    difference = largest_difference(ours, theirs)
    print(name, difference)
    assert difference < 1e-4
    (ids,) = ours.tokenizer.encode([TEXT])
    expected = [1, *ids, 2] if is_bert else [1, *ids] if name == "Blt" else ids
    assert hf.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"] == expected
    if is_bert:
        (best, *_) = hf.pipeline("fill-mask", model=str(folder))("w5 [MASK] w20")
        assert best["token"] == ours.logits([[1, 5, 3, 20, 2]])[0, 2].argmax()
    else:
        pipeline = hf.pipeline("text-generation", model=str(folder))
        assert pipeline(TEXT, max_new_tokens=3)[0]["generated_text"].startswith(TEXT)
    # And back, as the start of a run that changes nothing.
    frozen = f"train.init_from={folder}", "optimizer.lr=0", f"run.dir={tmp_path}/again"
    again = export(train(*settings, *frozen), tmp_path / "back", "--no-check", *flags)
    assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.extra
@pytest.mark.parametrize(
    "model",
    [
        {"family": "bert", "sentence_order": False, "token_types": 0, "output_bias": False},
        {"family": "bert", "norm_position": "post", "tie_embeddings": False, "vocab_size": 256},
        {"family": "gpt", "bias": False, "tie_embeddings": False},
        {"family": "gpt", **LLAMA, "bias": True},
        {"family": "blt", "kv_heads": 2, "cross": {"every_decoder_layer": False, "slots": 3}},
    ],
)
def test_model_variants_survive_a_sharded_export_and_import(tmp_path, model, monkeypatch):
    monkeypatch.setattr(tensors, "_ELEMENTS_AT_ONCE", 20_000)
    settings = config_of(tmp_path, model)
    run = train(*settings, "model.local.window=64" if "cross" in model else "run.seed=1")
    ours = megalm.load(run)
    folder = export(
        run, tmp_path / "hub", "--shard-gb=0.00005", "--no-check", "--allow-differences"
    )
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    theirs = load_theirs(folder, model["family"] == "bert")
    assert largest_difference(ours, theirs) < 1e-4
    assert largest_difference(megalm.load(folder), theirs) < 1e-4
    same = ["model.local.window=64"] * ("cross" in model)
    again = train(
        *settings, *same, f"train.init_from={folder}", "optimizer.lr=0", f"run.dir={tmp_path}/b"
    )
    assert series(again, "eval_loss") == pytest.approx(2 * series(run, "eval_loss"), abs=1e-6)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"family": "bert", "embedding_norm": True}, "MegatronBert.*embedding_norm is true"),
        ({"family": "gpt", "positions": "rope"}, "Llama.*activation is gelu.*norm is layernorm"),
        ({"family": "gpt", "kv_heads": 2, "window": 4}, "GPT2.*kv_heads is 2.*window is 4"),
        ({"family": "blt", "cross": {"heads": 2}}, "Blt.*cross.heads is 2.*--format meta"),
    ],
)
def test_what_the_class_cannot_express_is_refused_before_any_training(tmp_path, model, reason):
    with pytest.raises(megalm.UserError, match=reason):
        train(*config_of(tmp_path, model), "export.at_end=true")
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpt")
    source = directory / "<b>a|b`c.jsonl"
    write_jsonl(
        source, [" ".join(f"w{5 + 4 * ((n + k) % 48)}" for k in range(9)) for n in range(99)]
    )
    settings = (
        "train.steps=3",
        "checkpoint.every=1",
        "eval.every=1",
        f"data.blend={json.dumps(str(source))}",
    )
    return train(write_config(directory, "gpt"), "model.layers=1", *settings, "optimizer.lr=0.3")


@pytest.mark.extra
def test_a_step_is_chosen_by_number_or_by_its_loss(gpt, tmp_path, capsys):
    losses = series(gpt, "eval_loss")
    best = 1 + losses.index(min(losses))
    assert best != 3
    for flag, step in (("best", best), ("2", 2)):
        folder = export(gpt, tmp_path / flag, f"--step={flag}", "--no-check")
        assert json.loads((folder / "megalm.json").read_text())["step"] == step
        assert f"| Validation loss | {losses[step - 1]:.4f} |" in (folder / "README.md").read_text()
    assert "It has 1, 2, 3" in refusal(capsys, "export", gpt, "--step=7", "--to", tmp_path / "x")


def test_the_card_has_the_data_and_settings_and_no_path(gpt, tmp_path):
    card = (export(gpt, tmp_path / "hub", "--no-check") / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
    assert r"| `` <b>a\|b`c.jsonl `` | 100.0% |" in card
    assert yaml.safe_load(card.split("```yaml")[1].strip("`\n"))["optimizer"]["lr"] == 0.3
    assert str(gpt.parent) not in card


def test_a_folder_loses_only_its_model_and_only_if_asked(gpt, tmp_path, capsys):
    mine = [".gitattributes", "model.safetensors.bak", "my-tokenizer.json", "entropy_model/notes"]
    stale = ["model-00001-of-00002.safetensors", "added_tokens.json", ".megalm-partial-1/model"]
    for name in mine + stale:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert "--overwrite" in refusal(capsys, "export", gpt, "--to", tmp_path)
    export(gpt, tmp_path, "--overwrite")
    assert [name for name in mine + stale if (tmp_path / name).exists()] == mine
    assert "holds the model" in refusal(capsys, "export", gpt, "--to", gpt, "--overwrite")


@pytest.mark.extra
def test_a_run_exports_itself_once_for_each_last_checkpoint(tmp_path, monkeypatch):
    started = []

    def in_this_process(command, env):
        started.append(main([*command[3:], "--no-check"]))
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(export_at_end, "subprocess", SimpleNamespace(run=in_this_process))
    settings = *config_of(tmp_path, CLASSES["GPT2"]), "export.at_end=true", "checkpoint.every=1"
    for more in (["train.stop_after=1"], [], [], ["train.rewind_to=1", "optimizer.lr=0.05"]):
        run = train(*settings, *more)
    assert len(started) == 2
    assert torch.equal(*(megalm.load(path).logits([[5, 6]]) for path in (run, run / "export")))


def test_the_check_finds_a_wrong_mapping_and_leaves_nothing(gpt, tmp_path, capsys, monkeypatch):
    right = TensorMapping.transposed
    monkeypatch.setattr(
        TensorMapping,
        "transposed",
        lambda r: r if len({*next(iter(r.shapes.values()))}) == 1 else right(r),
    )  # square matrices, whose shapes hide it
    error = refusal(capsys, "export", gpt, "--to", tmp_path / "hub", status="1")
    assert "its logits differ by up to" in error
    assert not (tmp_path / "hub").exists()
    assert (export(gpt, tmp_path / "hub", "--no-check") / "model.safetensors").exists()


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """A BLT whose FFN sizes fit no rule of Meta's, on patches from its own entropy model."""
    directory = tmp_path_factory.mktemp("blt")
    judge = directory / "judge"
    write_meta_model(judge, META_ENTROPY)
    text = write_jsonl(directory / "text.jsonl", texts())
    main(["patch", f"--input={text}", f"--output-prefix={directory}/c", f"--entropy-model={judge}"])
    settings = f"data.blend={directory}/c", "model.patching.mode=entropy", "model.ffn_size=20"
    return train(*config_of(directory, CLASSES["Blt"]), *settings)


@pytest.mark.extra
def test_a_blt_takes_its_entropy_model_along_and_patches_alike(patched, tmp_path, capsys):
    folder, ids = export(patched, tmp_path / "hub"), torch.tensor([byte_ids("The value of x")[:-1]])
    for text in (capsys.readouterr().out, (folder / "README.md").read_text()):
        assert "window of 64 bytes. `transformers`' Blt has none" in text
    ours = megalm.load(patched)
    assert 2 < ours.online.patch_ends(ids[0].numpy()).sum() < ids.numel()
    found = load_theirs(folder, False)(ids).logits
    torch.testing.assert_close(found, ours.logits(ids), atol=1e-4, rtol=0)
    back = megalm.load(folder)
    assert back.online.entropy_model.fingerprint == ours.online.entropy_model.fingerprint
    assert torch.equal(back.logits(ids), ours.logits(ids))


@pytest.mark.parametrize(("tied", "rule"), [(True, {}), (False, {"monotonicity": True})])
def test_other_entropy_models_and_rules_come_back(tmp_path, tied, rule):
    """The first goes inside the model, with a head of its own; the second beside it."""
    entropy = {"patching_mode": "entropy", "patching_threshold": 5.0 if tied else 0.1, **rule}
    source = tmp_path / "source"
    write_meta_model(source, META_BLT | entropy)
    write_meta_model(source / "entropy_model", META_ENTROPY | {"weight_tying": tied})
    flags = [] if tied else ["--allow-differences"]
    folder, ids = export(source, tmp_path / "hub", *flags), [byte_ids("The value of x")]
    assert (folder / "entropy_model").exists() != tied
    assert torch.equal(megalm.load(folder).logits(ids), megalm.load(source).logits(ids))


@pytest.mark.extra
def test_a_blt_is_written_under_metas_names_with_its_entropy_model(patched, tmp_path, capsys):
    folder, ids = export(patched, tmp_path / "meta", "--format=meta"), [byte_ids("The value")]
    assert "Zeros widen some FFNs" in capsys.readouterr().out
    assert "layers.0.attention.wq.weight" in load_file(folder / "entropy_model/model.safetensors")
    torch.testing.assert_close(megalm.load(folder).logits(ids), megalm.load(patched).logits(ids))
    again = "export", patched, "--to", folder, "--format=meta", "--overwrite", "--no-check"
    main(list(map(str, again)))
    (folder / "megalm.json").unlink()
    assert "entropy_model is in the way" in refusal(capsys, *again)


@needs_shared
def test_metas_own_weights_come_back_with_their_names_and_arguments(tmp_path):
    source = SHARED / "reference/blt-tiny"
    folder = export(source, tmp_path / "meta", "--format=meta")
    found, expected = (load_file(f / "model.safetensors") for f in (folder, source))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    ours = json.loads((folder / "config.json").read_text())["args"]
    theirs = json.loads((source / "config.json").read_text())["model"]
    differing = {key for key in ours if ours[key] != theirs[key]}
    assert differing == {"n_kv_heads", "n_kv_heads_global", "patch_size"}  # defaults spelt out
