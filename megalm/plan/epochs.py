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
    for span in spans:
        own, sources = span.config, parse_blend(span.config.data.blend)
        sizes = {
            name: trained
            * spec_of(own.model).samples_in(survey.lengths, own.data.seq_length)
            / survey.share
            for name, survey in surveys.items()
            if survey
        }
        weights = defaultdict[str, float](float)
        for source in sources:
            weights[source.name] += float(source.weight or sizes.get(source.name, np.nan))
        each = (span.steps or np.nan) * own.train.global_batch_size / sum(weights.values())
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
            return _of_raw_text(name, config, tokenizer, effort * _CHARACTERS)
    return None


def _of_raw_text(name: str, config: RunConfig, tokenizer: Tokenizer, most: float) -> _Survey | None:
    data, texts, size = config.data, list[str](), 0
    options = ReadOptions((data.text_key,), data.encoding, data.text_unit)
    reading, share = (
        Reading(ranges_of(list_files([name], "data.blend", quiet=True), options), options),
        1.0,
    )
    for record in reading.records():
        if not isinstance(record, Reject):
            texts.append(record[0] if isinstance(record[0], str) else " ".join(record[0]))
            if (size := size + len(texts[-1])) >= most:
                share = reading.share_done()
                break
    lengths = np.array([len(ids) for ids in tokenizer.encode(texts)])
    return _Survey(lengths, share) if lengths.any() and share else None
