"""From the names in `data.blend` to corpora that suit the run's tokenizer."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from megalm.config import RunConfig
from megalm.config.paths import DEMO_TEXT, expand_name
from megalm.data.cache import Cache
from megalm.data.corpus import Corpus
from megalm.data.encoding import IndexOptions
from megalm.data.indexing import IndexJob, warn_of_losses, write_index
from megalm.data.locating import indexed_prefix
from megalm.data.patches.arrow import copy_entropies
from megalm.data.reading.files import UnreachableError, is_url, list_files
from megalm.data.reading.record import ReadOptions
from megalm.data.sidecar import Sidecar
from megalm.data.tokenizer import ByteTokenizer, Tokenizer
from megalm.errors import UserError

log = logging.getLogger(__name__)

_FAR_MORE = 10
_FEW_TOKENS = 100_000


def open_source(
    name: str,
    key: str,
    config: RunConfig,
    tokenizer: Tokenizer,
    options: IndexOptions,
    used_tokens: float = math.inf,
) -> Corpus:
    """Raw text is indexed into the cache with `options`; an indexed pair is read where it lies.

    The run reads at most `used_tokens` of it.
    """
    cache, data = Cache(config.cache_dir), config.data
    if (prefix := indexed_prefix(name, key)) is None:
        job = IndexJob(
            name=name,
            files=(),
            tokenizer=tokenizer,
            options=replace(options, join_sentences=options.sentence_language is None),
            reading=ReadOptions((data.text_key,), data.encoding, data.text_unit),
            skip_bad=data.on_error == "skip",
        )
        prefix = _indexed(job, key, cache, used_tokens) / "text"
    corpus = Corpus(name, prefix, cache)
    if sidecar := Sidecar.read(prefix):
        sidecar.require(tokenizer, name, "tokenizer.name")
        warn_of_losses(name, prefix, sidecar.counts)
    check_ids(corpus, config.model.vocab_size or len(tokenizer), key)
    return corpus


def check_ids(corpus: Corpus, vocab_size: int, key: str) -> None:
    lowest, highest = corpus.id_range()
    if lowest < 0 or highest >= vocab_size:
        raise UserError(
            f"{key}: {corpus.name} holds the token id {lowest if lowest < 0 else highest}, beyond "
            f"the vocabulary of {vocab_size} (model.vocab_size). Set tokenizer.name to the "
            "tokenizer that made it."
        )


def _indexed(job: IndexJob, key: str, cache: Cache, used_tokens: float) -> Path:
    """The cache entry. Of a remote source that cannot be reached, the one that was built last."""
    settings = [*job.settings(), job.skip_bad]
    is_remote = is_url(name := expand_name(job.name, key))
    try:
        job = replace(job, files=list_files([job.name], key))
    except UnreachableError as error:
        if entry := cache.recalled([name, *settings]):
            log.warning("%s Using its copy in the cache.", error)
            return entry
        raise

    def warn_of_excess(tokens: float) -> None:
        if job.name != DEMO_TEXT and tokens > max(_FAR_MORE * used_tokens, _FEW_TOKENS):
            log.warning(
                "%s holds about %s tokens, and this run reads at most %s of them. To index only "
                "what it needs, run `megalm preprocess --max-tokens %d` and name the result in %s.",
                *(job.name, f"{float(f'{tokens:.2g}'):,.0f}", f"{used_tokens:,.0f}"),
                *(math.ceil(1.1 * used_tokens), key),
            )

    def build(folder: Path) -> None:
        log.info("Indexing %s into the cache", job.name)
        log.info("Indexed %s", write_index(job, folder / "text", warn_of_excess))
        if isinstance(job.tokenizer, ByteTokenizer):
            with TemporaryDirectory() as scratch:
                copy_entropies(job.files, Corpus(job.name, folder / "text", Cache(Path(scratch))))

    content = [file.identity for file in job.files]
    entry = cache.entry("text", [content, *settings], build, resumes=True)
    if is_remote:
        cache.remember([name, *settings], entry)
    return entry
