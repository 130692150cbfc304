"""Text and tokenizers that need no download, made from Python's own language reference."""

import re
from collections.abc import Callable

import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

_VOCAB_SIZE = 2000
_PARAGRAPHS_PER_DOCUMENT = 4


def documents() -> list[str]:
    """The prose of `help()`'s topics, without their code, tables and repeats."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(
        " ".join(paragraph.split())
        for _, topic in sorted(topics.items())
        for paragraph in re.split(r"\n\s*\n", topic)
    )
    prose = [p for p in paragraphs if re.fullmatch(r"[A-Z].{40,}\.", p) and "|" not in p]
    size = _PARAGRAPHS_PER_DOCUMENT
    return [" ".join(prose[at : at + size]) for at in range(0, len(prose), size)]


def _wordpiece() -> tokenizers.Tokenizer:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    learner, texts = BertWordPieceTokenizer(lowercase=True), documents()
    letters = sorted({c for text in texts for c in learner.normalize(text) if not c.isspace()})
    # The trainer numbers `##x` pieces in hash order and breaks ties by id, so two runs would
    # learn different vocabularies. Naming those pieces first fixes their ids.
    learner.train_from_iterator(
        texts,
        vocab_size=_VOCAB_SIZE,
        special_tokens=[*special, *(f"##{letter}" for letter in letters)],
        show_progress=False,
    )
    built = BertWordPieceTokenizer(learner.get_vocab(), lowercase=True)
    return tokenizers.Tokenizer.from_str(built.to_str())


def _bpe() -> tokenizers.Tokenizer:
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(
        documents(), vocab_size=_VOCAB_SIZE, special_tokens=["<|endoftext|>"], show_progress=False
    )
    return tokenizers.Tokenizer.from_str(learner.to_str())


TOKENIZERS: dict[str, Callable[[], tokenizers.Tokenizer]] = {
    "demo:wordpiece": _wordpiece,
    "demo:bpe": _bpe,
}
