"""Converting any of our tokenizers to the files that `transformers` 4.57 and 5 load alike."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from megalm import hub
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer, sentencepiece_proto
from megalm.data.tokenizers.unigram_scores import read_exactly, with_readable_scores
from megalm.errors import UserError

METASPACE = "▁"  # SentencePiece's sign for a space
_PRIVATE_CHARACTER = "\U0010fffd"  # reserved for private use, and so in no vocabulary
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # 4.57 and 5 have it; it takes tokenizer.json as is
LOSING_SCORE_FACTOR = 20  # scores are log-probabilities, so a multiple of the lowest is far lower
_DEFAULT_INPUT_NAMES = ["input_ids", "attention_mask"]  # 4.57 would add token types


def to_fast_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """Return a new backend of the `tokenizers` library that has exactly the tokenizer's ids."""
    if isinstance(tokenizer, ByteTokenizer):
        return _convert_bytes(tokenizer)
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _convert_sentencepiece(tokenizer)
    return read_exactly(tokenizer.serialize().decode())


def byte_level_alphabet() -> list[str]:
    """Return the letter with which byte-level BPE spells each of the 256 bytes.

    A byte that is a visible character spells itself. The others take the letters from U+0100 on.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (letter for letter in alphabet if ord(letter) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


def _convert_bytes(tokenizer: ByteTokenizer) -> tokenizers.Tokenizer:
    """Return the byte tokenizer as a byte-level BPE without merges."""
    special_pieces = tokenizer.pieces[: tokenizer.FIRST_BYTE]
    pieces = [*special_pieces, *byte_level_alphabet()]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_pieces)
    return backend


def _convert_sentencepiece(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    """Return a SentencePiece model as a backend, by `transformers`' converter and corrections.

    Raise `UserError` if the model is neither a unigram nor a BPE model.
    """
    from transformers.convert_slow_tokenizer import SpmConverter  # slow to import

    proto = sentencepiece_proto(tokenizer)
    # The converter would add the leading space in its pre-tokenizer, and so also after each special
    # token, such as a mask. A normalizer adds it below instead.
    adds_space = proto.normalizer_spec.add_dummy_prefix
    proto.normalizer_spec.add_dummy_prefix = False
    special_types = (proto.SentencePiece.CONTROL, proto.SentencePiece.UNKNOWN)
    special_pieces = [entry.piece for entry in proto.pieces if entry.type in special_types]

    spec = proto.trainer_spec
    if spec.model_type == spec.BPE:
        vocabulary = {piece: token for token, piece in enumerate(tokenizer.pieces)}
        backend = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary)
    elif spec.model_type == spec.UNIGRAM:
        # With the model's scores, a text that spells `<s>` or `<0x41>` would give that piece
        # (transformers 5.27), which it never does in SentencePiece. So those score far lower.
        text_types = (proto.SentencePiece.NORMAL, proto.SentencePiece.USER_DEFINED)
        scores = {entry.piece: entry.score for entry in proto.pieces if entry.type in text_types}
        losing_score = LOSING_SCORE_FACTOR * min(scores.values())
        scored_pieces = [(piece, scores.get(piece, losing_score)) for piece in tokenizer.pieces]
        backend = SpmConverter.build_tokenizer_from_spm_proto(proto, scored_pieces)
        _break_up_special_pieces(backend, special_pieces, scores, spec.byte_fallback)
    else:
        raise UserError(f"The tokenizer {tokenizer.name} is neither a unigram nor a BPE model.")

    if adds_space:
        add_space = normalizers.Prepend(METASPACE)
        backend.normalizer = normalizers.Sequence([backend.normalizer, add_space])
        remove_space = [decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence([backend.decoder, *remove_space])
    backend.add_special_tokens(special_pieces)
    return backend


def _break_up_special_pieces(
    backend: tokenizers.Tokenizer,
    special_pieces: list[str],
    scores: dict[str, float],
    has_byte_fallback: bool,
) -> None:
    """Keep a unigram backend from matching a special piece that has an unknown character.

    An unknown character scores lower than any piece, so a low score alone would not stop `<s>` from
    winning where `<` is unknown. The text is therefore split at that character, or, without byte
    fallback, the character is replaced by another unknown one. `scores` has the ordinary pieces.
    """
    patterns = []
    for piece in special_pieces:
        for index, character in enumerate(piece):
            if character not in scores:
                before = re.escape(piece[:index])
                after = re.escape(piece[index + 1 :])
                patterns.append(f"(?<={before}){re.escape(character)}(?={after})")
                break
    if not patterns:
        return

    unknown_character = Regex("|".join(patterns))
    if has_byte_fallback:
        steps = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
        steps.append(pre_tokenizers.Split(unknown_character, "isolated"))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        replacement = normalizers.Replace(unknown_character, _PRIVATE_CHARACTER)
        backend.normalizer = normalizers.Sequence([backend.normalizer, replacement])


def adapt_tokenizer_files(folder: Path) -> None:
    """Rewrite a saved tokenizer so that `transformers` 4.57 and 5 follow only tokenizer.json."""
    definition_file = folder / "tokenizer.json"
    definition = definition_file.read_text(encoding="utf-8-sig")
    # `tokenizers` misreads the last bit of some Unigram scores, unless they get other digits.
    definition_file.write_text(with_readable_scores(definition), encoding="utf-8")

    settings_file = folder / "tokenizer_config.json"
    settings: dict[str, Any] = hub.read_json(settings_file)
    settings["tokenizer_class"] = _PLAIN_CLASS
    settings.setdefault("model_input_names", _DEFAULT_INPUT_NAMES)

    # 4.57 overwrites the pre-tokenizer's value with this setting, whose default is false.
    pre_tokenizer = json.loads(definition).get("pre_tokenizer")
    settings.pop("add_prefix_space", None)
    if pre_tokenizer and pre_tokenizer.get("add_prefix_space"):
        settings["add_prefix_space"] = True

    # 4.57 takes only a dict as `extra_special_tokens`. Both take a list under the older key.
    if isinstance(settings.get("extra_special_tokens"), list):
        extra_tokens = settings.pop("extra_special_tokens")
        older_tokens = settings.get("additional_special_tokens") or []
        new_tokens = [token for token in extra_tokens if token not in older_tokens]
        settings["additional_special_tokens"] = older_tokens + new_tokens
    settings_file.write_text(json.dumps(settings, indent=1))
