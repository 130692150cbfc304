"""Opening models that `transformers` saved, from a folder or from the Hub."""

import json
import os
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import megalm
from megalm import hub
from megalm.commands.initial_weights_check import check_initial_weights
from megalm.data.tokenizers.load import load_tokenizer
from megalm.models.blt.patching.entropy import EntropyModel
from tests.export.helpers import export, largest_difference, load_theirs
from tests.helpers import saved_tensors, series, train, write_config, write_vocabulary
from tests.models.helpers import randomized
from tests.pretrained.hf_folders import MODELS, SHAPE, UNSET_SHAPE, change_hf_config, save_hf_model


@pytest.mark.parametrize("name", MODELS)
def test_sharded_bf16_folder_gives_the_logits_of_transformers(tmp_path, name):
    randomized(MODELS[name]()).bfloat16().save_pretrained(tmp_path, max_shard_size="10KB")
    theirs = load_theirs(tmp_path, name not in ("gpt2", "llama"))
    assert largest_difference(megalm.load(tmp_path), theirs) < 1e-4


@pytest.mark.parametrize("name", ["Bert", "Roberta", "XLMRoberta"])
def test_an_encoders_batch_may_be_padded_on_the_left(tmp_path, name):
    config = getattr(hf, f"{name}Config")(**SHAPE, pad_token_id=1)
    theirs = randomized(getattr(hf, f"{name}ForMaskedLM")(config)).eval()
    theirs.save_pretrained(tmp_path)
    ids = torch.tensor([[1, 1, 1, 0, 7, 8, 9, 2]])
    is_real = ids != 1
    expected = theirs(ids, attention_mask=is_real).logits[is_real]
    actual = megalm.load(tmp_path).logits(ids, is_real)[is_real]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def save_other_weights(folder, **settings):
    """Save a Llama with other weights in a subfolder, and return its tensor files."""
    randomized(MODELS["llama"]()).save_pretrained(folder / "other", **settings)
    for file in (folder / "other").glob("*.safetensors"):
        save_file({name: x + 1 for name, x in load_file(file).items()}, file, {"format": "pt"})
    return sorted((folder / "other").glob("*.safetensors"))


# Each function below alters a saved Llama's folder into a form that `transformers` also reads.


def stale_shards(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20KB")
    for file in save_other_weights(folder, max_shard_size="5KB"):
        assert not (folder / file.name).exists()
        shutil.move(file, folder)


def pickled_shards_beside_a_variant(folder, model):
    (folder / "model.safetensors").unlink()
    save_other_weights(folder)[0].rename(folder / "model.fp16.safetensors")
    weight_map = {name: f"part{n % 2}.bin" for n, name in enumerate(model.state_dict())}
    for file in set(weight_map.values()):
        torch.save(
            {k: x for k, x in model.state_dict().items() if weight_map[k] == file}, folder / file
        )
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def weights_that_the_config_names(folder, _):
    save_other_weights(folder)[0].rename(folder / "ema.safetensors")
    change_hf_config(folder, transformers_weights="ema.safetensors")


def only_the_output_of_a_tied_pair(folder, _):
    file = folder / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, file, {"format": "pt"})
    change_hf_config(folder, tie_word_embeddings=True)


def a_tie_that_the_weights_deny(folder, _):
    change_hf_config(folder, tie_word_embeddings=True)


def another_tools_head_and_manifest(folder, model):
    tensors = model.state_dict() | {"v_head.summary.weight": torch.ones(1, 4)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "manifest.json").write_text("{}")


def older_names_in_the_config(folder, _):
    change_hf_config(
        folder, rope_scaling={"rope_type": "default", "rope_theta": 20.0}, hidden_act="swish"
    )


@pytest.mark.parametrize(
    "alter_folder",
    [
        stale_shards,
        pickled_shards_beside_a_variant,
        weights_that_the_config_names,
        only_the_output_of_a_tied_pair,
        a_tie_that_the_weights_deny,
        another_tools_head_and_manifest,
        older_names_in_the_config,
    ],
)
def test_unusual_folder_is_read_as_transformers_reads_it(tmp_path, alter_folder):
    alter_folder(tmp_path, save_hf_model(tmp_path, "llama"))
    assert largest_difference(megalm.load(tmp_path), load_theirs(tmp_path, False)) < 1e-4


def test_gpt2_config_may_use_the_generic_key_for_heads(tmp_path):
    save_hf_model(tmp_path, "gpt2")
    change_hf_config(tmp_path, num_attention_heads=1)
    assert largest_difference(megalm.load(tmp_path), load_theirs(tmp_path, False)) < 1e-4


def test_shards_that_are_missing_or_contradict_each_other_are_named(tmp_path):
    stale_shards(tmp_path, save_hf_model(tmp_path, "llama"))
    index = tmp_path / "model.safetensors.index.json"
    last = max(json.loads(index.read_text())["weight_map"].values())
    (tmp_path / last).unlink()
    with pytest.raises(megalm.UserError, match=f"{last} is missing"):
        megalm.load(tmp_path)
    index.unlink()
    with pytest.raises(megalm.UserError, match="has two values of"):
        megalm.load(tmp_path)


def test_only_indexed_shards_are_downloaded_and_none_for_a_check(tmp_path, monkeypatch):
    remote = tmp_path / "remote"
    model = save_hf_model(remote, "llama")
    stale_shards(remote, model)
    copy = tmp_path / "copy"
    copy.mkdir()

    def download(name, patterns, offline=False):
        for pattern in patterns:
            for file in remote.glob(pattern):
                shutil.copy(file, copy)
        return copy

    monkeypatch.setattr(hub, "download", download)
    settings = [UNSET_SHAPE, "train.init_from=some/model"]
    (note,) = check_initial_weights(
        megalm.load_config(write_config(tmp_path, "gpt"), settings)
    ).notes
    assert "not on this machine" in note and not any(copy.glob("*.safetensors"))
    assert largest_difference(megalm.load("some/model"), model) < 1e-4
    index = json.loads((remote / "model.safetensors.index.json").read_text())
    assert {file.name for file in copy.glob("*.safetensors")} == {*index["weight_map"].values()}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", {"model_type": "gemma"}, "is of a gemma model"),
        ("config.json", {"model_type": "llama", "rope_scaling": {"type": "su"}}, "is su"),
        ("config.json", {"model_type": "bert"}, "is a bert model, and model.family is gpt"),
        ("config.json", {"num_hidden_layers": 2}, "Add its model_type"),
        ("adapter_config.json", {}, "PEFT adapter"),
        ("model.gguf", {}, "GGUF"),
        ("notes.json", {}, "holds no config.json"),
    ],
)
def test_first_error_for_unsupported_initial_weights_names_the_cause(
    tmp_path, file, content, cause
):
    (tmp_path / "start").mkdir()
    (tmp_path / "start" / file).write_text(json.dumps(content))
    config = tmp_path / "more.yaml"
    config.write_text("model: {family: gpt}\ndata: {blend: a}")
    with pytest.raises(megalm.UserError, match=rf"^train\.init_from: .*{cause}"):
        megalm.load_config(config, [f"train.init_from={tmp_path}/start"])


def test_a_pickle_of_tensors_under_old_names_is_read(tmp_path):
    model = save_hf_model(tmp_path, "bert")
    (tmp_path / "model.safetensors").unlink()
    state = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in model.state_dict().items()}
    state["bert.embeddings.position_ids"] = torch.arange(32)[None]
    torch.save(state, tmp_path / "pytorch_model.bin")
    theirs = hf.BertForMaskedLM(model.config).eval()
    theirs.load_state_dict(model.state_dict(), strict=False)
    assert largest_difference(megalm.load(tmp_path), theirs) < 1e-4


@pytest.mark.parametrize(("zipped", "why"), [(True, "would run its code"), (False, "torch 1.6")])
def test_a_pickle_is_never_run(tmp_path, zipped, why):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_hf_model(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    torch.save(
        {"x": Marker()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    with pytest.raises(megalm.UserError, match=why):
        megalm.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bert", {"model_type": "albert"}, "albert model. megalm reads bert,"),
        ("bert", {"position_embedding_type": "relative_key"}, "is relative_key"),
        ("bert", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("bert", {"num_hidden_layers": 1}, "layer.1.* has no place"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx is true"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "rope_type is longrope"),
        ("llama", {"head_dim": 8}, "do not fit their config"),
        ("llama", {"is_causal": False}, "is_causal is false"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
    ],
)
def test_unsupported_setting_is_refused_by_name(tmp_path, name, settings, message):
    save_hf_model(tmp_path, name)
    change_hf_config(tmp_path, **settings)
    with pytest.raises(megalm.UserError, match=message):
        megalm.load(tmp_path)


@pytest.mark.extra
def test_run_inherits_the_shape_in_any_layout_and_resumes_without_its_initial_weights(tmp_path):
    file = write_config(tmp_path, "gpt")
    theirs = save_hf_model(tmp_path / "hub", "llama")
    settings = file, UNSET_SHAPE, f"train.init_from={tmp_path}/hub", "train.steps=3"
    serial = train(*settings, f"run.dir={tmp_path}/serial")
    frozen = train(*settings, "optimizer.lr=0", f"run.dir={tmp_path}/frozen")
    assert largest_difference(megalm.load(frozen), theirs) < 1e-4
    train(*settings, "parallel={tensor: 2, pipeline: 2}", "train.stop_after=2", ranks=4)
    shutil.rmtree(tmp_path / "hub")
    assert series(train(*settings), "loss") == pytest.approx(series(serial, "loss"), abs=1e-4)


def test_missing_heads_are_initialized_at_random_and_logged(tmp_path, capsys):
    base = randomized(hf.BertModel(hf.BertConfig(**SHAPE), add_pooling_layer=False))
    base.save_pretrained(tmp_path / "hub")
    with pytest.raises(megalm.UserError, match=r"cls\.predictions.* is missing"):
        megalm.load(tmp_path / "hub")
    settings = UNSET_SHAPE, f"train.init_from={tmp_path}/hub", "train.steps=1", "optimizer.lr=0"
    settings += ("model.sentence_order=true",)
    tensors = saved_tensors(train(write_config(tmp_path, "bert"), *settings))
    assert "start at random: pooler.weight" in capsys.readouterr().out
    assert tensors["weights.head_dense.weight"].std() == pytest.approx(0.1, rel=0.2)
    words = tensors["weights.embedding.word_embeddings.weight"]
    assert torch.equal(words, base.embeddings.word_embeddings.weight)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.layers=4", "model.layers was 2 and is now 4.*left out or null"),
        ("model.output_bias=false", "has learnt cls.predictions.bias"),
    ],
)
def test_a_setting_that_the_weights_contradict_is_refused(tmp_path, setting, message):
    save_hf_model(tmp_path / "hub", "bert")
    with pytest.raises(megalm.UserError, match=message):
        train(
            write_config(tmp_path, "bert"), UNSET_SHAPE, setting, f"train.init_from={tmp_path}/hub"
        )


def test_short_config_inherits_its_settings_or_reports_missing_initial_weights(tmp_path):
    save_hf_model(tmp_path / "hub", "bert-mlm")
    file = tmp_path / "more.yaml"
    file.write_text("model: {family: bert}\ndata: {blend: a}")
    config = megalm.load_config(file, [f"train.init_from={tmp_path}/hub"])
    assert (config.tokenizer.name, config.data.seq_length) == (f"{tmp_path}/hub", 32)
    assert (config.model.norm_position, config.model.sentence_order) == ("post", False)
    with pytest.raises(megalm.UserError, match="typo does not exist"):
        megalm.load_config(file, [f"train.init_from={tmp_path}/typo"])


def test_wrong_tensor_file_and_lfs_pointer_are_refused_by_name(tmp_path):
    save_hf_model(tmp_path, "gpt2")
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "ema.safetensors")
    with pytest.raises(megalm.UserError, match=r"are model\.safetensors, not ema"):
        megalm.load(tmp_path / "ema.safetensors")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(megalm.UserError, match="git lfs pull"):
        megalm.load(tmp_path)


def test_an_untrained_import_keeps_its_tokenizer_and_special_ids(tmp_path):
    source = tmp_path / "source"
    save_hf_model(source, "llama")
    change_hf_config(source, eos_token_id=[2, 7])
    backend = load_tokenizer(str(write_vocabulary(tmp_path)))
    backend.save(source)
    (source / "chat_template.jinja").write_text("{{ messages }}")
    folder = export(source, tmp_path / "back")
    theirs = hf.AutoTokenizer.from_pretrained(folder)
    assert (theirs("w5").input_ids, theirs.chat_template) == ([1, 5, 2], "{{ messages }}")
    assert hf.AutoConfig.from_pretrained(folder).eos_token_id == [2, 7]


def test_a_copied_entropy_model_reads_bytes_whatever_its_tokenizer_was_called(tmp_path):
    load_tokenizer("bytes").save(tmp_path)
    settings = f"tokenizer.name={tmp_path}", "train.steps=1", "model.layers=1"
    entropy_model = EntropyModel(train(write_config(tmp_path, "gpt"), *settings))
    entropy_model.save(tmp_path / "copy")
    assert EntropyModel(tmp_path / "copy").fingerprint == entropy_model.fingerprint


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "download", None)
    (tmp_path / "runs").mkdir()
    with pytest.raises(megalm.UserError, match="runs/typo does not exist"):
        megalm.load("runs/typo")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("google-bert/bert-base-cased", "openai-community/gpt2", "FacebookAI/roberta-base"),
        *("HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"),
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_hub_model_gives_its_logits_and_exports_unchanged(tmp_path, name):
    try:
        ours = megalm.load(name)
    except megalm.UserError as error:
        if "did not provide" not in str(error):
            raise
        pytest.skip(str(error))
    theirs = load_theirs(name, "bert" in name.lower())
    difference = largest_difference(ours, theirs, length=128)
    print(name, difference)
    assert difference < 5e-4
    folder = export(name, tmp_path / "back")
    back = load_theirs(folder, "bert" in name.lower())
    if "roberta" in name:  # no real token has these positions
        theirs.roberta.embeddings.position_embeddings.weight.data[:2] = 0
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    text = "Åsa's 12 naïve cats,\n didn't  purr."
    assert (
        len({str(hf.AutoTokenizer.from_pretrained(f)(text).input_ids) for f in (name, folder)}) == 1
    )


@pytest.mark.extra
def test_an_export_keeps_the_code_of_an_imported_tokenizer(tmp_path):
    source = tmp_path / "source"
    save_hf_model(source, "llama")
    load_tokenizer(str(write_vocabulary(tmp_path))).save(source)
    (source / "tokenization_own.py").write_text("raise SystemExit  # it must not be run\n")
    settings = {"auto_map": {"AutoTokenizer": [None, "tokenization_own.Own"]}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "Own"}))
    assert (export(source, tmp_path / "hub") / "tokenization_own.py").is_file()
