"""How far a run's phases get through each source, estimated from some of its documents."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from megalm.config import RunConfig, spec_of
from megalm.config.data import parse_blend, parse_split
from megalm.config.paths import expand_name
from megalm.config.timeline import Span
from megalm.data.indexed.pair import PairReader
from megalm.data.indexed.spans import spread
from megalm.data.locating import indexed_prefix
from megalm.data.readers.files import is_url, list_files
from megalm.data.readers.ranges import Reading, ranges_of
from megalm.data.readers.record import ReadOptions, Reject
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError

_DOCUMENTS, _CHARACTERS = 1000, 1 << 21  # that are read of a source
_TOKENIZED = 1 << 17  # characters of those, as tokenizing is the slow part
_STRETCH = 1 << 10  # characters that are tokenized in a row
_FEW = 8  # sources; of more, less is read of each


class _Survey(NamedTuple):
    lengths: np.ndarray  # of some documents
    share: float  # of the source that they are


def epochs_by_source(
    config: RunConfig, spans: Sequence[Span], tokenizer: Tokenizer | None
) -> Iterator[dict[str, float | None]]:
    """For each span. None where a source is not at hand, or the span has no known end."""
    names = config.sources
    surveys = {
        name: _surveyed(name, config, tokenizer, min(_FEW / len(names), 1)) for name in names
    }
    shares = zip(
        (config.data.validation, config.data.test), parse_split(config.data.split)[1:], strict=True
    )
    trained = 1 - float(sum(share for named, share in shares if named is None))
    sizes_by_length: dict[int, dict[str, float]] = {}  # each source's samples
    for span in spans:
        phase, sources = span.config, parse_blend(span.config.data.blend)
        length = phase.data.seq_length
        if length not in sizes_by_length:
            spec = spec_of(phase.model)
            sizes_by_length[length] = {
                name: trained * spec.samples_in(survey.lengths, length) / survey.share
                for name, survey in surveys.items()
                if survey
            }
        sizes = sizes_by_length[length]
        weights = defaultdict[str, float](float)
        for source in sources:
            weights[source.name] += float(source.weight or sizes.get(source.name, np.nan))
        each = (span.steps or np.nan) * phase.train.global_batch_size / sum(weights.values())
        epochs = {name: each * weight / sizes.get(name, np.nan) for name, weight in weights.items()}
        yield {name: None if np.isnan(count) else count for name, count in epochs.items()}


def _surveyed(
    name: str, config: RunConfig, tokenizer: Tokenizer | None, effort: float
) -> _Survey | None:
    with suppress(UserError):  # `check` has a note for a source that is missing
        if prefix := indexed_prefix(name, "data.blend"):
            reader = PairReader(prefix)
            lengths = np.array(
                list(
                    map(
                        reader.length_of, spread(reader.documents, max(int(effort * _DOCUMENTS), 3))
                    )
                )
            )
            return _Survey(lengths, lengths.sum() / reader.tokens) if lengths.any() else None
        if tokenizer and not is_url(expand_name(name, "data.blend")):
            return _of_raw_text(name, config, tokenizer, effort)
    return None


def _of_raw_text(
    name: str, config: RunConfig, tokenizer: Tokenizer, effort: float
) -> _Survey | None:
    data, texts, size = config.data, list[str](), 0
    options = ReadOptions((data.text_key,), data.encoding, data.text_unit)
    reading, share = (
        Reading(ranges_of(list_files([name], "data.blend", quiet=True), options), options),
        1.0,
    )
    for record in reading.records():
        if not isinstance(record, Reject):
            texts.append(record[0] if isinstance(record[0], str) else " ".join(record[0]))
            if (size := size + len(texts[-1])) >= effort * _CHARACTERS:
                share = reading.share_done()
                break
    lengths = _token_counts(texts, tokenizer, int(effort * _TOKENIZED))
    return _Survey(lengths, share) if lengths.any() and share else None


def _token_counts(texts: list[str], tokenizer: Tokenizer, most: int) -> np.ndarray:
    """Return each text's tokens. Beyond `most` characters, they are estimated from stretches."""
    sizes = np.array([len(text) for text in texts])
    if sizes.sum() <= most:
        return np.array([len(ids) for ids in tokenizer.encode(texts)])
    ends, stretches = sizes.cumsum(), list[str]()
    for start in np.linspace(0, ends[-1], max(most // _STRETCH, 1), endpoint=False, dtype=int):
        at = int(ends.searchsorted(start, side="right"))
        offset, left = start - (ends[at] - sizes[at]), _STRETCH
        while left and at < len(texts):  # short texts stay apart, as they do in the data
            stretches.append(texts[at][offset : offset + left])
            at, offset, left = at + 1, 0, left - len(stretches[-1])
    tokens = sum(len(ids) for ids in tokenizer.encode(stretches))
    # Rounding the running sum keeps the total right, however short the texts are.
    totals = np.rint(ends * tokens / sum(map(len, stretches))).astype(int)
    return np.diff(totals, prepend=0)
