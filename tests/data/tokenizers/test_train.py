"""`megalm tokenizer` trains each kind repeatably, and writes files that `transformers` loads."""

import json

import pytest
import sentencepiece
import transformers

from megalm.cli import main
from megalm.data import demo
from megalm.data.tokenizers.load import load_tokenizer
from megalm.data.tokenizers.train import sample_passages
from tests.data.readers.sample_files import jsonl, preprocess, save
from tests.helpers import ROOT, SHARED, needs_shared, series, train

PROSE = [*demo.documents()[:80], "Åsa åker på söndag. 日本\nSå är det."]
MOLECULES = ["CC(=O)Oc1ccccc1C(=O)O", "C[C@H](N)C(=O)O", "ClC/C=C\\Br.[Na+]", "C%10CC%10"]
UNSEEN = ["Åsa raises TypeError på söndag.", " two  spaces\nand 😀 <0x41>"]


def run_command(directory, kind, size=600, *flags, name="learnt"):
    """Run `megalm tokenizer` on text that suits the kind, and return the new folder."""
    source = save(directory / "in.jsonl", jsonl(MOLECULES * 30 if kind == "smiles" else PROSE))
    files = [f"--input={source}", f"--to={directory / name}"]
    main(["tokenizer", *files, f"--kind={kind}", f"--vocab-size={size}", *flags])
    return directory / name


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "smiles"])
def test_it_loads_in_transformers_is_repeatable_and_serves_both_families(tmp_path, kind):
    folder = run_command(tmp_path, kind)
    texts = MOLECULES if kind == "smiles" else UNSEEN
    ours = load_tokenizer(str(folder))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert len(theirs) == len(ours) == (21 if kind == "smiles" else 600)
    assert theirs(texts).input_ids == ours.encode(texts, add_special=True)
    assert theirs.mask_token_id == ours.special["mask"] and theirs.pad_token
    assert {"cls", "sep", "eos"} <= ours.special.keys()
    exact = texts[:1] if kind == "wordpiece" else texts
    assert theirs.batch_decode(theirs(exact).input_ids, skip_special_tokens=True) == exact
    assert (
        load_tokenizer(str(run_command(tmp_path, kind, name="again"))).serialize()
        == ours.serialize()
    )
    if kind == "unigram":
        original = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        assert original.encode(texts + PROSE) == ours.encode(texts + PROSE)
    elif kind != "bpe":
        assert load_tokenizer(str(folder / "vocab.txt")).encode(texts) == ours.encode(texts)


def test_lower_case_keeps_the_accents(tmp_path):
    tokenizer = load_tokenizer(str(run_command(tmp_path, "wordpiece", 600, "--lowercase")))
    assert tokenizer.decode(tokenizer.encode(["Åsa På"])[0]) == "åsa på"


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "smiles"])
def test_too_small_a_size_and_a_used_folder_are_refused(tmp_path, kind, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command(tmp_path, kind, 5)
    assert "--vocab-size 5 is too small" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["in.jsonl"]
    save(tmp_path / "learnt/vocab.txt", "mine")
    with pytest.raises(SystemExit, match="2"):
        run_command(tmp_path, kind)
    assert (tmp_path / "learnt/vocab.txt").read_text() == "mine"


def test_sampled_passages_come_from_all_over_the_text():
    kept = list(map(int, sample_passages((f"{n:05d}" for n in range(10_000)), 5_000)))
    assert len(kept) == 1000 and kept == sorted(kept)
    assert sum(kept) / 1000 == pytest.approx(5_000, rel=0.06)
    text = "word " * 999 + "x" * 4500
    assert "".join(sample_passages([text], 10**6)) == text


def test_a_character_that_no_smiles_token_takes_is_counted(tmp_path, capsys):
    source = save(tmp_path / "a.csv", "smiles\nC xC\n[U]?z")
    vocabulary = run_command(tmp_path, "smiles")
    preprocess(source, tmp_path / "a", tokenizer=vocabulary)
    out = capsys.readouterr().out
    assert "as no token fits: 2" in out and "Unknown tokens: 2 " in out


@pytest.mark.extra
@needs_shared
def test_molformers_vocabulary_gives_its_ids_and_trains_from_the_table(tmp_path):
    golden = json.loads((SHARED / "reference/golden-bert-gpt.json").read_text())
    examples = golden["budget_bert"]["smiles_tokens"]["examples"]
    vocabulary = "molformer-vocab.txt"
    tokenizer = load_tokenizer(str(SHARED / "data" / vocabulary))
    assert tokenizer.encode(list(examples)) == [example["ids"] for example in examples.values()]
    assert tokenizer.special == {"cls": 0, "sep": 1, "eos": 1, "pad": 2, "mask": 3, "unk": 2361}
    run = train(
        ROOT / "examples/configs/bert-tiny.yaml",
        f"run.dir={tmp_path}/run",
        f"tokenizer.name={SHARED}/data/{vocabulary}",
        f"data.blend={SHARED}/data/smiles-chembl.csv.gz",
        "model={layers: 1, sentence_order: false}",
        "train.steps=30",
    )
    assert series(run, "eval_loss")[-1] < 0.6 * series(run, "loss")[0]
