"""Time the whole `megalm preprocess` command with and without `--dedup`, at two sizes.

    python benchmarks/dedup.py [--documents 200000] [--words 30] [--tokenizer NAME] [--repeats 3]

The documents are random words of the demo text, and a tenth of them copy an earlier one. Short
documents under a quick tokenizer are the hardest case, as the work of `--dedup` is per document.
Each figure is the least of the repeats. CPU time is that of all the command's processes.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import NamedTuple

from megalm.data.tokenizers.load import load_tokenizer

COPY_SHARE = 0.1


class Seconds(NamedTuple):
    wall: float
    cpu: float


def write_corpus(file: Path, documents: int, words: int) -> None:
    """Write JSONL, in which each document follows from a seed that a copy shares."""
    vocabulary = " ".join(topics.values()).split()
    rng = random.Random(0)
    with file.open("w") as stream:
        for number in range(documents):
            seed = rng.randint(0, number) if rng.random() < COPY_SHARE else number
            text = " ".join(random.Random(seed).choices(vocabulary, k=words))
            stream.write(json.dumps({"text": text}) + "\n")


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(corpus: Path, flags: list[str]) -> Seconds:
    """Preprocess the corpus with the tokenizer in its folder."""
    command = [sys.executable, "-m", "megalm", "preprocess", f"--input={corpus}", *flags]
    command.append(f"--output-prefix={corpus.with_suffix('')}")
    command.append(f"--tokenizer-model={corpus.parent}")
    cpu_before = cpu_seconds_of_children()
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return Seconds(time.perf_counter() - started, cpu_seconds_of_children() - cpu_before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=200_000, help="and ten times as many")
    parser.add_argument("--words", type=int, default=30, help="in each document")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with TemporaryDirectory() as folder:
        load_tokenizer(args.tokenizer).save(Path(folder))
        corpus = Path(folder, "corpus.jsonl")
        for documents in (args.documents, 10 * args.documents):
            write_corpus(corpus, documents, args.words)
            plain = []
            dedup = []
            for _ in range(args.repeats):  # by turns, so that other load falls on both
                plain.append(time_command(corpus, []))
                dedup.append(time_command(corpus, ["--dedup"]))
            result: dict[str, float] = {"documents": documents}
            for clock in Seconds._fields:
                plain_seconds = min(getattr(seconds, clock) for seconds in plain)
                dedup_seconds = min(getattr(seconds, clock) for seconds in dedup)
                result[f"{clock}_s"] = round(plain_seconds, 2)
                result[f"dedup_{clock}_s"] = round(dedup_seconds, 2)
                result[f"{clock}_ratio"] = round(dedup_seconds / plain_seconds, 3)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
