"""Extending a tokenizer with pieces that are learnt from text, and with special tokens.

Every old token keeps its id, so a model that was trained with the old tokenizer keeps its rows.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import models

from megalm.data.indexed.spans import evenly_spaced
from megalm.data.tokenizers.append_pieces import (
    NewPiece,
    append_to_backend,
    append_to_sentencepiece,
)
from megalm.data.tokenizers.base import MASK_TOKEN_COUNT_KEY, Tokenizer
from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.data.tokenizers.convert import adapt_tokenizer_files, to_fast_backend
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.folder_settings import list_special_tokens
from megalm.data.tokenizers.learn_pieces import PieceLearner
from megalm.data.tokenizers.train import MAX_CHARACTERS, sample_passages
from megalm.data.tokenizers.verify import tied_pieces
from megalm.errors import UserError

log = logging.getLogger(__name__)

_COMPARED_PASSAGES = 500  # the gain is measured on this many passages of the input


@dataclass(frozen=True)
class ExtensionOptions:
    """The settings for extending a tokenizer: how many pieces to learn, and any special tokens."""

    piece_count: int  # an upper limit, which a short text may not reach; with 0 no text is read
    max_characters: int = MAX_CHARACTERS  # a longer text is sampled
    special_tokens: tuple[str, ...] = ()  # they follow the learnt pieces


@dataclass(frozen=True)
class Extension:
    """An extended tokenizer, and what it gains on a sample of the text that it has learnt from."""

    tokenizer: Tokenizer
    learnt_count: int
    tokens_before: int
    tokens_after: int


def extend_tokenizer(
    old: Tokenizer, options: ExtensionOptions, texts: Iterable[str], folder: Path
) -> Extension:
    """Extend a tokenizer, and write it into `folder` as the files that `transformers` loads.

    Raise `UserError` if its kind cannot be extended, if the texts are empty, or if a special token
    is one of its ordinary pieces.
    """
    fast = _as_extendable(old)
    special_tokens = _new_special_tokens(fast, options.special_tokens)
    passages = []
    pieces: list[NewPiece] = []
    if options.piece_count:
        passages = sample_passages(texts, options.max_characters)
        pieces = PieceLearner(fast).learn(passages, options.piece_count, special_tokens)

    backend = append_to_backend(fast, pieces, special_tokens)
    extended = FastTokenizer(str(folder), backend, fast.declared_roles)
    _copy_settings(old, extended, options.special_tokens)
    extended.sentencepiece_files = {
        name: append_to_sentencepiece(content, old, extended, pieces)
        for name, content in old.sentencepiece_files.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    extended.save(folder)
    adapt_tokenizer_files(folder)

    sample = [passages[index] for index in evenly_spaced(len(passages), _COMPARED_PASSAGES)]
    return Extension(
        tokenizer=extended,
        learnt_count=len(pieces),
        tokens_before=sum(map(len, old.encode(sample))),
        tokens_after=sum(map(len, extended.encode(sample))),
    )


def _as_extendable(old: Tokenizer) -> FastTokenizer:
    """Return the tokenizer on the `tokenizers` library. Raise `UserError` if it has no subwords."""
    backend = to_fast_backend(old)
    has_subwords = isinstance(backend.model, models.BPE | models.Unigram | models.WordPiece)
    if not has_subwords or old.is_smiles or isinstance(old, ByteTokenizer):
        raise UserError(
            f"The tokenizer {old.name} cannot be extended, as it is no BPE, Unigram or WordPiece "
            "tokenizer. Train a new one with --kind."
        )
    if tied := tied_pieces(old):
        log.warning(
            "%d pieces of %s share their score with another. The extended tokenizer merges those "
            "in a fixed order, and so may tokenize some words differently.",
            len(tied),
            old.name,
        )
    roles = {role: old.pieces[token] for role, token in old.special.items()}
    return FastTokenizer(old.name, backend, roles)


def _new_special_tokens(old: Tokenizer, tokens: Sequence[str]) -> list[str]:
    """Return the tokens that `old` lacks. Raise `UserError` if one is an ordinary piece of it."""
    added_pieces = set(old.added_tokens().values())
    new_tokens = [token for token in tokens if token not in added_pieces]
    for token in new_tokens:
        if token in old.pieces:
            raise UserError(
                f"--special-tokens: {token!r} is an ordinary piece of {old.name}, so making it "
                "special would change how other text is tokenized. Choose another spelling."
            )
    return new_tokens


def _copy_settings(old: Tokenizer, extended: Tokenizer, special_tokens: Sequence[str]) -> None:
    """Give `extended` the chat template and other settings of `old`, and list `special_tokens`."""
    settings = dict(old.settings)
    settings.pop(MASK_TOKEN_COUNT_KEY, None)  # those tokens are no longer the last
    settings.pop("split_special_tokens", None)
    if not (old.parses_special_tokens or special_tokens):
        settings["split_special_tokens"] = True
    extended.update_settings(settings)
    list_special_tokens(extended, special_tokens)
    extended.generation_eos_ids = old.generation_eos_ids
    extended.generation_config = old.generation_config

    # `transformers` would make an added token of an ordinary piece that is saved with a role.
    added_tokens = extended.added_tokens()
    extended.special = {
        role: token for role, token in extended.special.items() if token in added_tokens
    }
