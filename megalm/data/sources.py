"""Opening a source by its name, as a corpus that suits the run's tokenizer.

To index raw text is to tokenize it into Megatron's .bin and .idx files, with a sidecar file that
records the tokenizer. Pre-masked samples are BERT's, from HDF5 shards. In this module, `key` is the
config key or flag that named the source, for error messages.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from megalm.config import RunConfig
from megalm.config.paths import DEMO_TEXT
from megalm.data.cache import Cache, digest
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.paths import indexed_prefix
from megalm.data.preprocessing.chat_template import template_digest
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.preprocessing.indexing import IndexJob, warn_of_lost_text, write_index
from megalm.data.preprocessing.premasked import PremaskedShards, are_premasked, write_premasked
from megalm.data.readers.input_files import InputFile
from megalm.data.readers.record import ReadOptions
from megalm.data.remote import TEXT_ENTRY, build_in_cache, download_if_indexed
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.urls import without_secrets

log = logging.getLogger(__name__)

# A family's extra work on a newly indexed source. It gets the raw files and the dataset's prefix.
# The function's `__name__` goes into the cache key.
AfterIndexing = Callable[[Sequence[InputFile], Path], None]

# Indexing warns if a source has this many times the tokens that the run reads, unless it is small.
_EXCESS_FACTOR = 10
_SMALL_SOURCE_TOKENS = 100_000
_MAX_TOKENS_MARGIN = 1.1  # the warning suggests indexing this much of what the run reads


def open_source(
    name: str,
    key: str,
    config: RunConfig,
    tokenizer: Tokenizer,
    options: IndexOptions,
    after_indexing: AfterIndexing | None = None,
    used_tokens: float = math.inf,
    warns: bool = True,
) -> Corpus:
    """Open a source, and raise `UserError` if it does not fit the tokenizer or the model.

    An indexed dataset is read where it lies, and raw text is first indexed into the cache with
    `options`. `used_tokens` is the most that the run reads of the source. With `warns`, any text
    that indexing lost is logged.
    """
    cache = Cache(config.cache_dir)
    obstacle = conversation_obstacle(name, key, config)
    prefix = find_indexed_dataset(name, key, cache)
    if prefix is None:
        job = replace(_index_job(name, config, tokenizer, options), conversation_obstacle=obstacle)
        # For a source in `data.legacy_sources`, a folder's validation and test files are read too,
        # as they were by megalm's first release.
        all_splits = config.data.is_legacy(name)
        hook_name = after_indexing.__name__ if after_indexing else None

        def index(files: list[InputFile], new_prefix: Path) -> None:
            origin = source_origin(files, config, tokenizer)
            job_with_files = replace(job, files=files, origin=origin)
            _index_files(job_with_files, new_prefix, key, used_tokens, after_indexing)

        # `index` is called only if the cache has no dataset for these files and settings.
        settings = [*job.settings(), job.skip_bad, hook_name]
        prefix = build_in_cache([name], key, cache, settings, index, all_splits=all_splits)
        # The chat template is part of the key only where it matters, which indexing finds out.
        if _has_other_template(Sidecar.read(prefix), tokenizer):
            settings.append(template_digest(tokenizer))
            prefix = build_in_cache([name], key, cache, settings, index, all_splits=all_splits)
    if PremaskedShards.read(prefix) and config.model.causal:
        raise UserError(f"{key}: {name} holds pre-masked samples, and no text.")
    corpus = Corpus(without_secrets(name), prefix, cache)
    if corpus.has_conversations and obstacle:
        raise UserError(obstacle)
    if sidecar := Sidecar.read(prefix):
        sidecar.check_tokenizer(tokenizer, name, "tokenizer.name")
        sidecar.check_loss_masks(prefix, corpus.has_conversations)
        if warns:
            warn_of_lost_text(name, prefix, sidecar.counts)
        if warns and corpus.has_conversations and _has_other_template(sidecar, tokenizer):
            log.warning(
                "%s was rendered by a chat template that the tokenizer %s does not have. Prompts "
                "will differ from what the model learns, unless you preprocess it again.",
                corpus.name,
                tokenizer.name,
            )
    check_ids(corpus, config.model.vocab_size or len(tokenizer), key)
    return corpus


def source_origin(files: Sequence[InputFile], config: RunConfig, tokenizer: Tokenizer) -> str:
    """Return the origin that a run records in the sidecar when it indexes these raw files.

    Unlike the cache key, it is known without building the model family, which needs torch.
    """
    identities = [file.identity for file in files]
    reading = asdict(ReadOptions.from_config(config.data))
    tokenization = [tokenizer.fingerprint, tokenizer.rules_fingerprint]
    return digest([identities, reading, tokenization, config.model.family])


def cached_datasets(cache: Cache) -> dict[str, Path]:
    """Return the prefix of each dataset that runs have indexed into the cache, by its origin."""
    prefixes = {}
    for entry in cache.entries(TEXT_ENTRY):
        with suppress(UserError, OSError):  # a damaged entry matters only to a run that opens it
            sidecar = Sidecar.read(entry / TEXT_ENTRY)
            if sidecar and sidecar.origin:
                prefixes[sidecar.origin] = entry / TEXT_ENTRY
    return prefixes


def conversation_obstacle(name: str, key: str, config: RunConfig) -> str | None:
    """Return the error for a source with conversations, or None if the model can train on them."""
    if config.model.reads_conversations:
        return None
    return (
        f"{key}: {without_secrets(name)} holds conversations, and a {config.model.family} model "
        "cannot be scored on the assistant's tokens alone, as a GPT is. Give it plain text."
    )


def _has_other_template(sidecar: Sidecar | None, tokenizer: Tokenizer) -> bool:
    """Return whether a dataset depends on a chat template that is not the tokenizer's."""
    if sidecar is None or sidecar.chat_template is None:
        return False
    return sidecar.chat_template != template_digest(tokenizer)


def find_indexed_dataset(name: str, key: str, cache: Cache) -> Path | None:
    """Return the local prefix of a source that is already indexed, or None for raw text.

    A remote dataset is downloaded into the cache first.
    """
    local_prefix = indexed_prefix(name, key)
    if local_prefix is not None:
        return local_prefix
    return download_if_indexed(name, key, cache)


def check_ids(corpus: Corpus, vocab_size: int, key: str, offset: int = 0) -> None:
    """Raise `UserError` if a token id is outside the vocabulary.

    `offset` was added to every id before it was stored. It is 1 for pre-masked targets, where a
    stored 0 means "no target", so it is subtracted only for the upper bound.
    """
    lowest, highest = corpus.id_range()
    highest -= offset
    if lowest < 0 or highest >= vocab_size:
        bad_id = lowest if lowest < 0 else highest
        raise UserError(
            f"{key}: {corpus.name} holds the token id {bad_id}, beyond the vocabulary of "
            f"{vocab_size} (model.vocab_size). Set tokenizer.name to the tokenizer that made it."
        )


def _index_job(
    name: str, config: RunConfig, tokenizer: Tokenizer, options: IndexOptions
) -> IndexJob:
    """Return the settings with which a run indexes a raw source. Its files are filled in later."""
    data = config.data
    splits_sentences = options.sentence_language is not None
    return IndexJob(
        name=without_secrets(name),
        files=(),
        tokenizer=tokenizer,
        options=replace(options, join_sentences=not splits_sentences),
        reading=ReadOptions.from_config(data),
        skip_bad=data.on_error == "skip",
        # The first release gave sentences no leading space.
        bare_sentences=data.is_legacy(name) and splits_sentences,
    )


def _index_files(
    job: IndexJob, prefix: Path, key: str, used_tokens: float, after_indexing: AfterIndexing | None
) -> None:
    """Write the job's files as an indexed dataset at `prefix`.

    For text, warn if it has far more than `used_tokens`, and call `after_indexing` at the end.
    """

    def warn_if_mostly_unused(estimated_tokens: float) -> None:
        limit = max(_EXCESS_FACTOR * used_tokens, _SMALL_SOURCE_TOKENS)
        if job.name == DEMO_TEXT or estimated_tokens <= limit:
            return
        rounded_tokens = float(f"{estimated_tokens:.2g}")
        log.warning(
            "%s holds about %s tokens, and this run reads at most %s of them. To index only "
            "what it needs, run `megalm preprocess --max-tokens %d` and name the result in %s.",
            job.name,
            f"{rounded_tokens:,.0f}",
            f"{used_tokens:,.0f}",
            math.ceil(_MAX_TOKENS_MARGIN * used_tokens),
            key,
        )

    log.info("Indexing %s into the cache", job.name)
    if are_premasked(job.files):
        samples = write_premasked(job.files, prefix)
        log.info("Indexed %s pre-masked samples", f"{samples:,}")
        return
    statistics = write_index(job, prefix, warn_if_mostly_unused)
    log.info("Indexed %s", statistics)
    if after_indexing:
        after_indexing(job.files, prefix)
