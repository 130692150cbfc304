"""Sampling the user's data: its size without repeated documents, and text to learn a tokenizer on.

A small corpus is read whole. Of a larger one, windows are read from random places.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.paths import check_source, indexed_prefix
from megalm.data.readers.input_files import list_files
from megalm.data.readers.ranges import ByteRange, RecordReader, can_seek, split_into_ranges
from megalm.data.readers.record import ReadOptions, Reject
from megalm.data.tokenizers import smiles
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.plan.recipe.copies import Window, distinct_size
from megalm.plan.renderer import Renderer
from megalm.plan.source_contents import SourceContents, hash_text, indexed_contents, raw_contents
from megalm.plan.source_sizes import estimate_token_counts, read_first_texts

_SAMPLE_CHARACTERS = 1 << 27
_SAMPLE_DOCUMENTS = 1_000_000
_WINDOW_BYTES = 1 << 16  # of a file that can be read from the middle
_HEAD_CHARACTERS = _SAMPLE_CHARACTERS // 8  # that are read of any other file among many
_TOKENIZED_CHARACTERS = 1 << 20
_INDEXED_DOCUMENTS = 20_000  # that are sampled of each indexed dataset
_HASHED_TOKENS = 512  # of such a document
_CHARACTERS_PER_TOKEN = 3.0  # assumed before there is a tokenizer
_MOLECULE_SHARE = 0.9  # of the documents, for a corpus to count as molecules


class CorpusSize(NamedTuple):
    """The size of a corpus, in which a repeated document counts once."""

    tokens: float
    documents: float
    lengths: np.ndarray  # of the sampled documents, in tokens
    copy_factor: float = 1  # the size with all copies, over that without them


@dataclass
class CorpusSample:
    """The sampled documents, and estimates of the whole corpus's size without copies."""

    texts: list[str] = field(default_factory=list)  # the distinct raw documents that were read
    characters: float = 0  # of the raw sources
    indexed: list[CorpusSize] = field(default_factory=list)
    copy_share: float = 0  # of the raw sources, how much is in copies of other documents
    share_read: float = 1  # of the raw sources
    has_conversations: bool = False  # among the raw documents
    all_texts: list[str] = field(default_factory=list)  # the same with copies and empty ones
    prefixes: dict[str, Path] = field(default_factory=dict)  # of the indexed sources, by name

    @property
    def is_molecules(self) -> bool:
        """Whether nearly all documents are SMILES strings."""
        texts = [text.strip() for text in self.texts[:1000]]
        molecules = [
            text
            for text in texts
            if len(text.split()) == 1 and not smiles.count_dropped_characters(text)
        ]
        return bool(texts) and len(molecules) >= _MOLECULE_SHARE * len(texts)

    def contents(self, tokenizer: Tokenizer, added: int) -> dict[str, SourceContents]:
        """Return the duplicates and short documents of each indexed source, and of all raw text.

        A run gives each raw document `added` tokens more, such as an end token.
        """
        by_name = {}
        for name, prefix in self.prefixes.items():
            if contents := indexed_contents(prefix, tokenizer):
                by_name[name] = contents
        if texts := self.all_texts:
            lengths = estimate_token_counts(texts, tokenizer, _TOKENIZED_CHARACTERS)
            is_whole = self.share_read >= 1
            by_name["the raw text"] = raw_contents(texts, lengths, tokenizer, added, is_whole)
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
            copy_factor = 1 / (1 - self.copy_share)
            sizes.append(
                CorpusSize(scale * lengths.sum(), scale * len(lengths), lengths, copy_factor)
            )
        tokens = float(sum(size.tokens for size in sizes))
        return CorpusSize(
            tokens=tokens,
            documents=float(sum(size.documents for size in sizes)),
            lengths=np.concatenate([size.lengths for size in sizes]),
            copy_factor=float(sum(size.copy_factor * size.tokens for size in sizes)) / tokens,
        )


def sample_corpus(
    names: Sequence[str],
    options: ReadOptions,
    skips_bad_records: bool,
    tokenizer: Tokenizer | None = None,
) -> CorpusSample:
    """Sample the sources. Raise `UserError` if one cannot be read, or if they hold no text.

    Any conversations are rendered by the chat template of `tokenizer`.
    """
    sample = CorpusSample()
    ranges = []
    for name in names:
        check_source(name, "--data")
        prefix = indexed_prefix(name, "--data")
        if prefix:
            sample.indexed.append(_sample_indexed(prefix))
            sample.prefixes[name] = prefix
        else:  # the key tells which split of a folder the run will read
            ranges += split_into_ranges(list_files([name], "data.blend"), options)
    if ranges:
        renderer = Renderer(tokenizer)
        _sample_raw_text(sample, ranges, options, skips_bad_records, renderer)
        sample.has_conversations = renderer.has_seen_conversation
    if not sample.texts and not any(size.tokens for size in sample.indexed):
        raise UserError(f"--data: there is no text in {', '.join(names)}.")
    return sample


def _sample_indexed(prefix: Path) -> CorpusSize:
    """Return the size of an indexed dataset, from random documents that are each a window.

    They tell its share of copies too, unless that has been counted.
    """
    reader = BinIdxReader(prefix)
    count = min(reader.documents, _INDEXED_DOCUMENTS)
    windows = []
    lengths = []
    for number in sorted(random.Random(0).sample(range(reader.documents), count)):
        length = reader.document_length(number)
        first_ids = reader.document(number, _HASHED_TOKENS)
        windows.append({xxhash.xxh3_64_intdigest(first_ids.tobytes(), seed=length): length})
        lengths.append(length)
    if not any(lengths):
        return CorpusSize(0, 0, np.zeros(0, dtype=int))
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
        copy_factor=1 / distinct_share,
    )


def _sample_raw_text(
    sample: CorpusSample,
    ranges: list[ByteRange],
    options: ReadOptions,
    skips_bad_records: bool,
    renderer: Renderer,
) -> None:
    """Read windows in a random order until there are enough, and put the result into `sample`."""
    places = list(_places(ranges, options))
    random.Random(0).shuffle(places)
    # A file that must be read from its start may fill the sample only if there are few others.
    max_characters = max(_HEAD_CHARACTERS, _SAMPLE_CHARACTERS // len(places))
    texts_by_hash: dict[int, str] = {}
    windows: list[Window] = []
    bytes_read = 0.0
    characters_read = 0
    documents_read = 0
    for place in places:
        if not skips_bad_records:
            _check_first_record(place, options)
        texts, share = read_first_texts([place], options, max_characters, renderer)
        characters = sum(map(len, texts))
        # Where a reader cannot tell how far it has come, a character is taken to be a byte.
        place_bytes = place.stop - place.start
        bytes_read += share * place_bytes if share else min(characters, place_bytes)
        characters_read += characters
        documents_read += len(texts)
        sample.all_texts += texts

        window_texts = {hash_text(text): text for text in texts if text and not text.isspace()}
        texts_by_hash |= window_texts
        windows.append({key: len(text) for key, text in window_texts.items()})
        if characters_read >= _SAMPLE_CHARACTERS or documents_read >= _SAMPLE_DOCUMENTS:
            break
    if not texts_by_hash:
        return
    sample.texts = list(texts_by_hash.values())
    sample.share_read = bytes_read / sum(place.stop - place.start for place in places)
    sample.characters = distinct_size(windows, sample.share_read)
    sample.copy_share = max(1 - sample.characters * sample.share_read / characters_read, 0)


def _places(ranges: list[ByteRange], options: ReadOptions) -> Iterator[ByteRange]:
    """Yield where a window may be read: short ranges if a file allows it, and else whole files."""
    for byte_range in ranges:
        if byte_range.stop - byte_range.start <= _WINDOW_BYTES or not can_seek(byte_range, options):
            yield byte_range
            continue
        for start in range(byte_range.start, byte_range.stop, _WINDOW_BYTES):
            yield replace(byte_range, start=start, stop=min(start + _WINDOW_BYTES, byte_range.stop))


def _check_first_record(place: ByteRange, options: ReadOptions) -> None:
    """Raise `UserError` if a file begins with a bad record, as it does under a wrong text key."""
    if place.start > 0:
        return
    record = next(RecordReader([place], options).records(), None)
    if isinstance(record, Reject):
        raise UserError(f"{record}. Mend it, or pass over bad records with data.on_error=skip.")
