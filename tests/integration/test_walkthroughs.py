"""The quick start and the walk-throughs work as printed, in one process and on tiny models."""

import contextlib
import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import transformers as hf

import megalm
from megalm.cli import main
from megalm.data import demo
from tests.downstream.helpers import mean_pooled, read_records, read_table, write_table
from tests.helpers import ROOT, SHARED, needs_shared, series
from tests.integration.swedish import BANNER, swedish_articles
from tests.models.blt.helpers import texts, write_jsonl

TWO_STEPS = "train={steps: 2, global_batch_size: 8, micro_batch_size: 8, precision: fp32}"
# One shell command: a line, with the here-document that it opens, if any.
COMMAND = re.compile(r"^.*<<'END'\n(?:.*\n)*?END$|^.+$", re.MULTILINE)
FOR_EIGHT_RANKS = ["train.micro_batch_size=1"]  # so that a tiny batch divides among them
TINY = [
    TWO_STEPS,
    "model={layers: 1, hidden_size: 32, heads: 2}",
    "data={split: '80,10,10', seq_length: 48}",
]


@pytest.fixture(autouse=True)
def work_beside_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def follow(page, overrides, until=None):
    """Run the shell and Python blocks of a page of the manual, and return the Python variables.

    `overrides` holds extra arguments, by the name of a command, a script or a config file. The page
    is read only as far as the heading `until`.
    """
    text = (ROOT / "docs" / page).read_text()
    if until:
        text = text[: text.index(f"# {until}\n")]
    variables = {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, variables)
        else:
            for command in COMMAND.findall(block.replace("\\\n", "")):
                run_command(command, overrides)
    return variables


def run_command(line, overrides):
    """Run one shell command. Training under torchrun becomes `megalm train`."""
    line = re.sub(r"^torchrun --nproc-per-node 8 examples/pretrain_\w+\.py", "megalm train", line)
    if line.startswith("megalm "):
        run_megalm(line, overrides)
    else:
        script = line.split()[1]
        line = " ".join([line, *overrides.get(script, [])])
        subprocess.run(["bash", "-c", line], check=True)


def run_megalm(line, overrides):
    """Run a line of `megalm` in this process, which saves importing torch again."""
    line, _, output_file = line.partition(" > ")
    _, command, *arguments = shlex.split(line)
    if "--config" in arguments:
        config = Path(arguments[arguments.index("--config") + 1])
        arguments += overrides.get(config.stem, [])
    arguments += overrides.get(command, [])
    if output_file:
        with Path(output_file).open("w") as output, contextlib.redirect_stdout(output):
            main([command, *arguments])
    else:
        main([command, *arguments])


def read_r2(folder):
    return json.loads(Path(folder, "megalm.json").read_text())["scores"]["r2"]


def write_tagged_sentences():
    """Write sentences in which Stockholm is a place, in CoNLL and as plain text.

    Return the sentences, and the tags of each.
    """
    sentences = []
    tags = []
    conll_blocks = []
    for text in swedish_articles(seed=0, count=200):
        words = re.findall(r"\w+|\S", f"{text[:30]} Stockholm {text[30:50]}")
        word_tags = ["B-LOC" if word == "Stockholm" else "O" for word in words]
        sentences.append(" ".join(words))
        tags.append(word_tags)
        lines = [f"{word} {tag}\n" for word, tag in zip(words, word_tags, strict=True)]
        conll_blocks.append("".join(lines))
    Path("entities.conll").write_text("\n".join(conll_blocks))
    Path("sentences.txt").write_text("\n".join(sentences))
    return sentences, tags


@pytest.mark.extra
def test_the_quick_start_learns_from_text_that_every_reader_has(capsys):
    variables = follow("quickstart.md", {})
    model = variables["write"].model
    assert type(model).__name__ == "Qwen3ForCausalLM"
    (test_loss,) = re.findall(r"corpus\S*: loss ([\d.]+)", capsys.readouterr().out)
    assert float(test_loss) < np.log(model.config.vocab_size) - 2  # far better than guessing


@pytest.mark.extra
def test_a_nemo_bert_config_is_checked_tried_and_converted():
    offline = ["tokenizer.name=demo:wordpiece"]
    follow("other-trainers.md", {"check": offline}, until="Train")
    assert Path("runs/trial/checkpoints/step_00000020").is_dir()
    native = megalm.load_config("native.yaml", offline)
    assert (native.model.layers, native.schedule.floor_steps) == (12, 50_000)


@pytest.mark.extra
def test_the_swedish_bert_walkthrough_exports_tags_and_embeds(capsys):
    Path("scraped").mkdir()
    for seed, name in enumerate(("wikipedia", "news")):
        articles = [f"{text} Stockholm är Sveriges huvudstad." for text in swedish_articles(seed)]
        write_jsonl(Path(f"scraped/{name}.jsonl"), [*articles, *articles[:5], *[BANNER] * 9])
    sentences, tags = write_tagged_sentences()
    tiny = [*TINY, "train={global_batch_size: 8, micro_batch_size: 1}", "phases.0.from_step=2"]
    follow("swedish-bert.md", {"bert-swedish": tiny, "examples/clean_text.py": ["--tasks=1"]})

    assert [record["text"] for record in read_records("corpora/news.jsonl")] == articles

    fill_mask = hf.pipeline("fill-mask", "bert-swedish")
    assert fill_mask.model.config.max_position_embeddings == 512
    assert fill_mask.tokenizer.tokenize("är") == ["är"]
    assert len(fill_mask("Det är [MASK].")) == 5
    assert [record["prediction"] for record in read_records("tagged.jsonl")] == tags
    assert pq.read_table("sentences.parquet")["text"].to_pylist() == sentences
    assert re.search(r"corpora/news.jsonl: .*sentence order accuracy", capsys.readouterr().out)
    front_matter = Path("bert-swedish/README.md").read_text().split("---")[1]
    assert "language: sv" in front_matter


def test_the_gpt_walkthrough_ends_with_a_transformers_pipeline():
    write_jsonl(Path("corpus.jsonl"), texts())
    variables = follow("gpt.md", {"gpt-125m": TINY, "check": FOR_EIGHT_RANKS})
    assert type(variables["write"].model).__name__ == "GPT2LMHeadModel"


@pytest.mark.extra
def test_the_smiles_walkthrough_embeds_molecules_and_learns_an_assay(capsys):
    rng = np.random.default_rng(0)
    oxygens = rng.integers(0, 9, 160).tolist()
    molecules = []  # eight atoms and a ring each. The assay's value is the number of oxygens
    for count in oxygens:
        groups = ["O"] * count + ["C"] * (8 - count) + ["c1ccccc1"]
        molecules.append("".join(rng.permutation(groups)))
    library = [*molecules, "C" * 700, "aspirin"]  # one is too long, and one is no SMILES
    write_table("molecules.csv", id=range(162), smiles=library)
    write_table("assay.csv", smiles=molecules, value=oxygens)
    tiny = [*TINY, "data.max_unknown=0.01"]  # for the name among the molecules
    follow("smiles-bert.md", {"bert-smiles": tiny, "check": FOR_EIGHT_RANKS})
    expected = mean_pooled("runs/bert-smiles/export", library)
    np.testing.assert_allclose(np.load("molecules.npy"), expected, atol=1e-4)
    assert "truncated to 48 tokens. The first: molecules.csv, line 162" in capsys.readouterr().out
    assert min(read_r2("assay-model"), read_r2("assay-random")) > 0.5
    predicted = [float(row["prediction"]) for row in read_table("predictions.csv")]
    assert predicted[:160] == pytest.approx(oxygens, abs=1.5)


@pytest.mark.extra
def test_the_blt_walkthrough_exports_patches_and_continues():
    documents = texts(100)
    write_jsonl(Path("corpus.jsonl"), documents[:50])
    write_jsonl(Path("new.jsonl"), documents[50:])
    overrides = {
        "entropy-small": ["train={steps: 25, global_batch_size: 8}", "model.layers=1"],
        "blt-small": [TWO_STEPS, "model.layers=1"],
    }
    follow("blt.md", overrides)
    assert Path("blt-hf/model.safetensors").exists()
    assert Path("blt-meta/entropy_model").is_dir()
    assert Path("data/corpus.patches.bin").exists()
    for run in ("space", "new"):
        assert Path(f"runs/{run}/checkpoints/step_00000002").is_dir()


@pytest.mark.extra
def test_the_adapting_walkthrough_shows_both_languages_before_and_after(capsys):
    english = [" ".join(text.split()) for text in demo.documents()]
    Path("english.txt").write_text("\n".join(english[5:65]))
    Path("news-en.txt").write_text("\n".join(english[:5]))
    Path("swedish.txt").write_text("\n".join(swedish_articles(seed=0, count=30)))
    Path("news-sv.txt").write_text("\n".join(swedish_articles(seed=1, count=3)))
    published = "HuggingFaceTB/SmolLM2-135M"  # a folder of that name comes before the Hub's model
    main(["tokenizer", "--input", "english.txt", "--kind", "bpe", "--to", published])
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    size = len(hf.AutoTokenizer.from_pretrained(published))
    config = hf.LlamaConfig(**shape, num_attention_heads=2, vocab_size=size)
    hf.LlamaForCausalLM(config).save_pretrained(published)

    follow("adapting.md", {})
    first, *_, last = series(Path("runs/smol-sv"), "eval_bits_per_byte_by_source")
    assert [Path(name).name for name in last] == ["swedish.txt", "english.txt"]
    assert all(last[name] < first[name] for name in last)
    assert "news-en.txt" in capsys.readouterr().out
    assert len(hf.AutoTokenizer.from_pretrained("smol-sv")) > size


@needs_shared
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_blt_learns_shakespeare(capsys):
    Path("corpus.jsonl").symlink_to(SHARED / "data/tinyshakespeare.jsonl")
    follow("blt.md", {}, until="Patching a large corpus")
    (bits_per_byte,) = re.findall(
        r"corpus: loss .*, bits per byte ([\d.]+)", capsys.readouterr().out
    )
    assert float(bits_per_byte) < 3.5


@needs_shared
@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_smiles_bert_fine_tunes_on_a_chembl_assay():
    compressed = (SHARED / "data/smiles-chembl.csv.gz").read_bytes()
    Path("molecules.csv").write_bytes(gzip.decompress(compressed))
    rows = [row for row in read_table("molecules.csv") if row["CHEMBL205"]]
    smiles = [row["smiles"] for row in rows]
    write_table("assay.csv", smiles=smiles, value=[row["CHEMBL205"] for row in rows])
    small = [
        "model={layers: 2, hidden_size: 64, heads: 4, vocab_size: null}",
        "schedule.warmup_steps=30",
        "train={steps: 3000, global_batch_size: 32, micro_batch_size: 32, precision: fp32}",
    ]
    follow("smiles-bert.md", {"bert-smiles": small, "check": FOR_EIGHT_RANKS})
    assert read_r2("assay-model") > max(read_r2("assay-random"), 0.2)
