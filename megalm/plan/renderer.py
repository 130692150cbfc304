"""Turning a document of any kind into one text, whose tokens can then be estimated."""

from contextlib import suppress

from megalm.data.preprocessing.chat_template import ChatTemplate, RefusedConversation
from megalm.data.readers.conversations import Conversation
from megalm.data.readers.record import Document
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError


class Renderer:
    """The callable that gives a document's text, with a conversation in its chat template.

    Sentences are joined with spaces, and so are messages that no template renders.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._conversation_hashes: set[int] = set()  # of the texts that were made from one
        self._template = None
        if tokenizer:
            with suppress(UserError):
                self._template = ChatTemplate(tokenizer)

    def __call__(self, document: Document) -> str:
        if isinstance(document, str):
            return document
        text = " ".join(document)
        if isinstance(document, Conversation):
            if self._template:
                with suppress(RefusedConversation, UserError):
                    text = self._template.render(document)
            self._conversation_hashes.add(hash(text))
        return text

    @property
    def has_seen_conversation(self) -> bool:
        return bool(self._conversation_hashes)

    def is_conversation(self, text: str) -> bool:
        """Return whether this renderer made the text from a conversation."""
        return hash(text) in self._conversation_hashes
