"""Checking that an exported tokenizer gives the ids of training, and the texts to check it on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched, groupby, islice
from typing import Any

from megalm.config import RunConfig
from megalm.config.paths import expand_name
from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.spans import evenly_spaced
from megalm.data.paths import indexed_prefix
from megalm.data.preprocessing.premasked import are_premasked
from megalm.data.readers.input_files import is_url, list_files
from megalm.data.readers.ranges import RecordReader, split_into_ranges
from megalm.data.readers.record import ReadOptions, Reject
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.convert import METASPACE
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer, sentencepiece_proto
from megalm.errors import UserError

_FIXED_TEXTS = (
    "The Quick brown fox åt 12 Éclairs, didn't he?",
    " Två  rader,\noch ett 中文 tecken.",
    "CC(=O)Oc1ccccc1[N+](=O)[O-].Cl",
)
_MAX_SOURCES = 16
_DOCUMENTS_PER_SOURCE = 64
_CHARACTERS_PER_DOCUMENT = 4000
_TOKENS_PER_DOCUMENT = 1000
_MAX_TIED_PIECES = 4096
_TIED_PIECES_PER_TEXT = 16


def fixed_texts(tokenizer: Tokenizer) -> list[str]:
    """Return texts to check a tokenizer on, which need no data.

    Beside `_FIXED_TEXTS`, they have each added token, alone and among words, and up to
    `_MAX_TIED_PIECES` of the pieces that `tied_pieces` finds.
    """
    texts = list(_FIXED_TEXTS)
    for piece in tokenizer.added_tokens().values():
        texts += [piece, f"a {piece} b{piece}."]
    tied = tied_pieces(tokenizer)[:_MAX_TIED_PIECES]
    for pieces in batched(tied, _TIED_PIECES_PER_TEXT):
        texts.append("".join(pieces).replace(METASPACE, " "))
    return texts


def tied_pieces(tokenizer: Tokenizer) -> list[str]:
    """Return the merged pieces of a SentencePiece BPE that share their score with another.

    SentencePiece makes the leftmost of such merges first, and `tokenizers` can only rank them, so
    the two may disagree. Runs of spaces, which Llama's model ties, are not counted. Any other kind
    of tokenizer has no such pieces.
    """
    if not isinstance(tokenizer, SentencePieceTokenizer):
        return []
    proto = sentencepiece_proto(tokenizer)
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        return []
    merged = [
        entry
        for entry in proto.pieces
        if entry.type == entry.NORMAL and len(entry.piece) > 1 and entry.piece.strip(METASPACE)
    ]
    merged.sort(key=lambda entry: -entry.score)
    tied = []
    for _, entries in groupby(merged, key=lambda entry: entry.score):
        pieces = [entry.piece for entry in entries]
        if len(pieces) > 1:
            tied += pieces
    return tied


def source_texts(sources: Sequence[str], config: RunConfig, tokenizer: Tokenizer) -> list[str]:
    """Return the beginnings of some documents from up to `_MAX_SOURCES` of a run's sources.

    URLs, pre-masked samples and sources that cannot be read are skipped, so the result may be
    empty.
    """
    texts: list[str] = []
    for index in evenly_spaced(len(sources), _MAX_SOURCES):
        with suppress(UserError):
            texts += _sample_source(sources[index], config, tokenizer)
    return texts


def _sample_source(name: str, config: RunConfig, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield the beginnings of some documents of one source, which may be indexed or raw.

    Yield nothing for a URL or for BERT's pre-masked samples. Bad records are skipped.
    """
    prefix = indexed_prefix(name, "data.blend")
    if prefix:
        reader = BinIdxReader(prefix)
        for number in evenly_spaced(reader.documents, _DOCUMENTS_PER_SOURCE):
            yield tokenizer.decode(reader.document(number, _TOKENS_PER_DOCUMENT).tolist())
        return

    if is_url(expand_name(name, "data.blend")):
        return
    files = list_files([name], "data.blend", quiet=True)
    if are_premasked(files):
        return
    options = ReadOptions.from_config(config.data)
    records = RecordReader(split_into_ranges(files, options), options).records()
    for record in islice(records, _DOCUMENTS_PER_SOURCE):
        if not isinstance(record, Reject):
            document = record[0]
            text = document if isinstance(document, str) else " ".join(document)
            yield text[:_CHARACTERS_PER_DOCUMENT]


def first_difference(hf_tokenizer: Any, expected_ids: Mapping[str, list[int]]) -> str | None:
    """Describe where a tokenizer of `transformers` first gives other ids, or return None.

    `expected_ids` maps texts to their ids. Any BPE dropout of `hf_tokenizer` is turned off.
    """
    if hf_tokenizer.is_fast and getattr(hf_tokenizer.backend_tokenizer.model, "dropout", None):
        hf_tokenizer.backend_tokenizer.model.dropout = None
    for text, expected in expected_ids.items():
        actual = hf_tokenizer(text, verbose=False)["input_ids"]
        if actual == expected:
            continue
        position = 0
        while actual[position : position + 1] == expected[position : position + 1]:
            position += 1
        shown = slice(position, position + 8)
        return (
            f"from token {position} of {text[:60]!r}, its tokenizer gives {actual[shown]}, and "
            f"megalm {expected[shown]}"
        )
    return None
