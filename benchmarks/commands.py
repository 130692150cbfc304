"""CPU and wall seconds of every command, each in a new process, on a small and a large input.

    OMP_NUM_THREADS=1 python benchmarks/commands.py [--megabytes 20 | --text FILE] [COMMAND ...]

The large corpus is made of shuffled words of the demo's text, unless `--text` names a JSONL file
with a `text` key. The small one is its first 200 records. The models are the tiny examples, so the
times are those of all that surrounds the arithmetic. A command whose output another needs is run
first, even if it was not asked for. `--tokenizer` needs the hub, unless it names a folder.
"""

import argparse
import json
import os
import random
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import yaml

from megalm.data import demo

CONFIGS = Path(__file__).parents[1] / "examples/configs"
SMALL_RECORDS = 200
SHORT = "train.steps=2 eval.batches=1 data.blend=corpus.jsonl"


class Size(NamedTuple):
    phases: int
    records: int  # that a model reads
    tokens: int  # that it generates
    steps: int  # in the metrics of a report
    width: int  # of the GPT


class Case(NamedTuple):
    command: str  # a {field} is one of `Size`, or the tokenizer
    needs: tuple[str, ...] = ()
    has_large: bool = True


SIZES = {"small": Size(2, 20, 10, 2, 64), "large": Size(1000, 2000, 500, 100_000, 512)}
CHECK = "check --config gpt-tiny.yaml tokenizer.name={tokenizer}"
PREFIX = "indexed_text_document"
CASES = {
    "--help": Case("--help", has_large=False),
    "examples": Case("examples --to copies", has_large=False),
    "doctor": Case("doctor", has_large=False),
    "demo": Case("demo train.steps=10 run.dir=demo", has_large=False),
    "check": Case("check --config phases.yaml"),
    "check --suggest": Case("check --config phases.yaml --world-size 8 --gpu-memory 80 --suggest"),
    "check, new tokenizer": Case(CHECK, has_large=False),
    "check, known tokenizer": Case(CHECK, ("check, new tokenizer",), has_large=False),
    "convert": Case("convert --config phases.yaml"),
    "tokenizer": Case("tokenizer --input corpus.jsonl --kind bpe --vocab-size 1000 --to bpe"),
    "preprocess": Case(
        "preprocess --input corpus.jsonl --output-prefix indexed --tokenizer-model {tokenizer} "
        "--append-eod --workers 1",
        ("check, new tokenizer",),
    ),
    "data info": Case(f"data info {PREFIX}", ("preprocess",)),
    "data merge": Case(f"data merge {PREFIX} {PREFIX} --to merged", ("preprocess",)),
    "data prepare": Case(f"data prepare --config gpt-tiny.yaml {SHORT} run.dir=gpt"),
    "train": Case(
        f"train --config gpt-tiny.yaml {SHORT} run.dir=gpt model.hidden_size={{width}} "
        "model.max_positions=512",
        ("data prepare",),
    ),
    "train, BERT on raw text": Case(f"train --config bert-tiny.yaml {SHORT} run.dir=bert"),
    "train, entropy model": Case(f"train --config entropy-small.yaml {SHORT} run.dir=entropy"),
    "check, train.init_from": Case(
        "check --config gpt-tiny.yaml train.init_from=gpt model.hidden_size={width} "
        "model.max_positions=512",
        ("train",),
    ),
    "data show": Case("data show gpt --step 2", ("train",)),
    "eval": Case("eval bert --data records.jsonl", ("train, BERT on raw text",)),
    "generate": Case("generate gpt --prompt The --max-tokens {tokens}", ("train",)),
    "export": Case("export gpt --to exported", ("train",)),
    "report": Case("report long", ("train",)),
    "patch": Case(
        "patch --input records.jsonl --output-prefix patched --entropy-model entropy "
        "--threshold 5.5",
        ("train, entropy model",),
    ),
    "embed": Case("embed bert --input records.jsonl --to out.npy", ("train, BERT on raw text",)),
    "finetune": Case(
        "finetune bert --train records.jsonl --label label --epochs 1 --to tuned",
        ("train, BERT on raw text",),
    ),
    "predict": Case("predict tuned --input records.jsonl --to predicted.jsonl", ("finetune",)),
}


def write_made_up_text(file: Path, megabytes: float) -> None:
    rng, words = random.Random(0), " ".join(demo.documents()).split()
    with file.open("w") as out:
        while out.tell() < megabytes * 1e6:
            lengths = [rng.randint(5, 25) for _ in range(rng.randint(2, 20))]
            text = " ".join(" ".join(rng.choices(words, k=n)).capitalize() + "." for n in lengths)
            out.write(json.dumps({"text": text}) + "\n")


def write_inputs(folder: Path, text: Path, size: Size, is_small: bool) -> None:
    shutil.copytree(CONFIGS, folder)
    with text.open() as lines, (folder / "corpus.jsonl").open("w") as out:
        out.writelines(islice(lines, SMALL_RECORDS if is_small else None))
    with text.open() as lines, (folder / "records.jsonl").open("w") as out:
        for number, line in enumerate(islice(lines, size.records)):
            record = {"text": json.loads(line)["text"][:200], "label": "ab"[number % 2]}
            out.write(json.dumps(record) + "\n")
    tree = yaml.safe_load((CONFIGS / "gpt-tiny.yaml").read_text())
    tree["data"]["blend"] = "corpus.jsonl"
    tree["train"]["steps"] = 10 * size.phases + 10
    tree["phases"] = [
        {"from_step": 10 * number, "train": {"global_batch_size": 32 * (1 + number % 4)}}
        for number in range(1, size.phases + 1)
    ]
    tree["train"]["global_batch_size"] = 32
    (folder / "phases.yaml").write_text(yaml.safe_dump(tree))


def write_long_run(folder: Path, steps: int) -> None:
    """Copy the GPT's run, with the metrics of so many steps."""
    shutil.copytree(folder / "gpt", folder / "long")
    file = folder / "long/metrics.jsonl"
    lines = map(json.loads, file.read_text().splitlines())
    first = next(line for line in lines if "loss" in line)
    with file.open("w") as out:
        for step in range(1, steps + 1):
            line = first | {"step": step, "tokens": step * first["tokens"], "loss": 2 + 5 / step}
            out.write(json.dumps(line) + "\n")


class Runner:
    """Runs the cases at one size, each once."""

    def __init__(self, folder: Path, size: Size, tokenizer: str) -> None:
        self._folder, self._size, self._tokenizer = folder, size, tokenizer
        self._results: dict[str, str] = {}

    def result(self, name: str) -> str:
        """Return a table cell with the CPU and wall seconds."""
        if name not in self._results:
            if "failed" in map(self.result, CASES[name].needs):
                return "failed"
            if name == "report":
                write_long_run(self._folder, self._size.steps)
            self._results[name] = self._time(CASES[name].command)
        return self._results[name]

    def _time(self, command: str) -> str:
        command = command.format(tokenizer=shlex.quote(self._tokenizer), **self._size._asdict())
        # megalm's own cache starts empty, and the hub's stays where it is.
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        caches = {"HF_HOME": str(usual / "huggingface"), **os.environ}
        caches["XDG_CACHE_HOME"] = str(self._folder / "cache")
        cpu, wall = children_cpu_seconds(), time.perf_counter()
        words = [sys.executable, "-m", "megalm", *shlex.split(command)]
        done = subprocess.run(words, cwd=self._folder, env=caches, capture_output=True, text=True)
        if done.returncode:
            print(f"megalm {command}\n{done.stderr[-2000:]}", file=sys.stderr)
            return "failed"
        return f"{children_cpu_seconds() - cpu:.1f} ({time.perf_counter() - wall:.1f})"


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help="such as check; default: all")
    parser.add_argument("--megabytes", type=float, default=20, help="of made-up text")
    parser.add_argument("--text", type=Path, help="a JSONL file in place of that")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="hub name or folder")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder to work in")
    arguments = parser.parse_args()
    starts = tuple(arguments.commands) or ("",)
    if not (names := [name for name in CASES if name.startswith(starts)]):
        parser.error(f"the commands are: {'; '.join(CASES)}")
    tokenizer = arguments.tokenizer
    if Path(tokenizer).exists():
        tokenizer = str(Path(tokenizer).resolve())

    with tempfile.TemporaryDirectory() as temporary:
        root = (arguments.keep or Path(temporary)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        text = arguments.text or root / "text.jsonl"
        if not arguments.text:
            write_made_up_text(text, arguments.megabytes)
        for label, size in SIZES.items():
            write_inputs(root / label, text, size, is_small=label == "small")
        small, large = (Runner(root / label, size, tokenizer) for label, size in SIZES.items())
        print("| Command | Small: CPU (wall) seconds | Large |\n|---|---|---|")
        failed = False
        for name in names:
            cells = small.result(name), large.result(name) if CASES[name].has_large else ""
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            failed |= "failed" in cells
    sys.exit(failed)


if __name__ == "__main__":
    main()
