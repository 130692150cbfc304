"""Time the whole `megalm preprocess` command against `tokenizers`' `encode_batch_fast` alone.

    python benchmarks/preprocess.py [--input FILE ...] [--megabytes 70] [--no-scaling]

Both use every core. The command gets the tokenizer's name as a user would type it, and has used it
before. By default the text is the source of the installed Python packages, in which nothing repeats
on purpose. `--input` takes JSONL or plain text, which is repeated only if it is short of the size.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers

from megalm.data.tokenizers.convert import to_fast_backend
from megalm.data.tokenizers.load import load_tokenizer

TOKENIZERS = ["openai-community/gpt2", "google-bert/bert-base-cased", "FacebookAI/xlm-roberta-base"]
PLAIN_DOCUMENT_CHARACTERS = 2000
LIBRARY_BATCH_DOCUMENTS = 2000
UINT16_VOCAB_LIMIT = 65500  # the ids of a smaller vocabulary are stored as uint16
# This program runs a command and prints its CPU seconds and peak memory in KiB. A child inherits
# its parent's peak, so the command must be started from a small process.
PRINT_USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


@dataclass
class Usage:
    """What some work took. The peak is that of the largest process, if it was measured."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_mib: float = 0.0


def read_documents(files: Iterable[Path]) -> Iterator[str]:
    """Yield the records of JSONL files, and the text of any others in parts of a fixed length."""
    for file in files:
        if file.suffix == ".jsonl":
            with file.open(encoding="utf-8") as lines:
                yield from (json.loads(line)["text"] for line in lines)
            continue
        text = file.read_text(encoding="utf-8", errors="replace")
        for offset in range(0, len(text), PLAIN_DOCUMENT_CHARACTERS):
            yield text[offset : offset + PLAIN_DOCUMENT_CHARACTERS]


def write_corpus(documents: Iterator[str], megabytes: float, file: Path) -> list[str]:
    """Write documents as JSONL, repeating them until the file is large enough, and return them."""
    texts = []
    with file.open("wb") as stream:
        for text in cycle(documents):
            stream.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            texts.append(text)
            if stream.tell() >= megabytes * 1e6:
                break
    return texts


def time_command(corpus: Path, tokenizer_name: str) -> Usage:
    """Run `megalm preprocess`, which writes its dataset beside the corpus."""
    command = [sys.executable, "-m", "megalm", "preprocess", f"--input={corpus}"]
    command.append(f"--output-prefix={corpus.with_suffix('')}")
    command.append(f"--tokenizer-model={tokenizer_name}")
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", PRINT_USAGE, *command])
    cpu_seconds, peak_kib = map(float, output.split())
    return Usage(time.perf_counter() - started, cpu_seconds, peak_kib / 1024)


def time_library(
    texts: list[str], backend: tokenizers.Tokenizer, megalm_ids: np.ndarray
) -> tuple[Usage, bool]:
    """Return the time inside the library's calls, and whether it gives exactly `megalm_ids`."""
    usage = Usage()
    offset = 0
    ids_agree = True
    for batch in batched(texts, LIBRARY_BATCH_DOCUMENTS):
        started = time.perf_counter()
        cpu_started = time.process_time()
        encodings = backend.encode_batch_fast(batch)
        usage.seconds += time.perf_counter() - started
        usage.cpu_seconds += time.process_time() - cpu_started
        ids = [token for encoding in encodings for token in encoding.ids]
        if ids != megalm_ids[offset : offset + len(ids)].tolist():
            ids_agree = False
        offset += len(ids)
    return usage, ids_agree and offset == len(megalm_ids)


def time_loading(name: str) -> tuple[float, float]:
    """Return the CPU seconds in which megalm and `tokenizers` load a tokenizer that was used."""
    started = time.process_time()
    tokenizer = load_tokenizer(name)
    tokenizer.encode(["a"])  # a cached tokenizer is parsed when it is first used
    megalm_seconds = time.process_time() - started
    definition = to_fast_backend(tokenizer).to_str()
    started = time.process_time()
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.encode("a")
    return megalm_seconds, time.process_time() - started


def measure_tokenizer(
    name: str, corpus: Path, texts: list[str], args: argparse.Namespace
) -> dict[str, Any]:
    """Return the JSON line of one tokenizer. All files are written beside `corpus`."""
    folder = corpus.parent
    tokenizer = load_tokenizer(name)  # the first use, which fills the user's cache
    load_seconds, library_load_seconds = time_loading(name)
    command = time_command(corpus, name)
    dtype = np.uint16 if len(tokenizer) < UINT16_VOCAB_LIMIT else np.int32
    megalm_ids = np.fromfile(folder / f"{corpus.stem}_text_document.bin", dtype)
    library, ids_agree = time_library(texts, to_fast_backend(tokenizer), megalm_ids)
    result = {
        "tokenizer": name,
        "cores": len(os.sched_getaffinity(0)),
        "mb_per_s": round(args.megabytes / command.seconds, 2),
        "library_mb_per_s": round(args.megabytes / library.seconds, 2),
        "ratio": round(library.seconds / command.seconds, 2),
        "cpu_s": round(command.cpu_seconds, 2),
        "library_cpu_s": round(library.cpu_seconds, 2),
        "load_cpu_s": round(load_seconds, 2),
        "library_load_cpu_s": round(library_load_seconds, 2),
        "ids_agree": ids_agree,
        "peak_mib": round(command.peak_mib, 2),
    }
    if not args.no_scaling:
        large_corpus = folder / "large.jsonl"
        large_corpus.write_bytes(corpus.read_bytes() * 10)
        large = time_command(large_corpus, name)
        result["time_at_10x"] = round(large.seconds / command.seconds, 2)
        result["peak_at_10x"] = round(large.peak_mib / command.peak_mib, 2)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--input", nargs="+", type=Path, default=[])
    add("--megabytes", type=float, default=70)
    add("--tokenizers", nargs="+", default=TOKENIZERS)
    add("--no-scaling", action="store_true", help="skip the run on 10 times as much")
    args = parser.parse_args()

    files = args.input or sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    documents = read_documents(files)
    with TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        texts = write_corpus(documents, args.megabytes, corpus)
        for name in args.tokenizers:
            print(json.dumps(measure_tokenizer(name, corpus, texts, args)), flush=True)


if __name__ == "__main__":
    main()
