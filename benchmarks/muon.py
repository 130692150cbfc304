"""Held-out loss of AdamW at its best learning rate, and of Muon at that rate in fewer steps.

    OMP_NUM_THREADS=1 python benchmarks/muon.py TRAINING_TEXT HELD_OUT_TEXT

The model is a small Llama over bytes. Each run has a whole schedule of its own length. AdamW's rate
goes by factors of 2 until both neighbours of the best are worse. Muon's is not tuned.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import megalm
from megalm.config import parse_config
from megalm.history import read_metrics

FIRST_RATE, SHARES = 8e-3, (0.75, 0.5)
LLAMA = {"positions": "rope", "norm": "rmsnorm", "activation": "swiglu", "bias": False}
SHAPE = {"layers": 2, "hidden_size": 64, "heads": 4, "ffn_size": 176, "tie_embeddings": False}


def held_out_loss(arguments: argparse.Namespace, name: str, lr: float, steps: int) -> float:
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        tree = {
            "run": {"dir": f"{folder}/run", "seed": arguments.seed},
            "model": {"family": "gpt", **LLAMA, **SHAPE},
            "tokenizer": {"name": "bytes"},
            "data": {
                "blend": str(arguments.training.resolve()),
                "validation": str(arguments.held_out.resolve()),
                "split": "1,0,0",
                "seq_length": 64,
            },
            "train": {
                "steps": steps,
                "global_batch_size": 32,
                "micro_batch_size": 32,
                "precision": "fp32",
            },
            "optimizer": {"name": name, "lr": lr, "weight_decay": 0.1},
            "schedule": {"warmup_share": 0.1},
            "eval": {"every": steps, "batches": 80},
        }
        *_, last = read_metrics(megalm.train(parse_config(tree, __file__)))
    loss, seconds = float(last["eval_loss"]), time.process_time() - started
    print(f"| {name} | {lr:g} | {steps} | {loss:.4f} | {seconds:.0f} |", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--steps", type=int, default=400, help="of AdamW")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    print("| Optimizer | Peak rate | Steps | Held-out loss | CPU seconds |\n" + "|---" * 5 + "|")
    best, losses = FIRST_RATE, dict[float, float]()
    while untried := [lr for lr in (best, best / 2, best * 2) if lr not in losses]:
        losses[untried[0]] = held_out_loss(arguments, "adamw", untried[0], arguments.steps)
        best = min(losses, key=losses.__getitem__)
    muon = {s: held_out_loss(arguments, "muon", best, round(s * arguments.steps)) for s in SHARES}
    for share, loss in muon.items():
        verdict = "reaches" if loss <= losses[best] else "misses"
        print(f"In {share:.0%} of the steps, Muon {verdict} AdamW's best loss.")


if __name__ == "__main__":
    main()
