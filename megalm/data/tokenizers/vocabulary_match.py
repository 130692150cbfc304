"""Finding the tokens of an old tokenizer that stand for each token of a new one.

A model that changes its tokenizer makes each new embedding from the embeddings of those tokens. The
two tokenizers may be of different kinds, so tokens are compared by the bytes that they stand for.
Special tokens are also compared by their role, which is their job, such as `eos`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import tokenizers

from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.convert import to_fast_backend
from megalm.data.tokenizers.piece_notation import BYTE_PIECE, piece_notation

# A token that has several roles is matched by the first of these that the old tokenizer has.
_ROLES_BY_PRIORITY = ("eos", "sep", "bos", "cls", "mask", "pad", "unk")


@dataclass(frozen=True)
class VocabularyMatch:
    """The old tokens that stand for each new token."""

    old_ids: list[list[int]]  # by new id; empty if the old tokenizer has nothing for that token
    shared_count: int  # how many new tokens the old tokenizer has too, by their text or their role


def match_vocabularies(old: Tokenizer, new: Tokenizer, rows: int) -> VocabularyMatch:
    """Return, for each new token, the same old token, or else the old tokens that spell it.

    `rows` is the number of embeddings that the old model has. No higher old id is used.
    """
    old_vocabulary = _ByteVocabulary(old, rows)
    new_vocabulary = _ByteVocabulary(new, len(new))
    is_extension = (
        new.pieces[: len(old)] == old.pieces and new_vocabulary.notation == old_vocabulary.notation
    )
    if is_extension:
        return _match_extension(old_vocabulary, new_vocabulary)

    old_ids = []
    shared_count = 0
    for token in range(len(new)):
        same_token = old_vocabulary.find_same_token(token, new_vocabulary)
        if same_token is None:
            old_ids.append(old_vocabulary.spell_token(token, new_vocabulary))
        else:
            old_ids.append([same_token])
            shared_count += 1
    return VocabularyMatch(old_ids, shared_count)


def _match_extension(old: "_ByteVocabulary", new: "_ByteVocabulary") -> VocabularyMatch:
    """Match a vocabulary that begins with all of the old one, whose tokens keep their ids."""
    kept_count = len(old.pieces)
    old_ids = [[token] for token in range(kept_count)]
    for token in range(kept_count, len(new.pieces)):
        if token not in new.added_ids and not new.notation.continuation_prefix:
            old_ids.append(old.cut_piece(new.pieces[token]))
        elif (same_token := old.find_same_token(token, new)) is not None:
            old_ids.append([same_token])
        else:
            old_ids.append(old.spell_token(token, new))
    return VocabularyMatch(old_ids, kept_count)


class _ByteVocabulary:
    """A tokenizer's first `rows` tokens, each as the bytes that it stands for.

    A word's first token includes the space before it. So WordPiece's `the`, a byte-level BPE's
    `Ġthe` and SentencePiece's `▁the` are all b" the". WordPiece's `##ing` and a BPE's `ing` are
    both b"ing". An added or special token stands for its own text.
    """

    def __init__(self, tokenizer: Tokenizer, rows: int) -> None:
        self._tokenizer = tokenizer
        self.pieces = tokenizer.pieces[:rows]
        self.roles = {role: token for role, token in _role_ids(tokenizer).items() if token < rows}
        self.notation = piece_notation(tokenizer)
        self.added_ids = {*tokenizer.added_tokens(), *self.roles.values()}
        self.token_bytes = [
            piece.encode() if token in self.added_ids else self.notation.to_bytes(piece)
            for token, piece in enumerate(self.pieces)
        ]
        self._id_by_piece = {piece: token for token, piece in enumerate(self.pieces)}
        self._id_by_bytes = self._index_by_bytes()
        self._max_token_bytes = max(map(len, self._id_by_bytes), default=0)

        # Whether the tokenizer reads a text as if a space stood before it.
        one_letter = self._join_bytes(self._encode("a"))
        self._adds_space = self.notation.kind == "wordpiece" or one_letter.startswith(b" ")

    def _index_by_bytes(self) -> dict[bytes, int]:
        """Return the id for each token's bytes, leaving out the tokens that have a role.

        If the piece `a` and the byte piece `<0x61>` both exist, `a` wins, as text encodes to it.
        """
        role_ids = set(self.roles.values())
        fallback_ids = []
        ordinary_ids = []
        for token, piece in enumerate(self.pieces):
            if token in role_ids:
                continue
            if BYTE_PIECE.fullmatch(piece):
                fallback_ids.append(token)
            else:
                ordinary_ids.append(token)
        id_by_bytes = {self.token_bytes[token]: token for token in fallback_ids + ordinary_ids}
        id_by_bytes.pop(b"", None)
        return id_by_bytes

    def find_same_token(self, token: int, other: "_ByteVocabulary") -> int | None:
        """Return the id here that means what `token` means in `other`, or None.

        These are tried in order, and the first match counts:

        1. the same piece, if it is an added or special token in both vocabularies;
        2. a token with one of the same roles;
        3. the same piece, if both vocabularies write their pieces in the same notation;
        4. for a BOS, the EOS here, and for any other token, a token with the same bytes.
        """
        same_piece_id = self._id_by_piece.get(other.pieces[token])
        if same_piece_id in self.added_ids and token in other.added_ids:
            return same_piece_id
        roles = [role for role in _ROLES_BY_PRIORITY if other.roles.get(role) == token]
        for role in roles:
            if role in self.roles:
                return self.roles[role]
        if same_piece_id is not None and self.notation == other.notation:
            return same_piece_id
        if "bos" in roles:
            # Without a BOS, each document was opened by the EOS of the one before it.
            return self.roles.get("eos")
        return self._id_by_bytes.get(other.token_bytes[token])

    def spell_token(self, token: int, other: "_ByteVocabulary") -> list[int]:
        """Return the ids here that spell `token` of `other`. A token with a role gets none."""
        if token in other.roles.values():
            return []
        token_bytes = other.token_bytes[token]
        try:
            text = token_bytes.decode()
        except UnicodeDecodeError:  # the token holds an incomplete character
            return list(self._match_greedily(token_bytes))

        if not self._adds_space:
            ids = self._encode(text)
        else:
            ids = self._encode(text.removeprefix(" "))
            if not text.startswith(" ") and token not in other.added_ids:
                # The token continues a word, but was encoded as the beginning of one. The ids still
                # show how the text is normalized, so their bytes are matched without the space.
                normalized = self._join_bytes(ids).removeprefix(b" ")
                ids = list(self._match_greedily(normalized))
        if ids:
            return ids
        return list(self._match_greedily(token_bytes))

    def cut_piece(self, piece: str) -> list[int]:
        """Return the ids into which the model cuts a piece that is written in this notation."""
        return self._with_embeddings([token.id for token in self._model.tokenize(piece)])

    @cached_property
    def _model(self) -> tokenizers.models.Model:
        return to_fast_backend(self._tokenizer).model

    def _encode(self, text: str) -> list[int]:
        (ids,) = self._tokenizer.encode([text])
        return self._with_embeddings(ids)

    def _with_embeddings(self, ids: list[int]) -> list[int]:
        """Return the ids without the unknown token and those that have no embedding."""
        unknown = self.roles.get("unk")
        return [token for token in ids if token != unknown and token < len(self.pieces)]

    def _join_bytes(self, ids: list[int]) -> bytes:
        return b"".join(self.token_bytes[token] for token in ids)

    def _match_greedily(self, text: bytes) -> Iterator[int]:
        """Yield ids that spell `text`, by longest match. A byte that begins no token is skipped."""
        while text:
            for size in range(min(len(text), self._max_token_bytes), 0, -1):
                if text[:size] in self._id_by_bytes:
                    yield self._id_by_bytes[text[:size]]
                    text = text[size:]
                    break
            else:
                text = text[1:]


def _role_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the id of each role for matching, where `bos` and `cls` stand in for each other."""
    roles = dict(tokenizer.special)
    for bos in (tokenizer.document_bos, tokenizer.bos, tokenizer.special.get("cls")):
        if bos is not None:
            roles["bos"] = bos
            roles.setdefault("cls", bos)
            break
    # Some tokenizers name EOS for roles that they lack. A real padding or unknown token must not be
    # matched with it, since both would then have the embedding that ends a text.
    for role in ("pad", "unk"):
        if role in roles and roles[role] == roles.get("eos"):
            del roles[role]
    return roles
