"""A preprocessing job loses no document, however it is divided, stopped or killed."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megalm import UserError
from megalm.cli import main
from megalm.data.cache import Cache
from megalm.data.indexed import bin_idx as pairs
from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.corpus import Corpus
from megalm.data.preprocessing import batches, document_encoder, indexing
from megalm.data.readers import ranges
from megalm.runtime.outputs import claim_name
from tests.data.readers.sample_files import jsonl, pair, preprocess, random_texts, save, table
from tests.helpers import SHARED, needs_shared, write_documents

TEXTS = random_texts(5, 90)
# Runs `megalm preprocess` with small batches and a save after each. Other code goes in the braces.
EAGER = """
import os, sys
from megalm.cli import main
from megalm.data.preprocessing import batches, indexing
from megalm.data.indexed import bin_idx_writer
batches._BATCH_CHARACTERS, indexing._SECONDS_BETWEEN_SAVES = 200, 0
{}
main(["preprocess", "--input=in", "--output-prefix=a", "--tokenizer-model=bytes", *sys.argv[1:]])
"""


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """A folder of three files, read in many byte ranges and batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 200)
    monkeypatch.setattr(indexing, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(pairs, "BLOCK_VALUES", 7)
    for n, compression in enumerate(("", ".gz", "")):
        save(tmp_path / f"in/{n}.jsonl", jsonl(TEXTS[30 * n : 30 * n + 30]), compression)
    return tmp_path / "in"


def expected(directory, texts=TEXTS):
    """Return the .bin and .idx that Megatron's builder writes for the texts, as bytes."""
    documents = [[[1, *(byte + 4 for byte in text.encode()), 2]] for text in texts]
    return pair(write_documents(directory / "expected", documents, np.uint16))


def spoil(file, line):
    """Insert a bad record after `line` lines of a JSONL file."""
    lines = file.read_bytes().split(b"\n")
    file.write_bytes(b"\n".join([*lines[:line], b'{"text": "\xe5', *lines[line:]]))


def refused(capsys, function, *arguments):
    """Check that the call exits with status 2, and return its error message."""
    with pytest.raises(SystemExit, match="2"):
        function(*arguments)
    return capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_output_does_not_depend_on_the_workers(tmp_path, corpus, workers):
    assert pair(preprocess(corpus, tmp_path / "a", "--workers", workers)) == expected(tmp_path)


def test_a_bad_record_stops_the_job_and_leaves_what_was_there(tmp_path, corpus, capsys):
    preprocess(corpus, tmp_path / "out/a")
    before = {file: file.read_bytes() for file in tmp_path.glob("out/*")}
    spoil(corpus / "2.jsonl", 20)
    error = refused(capsys, preprocess, corpus, tmp_path / "out/a")
    assert "2.jsonl, line 21: it is not valid UTF-8" in error and "--on-error skip" in error
    assert {file: file.read_bytes() for file in tmp_path.glob("out/*")} == before


def test_skipped_records_are_kept_and_counted(tmp_path, corpus, capsys, monkeypatch):
    monkeypatch.setattr(ranges, "_RANGE_BYTES", 300)
    for line in (0, 17, 32):
        spoil(corpus / "2.jsonl", line)
    prefix = preprocess(corpus, tmp_path / "a", "--on-error=skip")
    assert pair(prefix) == expected(tmp_path)
    assert "93 read, 90 written, 3 rejected" in capsys.readouterr().out
    file = tmp_path / "a_text_document.rejects.jsonl"
    rejects = [json.loads(line) for line in file.read_text().splitlines()]
    assert [reject["line"] for reject in rejects] == [1, 18, 33]
    assert rejects[0]["content"].encode(errors="surrogateescape") == b'{"text": "\xe5'
    (corpus / "2.jsonl").unlink()
    preprocess(corpus, tmp_path / "a")
    assert not file.exists()


@pytest.mark.parametrize("documents", [1, 37, 70])
def test_max_tokens_ends_with_the_document_that_reaches_it(tmp_path, corpus, documents):
    spoil(corpus / "2.jsonl", 10)
    tokens = sum(len(text.encode()) + 2 for text in TEXTS[:documents])
    for most in (tokens - 1, tokens):
        prefix = preprocess(corpus, tmp_path / "a", "--max-tokens", f"{most / 1000}k")
        assert pair(prefix) == expected(tmp_path, TEXTS[:documents])


@pytest.mark.extra
@pytest.mark.parametrize("count", [2, 11])
def test_merged_shards_are_one_runs_files(tmp_path, corpus, count, capsys):
    spoil(corpus / "0.jsonl", 25)
    flags = ("--input", save(tmp_path / "b.csv", table(TEXTS[:2])), "--on-error=skip")
    preprocess(corpus, tmp_path / "whole/a", *flags)
    for index in reversed(range(count)):
        if index == 0:
            merging = ["data", "merge", "parts", "--output-prefix", "merged/a_text_document"]
            assert "for I in [0]" in refused(capsys, main, merging)
        preprocess(corpus, tmp_path / "parts/a", *flags, "--shard", f"{index}/{count}")
    for inputs in (["parts"], ["--input", "parts/a_*"], sorted(map(str, tmp_path.glob("parts/*")))):
        main(["data", "merge", *inputs, "--output-prefix", "merged/a_text_document"])
        whole, merged = (
            {f.name: f.read_bytes() for f in tmp_path.glob(f"{d}/*")} for d in ("whole", "merged")
        )
        assert merged == whole and len(whole) == 4


@pytest.mark.extra
def test_merging_keeps_documents_and_refuses_other_tokenizers(tmp_path, corpus, capsys):
    first = [[[1, 2], [3]], [], [[4]]]
    second = [[], [[70_000], [6, 7]]]
    write_documents(tmp_path / "p2", first, np.uint16)
    write_documents(tmp_path / "p10", second, np.int32)
    main(["data", "merge", "p*", "--to", "both"])
    assert pair(tmp_path / "both") == pair(write_documents(tmp_path / "expected", first + second))
    a, b = (preprocess(corpus, tmp_path / t[-1], tokenizer=t) for t in ("bytes", "demo:bpe"))
    assert "whose vocabulary" in refused(capsys, main, ["data", "merge", f"{a}", f"{b}", "--to=c"])
    assert "one of the inputs" in refused(capsys, main, ["data", "merge", "p2", "p10", "--to=p2"])


@pytest.mark.extra
def test_merging_refuses_mixed_shards_and_a_missing_sidecar(tmp_path, corpus, capsys):
    for shard in ("0/2", "1/2", "0/3"):
        preprocess(corpus, tmp_path / "parts/a", "--shard", shard)
    assert "differ in their count" in refused(capsys, main, ["data", "merge", "parts", "--to=c"])
    write_documents(tmp_path / "stranger", [[[5]]], np.uint16)
    mixed = ["data", "merge", "parts/*-of-00002*", "stranger", "--to=c"]
    assert "List them apart in data.blend" in refused(capsys, main, mixed)
    assert not list(tmp_path.glob("c.*"))


@pytest.mark.parametrize(
    ("shared_flags", "flag"),
    [([], "--split-sentences"), (["--split-sentences"], "--keep-newlines")],
)
def test_merging_refuses_datasets_that_treat_sentences_differently(
    tmp_path, capsys, shared_flags, flag
):
    preprocess("in/0.jsonl", tmp_path / "parts/a", *shared_flags)
    preprocess("in/0.jsonl", tmp_path / "parts/b", *shared_flags, flag)
    error = refused(capsys, main, ["data", "merge", "parts", "--to=c"])
    assert f"only one was made with {flag}" in error
    assert not list(tmp_path.glob("c.*"))


def test_the_sentences_of_two_languages_are_merged(tmp_path):
    for language in ("en", "sv"):
        flags = "--split-sentences", f"--lang={language}"
        preprocess("in/0.jsonl", tmp_path / "parts" / language, *flags)
    main(["data", "merge", "parts", "--to=c"])
    parts = [BinIdxReader(tmp_path / f"parts/{name}_text_sentence") for name in ("en", "sv")]
    assert BinIdxReader(tmp_path / "c").sequences == sum(part.sequences for part in parts)


def snapshot(folder):
    """Return the content of every file below the folder."""
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_only_the_same_input_replaces_a_dataset(tmp_path, corpus, capsys):
    preprocess(corpus / "0.jsonl", tmp_path / "ours")
    copied = preprocess(corpus / "2.jsonl", tmp_path / "copied")
    write_documents(copied, [[[5]]])
    write_documents(tmp_path / "theirs_text_document", [[[5]]])
    save(tmp_path / "lone_text_document.bin", "mine")
    before = snapshot(tmp_path)
    for name in ("ours", "copied", "theirs", "lone"):
        assert "not overwritten" in refused(capsys, preprocess, "in/2.jsonl", tmp_path / name)
    assert snapshot(tmp_path) == before
    save(corpus / "0.jsonl", jsonl(["mended"]))
    notes = save(tmp_path / "ours_text_document.partial/notes.txt", "mine")
    assert pair(preprocess("in/0.jsonl", tmp_path / "ours")) == expected(tmp_path, ["mended"])
    assert list(notes.parent.iterdir()) == [notes]
    values = save(notes.with_name("values"), "mine")
    assert "did not write" in refused(capsys, preprocess, "in/0.jsonl", tmp_path / "ours")
    assert values.read_text() == "mine"


@pytest.mark.parametrize("has_sidecars", [True, False])
def test_only_the_same_merge_replaces_a_dataset(tmp_path, capsys, has_sidecars):
    a, b, c = (
        str(preprocess(save(tmp_path / f"{n}.txt", n), tmp_path / f"parts/{n}")) for n in "abc"
    )
    if not has_sidecars:
        for sidecar in tmp_path.glob("parts/*.json"):
            sidecar.unlink()
    for _ in range(2):
        main(["data", "merge", a, b, "--to=both"])
    before = snapshot(tmp_path)
    for arguments in ([a, c, "--to=both"], [a, b, "--to", c], ["parts", "--to", c]):
        assert "not overwritten" in refused(capsys, main, ["data", "merge", *arguments])
    assert snapshot(tmp_path) == before
    assert pair(tmp_path / "both") == expected(tmp_path, "ab")


def test_a_folders_held_out_dataset_is_not_merged_with_the_rest(tmp_path, capsys):
    (tmp_path / "parts").mkdir()
    for split in ("train", "valid"):
        write_documents(tmp_path / f"parts/{split}_text_document", [[[5]]])
    assert "valid_text_document" in refused(capsys, main, ["data", "merge", "parts", "--to=c"])


@pytest.mark.parametrize(
    ("edges", "cause"),
    [([0, 1, 1, 2], "from 0 to 2, and there are 3"), ([0, 2, 1, 3], "out of order")],
)
def test_a_document_index_must_cover_its_sequences(tmp_path, capsys, edges, cause):
    write_documents(tmp_path / "a", [[[5]], [[6]], [[7]]])
    index = tmp_path / "a.idx"
    index.write_bytes(index.read_bytes()[:-32] + np.array(edges, "<i8").tobytes())
    assert cause in refused(capsys, main, ["data", "merge", "a", "--to=c"])
    assert not list(tmp_path.glob("c.*"))


def run_job(change, *flags, **settings):
    """Run the code `change` and then `megalm preprocess` in a subprocess, and wait for it."""
    command = [sys.executable, "-c", EAGER.format(change), *flags]
    return subprocess.run(command, **{"capture_output": True, "text": True} | settings, timeout=60)


def killed_at(function, call):
    """Return code that kills its process at the `call`th call of the named function."""
    return (
        f"calls, original = [], {function}\n"
        "def dying(*arguments):\n"
        "    calls.append(1)\n"
        f"    return os.kill(os.getpid(), 9) if len(calls) == {call} else original(*arguments)\n"
        f"{function} = dying"
    )


@pytest.mark.extra
def test_a_killed_job_goes_on_where_it_was(tmp_path, corpus, capsys, monkeypatch):
    spoil(corpus / "0.jsonl", 3)
    flags = ("--on-error=skip", "--workers=2")
    for call in (4, 9):  # the pipes close only once the workers have gone too
        assert (
            run_job(killed_at("bin_idx_writer.BinIdxWriter.save", call), *flags).returncode
            == -signal.SIGKILL
        )
    assert not list(tmp_path.glob("*.idx")) + list(tmp_path.glob("*.bin"))
    seen = []
    encode = document_encoder.DocumentEncoder.__call__

    def record_and_encode(encoder, documents):
        seen.extend(documents)
        return encode(encoder, documents)

    monkeypatch.setattr(document_encoder.DocumentEncoder, "__call__", record_and_encode)
    assert pair(preprocess("in", tmp_path / "a", flags[0], "--workers=1")) == expected(tmp_path)
    assert 0 < len(seen) < 55 and seen == TEXTS[-len(seen) :]
    assert "91 read, 90 written, 1 rejected" in capsys.readouterr().out
    assert len((tmp_path / "a_text_document.rejects.jsonl").read_text().splitlines()) == 1
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.extra
@pytest.mark.parametrize(("file", "resumes"), [("0.jsonl", False), ("2.jsonl", True)])
def test_only_changes_to_what_was_read_start_the_job_anew(tmp_path, corpus, file, resumes, capsys):
    run_job(killed_at("bin_idx_writer.BinIdxWriter.save", 4))
    save(corpus / file, jsonl(["new"]))
    texts = [*TEXTS[:60], "new"] if resumes else ["new", *TEXTS[30:]]
    assert pair(preprocess("in", tmp_path / "a")) == expected(tmp_path, texts)
    assert ("Resuming" in capsys.readouterr().out) == resumes


@pytest.mark.extra
@pytest.mark.parametrize("rename", [1, 2, 3])
def test_a_kill_never_leaves_values_beside_another_runs_index(tmp_path, corpus, rename):
    prefix = preprocess(corpus, tmp_path / "a", "--max-tokens=99")
    dying = killed_at("bin_idx_writer.Path.replace", rename)
    assert run_job(f"indexing._SECONDS_BETWEEN_SAVES = 99\n{dying}").returncode == -signal.SIGKILL
    assert not (tmp_path / "a_text_document.idx").exists()
    preprocess(corpus, tmp_path / "a")
    assert pair(prefix) == expected(tmp_path)


def test_a_killed_worker_ends_the_job(tmp_path):
    dying = "from megalm.data.preprocessing import document_encoder\n"
    dying += "def die(_): os._exit(9)\ndocument_encoder._encode_in_worker = die"
    done = run_job(dying, "--workers=2")
    assert done.returncode == 2 and "process was killed" in done.stderr


@pytest.mark.extra
def test_a_full_disk_is_named(tmp_path):
    done = run_job("", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
    assert done.returncode == 2
    assert done.stderr.startswith(
        "megalm: error: Cannot write a_text_document.bin and .idx: File t"
    )
    assert not list(tmp_path.glob("a_*"))


def test_two_jobs_cannot_write_one_prefix(tmp_path):
    with claim_name(tmp_path / "a_text_document", "--to"):
        assert "Another job is writing" in run_job("").stderr


@pytest.mark.extra
def test_a_terminal_gets_a_bar_and_the_input_is_left_alone(corpus, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    corpus.chmod(0o555)
    ours, theirs = pty.openpty()
    run_job("", capture_output=False, stdout=theirs, check=True)
    corpus.chmod(0o755)
    assert "━" in os.read(ours, 1 << 16).decode(errors="replace")
    assert len(list(corpus.iterdir())) == 3


@pytest.mark.parametrize("seed", range(6))
def test_random_datasets_round_trip_with_megatrons_classes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype = (np.uint16, np.int32)[seed % 2]
    documents = [
        [rng.integers(60_000, size=rng.integers(1, 9)).tolist() for _ in range(rng.integers(4))]
        for _ in range(rng.integers(3, 40))
    ]
    with BinIdxWriter(tmp_path / "ours", dtype) as writer:
        for part in (documents[:2], [], documents[2:]):
            sequences = [sequence for document in part for sequence in document]
            writer.add_values(np.array([token for sequence in sequences for token in sequence]))
            writer.add_lengths(*(np.array([*map(len, x)], int) for x in (sequences, part)))
        writer.commit()
    assert pair(tmp_path / "ours") == pair(write_documents(tmp_path / "theirs", documents, dtype))
    reader = BinIdxReader(tmp_path / "theirs")
    flat = [[token for sequence in document for token in sequence] for document in documents]
    assert [reader.document(n, 99).tolist() for n in range(reader.documents)] == flat


def test_a_dataset_may_have_offsets_beyond_32_bits(tmp_path, capsys):
    """The file has a hole in place of its first 8 GiB."""
    with BinIdxWriter(tmp_path / "a", np.uint16) as writer:
        writer.add_lengths(np.array([*[2**30] * 4, 3]))
        writer.commit()
    with (tmp_path / "a.bin").open("wb") as values:
        values.seek(2**33)
        values.write(np.array([7, 8, 9], np.uint16).tobytes())
    theirs = IndexedDataset(str(tmp_path / "a"))
    corpus = Corpus("a", tmp_path / "a", Cache(tmp_path / "cache"))
    assert theirs[4].tolist() == corpus.read(*corpus.document_starts[4:]).tolist() == [7, 8, 9]
    main(["data", "info", "a", "--json"])
    info = json.loads(capsys.readouterr().out)
    assert (info["tokens"], info["samples"]["4"]) == (2**32 + 3, [7, 8, 9])
    os.truncate(tmp_path / "a.bin", 2**33)
    with pytest.raises(UserError, match="cut short"):
        BinIdxReader(tmp_path / "a")


def test_info_shows_counts_lengths_and_text_as_text(tmp_path, capsys):
    prefix = preprocess(
        save(tmp_path / "a.jsonl", jsonl(["ab", "\x1b[2J\nx", "c"])), tmp_path / "a"
    )
    capsys.readouterr()
    main(["data", "info", f"{prefix}.bin"])
    out = capsys.readouterr().out
    assert "3 documents, 3 sequences, 15 tokens" in out and "min 3, 5% 3, median 4" in out
    assert r"Document 1: '\x1b[2J\nx'" in out


@pytest.mark.extra
@needs_shared
def test_info_reads_megatron_lms_files(capsys):
    prefix = SHARED / "data/megatron-written/alice-bert_text_sentence"
    main(["data", "info", str(prefix), "--tokenizer", "google-bert/bert-base-cased"])
    out = capsys.readouterr().out
    assert "8 documents, 18 sequences, 809 tokens" in out and "Alice was beginning" in out
