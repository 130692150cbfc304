"""Imported once by the test process, and once by the server that forks its ranks."""

import atexit
import gc
import importlib

from megalm.runtime.libraries import import_megatron

import_megatron()
importlib.import_module("megalm.training.run")

gc.freeze()  # so that the collections between runs are quick
atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaked
