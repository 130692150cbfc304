import os


def pytest_configure(config):
    """Only `-m gpu` sees a GPU: the other tests run several ranks, and NCCL wants one GPU each."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "slow" not in config.option.markexpr.replace("not slow", ""):
        os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import tests.preload  # noqa: F401
