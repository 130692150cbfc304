"""Tokenizer names that say how to read their files, which may then have any name."""

import re

import tokenizers

from megalm.data.tokenizers.base import FastTokenizer

_NAME = re.compile(r"(bpe|wordpiece-cased|wordpiece-uncased|sentencepiece|ids):(.+)")


def parts_of(name: str) -> tuple[str, str] | None:
    """The kind, and what follows it."""
    return (found[1], found[2]) if (found := _NAME.fullmatch(name)) else None


def of_ids(name: str, size: int, end: int | None = None) -> FastTokenizer:
    """Each token is spelt as its id, for data whose tokenizer is not at hand."""
    if not 0 <= (end := size - 1 if end is None else end) < size:
        raise ValueError("the end token must be one of its ids")
    # One id takes all other text, so that a run on raw text is refused as mostly unknown.
    marks = {end: "<|endoftext|>", int(end == 0): "<unk>"}
    spellings = {marks.get(n, str(n)): n for n in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(spellings, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<|endoftext|>"])
    return FastTokenizer(name, backend, {})
