"""Measure what Muon gains over AdamW, and what its update costs on a GPU.

    OMP_NUM_THREADS=1 python benchmarks/muon.py loss TRAINING_TEXT HELD_OUT_TEXT
    python benchmarks/muon.py update [CONFIG]

`loss` gives the held-out loss of AdamW at its best learning rate, and of Muon at that rate in fewer
steps. The model is a small Llama over bytes. Each run has a whole schedule of its own length.
AdamW's rate goes by factors of 2 until both neighbours of the best are worse. Muon's is not tuned.

`update` times the update of a decoder's matrices on one GPU, beside `torch.optim.Muon`, and gives
the error of both against fp64. The default is the 1B decoder.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from megalm.runtime.libraries import import_megatron

import_megatron()  # before any module that imports Megatron

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from small_llama import small_llama_sections  # noqa: E402
from workloads import MAX_MUON_SHARE  # noqa: E402

import megalm  # noqa: E402
from megalm.checkpoint.tensors import WEIGHTS, Slice  # noqa: E402
from megalm.config import ModelConfig, parse_config  # noqa: E402
from megalm.optim.muon import MOMENTUM, Muon, MuonInput  # noqa: E402
from megalm.optim.newton_schulz import iterate, orthogonalize  # noqa: E402
from megalm.parallel.shards import Shard  # noqa: E402
from megalm.run_files import read_metrics  # noqa: E402

LLAMA_1B = Path(__file__).parents[1] / "examples/configs/llama-1b.yaml"
FIRST_LR = 8e-3  # where the search for AdamW's best begins
MUON_STEP_SHARES = (0.75, 0.5)  # the lengths of Muon's runs, as shares of AdamW's
TIMED_UPDATES = 7


def print_table_header(*titles: str) -> None:
    print(f"| {' | '.join(titles)} |")
    print("|---" * len(titles) + "|")


# The `loss` command


def compare_losses(args: argparse.Namespace) -> None:
    """Tune AdamW, and say whether Muon reaches its loss in fewer steps."""
    logging.disable(logging.WARNING)
    print_table_header("Optimizer", "Peak rate", "Steps", "Held-out loss", "CPU seconds")
    lr, adamw_loss = tune_adamw(args)
    muon_losses = [
        train_and_score(args, "muon", lr, steps=round(share * args.steps))
        for share in MUON_STEP_SHARES
    ]
    for share, muon_loss in zip(MUON_STEP_SHARES, muon_losses, strict=True):
        verdict = "reaches" if muon_loss <= adamw_loss else "misses"
        print(f"In {share:.0%} of the steps, Muon {verdict} AdamW's best loss.")


def tune_adamw(args: argparse.Namespace) -> tuple[float, float]:
    """Return a learning rate that is better than both its half and its double, and its loss."""
    losses: dict[float, float] = {}  # by learning rate
    best_lr = FIRST_LR
    while untried := [lr for lr in (best_lr, best_lr / 2, best_lr * 2) if lr not in losses]:
        losses[untried[0]] = train_and_score(args, "adamw", untried[0], args.steps)
        best_lr = min(losses, key=lambda lr: losses[lr])
    return best_lr, losses[best_lr]


def train_and_score(args: argparse.Namespace, optimizer: str, lr: float, steps: int) -> float:
    """Train the small Llama, print its row of the table, and return its last held-out loss."""
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        sections = {
            "run": {"dir": f"{folder}/run", "seed": args.seed},
            **small_llama_sections(args.training, args.held_out, steps),
            "optimizer": {"name": optimizer, "lr": lr, "weight_decay": 0.1},
            "schedule": {"warmup_share": 0.1},
        }
        run = megalm.train(parse_config(sections, __file__))
        *_, last_metrics = read_metrics(run)
    loss = float(last_metrics["eval_loss"])
    cpu_seconds = time.process_time() - started
    print(f"| {optimizer} | {lr:g} | {steps} | {loss:.4f} | {cpu_seconds:.0f} |", flush=True)
    return loss


# The `update` command


def compare_updates(args: argparse.Namespace) -> None:
    """Print a table of both updates' costs, and one of their errors on each shape of matrix."""
    if not torch.cuda.is_available():
        raise SystemExit("Timing the update needs a GPU.")
    model = megalm.load_config(args.config).model
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(torch.cuda.get_device_name(), end="\n\n")

    print_table_header("Update", "Milliseconds", "3% of a step of, seconds", "Buffers, MiB")
    print_cost("megalm", build_megalm_update(model))
    print_cost("torch.optim.Muon", build_torch_update(model))
    print()
    print_table_header("Matrix", "Spectrum", "Our error", "Error of the plain bf16 way")
    for rows, columns in dict.fromkeys(layer_matrix_shapes(model)):
        print_errors(rows, columns)
    dist.destroy_process_group()


def build_megalm_update(model: ModelConfig) -> Callable[[], object]:
    """Return a function that updates the layers' matrices, as a bf16 run on one rank does."""
    shards = []
    slices = {}
    inputs = {}
    for layer in range(model.layers):
        for name, matrix in model.matrices.items():
            rows = sum(matrix.outputs)
            parameter = torch.nn.Parameter(torch.empty(rows, matrix.inputs, device="meta"))
            shard = Shard(
                key=f"decoder.layers.{layer}.{name}.weight",
                whole_shape=(rows, matrix.inputs),
                offset=(0, 0),
                parameter=parameter,
                rows=slice(0, rows),
                is_copy=False,
                role="matrix",
            )
            shards.append(shard)
            weights, momentum, gradient = torch.randn(3, matrix.weights, device="cuda")
            slices[parameter] = Slice(0, {WEIGHTS: weights, MOMENTUM: momentum})
            inputs[parameter] = MuonInput(gradient, lr=1e-3, decay=0.1)
    assert dist.group.WORLD is not None
    muon = Muon(shards, slices, model, momentum=0.95, dtype=torch.bfloat16, group=dist.group.WORLD)
    return lambda: muon.step(inputs)


def build_torch_update(model: ModelConfig) -> Callable[[], object]:
    """Return a function that updates the same matrices with `torch.optim.Muon`."""
    parameters = []
    for shape in layer_matrix_shapes(model) * model.layers:
        parameter = torch.nn.Parameter(torch.randn(shape, device="cuda"))
        parameter.grad = torch.randn_like(parameter)
        parameters.append(parameter)
    return torch.optim.Muon(parameters, adjust_lr_fn="match_rms_adamw").step


def layer_matrix_shapes(model: ModelConfig) -> list[tuple[int, int]]:
    """Return the shapes of one layer's matrices, with fused ones such as QKV taken apart."""
    return [(rows, matrix.inputs) for matrix in model.matrices.values() for rows in matrix.outputs]


def print_cost(name: str, update: Callable[[], object]) -> None:
    """Print an update's median time, the step of which that is 3%, and its temporary memory."""
    update()  # warms up
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    durations = []
    for _ in range(TIMED_UPDATES):
        started = time.perf_counter()
        update()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - started)
    seconds = statistics.median(durations)
    step_seconds = seconds / MAX_MUON_SHARE
    buffer_mib = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20
    print(f"| {name} | {1e3 * seconds:.1f} | {step_seconds:.2f} | {buffer_mib:.0f} |", flush=True)


def print_errors(rows: int, columns: int) -> None:
    """Print the errors on a random matrix, and on two in which a few directions dominate."""
    rank = min(rows, columns)
    direction_numbers = torch.arange(1, rank + 1, device="cuda")
    left = torch.randn(rows, rank, device="cuda")
    right = torch.randn(rank, columns, device="cuda")
    for power in (0, 1, 2):
        matrix = (left / direction_numbers**power) @ right
        matrix = matrix.bfloat16()[None]  # [1, rows, columns]
        exact = orthogonalize(matrix.double())
        megalm_error = relative_error(orthogonalize(matrix.clone()).bfloat16(), exact)
        plain_error = relative_error(iterate(matrix / matrix.norm()), exact)
        print(f"| {rows} x {columns} | 1/rank^{power} | {megalm_error:.4f} | {plain_error:.4f} |")


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return ((result - exact).norm() / exact.norm()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    loss = commands.add_parser("loss")
    loss.add_argument("training", type=Path)
    loss.add_argument("held_out", type=Path)
    loss.add_argument("--steps", type=int, default=400, help="of AdamW")
    loss.add_argument("--seed", type=int, default=1)
    loss.set_defaults(run=compare_losses)

    update = commands.add_parser("update")
    update.add_argument("config", type=Path, nargs="?", default=LLAMA_1B)
    update.set_defaults(run=compare_updates)

    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
