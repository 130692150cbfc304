"""Tokenizing documents into Megatron's `.bin`/`.idx` pair.

Megatron's own builder imports torch and keeps its index in Python lists, so the pair is written
here, and read back with Megatron's `IndexedDataset`.
"""

import json
import os
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import sentencex

from megalm.data.jsonl import Document
from megalm.data.tokenizer import Tokenizer
from megalm.errors import UserError

FORMAT_VERSION = 1
_BATCH_CHARACTERS = 1 << 20
_DTYPE_CODES = {np.dtype(np.uint16): 8, np.dtype(np.int32): 4}


@dataclass(frozen=True)
class IndexOptions:
    sentence_language: str | None = None  # split into sentences, by this language's rules
    append_eod: bool = False
    add_special: bool = False


@dataclass(frozen=True)
class Summary:
    documents: int
    empty_documents: int
    sequences: int
    tokens: int

    def __str__(self) -> str:
        empty = f" ({self.empty_documents:,} empty)" if self.empty_documents else ""
        return (
            f"{self.documents:,} documents{empty}, {self.sequences:,} sequences, "
            f"{self.tokens:,} tokens"
        )


def sidecar(prefix: Path) -> Path:
    """The file beside a pair that records its format version and tokenizer."""
    return Path(f"{prefix}.megalm.json")


def write_index(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    options: IndexOptions,
    prefix: Path,
    origin: str,
) -> Summary:
    """Write `prefix.bin`, `prefix.idx` and their sidecar. A failure leaves none of them."""
    dtype = np.dtype(np.uint16 if len(tokenizer) < 65500 else np.int32)  # Megatron's rule
    final = [Path(f"{prefix}.bin"), sidecar(prefix), Path(f"{prefix}.idx")]
    partial = [Path(f"{file}.{os.getpid()}.partial") for file in final]
    lengths, document_ends = array("i"), array("q", [0])
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with partial[0].open("wb") as tokens:
            for sequences in _tokenize(documents, tokenizer, options):
                tokens.write(np.fromiter(chain.from_iterable(sequences), dtype).tobytes())
                lengths.extend(map(len, sequences))
                document_ends.append(len(lengths))
        if not lengths:
            raise UserError(f"{origin} holds no text.")
        summary = Summary(
            documents=len(document_ends) - 1,
            empty_documents=int((np.diff(document_ends) == 0).sum()),
            sequences=len(lengths),
            tokens=int(np.sum(lengths, dtype=np.int64)),
        )
        record = {
            "format_version": FORMAT_VERSION,
            "tokenizer": {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint},
        }
        partial[1].write_text(json.dumps(record | asdict(options) | asdict(summary), indent=1))
        _write_idx(partial[2], dtype, np.asarray(lengths), np.asarray(document_ends))
        # The index goes first and comes last, so it never stands beside another run's tokens.
        final[-1].unlink(missing_ok=True)
        for written, file in zip(partial, final, strict=True):
            written.replace(file)
    except OSError as error:
        raise UserError(f"Cannot write {prefix}.bin and .idx: {error.strerror}.") from None
    finally:
        for file in filter(Path.exists, partial):
            file.unlink()
    return summary


def _tokenize(
    documents: Iterable[Document], tokenizer: Tokenizer, options: IndexOptions
) -> Iterator[list[list[int]]]:
    """Each document's sequences. An empty document has none, as in Megatron-LM."""
    eod = tokenizer.require("eos", "marking document ends") if options.append_eod else None
    for batch in _batches(_texts(document, options) for document in documents):
        texts = list(chain.from_iterable(batch))
        encoded = iter(tokenizer.encode(texts, add_special=options.add_special))
        for document in batch:
            sequences = [ids for ids in islice(encoded, len(document)) if ids]
            if sequences and eod is not None:
                sequences[-1].append(eod)
            yield sequences


def _texts(document: Document, options: IndexOptions) -> list[str]:
    if isinstance(document, list):
        return document
    if options.sentence_language is None:
        return [document]
    sentences = sentencex.segment(options.sentence_language, document)
    return [stripped for sentence in sentences if (stripped := sentence.strip())]


def _batches(documents: Iterable[list[str]]) -> Iterator[list[list[str]]]:
    batch, characters = [], 0
    for document in documents:
        batch.append(document)
        characters += 1 + sum(map(len, document))
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _write_idx(file: Path, dtype: np.dtype, lengths: np.ndarray, document_ends: np.ndarray) -> None:
    byte_offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize
    with file.open("wb") as index:
        index.write(b"MMIDIDX\x00\x00")
        index.write(struct.pack("<QBQQ", 1, _DTYPE_CODES[dtype], len(lengths), len(document_ends)))
        for table in (lengths, byte_offsets, document_ends):
            index.write(table.data)
