"""The tokenizer that the model MoLFormer uses for SMILES, a notation of molecules as text.

A token is one atom, bond, bracket or ring number.
"""

import re
from collections.abc import Collection, Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

BOS = "<bos>"
EOS = "<eos>"
UNKNOWN = "<unk>"
SPECIAL = (BOS, EOS, "<pad>", "<mask>", UNKNOWN)  # training a vocabulary needs UNKNOWN to be last

TOKEN = re.compile(r"\[[^\]]+\]|Br|Cl|%[0-9]{2}|[BCNOSPFIbcnosp0-9().=#+\\/:~@?>*$-]")
# A run of SMILES tokens, special tokens and white space. Any other character is dropped.
_RECOGNIZED_TEXT = re.compile(rf"(?:{TOKEN.pattern}|\s|{'|'.join(SPECIAL)})++")


def build_backend(pieces: Sequence[str]) -> tokenizers.Tokenizer:
    """Return the `tokenizers` backend of a SMILES vocabulary, whose pieces are in order of id."""
    ids = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.WordLevel(ids, unk_token=UNKNOWN))
    backend.pre_tokenizer = _pre_tokenizer()
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A {EOS}",
        pair=f"{BOS} $A {EOS} $B:1 {EOS}:1",
        special_tokens=[(BOS, ids[BOS]), (EOS, ids[EOS])],
    )
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([piece for piece in SPECIAL if piece in ids])
    return backend


def is_vocabulary(pieces: Collection[str]) -> bool:
    """Return whether the pieces have the special tokens of SMILES, and not those of WordPiece."""
    return "[CLS]" not in pieces and all(piece in pieces for piece in (BOS, EOS, UNKNOWN))


def is_smiles(backend: tokenizers.Tokenizer) -> bool:
    """Return whether the backend splits text by the SMILES pattern."""
    if backend.pre_tokenizer is None:
        return False
    return backend.pre_tokenizer.__getstate__() == _pre_tokenizer().__getstate__()


def could_be_molecule(text: str) -> bool:
    """Return whether the text has nothing but SMILES tokens and white space."""
    return bool(_RECOGNIZED_TEXT.fullmatch(text))


def count_dropped_characters(text: str) -> int:
    """Return how many characters are in no token and so are dropped, not counting white space."""
    return len(_RECOGNIZED_TEXT.sub("", text))


def _pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    """Return the pre-tokenizer that keeps each match of `TOKEN` and removes all else."""
    return pre_tokenizers.Split(tokenizers.Regex(TOKEN.pattern), "removed", invert=True)
