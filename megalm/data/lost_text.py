"""Refusing a source if some of its text would be skipped, dropped or replaced by unknown tokens.

These checks are for a source that a run has not read yet, so a run under way goes on as it began.
"""

from collections.abc import Container
from contextlib import suppress

import numpy as np

from megalm.config import RunConfig
from megalm.config.paths import DEMO_TEXT, expand_name
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.paths import indexed_prefix, named_sources
from megalm.data.readers.formats import format_from_name
from megalm.data.readers.input_files import UnreachableError, is_url, list_files
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.urls import without_secrets

_DEFAULT_MAX_UNKNOWN = 0.05
# Without a sidecar, the share of unknown tokens is estimated from evenly spaced excerpts.
_EXCERPTS = 32
_EXCERPT_TOKENS = 1 << 12


def check_no_skipped_files(
    config: RunConfig, already_read: Container[str] = (), *, offline: bool = False
) -> None:
    """Raise `UserError` if a source's folder has files that may hold text and would not be read.

    `already_read` names the sources that the run has begun to read, which are not checked. With
    `offline`, URLs are not checked either.
    """
    for name, key in named_sources(config):
        if without_secrets(name) in already_read or name == DEMO_TEXT:
            continue
        expanded = expand_name(name, key)
        # A URL with a format's suffix names files, and not a folder.
        if is_url(expanded) and (offline or format_from_name(expanded.partition("?")[0])):
            continue
        if indexed_prefix(name, key) is None:
            # Listing raises if it must skip a file. A URL that cannot be listed is no error, as it
            # may be the prefix of an indexed dataset, or have a copy in the cache.
            with suppress(UnreachableError):
                list_files([name], key, quiet=True, check_folders=True)


def check_unknown_tokens(
    corpus: Corpus, tokenizer: Tokenizer, max_unknown: float | None, key: str
) -> None:
    """Raise `UserError` if the tokenizer has lost more than the share `max_unknown` of the text.

    Both unknown tokens and dropped characters count as lost. Preprocessing has counted both in the
    dataset's sidecar file. Without their count, the unknown tokens are estimated from excerpts.

    If `max_unknown` is None, the limit is `_DEFAULT_MAX_UNKNOWN`, and a tokenizer of molecules
    (SMILES) may drop no character at all. `key` is the config key or flag that named the source.
    """
    sidecar = Sidecar.read(corpus.prefix)
    counts = sidecar.counts if sidecar else {}
    dropped_characters = counts.get("unplaced_characters", 0)
    if dropped_characters and tokenizer.is_smiles and max_unknown is None:
        raise UserError(
            f"{key}: {corpus.name} has {dropped_characters:,} character(s) that are in no SMILES "
            "token, and without them a molecule is another. Remove those records, or accept up to "
            "a share of such characters, as with data.max_unknown=0.01."
        )
    unknown_tokens = counts.get("unknown_tokens")
    if unknown_tokens is None:
        # The estimate includes the unknown tokens that the text spells out, and the bound does not.
        estimate = _estimate_unknown_share(corpus, tokenizer) * corpus.tokens
        unknown_tokens = min(estimate, counts.get("unknown_tokens_at_most", estimate))
    lost_share = (unknown_tokens + dropped_characters) / (corpus.tokens + dropped_characters)
    limit = _DEFAULT_MAX_UNKNOWN if max_unknown is None else max_unknown
    if lost_share > limit:
        raise UserError(
            f"{key}: {lost_share:.1%} of the tokens of {corpus.name} are unknown to the tokenizer "
            f"{tokenizer.name}. Use one that suits this text, or accept that share with "
            "data.max_unknown."
        )


def _estimate_unknown_share(corpus: Corpus, tokenizer: Tokenizer) -> float:
    """Return the share of unknown tokens in evenly spaced excerpts of the corpus."""
    stride = max(corpus.tokens // _EXCERPTS, _EXCERPT_TOKENS)
    excerpts = [
        corpus.read(start, min(start + _EXCERPT_TOKENS, corpus.tokens))
        for start in range(0, corpus.tokens, stride)
    ]
    ids = np.concatenate(excerpts)
    return tokenizer.count_unknown(ids) / len(ids)
