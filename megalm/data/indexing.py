"""Tokenizing documents into an indexed dataset."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import sentencex

from megalm.data.jsonl import Document
from megalm.data.pair import PairWriter, Summary
from megalm.data.tokenizer import Tokenizer
from megalm.errors import UserError

FORMAT_VERSION = 1
_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class IndexOptions:
    sentence_language: str | None = None  # split into sentences, by this language's rules
    append_eod: bool = False
    add_special: bool = False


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
    with PairWriter(prefix, dtype) as pair:
        for sequences in _tokenize(documents, tokenizer, options):
            pair.add_document(sequences)
        summary = pair.summary()
        if not summary.sequences:
            raise UserError(f"{origin} holds no text.")
        record = {
            "format_version": FORMAT_VERSION,
            "tokenizer": {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint},
        }
        description = json.dumps(record | asdict(options) | asdict(summary), indent=1)
        pair.commit({sidecar(prefix): description})
    return summary


def _tokenize(
    documents: Iterable[Document], tokenizer: Tokenizer, options: IndexOptions
) -> Iterator[list[list[int]]]:
    """Each document's sequences. An empty document has none, as in Megatron-LM."""
    start = tokenizer.document_start
    marks_ends = options.append_eod or start is not None
    eod = tokenizer.require("eos", "marking document ends") if marks_ends else None
    for batch in _batches(_texts(document, options) for document in documents):
        texts = list(chain.from_iterable(batch))
        encoded = iter(tokenizer.encode(texts, add_special=options.add_special))
        for document in batch:
            sequences = [ids for ids in islice(encoded, len(document)) if ids]
            if start is not None:
                sequences = sequences or [[]]
                sequences[0].insert(0, start)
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
