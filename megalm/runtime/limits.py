"""The limit on open files, which the ranks' sockets and the sources share."""

import os
import resource
from contextlib import suppress

from megalm.errors import UserError
from megalm.runtime import launch

# For each rank, the store's host has four sockets, and every rank one in each of two gloo groups.
_STORE_SOCKETS, _GLOO_SOCKETS = 4, 2
_OTHERS = 128
_AMPLE = 1 << 16  # some programs close every descriptor up to the limit before they start another


def allow_sockets() -> None:
    """Raise the soft limit, and refuse a launch for which the hard one is too low."""
    ranks, is_own = launch.world_size(), not launch.launcher_hosts_the_store()
    needed = _OTHERS + ranks * (_STORE_SOCKETS + _GLOO_SOCKETS * is_own)
    wanted = max(_AMPLE, 2 * needed)
    if not is_own:
        with suppress(OSError):
            _raise_limit(os.getppid(), wanted)
    if (limit := _raise_limit(0, wanted)) < needed and ranks > 1:
        raise UserError(
            f"{ranks} ranks need at least {needed:,} open files in one process, and the hard limit "
            f"is {limit:,} (ulimit -Hn). Remove any `ulimit -n` from the job script, or have the "
            "limit raised."
        )


def files_to_keep_open() -> int:
    """How many descriptors the sources may hold."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (soft - _OTHERS - launch.world_size() * (_STORE_SOCKETS + _GLOO_SOCKETS)) // 4


def _raise_limit(process: int, wanted: int) -> int:
    """Process 0 is this one."""
    soft, hard = resource.prlimit(process, resource.RLIMIT_NOFILE)
    soft = max(soft, min(wanted, hard))
    resource.prlimit(process, resource.RLIMIT_NOFILE, (soft, hard))
    return soft
