"""Encoding batches of documents as arrays of ids, in several processes.

As in Megatron's indexed datasets, a document is one or more sequences, such as its sentences. A
tokenizer's template is the special tokens that it puts before and after a text, such as `[CLS]`.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Self

import numpy as np

from megalm.data.indexed.blocks import DocumentBlock
from megalm.data.indexed.hashes import framing_ids
from megalm.data.indexed.loss_masks import mask_to_lengths
from megalm.data.preprocessing.chat_template import ChatTemplate, RefusedConversation
from megalm.data.preprocessing.sentences import split_sentences
from megalm.data.readers.conversations import Conversation
from megalm.data.readers.record import Document
from megalm.data.tokenizers.base import Tokenizer, pack_ids
from megalm.errors import UserError
from megalm.runtime.children import exit_with_parent

_UINT16_VOCABULARY_LIMIT = 65500  # Megatron stores the ids of a smaller vocabulary as uint16
_PACKED_ID_BYTES = 4
_PENDING_BATCHES_PER_WORKER = 2


@dataclass(frozen=True)
class IndexOptions:
    """How documents become sequences of ids. Sidecars and cache keys store the fields' names."""

    # If this is set, each sentence is a sequence, and is found by the rules of this language.
    sentence_language: str | None = None
    keep_newlines: bool = False  # a sentence keeps the white space that follows it
    join_sentences: bool = False  # a document that comes as a list of texts is made one text
    append_eod: bool = False  # each document ends with EOS
    add_special: bool = False  # the tokenizer's template is applied


@dataclass(frozen=True)
class EncodedBatch(DocumentBlock):
    """A block of newly encoded documents, with more facts about each."""

    hashes: np.ndarray  # [documents]
    dropped_characters: np.ndarray  # [documents]: how many characters the tokenizer left out
    literal_unknowns: np.ndarray  # [documents]: how often the text itself spelt the unknown token
    # Why the chat template refused some documents, by their indexes. They have no sequences.
    refusals: dict[int, str] = field(default_factory=dict)

    def select(self, is_kept: np.ndarray) -> Self:
        """Return a batch of only the documents for which `is_kept` is true, without `refusals`."""
        return replace(
            super().select(is_kept),
            hashes=self.hashes[is_kept],
            dropped_characters=self.dropped_characters[is_kept],
            literal_unknowns=self.literal_unknowns[is_kept],
            refusals={},
        )


class DocumentEncoder:
    """The callable that splits documents into sequences, encodes them and adds special tokens.

    For speed, ids are handled as the bytes of int32 arrays until a whole batch is done.
    `bare_sentences` gives sentences no leading space, even if the tokenizer needs one, as older
    datasets have them.
    """

    def __init__(
        self, tokenizer: Tokenizer, options: IndexOptions, bare_sentences: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.options = options
        is_small_vocabulary = len(tokenizer) < _UINT16_VOCABULARY_LIMIT
        self.dtype = np.dtype(np.uint16 if is_small_vocabulary else np.int32)
        self._framing_ids = framing_ids(tokenizer)
        # Whether each sentence after the first must begin with the space that came before it.
        self._needs_spaces = _encodes_leading_space(tokenizer) and not bare_sentences

        # The tokenizer's template goes around each sequence.
        before, after = tokenizer.template_ids() if options.add_special else ([], [])
        self._template_prefix = pack_ids(before)
        self._template_suffix = pack_ids(after)
        # The exception is a document that comes as a list of texts, when sentences are not asked
        # for. If the template is only a prefix, such as BOS, just the first text gets it.
        self._repeats_prefix = bool(after) or options.sentence_language is not None

        # These go around each document. Only BLT's byte tokenizer has a `document_bos`.
        self._bos = b""
        self._eos = b""
        if tokenizer.document_bos is not None:
            self._bos = pack_ids([tokenizer.document_bos])
        if options.append_eod or tokenizer.document_bos is not None:
            self._eos = pack_ids([tokenizer.require_token("eos", "marking document ends")])
        # A text that ends in EOS may be spared a second one. But after a template's suffix,
        # Megatron-LM's --append-eod always adds EOS, and so does this.
        self._avoids_double_eos = tokenizer.avoids_double_eos and not after

    def __call__(self, documents: Sequence[Document]) -> EncodedBatch:
        """Encode a batch. As in Megatron-LM, a document without tokens has no sequence.

        The exception is a document that gets a template, or the BOS of BLT's byte tokenizer.
        A conversation gets only the special tokens that its chat template writes.
        """
        texts_by_document = [self._split_document(document) for document in documents]
        all_texts = list(chain.from_iterable(texts_by_document))
        encoded_texts = iter(self.tokenizer.encode_packed(all_texts))

        sequences = []
        sequence_counts = []
        refusals = {}
        for index, (document, texts) in enumerate(zip(documents, texts_by_document, strict=True)):
            if isinstance(document, Conversation):
                try:
                    document_sequences = self._encode_conversation(document)
                except RefusedConversation as error:
                    document_sequences = []
                    refusals[index] = str(error)
                texts += document  # to count the characters that the tokenizer loses
            else:
                document_sequences = self._add_special_tokens(islice(encoded_texts, len(texts)))
            sequences += document_sequences
            sequence_counts.append(len(document_sequences))

        dropped_characters = map(self.tokenizer.count_dropped_characters, texts_by_document)
        literal_unknowns = map(self.tokenizer.count_literal_unknown, texts_by_document)
        block = DocumentBlock(
            values=np.frombuffer(b"".join(sequences), np.int32).astype(self.dtype),
            sequence_lengths=np.fromiter(map(len, sequences), np.int64) // _PACKED_ID_BYTES,
            sequence_counts=np.array(sequence_counts, np.int64),
        )
        return EncodedBatch(
            block.values,
            block.sequence_lengths,
            block.sequence_counts,
            hashes=block.hash(self._framing_ids),
            dropped_characters=np.fromiter(dropped_characters, np.int64),
            literal_unknowns=np.fromiter(literal_unknowns, np.int64),
            refusals=refusals,
        )

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def _encode_conversation(self, conversation: Conversation) -> list[bytes]:
        """Return a conversation's sequences, whose lengths are its loss mask."""
        if self.options.sentence_language is not None:
            raise UserError(
                "The data holds conversations, which cannot be split into sentences. Leave "
                "--split-sentences out. Only a GPT trains on conversations."
            )
        ids, is_scored = self._chat_template.encode(conversation)
        edges = np.cumsum([0, *mask_to_lengths(is_scored)]).tolist()
        return [pack_ids(ids[start:end]) for start, end in pairwise(edges)]

    def _add_special_tokens(self, encoded_texts: Iterable[bytes]) -> list[bytes]:
        """Return one document's sequences, with the template, BOS and EOS, and no empty ones."""
        sequences = []
        prefix = self._template_prefix
        for ids in encoded_texts:
            sequence = prefix + ids + self._template_suffix
            if sequence:
                sequences.append(sequence)
            if not self._repeats_prefix:
                prefix = b""

        if self._bos:
            if sequences:
                sequences[0] = self._bos + sequences[0]
            else:
                sequences.append(self._bos)
        if sequences:
            has_eos = self._avoids_double_eos and sequences[-1].endswith(self._eos)
            if not has_eos:
                sequences[-1] += self._eos
        return sequences

    def _split_document(self, document: Document) -> list[str]:
        """Return the text of each of the document's sequences. A conversation gives none."""
        options = self.options
        if isinstance(document, Conversation):
            return []
        if isinstance(document, list):
            if options.join_sentences:
                return [" ".join(document)]
            return _with_spaces_between(document) if self._needs_spaces else document

        language = options.sentence_language
        if language is None:
            return [document]
        if options.keep_newlines or not self._needs_spaces:
            return split_sentences(document, language, keep_newlines=options.keep_newlines)
        return _with_leading_spaces(split_sentences(document, language, keep_newlines=True))


def _encodes_leading_space(tokenizer: Tokenizer) -> bool:
    """Return whether texts that are encoded one by one lose the space between them.

    They do under byte-level BPE, but not under WordPiece or SentencePiece.
    """
    first, second, joined = tokenizer.encode(["C.", "O", "C. O"])
    return first + second != joined


def _with_spaces_between(texts: list[str]) -> list[str]:
    """Return the non-empty texts, with a space before each that would touch the previous one."""
    texts = [text for text in texts if text]
    spaced = texts[:1]
    for previous, text in pairwise(texts):
        has_space = previous[-1].isspace() or text[0].isspace()
        spaced.append(text if has_space else f" {text}")
    return spaced


def _with_leading_spaces(sentences: list[str]) -> list[str]:
    """Strip the sentences, and put one space before each that followed white space.

    Chinese sentences, for example, follow none, and so get none.
    """
    spaced = []
    for previous, sentence in pairwise(["", *sentences]):
        space = " " if previous[-1:].isspace() else ""
        spaced.append(space + sentence.strip())
    return spaced


def encode_batches[Label](
    encoder: DocumentEncoder, batches: Iterable[tuple[Label, list[Document]]], workers: int
) -> Generator[tuple[Label, EncodedBatch], None, None]:
    """Encode the batches in `workers` processes, and yield them in order with their labels.

    A label is anything that the caller wants back with its batch. Only a few batches are read
    ahead, which bounds the memory.
    """
    if workers <= 1:
        for label, documents in batches:
            yield label, encoder(documents)
        return

    # This process encodes the first batch, since a short input is not worth starting workers for.
    # The pool starts them only when it is given a second batch.
    batches = iter(batches)
    for label, documents in islice(batches, 1):
        yield label, encoder(documents)
    pool = ProcessPoolExecutor(
        max_workers=workers,
        mp_context=multiprocessing.get_context("fork"),  # workers inherit the loaded tokenizer
        initializer=_initialize_worker,
        initargs=(encoder,),
    )
    pending: deque[tuple[Label, Future[EncodedBatch]]] = deque()
    try:
        for label, documents in batches:
            pending.append((label, pool.submit(_encode_in_worker, documents)))
            if len(pending) > _PENDING_BATCHES_PER_WORKER * workers:
                oldest_label, future = pending.popleft()
                yield oldest_label, future.result()
        for label, future in pending:
            yield label, future.result()
    except BrokenProcessPool:
        raise UserError(
            "A tokenizing process was killed, most likely for want of memory. Lower --workers, or "
            "cut very long documents into shorter ones."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


_worker_encoder: DocumentEncoder  # set only in a worker process


def _initialize_worker(encoder: DocumentEncoder) -> None:
    """Prepare a worker process, which ignores Ctrl-C and ends when its parent has died."""
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # that library's threads did not survive fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()


def _encode_in_worker(documents: list[Document]) -> EncodedBatch:
    return _worker_encoder(documents)
