import gc
import os

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """What outlives a test, such as the modules that it imported, need not be searched again."""
    yield
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their objects as leaked


def pytest_configure(config):
    """The other tests see no GPU: they run several ranks, and NCCL wants one GPU each."""
    if config.option.markexpr not in ("gpu", "null_gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "slow" not in config.option.markexpr.replace("not slow", ""):
        os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # With more ranks than cores, gloo's thread pre-empts the holder of a lock and then spins on it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        import tests.preload  # noqa: F401
