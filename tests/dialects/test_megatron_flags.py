"""Megatron-LM's flags mean what they do in Megatron-LM, or are refused."""

import argparse
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megalm.cli import main
from megalm.config.parse import flatten_settings
from megalm.config.progress import Progress
from megalm.data.tokenizers.load import load_tokenizer
from megalm.dialects.megatron.flags import TrackedFlags
from megalm.dialects.megatron.table import ALIASES, REFUSED
from megalm.dialects.read_config import read_config, read_flags
from megalm.errors import UserError
from megalm.models.gpt.family import GptFamily
from megalm.models.gpt.samples import GptSample
from megalm.nn import NO_TARGET
from megalm.optim.lr_schedule import next_step_embedding_lr, next_step_lr, planned_lr
from tests.helpers import (
    ROOT,
    saved_tensors,
    series,
    uneven_documents,
    write_documents,
    write_vocabulary,
)

SMALL = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --lr 1e-3
    --micro-batch-size 2 --global-batch-size 8"""
TINY = f"{SMALL} --train-iters 100"
GPT3 = """--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048
    --max-position-embeddings 2048 --tensor-model-parallel-size 8 --pipeline-model-parallel-size 16
    --micro-batch-size 1 --global-batch-size 1536 --train-iters 500000 --fp16
    --step-batch-size-schedule 0:16 2.4B:320 4.8B:624 7.2B:928 9.6B:1232 12B:1536
    --lr 6.0e-5 --min-lr 6.0e-6 --lr-decay-style cosine --lr-decay-iters 430000
    --lr-warmup-fraction .001 --vocab-file ids.json --merge-file pairs.txt --data-path pile"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_of_flags(line, family="gpt"):
    return read_flags(line.split(), family)[0]


def megatron_schedule(peak, floor, warmup, decay, style, first=0.0, last=None, shape=None):
    """Return a function from samples read to the learning rate of Megatron's own scheduler."""
    optimizer = SimpleNamespace(param_groups=[])
    scheduler = OptimizerParamScheduler(
        optimizer, first, peak, floor, warmup, decay, style, 0, 0, 1, "constant",
        wsd_decay_steps=last, lr_wsd_decay_style=shape,
    )  # fmt: skip

    def rate(samples):
        scheduler.num_steps = samples
        return pytest.approx(scheduler.get_lr({}), rel=1e-9, abs=1e-18)

    return rate


def test_gpt3_has_its_parameters_and_megatrons_rates(capsys):
    Path("ids.json").write_text(json.dumps({f"t{n}": n for n in range(50257)}))
    Path("pairs.txt").write_text("#version: 0.2\n")
    updates = [0, 1, 999, 41_280, 41_281, 73_242, 73_243, 73_244, 77_000, 82_000, 300_000, 499_999]
    at = ",".join(map(str, updates))
    main(["check", "--family", "gpt", *GPT3.split(), "--json", "--lr-at", at])
    plan = json.loads(capsys.readouterr().out)
    width = 12288
    assert plan["parameters"] == 96 * (12 * width**2 + 13 * width) + (51200 + 2048 + 2) * width
    rate = megatron_schedule(6e-5, 6e-6, 0.001 * 430_000 * 1536, 430_000 * 1536, "cosine")
    samples = 0
    for update in range(500_000):
        if str(update) in plan["lr"]:
            assert plan["lr"][str(update)] == rate(samples), update
        samples += 16 + 304 * min(samples // (2_400_000_000 // 2048), 5)
    assert len(plan["lr"]) == len(updates) and plan["steps"] == 500_000


@pytest.mark.parametrize(
    ("flags", "theirs"),
    [
        ("", (0, 0, 800, "linear")),
        ("--lr-warmup-iters 7 --lr-warmup-init 1e-4", (0, 56, 800, "linear", 1e-4)),
        ("--lr-decay-iters 60 --warmup 0.11 --min-lr 1e-5", (1e-5, 52.8, 480, "linear")),
        ("--lr-decay-iters 300 --lr-decay-style cosine", (0, 0, 2400, "cosine")),
        ("--lr-decay-iters 50 --lr-decay-style constant", (0, 0, 400, "constant")),
        (
            "--lr-decay-iters 50 --lr-decay-style inverse-square-root",
            (0, 0, 400, "inverse-square-root"),
        ),
        *(
            (
                f"--lr-decay-style WSD --lr-wsd-decay-iters 30 --lr-wsd-decay-style {shape}",
                (0, 0, 800, "WSD", 0, 240, shape),
            )
            for shape in ("linear", "cosine", "exponential", "minus_sqrt")
        ),
    ],
)
def test_each_schedule_is_megatrons(flags, theirs):
    config = config_of_flags(f"{TINY} {flags}")
    rate = megatron_schedule(1e-3, *theirs)
    assert [planned_lr(config, n) for n in range(100)] == [rate(8 * n) for n in range(100)]


def test_ramped_batch_and_decoupled_lr_follow_megatrons_schedule():
    config = config_of_flags(
        f"{SMALL} --train-samples 503 --rampup-batch-size 2 2 90 --lr-warmup-samples 45 "
        "--lr-decay-samples 401 --min-lr 1e-5 --decoupled-lr 4e-3 --decoupled-min-lr 3e-4"
    )
    rate = megatron_schedule(1e-3, 1e-5, 45, 401, "linear")
    embedding_rate = megatron_schedule(4e-3, 3e-4, 45, 401, "linear")
    samples = 0
    for step in range(config.train.steps):
        assert planned_lr(config, step) == rate(samples)
        assert next_step_embedding_lr(config, Progress(step, step, samples)) == embedding_rate(
            samples
        )
        samples += min(2 + samples // 30 * 2, 8)
    assert 503 - 8 < samples <= 503
    assert next_step_lr(config, Progress(step=10, updates=4, samples=20)) == rate(8)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "",
            {"model.dropout": 0.1, "model.activation": "gelu_tanh", "run.seed": 1234}
            | {"train.precision": "fp32", "optimizer.betas": (0.9, 0.999)},
        ),
        ("--no-bias-gelu-fusion --no-masked-softmax-fusion", {"model.activation": "gelu"}),
        (
            "--no-bias-gelu-fusion --use-transformer-engine-op-fuser",
            {"model.activation": "gelu_tanh"},
        ),
        ("--swiglu --hidden-size=512", {"model.ffn_size": 1344}),
        ("--num-query-groups 2", {"model.kv_heads": None}),
        ("--num-query-groups 2 --group-query", {"model.kv_heads": 2}),
        ("--window-size 7,0", {"model.window": 8}),
        ("--split '99,1,0' --data-path 1 a 3 b", {"data.split": "99,1,0"}),
        ("--data-path 1 a 3 b train.steps=7", {"data.blend": [*"1a3b"], "train.steps": 7}),
        ("--train-data-path a --valid-data-path b", {"data.validation": ["b"]}),
        (
            "--num-experts 4 --disable-bias-linear --moe-aux-loss-coeff 0.01",
            {"model.experts.count": 4, "model.experts.active": 2, "model.experts.balance": 0.02},
        ),
        ("--checkpoint-activations", {"train.recompute": "full"}),
        ("--bf16 --fp8-format hybrid", {"train.precision": "fp8"}),
        (
            "--num-layers 8 --pipeline-model-parallel-size 2 --num-layers-per-virtual 2",
            {"parallel.interleave": 2},
        ),
        (
            "--reset-position-ids --reset-attention-mask --eod-mask-loss",
            {"model.isolate_documents": True},
        ),
    ],
)
def test_flags_have_megatrons_meaning(flags, expected):
    settings = dict(flatten_settings(config_of_flags(f"{TINY} {flags}").model_dump()))
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("source", "is_raw"),
    [
        ("texts/a.jsonl", True),
        ("texts", True),
        ("texts/*.jsonl", True),
        ("$TEXTS/a.jsonl", True),
        ("https://example.org/a.jsonl.gz?sig=1", True),
        ("s3://bucket/texts/", True),
        ("s3://bucket/texts/*", True),
        ("indexed", False),
        ("absent_text_document", False),
        ("s3://bucket/pile_text_document", False),
    ],
)
def test_only_raw_text_gets_an_end_token(tmp_path, monkeypatch, source, is_raw):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.jsonl").write_text('{"text": "a"}\n')
    write_documents(tmp_path / "indexed", [[[1, 2]]])
    monkeypatch.setenv("TEXTS", "texts")
    assert config_of_flags(f"{TINY} --data-path {source}").model.rows.append_end == is_raw


def test_a_wordpiece_types_vocabulary_is_refused_as_a_tokenizer_model():
    with pytest.raises(UserError, match="takes its vocabulary in --vocab-file"):
        config_of_flags(f"{TINY} --tokenizer-type BertWordPieceCase --tokenizer-model vocab.txt")
    cased = "wordpiece-cased:vocab.txt"
    config = config_of_flags(f"{TINY} --tokenizer-type BertWordPieceCase --tokenizer-model {cased}")
    assert config.tokenizer.name == cased


def test_flag_that_megatron_lm_would_not_apply_is_refused():
    for flags, family, refused in (
        ("--openai-gelu --disable-bias-linear", "gpt", "--openai-gelu"),
        ("--position-embedding-type rope", "bert", "has learned positions regardless"),
    ):
        with pytest.raises(UserError, match=refused):
            read_flags(f"{TINY} {flags}".split(), family)


MUON = """--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.2
    --muon-coefficient-type simple"""
EXPERTS = "--num-experts 4 --disable-bias-linear --moe-aux-loss-coeff 0.01"
ISOLATED_DOCUMENTS = "--reset-position-ids --reset-attention-mask --eod-mask-loss"


@pytest.mark.parametrize(
    ("beside", "flag"),
    [
        (f"{MUON} --tensor-model-parallel-size 2", "--muon-tp-mode blockwise"),
        (f"{MUON} {EXPERTS} --expert-tensor-parallel-size 2", "--muon-tp-mode blockwise"),
        (EXPERTS, "--moe-router-load-balancing-type seq_aux_loss"),
        ("--bf16 --fp8-format hybrid", "--first-last-layers-bf16"),
        ("--bf16 --fp8-format hybrid", "--no-fp8-wgrad"),
        (ISOLATED_DOCUMENTS, "--no-create-attention-mask-in-dataloader"),
        ("", "--dataloader-type external"),
        ("", "--exit-signal SIGUSR1"),
        ("--override-opt_param-scheduler", "--use-checkpoint-opt-param-scheduler"),
    ],
)
def test_a_flag_that_changes_the_training_is_refused(beside, flag):
    config_of_flags(f"{TINY} {beside}")
    with pytest.raises(UserError, match=f"{flag}: "):
        config_of_flags(f"{TINY} {beside} {flag}")


def test_muon_is_taken_on_whole_matrices_and_says_how_it_differs():
    for layout in ("blockwise", "distributed --tensor-model-parallel-size 2"):
        config, report = read_flags(f"{TINY} {MUON} --muon-tp-mode {layout}".split(), "gpt")
        assert config.optimizer.name == "muon"
        assert "gate and value apart" in " ".join(report.remarks)


@pytest.mark.extra
def test_no_flag_of_megatron_lm_is_taken_for_another_or_hinted_to_a_refused_one():
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser())
    assert len(parser._option_string_actions) > 900
    for spelling in parser._option_string_actions:
        name = spelling.removeprefix("--")
        flags = TrackedFlags([])
        known = flags._table_name(name)
        assert known in (None, name, ALIASES.get(name))
        if known:  # so must its other spellings be
            others = parser._option_string_actions[spelling].option_strings
            assert all(flags._table_name(other.removeprefix("--")) for other in others), others
    for name in REFUSED:
        assert f"mean --{name}?" not in TrackedFlags([f"--{name}x"]).translation.refusals[0]
    for other_option in ("--mtp-num-layers", "--null-tokenizer-pad-id"):
        assert "mean" not in TrackedFlags([other_option, "1"]).translation.refusals[0]


@pytest.mark.extra
@pytest.mark.parametrize(
    ("refused", "replacement", "family"),
    [
        ("--iterations-to-skip 3", "train.skip_steps=3-4", "gpt"),
        ("--ckpt-step 3", "--pretrained-checkpoint old/iter_0000003", "gpt"),
        ("--openai-gelu", "model.activation=gelu_tanh", "gpt"),
        ("--position-embedding-type rope", "model.positions=rope", "bert"),
        ("--optimizer muon", MUON.replace("--optimizer muon", "") + " --optimizer muon", "gpt"),
    ],
)
def test_replacement_that_a_refusal_suggests_is_accepted(refused, replacement, family):
    named = replacement.split()[0].partition("=")[0]
    with pytest.raises(UserError, match=named):
        config_of_flags(f"{TINY} --disable-bias-linear {refused}", family)
    assert config_of_flags(
        f"{TINY} --disable-bias-linear {replacement}", family
    ) != config_of_flags(TINY, family)


@pytest.mark.extra
def test_a_job_exits_at_intervals_and_keeps_the_schedule_of_its_checkpoint():
    job = (
        f"{SMALL} --mock-data --tokenizer-type NullTokenizer --vocab-size 300 --eval-iters 1 "
        "--log-interval 1 --save run --load run --use-checkpoint-opt_param-scheduler"
    )
    first = f"{job} --train-iters 5 --lr-warmup-iters 1 --min-lr 1e-4 --exit-interval 2"
    main(["train", *first.split(), "--no-load-optim"], family="gpt")
    assert len(series(Path("run"), "lr")) == 2
    assert config_of_flags(first).train.stop_after == 4
    assert (
        config_of_flags(first).schedule
        == config_of_flags(f"{first} --save new --load new").schedule
    )
    with pytest.raises(UserError, match="--no-load-optim: run holds a checkpoint"):
        config_of_flags(f"{first} --no-load-optim")
    assert (
        config_of_flags(f"{first} --no-load-optim --finetune --save new").train.init_from == "run"
    )
    longer = f"{job} --train-iters 7 --lr 0.5 --lr-decay-style cosine --weight-decay 0.3"
    assert config_of_flags(longer).optimizer.weight_decay == 0.01
    main(["train", *longer.split()], family="gpt")
    rate = megatron_schedule(1e-3, 1e-4, 8, 40, "linear")
    assert series(Path("run"), "lr") == [rate(8 * step) for step in range(7)]


def test_one_error_names_all_that_is_refused():
    flags = "--squared-relu --rotary-percent 0.5 --adam 1 --fp16 false --seed x --swiglo"
    with pytest.raises(UserError) as error:
        config_of_flags(f"{TINY} {flags} --lr-decay-samples 5 --reset-attention-mask")
    for part in ("--squared-relu is not", "only 1.0", "could be --adam-beta1", "takes no value"):
        assert part in str(error.value)
    for part in ("got x", "mean --swiglu?", "--lr-decay-samples 5", "isolate_documents"):
        assert part in str(error.value)


def test_convert_writes_the_same_job_and_lists_what_it_ignored(capsys):
    main(["convert", "--family=gpt", *GPT3.split(), "--use-flash-attn", "--mask-prob", "0.2"])
    text = capsys.readouterr().out
    Path("native.yaml").write_text(text)
    assert read_config("native.yaml")[0] == config_of_flags(GPT3)
    assert "--use-flash-attn" in text and "--mask-prob" in text


def test_megatrons_checkpoint_is_neither_passed_over_nor_written_into(capsys):
    Path("old/iter_0000010").mkdir(parents=True)
    Path("old/latest_checkpointed_iteration.txt").write_text("10")
    for flags in ("--save old", "--save new", "--save old --finetune"):
        with pytest.raises(UserError, match="--load old --finetune --save NEW_FOLDER"):
            config_of_flags(f"{TINY} --load old {flags}")
    config, report = read_flags(f"{TINY} --load old --save new --finetune".split(), "gpt")
    assert config.train.init_from == "old" and "do not carry over" in " ".join(report.remarks)
    mock = "--mock-data --tokenizer-type NullTokenizer --vocab-size 300"
    with pytest.raises(SystemExit):
        main(["train", *f"{TINY} {mock} --save old".split()], family="gpt")
    assert "another run.dir" in capsys.readouterr().err
    assert not Path("old/checkpoints").exists()


def test_tokenizer_type_decides_whether_text_is_lower_cased(tmp_path):
    file = write_vocabulary(tmp_path).rename("vocab.json")
    for kind, lowercases in (("BertWordPieceCase", False), ("BertWordPieceLowerCase", True)):
        config = config_of_flags(f"{TINY} --tokenizer-type {kind} --vocab-file {file}", "bert")
        assert load_tokenizer(config.tokenizer.name).bert_normalization == (lowercases, lowercases)


def test_the_loss_can_leave_out_what_follows_the_end_token():
    null = "--tokenizer-type NullTokenizer --vocab-size 10 --null-tokenizer-eod-id 3"
    config = config_of_flags(f"{TINY} {null} --eod-mask-loss").resolve_defaults(10)
    family = GptFamily(config, load_tokenizer(config.tokenizer.name))
    tokens = np.array([5, 3, 7, 9, 3], np.int32)
    batch = family.collate_micro_batch([GptSample(tokens[:-1], tokens[1:], [4])], 4)
    assert batch.arrays["targets"].tolist() == [3, NO_TARGET, 9, 3]
    assert batch.counts == {"next_token": 3}


def test_the_example_with_mock_data_trains():
    flags = f"""{SMALL} --train-samples 16 --lr-decay-samples 12 --lr-warmup-samples 2 --swiglu
        --position-embedding-type rope --normalization RMSNorm --apply-layernorm-1p
        --disable-bias-linear --decoupled-lr 5e-3 --exit-duration-in-mins 235 --eval-iters 1
        --mock-data --tokenizer-type NullTokenizer --vocab-size 300 --split '99,1,0' --save run"""
    main(["train", *flags.split()], family="gpt")
    assert series(Path("run"), "loss")[0] == pytest.approx(np.log(384), abs=0.1)


@pytest.mark.extra
def test_a_gpt_trains_and_only_its_vocabulary_has_the_decoupled_rate(tmp_path):
    prefix = write_documents(tmp_path / "ids", uneven_documents(0))
    flags = (
        f"{SMALL} --train-iters 2 --tokenizer-type NullTokenizer --vocab-size 300 --eval-iters 1 "
        f"--data-path {prefix} --split 8,2 --untie-embeddings-and-output-weights --lr 0"
    )
    for run, rate in (("still", 0), ("moved", 0.01)):
        main(["train", *f"{flags} --decoupled-lr {rate} --save {run}".split()], family="gpt")
    still, moved = saved_tensors(Path("still")), saved_tensors(Path("moved"))
    weights = [key for key in still if "exp_avg" not in key and hasattr(still[key], "equal")]
    changed = {key for key in weights if not still[key].equal(moved[key])}
    assert len(weights) > 10 and len(changed) == 2
    assert all(key.endswith(("word_embeddings.weight", "output_layer.weight")) for key in changed)


def test_raw_text_is_refused_without_a_tokenizer(capsys):
    null = "--tokenizer-type NullTokenizer --vocab-size 300 --data-path demo:text"
    with pytest.raises(SystemExit):
        main(["train", *f"{TINY} {null}".split()], family="gpt")
    assert "unknown to the tokenizer" in capsys.readouterr().err


@pytest.mark.extra
def test_a_bert_trains_and_resumes(tmp_path):
    prefix = write_documents(tmp_path / "sentences", uneven_documents(0))
    flags = (
        f"{SMALL} --train-iters 4 --lr-decay-iters 3 --vocab-file {write_vocabulary(tmp_path)} "
        f"--data-path {prefix} --split 8,2 --eval-iters 1 --log-interval 1 --save run --load run"
    )
    main(["train", *flags.split(), "train.stop_after=2"], family="bert")
    main(["train", *flags.split()], family="bert")
    assert series(Path("run"), "lr") == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3, 0])


def test_the_manuals_table_is_current():
    tool = runpy.run_path(str(ROOT / "tools/flag_reference.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run tools/flag_reference.py"
