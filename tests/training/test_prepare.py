"""Preparing a job: the checks and the datasets that come before any process group starts."""

import json
import subprocess
import sys

import pytest
import torch.distributed as dist

import megalm
from megalm import UserError
from megalm.cli import main
from megalm.config import Layout
from megalm.training.prepare import prepare
from tests.helpers import (
    PIECES,
    SEP,
    train,
    uneven_documents,
    write_config,
    write_documents,
    write_vocabulary,
)
from tests.ranks import run_ranks


def prepared(file, *overrides):
    config = megalm.load_config(file, overrides)
    return prepare(config, Layout.from_config(config, 1))


def write_jsonl(file, texts):
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


@pytest.fixture
def bad_inputs(tmp_path):
    """Fill a folder with sources and a vocabulary, each with one fault, and return it."""
    write_documents(tmp_path / "high", [[[5, 6], [203]]] * 9)
    write_documents(tmp_path / "negative", [[[5, 6], [-1]]] * 9)
    write_documents(tmp_path / "single", [[[5, 6]]] * 9)
    write_documents(tmp_path / "late", [[[5, n]] for n in range(7, 15)] + [[[5], [6]]])
    write_documents(tmp_path / "early", [[[5], [6]]] + [[[5, 6]]] * 8)
    for name, suffix, content in [
        ("cut", "bin", b"\0" * 4),
        ("junk", "idx", b"junk"),
        ("nil", "bin", b""),
    ]:
        write_documents(tmp_path / name, [[[5, 6], [7]]])
        (tmp_path / f"{name}.{suffix}").write_bytes(content)
    write_documents(tmp_path / "half", [[[5]]])
    (tmp_path / "half.idx").unlink()
    write_documents(tmp_path / "wiki_text_sentence", [[[5]]])
    write_jsonl(tmp_path / "molecules.jsonl", ["w5 w6"] * 9)
    (tmp_path / "other").mkdir()
    vocabulary = str(write_vocabulary(tmp_path / "other", [p for p in PIECES if p != "[MASK]"]))
    files = ["--input", f"{tmp_path}/molecules.jsonl", "--output-prefix", f"{tmp_path}/foreign"]
    main(["preprocess", *files, "--tokenizer-model", vocabulary])
    return tmp_path


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.blend=[source0, absent.jsonl]", "data.blend: there is no file absent.jsonl"),
        ("data.validation=absent", "data.validation: there is no file absent"),
        ("data.blend=wiki", "Did you mean wiki_text_sentence"),
        ("data.blend=half", "half.idx does not exist"),
        ("data.blend=none/*.csv", "no file matches none/"),
        ("data.blend=cut", "describes 12 bytes, and cut.bin has 4"),
        ("data.blend=junk", "not a readable indexed dataset"),
        ("data.blend=nil", "the .bin is empty"),
        ("data.blend=high", "high holds the token id 203, beyond the vocabulary of 203"),
        ("data.validation=negative", "negative holds the token id -1"),
        ("model.vocab_size=100", "has 203 token ids, beyond the vocabulary of 100"),
        ("data.blend=foreign_text_document", "was made with the tokenizer .*other/vocab.txt"),
        ("data.blend=[source0, single]", "two or more sentences, and single has none"),
        ("data.blend=molecules.jsonl", "two or more sentences, and molecules.jsonl has none"),
        ("data.blend=late", "in late, 100.0% of the tokens are in documents of one sentence"),
        ("data.blend=early", "No validation sample"),
        ("tokenizer.name=other/vocab.txt", "has no mask token, which BERT needs"),
        ("train.kernels=te", "Transformer Engine cannot be used: there is no CUDA device"),
        ("train.init_from=other", "other holds no megalm checkpoint"),
        ("run.dir=half.bin/run", "half.bin is a file, where a folder should be"),
        ("data.cache_dir=half.bin", "Point data.cache_dir at a writable folder"),
    ],
)
def test_bad_input_is_refused_before_any_process_group_starts(
    bad_inputs, monkeypatch, override, message
):
    monkeypatch.chdir(bad_inputs)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: pytest.fail("too late"))
    with pytest.raises(UserError, match=message):
        train(write_config(bad_inputs, "bert"), override)


def test_sources_without_weights_are_weighted_by_their_size(tmp_path):
    small, large = (write_documents(tmp_path / f"s{n}", [[[5] * 22]] * n) for n in (10, 30))
    job = prepared(
        write_config(tmp_path, "gpt"), f"data.blend=[{small}, {large}.idx]", "data.split=1"
    )
    assert job.datasets.train.describe(80) == [
        f"{small}: share 25.0%, 2.00 epochs over 10 samples each",
        f"{large}.idx: share 75.0%, 2.00 epochs over 30 samples each",
    ]
    assert job.datasets.validation is None


@pytest.mark.parametrize("order", ["file", "random"])
def test_held_out_documents_are_never_trained_on(tmp_path, order):
    source = write_documents(tmp_path / "numbered", [[[5 + d] * 30] for d in range(100)])
    job = prepared(write_config(tmp_path, "gpt"), f"data={{blend: {source}, split_order: {order}}}")
    train_, validation, test = (
        {token for draw in part.distinct_draws(None) for token in part.sample(*draw).ids} - {SEP}
        for part in (job.datasets.train, job.datasets.validation, job.datasets.test)
    )
    assert (len(train_), len(validation), len(test)) == (80, 15, 5)
    assert len(train_ | validation | test) == 100
    assert (validation == set(range(85, 100))) == (order == "file")


def test_a_validation_source_gives_the_splits_share_back_to_training(tmp_path):
    held_out = write_documents(tmp_path / "held_out", uneven_documents(7))
    job = prepared(write_config(tmp_path, "gpt"), f"data.validation={held_out}")
    assert [source["documents"] for source in job.datasets.identity] == [57, 57]
    assert [c.name for c in job.datasets.validation.components] == [str(held_out)]


def token_count(file, override):
    return prepared(file, override).datasets.identity[0]["tokens"]


@pytest.mark.extra
def test_raw_text_is_indexed_once_and_again_when_it_or_the_tokenizer_changes(tmp_path):
    file = write_config(tmp_path, "gpt")
    raw = write_jsonl(tmp_path / "a.jsonl", ["w5 w6"] * 20)
    file.write_text(file.read_text().replace("80,15,5", "100,0,0"))  # it has one distinct text

    def indexed():
        return {(f, f.stat().st_mtime_ns) for f in tmp_path.glob(".megalm-cache/*/text.bin")}

    assert run_ranks(3, token_count, file, f"data.blend={raw}") == [20 * 3] * 3
    first = indexed()
    assert token_count(file, f"data.blend={raw}") == 20 * 3
    assert len(first) == 1
    assert indexed() == first
    write_jsonl(raw, ["w5 w6 w57"] * 20)
    assert token_count(file, f"data.blend={raw}") == 20 * 4
    write_vocabulary(tmp_path, [piece for piece in PIECES if piece != "w57"])
    assert token_count(file, f"data.blend={raw}") == 20 * 5  # now w5 and ##7


def test_gpt_reads_a_list_of_sentences_with_their_spaces(tmp_path):
    raw = write_jsonl(tmp_path / "a.jsonl", [["The cat sat.", "The dog ran."]])
    settings = (f"data={{blend: 'demo:text', validation: {raw}}}", "tokenizer.name=demo:bpe")
    job = prepared(write_config(tmp_path, "gpt"), *settings)
    ids = job.datasets.validation.sample(0, 0).ids
    assert [ids.tolist()] == job.tokenizer.encode(["The cat sat. The dog ran."])


def test_a_damaged_cache_entry_is_named(tmp_path):
    file = write_config(tmp_path, "gpt")
    prepared(file)
    for array in tmp_path.glob(".megalm-cache/ids-*/array.npy"):
        array.write_bytes(b"")
    with pytest.raises(UserError, match=r"ids-\w+ is damaged"):
        prepared(file)


@pytest.mark.extra
def test_broken_or_foreign_libraries_are_hidden_from_megatron(tmp_path):
    """PyPI's `apex`, and a Transformer Engine built for another CUDA."""
    (tmp_path / "apex.py").touch()
    (tmp_path / "transformer_engine.py").write_text("raise OSError('libcublas.so.99')")
    program = """
import torch
from unittest.mock import patch
from megalm.runtime import libraries
with patch.object(torch.cuda, "is_available", lambda: "megatron" not in __import__("sys").modules):
    libraries.import_megatron()
from megatron.core.transformer import transformer_block
print(transformer_block.HAVE_APEX, transformer_block.HAVE_TE, libraries.unusable)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.startswith("False False")
    assert "OSError: libcublas.so.99" in output


def test_a_new_bert_run_refuses_a_source_that_it_would_mostly_skip(tmp_path):
    config = write_config(tmp_path, "bert")
    pair = [[5, 6], [7, 8]]
    single = [[5, 6, 7, 8]]
    source = write_documents(tmp_path / "lines", [pair, single, single, single] * 10)
    settings = f"data.blend={source}", "data.split=100,0,0"
    with pytest.raises(UserError, match=r"75.0% of the tokens .* model.sentence_order=false"):
        prepared(config, *settings)
    with pytest.raises(UserError, match=r"skip 75% of the tokens .* model.sentence_order=false"):
        prepared(config, *settings, "model.overflow=trim")
    whole = prepared(config, *settings, "model.sentence_order=false")
    assert len(whole.datasets.train.components[0].samples) == 40
