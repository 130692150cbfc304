"""`megalm embed` against `transformers`' own mean pooling."""

import datetime
import json
import re
import resource
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file

from megalm.downstream import batches, examples
from tests.downstream.helpers import (
    LENGTH,
    TEXTS,
    embedded,
    mean_pooled,
    run,
    write_records,
    write_table,
)
from tests.export.helpers import export, refusal
from tests.helpers import extra, train, write_config


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "llama"])
def test_vectors_are_the_mean_pooled_states_in_input_order(
    tmp_path, capsys, monkeypatch, model_of, kind
):
    monkeypatch.setattr(examples, "_CHUNK_RECORDS", 8)
    texts = [*TEXTS[:9], "boat " * 700, "the aspirin", *TEXTS[9:], "river " * 30]
    file = write_table(tmp_path / "a.csv", id=range(len(texts)), text=texts)
    vectors, log = embedded(capsys, model_of(kind), file, "--batch-size=3")
    length = LENGTH - 2 * (kind == "roberta")
    expected = mean_pooled(model_of(kind), texts, max_length=length)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert f"2 record(s) were truncated to {length} tokens. The first: {file}, line 11" in log
    if kind in ("bert", "modernbert"):
        assert re.search(r"1 record\(s\) have unknown tokens.*a.csv, line 12", log)
    else:
        assert "0 records have unknown tokens" in log


def test_batches_are_of_like_length(tmp_path, capsys, monkeypatch, bert):
    def noting(model, batch, real=batches.model_inputs):
        lengths.append({len(window.ids) for window in batch})
        return real(model, batch)

    lengths, file = [], write_table(tmp_path / "a.csv", text=["a", "a a a a"] * 4 + ["a " * 20])
    monkeypatch.setattr(batches, "model_inputs", noting)
    embedded(capsys, bert, file, "--batch-size=4")
    assert lengths[-3:] == [{22}, {6}, {3}]


@pytest.mark.extra
@pytest.mark.parametrize("family", ["bert", extra("gpt")])
def test_a_run_gives_the_same_vectors_as_its_export(tmp_path, capsys, family):
    settings = "model={layers: 1, activation: gelu_tanh}", "checkpoint.every=1", "train.steps=2"
    folder, texts = train(write_config(tmp_path, family), *settings), ["w5 w6 w8", "w9", "w10 w12"]
    vectors, _ = embedded(capsys, folder, write_table(tmp_path / "a.csv", text=texts), "--step=1")
    expected = mean_pooled(export(folder, tmp_path / "export", "--step=1"), texts)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert not list(tmp_path.glob(".megalm-[pe]*"))


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", 'text\nboat\n""\nriver\n\n', 3),
        ("a.csv", "My texts\n\nID;Text\n1;boat\n\n2;\n3;river\n", 6),
        ("a.csv", "text,year\nboat,1990\n,\nriver,1991\n", 3),
        ("a.tsv", "a\tb\ttext\n1\t2\tboat\n\t\t\n1\t2\triver\n", 3),
        ("a.jsonl", '{"text": "boat"}\n\n{"text": null}\n{"text": "river"}', 3),
        ("a.json", '["boat",\n" ", "river"]', 2),
    ],
)
def test_an_empty_text_keeps_its_row(tmp_path, capsys, model_of, name, content, line):
    file = tmp_path / name
    file.write_text(content)
    vectors, log = embedded(capsys, model_of("bert"), file)
    expected = mean_pooled(model_of("bert"), ["boat", "", "river"], max_length=LENGTH)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert f"stand for no text. The first: {file}, line {line}" in log
    if name != "a.json":
        vectors, _ = embedded(capsys, model_of("llama"), file, "--overwrite")
        assert vectors.any(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("name", "header"), [("a.txt", ""), ("a.csv", "text\n"), ("a.smi", "smiles\n")]
)
def test_a_blank_line_shifts_no_row_of_an_array_unasked(tmp_path, capsys, bert, name, header):
    file = tmp_path / name
    file.write_text(f"{header}C\nboat\n\nriver\n")
    error = refusal(capsys, "embed", bert, "--input", file, "--to", tmp_path / "a.npy")
    assert f"line {3 + bool(header)} is blank" in error and "--blank-lines keep" in error
    expected = mean_pooled(bert, ["C", "boat", "", "river"], max_length=LENGTH)
    for choice, rows in {"keep": [0, 1, 2, 3], "skip": [0, 1, 3]}.items():
        vectors, _ = embedded(capsys, bert, file, "--overwrite", "--blank-lines", choice)
        np.testing.assert_allclose(vectors, expected[rows], atol=1e-5)
    to = tmp_path / "a.parquet"
    run(capsys, "embed", bert, "--input", file, "--to", to)
    assert pq.read_table(to)[0].to_pylist() == ["C", "boat", "river"]


@pytest.mark.extra
def test_a_failed_export_gives_its_cause_and_leaves_nothing(tmp_path, capsys):
    folder = tmp_path / "run"
    folder.mkdir()
    file = write_table(tmp_path / "a.csv", text="a")
    error = refusal(capsys, "embed", folder, "--input", file, "--to", tmp_path / "a.npy")
    assert "checkpoint" in error and "Traceback" not in error
    assert sorted(tmp_path.iterdir()) == [file, folder]


@pytest.mark.extra
def test_a_full_disk_under_the_export_names_no_hidden_folder(tmp_path, capsys):
    trained = train(write_config(tmp_path, "bert"), "train.steps=1")
    file = write_table(tmp_path / "a.csv", text="a")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        error = refusal(capsys, "embed", trained, "--input", file, "--to", tmp_path / "a.npy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "temporary export beside --to: File too large" in error and ".megalm-" not in error


def test_embedding_refuses_a_pair_of_texts(tmp_path, capsys, bert):
    file = write_records(tmp_path / "a.jsonl", text=["boat"], text_pair=["river"])
    command = "embed", bert, "--input", file, "--to", tmp_path / "a.npy"
    for flags in ([], ["--text-key=text", "--text-key=text_pair"]):
        assert "gives a pair of texts, where one is needed" in refusal(capsys, *command, *flags)
    vectors, _ = embedded(capsys, bert, file, "--text-key=text_pair")
    np.testing.assert_allclose(vectors, mean_pooled(bert, ["river"], max_length=LENGTH), atol=1e-5)


def test_parquet_keeps_the_columns_and_their_types(tmp_path, capsys, monkeypatch, bert):
    monkeypatch.setattr(examples, "_CHUNK_RECORDS", 2)
    columns = {
        "hash": pa.array([2**64 - 1, 1, None], pa.uint64()),
        "text": ["boat", None, "river"],
        "late": pa.array([None, None, 3], pa.int8()),
        "at": pa.array([1, 2, 3], pa.timestamp("ns", datetime.UTC)),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "parts": [[{"a": 1}], [], None],
    }
    file = tmp_path / "in.parquet"
    pq.write_table(pa.table(columns), file)
    to = tmp_path / "new/out.parquet"
    run(capsys, "embed", bert, "--input", file, "--to", to)
    table, given = pq.read_table(to), pq.read_table(file)
    assert table.schema.types[:-1] == given.schema.types
    assert table.drop_columns("embedding").to_pylist() == given.to_pylist()
    expected = mean_pooled(bert, ["boat", "", "river"], max_length=LENGTH)
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=1e-5)

    file = write_records(tmp_path / "in.jsonl", text=TEXTS[:5], n=[None, None, 1, 2, 2.5])
    run(capsys, "embed", bert, "--input", file, "--to", to, "--overwrite")
    assert pq.read_table(to)["n"].to_pylist() == [None, None, 1, 2, 2.5]
    write_records(file, text=TEXTS[:3], n=[1, 2, "x"])
    error = refusal(capsys, "embed", bert, "--input", file, "--to", to, "--overwrite")
    assert 'The column "n"' in error and len(pq.read_table(to)) == 5


@pytest.mark.parametrize(
    "values", [[1.5, True], [True, 1.5], [[1.5], [False]], [{"a": [1, 1.5]}, {"a": [True]}]]
)
def test_parquet_does_not_make_a_boolean_a_number(tmp_path, capsys, bert, values):
    file = write_records(tmp_path / "in.jsonl", text=TEXTS[:2], n=values)
    error = refusal(capsys, "embed", bert, "--input", file, "--to", tmp_path / "out.parquet")
    assert 'The column "n"' in error


def test_parquet_keeps_the_values_of_files_whose_types_differ(tmp_path, capsys, bert):
    first = {"text": "boat", "n": 1, "meta": {"a": 1}, "kind": "x"}
    table = pa.Table.from_pylist([first])
    table = table.set_column(3, "kind", table["kind"].dictionary_encode())
    pq.write_table(table, tmp_path / "a.parquet")
    second = write_records(tmp_path / "b.jsonl", text=["river"], n=[1.5], meta=[{"a": 2, "b": 3}])
    to = tmp_path / "out.parquet"
    run(capsys, "embed", bert, "--input", tmp_path / "a.parquet", second, "--to", to)
    assert pq.read_table(to).drop_columns("embedding").to_pydict() == {
        "text": ["boat", "river"],
        "n": [1, 1.5],
        "meta": [{"a": 1, "b": None}, {"a": 2, "b": 3}],
        "kind": ["x", None],
    }


@pytest.mark.extra
@pytest.mark.parametrize("ending", ["npy", extra("parquet")])
def test_pythons_memory_is_flat_at_ten_times_the_input(tmp_path, capsys, monkeypatch, bert, ending):
    def peak(count):
        file = write_table(tmp_path / "a.csv", text=[f"{n} {'old ' * 99}" for n in range(count)])
        tracemalloc.start()
        run(capsys, "embed", bert, "--input", file, "--to", tmp_path / f"{count}.{ending}")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    monkeypatch.setattr(examples, "_CHUNK_RECORDS", 64)
    peak(1)
    # The trace sees the whole process, so one run can be high by chance. A leak shows in each.
    bound = 1.2 * peak(300)
    assert any(peak(count) < bound for count in (3000, 3001, 3002))


def test_nothing_is_replaced_or_half_written(tmp_path, capsys, bert):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": TEXTS}), file)
    command = "embed", bert, "--input", file, "--to"
    assert "exists" in refusal(capsys, *command, file)
    assert "is the input" in refusal(capsys, *command, file, "--overwrite")
    assert "must end in one of .npy, .parquet" in refusal(capsys, *command, tmp_path / "a.csv")
    assert "at most 24 tokens" in refusal(capsys, *command, tmp_path / "a.npy", "--max-length=25")
    bad = tmp_path / "b.jsonl"
    bad.write_text('{"text": "boat"}\n{"text"\n{"text": "river"}\n')
    assert "b.jsonl, line 2" in refusal(capsys, "embed", bert, "--input", bad, "--to", f"{bad}.npy")
    assert sorted(tmp_path.iterdir()) == [file, bad]
    skipping = "embed", bert, "--input", bad, "--on-error=skip", "--to"
    assert "would shift the later rows" in refusal(capsys, *skipping, tmp_path / "b.npy")
    log = run(capsys, *skipping, tmp_path / "b.parquet").out
    assert len(pq.read_table(tmp_path / "b.parquet")) == 2
    assert log.count(f"are left out. The first: {bad}, line 2") == 1


def test_a_model_that_is_not_whole_or_brings_code_is_refused(tmp_path, capsys, bert):
    folder, file = shutil.copytree(bert, tmp_path / "m"), write_table(tmp_path / "a.csv", text="a")
    command = "embed", folder, "--input", file, "--to", tmp_path / "a.npy"
    tensors = load_file(bert / "model.safetensors")
    del tensors["bert.encoder.layer.0.output.dense.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert "lacks 1 of its weights, such as encoder.layer.0.output" in refusal(capsys, *command)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "custom code" in refusal(capsys, *command) and not (tmp_path / "ran").exists()
