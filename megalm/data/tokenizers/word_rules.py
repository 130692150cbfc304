"""Finding where a tokenizer's text may be split without changing its ids.

Only steps that are known to be safe are accepted, so a new kind of step makes a tokenizer slower,
and never wrong.
"""

import base64
import json
import string
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

# These normalizers change each character, with its combining marks, by itself. `Strip` removes only
# white space, which the pre-tokenizer would drop.
_LOCAL_NORMALIZERS = {
    "BertNormalizer",
    "Lowercase",
    "NFC",
    "NFD",
    "NFKC",
    "NFKD",
    "Nmt",
    "Strip",
    "StripAccents",
}
# These pre-tokenizers split at white space and drop it.
_SPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
# These may follow one of those, since they treat each part by itself. `Metaspace` may treat a
# text's first word apart, but only that word is cached without a space before it.
_LOCAL_PRE_TOKENIZERS = {*_SPACE_SPLITTERS, "Digits", "Metaspace", "Punctuation", "Split"}


def has_independent_words(backend: tokenizers.Tokenizer) -> bool:
    """Return whether the backend encodes the words of a text independently of each other."""
    try:
        normalizer_steps = _steps(backend.normalizer, "normalizers")
        pre_tokenizer_steps = _steps(backend.pre_tokenizer, "pretokenizers")
    except Exception:  # a step in Python has no JSON, and `tokenizers` raises plain Exception
        return False
    return (
        _splits_at_spaces(pre_tokenizer_steps)
        and all(_is_local(step, position) for position, step in enumerate(normalizer_steps))
        and _keeps_separators(backend)
        and all(map(_is_one_word, _added_token_patterns(backend)))
    )


def isolated_punctuation(backend: tokenizers.Tokenizer) -> str:
    """Return the ASCII punctuation that is a word by itself wherever it stands, as under BERT."""
    if not isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer):
        return ""
    if not isinstance(backend.normalizer, normalizers.BertNormalizer | None):
        return ""
    # An added token that must be a whole word is not matched beside an underscore.
    excluded = set("_").union(*_added_token_patterns(backend))
    return "".join(mark for mark in string.punctuation if mark not in excluded)


def character_map(backend: tokenizers.Tokenizer) -> normalizers.Normalizer | None:
    """Return the step of the normalizer that has SentencePiece's rules, or None."""
    for step in _steps(backend.normalizer, "normalizers"):
        if step["type"] == "Precompiled":
            return normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"]))
    return None


def _steps(component: Any, sequence_key: str) -> list[dict[str, Any]]:
    """Return the JSON of each step of a normalizer or pre-tokenizer, which may be None."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        return [leaf for child in step[sequence_key] for leaf in flatten(child)]

    return [] if component is None else flatten(json.loads(component.__getstate__()))


def _splits_at_spaces(steps: list[dict[str, Any]]) -> bool:
    if not steps or steps[0]["type"] not in _SPACE_SPLITTERS:
        return False
    return all(step["type"] in _LOCAL_PRE_TOKENIZERS for step in steps)


def _is_local(step: dict[str, Any], position: int) -> bool:
    """Return whether a step of the normalizer changes a word alike in any context."""
    if step["type"] == "Precompiled":
        return position == 0  # `WordCache` checks it on the raw words
    if step["type"] == "Replace":
        pattern = step["pattern"]
        joins_spaces = pattern == {"Regex": " {2,}"} and step["content"] == " "
        return joins_spaces or _is_one_word(pattern.get("String", ""))
    return step["type"] in _LOCAL_NORMALIZERS


def _keeps_separators(backend: tokenizers.Tokenizer) -> bool:
    """Return whether spaces and newlines still separate words after normalization."""
    texts = ("a b", "a\nb", "a\r\nb")
    return all(len(_normalize(backend, text).split()) == 2 for text in texts)


def _added_token_patterns(backend: tokenizers.Tokenizer) -> list[str]:
    """Return the text that each added token matches, which may be its normalized content."""
    return [
        _normalize(backend, token.content) if token.normalized else token.content
        for token in backend.get_added_tokens_decoder().values()
    ]


def _normalize(backend: tokenizers.Tokenizer, text: str) -> str:
    return backend.normalizer.normalize_str(text) if backend.normalizer else text


def _is_one_word(text: str) -> bool:
    return text.split() == [text]
