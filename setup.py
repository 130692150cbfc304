from pathlib import Path

from setuptools import find_packages, setup

# For examples/clean_text.py. datatrove's own extra, `processing`, is large and pins xxhash<4.
CLEAN = ["datatrove>=0.10.1,<0.11", "orjson", "py3langid>=0.4", "regex", "stopwordsiso>=0.7"]
EMBED = ["sentence-transformers>=6.0"]  # earlier ones run the code that a local folder names
TASKS = ["lm-eval>=0.4.13"]
FINETUNE = ["accelerate>=1.1", "scikit-learn>=1.4", "seqeval>=1.2"]

setup(
    name="megalm",
    version="0.3.0",
    description="Scale-out pretraining of language models on Megatron-Core",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=[*find_packages(include=["megalm", "megalm.*"]), "megalm.examples"],
    package_dir={"megalm": "megalm", "megalm.examples": "examples"},
    package_data={
        "megalm": ["py.typed", "commands/demo.yaml"],
        "megalm.examples": ["configs/*.yaml", "slurm/*.sbatch"],
    },
    python_requires=">=3.12",
    install_requires=[
        # One minor version: the CPU shim and the checkpoint code rest on its private names.
        "megatron-core>=0.21,<0.22",
        "torch>=2.11.0a0",  # NGC's images number their builds as alpha releases
        # megatron-core imports triton without declaring it, and CPU builds of torch lack it.
        "triton; platform_system == 'Linux'",
        "backports.zstd>=1.0; python_version < '3.14'",
        "einops",  # megatron-core needs it for the process groups of hybrid sharding
        "filelock>=4.0",
        "fsspec[http]>=2024.6",
        "gigatoken>=0.10",
        "h5py>=3.10",
        "huggingface-hub>=1.0",
        "icu4py>=1.2",
        "matplotlib>=3.8",
        "numpy>=1.26",
        "omegaconf>=2.3",
        "protobuf",  # to convert a SentencePiece model
        "pyarrow>=15",
        "pydantic>=2.10",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4",
        "sentencepiece>=0.2",
        "tokenizers>=0.22",
        "transformers>=5.26",
        "xxhash>=3.0",
    ],
    extras_require={
        "clean": CLEAN,
        "embed": EMBED,
        "finetune": FINETUNE,
        "tasks": TASKS,
        "te": ["transformer-engine[pytorch,core_cu13]>=2.16"],
        # Only tests use NeMo. Its tokenizers import `torch.jit.script`, which torch 2.16 dropped.
        "nemo": ["nemo-toolkit[common]>=3.0", "torch<2.16"],
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb"],
        "test": [
            *CLEAN,
            *EMBED,
            *FINETUNE,
            *TASKS,
            "import-linter",
            "markdown-it-py",
            "mypy",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "tensorboard",
            "types-PyYAML",
            "wandb",
        ],
    },
    entry_points={"console_scripts": ["megalm = megalm.cli:main"]},
)
