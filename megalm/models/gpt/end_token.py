"""Choosing `data.end_token`, so that no document gets a second end token."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import evenly_spaced
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.eos import end_token_candidates
from megalm.errors import UserError
from megalm.models.gpt.framing import stores_stream_blocks

log = logging.getLogger(__name__)

_SAMPLED_DOCUMENTS = 256


def choose_end_token(
    tokenizer: Tokenizer, indexed: Sequence[Corpus], inherited: str | None
) -> str | None:
    """Return the token that the `indexed` sources end their documents with, or else a default.

    It must be one of the candidates: `inherited`, the end token of the initial weights, if the
    tokenizer has it as an added token, and then the tokenizer's `end_token_candidates`. If no
    source ends with a candidate, return the first candidate, or None if there are none.

    Raise `UserError` if a source's documents end with a special token other than the chosen one.
    """
    candidates = end_token_candidates(tokenizer)
    if inherited in tokenizer.added_tokens().values():
        candidates.insert(0, str(inherited))
    if not candidates:
        return None
    chosen = candidates[0]
    for corpus in indexed:
        stored = _stored_end_token(corpus, tokenizer)
        if stored is not None and stored in candidates:
            chosen = stored
            break
    check_stored_ends(tokenizer, indexed, chosen)
    eos = tokenizer.special.get("eos")
    if eos is not None and chosen != tokenizer.pieces[eos]:
        log.info(
            "Documents end with %s, and not with the tokenizer's %s. data.end_token chooses.",
            chosen,
            tokenizer.pieces[eos],
        )
    return chosen


def check_stored_ends(tokenizer: Tokenizer, indexed: Sequence[Corpus], end_token: str) -> None:
    """Raise `UserError` if the documents of a source already end with another special token."""
    for corpus in indexed:
        stored = _stored_end_token(corpus, tokenizer)
        if stored not in (None, end_token):
            raise UserError(
                f"The documents of {corpus.name} end with {stored}, and would get {end_token} as a "
                "second end token. Preprocess all sources with one --end-token, or give "
                "the override data.end_token=TOKEN, which is added to each document that lacks it."
            )


def _stored_end_token(corpus: Corpus, tokenizer: Tokenizer) -> str | None:
    """Return the end token that the corpus already contains, or None if it seems to have none.

    That is the special token that ends over half of some sampled documents. Another tool may
    instead have stored blocks of a stream of texts as its documents (`stores_stream_blocks`).
    Then it is the token that separates the texts inside those blocks.
    """
    added_tokens = tokenizer.added_tokens()
    candidates = end_token_candidates(tokenizer)
    sampled = np.array(evenly_spaced(corpus.documents, _SAMPLED_DOCUMENTS))
    starts, ends = corpus.document_starts[np.stack([sampled, sampled + 1])]
    ends = ends[(starts < ends) & ~corpus.is_conversation[sampled]]  # a conversation gets no end
    last_tokens = Counter(tokens.item() for tokens in corpus.read_ranges(ends - 1, ends))
    if last_tokens:
        token, count = last_tokens.most_common(1)[0]
        piece = added_tokens.get(token, "")
        # Added tokens may also be words or runs of spaces.
        looks_special = piece.startswith(("<", "[")) and token != tokenizer.special.get("unk")
        if 2 * count > len(ends) and (looks_special or piece in candidates):
            return piece
    for token, piece in added_tokens.items():
        if piece in candidates and stores_stream_blocks(corpus, token):
            return piece
    return None
