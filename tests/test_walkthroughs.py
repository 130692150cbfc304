"""The manual's commands and programs as they stand there, in one process and on tiny models."""

import csv
import gzip
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from megalm.cli import main
from megalm.data import demo
from tests.blt.making import texts, write_jsonl
from tests.helpers import ROOT, SHARED, needs_shared

BATCH = "train={steps: 2, global_batch_size: 8, micro_batch_size: 8, precision: fp32}"
TINY = [
    BATCH,
    "model={layers: 1, hidden_size: 32, heads: 2}",
    "data={split: '80,10,10', seq_length: 48}",
]


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")


def follow(page, overrides, until=None):
    """`overrides` go to the commands that have a config, by its name. Returns the variables."""
    text, names = (ROOT / "docs" / page).read_text().partition(until or "\0")[0], {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
            continue
        for line in block.replace("\\\n", "").splitlines():
            line = re.sub(
                r"^torchrun --nproc-per-node 8 examples/pretrain_\w+\.py", "megalm train", line
            )
            program, *words = shlex.split(line)
            assert program == "megalm"
            if "--config" in words:
                words += overrides.get(Path(words[words.index("--config") + 1]).stem, [])
            main(words)
    return names


def write_table(name, **columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def test_swedish_bert(capsys):
    Path("corpora").mkdir()
    for n, name in enumerate(("wikipedia", "news")):
        articles = [f"{text} Stockholm är Sveriges huvudstad." for text in demo.documents()[n:40:2]]
        write_jsonl(Path(f"corpora/{name}.jsonl"), articles)
    tiny = [*TINY, "train={global_batch_size: 8, micro_batch_size: 1}", "phases.0.from_step=2"]
    names = follow("swedish-bert.md", {"bert-swedish": tiny})
    assert names["fill"].model.config.max_position_embeddings == 512
    assert names["fill"].tokenizer.tokenize("är") == ["är"]
    assert re.search(r"corpora/news.jsonl: .*sentence order accuracy", capsys.readouterr().out)
    assert "language: sv" in Path("bert-swedish/README.md").read_text().split("---")[1]


def test_gpt():
    write_jsonl(Path("corpus.jsonl"), texts())
    assert type(follow("gpt.md", {"gpt-125m": TINY})["write"].model).__name__ == "GPT2LMHeadModel"


def test_smiles_bert():
    rng = np.random.default_rng(0)
    oxygens = rng.integers(0, 9, 160).tolist()
    molecules = ["".join(rng.permutation([*"O" * n, *"C" * (8 - n), "c1ccccc1"])) for n in oxygens]
    write_table("molecules.csv", id=range(160), smiles=molecules)
    write_table("assay.csv", smiles=molecules, value=oxygens)
    names = follow("smiles-bert.md", {"bert-smiles": TINY})
    alone = names["encoder"](**names["tokenizer"]("CCO", return_tensors="pt")).last_hidden_state
    torch.testing.assert_close(names["embeddings"][0], alone[0].mean(dim=0))
    assert names["explained"] > 0.5


def test_blt():
    write_jsonl(Path("corpus.jsonl"), texts(50))
    judge = ["train={steps: 25, global_batch_size: 8}", "model.layers=1"]
    follow("blt.md", {"entropy-small": judge, "blt-small": [BATCH, "model.layers=1"]}, "Space and")
    assert Path("blt-hf/model.safetensors").exists() and Path("blt-meta/entropy_model").is_dir()


@needs_shared
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_blt_learns_shakespeare(capsys):
    Path("corpus.jsonl").symlink_to(SHARED / "data/tinyshakespeare.jsonl")
    follow("blt.md", {}, "Space and")
    (bits,) = re.findall(r"corpus: loss .*, bits per byte ([\d.]+)", capsys.readouterr().out)
    assert float(bits) < 3.5


@needs_shared
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_smiles_bert_fine_tunes_on_a_chembl_assay():
    Path("molecules.csv").write_bytes(
        gzip.decompress((SHARED / "data/smiles-chembl.csv.gz").read_bytes())
    )
    with Path("molecules.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["CHEMBL205"]]
    write_table(
        "assay.csv", smiles=[r["smiles"] for r in rows], value=[r["CHEMBL205"] for r in rows]
    )
    small = [
        "model={layers: 2, hidden_size: 64, heads: 4, vocab_size: null}",
        "schedule.warmup_steps=30",
    ]
    small += ["train={steps: 500, global_batch_size: 32, micro_batch_size: 32, precision: fp32}"]
    names = follow("smiles-bert.md", {"bert-smiles": small})
    print(len(rows), "molecules")
    assert names["explained"] > 0.2
