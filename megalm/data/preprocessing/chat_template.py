"""Rendering a conversation by a tokenizer's chat template, and finding the assistant's text in it.

An *answer* is what the model would have to generate for one of the assistant's messages: all that
follows the header, up to and with the end-of-turn token. Templates run in the Jinja sandbox of
`transformers`.
"""

import re
from bisect import bisect_left
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from megalm.data.cache import digest
from megalm.data.readers.conversations import Conversation
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.errors import UserError

_ASSISTANT = "assistant"
# This message takes the place of a real one, to show where the template puts it. Its content is a
# code point that Unicode reserves for a program's own use.
_MARK = "\ufdd0"
_MARKED_MESSAGE = {"role": _ASSISTANT, "content": _MARK}
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")

_Span = tuple[int, int]  # the first character and the end of a part of the rendered text


class RefusedConversation(Exception):
    """The template cannot render a conversation, which makes it a bad record."""


class EncodedConversation(NamedTuple):
    """A conversation's token ids, and whether each is scored."""

    ids: list[int]
    is_scored: np.ndarray


def template_digest(tokenizer: Tokenizer) -> str:
    """Return a digest of the tokenizer's chat templates, with the special tokens that they name."""
    templates = _named_templates(tokenizer)
    return digest([sorted(templates.items()), sorted(_token_variables(tokenizer).items())])


class ChatTemplate:
    """The encoder of conversations, which gives the ids of `apply_chat_template`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Raise `UserError` unless the tokenizer has a template that can be used."""
        self._templates = _named_templates(tokenizer)
        if "default" not in self._templates:
            raise UserError(
                f"The data holds conversations, and the tokenizer {tokenizer.name} has no chat "
                "template to render them. Use an instruct model's tokenizer, or put a "
                "chat_template.jinja into the tokenizer's folder. Only a GPT trains on "
                "conversations."
            )
        if not isinstance(tokenizer, FastTokenizer):
            raise UserError(
                f"The data holds conversations, for which the tokenizer {tokenizer.name} needs a "
                "tokenizer.json. `save_pretrained` in transformers writes one."
            )
        self._tokenizer = tokenizer
        self._variables = _token_variables(tokenizer)
        pieces = [piece for piece in tokenizer.added_tokens().values() if piece.strip()]
        longest_first = sorted(pieces, key=len, reverse=True)
        any_added_token = "|".join(map(re.escape, longest_first)) or "(?!)"  # which never matches
        self._added_token = re.compile(rf"\s*?(?:{any_added_token})")

    def encode(self, conversation: Conversation) -> EncodedConversation:
        """Return the ids, of which those that overlap an answer are scored.

        Raise `RefusedConversation` if the template fails on it.
        """
        text, tagged_spans = self._render(conversation.messages, conversation.tools)
        if _GENERATION_TAG.search(self._choose_template(conversation.tools)):
            answers = [self._with_end_of_turn(text, span) for span in tagged_spans]
        else:
            answers = self._find_answers(conversation, text)

        ids, offsets = self._tokenizer.encode_with_offsets(text)
        if not ids:
            raise RefusedConversation("the chat template renders it as no text")
        token_starts, token_ends = np.array(offsets).T
        is_scored = np.zeros(len(ids), bool)
        for start, end in answers:
            first = token_ends.searchsorted(start, side="right")
            is_scored[first : token_starts.searchsorted(end)] = True
        return EncodedConversation(ids, is_scored)

    def render(self, conversation: Conversation) -> str:
        """Return the conversation's text, or raise `RefusedConversation`."""
        text, _ = self._render(conversation.messages, conversation.tools)
        return text

    def _with_end_of_turn(self, text: str, span: _Span) -> _Span:
        """Extend a `{% generation %}` block over the end-of-turn token, if it stops before that."""
        start, end = span
        following = self._added_token.match(text, end)
        if following is None:
            return span
        token = following.group().strip()
        if token in self._closing and token not in text[start:end]:
            return start, following.end()
        return span

    def _find_answers(self, conversation: Conversation, text: str) -> list[_Span]:
        """Return the answers in the `text` of a template that does not mark them."""
        answers = [
            self._find_answer(conversation, number, text)
            for number, message in enumerate(conversation.messages)
            if message["role"] == _ASSISTANT
        ]
        for (_, end), (next_start, _) in pairwise(answers):
            if end > next_start:
                raise RefusedConversation(
                    "the assistant's messages cannot be told apart in what the chat template "
                    "renders. Mark them in the template with {% generation %}"
                )
        return answers

    def _find_answer(self, conversation: Conversation, number: int, text: str) -> _Span:
        """Return the answer of one message, by what changes in `text` if the message is replaced.

        The whole conversation is rendered again, because a template may write a turn differently
        once others follow it, as when it drops earlier reasoning.
        """
        earlier = conversation.messages[:number]
        later = conversation.messages[number + 1 :]
        marked_text, _ = self._render([*earlier, _MARKED_MESSAGE, *later], conversation.tools)
        if marked_text.count(_MARK) != 1:
            raise RefusedConversation(
                f"the chat template does not show where message {number + 1} lies"
            )
        before, _, after = marked_text.partition(_MARK)

        start = _common_prefix_length(text, before)
        # The template may write something after the header that the model has to generate too,
        # such as an empty block of reasoning.
        prompt = self._generation_prompt(earlier, conversation.tools)
        if prompt is not None and len(prompt) < start and text.startswith(prompt):
            # A template that writes no generation prompt has not written the header either.
            has_header = "add_generation_prompt" in self._choose_template(conversation.tools)
            if has_header or text[len(prompt) : start] == " ":
                start = len(prompt)

        rest = after[self._end_of_turn_length(after) :]
        end = len(text) - _common_prefix_length(text[::-1], rest[::-1])
        return start, end

    def _generation_prompt(self, messages: list[Any], tools: list[Any] | None) -> str | None:
        """Return the text that asks for the next answer, or None if the template refuses to."""
        if not messages:
            return None
        try:
            prompt, _ = self._render(messages, tools, add_generation_prompt=True)
        except RefusedConversation:
            return None
        return prompt

    def _end_of_turn_length(self, after: str) -> int:
        """Return how many characters end the turn, of the text `after` an assistant's content.

        They reach up to the first added token, so the newline that may follow it is not scored.
        """
        if token := self._added_token.match(after):
            return token.end()
        closing = after[: _common_prefix_length(after, self._closing)]
        if token := self._added_token.search(closing):
            return token.end()
        return len(closing.rstrip() or closing)

    @cached_property
    def _closing(self) -> str:
        """The text after the assistant's content in a conversation that ends with it."""
        try:
            text, _ = self._render([{"role": "user", "content": "Hello"}, _MARKED_MESSAGE], None)
        except RefusedConversation:
            return ""
        return text.partition(_MARK)[2]

    def _choose_template(self, tools: list[Any] | None) -> str:
        if tools is not None and "tool_use" in self._templates:
            return self._templates["tool_use"]
        return self._templates["default"]

    def _render(
        self, messages: list[Any], tools: list[Any] | None, add_generation_prompt: bool = False
    ) -> tuple[str, list[_Span]]:
        """Return the text, and the spans of any `{% generation %}` blocks in it."""
        # These are slow to import, and most data has no conversations.
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._choose_template(tools)
        try:
            texts, spans = render_jinja_template(
                conversations=[messages],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask=bool(_GENERATION_TAG.search(template)),
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template of {self._tokenizer.name} is not valid Jinja, at its line "
                f"{error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # a template is a program, and may raise anything
            raise RefusedConversation(f"the chat template refuses it: {str(error)!r}") from None
        return texts[0], spans[0] if spans else []


def _named_templates(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the tokenizer's chat templates by name. A single one is called `default`."""
    setting = tokenizer.settings.get("chat_template") or {}
    if isinstance(setting, str):
        return {"default": setting}
    if isinstance(setting, list):
        return {entry["name"]: entry["template"] for entry in setting}
    return dict(setting)


def _token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the special tokens that the templates name, such as `eos_token`.

    A declared token comes first, since indexing may have given the role `eos` to a document's end.
    """
    pieces = {role: tokenizer.pieces[token] for role, token in tokenizer.special.items()}
    if tokenizer.bos is not None:
        pieces["bos"] = tokenizer.pieces[tokenizer.bos]
    pieces |= tokenizer.declared_roles
    variables = {f"{role}_token": piece for role, piece in pieces.items() if piece}
    extra_tokens = tokenizer.settings.get("extra_special_tokens")
    if isinstance(extra_tokens, dict):
        variables |= extra_tokens
    all_templates = "".join(_named_templates(tokenizer).values())
    return {name: piece for name, piece in variables.items() if name in all_templates}


def _common_prefix_length(first: str, second: str) -> int:
    """Return how many first characters two texts share, without a slow loop over them."""
    if first.startswith(second):
        return len(second)
    lengths = range(len(second) + 1)
    return bisect_left(lengths, True, key=lambda length: not first.startswith(second[:length])) - 1
