"""Reading and writing entropies and patch lengths, as indexed datasets beside a corpus of bytes.

    PREFIX.entropies.bin, .idx    one float16 for each token, stored as the uint16 of its bits
    PREFIX.patches.bin, .idx      the length of each patch, as int32
    PREFIX.patcher/               the rule and the entropy model that made them

Both datasets have one sequence for each document. The corpus's "record" is the `Patcher` that is
stored in that folder.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalm.data.indexed.bin_idx import BinIdxReader, copy_bin_idx
from megalm.data.indexed.bin_idx_writer import BinIdxWriter
from megalm.data.indexed.corpus import Corpus
from megalm.data.tokenizers.byte import ByteTokenizer
from megalm.errors import UserError
from megalm.models.blt.config import PatchingConfig
from megalm.models.blt.patching.patcher import RECORD_FILE, Patcher, patcher_folder
from megalm.models.blt.patching.rules import lengths_from_ends, patch_ends

log = logging.getLogger(__name__)

_ENTROPIES_SUFFIX = ".entropies"
_PATCHES_SUFFIX = ".patches"
_BLOCK_TOKENS = 1 << 20


class CorpusPatches(NamedTuple):
    """The patches of one corpus."""

    lengths: Corpus  # an indexed dataset whose "tokens" are the patches' lengths
    patcher: Patcher  # what made them


@dataclass(frozen=True)
class DocumentBlock:
    """Consecutive whole documents of a corpus, in memory."""

    ids: np.ndarray
    entropies: np.ndarray | None
    edges: np.ndarray  # the index in `ids` of each document's first token, and then `len(ids)`

    def patch_lengths(self, rule: PatchingConfig) -> np.ndarray:
        """Return the lengths of all the block's patches under `rule`."""
        return lengths_from_ends(patch_ends(rule, self.ids, self.entropies, self.edges[:-1]))


def check_byte_documents(corpus: Corpus) -> None:
    """Raise `UserError` unless the first document lies between the byte tokenizer's BOS and EOS."""
    document = corpus.read(0, corpus.document_starts[1])
    if not len(document) or document[0] != ByteTokenizer.BOS or document[-1] != ByteTokenizer.EOS:
        raise UserError(
            f"{corpus.name} does not hold byte documents, which lie between the ids 1 and 2. "
            "Name the raw text, or preprocess it with --tokenizer-model bytes."
        )


def stored_patcher(corpus: Corpus) -> Patcher | None:
    """Return the record beside the corpus, or None if the corpus has no entropies.

    Raise `UserError` if the record is of another text.
    """
    patcher = Patcher.read(patcher_folder(corpus.prefix))
    if patcher is not None and patcher.text_fingerprint != corpus.fingerprint():
        raise UserError(
            f"{corpus.name} has changed since its entropies were computed. Delete "
            f"{describe_patching_files(corpus.prefix)}, and run `megalm patch` again."
        )
    return patcher


def patching_files(prefix: Path) -> list[Path]:
    """Return every path that patching writes beside the bytes at `prefix`."""
    paths = [patcher_folder(prefix)]
    for suffix in (_ENTROPIES_SUFFIX, _PATCHES_SUFFIX):
        paths += [Path(f"{prefix}{suffix}.bin"), Path(f"{prefix}{suffix}.idx")]
    return paths


def describe_patching_files(prefix: Path) -> str:
    """Return the paths of `patching_files` in a short form, for a message."""
    folder = patcher_folder(prefix)
    return f"{folder}, {prefix}{_ENTROPIES_SUFFIX}.* and {prefix}{_PATCHES_SUFFIX}.*"


def write_entropies(corpus: Corpus, entropies: Iterable[np.ndarray], patcher: Patcher) -> None:
    """Store entropies beside the corpus, with a record of `patcher` that has no threshold yet.

    The arrays of `entropies`, end to end, have one value for each token of the corpus.
    """
    patcher = replace(patcher, rule=PatchingConfig(), text_fingerprint=corpus.fingerprint())
    with BinIdxWriter(Path(f"{corpus.prefix}{_ENTROPIES_SUFFIX}"), np.uint16) as writer:
        for values in entropies:
            writer.add_values(values.astype(np.float16).view(np.uint16))
        writer.add_lengths(np.diff(corpus.document_starts))
        writer.commit()
        patcher.write_record(patcher_folder(corpus.prefix))


def read_blocks(
    corpus: Corpus, with_entropies: bool, max_blocks: int | None = None
) -> Iterator[DocumentBlock]:
    """Yield the corpus in blocks. With `max_blocks`, yield at most so many, evenly spaced.

    With `with_entropies`, raise `UserError` unless there is one stored entropy for each token.
    """
    entropy_dataset = None
    if with_entropies:
        entropy_dataset = corpus.sibling(_ENTROPIES_SUFFIX)
        if entropy_dataset.tokens != corpus.tokens:
            raise UserError(f"{entropy_dataset.prefix}.bin is not of {corpus.name}. Copy it again.")
    block_edges = list(corpus.document_blocks(_BLOCK_TOKENS))
    stride = math.ceil(len(block_edges) / max_blocks) if max_blocks else 1
    for edges in block_edges[::stride]:
        start, end = edges[0], edges[-1]
        entropies = None
        if entropy_dataset is not None:
            entropies = entropy_dataset.read(start, end).astype(np.uint16).view(np.float16)
        yield DocumentBlock(corpus.read(start, end), entropies, edges - start)


def copy_stored_entropies(source: Corpus, prefix: Path) -> None:
    """Copy the entropies and the entropy model of `source`, if it has any, beside `prefix`."""
    patcher = stored_patcher(source)
    if patcher is None:
        return
    copy_bin_idx(Path(f"{source.prefix}{_ENTROPIES_SUFFIX}"), Path(f"{prefix}{_ENTROPIES_SUFFIX}"))
    patcher.copy_model(patcher_folder(prefix))
    without_patches = replace(patcher, rule=PatchingConfig(), patches=None)
    without_patches.write_record(patcher_folder(prefix))


def has_patches(corpus: Corpus, stored: Patcher) -> bool:
    """Return whether patches lie beside the corpus, and are as many as its record says."""
    patches_prefix = Path(f"{corpus.prefix}{_PATCHES_SUFFIX}")
    if not Path(f"{patches_prefix}.idx").exists():
        return False
    lengths = BinIdxReader(patches_prefix)
    return lengths.documents == corpus.documents and lengths.tokens == stored.patches


def store_patches(corpus: Corpus, patcher: Patcher) -> None:
    """Apply the rule to the corpus's stored entropies, and write the patches and their record."""
    record_file = patcher_folder(corpus.prefix) / RECORD_FILE
    _write_patches(corpus, patcher, Path(f"{corpus.prefix}{_PATCHES_SUFFIX}"), record_file)


def open_patches(corpus: Corpus, rule: PatchingConfig) -> CorpusPatches:
    """Return the patches beside the corpus if they follow `rule`, and else make them in the cache.

    An entropy rule without a threshold stands for the rule that the corpus was patched by. Raise
    `UserError` if the corpus's record has no threshold either.
    """
    patcher = Patcher(rule)
    if rule.mode == "entropy":
        stored = stored_patcher(corpus)
        assert stored is not None, "it must be scored first"
        patcher = replace(stored, rule=_resolve_rule(rule, stored.rule, corpus.name))
        if patcher == stored and has_patches(corpus, stored):
            return CorpusPatches(corpus.sibling(_PATCHES_SUFFIX), patcher)
    write = partial(_write_patches, corpus, patcher)
    return CorpusPatches(corpus.cached_corpus("patches", [patcher.identity], write), patcher)


def _resolve_rule(wanted: PatchingConfig, stored: PatchingConfig, name: str) -> PatchingConfig:
    """Return the config's rule, `wanted`, if it has a threshold, and else the `stored` rule.

    `stored` is the rule of the source called `name`. Any `max_length` of `wanted` is kept in either
    case. Raise `UserError` if neither rule has a threshold.
    """
    if wanted.threshold is not None:
        if stored.threshold not in (None, wanted.threshold):
            change = f"the threshold {stored.threshold:g}, and is cut anew at {wanted.threshold:g}"
            advice = "model.patching.threshold=null would keep its own"
            log.warning("%s was patched at %s. %s.", name, change, advice)
        return wanted
    if stored.threshold is None:
        raise UserError(
            f"{name} has entropies, but no threshold. Set model.patching.threshold, or let "
            "`megalm patch --patch-size` find one."
        )
    return wanted.inherit_rule(stored)


def _write_patches(
    corpus: Corpus, patcher: Patcher, prefix: Path, record_file: Path | None = None
) -> None:
    """Write the corpus's patch lengths at `prefix`, and with them the record, if one is named."""
    patch_count = 0
    with BinIdxWriter(prefix, np.int32) as writer:
        for block in read_blocks(corpus, with_entropies=patcher.rule.mode == "entropy"):
            lengths = block.patch_lengths(patcher.rule)
            patches_before_document = np.cumsum(lengths).searchsorted(block.edges, side="right")
            writer.add_values(lengths)
            writer.add_lengths(np.diff(patches_before_document))
            patch_count += len(lengths)
        extra_files = {}
        if record_file is not None:
            extra_files[record_file] = replace(patcher, patches=patch_count).to_json()
        writer.commit(extra_files)
