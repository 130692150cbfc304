"""Byte-level BPE on `gigatoken`, which is many times faster than `tokenizers`.

`tokenizers` stays the definition, and takes every text on which the two could differ.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

_FRESH_AFTER = 1 << 24  # characters; its cache of words has no limit of its own
_UNSEEN, _AGREED, _DISPUTED = range(3)
_PROBE = "The quick brown fox's 1234 jumps,  over\n\n\tlazy dogs! Åäö 日本語 'll " + "".join(
    map(chr, range(128))
)


def suits(backend: tokenizers.Tokenizer) -> bool:
    splitter = backend.pre_tokenizer
    return (
        isinstance(backend.model, tokenizers.models.BPE)
        and not backend.model.dropout
        and backend.normalizer is None
        and isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)
        and splitter.use_regex
        and not splitter.add_prefix_space
    )


class QuickBpe:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._definition = backend, backend.to_str()
        added = [re.escape(token.content) for token in backend.get_added_tokens_decoder().values()]
        self._added = re.compile("|".join(added) or r"\A(?!)")
        self._characters = np.full(0x110000, _UNSEEN, np.uint8)
        self._quick: Any = None
        try:
            self._renew()
        except (ValueError, RuntimeError):  # a vocabulary that it does not support
            return
        if not self._agrees(_PROBE):
            self._quick = None

    def encode_packed(self, texts: Sequence[str]) -> list[bytes | None]:
        """None for the texts that are left to `tokenizers`."""
        if self._quick is None:
            return [None] * len(texts)
        if self._read > _FRESH_AFTER:
            self._renew()
        self._read += sum(map(len, texts))
        disputed, encode = self._disputed(texts), self._quick.encode
        return [
            None
            if self._added.search(text) or (disputed and not disputed.isdisjoint(text))
            else encode(text).tobytes()
            for text in texts
        ]

    def _renew(self) -> None:
        import gigatoken

        self._quick, self._read = None, 0  # freed before the next is built
        self._quick = gigatoken.Tokenizer.from_json(self._definition).backend

    def _disputed(self, texts: Sequence[str]) -> set[str]:
        """The two follow different versions of Unicode, and so differ on what is a letter."""
        joined = "".join(text for text in texts if not text.isascii())
        codes = np.frombuffer(joined.encode("utf-32-le"), np.uint32)
        codes = np.unique(codes[codes > 127])
        for code in codes[self._characters[codes] == _UNSEEN].tolist():
            c = chr(code)
            agrees = self._agrees(f"a{c}'s 1{c}1 {c}.{c} {c}{c}  {c}\n")
            self._characters[code] = _AGREED if agrees else _DISPUTED
        return set(map(chr, codes[self._characters[codes] == _DISPUTED].tolist()))

    def _agrees(self, text: str) -> bool:
        expected = self._backend.encode(text, add_special_tokens=False).ids
        return self._quick.encode(text).tolist() == expected
