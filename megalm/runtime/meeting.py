"""How a launch's ranks find each other."""

import itertools
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from megalm.errors import TrainingError
from megalm.runtime import launch
from megalm.runtime.limits import allow_sockets

FOREVER = timedelta(days=7)  # the watchdog decides when a wait is too long
_LEAST_WAIT = 60.0  # seconds
_met: list[dist.Store] = []  # once in a process, however many runs it trains
_numbers = itertools.count()


def new_store(minutes: float | None = None) -> dist.Store:
    """An empty one that all ranks share, on its own connection. They have so long to start."""
    allow_sockets()
    if launch.world_size() == 1:
        return dist.HashStore()
    if not _met and dist.is_initialized():
        _met.append(dist.distributed_c10d._get_default_store())
    elif not _met:
        _met.append(_meet(max(60 * minutes, _LEAST_WAIT) if minutes else FOREVER.total_seconds()))
    return dist.PrefixStore(f"megalm{next(_numbers)}", _met[0].clone())


def _meet(seconds: float) -> dist.Store:
    """A store of this launch alone, once every rank has come.

    torchrun keeps its store over restarts, with the addresses of ranks that are gone, and its count
    of restarts differs between nodes. So rank 0 hands each rank a new prefix.
    """
    (host, port), timeout = launch.meeting_place(), timedelta(seconds=seconds)
    hosts = launch.rank() == 0 and not launch.launcher_hosts_the_store()
    try:
        store = dist.TCPStore(host, port, is_master=hosts, timeout=timeout, wait_for_workers=False)
        prefix = _welcome(store, seconds) if launch.rank() == 0 else _arrive(store)
    except dist.DistError as error:
        raise TrainingError(
            f"Rank {launch.rank()} could not meet rank 0 at {host}:{port} "
            f"({str(error).splitlines()[0]}). MASTER_ADDR and MASTER_PORT choose another place."
        ) from None
    # NCCL's ranks meet here too, where a stage may wait for one that is still compiling.
    store.set_timeout(FOREVER)
    return dist.PrefixStore(prefix, store)


def named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _welcome(store: dist.Store, seconds: float) -> str:
    prefix, end = uuid.uuid4().hex, time.monotonic() + seconds
    absent = list(range(1, launch.world_size()))
    while absent := [rank for rank in absent if not store.check([f"{prefix}/here/{rank}"])]:
        if time.monotonic() > end:
            raise TrainingError(f"{named(absent)} did not start within {seconds:g} s.")
        for rank in absent:
            if store.check([f"hello/{rank}"]):
                store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", prefix)
        time.sleep(0.05)
    return prefix


def _arrive(store: dist.Store) -> str:
    name = uuid.uuid4().hex
    store.set(f"hello/{launch.rank()}", name)
    prefix = store.get(f"welcome/{name}").decode()
    store.set(f"{prefix}/here/{launch.rank()}", "")
    return prefix
