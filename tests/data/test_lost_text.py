"""A source is refused if some of its text would be skipped, dropped or unknown to the tokenizer."""

import json
from contextlib import nullcontext

import pytest
import tokenizers

import megalm
from megalm.cli import main
from megalm.data.cache import Cache
from megalm.data.indexed.corpus import Corpus
from megalm.data.lost_text import check_unknown_tokens
from megalm.data.readers.input_files import list_files
from megalm.data.tokenizers import smiles
from megalm.data.tokenizers.load import load_tokenizer
from tests.helpers import train
from tests.training.config_edits import prepare_job, write_one_layer_config


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_one_layer_config(tmp_path)


def write_texts(file, texts):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


@pytest.mark.parametrize(
    ("name", "size", "is_read"),
    [
        ("part-1", 1, False),
        ("job.log", 60_000, True),
        ("main.py", 70_000, False),
        ("NOTICE", 5_000, True),
        ("notice-2020.jsonl.1", 70_000, False),
        ("SHA256SUMS", 70_000, True),
        ("possums", 1, False),
        ("text.bin", 70_000, True),
        ("text.bin", 200_000, False),
        ("plot.png", 200_000, True),
    ],
)
def test_a_folder_is_read_only_if_it_loses_no_text(tmp_path, name, size, is_read):
    data = write_texts(tmp_path / "a.jsonl", ["x" * 10_000])
    (tmp_path / name).write_text("x" * size)
    if is_read:
        assert [file.path for file in list_files([str(tmp_path)], "--input")] == [str(data)]
    else:
        with pytest.raises(megalm.UserError, match=f"such as .*{name}"):
            list_files([str(tmp_path)], "--input")


@pytest.mark.parametrize("key", ["data.blend", "data.validation"])
def test_text_with_many_unknown_tokens_is_refused(file, tmp_path, key):
    write_texts(tmp_path / "a.jsonl", [f"{'w8 ' * 7} w{8 + 4 * n} ?" for n in range(40)])
    with pytest.raises(megalm.UserError, match=rf"{key}: 10\.0% of the tokens of a\.jsonl"):
        prepare_job(file, f"{key}=a.jsonl")
    assert (
        prepare_job(file, f"{key}=a.jsonl", "data.max_unknown=0.1").config.data.max_unknown == 0.1
    )


def check_after_dedup(folder, texts, tokenizer):
    """Preprocess the texts, remove their duplicates in a merge, merge again, and check that."""
    text = write_texts(folder / "a.jsonl", texts)
    flags = f"--input={text}", f"--tokenizer={tokenizer}", "--workers=1"
    main(["preprocess", *flags, f"--output-prefix={folder}/a"])
    main(["data", "merge", f"{folder}/a_text_document", f"--to={folder}/b", "--dedup"])
    main(["data", "merge", f"{folder}/b", f"--to={folder}/c"])
    for name in "bc":
        corpus = Corpus(name, folder / name, Cache(folder / "cache"))
        check_unknown_tokens(corpus, load_tokenizer(tokenizer), None, "data.blend")


@pytest.mark.parametrize(
    ("texts", "lost"),
    [
        (["the [UNK] [UNK] [UNK] [UNK]"] * 2 + ["the " * 30 + "日"], None),
        (["the " * 30] + ["日"] * 20, None),
        (["the " * 30] * 20 + ["日 日 日 日"], r"1\d\.\d%"),
    ],
    ids=["spelt-out", "in-the-copies", "in-the-rest"],
)
def test_only_the_unknown_tokens_that_a_merge_keeps_count(tmp_path, texts, lost):
    with pytest.raises(megalm.UserError, match=lost) if lost else nullcontext():
        check_after_dedup(tmp_path, texts, "demo:wordpiece")


def test_dropped_characters_count_where_unknown_tokens_are_estimated(tmp_path):
    tokenizer = load_tokenizer("demo:wordpiece")
    check_after_dedup(tmp_path, ["the " * 99 + "日"] * 2, tokenizer.name)
    record = json.loads((tmp_path / "b.megalm.json").read_text())
    record["counts"]["unplaced_characters"] = 100
    (tmp_path / "b.megalm.json").write_text(json.dumps(record))
    corpus = Corpus("b", tmp_path / "b", Cache(tmp_path / "cache"))
    with pytest.raises(megalm.UserError, match=r"50\.\d% of the tokens"):
        check_unknown_tokens(corpus, tokenizer, None, "data.blend")


def test_text_with_many_unknown_tokens_gets_no_score(file, tmp_path, capsys):
    run = train(file, "train.steps=1")
    text = write_texts(tmp_path / "a.jsonl", ["w8 ? ?"])
    with pytest.raises(SystemExit):
        main(["eval", str(run), "--data", str(text)])
    assert "--data: 50.0% of the tokens" in capsys.readouterr().err


def test_a_molecule_that_would_lose_a_character_is_refused(file, tmp_path):
    (tmp_path / "atoms.txt").write_text("\n".join([*smiles.SPECIAL, "C", "S", "O"]))
    (tmp_path / "a.smi").write_text("".join(f"{'C' * n}O\n" for n in range(40)) + "CSiO\n")
    with pytest.raises(megalm.UserError, match=r"a\.smi has 1 character\(s\) that are in no"):
        prepare_job(file, "tokenizer.name=atoms.txt", "data.blend=a.smi")


@pytest.mark.parametrize("by_bytes", [False, True])
def test_the_characters_that_a_bpe_leaves_out_are_counted(file, tmp_path, by_bytes):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    backend.pre_tokenizer = splitters.ByteLevel() if by_bytes else splitters.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator(["the cat sat"], trainer)
    backend.save(str(tmp_path / "bpe.json"))
    assert load_tokenizer("bpe.json").count_dropped_characters(["the cat</s>", "the dog sät"]) == 4
    assert load_tokenizer("demo:bpe").count_dropped_characters(["the dog sät 日本"]) == 0
    write_texts(tmp_path / "a.jsonl", ["the dog"] * 40)
    with pytest.raises(megalm.UserError, match="unknown to the tokenizer"):
        prepare_job(file, "tokenizer.name=bpe.json", "data.blend=a.jsonl")
