"""Matching a run's tokenizer and its BOS setting to the sources that are already tokenized."""

import logging
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from megalm.config import RunConfig
from megalm.data.cache import Cache
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.indexed.tokenizer_check import TokenizerCheck, TokenizerEvidence
from megalm.data.paths import named_sources
from megalm.data.preprocessing.premasked import PremaskedShards
from megalm.data.sources import check_ids, find_indexed_dataset
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import (
    load_vocabulary_file,
    prefer_explicit_casing,
    with_recorded_rules,
)
from megalm.errors import UserError
from megalm.urls import without_secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _TokenizedSource:
    """A source that is an indexed dataset."""

    name: str
    key: str  # the config key that names it
    prefix: Path
    sidecar: Sidecar | None  # the record of what made it; Megatron-LM's datasets have none


class TokenizedSources:
    """The sources of a run that are already indexed datasets, apart from pre-masked ones."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._cache = Cache(config.cache_dir)
        self._sources: list[_TokenizedSource] = []
        self.has_raw_text = False  # whether the run also trains on text that it must tokenize
        for name, key in named_sources(config):
            prefix = find_indexed_dataset(name, key, self._cache)
            if prefix is None:
                if key == "data.blend":
                    self.has_raw_text = True
            elif not PremaskedShards.read(prefix):
                source = _TokenizedSource(without_secrets(name), key, prefix, Sidecar.read(prefix))
                self._sources.append(source)

    def match_tokenizer(self, tokenizer: Tokenizer, earlier: Tokenizer | None) -> Tokenizer:
        """Return `tokenizer`, or the same vocabulary with the lower-casing that the data has.

        A bare `vocab.txt` does not say whether text is lower-cased and stripped of accents. That is
        taken from `earlier`, which is the tokenizer of the weights that the job loads, from a
        source's sidecar, or else from the token ids themselves.

        Raise `UserError` if the ids show that another tokenizer made a source, or that a source is
        lower-cased while the run cannot be.
        """
        if earlier:
            tokenizer = prefer_explicit_casing(tokenizer, earlier)
        if sidecars := self._sidecars():
            rules_fingerprint = sidecars[0].tokenizer.cuts  # the sidecar's name for it
            tokenizer = with_recorded_rules(tokenizer, rules_fingerprint)
        check = TokenizerCheck(tokenizer)
        lower_casing = None  # the same vocabulary with lower-casing, if that is a possible reading
        if tokenizer.vocabulary_file and check.cased_ids:
            lower_casing = load_vocabulary_file(tokenizer.vocabulary_file, lowercase=True)

        # A sidecar records how one test sentence is tokenized, and a small vocabulary may give the
        # same tokens for it with and without lower-casing.
        are_sidecars_ambiguous = (
            lower_casing is not None
            and lower_casing.rules_fingerprint == tokenizer.rules_fingerprint
        )
        doubtful = [
            source for source in self._sources if are_sidecars_ambiguous or not source.sidecar
        ]
        evidence = [self._examine(source, tokenizer, check) for source in doubtful]
        if not (evidence and check.looks_lower_cased(evidence)):
            return tokenizer

        # The doubtful sources are lower-cased. The run can follow them only if it has no others.
        source = doubtful[0]
        if lower_casing and doubtful == self._sources and not self.has_raw_text:
            log.info(
                "%s has no capital or accent, so the tokenizer lower-cases and strips accents.",
                source.name,
            )
            return lower_casing
        raise UserError(
            f"{source.key}: {source.name} has no capital or accent, as after Megatron-LM's "
            f"BertWordPieceLowerCase, and the tokenizer {tokenizer.name} has "
            f"{len(check.cased_ids):,} pieces with them. Name a tokenizer that lower-cases and "
            "strips accents, or preprocess all sources alike with `megalm preprocess`."
        )

    def detect_bos_setting(self, tokenizer: Tokenizer) -> str | None:
        """Return the value of `model.rows.start` that matches how the stored documents begin.

        That is "tokenizer" if they begin as the tokenizer's template does, "bos" if they begin with
        its BOS token, and None if no source has a special token there. The template is the special
        tokens that the tokenizer itself puts around a text.
        """
        template_prefix, _ = tokenizer.template_ids()
        has_template = any(sidecar.options.get("add_special") for sidecar in self._sidecars())
        if template_prefix and has_template:
            return "tokenizer"
        check = TokenizerCheck(tokenizer)
        first_ids = {
            check.evidence(self._open(source)).common_first_id
            for source in self._sources
            if not source.sidecar
        }
        if template_prefix and template_prefix[0] in first_ids:
            return "tokenizer"
        if tokenizer.bos in first_ids and tokenizer.bos in tokenizer.added_tokens():
            return "bos"
        return None

    def corpora(self, skipped_names: Container[str] = ()) -> list[Corpus]:
        """Open the sources, apart from those in `skipped_names`."""
        return [self._open(source) for source in self._sources if source.name not in skipped_names]

    def _examine(
        self, source: _TokenizedSource, tokenizer: Tokenizer, check: TokenizerCheck
    ) -> TokenizerEvidence:
        """Return what a source's ids show of the tokenizer that made them.

        For a source without a sidecar, raise `UserError` if they show that `tokenizer` did not.
        """
        corpus = self._open(source)
        if not source.sidecar:
            check_ids(corpus, self._config.model.vocab_size or len(tokenizer), source.key)
            check.check(corpus, source.key)
        return check.evidence(corpus)

    def _sidecars(self) -> list[Sidecar]:
        return [source.sidecar for source in self._sources if source.sidecar]

    def _open(self, source: _TokenizedSource) -> Corpus:
        return Corpus(source.name, source.prefix, self._cache)
