"""Measure the time and memory that it takes to keep identical documents in the same split.

    python benchmarks/duplicates.py [--documents N] [--tokens N] [--copies SHARE]

It hashes a random corpus of short documents, and then splits that many hashes. `--hashes-only`
skips the corpus, so that a billion documents fit on a small disk.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from megalm.data.cache import Cache
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.hashes import hash_documents
from megalm.training.data.hashed_source import split_by_content

SPLIT_SHARES = [Fraction(98, 100), Fraction(1, 100), Fraction(1, 100)]
BLOCK_DOCUMENTS = 1 << 18  # the inputs are made in blocks, so that making them adds little memory
EOS = 2
IGNORED_IDS = [1, EOS, 3]  # the special tokens, which a hash leaves out


@contextmanager
def printing_cost(title: str) -> Iterator[None]:
    """Print the block's CPU time, and the process's peak memory so far."""
    started = time.process_time()
    yield
    seconds = time.process_time() - started
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{title}: {seconds:.1f} CPU seconds; the process has peaked at {peak_gib:.1f} GiB")


def write_random_corpus(folder: Path, documents: int, document_tokens: int) -> Corpus:
    """Write an indexed dataset of random documents that each end with `EOS`, and open it."""
    rng = np.random.default_rng(0)
    with BinIdxWriter(folder / "corpus", np.dtype(np.uint16)) as writer:
        for first in range(0, documents, BLOCK_DOCUMENTS):
            count = min(BLOCK_DOCUMENTS, documents - first)
            ids = rng.integers(5, 30_000, count * document_tokens, dtype=np.uint16)
            ids[document_tokens - 1 :: document_tokens] = EOS
            writer.add_values(ids)
            writer.add_lengths(np.full(count, document_tokens))
        writer.commit()
    return Corpus("corpus", folder / "corpus", Cache(folder / "cache"))


def random_hashes(documents: int, copy_share: float) -> np.ndarray:
    """Return a hash for each document. About `copy_share` of them repeat another document's."""
    rng = np.random.default_rng(0)
    hashes = rng.integers(2**64, size=documents, dtype=np.uint64)
    for first in range(0, documents, BLOCK_DOCUMENTS):
        end = min(first + BLOCK_DOCUMENTS, documents)
        count = int(copy_share * (end - first))
        originals = rng.integers(0, end, count)
        copies = rng.integers(first, end, count)
        hashes[copies] = hashes[originals]
    return hashes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10**7)
    parser.add_argument("--tokens", type=int, default=40, help="in each document")
    parser.add_argument("--copies", type=float, default=0.2, help="about this share are copies")
    parser.add_argument("--hashes-only", action="store_true")
    args = parser.parse_args()

    if not args.hashes_only:
        with tempfile.TemporaryDirectory() as folder:
            corpus = write_random_corpus(Path(folder), args.documents, args.tokens)
            title = f"Hashing {corpus.documents:,} documents of {corpus.tokens:,} tokens"
            with printing_cost(title):
                hash_documents(corpus, IGNORED_IDS)

    hashes = random_hashes(args.documents, args.copies)
    with printing_cost(f"Splitting {len(hashes):,} documents"):
        splits = split_by_content(hashes, SPLIT_SHARES, seed=None)
    print("Training, validation and test:", ", ".join(f"{len(split):,}" for split in splits))


if __name__ == "__main__":
    main()
