"""What `megalm predict` writes: probabilities, 16-bit regressions, and text for spreadsheets."""

import csv
import itertools

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf

from megalm.downstream.output import _escaped_cells
from tests.downstream.helpers import (
    answers,
    predicted,
    run,
    sentences,
    with_random_head,
    write_table,
)
from tests.export.helpers import refusal

TEXTS = [" ".join(words) for words in sentences(20)]
AUTO = hf.AutoModelForSequenceClassification


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_probabilities_are_the_pipelines(tmp_path, capsys, bert, problem):
    names = {"id2label": dict(enumerate("xyz")), "problem_type": problem}
    model = with_random_head(bert, tmp_path / "model", AUTO, **names)
    file = write_table(tmp_path / "a.csv", text=TEXTS)
    expected = hf.pipeline("text-classification", str(model), top_k=None)(TEXTS)
    for record, found in zip(
        answers(capsys, model, file, "--probabilities"), expected, strict=True
    ):
        for entry in found:
            ours = record[f"prediction_probability_{entry['label']}"]
            assert ours == pytest.approx(entry["score"], abs=1e-5)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize(("precision", "offset"), [("bf16", 2004.3), ("fp16", 100_000.5)])
def test_a_regressor_keeps_its_units_in_16_bits(
    tmp_path, capsys, model_of, kind, precision, offset
):
    folder = with_random_head(model_of(kind), tmp_path / "model", AUTO, num_labels=1)
    model = AUTO.from_pretrained(folder)
    torch.nn.init.constant_([*model.classifier.parameters()][-1], offset)
    model.save_pretrained(folder)
    file = write_table(tmp_path / "a.csv", text=TEXTS)
    full = predicted(capsys, folder, file)
    half = predicted(capsys, folder, file, "--precision", precision)
    assert half == pytest.approx(full, abs=(max(full) - min(full)) / 10)
    assert full[0] == pytest.approx(offset, abs=10)
    command = "predict", folder, "--input", file, "--to", tmp_path / "b.csv", "--probabilities"
    assert "is a regressor" in refusal(capsys, *command)


@pytest.mark.parametrize("ending", ["csv", "tsv"])
def test_no_separator_of_a_spreadsheet_finds_a_formula(tmp_path, capsys, bert, ending):
    model = with_random_head(bert, tmp_path / "model", AUTO)
    parts = itertools.product(["", "a"], ["", *";,\t\n"], ["", '"', '""'], "=+-@")
    texts = [f"{start}{gap}{quote}{sign}SUM(1);b" for start, gap, quote, sign in parts]
    file = write_table(tmp_path / "a.csv", n=[-1] * len(texts), text=texts, again=texts)
    out = tmp_path / f"b.{ending}"
    run(capsys, "predict", model, "--input", file, "--to", out)
    for separator in ",;\t":
        with out.open(newline="") as stream:
            cells = itertools.chain(*csv.reader(stream, delimiter=separator))
            assert [cell for cell in cells if cell.startswith(tuple("=+-@"))] == []
    table = pd.read_csv(out, sep={"csv": ",", "tsv": "\t"}[ending])
    assert [text.replace("'", "") for text in table.text] == texts and set(table.n) == {-1}


@pytest.mark.parametrize("separator", ",\t")
def test_harmless_cells_are_written_as_they_are(separator):
    values = ["a; b", "-1,5", "x = 1, -2", [-1, 2.5], ["-", "+"]]
    assert _escaped_cells(values, separator) == [*values[:3], "[-1, 2.5]", '["-", "+"]']


def test_nan_in_a_map_is_written_as_null(tmp_path, capsys, bert):
    model = with_random_head(bert, tmp_path / "model", AUTO)
    scores = pa.array([[("a", float("nan")), ("b", 1.0)]], pa.map_(pa.string(), pa.float64()))
    pq.write_table(pa.table({"text": TEXTS[:1], "scores": scores}), tmp_path / "a.parquet")
    (record,) = answers(capsys, model, tmp_path / "a.parquet")
    assert record["scores"] == [["a", None], ["b", 1.0]]


def test_only_a_tagger_splits_at_spaces(tmp_path, capsys, bert):
    model = with_random_head(bert, tmp_path / "model", AUTO)
    file = write_table(tmp_path / "a.csv", text=TEXTS)
    command = "predict", model, "--input", file, "--to", tmp_path / "b.csv", "--split-at-spaces"
    assert "--split-at-spaces is for a tagger" in refusal(capsys, *command)
