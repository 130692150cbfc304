"""Installs megalm into an environment whose GPU libraries must stay as they are, such as NGC's.

pip's own constraints, as that image sets them in PIP_CONSTRAINT, stay in force. It ends with
`megalm doctor`, so an installation that cannot train fails here.
"""

import os
import subprocess
import sys
from importlib import invalidate_caches
from importlib.metadata import distributions, requires
from pathlib import Path
from tempfile import NamedTemporaryFile

KEPT = ("torch", "triton", "pytorch-triton", "transformer-engine", "apex")


def kept_versions() -> list[str]:
    invalidate_caches()
    return [f"{name}=={found.version}" for name in KEPT for found in distributions(name=name)]


def install(*arguments: str, constraints: str = "") -> None:
    files = f"{os.environ.get('PIP_CONSTRAINT', '')} {constraints}".strip()
    command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", *arguments]
    subprocess.run(command, env=os.environ | {"PIP_CONSTRAINT": files}, check=True)


def main() -> None:
    before = kept_versions()
    install("--no-deps", str(Path(__file__).resolve().parent.parent))
    invalidate_caches()
    needed = [line for line in requires("megalm") or [] if "extra ==" not in line]
    if any(line.startswith("pytorch-triton") for line in before):  # PyPI's would overwrite it
        needed = [line for line in needed if not line.startswith("triton")]
    if any(found.version.startswith("1.") for found in distributions(name="numpy")):
        needed.append("pyarrow<22")  # later ones may need NumPy 2, and do not tell pip
    with NamedTemporaryFile("w") as pins:
        pins.write("\n".join(before))
        pins.flush()
        install(*needed, constraints=pins.name)
    if lost := set(before) - set(kept_versions()):
        sys.exit(f"pip replaced {', '.join(sorted(lost))}")
    subprocess.run([sys.executable, "-m", "megalm", "doctor"], check=True, cwd="/")


if __name__ == "__main__":
    main()
