"""Any of our tokenizers as one of `tokenizers`, which `transformers` loads."""

import re

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from megalm.data.tokenizers.base import (
    ByteTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    sentencepiece_proto,
)
from megalm.errors import UserError

SPACE_MARK = "▁"
_NO_LETTER = "\U0010fffd"  # for private use, and so in no vocabulary


def portable(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """With the same ids, and no new ones."""
    if isinstance(tokenizer, ByteTokenizer):
        return _of_bytes(tokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _of_sentencepiece(tokenizer)
    return tokenizers.Tokenizer.from_str(tokenizer.serialize().decode())


def _of_bytes(tokenizer: ByteTokenizer) -> tokenizers.Tokenizer:
    """Byte-level BPE without merges. It spells a byte as itself if that is a visible character,
    and the others in order from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (letter for letter in alphabet if ord(letter) > 255)
    spellings = [chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)]
    special = tokenizer.pieces[: tokenizer.FIRST_BYTE]
    ids = {piece: token for token, piece in enumerate([*special, *spellings])}
    backend = tokenizers.Tokenizer(models.BPE(ids, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return backend


def _of_sentencepiece(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    proto = sentencepiece_proto(tokenizer)
    trained, rules, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    of_text = (kinds.NORMAL, kinds.USER_DEFINED)
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type in of_text}
    whole = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    marks = [piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    cuts: list[pre_tokenizers.PreTokenizer] = []
    swaps: list[normalizers.Normalizer] = []
    model: models.Model
    if trained.model_type == trained.UNIGRAM:
        lowest = min(scores.values())  # for bytes and marks, which no spelling in a text may give
        vocabulary = [(piece, scores.get(piece, 20 * lowest)) for piece in tokenizer.pieces]
        model = models.Unigram(vocabulary, trained.unk_id, byte_fallback=trained.byte_fallback)
        # Unknown characters score lower still, so a mark that has one is broken at it.
        if unknown := _unknown_in(marks, scores):
            if trained.byte_fallback:
                cuts.append(pre_tokenizers.Split(Regex(unknown), "isolated"))
            else:
                swaps.append(normalizers.Replace(Regex(unknown), _NO_LETTER))
    elif trained.model_type == trained.BPE:
        model = models.BPE(
            {piece: token for token, piece in enumerate(tokenizer.pieces)},
            _merges(scores),
            unk_token=tokenizer.pieces[trained.unk_id],
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
            ignore_merges=bool(whole),
        )
        if whole:  # no merges lead to these
            longest_first = map(re.escape, sorted(whole, key=len, reverse=True))
            cuts.append(pre_tokenizers.Split(Regex("|".join(longest_first)), "isolated"))
    else:
        raise UserError(f"The tokenizer {tokenizer.name} is neither a unigram nor a BPE model.")
    steps: list[normalizers.Normalizer] = (
        [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    )
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")]
    steps += [normalizers.Prepend(SPACE_MARK)] * rules.add_dummy_prefix
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [*steps, normalizers.Replace(" ", SPACE_MARK), *swaps]
    )
    if cuts:
        backend.pre_tokenizer = cuts[0]
    first_space = decoders.Strip(" ", int(rules.add_dummy_prefix))
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), first_space]
    )
    backend.add_special_tokens(marks)
    return backend


def _unknown_in(marks: list[str], scores: dict[str, float]) -> str:
    """A pattern for the first character of each mark that is no piece."""
    places = ((m, next((at for at, c in enumerate(m) if c not in scores), None)) for m in marks)
    return "|".join(
        f"(?<={re.escape(mark[:at])}){re.escape(mark[at])}(?={re.escape(mark[at + 1 :])})"
        for mark, at in places
        if at is not None
    )


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins first the two neighbours that make the piece with the highest score."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
