"""Encoding each distinct word only once, for tokenizers such as BERT's and XLM-R's.

A word here runs from a space up to the next one, and under BERT a punctuation mark is a word too.
For the tokenizers that `word_rules` accepts, a text's ids are those of its words, end to end.
`tokenizers` encodes every new word, so the ids are that library's. NumPy and Arrow do all that is
done for each occurrence of a word, since Python would need half the time of `tokenizers` for that.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from megalm.data.tokenizers import word_rules

_MAX_CACHE_BYTES = 64 << 20  # a fuller cache is emptied, and the common words soon come back
_BYTES_PER_ENTRY = 120  # what Python needs for an entry beside its text and ids
_GROUP_CHARACTERS = 1 << 20  # about this much text is split into words at a time

# The classes of bytes. A word begins at each of these, and also after punctuation.
_SPACE = 1
_PUNCTUATION = 2


class WordCache:
    """An encoder that remembers the ids of words. The backend must have independent words."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._character_map = word_rules.character_map(backend)
        byte_classes = bytearray(256)
        byte_classes[ord(" ")] = _SPACE
        for mark in word_rules.isolated_punctuation(backend):
            byte_classes[ord(mark)] = _PUNCTUATION
        self._byte_classes = bytes(byte_classes)
        self._empty()

    def _empty(self) -> None:
        self._ids_by_word: dict[bytes, bytes] = {}
        self._cache_bytes = 0
        self._encodes_special_tokens = self._backend.encode_special_tokens

    def encode_packed(self, texts: Sequence[str]) -> list[bytes | None]:
        """Return each text's ids as int32 bytes, or None for a text that `tokenizers` must encode.

        Such a text has a word whose normalization depends on the space beside it.
        """
        if self._encodes_special_tokens != self._backend.encode_special_tokens:
            self._empty()
        parts_by_text: list[list[bytes]] = [[] for _ in texts]
        refused_indices = set()
        for indices, chunks in _groups_of_chunks(texts):
            for index, ids in zip(indices, self._encode_chunks(chunks), strict=True):
                if ids is None:
                    refused_indices.add(index)
                else:
                    parts_by_text[index].append(ids)
        return [
            None if index in refused_indices else b"".join(parts)
            for index, parts in enumerate(parts_by_text)
        ]

    def _encode_chunks(self, chunks: list[bytes]) -> list[bytes | None]:
        """Return the packed ids of each chunk of UTF-8, or None if a word of it needs context."""
        text = b"".join(chunks).replace(b"\n", b" ")
        chunk_offsets = [0, *accumulate(map(len, chunks))]
        word_offsets = self._word_offsets(text, chunk_offsets)
        words = _binary_array(text, word_offsets).dictionary_encode()
        distinct_ids, refused_positions = self._look_up(words.dictionary.to_pylist())

        # The ids of all words lie end to end in the result of `take`.
        lengths = np.fromiter(map(len, distinct_ids), np.int64)
        table = _binary_array(b"".join(distinct_ids), np.append(0, lengths.cumsum()))
        _, id_offsets, all_ids = table.take(words.indices).buffers()
        first_words = np.searchsorted(word_offsets, chunk_offsets)
        bounds = np.frombuffer(id_offsets, np.int64)[first_words].tolist()
        packed = all_ids.to_pybytes()
        results: list[bytes | None] = [packed[begin:end] for begin, end in pairwise(bounds)]

        if refused_positions:
            refused_words = np.flatnonzero(np.isin(words.indices.to_numpy(), refused_positions))
            for chunk in np.searchsorted(first_words, refused_words, side="right") - 1:
                results[chunk] = None
        return results

    def _word_offsets(self, text: bytes, chunk_offsets: list[int]) -> np.ndarray:
        """Return the offset at which each word begins, and then the text's length."""
        classes = np.frombuffer(text.translate(self._byte_classes), np.uint8)
        is_boundary = np.zeros(len(text) + 1, bool)
        is_boundary[:-1] = classes != 0
        is_boundary[1:] |= classes == _PUNCTUATION
        is_boundary[chunk_offsets] = True
        return np.flatnonzero(is_boundary)

    def _look_up(self, words: list[bytes]) -> tuple[list[bytes], list[int]]:
        """Return each word's packed ids, and the positions of the words that need context."""
        if self._cache_bytes > _MAX_CACHE_BYTES:
            self._empty()
        found: list[Any] = list(map(self._ids_by_word.get, words))
        new_positions = [position for position, ids in enumerate(found) if ids is None]
        new_texts = [words[position].decode() for position in new_positions]
        encodings = self._backend.encode_batch_fast(new_texts, add_special_tokens=False)

        refused_positions = []
        for position, text, encoding in zip(new_positions, new_texts, encodings, strict=True):
            ids = array("i", encoding.ids).tobytes()
            found[position] = ids
            if self._needs_context(text):
                refused_positions.append(position)
            else:
                word = words[position]
                self._ids_by_word[word] = ids
                self._cache_bytes += _BYTES_PER_ENTRY + len(word) + len(ids)
        return found, refused_positions

    def _needs_context(self, word: str) -> bool:
        """Return whether the word is normalized otherwise when spaces surround it.

        SentencePiece's normalizer works on graphemes, and a space forms one with a combining mark
        after it, or with one of a few signs before it. No ASCII character does that.
        """
        if self._character_map is None:
            return False
        text = word.removeprefix(" ")
        if text[:1].isascii() and text[-1:].isascii():
            return False
        normalize = self._character_map.normalize_str
        return normalize(f" {text} ") != f" {normalize(text)} "


def _binary_array(content: bytes, offsets: np.ndarray) -> pa.Array:
    """Return the parts of `content` between the int64 offsets, without copying them."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _groups_of_chunks(texts: Sequence[str]) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield the texts as groups of chunks in UTF-8, with the index of each chunk's text."""
    indices: list[int] = []
    chunks: list[bytes] = []
    characters = 0
    for index, text in enumerate(texts):
        for chunk in _chunks(text):
            indices.append(index)
            chunks.append(chunk.encode())
            characters += len(chunk)
            if characters >= _GROUP_CHARACTERS:
                yield indices, chunks
                indices = []
                chunks = []
                characters = 0
    if chunks:
        yield indices, chunks


def _chunks(text: str) -> Iterator[str]:
    """Yield the text in parts that end before a space, or nothing if it is empty."""
    begin = 0
    while (end := text.find(" ", begin + _GROUP_CHARACTERS)) >= 0:
        yield text[begin:end]
        begin = end
    if text:
        yield text[begin:]
