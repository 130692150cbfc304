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
        self.has_seen_conversation = False
        self._template = None
        if tokenizer:
            with suppress(UserError):
                self._template = ChatTemplate(tokenizer)

    def __call__(self, document: Document) -> str:
        if isinstance(document, str):
            return document
        if isinstance(document, Conversation):
            self.has_seen_conversation = True
            if self._template:
                with suppress(RefusedConversation, UserError):
                    return self._template.render(document)
        return " ".join(document)
