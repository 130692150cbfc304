"""Measure the CPU seconds that a job takes to open its data, with an empty cache and a full one.

    python benchmarks/startup.py

The imports are left out. Documents have two sentences of 20 tokens, and 2% are held out at random.
"""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalm.config import RunConfig, parse_config
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.runtime.libraries import import_megatron

import_megatron()  # before any module that imports Megatron

from megalm.training.prepare import prepare_data  # noqa: E402

SENTENCES_PER_DOCUMENT = 2
SENTENCE_TOKENS = 20
BLOCK_DOCUMENTS = 100_000  # that are written at once


class Scenario(NamedTuple):
    """One row of the table: a model family and the size of its blend."""

    family: str
    sources: int
    documents: int  # in each source


SCENARIOS = [
    Scenario("gpt", sources=200, documents=300),
    Scenario("gpt", sources=2000, documents=300),
    Scenario("bert", sources=1, documents=10**6),
    Scenario("bert", sources=1, documents=10**7),
]


def write_random_source(prefix: Path, documents: int, rng: np.random.Generator) -> None:
    """Write an indexed dataset of random tokens, with a sequence for each sentence."""
    with BinIdxWriter(prefix, np.uint8) as writer:
        for first in range(0, documents, BLOCK_DOCUMENTS):
            count = min(BLOCK_DOCUMENTS, documents - first)
            sentences = count * SENTENCES_PER_DOCUMENT
            writer.add_values(rng.integers(10, 250, sentences * SENTENCE_TOKENS, dtype=np.uint8))
            writer.add_lengths(
                np.full(sentences, SENTENCE_TOKENS), np.full(count, SENTENCES_PER_DOCUMENT)
            )
        writer.commit()


def write_blend(scenario: Scenario, folder: Path) -> RunConfig:
    """Write the scenario's sources, and return a config that blends them with random weights."""
    rng = np.random.default_rng(0)
    blend: list[float | str] = []  # as in Megatron: a weight, a prefix, a weight, and so on
    for number in range(scenario.sources):
        prefix = folder / f"s{number}"
        write_random_source(prefix, scenario.documents, rng)
        weight = round(rng.uniform(0.2, 2), 8)
        blend += [weight, str(prefix)]
    sections = {
        "run": {"dir": str(folder / "run")},
        "model": {"family": scenario.family, "layers": 1, "hidden_size": 8, "heads": 1},
        "tokenizer": {"name": "demo:wordpiece"},
        "data": {"blend": blend, "split": "98,1,1", "split_order": "random", "seq_length": 64},
    }
    return parse_config(sections, __file__)


def seconds_to_open_data(config: RunConfig) -> float:
    started = time.process_time()
    prepare_data(config)
    return time.process_time() - started


def main() -> None:
    print("| Family | Sources | Documents in each | Empty cache | Full cache |")
    print("|---|---|---|---|---|")
    for scenario in SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            config = write_blend(scenario, Path(folder))
            cold = seconds_to_open_data(config)  # which fills the cache
            warm = seconds_to_open_data(config)
        family, sources, documents = scenario
        print(f"| {family} | {sources:,} | {documents:,} | {cold:.2f} | {warm:.2f} |", flush=True)


if __name__ == "__main__":
    main()
