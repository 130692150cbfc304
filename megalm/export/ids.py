"""The texts on which an export's tokenizer is checked, and the ids that training had for them."""

import logging
from collections.abc import Iterator
from contextlib import chdir, suppress
from itertools import islice
from pathlib import Path

from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.weights import Weights
from megalm.config import RunConfig
from megalm.config.paths import expand_name
from megalm.data.indexed.pair import PairReader
from megalm.data.indexed.spans import spread
from megalm.data.locating import indexed_prefix
from megalm.data.preprocessing.premasked import are_premasked
from megalm.data.readers.files import is_url, list_files
from megalm.data.readers.ranges import Reading, ranges_of
from megalm.data.readers.record import ReadOptions, Reject
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.inference.model import LoadedModel

log = logging.getLogger(__name__)

_TEXTS = (
    "The Quick brown fox åt 12 Éclairs, didn't he?",
    " Två  rader,\noch ett 中文 tecken.",
    "CC(=O)Oc1ccccc1[N+](=O)[O-].Cl",
)
_MOST_SOURCES, _DOCUMENTS, _CHARACTERS = 16, 64, 4000


def trained_ids(loaded: LoadedModel, is_import: bool) -> dict[str, list[int]]:
    """Of the run's own text, and of each added or special token, alone and within a text."""
    tokenizer = loaded.tokenizer
    texts = [*_TEXTS, *_own_texts(loaded.weights, tokenizer)]
    texts += [text for mark in tokenizer.marks().values() for text in (mark, f"a {mark} b{mark}.")]
    if is_import:
        return dict(zip(texts, tokenizer.encode(texts, add_special=True), strict=True))
    return loaded.framing.trained_ids(texts)


def _own_texts(weights: Weights, tokenizer: Tokenizer) -> list[str]:
    """From the sources that are at hand: an export needs no network, and no data."""
    if not isinstance(weights, Checkpoint):
        return []
    sources, texts = weights.sources, list[str]()
    with chdir(weights.started_in if Path(weights.started_in).is_dir() else "."):
        for at in spread(len(sources), _MOST_SOURCES):
            with suppress(UserError):
                texts += _texts_of(sources[at], weights.config, tokenizer)
    if not texts:
        log.info("The run's text is not at hand, so the tokenizer is checked without it.")
    return texts


def _texts_of(name: str, config: RunConfig, tokenizer: Tokenizer) -> Iterator[str]:
    if prefix := indexed_prefix(name, "data.blend"):
        reader = PairReader(prefix)
        for number in spread(reader.documents, _DOCUMENTS):
            yield tokenizer.decode(reader.document(number, _CHARACTERS // 4).tolist())
    elif not is_url(expand_name(name, "data.blend")):
        files, data = list_files([name], "data.blend", quiet=True), config.data
        options = ReadOptions((data.text_key,), data.encoding, data.text_unit)
        ranges = [] if are_premasked(files) else ranges_of(files, options)
        for record in islice(Reading(ranges, options).records(), _DOCUMENTS):
            if not isinstance(record, Reject):
                text = record[0]
                yield (text if isinstance(text, str) else " ".join(text))[:_CHARACTERS]
