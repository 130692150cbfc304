import json
import subprocess
import sys

import numpy as np
import pytest

from megalm.cli import main
from megalm.data import indexing
from tests.helpers import (
    ROOT,
    SEP,
    SHARED,
    needs_shared,
    write_documents,
    write_vocabulary,
)

CLEAN = '{"text": "w5 w6"}\n{"text": ""}\n{"text": ["w8", "w9 w10"]}\n'
PLAIN = "--tokenizer-hf-no-include-special-tokens"


def preprocess(directory, content, *flags):
    (directory / "in.jsonl").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    files = ["--input", f"{directory}/in.jsonl", "--output-prefix", f"{directory}/out/a"]
    main(["preprocess", *files, "--tokenizer-model", str(write_vocabulary(directory)), *flags])


def pair(prefix):
    return [prefix.with_name(f"{prefix.name}.{suffix}").read_bytes() for suffix in ("bin", "idx")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n  \n"),
        CLEAN.rstrip(),
        CLEAN.replace('"text"', '" Text"'),
    ],
)
def test_the_bytes_are_those_of_megatrons_builder(tmp_path, content, capsys):
    preprocess(tmp_path, content, "--append-eod", PLAIN)
    documents = [[[5, 6, SEP]], [], [[8], [9, 10, SEP]]]
    expected = write_documents(tmp_path / "expected", documents, np.uint16)
    assert pair(tmp_path / "out/a_text_document") == pair(expected)
    assert "3 documents (1 empty), 3 sequences, 7 tokens" in capsys.readouterr().out


def test_batches_do_not_show_in_the_output(tmp_path, monkeypatch):
    preprocess(tmp_path, CLEAN * 5)
    whole = pair(tmp_path / "out/a_text_document")
    monkeypatch.setattr(indexing, "_BATCH_CHARACTERS", 7)
    preprocess(tmp_path, CLEAN * 5)
    assert pair(tmp_path / "out/a_text_document") == whole


def test_sentences_are_split_in_one_run(tmp_path):
    preprocess(tmp_path, json.dumps({"text": "W5 w6. W8!\n\nW9"}), "--split-sentences", PLAIN)
    expected = write_documents(tmp_path / "expected", [[[5, 6, 0], [8, 0], [9]]], np.uint16)
    assert pair(tmp_path / "out/a_text_sentence") == pair(expected)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "w5', "expected one JSON object on each line"),
        (b'{"text": null}', '"text" must be text or a list of texts; got null'),
        (b'{"body": "w5"}', 'no key "text" among ["body"]'),
        (b'"w5"', "expected a JSON object"),
        (b'{"text": "\xe5"}', "it is not valid UTF-8"),
        (b'{"text": "\\ud800"}', "it is not valid UTF-8"),
    ],
)
def test_a_bad_line_is_named_and_leaves_no_output(tmp_path, capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        preprocess(tmp_path, b'{"text": "w5"}\n\n' + line + b"\n")
    assert f"in.jsonl, line 3: {cause}" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("\n", [], "holds no text"),
        (CLEAN, ["--vocab-file", "v.txt"], "HuggingFaceTokenizer does not use --vocab-file"),
        (CLEAN, ["--partitions", "2"], "unrecognized arguments: --partitions"),
    ],
)
def test_other_mistakes_are_named(tmp_path, capsys, content, flags, message):
    with pytest.raises(SystemExit, match="2"):
        preprocess(tmp_path, content, *flags)
    assert message in capsys.readouterr().err


def test_a_local_vocabulary_file_is_the_one_used(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "W5 w6"}')
    for kind, first in (("BertWordPieceLowerCase", 5), ("BertWordPieceCase", 0)):
        files = ["--input", f"{tmp_path}/in.jsonl", "--output-prefix", f"{tmp_path}/a"]
        vocabulary = ["--tokenizer-type", kind, "--vocab-file", str(write_vocabulary(tmp_path))]
        main(["preprocess", *files, *vocabulary])
        assert np.fromfile(tmp_path / "a_text_document.bin", np.uint16).tolist() == [1, first, 6, 2]


@needs_shared
@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        ("input", ["gpt2", "--append-eod"], "alice-gpt2_text_document"),
        ("input-sentences", ["google-bert/bert-base-cased", PLAIN], "alice-bert_text_sentence"),
    ],
)
def test_the_script_writes_what_megatron_lm_wrote(tmp_path, source, flags, expected):
    written = SHARED / "data/megatron-written"
    files = ["--input", written / f"{source}.jsonl", "--output-prefix", tmp_path / "a"]
    script = [sys.executable, ROOT / "tools/preprocess_data.py", "--workers", "1"]
    subprocess.run([*script, *files, "--tokenizer-model", *flags], check=True)
    assert pair(tmp_path / "a_text_document") == pair(written / expected)
