"""Appending pieces to a tokenizer.json and to a SentencePiece model, without moving any old id."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers

from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.convert import LOSING_SCORE_FACTOR
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer, sentencepiece_proto
from megalm.data.tokenizers.unigram_scores import read_exactly


@dataclass(frozen=True)
class NewPiece:
    """An ordinary piece that is to be appended to a vocabulary."""

    text: str  # as the vocabulary writes it, such as `Ġoch` or `##ning`
    parts: tuple[str, str] | None  # the two pieces that it joins; None for a single character
    score: float  # its log-probability, which only a Unigram model uses


def append_to_backend(
    old: Tokenizer, pieces: Sequence[NewPiece], special_tokens: Sequence[str] = ()
) -> tokenizers.Tokenizer:
    """Return a new backend with the ids of `old`, then the pieces, and then the special tokens.

    `old` must run on `tokenizers`. That library numbers an added token that its model lacks from
    the model's size, which now grows. So every added token becomes a piece of the model too.
    """
    definition = json.loads(old.serialize())
    model = definition["model"]
    if model["type"] == "Unigram":
        vocabulary = model["vocab"]
        losing_score = LOSING_SCORE_FACTOR * min(score for _, score in vocabulary)
        vocabulary += [[token, losing_score] for token in old.pieces[len(vocabulary) :]]
        vocabulary += [[piece.text, piece.score] for piece in pieces]
        vocabulary += [[token, losing_score] for token in special_tokens]
    else:
        model["vocab"] |= {text: token for token, text in old.added_tokens().items()}
        texts = [*(piece.text for piece in pieces), *special_tokens]
        model["vocab"] |= {text: token for token, text in enumerate(texts, start=len(old))}
    if model["type"] == "BPE":
        model["merges"] += [piece.parts for piece in pieces if piece.parts]

    backend = read_exactly(json.dumps(definition))
    backend.add_special_tokens(list(special_tokens))
    return backend


def append_to_sentencepiece(
    content: bytes, old: Tokenizer, extended: Tokenizer, pieces: Sequence[NewPiece]
) -> bytes:
    """Return the SentencePiece model of `old`, with all that `extended` has after its pieces.

    Those are the learnt `pieces`, and the added tokens before and after them. So the model's ids
    stay those of `extended`, or stay at the same distance from them, as XLM-R's do.
    """
    proto = sentencepiece_proto(SentencePieceTokenizer(old.name, content, {}))
    own_pieces = {entry.piece for entry in proto.pieces}
    last_own_id = max(token for token, text in enumerate(old.pieces) if text in own_pieces)
    scores = _sentencepiece_scores(proto, pieces)
    for text in extended.pieces[last_own_id + 1 :]:
        if text in scores:
            proto.pieces.add(piece=text, score=scores[text])
        elif text not in own_pieces:
            proto.pieces.add(piece=text, type=proto.SentencePiece.CONTROL)
    proto.trainer_spec.vocab_size = len(proto.pieces)
    if hasattr(proto, "self_test_data"):  # older releases refuse a model that fails these samples
        proto.ClearField("self_test_data")
    return proto.SerializeToString()


def _sentencepiece_scores(proto: Any, pieces: Sequence[NewPiece]) -> dict[str, float]:
    """Return each piece's score. A BPE's scores rank its merges, so they fall from the lowest."""
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        return {piece.text: piece.score for piece in pieces}
    scores = {}
    score = np.float32(min(entry.score for entry in proto.pieces))
    for piece in pieces:
        # Llama's lowest score is -1e9, from which float32 cannot subtract 1.
        score -= max(np.float32(1), abs(np.spacing(score)))
        scores[piece.text] = float(score)
    return scores
