"""`megalm preprocess` takes Megatron-LM's flags, and writes the files that Megatron-LM writes."""

import json
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megalm.data import demo
from megalm.data.cache import Cache
from megalm.data.tokenizers.load import fetch_tokenizer, load_tokenizer
from tests.data.readers.sample_files import jsonl, pair, preprocess, random_texts, save
from tests.helpers import (
    ROOT,
    SEP,
    SHARED,
    SPECIAL,
    extra,
    needs_shared,
    write_documents,
    write_vocabulary,
)

CLEAN = '{"text": "w5 w6"}\n{"text": ""}\n{"text": ["w8", "", "w9 w10 what"]}\n'
PLAIN = "--tokenizer-hf-no-include-special-tokens"


def run(directory, content, *flags, tokenizer=True):
    """Preprocess `content` with a small WordPiece, or without `tokenizer` as the flags say."""
    source = save(directory / "in.jsonl", content)
    vocabulary = write_vocabulary(directory)
    named = vocabulary if tokenizer else None
    return preprocess(source, directory / "out/a", *flags, tokenizer=named)


def read_ids(prefix):
    """Return the ids of each sequence, as Megatron's `IndexedDataset` reads them."""
    dataset = IndexedDataset(str(prefix))
    return [dataset[n].tolist() for n in range(len(dataset))]


def test_the_bytes_are_those_of_megatrons_builder(tmp_path, capsys):
    prefix = run(tmp_path, CLEAN, "--append-eod", PLAIN)
    documents = [[[5, 6, SEP]], [], [[8], [9, 10, 0, SEP]]]
    assert pair(prefix) == pair(write_documents(tmp_path / "expected", documents, np.uint16))
    assert capsys.readouterr().out.splitlines() == [
        f"{prefix}: 3 documents (1 empty), 3 sequences, 8 tokens",
        "  Tokens in a document: min 0, 5% 0, median 3, 95% 5, 99% 5, max 5",
        "  Unknown tokens: 1 (12.50%)",
        "  Duplicates: none",
        "  Very short: 3 documents (100.0%) have under 16 tokens",
        f"Warning: {tmp_path}/in.jsonl: 12% of the tokens are unknown to the tokenizer.",
    ]
    assert read_ids(run(tmp_path, CLEAN))[:2] == [[1, 5, 6, 2], [1, 2]]


def test_a_large_vocabulary_takes_int32(tmp_path):
    vocabulary = write_vocabulary(tmp_path, [*SPECIAL, *(f"w{n}" for n in range(5, 70_000))])
    source = save(tmp_path / "a.txt", "w69999 w5")
    prefix = preprocess(source, tmp_path / "a", PLAIN, tokenizer=vocabulary)
    assert pair(prefix) == pair(write_documents(tmp_path / "expected", [[[69_999, 5]]], np.int32))


def test_sentences_are_split_in_one_run_unless_they_are_already(tmp_path):
    content = jsonl(["W5 w6. W8!\n\nW9", ["W5. W6", "W8"]])
    run(tmp_path, content, "--split-sentences", "--lang", "Swedish", PLAIN)
    documents = [[[5, 6, 0], [8, 0], [9]], [[5, 0, 6], [8]]]
    expected = write_documents(tmp_path / "expected", documents, np.uint16)
    assert pair(tmp_path / "out/a_text_sentence") == pair(expected)
    flags = ("--split-sentences", "--keep-newlines")
    preprocess(save(tmp_path / "b.jsonl", jsonl(["One.\n\nTwo."])), tmp_path / "b", *flags)
    decode = load_tokenizer("bytes").decode
    assert list(map(decode, read_ids(tmp_path / "b_text_sentence"))) == ["One.\n\n", "Two."]


@pytest.mark.parametrize("flag", ["--lang=english", "--keep-newlines"])
def test_a_flag_for_sentences_is_noted_if_none_are_split(tmp_path, capsys, flag):
    run(tmp_path, CLEAN, flag)
    assert "no effect without --split-sentences" in capsys.readouterr().out
    run(tmp_path, CLEAN, flag, "--split-sentences")
    assert "no effect" not in capsys.readouterr().out


def test_several_keys_stay_in_step(tmp_path):
    rows = [{"a": "w5", "b": "w6"}, {"a": "w8", "b": None}, {"a": "w9", "b": "w10"}]
    content = "\n".join(map(json.dumps, rows))
    flags = ("--json-keys", "a", "b", PLAIN)
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, content, *flags)
    assert not (tmp_path / "out").exists()
    run(tmp_path, content, *flags, "--on-error=skip")
    assert [read_ids(tmp_path / f"out/a_{key}_document") for key in "ab"] == [
        [[5], [9]],
        [[6], [10]],
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer-type BertWordPieceLowerCase --vocab {} --dataset-impl mmap --workers 3",
        "--tokenizer-type bertwordpiecelowercase --vocab-file {} --chunk-size 25 --json-key text",
        "--tokenizer-type HuggingFaceTokenizer --tokenizer-model any/name --vocab-file {}",
        "--vocab-file {} --partitions 2 --workers 2 --keep-sequential-samples --log-interval 5",
        "--tokenizer-type HuggingFaceTokenizer --tokenizer-model {} --use-gigatoken --lang english",
    ],
)
def test_megatron_lms_command_lines_give_the_same_files(tmp_path, flags):
    expected = pair(run(tmp_path, CLEAN))
    given = flags.format(tmp_path / "vocab.txt").split()
    assert pair(run(tmp_path, CLEAN, *given, tokenizer=None)) == expected


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("\n", "", "holds no text"),
        ("[1]\n[2]", "--on-error=skip", "holds no text. The first bad record: "),
        (CLEAN, "--merge-file m.txt", "needs --vocab-file"),
        (CLEAN, "--find-optimal-num-workers", "--find-optimal-num-workers is not supported"),
        (CLEAN, "--trust-remote-code", "--trust-remote-code is not supported"),
        (CLEAN, "--tokenizer-type TikTokenizer", "TikTokenizer is not supported"),
        (CLEAN, "--dataset-impl lazy", "--dataset-impl"),
        (CLEAN, "--shard 0/2 --max-tokens 5", "not allowed with"),
        (CLEAN, "--max-tokens 1,5", "expected a whole number"),
        (CLEAN, "--encoding base64", "expected an encoding"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_files(tmp_path, capsys, content, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, content, *flags.split())
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_a_local_vocabulary_file_is_the_one_used(tmp_path):
    for kind, first in (("BertWordPieceLowerCase", 5), ("BertWordPieceCase", 0)):
        flags = ["--tokenizer-type", kind, "--vocab-file", tmp_path / "vocab.txt"]
        assert read_ids(run(tmp_path, jsonl(["W5 w6"]), *flags, tokenizer=None)) == [
            [1, first, 6, 2]
        ]


def test_a_wordpiece_types_vocabulary_is_refused_as_a_tokenizer_model(tmp_path, capsys):
    flags = ["--tokenizer-type=BertWordPieceCase", "--tokenizer-model", tmp_path / "vocab.txt"]
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, jsonl(["W5 w6"]), *flags, tokenizer=None)
    assert "takes its vocabulary in --vocab-file" in capsys.readouterr().err


def test_megatrons_gpt2_and_sentencepiece_types_give_the_librarys_ids(tmp_path):
    texts = demo.documents()[:40]
    backend = tokenizers.Tokenizer.from_str(load_tokenizer("demo:bpe").serialize().decode())
    vocabulary, merges = backend.model.save(str(tmp_path))
    flags = ["--tokenizer-type=GPT2BPETokenizer", "--vocab", vocabulary, "--merge-file", merges]
    found = read_ids(run(tmp_path, jsonl(texts), *flags, "--append-eod", tokenizer=None))
    assert found == [[*backend.encode(text).ids, 0] for text in texts]

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "sp", vocab_size=300, minloglevel=2
    )
    file = (tmp_path / "sp.model").rename(tmp_path / "sp.v3")
    flags = ["--tokenizer-type=GPTSentencePieceTokenizer", "--tokenizer-model", file]
    found = read_ids(run(tmp_path, jsonl(texts), *flags, "--append-eod", tokenizer=None))
    assert found == [
        [*ids, 2] for ids in sentencepiece.SentencePieceProcessor(str(file)).encode(texts)
    ]


@pytest.mark.extra
def test_neither_torch_nor_transformers_nor_the_hub_is_imported(tmp_path):
    load_tokenizer("demo:bpe").save(tmp_path)
    program = (
        "import sys; from megalm.cli import main; main(sys.argv[1:]); "
        "assert not {'torch', 'transformers', 'huggingface_hub', 'pyarrow'} & set(sys.modules)"
    )
    files = f"--input {save(tmp_path / 'a.jsonl', CLEAN)} --output-prefix {tmp_path}/a"
    flags = ["preprocess", *files.split(), "--split-sentences", "--tokenizer-model", tmp_path]
    assert b"3 documents" in subprocess.check_output([sys.executable, "-c", program, *flags])


@pytest.mark.extra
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


@pytest.mark.extra
@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "roberta-base",
        "google-bert/bert-base-uncased",
        extra("xlm-roberta-base"),
        "t5-small",
    ],
)
def test_hub_tokenizers_give_the_ids_that_megatron_gets_from_transformers(tmp_path, name):
    texts = ["", " a  b ", "a <mask> [MASK] <|endoftext|> </s> b", *random_texts(0, 100)]
    for corpus in ("swedish-pud", "tinyshakespeare"):
        lines = (SHARED / f"data/{corpus}.jsonl").read_bytes().splitlines()
        texts += [json.loads(line)["text"] for line in lines[:50]]
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    end = theirs.sep_token_id if theirs.eos_token_id is None else theirs.eos_token_id
    source = save(tmp_path / "a.jsonl", jsonl(texts))
    found = read_ids(preprocess(source, tmp_path / "a", "--append-eod", tokenizer=name))
    assert found == [[*ids, end] for ids in theirs(texts).input_ids if ids]
    if "uncased" in name:
        vocabulary = write_vocabulary(tmp_path, load_tokenizer(name).pieces)
        for flags in ([], ["--tokenizer-type=BertWordPieceLowerCase"]):
            flags += ["--vocab-file", vocabulary, "--append-eod"]
            assert read_ids(preprocess(source, tmp_path / "b", *flags, tokenizer=None)) == found


@pytest.mark.parametrize("tokenizer", ["bytes", "demo:bpe"])
def test_sentences_keep_the_spaces_that_the_tokenizer_needs(tmp_path, tokenizer):
    content = jsonl(["One is here. Two is.\n\nThree.", ["Four.", "Five."], "你好。再见。"])
    source = save(tmp_path / "a.jsonl", content)
    preprocess(source, tmp_path / "a", "--split-sentences", tokenizer=tokenizer)
    decode = fetch_tokenizer(tokenizer, Cache(tmp_path / "cache")).decode
    expected = ["One is here.", " Two is.", " Three.", "Four.", " Five.", "你好。", "再见。"]
    assert list(map(decode, read_ids(tmp_path / "a_text_sentence"))) == expected


def test_a_users_file_with_the_sidecars_name_is_kept(tmp_path):
    mine = save(tmp_path / "out/a_text_document.megalm.json", '{"mine": 1}')
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, CLEAN)
    assert mine.read_text() == '{"mine": 1}'
