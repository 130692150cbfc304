"""Prints the GPU and the libraries' versions as a JSON line, for `gpu_report.py`."""

import json
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from stepping import ON_NULL_GPU

from megalm.runtime.devices import peak_tflops

LIBRARIES = ("megatron-core", "transformer-engine", "transformers", "triton")


def commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "of an unknown commit"


def describe() -> dict[str, Any]:
    versions = {"megalm": commit(), "torch": torch.__version__}
    versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    name, (free, total) = torch.cuda.get_device_name(), torch.cuda.mem_get_info()
    return {
        "gpu": name,
        "gpus": torch.cuda.device_count(),
        "gib": round(total / 2**30),
        "free_gib": free / 2**30,
        "tflops": peak_tflops(name),
        "is_null": ON_NULL_GPU,
        "has_engine": find_spec("transformer_engine") is not None,
        "versions": versions,
    }


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make gpu-report GPU=null` tries the report without one.")
    print(json.dumps(describe()))
