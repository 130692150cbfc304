"""Recognising a record that is a conversation: a list of messages, each with a `role`.

A record is one if it has the field `messages` and no text, or if the user's key names such a list.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from megalm.data.readers import record
from megalm.data.readers.columns import candidate_columns
from megalm.data.readers.record import Document, ReadOptions, as_document, is_encodable

log = logging.getLogger(__name__)

MESSAGES = "messages"
TOOLS = "tools"


class Conversation(list[str]):
    """A document that a chat template is to render.

    As a list it has the text of each message, for those who need only the words, as when a
    tokenizer is learnt. Its position in the file is the `number`th `unit`, such as line 7.
    """

    def __init__(
        self, messages: list[dict[str, Any]], tools: list[Any] | None, number: int, unit: str
    ) -> None:
        super().__init__(_message_text(message) for message in messages)
        self.messages = messages
        self.tools = tools
        self.number = number
        self.unit = unit

    def to_json(self) -> str:
        fields = {MESSAGES: self.messages}
        if self.tools:
            fields[TOOLS] = self.tools
        return json.dumps(fields, ensure_ascii=False, default=str)


def has_only_messages(names: Sequence[str], key: str | None, options: ReadOptions) -> bool:
    """Return whether a record with these fields has `messages` in place of the text under `key`.

    It must have no field with a usual name for text either, so that a misspelt key stays an error.
    """
    if MESSAGES not in names or len(options.keys) > 1 or options.gives_rows:
        return False
    return not candidate_columns(names, key) and not candidate_columns(names, None)


def read_field(
    fields: Mapping[str, Any], name: str, options: ReadOptions, number: int, unit: str
) -> Document:
    """Return the text or the conversation in a record's field, or raise `ValueError`.

    If that field is null, the record's `messages` take its place.
    """
    value = fields[name]
    is_chosen_by_user = name in options.keys
    if _is_message_list(value) or (name == MESSAGES and not is_chosen_by_user):
        return _as_conversation(fields, name, number, unit)
    if len(options.keys) == 1 and _is_message_list(fields.get(MESSAGES)):
        if value is None:
            return _as_conversation(fields, MESSAGES, number, unit)
        _warn_of_unread_messages()
    return as_document(value, name)


def _is_message_list(value: Any) -> bool:
    """Return whether the value is a list that begins with a message."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and "role" in value[0]


@cache  # so that it is said once, and not for each record
def _warn_of_unread_messages() -> None:
    log.warning(
        'Some records have both a text and "messages". The text is read, and all of it is scored. '
        "To read them as conversations, give --json-keys messages (in a config, data.text_key)."
    )


def _as_conversation(fields: Mapping[str, Any], key: str, number: int, unit: str) -> Conversation:
    """Return the conversation in a record's field `key`, or raise `ValueError` if it holds none.

    The record's `tools` go with it. They may be written as JSON text, as tables often have them.
    """
    value = fields[key]
    if not isinstance(value, list) or not value:
        raise ValueError(f'"{key}" must be a list of one or more messages')
    messages = [_as_message(item, position) for position, item in enumerate(value, start=1)]

    tools = fields.get(TOOLS) or None
    if isinstance(tools, str):
        try:
            tools = json.loads(tools)
        except ValueError:
            raise ValueError(f'"{TOOLS}" is text that is not valid JSON') from None
    if not isinstance(tools, list | None):
        raise ValueError(f'"{TOOLS}" must be a list')

    conversation = Conversation(messages, tools, number, unit)
    as_json = conversation.to_json()
    if len(as_json) > record.RECORD_LIMIT:
        raise ValueError(record.TOO_LONG)
    if not is_encodable(as_json):
        raise ValueError(f'"{key}" has a lone surrogate, which is half of a character')
    return conversation


def _as_message(item: Any, position: int) -> dict[str, Any]:
    """Return a message without its null fields, as `transformers` gives it to a template."""
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise ValueError(f'message {position} must be like {{"role": "user", "content": "..."}}')
    message = {name: value for name, value in item.items() if value is not None}
    only_calls_tools = "tool_calls" in message and "content" not in message
    if not only_calls_tools and not isinstance(message.get("content"), str | list):
        raise ValueError(f'message {position} has no text under "content"')
    return message


def _message_text(message: dict[str, Any]) -> str:
    """Return a message's content, which may be a list of parts such as `{"text": "..."}`."""
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    return "".join(
        str(part.get("text", "") if isinstance(part, dict) else part) for part in content
    )
