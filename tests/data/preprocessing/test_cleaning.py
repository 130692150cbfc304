"""Duplicates and short documents are counted and removed as a plain Python set would do it."""

import json
import random
import tracemalloc
from collections import Counter
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megalm.cli import main
from megalm.data.indexed import bin_idx, blocks
from megalm.data.indexed import hashes as hashing
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.duplicates import HashedBlock
from megalm.data.indexed.statistics import DatasetStatistics
from megalm.data.preprocessing import batches, indexing, joining
from megalm.data.preprocessing.cleaning import Cleaner, Cleaning
from megalm.plan import source_sizes, text_sample
from tests.data.chat_templates import CHATML, chat, write_chat_tokenizer, write_records
from tests.helpers import write_config, write_documents, write_vocabulary

BANNER = "w5 w6 w8 w9 w10 w12. W13 w14 w16 w17 w18 w20 w21 w22 w24 w25 w26 w28."
# The flags of each kind of dataset, and a --min-tokens that removes some of its documents.
KINDS = {
    "bytes": (["--tokenizer-model=bytes"], 20),
    "sentences": (["--tokenizer-model=vocab.txt", "--split-sentences"], 8),
    "conversations": (["--tokenizer-model=chat"], 30),
}


def scraped_texts():
    rng = random.Random(0)
    distinct = [
        " ".join(f"w{4 * rng.randrange(2, 50)}" for _ in range(rng.randrange(25))) + ". W5 w6."
        for _ in range(60)
    ]
    texts = rng.choices(distinct, k=150) + [BANNER] * 30 + [""] * 4
    rng.shuffle(texts)
    return texts


TEXTS = scraped_texts()


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 700)
    monkeypatch.setattr(blocks, "_BLOCK_TOKENS", 300)
    monkeypatch.setattr(bin_idx, "BLOCK_VALUES", 50)
    write_vocabulary(tmp_path)
    write_records(Path("in.jsonl"), [{"text": text} for text in TEXTS])


def preprocess(name, *flags, kind="bytes"):
    main(["preprocess", "--input=in.jsonl", f"--output-prefix={name}", *KINDS[kind][0], *flags])
    return f"{name}_text_{'sentence' if kind == 'sentences' else 'document'}"


def documents_of(prefix):
    """Return each document as a tuple of its sequences, as Megatron reads them."""
    dataset = IndexedDataset(prefix)
    edges = dataset.document_indices.tolist()
    return [
        tuple(tuple(dataset[number].tolist()) for number in range(first, end))
        for first, end in pairwise(edges)
    ]


def tokens_in(document):
    return sum(map(len, document))


def files_of(prefix):
    return [Path(prefix + suffix).read_bytes() for suffix in (".bin", ".idx", ".megalm.json")]


def printed_json(capsys, *arguments):
    capsys.readouterr()
    main([*arguments, "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_copy_stays_whatever_the_workers_and_shards(kind, capsys):
    if kind == "conversations":
        write_chat_tokenizer(Path("chat"), CHATML)
        write_records(Path("in.jsonl"), [chat(text, "rain") for text in TEXTS])
    minimum = KINDS[kind][1]
    flags = "--dedup", f"--min-tokens={minimum}"
    dirty = preprocess("dirty", "--workers=1", kind=kind)
    long_enough = [document for document in documents_of(dirty) if tokens_in(document) >= minimum]
    expected = list(dict.fromkeys(long_enough))
    assert len(expected) < len(long_enough) < len(TEXTS)

    capsys.readouterr()
    clean = preprocess("clean", *flags, "--workers=1", kind=kind)
    assert documents_of(clean) == expected
    removed = f"{len(long_enough) - len(expected)} duplicates and {len(TEXTS) - len(long_enough)} "
    assert f"Removed: {removed}short" in capsys.readouterr().out
    assert files_of(preprocess("pool", *flags, "--workers=2", kind=kind)) == files_of(clean)

    for shard in range(3):
        preprocess("parts/a", *flags, f"--shard={shard}/3", "--workers=1", kind=kind)
    main(["data", "merge", "parts", "--to=shards"])
    main(["data", "merge", dirty, "--to=merged", *flags])
    assert files_of("shards")[:2] == files_of("merged")[:2] == files_of(clean)[:2]
    figures = [printed_json(capsys, "data", "info", name) for name in (clean, "shards", "merged")]
    for key in ("duplicates", "removed_duplicates", "removed_short", "removed_tokens"):
        assert len({info[key] for info in figures}) == 1


@pytest.mark.parametrize("has_sidecar", [True, False])
def test_the_figures_are_those_of_a_counter(capsys, has_sidecar):
    prefix = preprocess("dirty", "--workers=1")
    assert f"30 times: {BANNER[:60]!r}" in capsys.readouterr().out
    if not has_sidecar:
        Path(f"{prefix}.megalm.json").unlink()
    info = printed_json(capsys, "data", "info", prefix, "--tokenizer=bytes")
    counts = Counter(TEXTS)
    assert info["duplicates"] == len(TEXTS) - len(counts)
    assert info["duplicate_tokens"] == sum((n - 1) * (len(text) + 2) for text, n in counts.items())
    assert info["short_documents"] == sum(len(text) + 2 < 16 for text in TEXTS)
    assert info["most_repeated"] == [
        {"count": n, "document": TEXTS.index(text), "text": text[:60]}
        for text, n in counts.most_common(3)
    ]


def test_both_commands_name_the_documents_whose_copies_went(capsys):
    expected = [f"{n} times: {text[:60]!r}" for text, n in Counter(TEXTS).most_common(3)]
    dirty = preprocess("dirty", "--workers=1")
    for command in (
        lambda: preprocess("clean", "--dedup", "--workers=1"),
        lambda: main(["data", "merge", dirty, "--to=merged", "--dedup"]),
    ):
        capsys.readouterr()
        command()
        lines = capsys.readouterr().out.splitlines()
        assert [line.strip() for line in lines if " times: " in line] == expected


def test_check_and_plan_give_the_figures_of_data_info(tmp_path, capsys):
    prefix = preprocess("dirty", "--workers=1")
    lines = capsys.readouterr().out.splitlines()
    expected = [line for line in lines if line.startswith(("  Duplicates", "    ", "  Very short"))]
    assert len(expected) == 5
    config = str(write_config(tmp_path, "blt"))
    for source in (prefix, "in.jsonl"):
        plan = ["plan", "--family=gpt", "--tokenizer=bytes", "--flops=1e13", f"--data={source}"]
        for command in (
            ["check", "--config", config, f"data.blend={source}"],
            [*plan, f"--to={source}.yaml"],
        ):
            main(command)
            assert "\n".join(expected) in capsys.readouterr().out, command


def test_merged_shards_give_no_count_that_lacks_the_copies_within_them(capsys):
    for shard in range(3):
        preprocess("parts/a", "--dedup", f"--shard={shard}/3", "--workers=1")
    capsys.readouterr()
    main(["data", "merge", "parts", "--to=merged"])
    output = capsys.readouterr().out
    assert f"Removed: {len(TEXTS) - len(set(TEXTS))} duplicates" in output
    assert " times: " not in output


def checked_figures(capsys, config):
    summary = printed_json(capsys, "check", "--config", str(config), "data.blend=in.jsonl")
    return summary["sources"]["in.jsonl"]


def test_check_and_plan_read_raw_text_alike_beyond_its_beginning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(source_sizes, "_SURVEYED_CHARACTERS", 500)
    monkeypatch.setattr(text_sample, "_WINDOW_BYTES", 700)
    info = printed_json(capsys, "data", "info", preprocess("dirty", "--workers=1"))
    checked = checked_figures(capsys, write_config(tmp_path, "blt"))
    plan = ["plan", "--family=gpt", "--tokenizer=bytes", "--flops=1e13", "--data=in.jsonl"]
    assert printed_json(capsys, *plan, "--to=a.yaml")["sources"] == {"the raw text": checked}
    assert checked.pop("is_whole")
    assert checked == {key: info[key] for key in checked}


@pytest.mark.extra
@pytest.mark.parametrize("family", ["gpt", "bert", "blt"])
def test_check_has_the_whole_figures_once_a_run_has_indexed_the_text(
    tmp_path, monkeypatch, capsys, family
):
    monkeypatch.setattr(source_sizes, "_COMPARED_DOCUMENTS", 20)
    monkeypatch.setattr(text_sample, "_WINDOW_BYTES", 700)
    config = write_config(tmp_path, family)
    assert not checked_figures(capsys, config)["is_whole"]
    overrides = "data.blend=in.jsonl", "data.max_unknown=1", "train.steps=1"
    main(["train", "--config", str(config), *overrides])
    checked = checked_figures(capsys, config)
    assert checked["is_whole"]
    assert checked["duplicates"] == len(TEXTS) - len(set(TEXTS))
    write_records(Path("in.jsonl"), [{"text": text} for text in TEXTS[1:]])
    assert not checked_figures(capsys, config)["is_whole"]


def test_control_characters_of_a_repeated_document_are_escaped(tmp_path, capsys):
    write_records(Path("in.jsonl"), [{"text": "\x1b[2J\x9b\u202e\r hej"}] * 9)
    prefix = preprocess("dirty", "--workers=1")
    main(["data", "info", prefix])
    main(["data", "merge", prefix, "--to=merged", "--dedup"])
    main(["check", "--config", str(write_config(tmp_path, "blt")), "data.blend=in.jsonl"])
    output = capsys.readouterr().out
    assert output.count(r"9 times: '\x1b[2J\x9b\u202e\r hej'") == 4
    assert output.replace("\n", "").isprintable()


def test_max_tokens_counts_only_what_stays():
    whole = documents_of(preprocess("whole", "--dedup", "--workers=1"))
    limit = sum(map(tokens_in, whole[:40]))
    assert documents_of(preprocess("a", "--dedup", f"--max-tokens={limit}")) == whole[:40]


def test_megatrons_datasets_are_deduplicated_across_types_and_sentence_ends():
    write_documents("a", [[[5, 6], [7]], [[8]], [[5, 6, 7]]], np.uint16)
    write_documents("b", [[[8]], [[70_000]], [[5], [6, 7]]], np.int32)
    main(["data", "merge", "a", "b", "--to=merged", "--dedup"])
    assert documents_of("merged") == [((5, 6), (7,)), ((8,),), ((70_000,),)]


@pytest.mark.parametrize("flag", ["--dedup", "--min-tokens=2"])
def test_a_merge_without_sidecars_that_removes_documents_can_be_repeated(capsys, flag):
    write_documents("a", [[[5, 6], [7]], [[8]]])
    write_documents("b", [[[8]], [[9, 9]]])
    write_documents("c", [[[8]], [[9, 4]]])
    main(["data", "merge", "a", "b", "--to=merged"])
    for _ in range(2):
        main(["data", "merge", "a", "b", "--to=merged", flag])
    with pytest.raises(SystemExit):
        main(["data", "merge", "a", "c", "--to=merged", flag])
    assert "not overwritten" in capsys.readouterr().err
    short = [((8,),)] if flag == "--dedup" else []
    assert documents_of("merged") == [((5, 6), (7,)), *short, ((9, 9),)]


def test_a_long_document_is_hashed_in_parts_as_it_is_whole(monkeypatch):
    dirty = preprocess("dirty", "--workers=1")
    expected = files_of(preprocess("clean", "--dedup", "--workers=1"))[:2]
    monkeypatch.setattr(blocks, "_BLOCK_TOKENS", 60)
    monkeypatch.setattr(bin_idx, "_MAPPED_TOKENS", 60)
    monkeypatch.setattr(hashing, "_BLOCK_TOKENS", 7)
    main(["data", "merge", dirty, "--to=merged", "--dedup"])
    assert files_of("merged")[:2] == expected
    ids = np.arange(50) % 9
    (in_parts,) = hashing.hash_block(ids, np.array([0, 50]), [3])
    assert in_parts == hashing.hash_block(ids, np.array([0, 50, 50]), [3])[0]


def test_a_large_dataset_is_read_only_on_request(monkeypatch, capsys):
    monkeypatch.setattr("megalm.commands.data._MAX_UNASKED_TOKENS", 2)
    write_documents("a", [[[5, 6]], [[5, 6]]])
    assert printed_json(capsys, "data", "info", "a")["duplicates"] is None
    assert printed_json(capsys, "data", "info", "a", "--duplicates")["duplicates"] == 1


@pytest.mark.parametrize("module", [indexing, joining])
def test_an_interrupted_job_remembers_what_it_has_seen(monkeypatch, capsys, module):
    dirty = preprocess("dirty", "--workers=1")
    flags = "--dedup", "--min-tokens=20"

    def run(name):
        if module is indexing:
            return preprocess(name, *flags, "--workers=1")
        main(["data", "merge", dirty, f"--to={name}", *flags])
        return name

    expected = files_of(run("unbroken"))
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_SAVES", 0)
    save = BinIdxWriter.save
    calls = count(1)

    def save_or_die(writer, note):
        if next(calls) in (4, 9):  # after a batch was written, and before that is recorded
            raise MemoryError
        save(writer, note)

    monkeypatch.setattr(BinIdxWriter, "save", save_or_die)
    for _ in range(2):
        with pytest.raises((MemoryError, SystemExit)):
            run("broken")
    capsys.readouterr()
    assert files_of(run("broken")) == expected
    assert "Resuming after" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-tokens=9999"], "no document as long as --min-tokens"),
        (["--dedup", "--json-keys", "a", "b"], "once for each key"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, flags, message):
    with pytest.raises(SystemExit):
        preprocess("a", *flags)
    assert message in capsys.readouterr().err
    assert not list(Path().glob("a_*"))


@pytest.mark.parametrize("copies", [1, 2, 50])
def test_a_document_takes_under_32_bytes(monkeypatch, copies):
    monkeypatch.setattr(bin_idx, "BLOCK_VALUES", 4096)
    documents = 200_000
    distinct = np.random.default_rng(0).integers(0, 2**64, documents // copies, np.uint64)
    hashes = np.tile(distinct, copies)
    statistics = DatasetStatistics()
    with BinIdxWriter(Path("a"), np.uint16) as writer:
        tracemalloc.start()
        cleaner = Cleaner(Cleaning(dedup=True), writer, statistics)
        for block in np.split(hashes, 100):
            hashed = HashedBlock(block, np.ones(len(block), np.int64))
            cleaner.record(hashed, cleaner.judge(hashed), len(block))
        cleaner.finish()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert statistics.removed_duplicates == documents - len(distinct)
    assert statistics.removed_now.documents == documents - len(distinct)
    assert peak_bytes < 28 * documents
