"""A sample of a corpus gives its size, in which a repeated document counts once."""

import gzip
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from megalm.data.readers.record import ReadOptions
from megalm.data.tokenizers.load import load_tokenizer
from megalm.errors import UserError
from megalm.plan import text_sample
from megalm.plan.recipe import corpus
from megalm.plan.recipe.corpus import sample_corpus
from tests.helpers import write_documents

BANNER = "We use cookies. " * 12


def random_texts(count, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(rng.randint(20, 180)).hex() for _ in range(count)]


def shuffled(texts):
    return random.Random(1).sample(texts, len(texts))


def write_jsonl(file, texts, open_file=open):
    with open_file(file, "wt") as stream:
        stream.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return str(file)


def sampled_bytes(*sources):
    sample = sample_corpus(sources, ReadOptions(), skips_bad_records=False)
    return sample.size(load_tokenizer("bytes")).tokens, sample


def distinct_bytes(texts):
    return sum(map(len, set(texts)))


@pytest.fixture
def small_samples(monkeypatch):
    """Read about 400 kB of a corpus, so that one of some megabytes counts as large."""
    monkeypatch.setattr(corpus, "_SAMPLE_CHARACTERS", 400_000)
    monkeypatch.setattr(text_sample, "_HEAD_SHARE", 1 / 2)
    monkeypatch.setattr(
        text_sample, "_WINDOW_BYTES", 500
    )  # with few windows, the estimate is noisy


def test_a_folder_of_several_splits_gives_its_training_files(tmp_path):
    texts = random_texts(20)
    write_jsonl(tmp_path / "train.jsonl", texts)
    write_jsonl(tmp_path / "test.jsonl", random_texts(20, seed=1))
    _, sample = sampled_bytes(str(tmp_path))
    assert sorted(sample.texts) == sorted(texts)


def test_a_corpus_that_is_read_whole_has_the_size_of_a_set_of_its_documents(tmp_path):
    first = random_texts(900) * 2 + [BANNER] * 300
    second = first[:100] + random_texts(100, seed=1)
    sources = write_jsonl(tmp_path / "a.jsonl", first), write_jsonl(tmp_path / "b.jsonl", second)
    size, sample = sampled_bytes(*sources)
    assert size == distinct_bytes(first + second)
    assert sample.copy_share == pytest.approx(1 - size / sum(map(len, first + second)))


CORPORA = {
    "no copies": lambda: random_texts(30_000),
    "ten times over": lambda: random_texts(3_000) * 10,
    "three times, shuffled": lambda: shuffled(random_texts(10_000) * 3),
    "each copy next to the last": lambda: sorted(random_texts(15_000) * 2),
    "one banner": lambda: shuffled(random_texts(20_000) + [BANNER] * 10_000),
    "a few with many copies": lambda: shuffled(random_texts(27_000) + random_texts(100, 1) * 30),
}


@pytest.mark.parametrize("name", CORPORA)
def test_a_fifteenth_of_a_corpus_tells_its_size_without_copies(tmp_path, small_samples, name):
    texts = CORPORA[name]()
    size, sample = sampled_bytes(write_jsonl(tmp_path / "corpus.jsonl", texts))
    assert sample.share_read < 0.08
    assert size == pytest.approx(distinct_bytes(texts), rel=0.3)


@pytest.mark.parametrize("form", ["gzip", "parquet"])
def test_files_that_are_read_from_their_start_are_sampled_too(tmp_path, small_samples, form):
    parts = [random_texts(8_000, seed) for seed in range(4)]
    for number, texts in enumerate(parts):
        if form == "gzip":
            write_jsonl(tmp_path / f"{number}.jsonl.gz", texts, gzip.open)
        else:
            table = pyarrow.table({"text": texts})
            pyarrow.parquet.write_table(table, tmp_path / f"{number}.parquet")
    size, sample = sampled_bytes(str(tmp_path))
    assert sample.share_read < 0.2
    assert size == pytest.approx(sum(map(distinct_bytes, parts)), rel=0.1)


def test_an_indexed_dataset_counts_its_distinct_documents(tmp_path):
    documents = [list(range(start, start + 5 + start % 7)) for start in range(50)]
    prefix = write_documents(tmp_path / "indexed", [[ids] for ids in documents * 3])
    size, _ = sampled_bytes(str(prefix))
    assert size == pytest.approx(sum(map(len, documents)))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [(["CCO", "c1ccccc1Br", "[Na+].[Cl-]"], True), (["CO is a gas", "No", "COOL"], False)],
)
def test_molecules_are_told_from_text(tmp_path, texts, expected):
    _, sample = sampled_bytes(write_jsonl(tmp_path / "corpus.jsonl", texts))
    assert sample.is_molecules == expected


def test_a_corpus_without_text_is_refused(tmp_path):
    with pytest.raises(UserError, match="there is no text in"):
        sampled_bytes(write_jsonl(tmp_path / "corpus.jsonl", ["", " "]))
