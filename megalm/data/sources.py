"""From the names in `data.blend` to corpora that suit the run's tokenizer."""

import hashlib
import json
import logging
from dataclasses import astuple
from pathlib import Path

from megalm.config import RunConfig
from megalm.config.paths import find_source
from megalm.data import demo
from megalm.data.cache import Cache, file_identity
from megalm.data.corpus import Corpus
from megalm.data.indexing import FORMAT_VERSION, IndexOptions, sidecar, write_index
from megalm.data.jsonl import read_jsonl
from megalm.data.tokenizer import Tokenizer
from megalm.errors import UserError

log = logging.getLogger(__name__)


def open_source(
    name: str, key: str, config: RunConfig, tokenizer: Tokenizer, options: IndexOptions
) -> Corpus:
    """Raw text is indexed into the cache with `options`; an indexed pair is read where it lies."""
    cache, path = Cache(config.cache_dir), find_source(name, key)
    if path is None or path.is_file():
        path = _indexed(name, path, config.data.text_key, tokenizer, options, cache)
    corpus = Corpus(name, path, cache)
    lowest, highest = corpus.id_range()
    vocab_size = config.model.vocab_size or len(tokenizer)
    if lowest < 0 or highest >= vocab_size:
        raise UserError(
            f"{key}: {name} holds the token id {lowest if lowest < 0 else highest}, beyond the "
            f"vocabulary of {vocab_size} (model.vocab_size). Set tokenizer.name to the tokenizer "
            "that made it."
        )
    _check_sidecar(sidecar(path), name, tokenizer)
    return corpus


def _indexed(
    name: str,
    file: Path | None,
    text_key: str,
    tokenizer: Tokenizer,
    options: IndexOptions,
    cache: Cache,
) -> Path:
    def build(folder: Path) -> None:
        log.info("Indexing %s into the cache", name)
        documents = read_jsonl(file, text_key) if file else demo.documents()
        if options.sentence_language is None:  # tokenized one by one, they would lose their spaces
            documents = (" ".join(d) if isinstance(d, list) else d for d in documents)
        log.info("Indexed %s", write_index(documents, tokenizer, options, folder / "text", name))

    content = file_identity(file) if file else demo.documents()
    cutter = hashlib.sha256(tokenizer.serialize()).hexdigest()
    key = [content, text_key, cutter, tokenizer.special, astuple(options)]
    return cache.entry("text", key, build) / "text"


def _check_sidecar(file: Path, name: str, tokenizer: Tokenizer) -> None:
    if not file.exists():  # Megatron-LM writes none
        return
    try:
        record = json.loads(file.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{name} was written by a newer megalm. Upgrade to read it.")
        made_by, fingerprint = record["tokenizer"]["name"], record["tokenizer"]["fingerprint"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{file} is unreadable. Delete it, or preprocess again.") from None
    if fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{name} was made with the tokenizer {made_by}, whose vocabulary differs from that of "
            f"{tokenizer.name}. Set tokenizer.name to it, or preprocess again."
        )
