"""All-reduces among fresh processes of this node: `python -m megalm.runtime.handshake`."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

_SECONDS = 120


def sum_of_ranks(group: Any = None) -> None:
    """On a group of all ranks, which this process has joined. Raises unless the sum is right."""
    size, device = dist.get_world_size(), "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    values = torch.full((1 << 20,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(values, group=group)
    if not (values == size * (size + 1) / 2).all():
        raise RuntimeError(f"the all-reduce of {size} ranks gave a wrong sum")


def among_new_processes(count: int) -> None:
    """They cannot hang this one, as a faulty NCCL would."""
    with TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:  # noqa: PTH123
        command = [sys.executable, "-m", __name__, f"{folder}/store", str(count)]
        ranks = [subprocess.Popen([*command, str(n)], stdout=log, stderr=log) for n in range(count)]
        try:
            for rank in ranks:
                if rank.wait(_SECONDS):
                    log.seek(0)
                    raise RuntimeError(log.read().strip().rpartition("\n")[2] or "a rank crashed")
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"the ranks did not finish within {_SECONDS} s") from None
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def _main(store: str, size: str, rank: str) -> None:
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(rank))
        os.environ["LOCAL_RANK"] = rank  # NCCL's GPU, from torch 2.15
    backend = "nccl" if has_gpu else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=int(rank), world_size=int(size))
    sum_of_ranks(dist.new_group(backend="gloo"))  # as saving does
    sum_of_ranks()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
