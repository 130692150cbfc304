"""Labelled files as people save them, the task that they imply, and what is held out."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megalm.downstream.labels import LabelOptions, read_labelled
from megalm.downstream.split import indices_not_in_validation, split_by_share
from megalm.downstream.task import build_task
from megalm.errors import UserError
from tests.downstream.helpers import write_records, write_table
from tests.downstream.label_helpers import TAGS, WORDS, examples_of, lines, records_of


def task_with(tmp_path, labels, kind=None, **spelling):
    texts = [f"text {n}" for n in range(len(labels))]
    file = write_records(tmp_path / "a.jsonl", text=texts, label=labels)
    return build_task(records_of(file, **spelling), kind, LabelOptions(**spelling))


@pytest.mark.parametrize(
    ("labels", "kind", "classes", "targets"),
    [
        (["no", "yes ", "", "no"], None, ["no", "yes"], [0, 1, 0]),
        (["\ufeffno", "yes\u200b", "no", "yes"], None, ["no", "yes"], [0, 1, 0, 1]),
        (["true", "false", "unverified"], None, ["false", "true", "unverified"], [1, 0, 2]),
        (["Sci/Tech", "B2", "__label__3"], None, ["B2", "Sci/Tech", "__label__3"], [1, 0, 2]),
        (["1 star", "2 stars"], "classify", ["1 star", "2 stars"], [0, 1]),
        (["None", "mild"], None, ["None", "mild"], [0, 1]),
        (["o\u0308st by", "öst\u00a0 by", "väst"], "classify", ["väst", "öst by"], [1, 1, 0]),
        (["1", "NA", "0", "1,0"], None, ["0", "1"], [1, 0, 1]),
        (["TRUE", "false", True, "NA", "False"], None, ["false", "TRUE"], [1, 0, 1, 0]),
        ([True, 0, 1, False], None, ["0", "True"], [1, 0, 1, 0]),
        ([1, 1.0, "other", "1"], "classify", ["1", "other"], [0, 0, 1, 0]),
        ([2**63, 2**63 + 1], "classify", [str(2**63), str(2**63 + 1)], [0, 1]),
        (["01", "02", "10"], "classify", ["01", "02", "10"], [0, 1, 2]),
        (["950", "1.200", "99,5", "1.025.000,5"], None, [], [950, 1200, 99.5, 1025000.5]),
        (["950", "1,200", "99.5", "25,000.25"], None, [], [950, 1200, 99.5, 25000.25]),
        (["1\u202f200,5", "25 000", "3"], None, [], [1200.5, 25000, 3]),
        (["1'200.5", "0.125", "2.125"], None, [], [1200.5, 0.125, 2.125]),
        ([1.234, 2.345], None, [], [1.234, 2.345]),
        (["1", "0", "1.0", ""], None, ["0", "1"], [1, 0, 1]),
        ([True, False, None], None, [False, True], [1, 0]),
        ([10, 2, 1], "classify", [1, 2, 10], [2, 1, 0]),
        (["1", "2", "3", "4+"], "classify", ["1", "2", "3", "4+"], [0, 1, 2, 3]),
        ([1, 2, 3], "regress", [], [1, 2, 3]),
        ([1.5, 2, float("nan")], None, [], [1.5, 2]),
        (["5,3", "\u22121,250", "#N/A", "2E-1"], None, [], [5.3, -1.25, 0.2]),
        ([*range(100, 130)], None, [], [*range(100, 130)]),
    ],
)
def test_the_labels_give_the_task(tmp_path, labels, kind, classes, targets):
    task = task_with(tmp_path, labels, kind)
    assert task.kind == ("classify" if classes else "regress")
    assert (task.classes, task.targets) == (classes, targets)


@pytest.mark.parametrize(
    ("labels", "kind", "cause"),
    [
        ([1, 2, 3, 4, 5] * 9, None, "5 whole numbers from 1 to 5.* Add --task"),
        (["1.5", "2.5", ">10", "3"], None, "line 3: the label '>10' is no number"),
        (["0", "1", "?"], None, r"line 3: the label '\?' could be a class or a missing"),
        (["1.5", "-", "NA", "2"], "regress", "line 2: the label '-' could be a class or a missing"),
        *((["a", "b", gap], None, "line 3.*--keep-na.*--drop-na") for gap in ("-", "?", "--", ".")),
        *((["a", f"a{sign}b"], None, "line 2.*several.*--exact-labels") for sign in "|;,\u3001"),
        (["a", "a | b"], "classify", "several labels"),
        (["1", "2;3"], "classify", "several labels"),
        *(([text, "low"], None, "line 1.*an amount") for text in ("12%", "$5", "3 kg", "-€.5")),
        (["1", "other"], None, "line 2: the label 'other' is no number"),
        ([True, 2, 0], None, "line 1: the label True is no number"),
        ([0, 1, "yes", "no"], None, "line 3: the label 'yes' is no number"),
        ([True, False, "None"], None, "line 3: the label 'None' could be a missing label"),
        (["TRUE", "#VALUE!", "FALSE"], None, "line 2: the label '#VALUE!' could be a class"),
        (["1.5", "high"], "regress", "line 2: the label 'high' is no number"),
        (["1,250", "3,400", "12"], None, "--decimal point to read it as 1250, .* for 1.25"),
        (["950", "1.200"], "regress", "--decimal point to read it as 1.2, .* for 1200"),
        (["99,5", "2.5"], None, "line 2.*another decimal mark than '99,5' in .*line 1"),
        (["EU", "NA", "AS"], None, "line 2.*'NA' could be a class.*--keep-na.*--drop-na"),
        (["a", "b", "null"], "classify", "'null' could be a class"),
        (["1.1", "1.10", "2"], "classify", "same number as '1.1'.*--exact-labels"),
        (["01", "1", "2"], "classify", "same number as '01'"),
        ([f"{n:03}" for n in range(30)], None, "'000' could be a code"),
        ([["O", "B-X"], ["B-x", "O"]], None, "letter case"),
        (["Yes", "no", "yes"], None, "line 3.*letter case from 'Yes' in .*line 1"),
        ([f"{n}%" for n in range(15)] * 3, None, "'0%' looks like an amount"),
        ([["O", "B-X"], ["I-X", "0"]], None, "line 2.*has '0' among tags"),
        (["O O", "O B-X"], None, "one class or a tag for each word"),
        (["a", "a"], None, "nothing to learn"),
        ([f"id{n}" for n in range(30)], None, "nearly as many as there are records"),
        ([["a"], ["a", "b", "c"]], None, r"1 tag\(s\) for 2 word.*only one label"),
        ([["a"], ["b"]], "classify", "only one label"),
        ([None, ""], None, "no record with both a text and"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, labels, kind, cause):
    with pytest.raises(UserError, match=cause):
        task_with(tmp_path, labels, kind)


def test_lists_of_tokens_and_tags_are_read_from_any_table(tmp_path):
    texts = [" ".join(words) for words in WORDS]
    pq.write_table(pa.table({"tokens": WORDS, "ner_tags": TAGS}), tmp_path / "a.parquet")
    for file in (
        tmp_path / "a.parquet",
        write_records(tmp_path / "a.jsonl", text=["Anna # Lund.", "Se 7"], tokens=WORDS, tags=TAGS),
        write_table(tmp_path / "pandas.csv", tokens=WORDS, tags=TAGS),
        write_table(tmp_path / "numpy.csv", words=map(np.array, WORDS), tags=map(np.array, TAGS)),
        write_table(tmp_path / "spaces.csv", text=texts, labels=map(" ".join, TAGS)),
    ):
        records = records_of(file)
        task = build_task(records, None, LabelOptions())
        assert [record.example.words for record in records] == WORDS
        assert [[task.classes[at] for at in targets] for targets in task.targets] == TAGS


def test_the_numbered_classes_of_datasets_take_their_names(tmp_path):
    names, kind = ["O", "B-PER", "B-LOC"], datasets.ClassLabel
    columns = {
        "tokens": WORDS,
        "ner": [[*map(names.index, tags)] for tags in TAGS],
        "mood": [1, -1],
    }
    table = datasets.Dataset.from_dict(columns).cast_column("mood", kind(names=["bad", "good"]))
    table = table.cast_column("ner", datasets.List(kind(names=names)))
    file = tmp_path / "a.parquet"
    table.to_parquet(file)
    assert [record.label for record in records_of(file, "ner")] == TAGS
    assert [record.label for record in records_of(file, "mood")] == ["good"]


def test_a_held_out_sentence_is_known_in_any_form(tmp_path):
    train = tmp_path / "a.conll"
    train.write_text(lines("{word} {tag}"))
    held_out = write_table(tmp_path / "b.csv", tokens=WORDS[:1], tags=TAGS[:1])
    assert records_of(held_out)[0].example.text == " ".join(WORDS[0])
    assert indices_not_in_validation(records_of(train), records_of(held_out)) == [1]
    rings = records_of(write_table(tmp_path / "c.csv", smiles=["c1ccccc1", "C1CCCCC1"], label="ab"))
    assert indices_not_in_validation(rings, rings[:1]) == [1]


@pytest.mark.parametrize(
    "copies",
    [("我爱 NLP", "我爱NLP"), ("Great", "great"), ("New York", "NEWYORK"), ("C C O", "CCO")],
)
def test_copies_may_differ_in_case_and_spacing(tmp_path, copies):
    records = records_of(write_table(tmp_path / "a.csv", text=[*copies, "other"], label="aab"))
    assert indices_not_in_validation(records, records[:1]) == [2]


def test_a_count_of_words_is_not_the_text(tmp_path):
    with pytest.raises(UserError, match="no evident text"):
        records_of(write_table(tmp_path / "a.csv", note=["a b", "c"], words=[2, 1], label="xy"))


@pytest.mark.parametrize("keys", [("sentence1", "sentence2"), ("premise", "hypothesis")])
def test_the_refusal_of_two_unnamed_texts_says_how_to_give_a_pair(tmp_path, keys):
    columns = {keys[0]: ["a", "b"], keys[1]: ["c", "d"], "label": ["x", "y"]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    for file in (
        tmp_path / "a.parquet",
        write_table(tmp_path / "a.csv", **columns),
        write_records(tmp_path / "a.jsonl", **columns),
    ):
        with pytest.raises(UserError, match=f"{keys[1]}.*For a pair.*--text-key .* --text-key"):
            records_of(file)
        assert [pair.texts for pair in examples_of(file, keys=keys)] == [("a", "c"), ("b", "d")]


def test_the_flags_settle_what_is_unclear(tmp_path):
    regions = ["EU", "NA", "", "AS"]
    assert task_with(tmp_path, regions, keeps_na=True).classes == ["AS", "EU", "NA"]
    assert task_with(tmp_path, regions, keeps_na=False).targets == [1, 0]
    assert task_with(tmp_path, ["9", "1.200"], "regress", decimal="comma").targets == [9, 1200]
    assert task_with(tmp_path, ["9", "1.200"], decimal="point").targets == [9, 1.2]
    assert task_with(tmp_path, ["+", "-"], keeps_na=True).classes == ["+", "-"]
    assert task_with(tmp_path, ["a", "?", "b", "-"], keeps_na=False).targets == [0, 1]
    for labels in (["1.1", "1.10"], ["CO", "Co"], ["Arts, culture", "Sport"]):
        assert task_with(tmp_path, labels, is_exact=True).classes == labels


def test_each_file_has_its_own_decimal_mark(tmp_path):
    german = write_table(tmp_path / "a.csv", text="ab", label=["1.200", "9,5"])
    english = write_table(tmp_path / "b.csv", text="ab", label=["1.200", "9.5"])
    records, _ = read_labelled(examples_of(german, english), None, LabelOptions())
    assert build_task(records, None, LabelOptions()).targets == [1200, 9.5, 1.2, 9.5]


@pytest.mark.parametrize(
    ("column", "classes"),
    [
        (pa.array([b"a", b"\xc3\xb6", None]), ["a", "ö"]),
        (pa.array(["a", "b", None]).dictionary_encode(), ["a", "b"]),
        (pa.array([False, True, None]), [False, True]),
        (pa.array([0, 1, float("nan")], pa.float32()), [0, 1]),
        (pa.array([0, 1, None], pa.decimal128(5, 2)), ["0.00", "1.00"]),
    ],
)
def test_classes_are_read_from_any_parquet_type(tmp_path, column, classes):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": [*"xyz"], "label": column}), file)
    task = build_task(records_of(file), None, LabelOptions())
    assert (task.classes, task.targets) == (classes, [0, 1])


@pytest.mark.parametrize("names", [["EU", "NA", "AS"], ["0.5", "1", "1.5"], ["CO", "Co", "C"]])
def test_the_declared_classes_of_datasets_are_never_in_doubt(tmp_path, names):
    table = datasets.Dataset.from_dict({"text": [*"xyz"], "label": [0, 1, 2]})
    table = table.cast_column("label", datasets.ClassLabel(names=names))
    file = tmp_path / "a.parquet"
    table.to_parquet(file)
    task = build_task(records_of(file), None, LabelOptions())
    assert [task.classes[at] for at in task.targets] == names


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffAssay 7\r\n\r\nSMILES;p IC50\r\nCCO;5,5\r\n;\r\nCCN;6\r\nCCC;\r\n"),
        ("a.tsv", "smiles\tpIC50\n\nCCO\t5.5\n\nCCN\t6\n\nCCC\t\n"),
        ("a.txt", "pic50\tsmiles\n5.5\tCCO\n\n6\tCCN\n"),
        ("a.smi", "smiles pIC50\nCCO 5.5\nCCN 6\nCCC\n"),
        (
            "a.json",
            '[{"smiles": "CCC"}, {"smiles": "CCO", "pIC50": 5.5}, {"smiles": "CCN", "pIC50": 6}]',
        ),
    ],
)
def test_tables_are_read_as_other_programs_save_them(tmp_path, name, content):
    file = tmp_path / name
    file.write_bytes(content.encode())
    records = records_of(file, "pIC50")
    assert [record.example.text for record in records] == ["CCO", "CCN"]
    assert build_task(records, None, LabelOptions()).targets == [5.5, 6]
    with pytest.raises(UserError, match=r'(?i)no column "value" among .*smiles'):
        records_of(file, "value")
    with pytest.raises(UserError, match="is the text itself"):
        records_of(file, "smiles")


@pytest.mark.parametrize("seed", range(5))
def test_identical_texts_lie_on_one_side_whatever_the_order(tmp_path, seed):
    def sides(texts, seed):
        records = records_of(write_table(tmp_path / "a.csv", text=texts, label=range(len(texts))))
        places = split_by_share(records, 0.2, seed)
        assert sorted(places[0] + places[1]) == [*range(len(texts))]
        return [{texts[at].split()[1] for at in side} for side in places]

    rng = np.random.default_rng(seed)
    texts = [f"{rng.choice(['text', 'Text '])} {n}" for n in rng.integers(50, size=200)]
    train, held_out = sides(texts, seed)
    assert not train & held_out and len(held_out) == pytest.approx(len(train) / 4, abs=1.5)
    assert sides(texts[::-1], seed)[1] == held_out != sides(texts, seed + 1)[1]


@pytest.mark.parametrize("seed", range(10))
def test_a_rare_class_is_on_both_sides(tmp_path, seed):
    labels = [1] * 3 + [0] * 100
    file = write_table(tmp_path / "a.csv", text=[f"text {n}" for n in range(103)], label=labels)
    train, held_out = split_by_share(records_of(file), 0.2, seed, labels)
    assert [sum(labels[at] for at in side) for side in (train, held_out)] == [2, 1]
    assert len(held_out) == 21
