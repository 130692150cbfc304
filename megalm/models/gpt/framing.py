"""Giving each of GPT's documents its BOS and EOS while it is read, if it was stored without.

These tokens are the document's "framing". The setting `model.rows.start` says what the BOS is: what
the `tokenizer` puts before a text by its template, its `bos` token, or `none`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from megalm.config import ModelConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.sidecar import Sidecar
from megalm.data.indexed.spans import Spans, evenly_spaced
from megalm.data.tokenizer_match import TokenizedSources
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.models.gpt.config import GptConfig

# `stores_stream_blocks` looks at the beginnings of some documents.
_SAMPLED_DOCUMENTS = 256
_SAMPLED_TOKENS = 2048
_SCAN_TOKENS = 1 << 24  # read at a time when a whole corpus is scanned


class FramedCorpus:
    """A view of a corpus in which `bos_ids` and `eos` surround the documents that lack them.

    It has the methods of `Corpus` that GPT's samples use. Its token numbers count the added tokens.
    `offsets` is [2, documents + 1], in those numbers: where each document begins, and where its
    stored text does.
    """

    def __init__(
        self, corpus: Corpus, bos_ids: Sequence[int], eos: int | None, offsets: np.ndarray
    ) -> None:
        self._corpus = corpus
        self._bos_ids = np.array(bos_ids, np.int32)
        self._eos = eos
        self.document_starts, self._stored_text_starts = offsets
        self._cache_key: list[object] = ["framed", list(bos_ids), eos]

    def cached_array(
        self, kind: str, key: list[object], build: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return an array that is built once for this corpus, this framing and `key`."""
        return self._corpus.cached_array(kind, [*self._cache_key, *key], build)

    def map_spans(
        self, spans: Spans, key: list[object], edge: Callable[[np.ndarray], np.ndarray]
    ) -> Spans:
        """Return `spans` with `edge` applied to their edges.

        If `spans` come from the cache, the result is cached too, under this framing and `key`.
        """
        return self._corpus.map_spans(spans, [*self._cache_key, *key], edge)

    def token_spans(self, documents: Spans) -> Spans:
        """Return the token numbers of these documents."""
        return self.map_spans(documents, ["tokens"], self.document_starts.take)

    def read(self, start: int, end: int) -> np.ndarray:
        """Return the tokens from `start` to `end`, stored and added ones alike."""
        positions = np.arange(start, end)
        first, last = self.document_starts.searchsorted([start, end], side="right")
        nearby_starts = self.document_starts[first:last]
        document = nearby_starts.searchsorted(positions, side="right") + first - 1
        # An added BOS has a negative offset, and an added EOS lies beyond the stored text.
        offset = positions - self._stored_text_starts[document]
        stored_starts = self._corpus.document_starts
        stored_positions = stored_starts[document] + offset
        is_added_bos = offset < 0
        is_stored = ~is_added_bos & (stored_positions < stored_starts[document + 1])

        # A token that is neither an added BOS nor stored is an added EOS.
        tokens = np.full(len(positions), self._eos or 0, np.int32)
        tokens[is_added_bos] = self._bos_ids[offset[is_added_bos]]
        to_read = stored_positions[is_stored]  # they are consecutive
        if len(to_read):
            tokens[is_stored] = self._corpus.read(to_read[0], to_read[-1] + 1)
        return tokens


def with_framing(corpus: Corpus, bos_ids: Sequence[int], eos: int | None) -> Corpus | FramedCorpus:
    """Return a view in which each nonempty document begins with `bos_ids` and ends with `eos`.

    Return the corpus itself if no document lacks them, or if the corpus `stores_stream_blocks`.
    """
    if not bos_ids and eos is None:
        return corpus
    offsets = corpus.cached_array(
        "frames", [bos_ids, eos], lambda: _framed_offsets(corpus, bos_ids, eos)
    )
    return FramedCorpus(corpus, bos_ids, eos, offsets) if offsets.size else corpus


def _framed_offsets(corpus: Corpus, bos_ids: Sequence[int], eos: int | None) -> np.ndarray:
    """Return [2, documents + 1]: where each framed document begins, and where its stored text does.

    The result is empty if no token needs to be added, or if the corpus `stores_stream_blocks`.
    Empty documents stay empty, and conversations stay as their chat template wrote them.
    """
    if stores_stream_blocks(corpus, eos):
        return np.empty(0, np.int64)
    added_before = np.zeros(len(corpus.document_starts), np.int64)
    added_after = np.zeros_like(added_before)
    documents_done = 0
    for edges in corpus.document_blocks(_SCAN_TOKENS):
        tokens = corpus.read(edges[0], edges[-1])
        nonempty = np.flatnonzero(np.diff(edges))
        nonempty = nonempty[~corpus.is_conversation[documents_done + nonempty]]
        if bos_ids:
            lacks_bos = tokens[edges[nonempty] - edges[0]] != bos_ids[0]
            added_before[documents_done + nonempty[lacks_bos]] = len(bos_ids)
        if eos is not None:
            lacks_eos = tokens[edges[nonempty + 1] - edges[0] - 1] != eos
            added_after[documents_done + nonempty[lacks_eos]] = 1
        documents_done += len(edges) - 1
    added = added_before + added_after
    if not added.any():
        return np.empty(0, np.int64)
    starts = corpus.document_starts + added.cumsum() - added
    return np.stack([starts, starts + added_before])


def stores_stream_blocks(corpus: Corpus, eos: int | None) -> bool:
    """Return whether the index's "documents" are really blocks of a stream of ended texts.

    Other tools write such data, so the answer is False for any corpus that megalm indexed. The sign
    is that over a quarter of some sampled documents have `eos` inside them, and under half end with
    `eos`.
    """
    if eos is None or corpus.has_conversations or Sidecar.read(corpus.prefix):  # so megalm made it
        return False
    sampled = np.array(evenly_spaced(corpus.documents, _SAMPLED_DOCUMENTS))
    edges = corpus.document_starts[np.stack([sampled, sampled + 1])]
    starts, ends = edges[:, edges[0] < edges[1]]
    beginnings = corpus.read_ranges(starts, ends.clip(max=starts + _SAMPLED_TOKENS))
    with_inner_eos = sum(eos in tokens.tolist()[1:-1] for tokens in beginnings)
    if 4 * with_inner_eos <= len(sampled):
        return False
    with_final_eos = sum(tokens.item() == eos for tokens in corpus.read_ranges(ends - 1, ends))
    return 2 * with_final_eos < len(sampled)


def choose_bos_setting(
    config: GptConfig,
    tokenizer: Tokenizer,
    sources: TokenizedSources,
    initial_model_config: ModelConfig | None,
) -> str:
    """Return a new run's `model.rows.start`. Raise `UserError` if the data contradicts the config.

    `initial_model_config` is the `model` section of the initial weights, if the run has any. The
    setting `bos` raises `UserError` too if the tokenizer has no such token.
    """
    in_data = sources.detect_bos_setting(tokenizer)
    setting: str | None = config.rows.start
    if setting is None:
        setting = in_data or _default_bos_setting(tokenizer, sources, initial_model_config)
    elif in_data:
        template_before, _ = tokenizer.template_ids()
        # Two settings agree if they begin a document with the same token.
        first_token = {"tokenizer": template_before[:1], "bos": [tokenizer.bos]}
        if first_token.get(setting) != first_token[in_data]:
            raise UserError(
                f"model.rows.start is {setting}, and the documents of the data begin with a start "
                f"token. Leave it out, or set it to {in_data}."
            )
    if setting == "bos" and tokenizer.bos is None:
        raise UserError(f"model.rows.start: the tokenizer {tokenizer.name} has no bos token.")
    return setting


def _default_bos_setting(
    tokenizer: Tokenizer, sources: TokenizedSources, initial_model_config: ModelConfig | None
) -> str:
    """Return `model.rows.start` for a run in which neither the config nor stored data gives it."""
    if isinstance(initial_model_config, GptConfig):
        if initial_model_config.rows.start != "tokenizer":
            return initial_model_config.rows.start or "none"
    elif not sources.has_raw_text:
        return "none"
    before, after = tokenizer.template_ids()
    # BERT's [CLS] and [SEP] around a text are no BOS for a GPT.
    adds_bos = bool(before) and (not after or before == [tokenizer.bos])
    return "tokenizer" if adds_bos else "none"
