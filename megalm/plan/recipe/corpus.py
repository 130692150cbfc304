"""Sampling the user's data: its size without repeated documents, and text to learn a tokenizer on.

A small corpus is read whole. Of a larger one, windows are read from random places.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.paths import check_source, indexed_prefix
from megalm.data.readers.input_files import list_files
from megalm.data.readers.ranges import ByteRange, split_into_ranges
from megalm.data.readers.record import ReadOptions
from megalm.data.tokenizers import smiles
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.plan.recipe.copies import Window, distinct_size
from megalm.plan.renderer import Renderer
from megalm.plan.source_contents import SourceContents, hash_text, indexed_contents, raw_contents
from megalm.plan.text_sample import TextSample, sample_text
from megalm.plan.token_estimates import estimate_token_counts

_SAMPLE_CHARACTERS = 1 << 27
_SAMPLE_DOCUMENTS = 1_000_000
_TOKENIZED_CHARACTERS = 1 << 20
_INDEXED_DOCUMENTS = 20_000  # that are sampled of each indexed dataset
_HASHED_TOKENS = 512  # of such a document
_CHARACTERS_PER_TOKEN = 3.0  # assumed before there is a tokenizer
_INSPECTED_DOCUMENTS = 1000  # that tell whether a source holds molecules
_MOLECULE_SHARE = 0.9  # of the characters, for a corpus to count as molecules


class CorpusSize(NamedTuple):
    """The size of a corpus, in which a repeated document counts once."""

    tokens: float
    documents: float
    lengths: np.ndarray  # of the sampled documents, in tokens
    is_conversation: np.ndarray  # for each of those documents
    copy_factor: float = 1  # the size with all copies, over that without them


@dataclass
class CorpusSample:
    """The sampled documents, and estimates of the whole corpus's size without copies."""

    texts: list[str] = field(default_factory=list)  # the distinct raw documents that were read
    characters: float = 0  # of the raw sources
    indexed: list[CorpusSize] = field(default_factory=list)
    copy_share: float = 0  # of the raw sources, how much is in copies of other documents
    share_read: float = 1  # of the raw sources
    is_conversation: list[bool] = field(default_factory=list)  # for each of `texts`
    raw: TextSample | None = None  # all raw documents that were read, with copies and empty ones
    prefixes: dict[str, Path] = field(default_factory=dict)  # of the indexed sources, by name
    decoded: list[list[str]] = field(default_factory=list)  # some documents of each of those

    @property
    def has_conversations(self) -> bool:
        """Whether any raw document is a conversation."""
        return any(self.is_conversation)

    @property
    def is_molecules(self) -> bool:
        """Whether the raw text and each decoded source consist of SMILES strings."""
        sources = [texts for texts in (self.texts, *self.decoded) if texts]
        return bool(sources) and all(map(_are_molecules, sources))

    def decode_indexed(self, tokenizer: Tokenizer) -> None:
        """Fill in `decoded`. Raise `UserError` for a dataset that another tokenizer made."""
        for name, prefix in self.prefixes.items():
            if sidecar := Sidecar.read(prefix):
                sidecar.check_tokenizer(tokenizer, name, "--tokenizer")
            reader = BinIdxReader(prefix)
            numbers = _random_documents(reader, _INSPECTED_DOCUMENTS)
            texts = [tokenizer.decode(reader.document(n, _HASHED_TOKENS).tolist()) for n in numbers]
            self.decoded.append([text for text in texts if text])

    def contents(self, tokenizer: Tokenizer, added: int) -> dict[str, SourceContents]:
        """Return the duplicates and short documents of each indexed source, and of all raw text.

        A run gives each raw document but a conversation `added` tokens more, such as an end token.
        """
        by_name = {}
        for name, prefix in self.prefixes.items():
            if contents := indexed_contents(prefix, tokenizer):
                by_name[name] = contents
        if self.raw:
            added = 0 if self.has_conversations else added
            by_name["the raw text"] = raw_contents(self.raw, tokenizer, added)
        return by_name

    def size(self, tokenizer: Tokenizer | None) -> CorpusSize:
        """Return the size in the tokenizer's tokens, or without one a rough guess."""
        sizes = list(self.indexed)
        if self.texts:
            characters = np.array([len(text) for text in self.texts])
            if tokenizer is None:
                lengths = np.ceil(characters / _CHARACTERS_PER_TOKEN).astype(int)
            else:
                lengths = estimate_token_counts(self.texts, tokenizer, _TOKENIZED_CHARACTERS)
            scale = self.characters / characters.sum()
            raw_size = CorpusSize(
                tokens=scale * lengths.sum(),
                documents=scale * len(lengths),
                lengths=lengths,
                is_conversation=np.array(self.is_conversation, dtype=bool),
                copy_factor=1 / (1 - self.copy_share),
            )
            sizes.append(raw_size)
        tokens = float(sum(size.tokens for size in sizes))
        return CorpusSize(
            tokens=tokens,
            documents=float(sum(size.documents for size in sizes)),
            lengths=np.concatenate([size.lengths for size in sizes]),
            is_conversation=np.concatenate([size.is_conversation for size in sizes]),
            copy_factor=float(sum(size.copy_factor * size.tokens for size in sizes)) / tokens,
        )


def _are_molecules(texts: list[str]) -> bool:
    """Return whether nearly all characters of the texts are in SMILES strings."""
    lengths = [len(text) for text in texts]
    inspected = random.Random(0).choices(texts, weights=lengths, k=_INSPECTED_DOCUMENTS)
    molecules = [
        text
        for text in map(str.strip, inspected)
        if len(text.split(maxsplit=1)) == 1 and not smiles.count_dropped_characters(text)
    ]
    return len(molecules) >= _MOLECULE_SHARE * len(inspected)


def sample_corpus(
    names: Sequence[str],
    options: ReadOptions,
    skips_bad_records: bool,
    tokenizer: Tokenizer | None = None,
) -> CorpusSample:
    """Sample the sources. Raise `UserError` if one cannot be read, or if they hold no text.

    Any conversations are rendered by the chat template of `tokenizer`, which also decodes the
    indexed sources.
    """
    sample = CorpusSample()
    ranges = []
    for name in names:
        check_source(name, "--data", all_splits=True)
        prefix = indexed_prefix(name, "--data")
        if prefix:
            sample.indexed.append(_sample_indexed(prefix))
            sample.prefixes[name] = prefix
        else:  # the key tells which split of a folder the run will read
            ranges += split_into_ranges(list_files([name], "data.blend"), options)
    if ranges:
        _sample_raw_text(sample, ranges, options, skips_bad_records, Renderer(tokenizer))
    if not sample.texts and not any(size.tokens for size in sample.indexed):
        raise UserError(f"--data: there is no text in {', '.join(names)}.")
    if tokenizer:
        sample.decode_indexed(tokenizer)
    return sample


def _random_documents(reader: BinIdxReader, most: int) -> list[int]:
    """Return the numbers of up to `most` random documents, in order."""
    return sorted(random.Random(0).sample(range(reader.documents), min(reader.documents, most)))


def _sample_indexed(prefix: Path) -> CorpusSize:
    """Return the size of an indexed dataset, from random documents that are each a window.

    They tell its share of copies too, unless that has been counted.
    """
    reader = BinIdxReader(prefix)
    numbers = _random_documents(reader, _INDEXED_DOCUMENTS)
    count = len(numbers)
    windows = []
    lengths = []
    for number in numbers:
        length = reader.document_length(number)
        first_ids = reader.document(number, _HASHED_TOKENS)
        windows.append({xxhash.xxh3_64_intdigest(first_ids.tobytes(), seed=length): length})
        lengths.append(length)
    if not any(lengths):
        return CorpusSize(0, 0, np.zeros(0, dtype=int), np.zeros(0, dtype=bool))
    share_read = count / reader.documents
    if contents := indexed_contents(prefix, tokenizer=None):
        distinct_share = 1 - contents.counts["duplicate_tokens"] / reader.tokens
        distinct_documents = reader.documents - contents.counts["duplicates"]
    else:
        distinct_share = distinct_size(windows, share_read) * share_read / sum(lengths)
        distinct_documents = distinct_share * reader.documents
    return CorpusSize(
        tokens=distinct_share * reader.tokens,
        documents=distinct_documents,
        lengths=np.array(lengths),
        is_conversation=np.full(count, reader.has_conversations),
        copy_factor=1 / distinct_share,
    )


def _sample_raw_text(
    sample: CorpusSample,
    ranges: list[ByteRange],
    options: ReadOptions,
    skips_bad_records: bool,
    renderer: Renderer,
) -> None:
    """Read windows of the ranges, and put the result into `sample`."""
    read = sample_text(
        ranges, options, renderer, _SAMPLE_CHARACTERS, _SAMPLE_DOCUMENTS, skips_bad_records
    )
    texts_by_hash: dict[int, str] = {}
    windows: list[Window] = []
    for texts in read.windows.values():
        window_texts = {hash_text(text): text for text in texts if text and not text.isspace()}
        texts_by_hash |= window_texts
        windows.append({key: len(text) for key, text in window_texts.items()})
    if not texts_by_hash:
        return
    sample.raw = read
    sample.texts = list(texts_by_hash.values())
    sample.is_conversation = [renderer.is_conversation(text) for text in sample.texts]
    sample.share_read = read.share
    sample.characters = distinct_size(windows, read.share)
    characters_read = sum(map(len, read.texts))
    sample.copy_share = max(1 - sample.characters * read.share / characters_read, 0)
