"""Training speed on one GPU: real tokens per second, MFU and peak memory, beside other trainers.

    python benchmarks/throughput.py [gpt:megalm gpt:megatron bert:megalm ...] [--peers SCRIPT]

A `megalm` case is the real trainer with its default kernels, reading random tokens from indexed
files. Any other case goes to the peers' script, which takes case names and prints one JSON line
for each. Every case runs in a process of its own, one after another.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from megalm.data.indexing import IndexJob, write_index
from megalm.data.reading.files import list_files
from megalm.data.tokenizer_files import load_tokenizer

ROOT = Path(__file__).resolve().parent.parent
PEER_SCRIPTS = (ROOT / ".gpu/peers.py", ROOT.parent / "shared/gpu/peers.py")
PEERS = ("megatron", "hf", "compiled")
MICRO_BATCHES = 8
STEPS = 30  # to warm up and to empty the loader's queue, and as many again to time
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]

Result = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    model: dict[str, Any]
    vocabulary: int
    rows: int  # in a micro-batch
    length: int
    precision: str
    sentences: int  # in a document
    sentence_tokens: tuple[int, int]


BASE = {"layers": 12, "hidden_size": 768, "heads": 12}
BERT = {"family": "bert", "masking": {"unit": "token"}}
SMILES = BERT | {"layers": 8, "hidden_size": 512, "heads": 8, "sentence_order": False}
WORKLOADS = {
    "gpt": Workload({"family": "gpt"} | BASE, 50304, 16, 2048, "bf16", 1, (500, 4000)),
    "bert": Workload(BERT | BASE | {"short_rows": 0.1}, 32000, 62, 512, "fp16", 1000, (10, 40)),
    "smiles": Workload(SMILES, 2368, 512, 128, "bf16", 1, (18, 68)),
}


def write_data(work: Workload, folder: Path, tokens: int) -> None:
    words = np.array([f"w{n}" for n in range(work.vocabulary - len(SPECIAL))])
    (folder / "vocab.txt").write_text("\n".join([*SPECIAL, *words]))
    rng = np.random.default_rng(0)
    documents = 1 + 2 * tokens // (work.sentences * sum(work.sentence_tokens))
    lengths = rng.integers(*work.sentence_tokens, size=(documents, work.sentences))
    texts = ([" ".join(rng.choice(words, length)) for length in row] for row in lengths)
    tokenizer = load_tokenizer(str(folder / "vocab.txt"))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    files = list_files([str(folder / "text.jsonl")], "the benchmark")
    write_index(IndexJob("the benchmark", files, tokenizer), folder / "data")


def measure_ours(case: str, shrink: bool, gpu: str) -> Result | None:
    work = WORKLOADS[case.partition(":")[0]]
    model = work.model | ({"layers": 1, "hidden_size": 16, "heads": 2} if shrink else {})
    rows, length, steps = (2, 32, 2) if shrink else (work.rows, work.length, STEPS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(work, folder, tokens=MICRO_BATCHES * rows * length)
        config = {
            "run": {"dir": str(folder / "run")},
            "model": model,
            "tokenizer": {"name": str(folder / "vocab.txt")},
            "data": {"blend": str(folder / "data"), "split": "100,0,0", "seq_length": length},
            "train": {
                "steps": 2 * steps,
                "global_batch_size": MICRO_BATCHES * rows,
                "micro_batch_size": rows,
                "precision": work.precision,
            },
            "optimizer": {"lr": 1e-4, "initial_loss_scale": 1024},
            "log": {"every": steps},
        }
        (folder / "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "megalm", "train", "--config", str(folder / "config.json")]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(done.stdout, file=sys.stderr)
        if done.returncode:
            return None
        lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    # One line covers the warm-up and the next all timed steps, so waits for data count in full.
    last = json.loads(lines[-1])
    return {
        "case": case,
        "tokens_per_s": round(last["tokens_per_s"]),
        "mfu": round(last["mfu"], 4) if "mfu" in last else None,
        "peak_gib": round(last["peak_memory_gib"], 1) if "peak_memory_gib" in last else None,
        "loss": last["loss"],
        "gpu": gpu,
    }


def gpu_name() -> str:
    """Asked in another process, so that this one holds no GPU memory."""
    program = "from megalm.runtime.devices import device_name; print(device_name())"
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def measure_peer(case: str, script: Path) -> Result | None:
    done = subprocess.run([sys.executable, script, case], stdout=subprocess.PIPE, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    return json.loads(lines[-1]) if lines else None


def print_table(cases: list[str], results: dict[str, Result]) -> None:
    table = Table("case", "real tokens/s", "MFU", "peak GiB", "against the fastest peer", box=None)
    for case in cases:
        if (result := results.get(case)) is None:
            table.add_row(case, "failed")
            continue
        workload, speed = case.partition(":")[0], result["tokens_per_s"]
        peers = [
            results[name]["tokens_per_s"] for p in PEERS if (name := f"{workload}:{p}") in results
        ]
        # A peer is credited with the same needed work for each real token as we are.
        ours = results.get(f"{workload}:megalm", {})
        mfu = ours["mfu"] * speed / ours["tokens_per_s"] if ours.get("mfu") else None
        table.add_row(
            case,
            f"{speed:,}",
            "-" if mfu is None else f"{mfu:.1%}",
            str(result["peak_gib"] or "-"),
            f"{speed / max(peers):.2f}x" if peers else "-",
        )
    Console(width=100).print(table)


def main() -> None:
    known = [f"{workload}:{trainer}" for workload in WORKLOADS for trainer in ("megalm", *PEERS)]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"default: all of {' '.join(known)}")
    parser.add_argument("--peers", type=Path, default=next(filter(Path.exists, PEER_SCRIPTS), None))
    parser.add_argument("--shrink", action="store_true", help="tiny models, to try it on a CPU")
    args = parser.parse_args()
    cases = args.cases or [case for case in known if args.peers or case.endswith(":megalm")]
    for case in cases:
        if case not in known:
            parser.error(f"unknown case {case}; choose from {' '.join(known)}")
        if not case.endswith(":megalm") and not args.peers:
            parser.error(f"{case} needs the peers' script: name it with --peers")
    gpu = gpu_name()
    if not args.shrink and gpu == "CPU":
        parser.error("there is no GPU; --shrink tries the script without one")

    results = {}
    for case in cases:
        is_ours = case.endswith(":megalm")
        result = measure_ours(case, args.shrink, gpu) if is_ours else measure_peer(case, args.peers)
        if result is not None:
            print(json.dumps(result), flush=True)
            results[case] = result
    print_table(cases, results)
    sys.exit(len(results) < len(set(cases)))


if __name__ == "__main__":
    main()
