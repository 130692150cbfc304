"""From the names in `data.blend` to corpora that suit the run's tokenizer."""

import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from megalm.config import PatchingConfig, RunConfig
from megalm.config.paths import find_source
from megalm.data import arrow, demo
from megalm.data.cache import Cache, file_identity
from megalm.data.corpus import Corpus
from megalm.data.indexing import FORMAT_VERSION, IndexOptions, sidecar, write_index
from megalm.data.jsonl import Document, read_jsonl
from megalm.data.patches.patcher import Patcher
from megalm.data.patches.store import write_entropies
from megalm.data.tokenizer import ByteTokenizer, Tokenizer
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
    check_ids(corpus, config.model.vocab_size or len(tokenizer), key)
    _check_sidecar(sidecar(path), name, tokenizer)
    return corpus


def check_ids(corpus: Corpus, vocab_size: int, key: str) -> None:
    lowest, highest = corpus.id_range()
    if lowest < 0 or highest >= vocab_size:
        raise UserError(
            f"{key}: {corpus.name} holds the token id {lowest if lowest < 0 else highest}, beyond "
            f"the vocabulary of {vocab_size} (model.vocab_size). Set tokenizer.name to the "
            "tokenizer that made it."
        )


def index_raw(
    name: str,
    file: Path | None,
    text_key: str,
    tokenizer: Tokenizer,
    options: IndexOptions,
    prefix: Path,
) -> None:
    documents = read_raw(file, text_key)
    if options.sentence_language is None:  # tokenized one by one, they would lose their spaces
        documents = (" ".join(d) if isinstance(d, list) else d for d in documents)
    log.info("Indexed %s", write_index(documents, tokenizer, options, prefix, name))


def read_raw(file: Path | None, text_key: str) -> Iterable[Document]:
    if file is None:
        return demo.documents()
    return (arrow.read_texts if arrow.is_arrow(file) else read_jsonl)(file, text_key)


def copy_entropies(file: Path, corpus: Corpus) -> None:
    """Store the entropies that a raw file holds, if any, beside the bytes that it gave."""
    if arrow.is_arrow(file) and arrow.has_entropies(file):
        entropies = arrow.read_entropies(file, np.diff(corpus.document_starts))
        write_entropies(corpus, entropies, Patcher(PatchingConfig()))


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
        index_raw(name, file, text_key, tokenizer, options, folder / "text")
        if file and isinstance(tokenizer, ByteTokenizer):
            with TemporaryDirectory() as scratch:
                copy_entropies(file, Corpus(name, folder / "text", Cache(Path(scratch))))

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
