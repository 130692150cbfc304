"""A GPT is trained and scored on the assistant's tokens alone, as `transformers` would do it."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import megalm
from megalm.cli import main
from megalm.config import Layout
from megalm.nn import NO_TARGET
from megalm.training.prepare import prepare
from tests.data.chat_templates import (
    CHATML,
    INST,
    TAGGED,
    TURN_END,
    chat,
    random_chats,
    write_chat_tokenizer,
    write_records,
)
from tests.helpers import extra, series, train, write_config
from tests.parallel.layouts import assert_same_losses
from tests.plan.helpers import check_json

CHATS = random_chats(30)


def chat_settings(folder):
    """Return a config's file and overrides for a run on the conversations in `folder`."""
    tokenizer = write_chat_tokenizer(folder / "chat", CHATML)
    source = write_records(folder / "chats.jsonl", CHATS)
    data = f"data={{blend: {source}, seq_length: 96, split: '1,0,0'}}"
    return write_config(folder, "gpt"), f"tokenizer.name={tokenizer}", data, "model.layers=2"


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return chat_settings(tmp_path)


def datasets_of(file, *overrides):
    config = megalm.load_config(file, overrides)
    return prepare(config, Layout.from_config(config, 1)).datasets


def segments_of(mixture):
    """Return the ids and the targets of each attention segment in an epoch."""
    segments = []
    for component in mixture.components:
        for item in range(len(component.samples)):
            sample = component.samples.sample(item, 0, 0)
            edges = np.cumsum(sample.lengths)[:-1]
            pairs = zip(np.split(sample.ids, edges), np.split(sample.targets, edges), strict=True)
            segments += [(ids.tolist(), targets.tolist()) for ids, targets in pairs]
    return segments


def ids_and_labels(tokenizer, messages):
    """Label each answer up to its end-of-turn token, by rendering the messages before it."""
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    labels = [-100] * len(ids)
    for number in range(1, len(messages), 2):
        prompt = tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        if tokenizer.chat_template == TAGGED:  # it has no generation prompt
            start += len(tokenizer.encode("<h>assistant</h>\n\n", add_special_tokens=False))
        end = ids.index(tokenizer.eos_token_id, start) + 1
        labels[start:end] = ids[start:end]
    return ids, labels


def expected_segments(chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained("chat")
    pairs = (ids_and_labels(tokenizer, messages) for messages in chats)
    return [
        (ids, [max(label, NO_TARGET) for label in labels[1:]] + [NO_TARGET])
        for ids, labels in pairs
    ]


@pytest.mark.parametrize("setting", ["isolate_documents=true", "rows.training=documents"])
def test_each_conversation_is_one_segment_without_added_tokens(settings, setting):
    write_records(Path("chats.jsonl"), [*CHATS, chat("no answer"), {"text": "rain falls"}])
    *conversations, (text, targets) = segments_of(datasets_of(*settings, f"model.{setting}").train)
    assert conversations == expected_segments(CHATS)
    assert (text[0], text[-1], targets[:-1]) == (1, 0, text[1:])


@pytest.mark.parametrize("length", [2, 9, 16])
def test_a_long_conversation_has_each_answer_token_scored_once_with_context(settings, length):
    messages = chat("old " * 30, "rain " * 25, "on " * 20, "road", "the", "här")
    write_records(Path("chats.jsonl"), [messages])
    ((_, expected),) = expected_segments([messages])
    segments = segments_of(datasets_of(*settings, f"data.seq_length={length}").train)
    scored = [target for _, targets in segments for target in targets if target != NO_TARGET]
    assert scored == [target for target in expected if target != NO_TARGET]
    for ids, targets in segments:
        assert len(ids) == length
        assert length // 2 <= 1 + np.flatnonzero(np.array(targets) != NO_TARGET)[0]


def test_a_changed_template_is_not_served_from_the_cache(settings):
    for template in (CHATML, INST, CHATML):
        write_chat_tokenizer(Path("chat"), template)
        assert segments_of(datasets_of(*settings).train) == expected_segments(CHATS)


def test_a_copy_of_a_held_out_conversation_is_not_trained_on(settings):
    write_records(Path("held.jsonl"), CHATS[:4])
    datasets = datasets_of(*settings, "data.validation=held.jsonl")
    assert segments_of(datasets.validation) == expected_segments(CHATS[:4])
    assert segments_of(datasets.train) == expected_segments(CHATS[4:])


def test_the_bin_and_idx_alone_keep_the_masks(settings):
    write_chat_tokenizer(Path("chat"), INST)  # its conversations end with a special token
    main(["preprocess", "--input=chats.jsonl", "--tokenizer-model=chat", "--output-prefix=a"])
    settings = *settings, "data.blend=a_text_document"
    index = Path("a_text_document.idx")
    whole = index.read_bytes()
    index.write_bytes(whole[: whole.rindex(b"megalm")])
    with pytest.raises(megalm.UserError, match="has lost the mark of its conversations"):
        datasets_of(*settings)
    index.write_bytes(whole)
    Path("a_text_document.megalm.json").unlink()
    assert segments_of(datasets_of(*settings).train) == expected_segments(CHATS)


@pytest.mark.parametrize("family", ["bert", "blt", "gpt"])
def test_a_run_that_cannot_use_conversations_is_refused(settings, tmp_path, capsys, family):
    message = "has no chat template" if family == "gpt" else f"a {family} model cannot be scored"
    file = write_config(tmp_path, family)
    for command in (["check"], ["data", "prepare"]):
        with pytest.raises(SystemExit):
            main([*command, "--config", str(file), "data.blend=chats.jsonl"])
        assert message in capsys.readouterr().err


def test_check_counts_the_samples_of_whole_conversations(settings, capsys):
    main(["check", "--json", "--config", *map(str, settings)])
    (epochs,) = json.loads(capsys.readouterr().out)["epochs"].values()
    (source,) = datasets_of(*settings).train.components
    assert epochs == pytest.approx(5 * 12 / len(source.samples))


@pytest.mark.parametrize("has_text_too", [False, True])
def test_plan_counts_the_steps_of_whole_conversations(settings, capsys, has_text_too):
    sources = [str(write_records(Path("many.jsonl"), random_chats(400)))]
    if has_text_too:
        texts = (json.dumps({"text": f"{n} " + "one two " * 200}) for n in range(40))
        Path("text.jsonl").write_text("\n".join(texts))
        sources.append("text.jsonl")
    pins = "data.seq_length=96", "train.global_batch_size=4", "data.split=1,0,0"
    main(["plan", "--family=gpt", "--tokenizer=chat", "--flops=1e15", "--to=run.yaml",
          "--data", *sources, *pins])  # fmt: skip
    epochs, steps = re.search(
        r"(\d+) epochs, and about ([\d,]+)", Path("run.yaml").read_text()
    ).groups()
    samples = sum(len(source.samples) for source in datasets_of("run.yaml").train.components)
    assert int(steps.replace(",", "")) == pytest.approx(int(epochs) * samples / 4, rel=0.03)
    assert not check_json(capsys, "run.yaml")["steps_are_exact"]


def test_plan_counts_the_templates_tokens_and_needs_one(settings, capsys):
    plan = ["plan", "--family=gpt", "--data=chats.jsonl", "--flops=1e12", "--to=run.yaml"]
    with pytest.raises(SystemExit):
        main([*plan, "--tokenizer=bytes"])
    assert "has no chat template" in capsys.readouterr().err
    main([*plan, "--tokenizer=chat"])
    tokens = sum(len(ids) for ids, _ in expected_segments(CHATS))
    assert f"Data: about {tokens:,} tokens" in capsys.readouterr().out


@pytest.mark.extra
def test_a_changed_vocabulary_keeps_the_published_score_and_what_was_seen(settings):
    write_records(Path("held.jsonl"), random_chats(6, seed=1))
    first = train(*settings, "data.validation=held.jsonl", "train.steps=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained("chat")
    tokenizer.add_tokens(["old road"])
    tokenizer.save_pretrained("extended")
    write_records(Path("held.jsonl"), [*random_chats(6, seed=1), *CHATS[:5]])
    write_records(Path("new.jsonl"), random_chats(9, seed=2))
    changes = "tokenizer.name=extended", "data={blend: new.jsonl, validation: held.jsonl}"
    second = train(*settings, *changes, f"train={{init_from: {first}, steps: 1}}", "run.dir=second")
    expected = series(first, "eval_bits_per_byte")[-1:]
    assert series(second, "published_bits_per_byte") == pytest.approx(expected, rel=1e-5)


def assert_scored_as_by_transformers(name, chats, capsys, space=""):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total = 0
    count = 0
    for messages in chats:
        ids, labels = (torch.tensor([row]) for row in ids_and_labels(tokenizer, messages))
        targets = int((labels != -100).sum())
        with torch.no_grad():
            total += model(ids, labels=labels).loss.item() * targets
        count += targets
    answers = [space + message["content"] for messages in chats for message in messages[1::2]]
    answer_bytes = sum(len(answer.encode()) + 1 for answer in answers)

    write_records(Path("scored.jsonl"), chats)
    capsys.readouterr()
    main(["eval", name, "--data", "scored.jsonl", "--json", "data.seq_length=256"])
    figures = json.loads(capsys.readouterr().out)
    assert figures["targets"] == count
    assert figures["loss"] == pytest.approx(total / count, abs=1e-4)
    assert figures["bits_per_byte"] == pytest.approx(total / math.log(2) / answer_bytes, abs=1e-4)


@pytest.mark.parametrize(("template", "space"), [(CHATML, ""), extra(INST, " "), extra(TAGGED, "")])
def test_the_loss_is_that_of_transformers(settings, capsys, template, space):
    folder = write_chat_tokenizer(Path("chat"), template)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=384, num_attention_heads=4, initializer_range=0.3, **shape
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    assert_scored_as_by_transformers("chat", CHATS, capsys, space)


@pytest.mark.slow
def test_the_loss_of_smollm2_is_that_of_transformers(settings, capsys):
    assert_scored_as_by_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", CHATS[:4], capsys)


@pytest.mark.extra
def test_data_show_marks_the_answers(settings, capsys):
    write_records(Path("chats.jsonl"), [chat("rain", "old road")])
    run = train(*settings, "train.steps=1")
    capsys.readouterr()
    main(["data", "show", str(run), "--step", "1"])
    assert capsys.readouterr().out.splitlines()[2:5] == [
        r"          '<|im_start|>user\nrain<|im_end|>\n<|im_start|>assistant\n'",
        f"  scored  'old road{TURN_END}'",
        r"          '\n'",
    ]


@pytest.mark.extra
def test_data_show_does_not_take_short_samples_for_full_ones(settings, capsys):
    write_records(Path("chats.jsonl"), [chat("rain", "old road")])
    length = f"train={{steps: null, tokens: {2 * 12 * 96}, stop_after: 1}}"  # of two full steps
    main(["data", "show", str(train(*settings, length)), "--step", "5"])
    assert "Step 5 reads 12 samples" in capsys.readouterr().out


@pytest.mark.extra
def test_a_step_with_nothing_to_score_has_no_nan(settings):
    write_records(Path("chats.jsonl"), [chat("rain", "")])
    unscored_ends = f"data.end_token={TURN_END}", "model.rows.score_end=false"
    run = train(*settings, *unscored_ends, "train.steps=2")
    assert series(run, "loss") == series(run, "grad_norm") == [0, 0]


@pytest.fixture(scope="module")
def blended(tmp_path_factory):
    """Return the settings of a run on conversations and plain text, and that run on one rank."""
    folder = tmp_path_factory.mktemp("blended")
    texts = write_records(folder / "texts.jsonl", [m | {"role": None} for c in CHATS for m in c])
    data = f"data={{blend: [2, {folder}/chats.jsonl, 1, {texts}], split: '4,1,0', seq_length: 48}}"
    settings = *chat_settings(folder), data, "train.steps=3", "model.positions=rope"
    return settings, train(*settings)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(4, "tensor: 2, sequence: true, pipeline: 2"), (2, "context: 2"), (2, "fsdp: true")],
)
def test_each_layout_has_the_losses_of_one_rank(blended, tmp_path, ranks, layout):
    settings, one_rank = blended
    run = train(*settings, f"parallel={{{layout}}}", f"run.dir={tmp_path}", ranks=ranks)
    assert_same_losses(run, one_rank)
