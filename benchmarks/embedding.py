"""`megalm embed` at an input and at ten times that: time, memory, and agreement with transformers.

python benchmarks/embedding.py MODEL TABLE.csv COLUMN [--records N]
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

CHECKED = 200  # records


def embed(model: str, texts: list[str], folder: Path) -> tuple[np.ndarray, float, float]:
    """The vectors, the seconds, and the most MiB that the process held."""
    table, to = folder / "input.csv", folder / f"{len(texts)}.npy"
    with table.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([text] for text in ("text", *texts))
    command = [sys.executable, "-m", "megalm", "embed", model, f"--input={table}", f"--to={to}"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    return np.load(to, mmap_mode="r"), time.perf_counter() - started, usage.ru_maxrss / 1024


def least_cosine(model: str, texts: list[str], vectors: np.ndarray) -> float:
    import torch  # only now, as a child's peak memory starts from its parent's
    from transformers import AutoModel, AutoTokenizer

    encoder, tokenizer = AutoModel.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    cosines = []
    for at in range(0, len(texts), max(len(texts) // CHECKED, 1)):
        with torch.no_grad():
            inputs = tokenizer(texts[at], truncation=True, return_tensors="pt")
            theirs = encoder(**inputs).last_hidden_state[0].mean(dim=0)
        ours = torch.tensor(vectors[at])
        cosines.append(float(torch.cosine_similarity(ours.double(), theirs.double(), dim=0)))
    return min(cosines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "table", "column"):
        parser.add_argument(name)
    parser.add_argument("--records", type=int, default=20_000)
    args = parser.parse_args()
    with Path(args.table).open(newline="", encoding="utf-8") as stream:
        given = [row[args.column] for row in csv.DictReader(stream)]
    with TemporaryDirectory() as folder:
        for count in (args.records, 10 * args.records):
            texts = list(islice(cycle(given), count))
            vectors, seconds, peak = embed(args.model, texts, Path(folder))
            print(f"{count:,} records: {seconds:.0f} s, {peak:,.0f} MiB", flush=True)
        print(f"Least cosine: {least_cosine(args.model, texts, vectors):.7f}")


if __name__ == "__main__":
    main()
