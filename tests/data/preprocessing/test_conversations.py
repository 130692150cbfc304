"""Conversations are read from any format, and stored with the ids and masks of their template."""

import json
from itertools import groupby
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset
from transformers import AutoTokenizer

from megalm.cli import main
from megalm.data.cache import Cache
from megalm.data.indexed.corpus import Corpus
from megalm.data.readers import conversations
from megalm.data.tokenizers.load import load_tokenizer
from tests.data.chat_templates import (
    CHATML,
    INST,
    REWRITING,
    TAGGED,
    TURN_END,
    chat,
    random_chats,
    write_chat_tokenizer,
    write_records,
)
from tests.data.readers.sample_files import mds

PREFIX = "out_text_document"
CALL = {"name": "weather", "arguments": {"city": "Umeå"}}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def preprocess(file, template=CHATML, *flags, to="out"):
    write_chat_tokenizer(Path("chat"), template)
    names = ["--input", str(file), "--tokenizer-model", "chat", "--output-prefix", to]
    main(["preprocess", *names, "--append-eod", *flags])


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        preprocess(*arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


def stored(prefix=PREFIX):
    """Return each document's ids, and its loss mask or None."""
    corpus = Corpus("data", Path(prefix), Cache(Path("cache")))
    return [
        (
            corpus.read(*corpus.document_starts[n : n + 2]).tolist(),
            corpus.loss_mask(n).tolist() if corpus.is_conversation[n] else None,
        )
        for n in range(corpus.documents)
    ]


def answers(ids, mask):
    tokenizer = load_tokenizer("chat")
    runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    scored = [[token for token, _ in run] for is_scored, run in runs if is_scored]
    return list(map(tokenizer.decode_with_special_tokens, scored))


@pytest.mark.parametrize(("template", "space"), [(CHATML, ""), (INST, " "), (TAGGED, "")])
def test_ids_are_the_templates_and_only_answers_are_scored(template, space):
    # In the last ones, an answer is empty, repeats the question, or spells a header.
    chats = [*random_chats(20), chat("rain", ""), chat("assistant", "assistant", "on", "[/INST]")]
    preprocess(write_records(Path("a.jsonl"), chats), template)
    reference = AutoTokenizer.from_pretrained("chat")
    for messages, (ids, mask) in zip(chats, stored(), strict=True):
        assert ids == reference.apply_chat_template(messages)["input_ids"]
        assert answers(ids, mask) == [space + m["content"] + TURN_END for m in messages[1::2]]
        if template == TAGGED:
            expected = reference.apply_chat_template(messages, return_assistant_tokens_mask=True)
            assert mask == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            REWRITING,
            chat("a", "<think>b</think>c", "d", "<think>e</think>f"),
            [f"c{TURN_END}", f"<think>e</think>f{TURN_END}"],
        ),
        (REWRITING, chat("a", "b"), [f"<think></think>b{TURN_END}"]),
        (
            REWRITING,
            [
                *chat("a"),
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "content": "rain"},
            ],
            [json.dumps(CALL, ensure_ascii=False) + TURN_END],
        ),
        (
            TAGGED.replace(
                " + eos_token }}{% endgeneration %}", " }}{% endgeneration %}" + TURN_END
            ),
            chat("a", "b", "c", "d"),
            [f"b{TURN_END}", f"d{TURN_END}"],
        ),
        (
            "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n[END]\n' }}{% endfor %}",
            chat("a", "b", "c", "d"),
            ["b\n[END]", "d\n[END]"],
        ),
        (CHATML, chat("a"), []),
    ],
)
def test_answers_are_found_in_templates_of_other_forms(template, messages, expected):
    tools = [{"name": "weather"}]
    preprocess(write_records(Path("a.jsonl"), [{"messages": messages, "tools": tools}]), template)
    ((ids, mask),) = stored()
    reference = AutoTokenizer.from_pretrained("chat")
    assert ids == reference.apply_chat_template(messages, tools=tools)["input_ids"]
    assert answers(ids, mask) == expected


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("has_text", [False, True])
def test_each_format_gives_what_jsonl_does(name, has_text):
    calling = [*chat("a"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    records = [{"id": "x", "messages": item, "tools": None} for item in random_chats(5)]
    records.append({"id": "x", "messages": calling, "tools": '[{"name": "weather"}]'})
    if has_text:
        records = [record | {"text": None} for record in records] + [{"text": "rain falls"}]
    preprocess(write_records(Path("a.jsonl"), records), REWRITING, to="lines")
    table = pyarrow.Table.from_pylist(records)
    Path("a.json").write_text(json.dumps(records, indent=1))
    pyarrow.parquet.write_table(table, "a.parquet")
    pyarrow.feather.write_feather(table, "a.arrow")
    preprocess(name, REWRITING)
    assert stored() == stored("lines_text_document")
    assert [mask is None for _, mask in stored()] == [False] * 6 + [True] * has_text


def test_mds_gives_what_jsonl_does():
    chats = random_chats(5)
    preprocess(write_records(Path("a.jsonl"), chats), to="lines")
    Path("a.mds").write_bytes(mds(list(map(json.dumps, chats)), "json", column="messages"))
    preprocess("a.mds")
    assert stored() == stored("lines_text_document")


@pytest.mark.parametrize("key", ["text", "content"])
def test_a_record_with_both_stays_text_unless_the_key_says_otherwise(key, capsys):
    conversations._warn_of_unread_messages.cache_clear()
    file = write_records(Path("a.jsonl"), [{"messages": chat("a", "b"), key: "rain"}])
    preprocess(file)
    assert "--json-keys messages" in "".join(capsys.readouterr())
    assert stored() == [([1, *load_tokenizer("chat").encode(["rain"])[0], 0], None)]
    preprocess(file, CHATML, "--json-keys", "messages")
    assert answers(*stored("out_messages_document")[0]) == [f"b{TURN_END}"]
    assert 'no key "txet"' in refusal(capsys, file, CHATML, "--json-keys", "txet")


def test_a_refused_conversation_is_a_bad_record(capsys):
    good = chat("a", "b")
    bad = [good[::-1], [], [{"from": "human"}], [{"role": "user"}], chat("\ud800"), good[1:]]
    file = write_records(Path("a.jsonl"), [good, *bad, good])
    message = refusal(capsys, file, INST)
    assert "a.jsonl, line 2: the chat template refuses it: 'Roles must alternate'" in message
    preprocess(file, INST, "--on-error", "skip")
    rejects = Path(f"{PREFIX}.rejects.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in rejects] == [2, 3, 4, 5, 6, 7]
    assert len(stored()) == 2


@pytest.mark.parametrize(
    ("template", "flags", "message"),
    [
        (None, [], "has no chat template"),
        ("{% for %}", [], "is not valid Jinja"),
        ("{{ messages.append(1) }}", [], "unsafe"),
        (CHATML, ["--split-sentences"], "cannot be split into sentences"),
    ],
)
def test_conversations_that_cannot_be_rendered_are_an_error(capsys, template, flags, message):
    file = write_records(Path("a.jsonl"), random_chats(2))
    assert message in refusal(capsys, file, template, *flags)


def test_merged_shards_are_one_jobs_files_and_megatron_reads_them(capsys):
    records = [*random_chats(9), {"text": "rain"}, chat("a", "b")[::-1], *random_chats(9, seed=1)]
    file = write_records(Path("a.jsonl"), records)
    preprocess(file, INST, "--on-error", "skip")
    for shard in range(3):
        preprocess(file, INST, "--on-error", "skip", "--shard", f"{shard}/3", to="parts/a")
    main(["data", "merge", "parts", "--to", "merged"])
    for suffix in (".bin", ".idx", ".megalm.json", ".rejects.jsonl"):
        assert Path(f"merged{suffix}").read_bytes() == Path(PREFIX + suffix).read_bytes()
    assert len(IndexedDataset("merged").document_indices) == 19 + 1

    capsys.readouterr()
    main(["data", "info", "merged", "--json"])
    info = json.loads(capsys.readouterr().out)
    assert info["conversations"] == 18
    assert info["scored_tokens"] == sum(sum(mask) for _, mask in stored() if mask)

    preprocess(write_records(Path("b.jsonl"), random_chats(2)), CHATML, to="other")
    with pytest.raises(SystemExit):
        main(["data", "merge", "merged", "other_text_document", "--to", "both"])
    assert "different chat templates" in capsys.readouterr().err
