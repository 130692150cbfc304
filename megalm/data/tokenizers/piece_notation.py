"""How each kind of tokenizer writes the pieces of its vocabulary."""

import json
import re
import string
import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.convert import METASPACE, byte_level_alphabet
from megalm.data.tokenizers.fast import FastTokenizer

BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's fallback for an unknown character
_BYTE_BY_LETTER = {letter: byte for byte, letter in enumerate(byte_level_alphabet())}


@dataclass(frozen=True)
class PieceNotation:
    """The way in which a kind of tokenizer writes its pieces.

    A `plain` piece is text, with `▁` for a space. A `byte_level` piece has a letter for each byte.
    A `wordpiece` piece begins a word, unless it has the `continuation_prefix`.
    """

    kind: Literal["plain", "byte_level", "wordpiece"]
    continuation_prefix: str = ""

    def to_bytes(self, piece: str) -> bytes:
        """Return the bytes of text that a piece stands for."""
        if self.kind == "byte_level" and set(piece) <= _BYTE_BY_LETTER.keys():
            return bytes(_BYTE_BY_LETTER[letter] for letter in piece)
        if match := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if self.kind != "wordpiece":
            return piece.replace(METASPACE, " ").encode()
        if piece.startswith(self.continuation_prefix) and piece != self.continuation_prefix:
            return piece.removeprefix(self.continuation_prefix).encode()
        if _follows_a_space(piece):
            return f" {piece}".encode()
        return piece.encode()


def _follows_a_space(word: str) -> bool:
    """Return whether a WordPiece word usually has a space before it.

    Punctuation and Chinese characters do not: WordPiece makes words of them wherever they stand.
    """
    if len(word) != 1:
        return bool(word)
    is_punctuation = word in string.punctuation or unicodedata.category(word).startswith("P")
    is_chinese = unicodedata.name(word, "").startswith("CJK")
    return not (is_punctuation or is_chinese)


def piece_notation(tokenizer: Tokenizer) -> PieceNotation:
    """Return how the tokenizer writes its pieces, as its tokenizer.json shows."""
    if not isinstance(tokenizer, FastTokenizer):
        return PieceNotation("plain")
    definition: dict[str, Any] = json.loads(tokenizer.serialize())
    if '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]]):
        return PieceNotation("byte_level")
    continuation_prefix = definition["model"].get("continuing_subword_prefix")
    if continuation_prefix:
        return PieceNotation("wordpiece", continuation_prefix)
    return PieceNotation("plain")
