"""The checks of `megalm doctor`: what this machine has, whether it can train, and what to fix.

They list the software and the GPUs, and then try a collective and two training steps. Under a
launcher, those span all ranks, and the run folder is tried too.
"""

import platform
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
import torch.distributed as dist
from megatron.core.utils import get_te_version

from megalm.config import Layout, Precision, RunConfig, parse_config
from megalm.kernels.attention import flash_supports
from megalm.kernels.compiling import why_not_compile
from megalm.parallel.groups import host_group, process_groups
from megalm.runtime import collective_test, launch, libraries
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import DTYPES, claim_device, current_device, has_bf16, wait_for_device
from megalm.runtime.rendezvous import describe_ranks
from megalm.runtime.watchdog import Watchdog
from megalm.training.data.loader import Loader
from megalm.training.kernel_selection.selection import with_checked_kernels
from megalm.training.prepare import Job, prepare
from megalm.training.train_module import TrainModule

_TIMEOUT_MINUTES = 3.0  # how long a rank may take to join, or be stuck
_HEAD_DIM = 64  # of the tiny model that is trained
_TIMED_ALL_REDUCES = 5

_TRAINING_STEP_FIX = "Try train={kernels: torch, compile: false}."
_TRANSFORMER_ENGINE_FIX = (
    "pip install --no-build-isolation 'transformer-engine[pytorch,core_cu13]', or use the "
    "Dockerfile. It is optional."
)
_APEX_FIX = (
    "Build github.com/NVIDIA/apex with its CUDA extensions; PyPI's apex is another program. "
    "It is optional, and adds nothing to Transformer Engine."
)
_NETWORK_FIX = (
    "Name the cluster's network interface in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, give a "
    "container shared memory (--ipc=host), and set NCCL_DEBUG=INFO to see more."
)
_RUN_FOLDER_FIX = "Put run.dir on a file system that all nodes mount."


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report."""

    state: Literal["ok", "missing", "FAILED"]  # a run can do without what is only missing
    subject: str
    detail: str
    fix: str = ""


def examine(run_dir: Path | None = None) -> Iterator[Finding]:
    """Run all checks, and yield each finding as soon as it is known. This is collective.

    `run_dir` is a folder that all nodes must share. Without it, the current folder is tried.
    """
    yield _check_software()
    yield _check_gpus()
    yield _check_nccl()
    yield _check_library(
        "Transformer Engine", "transformer_engine", get_te_version, _TRANSFORMER_ENGINE_FIX
    )
    yield _check_library("Apex", "apex", lambda: "with its CUDA extensions", _APEX_FIX)
    if torch.cuda.is_available():
        yield _check_compiler()

    coordinator = Coordinator.for_all_ranks(_TIMEOUT_MINUTES)
    with closing(coordinator), Watchdog(coordinator, _TIMEOUT_MINUTES).watching():
        yield from _run_check("Collective", partial(_check_collectives, coordinator), _NETWORK_FIX)
        if coordinator.size > 1:
            yield _check_shared_folder(run_dir, coordinator)
        check_training = partial(_check_training, coordinator)
        yield from _run_check("Training step", check_training, _TRAINING_STEP_FIX)


def _run_check(subject: str, check: Callable[[], list[Finding]], fix: str) -> list[Finding]:
    """Return the findings of `check`, or a failed finding with `fix` if it raises."""
    try:
        return check()
    except Exception as error:  # any error at all is what the doctor is there to report
        return [Finding("FAILED", subject, f"{type(error).__name__}: {error}", fix)]


def _check_software() -> Finding:
    """Report the versions of Python and the main packages."""
    packages = [f"{name} {version(name)}" for name in ("torch", "megatron-core", "transformers")]
    return Finding("ok", "Software", f"Python {platform.python_version()}, {', '.join(packages)}")


def _check_gpus() -> Finding:
    """Report how many GPUs of each kind torch sees, or the likely reason why it sees none."""
    if torch.cuda.is_available():
        counts = Counter(_describe_gpu(index) for index in range(torch.cuda.device_count()))
        detail = "; ".join(f"{count} x {kind}" for kind, count in counts.items())
        return Finding("ok", "GPUs", f"{detail}; CUDA {torch.version.cuda}")
    if torch.version.cuda is None:
        fix = "This torch is built without CUDA. Install a CUDA build."
    elif shutil.which("nvidia-smi"):
        fix = (
            f"Check CUDA_VISIBLE_DEVICES, that the job was given GPUs, and that nvidia-smi shows "
            f"CUDA {torch.version.cuda} or later."
        )
    else:
        fix = (
            "Run this on a GPU node; in a container, with --gpus all (Docker) or --nv (Apptainer)."
        )
    return Finding("missing", "GPUs", "none, so training runs on the CPU", fix)


def _describe_gpu(index: int) -> str:
    """Return a GPU's name, memory and compute capability."""
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"


def _check_nccl() -> Finding:
    """Report the version of NCCL that torch was built with."""
    if not dist.is_nccl_available():
        return Finding("missing", "NCCL", "not in this torch", "Install a CUDA build of torch.")
    detail = ".".join(str(number) for number in torch.cuda.nccl.version())
    if not torch.cuda.is_available():
        detail += "; a CPU uses gloo"
    return Finding("ok", "NCCL", detail)


def _check_library(subject: str, package: str, describe: Callable[[], object], fix: str) -> Finding:
    """Report whether an optional package could be imported. If so, `describe` gives the detail."""
    problem = libraries.unusable.get(package)
    if problem is None:
        return Finding("ok", subject, str(describe()))
    if not torch.cuda.is_available():
        fix = f"On a GPU: {fix}"
    return Finding("missing", subject, problem, fix)


def _check_compiler() -> Finding:
    """Report whether `torch.compile` works here."""
    problem = why_not_compile()
    if problem is None:
        return Finding("ok", "torch.compile", "works")
    return Finding("missing", "torch.compile", problem, "Install gcc, g++ and Python's headers.")


def _check_collectives(coordinator: Coordinator) -> list[Finding]:
    """Try an all-reduce on the backends that a run uses, and raise if one fails.

    Under a launcher of several ranks, the all-reduce spans those ranks, and a second finding gives
    its bandwidth. Otherwise it spans new processes: one for each GPU, or two on a CPU.
    """
    bandwidth_findings = []
    ranks = launch.world_size()
    if ranks > 1:
        claim_device("fp32", coordinator)
        data_parallel_layout = Layout((1,), data=ranks)  # one pipeline stage of one layer
        with process_groups(data_parallel_layout, _TIMEOUT_MINUTES):
            collective_test.check_all_reduce(host_group())  # over gloo, which saving needs
            collective_test.check_all_reduce()
            bandwidth_findings.append(_measure_bandwidth(coordinator))
    else:
        gpus = torch.cuda.device_count()
        ranks = gpus if gpus else 2
        collective_test.check_all_reduce_in_subprocesses(ranks)
    backend = "NCCL, and one over gloo" if torch.cuda.is_available() else "gloo"
    detail = f"an all-reduce of {ranks} rank(s) over {backend}"
    return [Finding("ok", "Collective", detail), *bandwidth_findings]


def _measure_bandwidth(coordinator: Coordinator) -> Finding:
    """Time an all-reduce, and report its bus bandwidth on the slowest rank.

    Bus bandwidth is the figure that nccl-tests reports. It does not fall with the number of ranks.
    """
    mebibytes = 256 if torch.cuda.is_available() else 16
    values = torch.zeros(mebibytes * 2**20 // torch.float32.itemsize, device=current_device())

    def time_all_reduce() -> float:
        start_time = time.perf_counter()
        dist.all_reduce(values)
        wait_for_device()
        return time.perf_counter() - start_time

    time_all_reduce()  # the first one also connects the ranks, so it does not count
    total_seconds = sum(time_all_reduce() for _ in range(_TIMED_ALL_REDUCES))
    seconds = max(coordinator.gather(total_seconds)) / _TIMED_ALL_REDUCES

    ranks = coordinator.size
    bus_bytes = values.nbytes * 2 * (ranks - 1) / ranks  # what each rank of a ring sends
    gb_per_second = bus_bytes / seconds / 1e9
    detail = f"{gb_per_second:,.2f} GB/s on the bus: {mebibytes} MiB in {1000 * seconds:,.1f} ms"
    return Finding("ok", "All-reduce", detail)


def _check_shared_folder(run_dir: Path | None, coordinator: Coordinator) -> Finding:
    """Report whether all ranks share `run_dir`, or the current folder if that is None.

    A problem is "FAILED" for a folder that the user named, and only "missing" for the current one.
    """
    folder = Path() if run_dir is None else run_dir
    try:
        node_count, missing_ranks = _write_from_every_rank(folder, coordinator)
    except OSError as error:
        problem = f"cannot write to {folder.absolute()}: {error.strerror}"
    else:
        if not missing_ranks:
            detail = f"{folder.absolute()} is shared by {node_count} node(s)"
            return Finding("ok", "Run folder", detail)
        ranks = describe_ranks(missing_ranks)
        problem = f"{ranks} cannot see rank 0's files in {folder.absolute()}"
    if run_dir is None:
        return Finding(
            "missing", "Run folder", problem, f"{_RUN_FOLDER_FIX} Try it with --run-dir."
        )
    return Finding("FAILED", "Run folder", problem, _RUN_FOLDER_FIX)


def _write_from_every_rank(folder: Path, coordinator: Coordinator) -> tuple[int, list[int]]:
    """Have each rank write a file into a temporary folder that rank 0 makes, as in a save.

    Return the number of nodes, and the ranks whose files rank 0 does not find. If `folder` does not
    exist yet, its nearest existing parent is tried.
    """

    def make_scratch_folder(cleanup: ExitStack) -> Path:
        parent = next(path for path in (folder, *folder.parents) if path.exists())
        temporary = TemporaryDirectory(prefix=".megalm-", dir=parent, ignore_cleanup_errors=True)
        name = Path(cleanup.enter_context(temporary)).name
        return parent / name  # a relative `folder` stays relative, as each rank would resolve it

    def write_file_and_name_host(scratch: Path) -> str:
        if scratch.is_dir():
            (scratch / str(coordinator.rank)).touch()
        return socket.gethostname()

    def ranks_without_file(scratch: Path) -> list[int]:
        return [rank for rank in range(coordinator.size) if not (scratch / str(rank)).exists()]

    with ExitStack() as cleanup:
        scratch = coordinator.run_on_rank0(partial(make_scratch_folder, cleanup))
        hosts = coordinator.run_on_every_rank(partial(write_file_and_name_host, scratch))
        missing_ranks = coordinator.run_on_rank0(partial(ranks_without_file, scratch))
    return len(set(hosts)), missing_ranks


def _check_training(coordinator: Coordinator) -> list[Finding]:
    """Train a tiny GPT for two steps on one batch, with the default kernels.

    Raise `ArithmeticError` unless the loss falls.
    """
    precision = _best_precision()
    with TemporaryDirectory() as scratch:
        config = _tiny_config(run_dir=f"{scratch}/run").with_train(precision=precision)
        job = prepare(config, Layout.from_config(config, launch.world_size()))
        with process_groups(job.layout, _TIMEOUT_MINUTES) as groups:
            job = with_checked_kernels(job, groups, coordinator, tick=lambda: None)
            train_module = TrainModule(job, groups)
            (batches,) = Loader(job, groups.dp.rank()).training_batches(job.datasets.train, 0, 1)
            first_loss = train_module.step(batches).scores.loss
            second_loss = train_module.step(batches).scores.loss
    has_fallen = second_loss < first_loss  # it is false for a NaN too
    if not has_fallen:
        raise ArithmeticError(f"the loss went from {first_loss} to {second_loss}")
    kernels = job.kernels.describe()
    detail = f"loss {first_loss:.2f}, then {second_loss:.2f}, in {precision} on {kernels}"
    return [
        Finding("ok", "Attention", _describe_attention(job)),
        Finding("ok", "Training step", detail),
    ]


def _best_precision() -> Precision:
    """Return the precision that a run on this device would normally use."""
    if has_bf16():
        return "bf16"
    return "fp16" if torch.cuda.is_available() else "fp32"


def _tiny_config(run_dir: str) -> RunConfig:
    """Return the config of a two-layer GPT on the demo text, with one micro-batch for each rank."""
    settings = {
        "run": {"dir": run_dir},
        "model": {"family": "gpt", "layers": 2, "hidden_size": 2 * _HEAD_DIM, "heads": 2},
        "tokenizer": {"name": "bytes"},
        "data": {"blend": "demo:text", "split": "100", "seq_length": 128, "workers": 0},
        "train": {"global_batch_size": 4 * launch.world_size(), "micro_batch_size": 4},
        # With these two, the first step updates the weights, even in fp16.
        "optimizer": {"initial_loss_scale": 128},
        "schedule": {"warmup_steps": 0},
    }
    return parse_config(settings, "megalm doctor")


def _describe_attention(job: Job) -> str:
    """Return which attention kernels the job's kernel set uses on this device."""
    if "cuDNN attention" in job.kernels.describe():
        return "cuDNN, through Transformer Engine"
    if flash_supports(DTYPES[job.config.train.precision], _HEAD_DIM):
        return "torch's FlashAttention, or another kernel where that suits a micro-batch better"
    return "torch's SDPA"
