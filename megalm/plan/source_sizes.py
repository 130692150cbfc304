"""Estimates the sizes of a run's sources, and its epochs over them, from some of their documents.

It reads only a little of each source, and only of those on this machine, so that it is quick.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalm.checkpoint.lineage import SplitSettings
from megalm.config import RunConfig
from megalm.config.data import parse_blend
from megalm.config.paths import expand_name
from megalm.data.cache import Cache
from megalm.data.indexed.bin_idx import BinIdxReader
from megalm.data.indexed.spans import evenly_spaced
from megalm.data.paths import indexed_prefix
from megalm.data.preprocessing.chat_template import ChatTemplate
from megalm.data.preprocessing.premasked import PremaskedShards
from megalm.data.readers.input_files import is_url, list_files
from megalm.data.readers.ranges import split_into_ranges
from megalm.data.readers.record import ReadOptions
from megalm.data.sampling.packing import pack_in_order
from megalm.data.sources import cached_datasets, conversation_obstacle, source_origin
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.family.spec import get_spec
from megalm.plan.renderer import Renderer
from megalm.plan.source_contents import SourceContents, indexed_contents, raw_contents
from megalm.plan.text_sample import read_first_texts, sample_text
from megalm.plan.token_estimates import estimate_token_counts

# How much is read of each source. Of more than `_MAX_FULLY_SURVEYED_SOURCES`, less is read.
_SURVEYED_DOCUMENTS = 1000  # of an indexed dataset
_SURVEYED_CHARACTERS = 1 << 21  # of raw text
_TOKENIZED_CHARACTERS = 1 << 17  # of those that are read, as tokenizing is the slow step
# Copies lie far apart, so more raw text is read to count them.
_COMPARED_CHARACTERS = 1 << 24
_COMPARED_DOCUMENTS = 200_000
_MAX_FULLY_SURVEYED_SOURCES = 8
_MIN_SURVEYED_DOCUMENTS = 3

_EXCERPT_LENGTH = 1 << 12  # the tokens or characters of a document on which BLT's patching is tried


class _Survey(NamedTuple):
    """The measurements of some of a source's documents."""

    lengths: np.ndarray  # of those documents, in tokens
    share: float  # how much of the source they are, from 0 to 1
    shards: PremaskedShards | None = None  # set if each document is a pre-masked sample
    patch_size: float | None = None  # BLT's mean bytes in a patch, if that was measured
    has_conversations: bool = False
    contents: SourceContents | None = None


class SampleEstimate(NamedTuple):
    """The number and the mean length of a source's training samples, at one sequence length."""

    samples: float
    mean_length: float


class SourceSizes:
    """The estimated sizes of a run's training sources. Each method takes a phase's config."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer | None) -> None:
        names = config.sources
        effort = min(_MAX_FULLY_SURVEYED_SOURCES / max(len(names), 1), 1)
        self._surveys: dict[str, _Survey] = {}  # only of the sources that can be read here
        cached = {}
        with suppress(UserError):  # the folder's name may use a variable that is not set here
            cached = cached_datasets(Cache(config.cache_dir))
        for name in names:
            survey = _survey_source(name, config, tokenizer, effort, cached)
            if survey:
                self._surveys[name] = survey
        self._training_share = training_share(config)
        self._estimates_by_length: dict[int, dict[str, SampleEstimate]] = {}

    @property
    def contents(self) -> dict[str, SourceContents]:
        """The duplicates and short documents of each source, where they are known."""
        return {name: survey.contents for name, survey in self._surveys.items() if survey.contents}

    @property
    def has_conversations(self) -> bool:
        """Whether a source that can be read here has conversations."""
        return any(survey.has_conversations for survey in self._surveys.values())

    def epochs(self, phase: RunConfig, steps: int | None) -> dict[str, float | None]:
        """Return the epochs that so many steps make over each source; None where not known."""
        estimates = self._estimates(phase)
        epochs: dict[str, float | None] = {}
        for name, share in self._blend_shares(phase).items():
            if steps and share and name in estimates:
                drawn_samples = steps * phase.train.global_batch_size * share
                epochs[name] = drawn_samples / estimates[name].samples
            else:
                epochs[name] = None
        return epochs

    def epoch_samples(self, phase: RunConfig) -> float | None:
        """Return the samples that make one of `train.epochs`; None unless all sizes are known."""
        estimates = self._estimates(phase)
        names = self._blend_shares(phase).keys()
        if not names or any(name not in estimates for name in names):
            return None
        total = 0.0
        for name in names:
            shards = self._surveys[name].shards
            share_in_epoch = phase.data.shards_per_epoch / shards.training if shards else 1
            total += share_in_epoch * estimates[name].samples
        return total

    def mean_length(self, phase: RunConfig) -> int:
        """Return the samples' mean length. Those of a source that cannot be read count as full."""
        estimates = self._estimates(phase)
        full_length = phase.data.seq_length
        mean_shortfall = sum(
            share * (full_length - estimates[name].mean_length)
            for name, share in self._blend_shares(phase).items()
            if share and name in estimates
        )
        return max(round(full_length - mean_shortfall), 1)

    def patch_size(self, phase: RunConfig) -> float | None:
        """Return the blend's mean bytes in a BLT patch, over the sources where that was measured.

        Return None if it was measured in none, as for a model that is no BLT.
        """
        shares = []
        patch_sizes = []
        for name, share in self._blend_shares(phase).items():
            survey = self._surveys.get(name)
            if share and survey and survey.patch_size:
                shares.append(share)
                patch_sizes.append(survey.patch_size)
        if not patch_sizes:
            return None
        return float(np.average(patch_sizes, weights=shares))

    def _blend_shares(self, phase: RunConfig) -> dict[str, float | None]:
        """Return each source's share of the phase's samples.

        A blend without weights goes by its sources' sizes. If one is unknown, all shares are None.
        """
        entries = parse_blend(phase.data.blend) if phase.data.blend else []
        estimates = self._estimates(phase)
        weights: defaultdict[str, float] = defaultdict(float)
        for entry in entries:
            if entry.weight is not None:
                weights[entry.name] += float(entry.weight)
            elif entry.name in estimates:
                weights[entry.name] += float(estimates[entry.name].samples)
            else:
                return dict.fromkeys(entry.name for entry in entries)
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    def _estimates(self, phase: RunConfig) -> dict[str, SampleEstimate]:
        """Return the samples of each source that could be read, at the phase's sequence length."""
        length = phase.data.seq_length
        if length not in self._estimates_by_length:
            self._estimates_by_length[length] = {
                name: self._estimate_samples(survey, phase)
                for name, survey in self._surveys.items()
            }
        return self._estimates_by_length[length]

    def _estimate_samples(self, survey: _Survey, phase: RunConfig) -> SampleEstimate:
        """Scale the samples of the surveyed documents up to the source's training split."""
        if survey.shards:
            rows = len(survey.lengths) / survey.share
            samples: float = survey.shards.training_rows
            # If the shards' names hold none of them out, `data.split` applies.
            if survey.shards.training_rows >= round(rows):
                samples = self._training_share * rows
            return SampleEstimate(samples, float(survey.lengths.mean()))

        model = phase.model
        if survey.has_conversations and model.has_full_sequences:
            packed = pack_conversations(survey.lengths, phase.data.seq_length)
            return packed._replace(samples=self._training_share * packed.samples / survey.share)
        if survey.patch_size:
            model = model.with_patch_size(survey.patch_size)
        spec = get_spec(model)
        seq_length = phase.data.seq_length
        surveyed_samples = spec.estimate_sample_count(survey.lengths, seq_length)
        return SampleEstimate(
            samples=self._training_share * surveyed_samples / survey.share,
            mean_length=spec.mean_sample_length(survey.lengths, seq_length),
        )


def pack_conversations(lengths: np.ndarray, seq_length: int) -> SampleEstimate:
    """Return about what samples GPT makes of whole conversations of these lengths."""
    # Each further segment of a longer conversation begins half a sample later.
    segment_counts = 1 + np.ceil(2 * (lengths - seq_length).clip(min=0) / seq_length).astype(int)
    segments = lengths.clip(max=seq_length).repeat(segment_counts)
    samples = len(pack_in_order(segments, seq_length)) - 1
    return SampleEstimate(samples, float(segments.sum()) / samples)


def training_share(config: RunConfig) -> float:
    """Return the share of each source that is trained on."""
    _, *held_out_shares = SplitSettings.from_config(config).shares
    return 1 - float(sum(held_out_shares))


def _survey_source(
    name: str,
    config: RunConfig,
    tokenizer: Tokenizer | None,
    effort: float,
    cached: dict[str, Path],
) -> _Survey | None:
    """Measure some of a source's documents.

    Return None if the source is empty, unreadable or remote, or is raw text and there is no
    `tokenizer`. `effort`, from 0 to 1, scales how much is read. `cached` is the result of
    `cached_datasets`. Raise `UserError` for conversations that the run could not train on.
    """
    survey = None
    with suppress(UserError):  # `megalm check` has its own note for a source that is missing
        prefix = indexed_prefix(name, "data.blend")
        if prefix:
            survey = _survey_indexed_dataset(prefix, config, tokenizer, effort)
        elif tokenizer and not is_url(expand_name(name, "data.blend")):
            survey = _survey_raw_text(name, config, tokenizer, effort, cached)
    if survey and survey.has_conversations:
        if obstacle := conversation_obstacle(name, "data.blend", config):
            raise UserError(obstacle)
        if tokenizer and not prefix:
            ChatTemplate(tokenizer)  # which raises if there is none
    return survey


def _survey_indexed_dataset(
    prefix: Path, config: RunConfig, tokenizer: Tokenizer | None, effort: float
) -> _Survey | None:
    """Survey documents that are evenly spaced over the dataset. Return None if all are empty."""
    reader = BinIdxReader(prefix)
    shards = PremaskedShards.read(prefix)
    count = max(int(effort * _SURVEYED_DOCUMENTS), _MIN_SURVEYED_DOCUMENTS)
    documents = evenly_spaced(reader.documents, count)
    lengths = np.array([reader.document_length(document) for document in documents])
    if not lengths.any():
        return None
    # Pre-masked samples are counted by rows, and all other samples by tokens.
    share = len(lengths) / reader.documents if shards else lengths.sum() / reader.tokens
    excerpts = (reader.document(document, _EXCERPT_LENGTH) for document in documents)
    patch_size = get_spec(config.model).patch_size(excerpts, prefix)
    contents = None if shards else indexed_contents(prefix, tokenizer)
    return _Survey(lengths, share, shards, patch_size, reader.has_conversations, contents)


def _survey_raw_text(
    name: str, config: RunConfig, tokenizer: Tokenizer, effort: float, cached: dict[str, Path]
) -> _Survey | None:
    """Survey the first documents of a raw source.

    Return None if they have no tokens, or if their share of the source cannot be told. The
    duplicates are those of the whole source if a run has indexed it, and else those of a sample.
    """
    data = config.data
    files = list_files([name], "data.blend", quiet=True, all_splits=data.is_legacy(name))
    options = ReadOptions.from_config(data)
    ranges = split_into_ranges(files, options)
    renderer = Renderer(tokenizer)
    texts, share = read_first_texts(ranges, options, effort * _SURVEYED_CHARACTERS, renderer)
    lengths = estimate_token_counts(texts, tokenizer, int(effort * _TOKENIZED_CHARACTERS))
    if not lengths.any() or not share:
        return None
    spec = get_spec(config.model)
    patch_size = spec.patch_size(tokenized_excerpts(texts, tokenizer), None)
    has_conversations = renderer.has_seen_conversation
    added = 0 if has_conversations else spec.tokens_added_per_document()
    contents = None
    if cached:
        with suppress(UserError):  # the family refuses the tokenizer, or the dataset is damaged
            run_tokenizer = spec.prepare_tokenizer(tokenizer)
            if prefix := cached.get(source_origin(files, config, run_tokenizer)):
                contents = indexed_contents(prefix, run_tokenizer)
    if contents is None:
        limits = effort * _COMPARED_CHARACTERS, effort * _COMPARED_DOCUMENTS
        sample = sample_text(ranges, options, renderer, *limits)
        contents = raw_contents(sample, tokenizer, added, effort)
    return _Survey(
        lengths + added,
        share,
        patch_size=patch_size,
        has_conversations=has_conversations,
        contents=contents,
    )


def tokenized_excerpts(texts: list[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yield the ids of the beginnings of evenly spaced texts.

    The ids lie between BOS and EOS if the tokenizer begins its documents with a BOS.
    """
    for number in evenly_spaced(len(texts), _SURVEYED_DOCUMENTS):
        ids = tokenizer.encode([texts[number][:_EXCERPT_LENGTH]])[0]
        if tokenizer.document_bos is not None:
            ids = [tokenizer.document_bos, *ids, tokenizer.special["eos"]]
        yield np.array(ids)
