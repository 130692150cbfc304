"""Every way of saving a file gives its documents, or a message with the cause."""

import base64
import csv
import gzip
import json

import numpy as np
import pytest

from megalm import UserError
from megalm.data.readers import json_files, ranges, record
from megalm.data.readers.record import Reject
from tests.data.readers.sample_files import (
    COMPRESSORS,
    FORMS,
    columnar,
    jsonl,
    mds,
    random_texts,
    read,
    save,
    table,
)
from tests.helpers import SHARED, needs_shared

TEXTS = random_texts(0)


MOLECULES = ["CCO", "c1ccccc1[N+](=O)[O-]", "ClC/C=C\\Br.[Na+]", "C%10CC#N"]


# Differences between programs that save text, none of which may change a document.
HABITS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank-ends": lambda text: f"\n \n{text}\n\n",
    "no-last-newline": lambda text: text.removesuffix("\n"),
}


@pytest.mark.parametrize("name", FORMS)
def test_random_documents_come_back_from_every_form(tmp_path, name, monkeypatch):
    monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", 7)
    for seed, compression in enumerate(COMPRESSORS):
        texts = random_texts(seed)
        content = FORMS[name](texts)
        assert read(save(tmp_path / name, content, compression)) == texts
        if isinstance(content, str):
            for habit, change in HABITS.items():
                assert read(save(tmp_path / name, change(content), compression)) == texts, habit
            assert read(save(tmp_path / name, content.encode("utf-16")), encoding="utf-16") == texts


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("", "{}"),
        ("", "{} name of it"),
        ("SMILES Name\n", "{}\t7"),
        ("# made today\n", '"{}";7'),
        ("SMILES of my set\n\nzinc_id,smiles\n", "Z1,{}\n,"),
        ("CNS compounds\nname\tsmiles\n", "an alcohol\t{}"),
        ("#id Smiles\n", "12 {}"),
    ],
)
def test_a_smiles_file_gives_its_molecules_under_any_header(tmp_path, head, line):
    content = head + "".join(line.format(molecule) + "\n" for molecule in MOLECULES)
    for change in HABITS.values():
        assert read(save(tmp_path / "a.SMI", change(content))) == MOLECULES


@pytest.mark.parametrize(
    "content",
    [
        "# list of smiles\nCCO a\nC1CC1 b\n",
        "# smiles name\nCCO a\nC1CC1 b\n",
        "# NCI SMILES\nCCO NSC1\nC1CC1 NSC2\n",
        "#id smiles\nNSC1 CCO\nNSC2 C1CC1\n",
        "# SMILES taken from the text of a patent\nCCO\nC1CC1\n",
    ],
)
def test_a_comment_that_mentions_smiles_hides_no_molecule(tmp_path, content):
    assert read(save(tmp_path / "a.smi", content)) == ["CCO", "C1CC1"]


def test_prose_under_the_title_smiles_is_no_file_of_molecules(tmp_path):
    texts = read(save(tmp_path / "a.txt", "Smiles\nI saw her at the gate.\nShe was waiting.\n"))
    assert "She was waiting." in " ".join(texts)
    polymers = ["CCO", "C{-}CO", "C{n}C"]
    assert read(save(tmp_path / "b.txt", "\n".join(["smiles", *polymers]))) == polymers


@pytest.mark.parametrize("above", ["CCO\n", "CCO ethanol\nCCN amine\n", "smiles\nCCO\n"])
def test_molecules_above_a_header_are_not_taken_for_titles(tmp_path, above):
    *rejects, molecule = read(save(tmp_path / "a.smi", f"{above}id smiles\n1 CCC\n"))
    assert molecule == "CCC" and len(rejects) == above.count("CC")
    assert all("above the header" in reject.cause for reject in rejects)


@pytest.mark.parametrize("form", ["parquet", "stream"])
def test_the_only_column_of_strings_must_look_like_text(tmp_path, form):
    def saved(values):
        name = "a.parquet" if form == "parquet" else "a.arrow"
        return save(tmp_path / name, columnar({"input_ids": [[1]] * 9, "x": values}, form))

    prose = [f"The ferry left at {n} today." for n in range(9)]
    assert read(saved(prose)) == prose
    for value in ("en", "2024-01-0{} 10:00", "https://a.org/{}", "All rights are reserved here"):
        with pytest.raises(UserError, match=r'among \["input_ids", "x"\]'):
            read(saved([value.format(n) for n in range(9)]))


def test_molecules_are_found_in_jsonl_and_txt_files(tmp_path):
    assert read(save(tmp_path / "a.jsonl", jsonl(MOLECULES, "SMILES"))) == MOLECULES
    assert read(save(tmp_path / "a.txt", "\n".join(["smiles", *MOLECULES]))) == MOLECULES


@pytest.mark.parametrize("nested", [{"text": "x"}, [{"smiles": "C"}], '{"text": "}'])
def test_only_a_records_own_keys_can_hold_its_text(tmp_path, nested):
    records = [{"meta": nested, "content": text} for text in ("a {", "long " * 20_000)]
    texts = [record["content"] for record in records]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    assert read(save(tmp_path / "a.jsonl", lines)) == texts
    assert read(save(tmp_path / "a.json", json.dumps(records, indent=1))) == texts
    reject, *rest = read(save(tmp_path / "cut.jsonl", '{"id": {"n": "\n' + lines))
    assert isinstance(reject, Reject) and rest == texts


@pytest.mark.parametrize(("other", "key"), [("content", "text"), ("html", "content")])
def test_the_texts_key_may_follow_a_long_value(tmp_path, other, key):
    records = [{other: "long }" * 50_000, key: "real"}] * 2
    lines = "".join(json.dumps(record) + "\n" for record in records)
    assert read(save(tmp_path / "a.jsonl", lines)) == ["real", "real"]
    for indent in (None, 1):
        assert read(save(tmp_path / "a.json", json.dumps(records, indent=indent))) == ["real"] * 2
    _, *rest = read(save(tmp_path / "cut.jsonl", '{"id": {"n": "\n' + lines))
    assert rest == ["real", "real"]


def test_plain_text_is_read_by_line_paragraph_or_file(tmp_path):
    lines = random_texts(2, lines=False)
    for change in HABITS.values():
        assert read(save(tmp_path / "a.txt", change("\n\n".join(lines) + "\n"))) == lines
    file = save(tmp_path / "a.txt", "[1] a\r\nb\r\n \r\n\r\nc\r\n")
    assert read(file, text_unit="paragraph") == ["[1] a\nb", "c"]
    assert read(file, text_unit="file") == ["[1] a\nb\n \n\nc"]


@pytest.mark.parametrize(
    ("name", "content", "position", "cause"),
    [
        ("a.jsonl", '{"text":"a"}\n\n{"text": "b\n{"text":"c"}', "line 3", "one JSON object on"),
        ("a.jsonl", '{"text":"a"}\n{"text":null}\n{"text":"c"}', "line 2", "got null"),
        ("a.jsonl", '{"text":"a"}\n{"text":["b",1]}\n{"text":"c"}', "line 2", "got int"),
        ("a.jsonl", '{"body":"b"}\n{"text":"a"}\n{"text":"c"}', "line 1", 'among ["body"]'),
        ("a.jsonl", '["b"]\n{"text":"a"}\n{"text":"c"}', "line 1", "a JSON object"),
        ("a.jsonl", '{"text":"a"}\n{"text":"\\ud800"}\n{"text":"c"}', "line 2", "surrogate"),
        ("a.jsonl", b'{"text":"a"}\n{"text":"\xe5"}\n{"text":"c"}', "line 2", "--encoding"),
        ("a.jsonl", '{"text":"a"}\n' + "[" * 10**5 + '\n{"text":"c"}', "line 2", "too deep"),
        ("a.json", '[{"text":"a"},\n\n{"text":5},{"text":"c"}]', "line 3", "got int"),
        ("a.txt", "a\nb\0\nc", "line 2", "NUL"),
        ("a.smi", "My molecules\nc", "line 1", "expected a SMILES string; got 'My'"),
        ("a.txt", b"a\n\xe5\nc", "line 2", "--encoding"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3", "quotes do not pair"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,"c"\n', "line 3", "--no-quoting"),
        ("a.csv", 'id,text\n"1\n",a\n2,b,b\n3,c\n', "line 4", "3 cell(s)"),
        ("a.csv", "id,text,n\n1,a,1\nb,2\n3,c,3\n", "line 3", "2 cell(s)"),
        ("a.csv", "id,text\n1,a\nid,text\n3,c\n", "line 3", "repeats the header"),
        ("a.csv", b"id,text\n1,a\n2,\xe5\n3,c\n", "line 3", "--encoding"),
        ("a.parquet", columnar({"text": ["a", None, "c"]}, "parquet"), "row 2", "got null"),
        ("a.arrow", columnar({"text": [b"a", b"\xe5", b"c"]}, "file"), "row 2", "--encoding"),
        ("a.mds", mds(["a", "?", "c"]).replace(b"?u", b"\xe5u"), "sample 2", "UTF-8"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_record_is_named_and_takes_no_other_along(tmp_path, name, content, position, cause):
    records = read(save(tmp_path / name, content))
    (reject,) = (r for r in records if isinstance(r, Reject))
    expected = ["c"] if name == "a.smi" else ["a", "c"]
    assert [r for r in records if r is not reject] == expected
    assert str(reject).startswith(f"{tmp_path / name}, {position}: ") and cause in reject.cause


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt", "a.parquet", "shard.00000.mds"])
def test_a_record_above_the_limit_is_a_bad_record(tmp_path, name, monkeypatch):
    monkeypatch.setattr(record, "RECORD_LIMIT", 200)
    content = FORMS.get(name, "\n".join)(["a" * 70, "b" * 500, "c"])
    first, reject, last = read(save(tmp_path / name, content))
    assert (first, reject.cause, last) == ("a" * 70, record.TOO_LONG, "c")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\nid;body\n1;a\n", r'line 2: no evident .* \["id", "body"\].*--json-keys'),
        ("a.csv", "id,type,body\n1,text,a\n2,image,b\n", r'among \["id", "type", "body"\]'),
        ("a.parquet", columnar({"id": ["x"], "input_ids": [[1]]}, "parquet"), "no evident"),
        ("a.tar.gz", "", "is an archive"),
        ("a.csv", "text,smiles\na,C\n", r'\["text", "smiles"\] could each'),
        ("a.csv", "smiles,content\nC,a\n", r'\["smiles", "content"\] could each'),
        ("a.jsonl", '{"smiles": "C", "content": "a"}', r'\["content", "smiles"\] could each'),
        ("a.csv", table(TEXTS).encode("utf-16"), "--encoding"),
        ("a.parquet", columnar({"a": ["x"], "b": ["y"]}, "parquet"), r'among \["a", "b"\]'),
        ("a.parquet", FORMS["a.parquet"](TEXTS)[:-9], "not a readable Parquet"),
        ("a.arrow", FORMS["stream.arrow"](TEXTS)[:-99], "a.arrow"),
        ("a.json", '[{"text": "a"},\n{"text" "b"}]', "line 2: the array is not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .* the end of the file"),
        ("a.json", '["a",\n"b"] x', "line 2: there is more"),
        ("a.json", "[" * 10**5, "too deep"),
        ("a.json", json.dumps(["a" * 2000]), "longer than the limit"),
        ("a.mds", mds(TEXTS)[:-3], "cut short"),
        ("a.mds", mds(TEXTS, "pkl"), "holds pkl, not text"),
        ("a.jsonl.gz", jsonl(TEXTS), "Not a gzipped"),
        *[
            (f"a.jsonl{name}", compress(jsonl(TEXTS).encode())[:-20], "damaged or cut short")
            for name, compress in list(COMPRESSORS.items())[1:]
        ],
    ],
    ids=lambda value: str(value)[:25],
)
def test_an_unreadable_file_is_refused_with_the_cause(
    tmp_path, name, content, message, monkeypatch
):
    monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", 64)
    monkeypatch.setattr(record, "RECORD_LIMIT", 1000 if "limit" in message else 10**6)
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, content))


@pytest.mark.parametrize("seed", range(6))
def test_shards_in_order_are_the_input_with_the_same_line_numbers(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(ranges, "_RANGE_BYTES", 90)
    rng = np.random.default_rng(seed)
    files = [save(tmp_path / "empty.jsonl", "")]
    for n, name in enumerate(["a.jsonl", *rng.choice(list(FORMS), 3)]):
        content = FORMS[name](random_texts(seed + n, rng.integers(1, 20)))
        if name == "a.jsonl":
            content = content.replace("\n", "\r\n\nbad\n", 5) + "\ufeff" + content + "{"
        files.append(save(tmp_path / f"{n}{name}", content, ".gz" if n % 2 else ""))
    in_pieces = read(*files)
    monkeypatch.setattr(ranges, "_RANGE_BYTES", 10**9)
    assert read(*files) == in_pieces
    for count in (2, 7, 50):
        shards = [read(*files, shard=(index, count)) for index in range(count)]
        assert [record for shard in shards for record in shard] == in_pieces
        assert max(map(len, shards)) < len(in_pieces)


def test_an_array_may_hold_the_nan_that_python_writes(tmp_path):
    records = [{"text": "a", "score": float("nan")}, {"text": "b", "score": float("inf")}]
    assert read(save(tmp_path / "a.json", json.dumps(records))) == ["a", "b"]


def test_pieces_of_bad_rows_and_non_molecules_give_no_documents(tmp_path):
    rows = read(save(tmp_path / "a.csv", 'text,n\n"one\ntwo\nthree" x,1\nc,2\n'))
    assert rows[-1] == "c" and "two" not in rows
    molecules = read(save(tmp_path / "a.smi", "smiles id\nCCO 1\nnan 2\nsmiles id\nCxC 3\n"))
    assert [getattr(m, "number", m) for m in molecules] == ["CCO", 3, 4, "CxC"]


@needs_shared
def test_a_shard_that_mosaics_library_wrote_is_read(tmp_path):
    golden = json.loads((SHARED / "reference/golden-bert-gpt.json").read_text())
    case = golden["mosaic_gpt"]["mds_and_batches"]
    save(tmp_path / "index.json", json.dumps(case["index_json"]))
    save(tmp_path / "shard.00000.mds", base64.b64decode(case["shard_00000_mds_base64"]))
    assert read(tmp_path) == case["texts"]


@pytest.mark.extra
@needs_shared
def test_real_corpora_come_back_from_every_format(tmp_path):
    with gzip.open(SHARED / "data/smiles-chembl.csv.gz", "rt") as file:
        molecules = [row[0] for row in csv.reader(file)][1:]
    assert read(SHARED / "data/smiles-chembl.csv.gz") == molecules
    assert read(save(tmp_path / "a.smi", "\n".join(molecules))) == molecules
    for file in (SHARED / "data").glob("*.jsonl"):
        texts = [json.loads(line)["text"] for line in file.read_bytes().splitlines()]
        assert read(file) == texts
        # Only these two formats can hold a document that is a list of sentences.
        names = FORMS if isinstance(texts[0], str) else ("array.json", "a.parquet")
        for name in names:
            content = FORMS[name](texts)
            if isinstance(content, str):
                for change in reversed(HABITS.values()):
                    content = change(content)
            assert read(save(tmp_path / name, content)) == texts, (file.name, name)
