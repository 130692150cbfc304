"""Opening checkpoints that Megatron-Core saved, checked against the logits of its own models."""

import io
import json
import logging
import os
import pickle
import shutil
import tarfile
from argparse import Namespace
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import yaml
from megatron.core import dist_checkpointing
from megatron.core.transformer import TransformerConfig

import megalm
from megalm import cli
from megalm.errors import UserError
from megalm.inference.model import open_model
from megalm.kernels.segments import Segments
from megalm.parallel.groups import single_rank
from megalm.pretrained.load import open_weights
from megalm.runtime.coordinator import SINGLE_RANK
from megalm.training.resolve import resolve_new_run
from tests.helpers import PIECES, train, uneven_documents, write_config, write_documents
from tests.pretrained.megatron.reference_models import IDS, LENGTH, LLAMA_ARGS, TYPES, save_all
from tests.ranks import run_ranks

SIZES = ["model.ffn_size=48", "model.max_positions=24"]
LLAMA = (
    "model={kv_heads: 2, norm: rmsnorm, activation: swiglu, bias: false, qkv_bias: true, "
    "qk_norm: true, positions: rope, rope_base: 500, tie_embeddings: false}"
)
NEMO = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "encoder_seq_length": 24,
    "max_position_embeddings": 24,
    "bias_activation_fusion": False,
    "tokenizer": {"library": "megatron", "vocab_file": "nemo:0123_pieces.txt"},
}
NEMO_LLAMA = NEMO | {
    "num_query_groups": 2,
    "normalization": "rmsnorm",
    "layernorm_zero_centered_gamma": True,
    "activation": "fast-swiglu",
    "bias": False,
    "qkv_bias": True,
    "qk_layernorm": True,
    "position_embedding_type": "rope",
    "rotary_base": 500,
    "rotary_interleaved": True,
    "share_embeddings_and_output_weights": False,
}
LEGACY_NAMES = {
    "embedding.": "language_model.embedding.",
    "encoder.": "language_model.encoder.",
    "pooler.": "language_model.pooler.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "lm_head.layer_norm": "lm_head.layernorm",
    "output_layer.bias": "lm_head.bias",
    "output_layer.weight": "word_embeddings.weight",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return a folder with the reference models' checkpoints and logits."""
    folder = tmp_path_factory.mktemp("megatron")
    run_ranks(4, save_all, folder)
    return folder


@pytest.fixture(autouse=True)
def private_user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def config_for(folder, name, *overrides):
    file = write_config(folder, "bert" if name == "bert" else "gpt")
    architecture = [LLAMA] if name == "llama" else []
    return megalm.load_config(file, [*SIZES, *architecture, *overrides])


def assert_same_logits(weights, saved, name):
    expected = torch.load(saved / f"{name}.logits")
    loaded = open_model(weights)
    if name == "bert":
        expected, order = expected
        arrays = {"ids": IDS, "token_types": TYPES, "positions": torch.arange(LENGTH).repeat(2)}
        with single_rank(), torch.no_grad():
            model = loaded.module
            hidden = model._embed(
                *(arrays[k].flatten() for k in ("ids", "positions", "token_types"))
            )
            hidden = model._transform(hidden, Segments.of([LENGTH] * 2, LENGTH, IDS.device))
            ours = model.order_head(torch.tanh(model.pooler(hidden[::LENGTH, 0])))
        torch.testing.assert_close(ours, order, atol=1e-5, rtol=0)
    logits = loaded.logits(IDS, token_type_ids=TYPES if name == "bert" else None)
    assert expected.std() > 0.1
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)


@pytest.mark.extra
@pytest.mark.parametrize(
    "path",
    [
        *("gpt-stacked", "llama-stacked/iter_0000010", "llama-apart", "bert-stacked"),
        *("gpt-ranks", "llama-ranks/release", "bert-ranks"),
    ],
)
def test_a_checkpoint_gives_megatrons_logits(saved, tmp_path, path):
    name = path.partition("-")[0]
    assert_same_logits(
        open_weights(saved / path, description=config_for(tmp_path, name)), saved, name
    )


def test_run_in_megatrons_folder_must_start_from_its_checkpoint(saved, tmp_path):
    run = shutil.copytree(saved / "gpt-stacked", tmp_path / "run")
    file = write_config(tmp_path, "gpt")
    settings = [*SIZES, "train.steps=1", "optimizer.lr=0", "model.rows.append_end=false"]
    with pytest.raises(UserError, match=f"would not start from it. Add train.init_from={run}"):
        train(file, *settings)
    train(file, *settings, f"train.init_from={run}")
    ours = open_weights(run)
    assert ours.progress.step == 1
    assert_same_logits(ours, saved, "gpt")


@pytest.mark.slow
def test_run_in_another_layout_loads_the_same_weights(saved, tmp_path):
    settings = [*SIZES, LLAMA, "train.steps=1", "optimizer.lr=0", "model.rows.append_end=false"]
    settings += [f"train.init_from={saved / 'llama-stacked'}", "parallel={tensor: 2, pipeline: 2}"]
    run = train(write_config(tmp_path, "gpt"), *settings, ranks=4)
    assert_same_logits(open_weights(run), saved, "llama")


@pytest.mark.extra
def test_eval_and_export_take_a_config(saved, tmp_path, capsys):
    import transformers

    checkpoint = str(saved / "bert-stacked")
    file = tmp_path / "model.json"
    file.write_text(config_for(tmp_path, "bert").model_dump_json())
    with pytest.raises(SystemExit):
        cli.main(["export", checkpoint, "--to", str(tmp_path / "out")])
    assert "--config FILE" in capsys.readouterr().err
    cli.main(["export", checkpoint, "--config", str(file), "--to", str(tmp_path / "out")])
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    expected = torch.load(saved / "bert.logits")[0]
    torch.testing.assert_close(
        theirs(IDS, token_type_ids=TYPES).logits, expected, atol=1e-5, rtol=0
    )
    losses = []
    for model in (
        [checkpoint, "--config", str(file)],
        [str(tmp_path / "out"), "data.seq_length=23"],
    ):
        capsys.readouterr()
        cli.main(["eval", *model, "--data", str(tmp_path / "source0"), "--json"])
        losses.append(json.loads(capsys.readouterr().out)["sentence_order_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=0.05)


def test_eval_takes_megatrons_flags(saved, tmp_path, capsys):
    file = tmp_path / "model.json"
    checkpoint = str(saved / "llama-stacked")
    as_flags = "tokenizer.name=ids:203,202", "model.rows.append_end=false"
    file.write_text(config_for(tmp_path, "llama", *as_flags).model_dump_json())
    flags = f"""--family gpt --num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --swiglu
        --num-attention-heads 4 --group-query-attention --num-query-groups 2 --qk-layernorm
        --normalization RMSNorm --apply-layernorm-1p --disable-bias-linear --add-qkv-bias
        --position-embedding-type rope --rotary-base 500 --rotary-interleaved --seq-length 23
        --untie-embeddings-and-output-weights --max-position-embeddings 24 --micro-batch-size 3
        --tokenizer-type NullTokenizer --vocab-size 203 --split 9,1,0 --lr 1e-4 --train-iters 5
        --load {checkpoint} --save {checkpoint}"""
    losses = []
    for model in (["--config", str(file)], flags.split()):
        cli.main(["eval", checkpoint, "--data", str(tmp_path / "source0"), "--json", *model])
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)

    # The command's own overrides reach it, as they do beside --config.
    command = ["eval", checkpoint, "--data", str(tmp_path / "source0"), *flags.split()]
    cli.main([*command, f"data.cache_dir={tmp_path}/cache", "data.end_token=null"])
    assert (tmp_path / "cache").is_dir()
    for override in ("eval.every=3", "eval={every: 3}"):
        with pytest.raises(SystemExit, match="2"):
            cli.main([*command, override])
        assert "megalm eval cannot change eval.every" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("gpt", "model.layers=3", r"decoder\.layers\.3\..*has no place"),
        ("gpt", "model.layers=5", r"decoder\.layers\.4\..* is missing"),
        ("gpt", "model.ffn_size=64", r"linear_fc1.weight is \[48, 32\] and should be \[64, 32\]"),
        ("gpt", "model.heads=2", "model.heads is 4 there and 2 here"),
        ("gpt", "model.tie_embeddings=false", "output_layer.weight is missing"),
        ("gpt", "tokenizer.name=bytes", "260 ids, and .* only 256"),
        ("llama", "model.rope_base=10000", "model.rope_base is 500 there"),
        ("llama", "model.activation=geglu", "model.activation is swiglu there"),
        ("bert", "model.sentence_order=false", "binary_head.weight.* has no place"),
        ("bert", "model.norm_position=post", "final_layernorm.weight.* has no place"),
    ],
)
def test_another_model_is_refused_by_name(saved, tmp_path, name, override, message):
    with pytest.raises(UserError, match=message):
        open_weights(saved / f"{name}-stacked", description=config_for(tmp_path, name, override))


def test_arguments_in_common_pt_are_read_and_their_absence_is_noticed(saved, tmp_path):
    folder = shutil.copytree(saved / "llama-stacked/iter_0000010", tmp_path / "copy")
    config = config_for(tmp_path, "llama")
    torch.save(
        {"args": Namespace(**LLAMA_ARGS, save=Path("a"), profile_ranks=range(3))},
        folder / "common.pt",
    )
    assert_same_logits(open_weights(folder, description=config), saved, "llama")
    for common, message in (
        ({"args": Namespace(**LLAMA_ARGS, rotary_percent=0.5)}, "rotary_percent=0.5"),
        ({}, "--apply-layernorm-1p"),
    ):
        torch.save(common, folder / "common.pt")
        with pytest.raises(UserError, match=message):
            open_weights(folder, description=config)
    with_flags = config.with_train(init_zero_centered=True, init_rope_interleaved=True)
    assert_same_logits(open_weights(folder, description=with_flags), saved, "llama")


@pytest.mark.extra
@pytest.mark.parametrize(
    ("weights", "file", "section", "provider"),
    [
        ("iter_0000010", "iter_0000010/run_config.yaml", "model", "GPTModelProvider"),
        ("weights", "context/model.yaml", "config", "Llama3Config8B"),
    ],
)
def test_settings_beside_the_weights_count_as_arguments(
    saved, tmp_path, weights, file, section, provider
):
    folder = shutil.copytree(saved / "llama-stacked/iter_0000010", tmp_path / weights)
    torch.save({}, folder / "common.pt")
    (tmp_path / "context").mkdir()
    core = TransformerConfig(num_layers=4, hidden_size=32, num_attention_heads=4)
    settings = json.loads(json.dumps(vars(core), default=str)) | {
        "_target_": f"models.{provider}",
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "gated_linear_unit": True,
        "num_query_groups": 2,
        "normalization": "RMSNorm",
        "layernorm_zero_centered_gamma": True,
        "position_embedding_type": "rope",
        "rotary_base": 500.0,
        "rotary_interleaved": True,
        "share_embeddings_and_output_weights": False,
        "transformer_layer_spec": {"_target_": "models.default_layer_spec"},
    }
    config = config_for(tmp_path, "llama")
    llama3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
    for change, message in (
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping=30.0, which megalm lacks"),
        ({"rotary_base": 1e4}, "model.rope_base is 10000.0 there"),
        ({"seq_len_interpolation_factor": 2}, "model.rope_scaling is .*linear"),
        ({"scale_factor": 32.0, **llama3}, "model.rope_scaling is .*llama3"),
        ({"_target_": "models.GemmaModelProvider"}, "GemmaModelProvider"),
        ({"activation_func": {"_target_": "torch.relu"}}, "activation_func=torch.relu"),
        ({"transformer_layer_spec": {"_target_": "my.layers"}}, "my.layers"),
    ):
        (tmp_path / file).write_text(yaml.safe_dump({section: settings | change}))
        with pytest.raises(UserError, match=message):
            open_weights(folder, description=config)
    (tmp_path / file).write_text(yaml.safe_dump({section: settings}))
    assert_same_logits(open_weights(folder, description=config), saved, "llama")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_torch_dcp_checkpoint_is_refused(saved, tmp_path):
    with single_rank():
        stored = dist_checkpointing.load_plain_tensors(str(saved / "gpt-stacked/iter_0000010"))
    weights = {name: value for name, value in stored.items() if isinstance(value, torch.Tensor)}
    state = {"args": Namespace(num_attention_heads=8, squared_relu=True), "model": weights}
    dcp.save(state, checkpoint_id=tmp_path / "saves/iter_0000010", no_dist=True)
    with pytest.raises(UserError, match="format torch_dcp or fsdp_dtensor"):
        open_weights(tmp_path / "saves", description=config_for(tmp_path, "gpt"))


def write_tokenizer_with_start(folder):
    """Write a tokenizer of `PIECES` that puts `<s>`, the id 1, before a text, as Llama's does."""
    pieces = ["<unk>", "<s>", "</s>", *PIECES[3:]]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(("stored", "start"), [([], "none"), ([1], "tokenizer")])
def test_the_start_token_is_that_of_a_run_from_scratch(saved, tmp_path, stored, start):
    documents = [[stored + first, *rest] for first, *rest in uneven_documents(0)]
    settings = [
        f"data.blend={write_documents(tmp_path / 'data', documents)}",
        f"tokenizer.name={write_tokenizer_with_start(tmp_path / 'tokenizer')}",
    ]
    config = config_for(tmp_path, "gpt", *settings)
    continued = config_for(tmp_path, "gpt", *settings, f"train.init_from={saved / 'gpt-stacked'}")
    assert resolve_new_run(config, SINGLE_RANK).config.model.rows.start == start
    assert resolve_new_run(continued, SINGLE_RANK).config.model.rows.start == start
    weights = open_weights(saved / "gpt-stacked", description=config)
    assert open_model(weights).framing.bos_ids == stored


@pytest.mark.parametrize("blend", ["null", "moved/data"])
def test_without_its_data_a_start_token_must_be_asked_for(
    saved, tmp_path, monkeypatch, caplog, blend
):
    monkeypatch.setattr(logging.getLogger("megalm"), "handlers", [caplog.handler])
    tokenizer = write_tokenizer_with_start(tmp_path / "tokenizer")
    for stated, start, warns in (("null", "none", True), ("tokenizer", "tokenizer", False)):
        caplog.clear()
        settings = (
            f"data.blend={blend}",
            f"tokenizer.name={tokenizer}",
            f"model.rows.start={stated}",
        )
        config = config_for(tmp_path, "gpt", *settings)
        weights = open_weights(saved / "gpt-stacked", description=config)
        assert weights.config.model.rows.start == start
        assert ("began with <s>" in caplog.text) == warns


def test_a_continued_wide_model_gets_the_lower_rate(saved, tmp_path):
    file = write_config(tmp_path, "gpt")
    archive = write_archive(tmp_path / "wide.nemo", NEMO | {"hidden_size": 4000}, {})
    settings = json.loads(file.read_text()) | {"optimizer": {}, "model": {"family": "gpt"}}
    file.write_text(json.dumps(settings))
    megatron = f"train.init_from={saved / 'gpt-stacked'}"
    for overrides, lr in (
        ([f"train.init_from={archive}"], 5e-5),
        ([megatron, "model={hidden_size: 4000, heads: 4}"], 5e-5),
        ([megatron], 2.6e-4),
        ([megatron, "model={hidden_size: 32, heads: 4}"], 6e-4),
        ([megatron, "optimizer.lr=1e-3"], 1e-3),
    ):
        assert megalm.load_config(file, overrides).optimizer.lr == lr


def test_an_unfinished_checkpoint_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved / "gpt-stacked", tmp_path / "c")
    config = config_for(tmp_path, "gpt")
    next(folder.glob("*/__3_*.distcp")).write_bytes(b"")
    with pytest.raises(UserError, match=r"__3_\d.distcp is cut short"):
        open_weights(folder, description=config)
    (folder / "latest_checkpointed_iteration.txt").write_text("20")
    with pytest.raises(UserError, match=r"names '20'.*iter_0000010"):
        open_weights(folder, description=config)


class CallsWhenUnpickled:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("path", [".metadata", "common.pt", "mp_rank_00/model_optim_rng.pt"])
def test_no_code_of_a_checkpoint_runs(saved, tmp_path, path):
    folder = shutil.copytree(saved / "gpt-stacked/iter_0000010", tmp_path / "copy")
    file = folder / path
    file.parent.mkdir(exist_ok=True)
    marker = tmp_path / "ran"
    code = CallsWhenUnpickled(Path.touch, marker)
    if path == ".metadata":
        file.write_bytes(pickle.dumps(code))
    else:
        torch.save({"args": code, "rng_state": CallsWhenUnpickled(os.mkdir, str(marker))}, file)
    with pytest.raises(UserError, match="ckpt-convert-format" if "rank" in path else "Cannot read"):
        open_weights(folder, description=config_for(tmp_path, "gpt"))
    assert not marker.exists()


def write_archive(file, cfg, members, mode="w"):
    members = {
        "model_config.yaml": yaml.safe_dump(cfg).encode(),
        "0123_pieces.txt": "\n".join(PIECES).encode(),
    } | members
    with tarfile.open(file, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


@pytest.mark.extra
def test_an_archive_on_megatron_core_gives_its_model_and_tokenizer(saved, tmp_path):
    files = (saved / "llama-stacked/iter_0000010").iterdir()
    members = {f"model_weights/{file.name}": file.read_bytes() for file in files}
    archive = write_archive(tmp_path / "llama.nemo", NEMO_LLAMA, members)
    weights = open_weights(archive)
    assert_same_logits(weights, saved, "llama")
    assert weights.tokenizer().pieces == PIECES
    settings = json.loads(write_config(tmp_path, "gpt").read_text())
    settings |= {"model": {"rows": {"append_end": False}}, "tokenizer": None}
    file = tmp_path / "bare.json"
    file.write_text(json.dumps(settings))
    run = train(file, f"train.init_from={archive}", "train.steps=1", "optimizer.lr=0")
    assert_same_logits(open_weights(run), saved, "llama")


def test_an_archive_from_before_megatron_core_is_read(saved, tmp_path):
    members = {}
    for file in saved.glob("bert-ranks/release/*/*.pt"):
        state = {}
        for name, tensor in torch.load(file)["model"].items():
            for new, old in LEGACY_NAMES.items():
                name = name.replace(new, old)
            state[f"model.{name}"] = tensor
        content = io.BytesIO()
        torch.save(state, content)
        tensor, stage = file.parent.name.split("_")[2:]
        members[f"tp_rank_{tensor}_pp_rank_{stage}/model_weights.ckpt"] = content.getvalue()
    cfg = NEMO | {"bert_binary_head": True}
    archive = write_archive(tmp_path / "bert.nemo", cfg, members, "w:gz")
    assert_same_logits(open_weights(archive), saved, "bert")


def test_zarr_arrays_are_read(saved, tmp_path):
    with single_rank():
        tensors = dist_checkpointing.load_plain_tensors(str(saved / "gpt-stacked/iter_0000010"))
    for name, whole in tensors.items():
        if not isinstance(whole, torch.Tensor):
            continue
        array = tmp_path / "model_weights" / f"model.{name}"
        array.mkdir(parents=True)
        chunks = whole.chunk(2)
        header = {"shape": whole.shape, "chunks": chunks[0].shape, "dtype": "<f4", "order": "C"}
        (array / ".zarray").write_text(json.dumps(header))
        for index, chunk in enumerate(chunks):
            (array / f"{index}{'.0' * (whole.ndim - 1)}").write_bytes(chunk.numpy().tobytes())
    (tmp_path / "model_config.yaml").write_text(yaml.safe_dump(NEMO))
    (tmp_path / "0123_pieces.txt").write_text("\n".join(PIECES))
    assert_same_logits(open_weights(tmp_path), saved, "gpt")


@pytest.mark.parametrize("name", ["../../../outside", "link"])
def test_an_archive_writes_nothing_outside_its_folder(tmp_path, name):
    archive = write_archive(tmp_path / "bad.nemo", NEMO, {})
    with tarfile.open(archive, "a") as opened:
        member = tarfile.TarInfo(name)
        if name == "link":
            member.type = tarfile.SYMTYPE
            member.linkname = str(tmp_path)
        opened.addfile(member)
    with pytest.raises(UserError, match=f"holds '{name}'"):
        open_weights(archive)
    assert not any(tmp_path.rglob("outside")) and not any(tmp_path.rglob("link"))
