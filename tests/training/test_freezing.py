"""`train.only=embeddings` trains the embeddings alone, until a phase releases the rest."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import megalm
from megalm.config.parse import dump_config
from megalm.errors import UserError
from megalm.kernels.torch import TorchKernels
from megalm.training import prepare
from tests.helpers import (
    assert_same_bits,
    exhaustive,
    extra,
    saved_tensors,
    series,
    shared_run,
    train,
    write_config,
)
from tests.parallel import layouts
from tests.parallel.layouts import (
    GATED,
    PIPELINE,
    SEQUENCE,
    TENSOR,
    assert_same_losses,
    train_fused,
)
from tests.ranks import run_ranks

ONLY = "train.only=embeddings"
TWO_STAGES = ONLY, "phases=[{from_step: 3, train: {only: null}}]", "schedule.warmup_steps=1"
FROZEN_IN_THE_MIDDLE = (
    "phases=[{from_step: 3, train: {only: embeddings}}, {from_step: 5, train: {only: null}}]",
    "train.steps=6",
)
MODELS = layouts.MODELS | {
    "muon": (*layouts.MODELS["llama"], "optimizer.name=muon"),
    "experts": ("gpt", f"model={json.dumps(GATED)}", "model.layers=2", "optimizer.eps=1e-2"),
}
VOCABULARY = {"embedding.word_embeddings.weight", "output_layer.weight", "output_layer.bias"}


def model_arguments(directory, model):
    family, *settings = MODELS[model]
    return write_config(directory, family), *settings


def weights(run):
    tensors = saved_tensors(run)
    return {
        key.removeprefix("weights."): tensors[key] for key in tensors if key.startswith("weights.")
    }


@pytest.mark.parametrize("model", ["gpt", extra("bert"), extra("muon")])
def test_only_the_vocabulary_changes_and_as_if_the_rest_had_a_rate_of_zero(tmp_path, model):
    arguments = *model_arguments(tmp_path, model), "optimizer.clip=0", "schedule.kind=constant"
    initial = weights(train(*arguments, "optimizer.lr=0", f"run.dir={tmp_path / 'initial'}"))
    frozen = train(*arguments, ONLY, "optimizer.decay_all=true")
    changed = {key for key, x in weights(frozen).items() if not torch.equal(x, initial[key])}
    assert changed == VOCABULARY & initial.keys()

    if model != "bert":  # whose output bias follows `optimizer.lr`
        rates = "optimizer.lr=1e-30", "optimizer.embedding_lr=3e-3"
        standing = train(*arguments, *rates, f"run.dir={tmp_path / 'standing'}")
        assert series(frozen, "loss") == pytest.approx(series(standing, "loss"), abs=1e-6)
        assert series(frozen, "grad_norm")[0] < series(standing, "grad_norm")[0]


def test_released_weights_begin_with_adamws_first_update_and_a_warm_up_of_their_own(tmp_path):
    arguments = write_config(tmp_path, "gpt"), ONLY, "schedule={kind: constant, warmup_steps: 3}"
    arguments += ("phases=[{from_step: 5, train: {only: null}}]",)
    before = weights(train(*arguments, "train.stop_after=4"))
    after = saved_tensors(train(*arguments))

    key = "decoder.layers.1.mlp.linear_fc1.weight"
    expected = torch.nn.Parameter(before[key])
    expected.grad = after[f"exp_avg.{key}"] / (1 - 0.9)
    torch.optim.AdamW([expected], 3e-3 / 4, (0.9, 0.95), eps=1e-6, weight_decay=0.1).step()
    torch.testing.assert_close(after[f"weights.{key}"], expected.data, atol=1e-7, rtol=0)


@pytest.mark.parametrize("stop", [extra(1), extra(2), 3])
def test_a_two_stage_run_resumes_exactly(tmp_path, stop):
    file = write_config(tmp_path, "gpt")
    run = train(file, *TWO_STAGES, f"train.stop_after={stop}")
    train(run / "config.yaml", "train.stop_after=null")
    assert_same_bits(run, shared_run(file, *TWO_STAGES))


@pytest.mark.parametrize(
    ("model", "trainer", "ranks", "overrides"),
    [
        extra("gpt", train, 2, TWO_STAGES),
        extra("muon", train_fused, 2, FROZEN_IN_THE_MIDDLE),
        extra("bert", train, 4, (*TWO_STAGES, TENSOR, SEQUENCE, PIPELINE)),
        extra("gpt", train_fused, 4, (*TWO_STAGES, TENSOR, SEQUENCE, "parallel.fsdp=true")),
        extra("muon", train, 4, (*FROZEN_IN_THE_MIDDLE, "parallel.fsdp=2", "eval.every=2")),
        exhaustive("gpt", train_fused, 2, (*TWO_STAGES, TENSOR, "train.recompute=full")),
        exhaustive("llama", train, 4, (*TWO_STAGES, PIPELINE, "parallel.interleave=2")),
        exhaustive("gpt", train, 6, (*TWO_STAGES, "parallel.pipeline=3", "parallel.fsdp=true")),
        exhaustive("llama", train, 2, (*TWO_STAGES, "parallel.context=2")),
        exhaustive("experts", train, 4, (*TWO_STAGES, "parallel.expert=2")),
        exhaustive("experts", train, 4, (*TWO_STAGES, "parallel={expert: 2, fsdp: true}")),
    ],
)
def test_every_layout_gives_one_ranks_numbers(tmp_path, model, trainer, ranks, overrides):
    arguments = model_arguments(tmp_path, model)
    stages = [override for override in overrides if not override.startswith("parallel")]
    alone = train(*arguments, *stages, f"run.dir={tmp_path / 'alone'}")
    run, *_ = run_ranks(ranks, trainer, *arguments, *overrides)
    assert_same_losses(run, alone)
    torch.testing.assert_close(saved_tensors(run), saved_tensors(alone), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_fused", [False, extra(True)])
def test_a_frozen_step_skips_the_products_that_the_log_leaves_out(tmp_path, monkeypatch, is_fused):
    monkeypatch.setattr(prepare, "candidates", lambda *_: [[TorchKernels(fuses_layers=is_fused)]])
    stages = ONLY, "phases=[{from_step: 3, train: {only: null}}]"
    config = megalm.load_config(write_config(tmp_path, "gpt"), [*stages, "data.seq_length=32"])
    with megalm.open_run(config) as steps:
        next(steps)
        with FlopCounterMode(display=False) as frozen:
            next(steps)
        with FlopCounterMode(display=False) as released:
            next(steps)
    first, second, third = series(config.run_dir, "flops")
    logged_saving = (third - second) - (second - first)
    assert logged_saving > 0
    assert released.get_total_flops() - frozen.get_total_flops() == pytest.approx(logged_saving)


def test_a_phase_that_ends_it_survives_being_written_and_one_that_is_silent_keeps_it(tmp_path):
    phases = "[{from_step: 2, data: {seq_length: 16}}, {from_step: 3, train: {only: null}}]"
    overrides = ["train.only=Embeddings", f"phases={phases}"]
    config = megalm.load_config(write_config(tmp_path, "gpt"), overrides)
    (tmp_path / "dumped.yaml").write_text(dump_config(config))
    for candidate in (config, megalm.load_config(tmp_path / "dumped.yaml")):
        only = [phase.train.only for phase in candidate.phase_configs()]
        assert only == ["embeddings", "embeddings", None]


def test_a_blt_is_refused(tmp_path):
    with pytest.raises(UserError, match="a blt model has no word embeddings "):
        megalm.load_config(write_config(tmp_path, "blt"), [ONLY])
