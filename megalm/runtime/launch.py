"""What torchrun or srun told this process. Without either it is rank 0 of 1."""

import os
import re
import subprocess
import time

from megalm.errors import UserError


def rank() -> int:
    return _number("RANK", "SLURM_PROCID", 0)


def local_rank() -> int:
    return _number("LOCAL_RANK", "SLURM_LOCALID", 0)


def world_size() -> int:
    return _number("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)


def local_world_size() -> int:
    return _number("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE", 1)


def is_in_slurm_step() -> bool:
    """A batch script also has SLURM_PROCID and SLURM_NTASKS, but only a step has this variable."""
    return "SLURM_STEP_NUM_TASKS" in os.environ


def own_cores() -> int:
    """This rank's share of those it may run on. srun may have bound it to just that share."""
    allowed = len(os.sched_getaffinity(0))
    if not _is_srun():
        return allowed // local_world_size()
    on_node = int(os.environ.get("SLURM_CPUS_ON_NODE", allowed))
    return min(allowed, int(os.environ.get("SLURM_CPUS_PER_TASK", on_node // local_world_size())))


def meeting_place() -> tuple[str, int]:
    """The host and port of the store at which the ranks find each other."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if _is_srun():
        # The first host of a list such as gpu[07-09,12],fat1.
        hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
        job, step = (int(os.environ[f"SLURM_{name}_ID"]) for name in ("JOB", "STEP"))
        return host or hosts.partition(",")[0], int(port or 20_000 + (101 * job + step) % 10_000)
    if not (host and port):
        raise UserError("WORLD_SIZE is set without MASTER_ADDR and MASTER_PORT. Use torchrun.")
    return host, int(port)


def launcher_hosts_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def slurm_seconds_left() -> float | None:
    """None outside a job, or if it has no limit. An `OSError` says why Slurm did not answer."""
    if end := os.environ.get("SLURM_JOB_END_TIME"):  # from Slurm 23.02 on
        return int(end) - time.time()
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    try:
        asking = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
        answer = subprocess.run(asking, capture_output=True, text=True, timeout=30, check=True)
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from None
    if left := re.match(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer.stdout.strip()):
        units = (86_400, 3600, 60, 1)
        return sum(int(count or 0) * unit for count, unit in zip(left.groups(), units, strict=True))
    return None


def _is_srun() -> bool:
    return is_in_slurm_step() and "RANK" not in os.environ


def _number(torchruns: str, slurms: str, default: int) -> int:
    given = os.environ.get(slurms if _is_srun() else torchruns, str(default))
    return int(re.split("[(,]", given)[0])  # Slurm counts tasks per node as in 8(x2),4
