"""examples/clean_text.py removes what was planted in a corpus, and megalm reads what is left."""

import gzip
import json
import runpy
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

from megalm import UserError
from megalm.cli import main
from megalm.commands import reading_flags
from megalm.data.readers.input_files import list_files
from tests.helpers import ROOT, SHARED, needs_shared
from tests.integration.swedish import BANNER, swedish_articles

pytestmark = pytest.mark.extra

SCRIPT = str(ROOT / "examples/clean_text.py")
ARGUMENTS = ["--input=scraped/*", "--language=sv", "--to=clean", "--work=work", "--tasks=3"]
ARTICLES = swedish_articles(seed=0)
NEAR_COPIES = [f"Publicerad i går. {text.upper()}" for text in ARTICLES[:4]]
ENGLISH = "The farmer sold his old boat by the lake, and the teacher painted it in the autumn."
SPAM = "Köp billiga skor på nätet redan i dag!\n" * 30
SHORT = " ".join(ARTICLES[9].split()[:45])
REPORT = """\
         31 read
          2 removed: unreadable
          2 removed: language
          1 removed: quality
          1 removed: repetition
          5 removed: duplicates
         20 kept"""

# It logs its arguments, and runs the job's array at once. Every job's id is its line in the log.
SBATCH = """#!/bin/bash
set -e
script="${@: -1}"
echo "$(sed -n 's/^#SBATCH --job-name=//p' "$script") $*" >> sbatch.log
if grep -q launch_pickled_pipeline "$script"; then
    for task in $(seq 0 "$(sed -n 's/^#SBATCH --array=0-//p' "$script")"); do
        SLURM_ARRAY_TASK_ID=$task SLURM_NODELIST=node bash "$script" >&2
    done
fi
echo "Submitted batch job $(wc -l < sbatch.log)"
"""


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture(autouse=True)
def scraped(tmp_path, monkeypatch):
    """Write a dirty corpus. Its first third is all junk, so that one task keeps nothing."""
    monkeypatch.chdir(tmp_path)
    Path("scraped").mkdir()
    junk = jsonl([ENGLISH, "", SPAM, SHORT]) + '{"text": null}\n{"text": "' + "x" * 25_000 + "\n"
    Path("scraped/a.jsonl").write_text(junk)
    Path("scraped/b.jsonl").write_text(jsonl([*ARTICLES, ARTICLES[5]]))
    Path("scraped/c.csv").write_text("text\n" + "".join(f'"{t}"\n' for t in NEAR_COPIES), "utf-8")


def clean(*arguments):
    command = [sys.executable, SCRIPT, *ARGUMENTS, "--workers=2", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def read_folder(folder, key="text"):
    records = []
    for file in sorted(Path(folder).iterdir()):
        with gzip.open(file) as lines:
            records += [json.loads(line)[key] for line in lines]
    return records


def assert_is_cleaned():
    report = Path("work/report.txt").read_text().splitlines()
    assert report[:-1] == REPORT.splitlines()
    assert not Path("clean/00000.jsonl.gz").exists()
    assert read_folder("clean") == ARTICLES
    assert read_folder("work/removed/unreadable", "line") == [5, 6]
    assert read_folder("work/removed/language", "filter_reason") == ["en", "empty"]
    assert read_folder("work/removed/repetition") == [SPAM]
    assert read_folder("work/removed/quality") == [SHORT]
    assert read_folder("work/removed/duplicates") == [ARTICLES[5], *NEAR_COPIES]


def test_planted_junk_is_removed_and_megalm_indexes_the_rest():
    result = clean()
    assert result.returncode == 0, result.stderr
    assert Path("work/report.txt").read_text() in result.stdout
    assert_is_cleaned()

    main(["preprocess", "--input=clean", "--tokenizer=bytes", "--output-prefix=out", "--workers=1"])
    dataset = IndexedDataset("out_text_document")
    framed_lengths = [len(text.encode()) + 2 for text in ARTICLES]  # with a start and an end token
    assert dataset.sequence_lengths.tolist() == framed_lengths

    assert clean().stdout == result.stdout
    assert_is_cleaned()
    Path("scraped/b.jsonl").write_text(jsonl([BANNER]))
    stale = clean("--min-words=5")
    assert stale.returncode == 2
    assert "differs in --min-words, --input" in stale.stderr


@pytest.mark.exhaustive
def test_slurm_jobs_wait_for_each_other_and_give_the_same_result(monkeypatch):
    Path("bin").mkdir()
    mocks = {
        "sbatch": SBATCH,
        "srun": '#!/bin/bash\nexec "${@: -2}"\n',
        "scontrol": "#!/bin/bash\necho node\n",
    }
    for name, script in mocks.items():
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:/usr/bin:/bin")

    result = clean("--slurm-partition=cpu")
    assert result.returncode == 0, result.stderr
    assert_is_cleaned()
    submitted = Path("sbatch.log").read_text()
    arrays = submitted.splitlines()[::2]  # each is followed by a job that merges its statistics
    assert len(arrays) == 5
    for earlier_job, line in zip((1, 3, 5, 7), arrays[1:], strict=True):
        assert f"--dependency=afterok:{earlier_job} " in line

    assert "20 kept" in clean("--slurm-partition=cpu").stdout
    assert Path("sbatch.log").read_text() == submitted


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--language=swedish", "--language must be one of"),
        ("--tasks=0", "--tasks"),
        ("--work=clean/work", "neither inside the other"),
        ("--input=.", "outside the input"),
        ("--to=chat.jsonl", "chat.jsonl exists"),
        ("--input=chat.jsonl", "chat.jsonl holds conversations"),
        ("--input=cut.jsonl.gz", "cut.jsonl.gz"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_output(argument, message):
    Path("chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Hej"}]}\n')
    Path("cut.jsonl.gz").write_bytes(gzip.compress(jsonl(ARTICLES).encode())[:-200])
    result = clean(argument)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not Path("clean").exists()


def test_a_folders_held_out_file_is_named_as_left_out():
    Path("splits").mkdir()
    Path("splits/train.jsonl").write_text(jsonl(ARTICLES[:2]))
    Path("splits/test.jsonl").write_text(jsonl(ARTICLES[2:4]))
    result = clean("--input=splits", "--tasks=1")
    assert read_folder("clean") == ARTICLES[:2]
    assert "leaving out 1 file(s) of other splits" in result.stderr
    assert "test.jsonl" in result.stderr


@pytest.mark.parametrize("failed_stage", ["filter", "dedup"])
def test_no_output_lacks_the_share_of_a_failed_task(failed_stage):
    """Slurm starts a stage once the last array of the one before has succeeded."""
    script = runpy.run_path(SCRIPT)
    parser = ArgumentParser()
    reading_flags.add_arguments(parser, on_error=False)
    work = Path("work").resolve()
    work.mkdir()
    settings = Namespace(
        work=work, to=Path("clean"), language="sv", min_words=50, tasks=3, workers=1
    )
    arguments = parser.parse_args([], settings)
    stages = script["build_stages"](arguments, list_files(["scraped/*"], "--input"))
    done = [name for name, _, _ in stages].index(failed_stage) + 1
    script["run_locally"](arguments, stages[:done])
    (work / f"logs/{failed_stage}/completions/00001").unlink()
    with pytest.raises(UserError, match=f"1 task.* of the stage {failed_stage} .* such as 00001"):
        script["run_locally"](arguments, stages[done:])
    assert not Path("clean").exists()
    script["run_locally"](arguments, stages)
    assert_is_cleaned()


def run_filters(texts, min_words):
    """Return the texts that pass the filters for Swedish."""
    script = runpy.run_path(SCRIPT)
    arguments = Namespace(work=Path("work"), language="sv", min_words=min_words)
    documents = [script["make_document"]({"text": text, "file": "a"}) for text in texts]
    for step in script["build_filters"](arguments).values():
        documents = step.run(documents)
    return [document.text for document in documents]


def test_a_short_text_is_not_taken_for_a_repetitive_one():
    assert run_filters([BANNER, SPAM], min_words=5) == [BANNER]


@needs_shared
def test_the_filters_keep_real_swedish():
    lines = (SHARED / "data/swedish-talbanken.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    assert run_filters(texts, min_words=50) == texts
