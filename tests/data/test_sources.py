"""Raw sources in `data.blend`, their cache, and `megalm data prepare`."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import fsspec
import numpy as np
import pytest

import megalm
from megalm.cli import main
from megalm.data import demo, lost_text, sources
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.preprocessing import indexing
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.tokenizers import load as tokenizer_files
from megalm.data.tokenizers.load import load_tokenizer
from tests.data.readers.sample_files import FORMS, jsonl, preprocess, save, table
from tests.helpers import (
    ROOT,
    SPECIAL,
    series,
    train,
    write_config,
    write_documents,
    write_vocabulary,
)

TINY = ROOT / "examples/configs/gpt-tiny.yaml"
SHORT = ("train.steps=2", "model.layers=1", "eval.batches=1")
TEXTS = [f"{text} Café." for text in demo.documents()[:30]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_corpus(name, tokenizer="demo:bpe"):
    config = megalm.load_config(TINY)
    return sources.open_source(
        name, "data.blend", config, load_tokenizer(tokenizer), IndexOptions()
    )


@pytest.mark.extra
def test_the_same_text_in_other_formats_gives_the_same_losses(tmp_path, capsys):
    save(tmp_path / "clean.jsonl", jsonl(TEXTS))
    expected = series(train(TINY, *SHORT, "data.blend=clean.jsonl"), "loss")
    for n in range(3):
        save(tmp_path / f"set/{n}.parquet", FORMS["a.parquet"](TEXTS[10 * n : 10 * n + 10]))
    western = (table(TEXTS, ";", ("Body text", "id")) + '"open').encode("utf-16")
    save(tmp_path / "a.csv", western, ".xz")
    for n, data in enumerate(
        ["blend: set", "blend: 'set/*.parquet'", "blend: a.csv.xz, encoding: UTF16, on_error: skip"]
    ):
        assert series(train(TINY, *SHORT, f"data={{{data}}}", f"run.dir={n}"), "loss") == expected
    assert "a.csv.xz: 1 bad record(s) skipped" in capsys.readouterr().out


def test_source_is_indexed_again_if_its_folder_or_the_tokenizer_changes(tmp_path):
    save(tmp_path / "set/a.txt", "Word\n")
    vocabulary = str(write_vocabulary(tmp_path, [*SPECIAL, "word"]))
    assert open_corpus("set", vocabulary).read(0, 1).tolist() == [5]
    save(tmp_path / "set/b.txt", "word\n")
    assert open_corpus("set", vocabulary).documents == 2
    write_vocabulary(tmp_path, [*SPECIAL, "word", "Word"])
    assert open_corpus("set", vocabulary).read(0, 2).tolist() == [6, 5]


def test_an_entry_of_older_reading_rules_is_not_reused(tmp_path, monkeypatch):
    save(tmp_path / "a.jsonl", jsonl(TEXTS))
    present = open_corpus("a.jsonl", "bytes").prefix
    monkeypatch.setattr(indexing, "_RULES_VERSION", 1)
    assert open_corpus("a.jsonl", "bytes").prefix != present


def test_only_one_of_many_jobs_indexes_a_source(tmp_path, capsys, monkeypatch):
    save(tmp_path / "a.jsonl", jsonl(TEXTS))
    write_index = Mock(wraps=sources.write_index)
    monkeypatch.setattr(sources, "write_index", write_index)
    with ThreadPoolExecutor(6) as pool:
        corpora = list(pool.map(open_corpus, ["a.jsonl"] * 6, ["bytes"] * 6))
    assert len(write_index.call_args_list) == 1
    assert {corpus.documents for corpus in corpora} == {30}


@pytest.mark.extra
def test_ranks_need_not_share_a_cache(tmp_path):
    file = write_config(tmp_path, "bert")
    text = save(tmp_path / "a.jsonl", jsonl([f"w6 w9 w8 w5. W8 w6 w{n}." for n in range(10, 90)]))
    blend = f"data.blend={text}", "data.max_unknown=0.3"  # it has no piece for a full stop
    apart = train(file, *blend, f"data.cache_dir={tmp_path}/node$RANK", ranks=2)
    alone = train(file, *blend, f"run.dir={tmp_path}/alone")
    assert series(apart, "loss") == pytest.approx(series(alone, "loss"), abs=1e-4)
    assert all(list(tmp_path.glob(f"node{rank}/text-*/text.idx")) for rank in range(2))


@pytest.mark.extra
def test_a_prepared_run_builds_nothing_and_needs_no_network(tmp_path, monkeypatch, capsys):
    hub = tmp_path / "hub"
    hub.mkdir()
    load_tokenizer("demo:wordpiece").save(hub)
    monkeypatch.setattr(tokenizer_files, "_from_hub", lambda *_: hub)
    remote = fsspec.filesystem("memory")
    remote.pipe_file("/prepared/a.jsonl", jsonl(TEXTS).encode())
    config = ROOT / "examples/configs/bert-tiny.yaml"
    settings = (*SHORT, "tokenizer.name=some/name", "data.blend=memory://prepared/*.jsonl")
    for_gpus = ("train.kernels=te", "parallel.tensor=2")
    main(["data", "prepare", "--config", str(config), *settings, *for_gpus])
    assert "samples each" in capsys.readouterr().out
    assert os.listdir("runs") == [".megalm-cache"]  # noqa: PTH208
    cached = set(tmp_path.glob("runs/.megalm-cache/*"))
    shutil.rmtree(hub)
    remote.rm("/prepared", recursive=True)
    assert series(train(config, *settings), "eval_loss")
    assert set(tmp_path.glob("runs/.megalm-cache/*")) == cached
    assert "Using its copy in the cache" in capsys.readouterr().out


def test_a_remote_source_that_changed_is_indexed_again():
    for texts in (["ab"], ["cd", "e"], ["f", "gh"]):
        fsspec.filesystem("memory").pipe_file("/changing.jsonl", jsonl(texts).encode())
        assert open_corpus("memory://changing.jsonl", "bytes").read(1, 2)[0] == ord(texts[0][0]) + 4


@pytest.mark.parametrize(("steps", "warns"), [(2, True), (10_000, False)])
def test_indexing_far_more_than_the_run_reads_warns(tmp_path, capsys, steps, warns):
    save(tmp_path / "big.jsonl", jsonl(TEXTS * 60), ".gz")
    settings = [f"train={{steps: {steps}, global_batch_size: 10}}", "data.seq_length=50"]
    settings += ["data={blend: big.jsonl.gz, split: 100}", "tokenizer.name=bytes"]
    main(["data", "prepare", "--config", str(TINY), *settings])
    out = capsys.readouterr().out
    assert ("at most 1,000 of them" in out and "--max-tokens 1100" in out) == warns
    assert ("Warning" in out) == warns


def test_the_same_vocabulary_in_another_letter_case_is_another_tokenizer(tmp_path):
    vocabulary = write_vocabulary(tmp_path, [*SPECIAL, "the", "quick"])
    flags = ("--tokenizer-type=BertWordPieceCase", "--vocab-file", vocabulary)
    prefix = preprocess(save(tmp_path / "a.txt", "the"), tmp_path / "a", *flags, tokenizer=None)
    with pytest.raises(megalm.UserError, match=r"to tokenize differently.*tokenizer\.name"):
        open_corpus(str(prefix), str(vocabulary))


def test_checksum_does_not_depend_on_the_stored_type(tmp_path):
    stored = {"a": (6, np.uint16), "b": (6, np.int64), "c": (7, np.uint16)}
    for name, (token, dtype) in stored.items():
        write_documents(tmp_path / name, [[[5, token]]], dtype)
    assert open_corpus("a").checksum() == open_corpus("b").checksum() != open_corpus("c").checksum()


def test_sidecar_is_ignored_once_its_dataset_is_replaced(tmp_path):
    save(tmp_path / "a.jsonl", jsonl(TEXTS))
    ours = preprocess("a.jsonl", tmp_path / "ours", tokenizer="demo:bpe")
    theirs = preprocess("a.jsonl", tmp_path / "theirs")
    for suffix in (".bin", ".idx"):
        shutil.copy(f"{theirs}{suffix}", f"{ours}{suffix}")
    assert Sidecar.read(theirs) and not Sidecar.read(ours)
    with pytest.raises(megalm.UserError, match="was not made with the tokenizer"):
        train(TINY, *SHORT, f"data.blend={ours}")


def test_only_a_resumed_run_trains_on_unknown_tokens(tmp_path, monkeypatch):
    save(tmp_path / "a.jsonl", jsonl(["word 日 本 語 " * n for n in range(40, 70)]))
    vocabulary = write_vocabulary(tmp_path, [*SPECIAL, "word"])
    bare = preprocess("a.jsonl", tmp_path / "bare", tokenizer=vocabulary)
    Sidecar.path(bare).unlink()
    settings = *SHORT, f"tokenizer.name={vocabulary}"
    for name in (bare, "a.jsonl"):
        with pytest.raises(megalm.UserError, match=r"7\d\.\d% of the tokens of \S+ are unknown"):
            train(TINY, *settings, f"data.blend={name}")
    with monkeypatch.context() as patch:
        patch.setattr(lost_text, "_DEFAULT_MAX_UNKNOWN", 1)
        train(TINY, *settings, "data.blend=a.jsonl")
    assert len(series(train(TINY, *settings, "data.blend=a.jsonl", "train.steps=3"), "loss")) > 1
