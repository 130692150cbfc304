"""The duplicates and the very short documents of a source, as `check` and `plan` report them."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.duplicates import Duplicates, HashedBlock, count_duplicates
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.indexed.statistics import SHORT_TOKENS, describe_contents, read_statistics
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.plan.text_sample import TextSample
from megalm.plan.token_estimates import estimate_token_counts

# A dataset that records no figures is read for them only up to this size, which takes a second.
_MAX_READ_TOKENS = 1 << 26
_MAX_READ_DOCUMENTS = 1 << 20
_TOKENIZED_CHARACTERS = 1 << 17  # of raw text, to estimate the tokens in a character
# That estimate is too rough to tell a very short document, so texts up to this long are tokenized.
_MAX_SHORT_CHARACTERS = 8 * SHORT_TOKENS
_MAX_TOKENIZED_TEXTS = 20_000
_MIN_NOTED_SHARE = 0.01
_KEYS = ("documents", "tokens", "short_documents")


class SourceContents(NamedTuple):
    """The figures of `megalm data info --json`, for a source or for the part that was read."""

    counts: dict[str, Any]
    is_whole: bool

    def to_json(self) -> dict[str, Any]:
        return self.counts | {"is_whole": self.is_whole}

    def lines(self, name: str) -> list[str]:
        """Return the lines for the user, or none if the source has little to remove."""
        counts = self.counts
        removable = counts["duplicates"] + counts["short_documents"]
        duplicate_share = counts["duplicate_tokens"] / max(counts["tokens"], 1)
        if max(removable / max(counts["documents"], 1), duplicate_share) < _MIN_NOTED_SHARE:
            return []
        part = "" if self.is_whole else "a sample of "
        title = f"In {name}, of {part}{counts['documents']:,} documents:"
        advice = "`megalm preprocess` and `data merge` remove them, with --dedup and --min-tokens."
        return [title, *(f"  {line}" for line in [*describe_contents(counts), advice])]


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def indexed_contents(prefix: Path, tokenizer: Tokenizer | None) -> SourceContents | None:
    """Return an indexed dataset's figures, or None if it is large and has not recorded them."""
    reader = BinIdxReader(prefix)
    sidecar = Sidecar.read(prefix)
    counts = sidecar.counts if sidecar else {}
    if "duplicates" not in counts:
        if reader.tokens > _MAX_READ_TOKENS or reader.documents > _MAX_READ_DOCUMENTS:
            return None
        counts = read_statistics(reader, sidecar, may_read_tokens=True).counts()
    duplicates = Duplicates.from_counts(counts)
    assert duplicates is not None
    if tokenizer and sidecar:  # which tells whether this tokenizer can decode the ids
        with suppress(UserError):
            sidecar.check_tokenizer(tokenizer, str(prefix), "tokenizer.name")
            duplicates = duplicates.with_texts_from(reader, tokenizer)
    return SourceContents({key: counts[key] for key in _KEYS} | duplicates.counts(), is_whole=True)


def raw_contents(
    sample: TextSample, tokenizer: Tokenizer, added: int, effort: float = 1
) -> SourceContents:
    """Return the figures of raw documents, among which those with the same text are identical.

    Their tokens are estimated, and a run gives each `added` more, such as an end token. `effort`,
    from 0 to 1, scales how much is tokenized.
    """
    texts = sample.texts
    lengths = estimate_token_counts(texts, tokenizer, int(effort * _TOKENIZED_CHARACTERS))
    brief = [number for number, text in enumerate(texts) if len(text) <= _MAX_SHORT_CHARACTERS]
    brief = brief[: int(effort * _MAX_TOKENIZED_TEXTS)]
    lengths[brief] = [len(ids) for ids in tokenizer.encode([texts[number] for number in brief])]
    if tokenizer.document_bos is None:
        lengths[lengths > 0] += added
    else:
        lengths += 2  # such a tokenizer puts BOS and EOS around every document, even an empty one

    hashes = np.fromiter(map(hash_text, texts), np.uint64, len(texts))
    duplicates = count_duplicates(lambda: [HashedBlock(hashes, lengths)])
    counts: dict[str, Any] = {
        "documents": len(texts),
        "tokens": int(lengths.sum()),
        "short_documents": int(np.count_nonzero(lengths < SHORT_TOKENS)),
    }
    counts |= duplicates.with_texts(texts.__getitem__).counts()
    return SourceContents(counts, is_whole=sample.share >= 1)
