"""A run can be resumed with other settings, rewound, or made to skip some steps' data."""

import json

import pytest

from megalm import TrainingError, UserError
from megalm.checkpoint import checksums
from megalm.data.sampling.mixture import Mixture
from megalm.training.metrics import sinks
from tests.helpers import (
    PIECES,
    metrics,
    series,
    train,
    uneven_documents,
    write_config,
    write_documents,
    write_vocabulary,
)
from tests.integration.faults.jobs import (
    families,
    manifest,
    saved_steps,
)

FROZEN = ("optimizer.lr=0", "train.steps=9", "checkpoint={every: 2, keep: null}", "eval.batches=1")


@pytest.mark.extra
def test_changed_settings_are_logged_with_the_jump_in_the_learning_rate(tmp_path, capsys):
    file = write_config(tmp_path, "gpt")
    train(file)
    train(file, "train.steps=10", "train.micro_batch_size=6")
    logged = capsys.readouterr().out.partition("Resuming from")[2].splitlines()[1:4]
    assert logged == [
        "  train.steps was 5 and is now 10",
        "  train.micro_batch_size was 3 and is now 6",
        "  the learning rate jumps from 0.0003 to 0.00165",
    ]


@pytest.mark.extra
def test_other_data_or_model_settings_need_accept_changes(tmp_path):
    file = write_config(tmp_path, "gpt")
    run = train(file, "train.stop_after=2")
    changes = ("data.seq_length=19", "model.norm_eps=1e-3")
    for accepted, missing in (("data", "model"), ("model", "data")):
        with pytest.raises(UserError, match=f"train.accept_changes={missing}"):
            train(file, *changes, f"train.accept_changes={accepted}")
    with pytest.raises(UserError, match="does not fit this model"):
        train(file, "model.hidden_size=64", "train.accept_changes=model")
    train(file, *changes, "train.accept_changes=model,data", "train.stop_after=3")
    assert series(train(file, *changes), "samples") == [12, 24, 36, 48, 60]
    assert saved_steps(run) == [2, 3, 5]


@pytest.mark.extra
def test_an_aborted_run_goes_on_only_without_its_limit(tmp_path):
    file = write_config(tmp_path, "gpt")
    for _ in range(2):
        with pytest.raises(TrainingError, match=r"at step 2, above eval\.abort_above"):
            train(file, "eval={every: 2, abort_above: 0.1}")
    run = train(file, "eval={every: 2, abort_above: null}")
    assert saved_steps(run) == [2, 5]


@pytest.mark.extra
def test_the_vocabularys_multiple_may_change_if_its_size_does_not(tmp_path):
    """Megatron-LM's multiple follows the tensor-parallel size."""
    file = write_config(tmp_path, "gpt")
    train(file, "model.vocab_multiple=512", "train.stop_after=1")
    with pytest.raises(UserError, match=r"model\.vocab_size was 512 and is now 1024"):
        train(file, "model.vocab_multiple=1024")
    run = train(file, "model={vocab_multiple: 1024, vocab_size: 512}", "train.stop_after=2")
    assert saved_steps(run) == [1, 2]


@pytest.mark.extra
@pytest.mark.parametrize("family", families(quick="gpt"))
def test_a_run_rewinds_only_once_and_skips_the_named_steps_data(tmp_path, family):
    """The weights are frozen, so a loss shows which samples a step read."""
    file = write_config(tmp_path, family)
    run = train(file, *FROZEN)
    losses = series(run, "loss")
    with pytest.raises(UserError, match=r"train\.rewind_to=3"):
        train(file, *FROZEN, "train.skip_steps=4-5")
    back = (*FROZEN, "train.rewind_to=3", "train.skip_steps=[4, 5]")
    train(file, *back, "train.stop_after=3")
    aside = run / "set_aside/rewind_to_3_skip_4-5"
    assert len(list(aside.glob("step_*"))) == 4 and series(aside, "loss") == losses
    for stop in (5, 7):
        train(file, *back, f"train.stop_after={stop}")
    assert series(run, "loss") == losses[:3] + losses[5:]
    assert saved_steps(run) == [2, 3, 4, 5, 6, 7]
    assert list(run.glob("set_aside/rewind*")) == [aside]
    with pytest.raises(UserError, match="no checkpoint at or before step 1"):
        train(file, *FROZEN, "train.rewind_to=1")


@pytest.mark.extra
def test_resuming_at_step_a_million_reads_nothing_of_the_past(tmp_path, monkeypatch):
    file = write_config(tmp_path, "gpt")
    run = train(file, "train.steps=1")
    late = manifest(run, 1)
    late["progress"] |= {"step": 10**6, "updates": 10**6, "samples": 12 * 10**6}
    folder = (run / "checkpoints/step_00000001").rename(run / "checkpoints/step_01000000")
    (folder / "manifest.json").write_text(json.dumps(late))
    checksums.seal(folder)
    (run / "metrics.jsonl").write_text('{"step": 1}\n' * 1000 + '{"step": 1000009}\n')
    drawn = []
    parsed = []

    def recording_draw(mixture, index, real=Mixture.draw):
        drawn.append(index)
        return real(mixture, index)

    def recording_loads(text, real=json.loads, **keywords):
        parsed.append(text)
        return real(text, **keywords)

    monkeypatch.setattr(Mixture, "draw", recording_draw)
    monkeypatch.setattr(sinks.json, "loads", recording_loads)
    train(file, "train={steps: 2000000, stop_after: 1000001}")
    assert drawn == list(range(12 * 10**6, 12 * 10**6 + 12))
    # The last line that stays, and the first one, which says whether step 0 was scored.
    assert parsed.count(b'{"step": 1}\n') == 2
    assert [line["step"] for line in metrics(run)][-2:] == [1, 1_000_001]


@pytest.mark.extra
def test_data_of_the_same_size_and_another_vocabulary_are_noticed(tmp_path):
    file = write_config(tmp_path, "gpt")
    run = train(file, "train.stop_after=2")
    write_documents(tmp_path / "source0", uneven_documents(0)[::-1])
    with pytest.raises(UserError, match="accept_changes=data"):
        train(file)
    assert (run / "status").read_text() == "stopped\n"
    write_vocabulary(tmp_path, [*PIECES[:-1], "new"])
    train(file, "train.accept_changes=data,tokenizer", "data.split=100,0,0")
    assert '"new"' in (run / "checkpoints/step_00000005/tokenizer/tokenizer.json").read_text()


@pytest.mark.extra
def test_a_rewind_that_was_cut_short_is_completed(tmp_path):
    file = write_config(tmp_path, "gpt")
    run = train(file, *FROZEN)
    unfinished = run / "set_aside/rewind_to_4.unfinished"
    unfinished.mkdir(parents=True)
    (run / "checkpoints/step_00000006").rename(unfinished / "step_00000006")
    train(file, *FROZEN, "train={rewind_to: 4, stop_after: 5}")
    assert saved_steps(run) == [2, 4, 5]
    assert len(list(run.glob("set_aside/rewind_to_4/step_*"))) == 3
