"""Gathering the records of the input into batches of documents, which workers then encode."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.readers.conversations import Conversation
from megalm.data.readers.ranges import ReadPosition, RecordReader
from megalm.data.readers.record import Document, Reject, SentenceLines

# A batch is full at this size. Each record counts for some characters beyond its text, so that a
# batch of very short records has a bounded length too.
_BATCH_CHARACTERS = 1 << 19
_DOCUMENT_OVERHEAD_CHARACTERS = 16
_REJECT_OVERHEAD_CHARACTERS = 200


@dataclass
class BatchInfo:
    """The facts about a batch that stay in this process while a worker encodes its documents."""

    # For each bad record: how many of the batch's documents came before it, and the record.
    rejects: list[tuple[int, Reject]] = field(default_factory=list)
    # For each conversation, by its index in the batch: it, and the function that locates it.
    conversations: dict[int, tuple[Conversation, Callable[[Reject], Reject]]] = field(
        default_factory=dict
    )
    # For each byte range that gave documents, the index in the batch of its first one.
    first_document_by_range: dict[int, int] = field(default_factory=dict)
    end_position: ReadPosition = field(default_factory=ReadPosition)  # where the next batch begins
    share_done: float = 0.0  # the fraction of the input that was read when the batch was full

    def all_rejects(self, refusals: dict[int, str]) -> list[tuple[int, Reject]]:
        """Return `rejects` together with the conversations that the template refused, in order."""
        rejects = list(self.rejects)
        for index, cause in refusals.items():
            conversation, locate = self.conversations[index]
            reject = Reject(conversation.number, cause, conversation.to_json(), conversation.unit)
            rejects.append((index, locate(reject)))
        return sorted(rejects, key=lambda entry: entry[0])


def read_batches(
    reader: RecordReader,
    position: ReadPosition,
    key_index: int,
    options: IndexOptions,
    skip_bad: bool,
) -> Iterator[tuple[BatchInfo, list[Document]]]:
    """Yield the documents of one key after `position` in batches, each with its `BatchInfo`.

    Without `skip_bad`, reading stops at the first bad record, which goes into the last batch's
    info. The writer raises the error for that record, since `max_tokens` may be reached first.
    """
    info = BatchInfo()
    documents: list[Document] = []
    characters = 0
    for record in reader.records(position):
        if isinstance(record, Reject):
            info.rejects.append((len(documents), record))
            if not skip_bad:
                break
            characters += _REJECT_OVERHEAD_CHARACTERS + len(record.content)
        else:
            document = record[key_index]
            if isinstance(document, SentenceLines) and options.sentence_language:
                document = _split_sentence_lines(document, options.keep_newlines)
            elif isinstance(document, Conversation):
                info.conversations[len(documents)] = document, reader.locate
            info.first_document_by_range.setdefault(reader.range_index, len(documents))
            documents.append(document)
            length = len(document) if isinstance(document, str) else sum(map(len, document))
            characters += _DOCUMENT_OVERHEAD_CHARACTERS + length

        if characters >= _BATCH_CHARACTERS:
            info.end_position = reader.position
            info.share_done = reader.share_done()
            yield info, documents
            info = BatchInfo()
            documents = []
            characters = 0

    if documents or info.rejects:
        info.end_position = reader.position
        info.share_done = 1.0
        yield info, documents


def _split_sentence_lines(document: SentenceLines, keep_newlines: bool) -> list[str]:
    """Return the sentences of a document that has one on each line."""
    lines = document.split("\n")
    if not keep_newlines:
        return [line.strip() for line in lines]
    return [f"{line}\n" for line in lines[:-1]] + lines[-1:]
