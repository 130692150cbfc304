"""Training a tokenizer on text. The same text always gives the same files."""

import heapq
import io
import logging
import random
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from megalm.data.tokenizers import smiles
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.convert import adapt_tokenizer_files, to_fast_backend
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.folder_settings import list_special_tokens
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megalm.errors import UserError

log = logging.getLogger(__name__)

MAX_CHARACTERS = 200_000_000  # the default size of the sample that is learnt from

# A passage has up to 2,000 characters, and ends before white space where it can.
_PASSAGE = re.compile(r".{1,2000}(?=\s|\Z)|.{1,2000}", re.DOTALL)
_MAX_WORDPIECE_ALPHABET = 1000
_WORDPIECE_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_BPE_SPECIAL_TOKENS = ["<|endoftext|>", "<pad>", "<cls>", "<sep>", "<mask>"]
_UNIGRAM_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<pad>", "<mask>"]


@dataclass(frozen=True)
class TokenizerOptions:
    """The settings with which a tokenizer is trained."""

    kind: str  # a key of `TRAINERS`
    vocab_size: int  # an upper limit, which a short text may not reach
    lowercase: bool = False  # for WordPiece only
    max_characters: int = MAX_CHARACTERS  # a longer text is sampled
    special_tokens: tuple[str, ...] = ()  # beside those of the kind; they count in `vocab_size`

    def special_tokens_beyond(self, usual_tokens: Container[str]) -> list[str]:
        """Return the `special_tokens` that are not among those that the kind always has."""
        return [token for token in self.special_tokens if token not in usual_tokens]


def train_tokenizer(options: TokenizerOptions, texts: Iterable[str], folder: Path) -> Tokenizer:
    """Train a tokenizer, and write it into `folder` as the files that `transformers` loads.

    Raise `UserError` if the texts are empty, or `options.vocab_size` is too small for them.
    """
    passages = sample_passages(texts, options.max_characters)
    folder.mkdir(parents=True, exist_ok=True)
    backend = TRAINERS[options.kind](passages, options, folder)
    backend.add_special_tokens(list(options.special_tokens))
    tokenizer = FastTokenizer(str(folder), backend, {})
    list_special_tokens(tokenizer, options.special_tokens)
    if len(tokenizer) > options.vocab_size:
        raise _vocab_size_error(options, needed_size=len(tokenizer))
    tokenizer.save(folder)
    adapt_tokenizer_files(folder)
    return tokenizer


def sample_passages(texts: Iterable[str], max_characters: int) -> list[str]:
    """Split the texts into passages, and return a uniform sample of those in their order.

    A passage has up to 2,000 characters. This is reservoir sampling: each passage draws a random
    priority, and the lowest are dropped whenever the sample has more than `max_characters`.
    Raise `UserError` if the texts are empty.
    """
    rng = random.Random(0)
    heap: list[tuple[float, int, str]] = []  # the priority, the offset in the input, the passage
    sampled_characters = 0
    total_characters = 0
    for text in texts:
        for passage in _PASSAGE.findall(text):
            if not passage.isspace():
                heapq.heappush(heap, (rng.random(), total_characters, passage))
                sampled_characters += len(passage)
                total_characters += len(passage)
            while sampled_characters > max_characters and len(heap) > 1:
                _, _, dropped = heapq.heappop(heap)
                sampled_characters -= len(dropped)
    if not heap:
        raise UserError("The input holds no text.")
    log.info(
        "Learning from %s of %s characters", f"{sampled_characters:,}", f"{total_characters:,}"
    )
    in_input_order = sorted(heap, key=lambda entry: entry[1])
    return [passage for _, _, passage in in_input_order]


def _train_wordpiece(
    passages: list[str], options: TokenizerOptions, folder: Path
) -> tokenizers.Tokenizer:
    """Train BERT's WordPiece, which keeps accents, and write its vocab.txt."""
    normalization = {"lowercase": options.lowercase, "strip_accents": False}
    trainer = BertWordPieceTokenizer(**normalization)
    alphabet = _wordpiece_alphabet(trainer, passages)

    # The trainer numbers `##x` pieces in hash order and breaks ties by id, so two runs would learn
    # different vocabularies. Naming those pieces first fixes their ids. Punctuation and Chinese
    # characters are always words by themselves, and get no such piece.
    continuation_pieces = []
    for letter in alphabet:
        words = trainer.pre_tokenizer.pre_tokenize_str(trainer.normalize(f"a{letter}"))
        if len(words) == 1:
            continuation_pieces.append(f"##{letter}")
    more_special_tokens = options.special_tokens_beyond(_WORDPIECE_SPECIAL_TOKENS)
    trainer.train_from_iterator(
        passages,
        vocab_size=options.vocab_size,
        special_tokens=[*_WORDPIECE_SPECIAL_TOKENS, *more_special_tokens, *continuation_pieces],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    # A tokenizer made from the vocabulary alone has the `##x` pieces as ordinary ones again.
    wordpiece = BertWordPieceTokenizer(trainer.get_vocab(), **normalization)
    wordpiece.save_model(str(folder))
    return tokenizers.Tokenizer.from_str(wordpiece.to_str())


def _wordpiece_alphabet(trainer: BertWordPieceTokenizer, passages: list[str]) -> list[str]:
    """Return the commonest characters of the normalized text, sorted and without white space."""
    raw_counts = Counter(character for passage in passages for character in passage)
    counts: Counter[str] = Counter()
    for character, count in raw_counts.items():
        normalized = "".join(trainer.normalize(character).split())
        counts.update(dict.fromkeys(normalized, count))
    return sorted(letter for letter, _ in counts.most_common(_MAX_WORDPIECE_ALPHABET))


def _train_bpe(
    passages: list[str], options: TokenizerOptions, folder: Path
) -> tokenizers.Tokenizer:
    """Train byte-level BPE, with BERT's special tokens too, and write its vocabulary and merges."""
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(
        passages,
        vocab_size=options.vocab_size,
        special_tokens=[*_BPE_SPECIAL_TOKENS, *options.special_tokens_beyond(_BPE_SPECIAL_TOKENS)],
        show_progress=False,
    )
    trainer.save_model(str(folder))
    return tokenizers.Tokenizer.from_str(trainer.to_str())


def _train_unigram(
    passages: list[str], options: TokenizerOptions, folder: Path
) -> tokenizers.Tokenizer:
    """Train SentencePiece's unigram model, and write its tokenizer.model.

    The model normalizes nothing and falls back on bytes, so that `tokenizers` gives the same ids.
    """
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for text in passages for line in text.splitlines() if line),
            model_writer=model,
            vocab_size=options.vocab_size,
            hard_vocab_limit=False,  # a short text may give fewer pieces
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            byte_fallback=True,
            max_sentence_length=8000,  # in bytes: a passage's 2,000 characters have up to 4 each
            pad_id=3,  # after the default <unk>, <s> and </s>
            control_symbols=["<mask>", *options.special_tokens_beyond(_UNIGRAM_SPECIAL_TOKENS)],
            minloglevel=2,  # log only errors
        )
    except RuntimeError as error:
        if match := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise _vocab_size_error(options, needed_size=int(match[1])) from None
        raise UserError(f"SentencePiece could not learn from this text: {error}") from None
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return to_fast_backend(SentencePieceTokenizer("unigram", model.getvalue(), {}))


def _train_smiles(
    passages: list[str], options: TokenizerOptions, folder: Path
) -> tokenizers.Tokenizer:
    """Make a vocabulary of the commonest SMILES tokens, and write its vocab.txt.

    As in the vocabulary of MoLFormer, a model of molecules, the unknown token comes last and the
    other special tokens first.
    """
    counts = Counter(token for passage in passages for token in smiles.TOKEN.findall(passage))
    more_special_tokens = options.special_tokens_beyond(smiles.SPECIAL)
    for token in more_special_tokens:
        del counts[token]  # one in brackets looks like an atom
    special_count = len(smiles.SPECIAL) + len(more_special_tokens)
    room = options.vocab_size - special_count
    if room <= 0:
        raise _vocab_size_error(options, needed_size=special_count + 1)
    commonest = dict(counts.most_common(room))

    unknown = counts.total() - sum(commonest.values())
    if unknown:
        log.warning("%d of the %d tokens will be unknown at this size.", unknown, counts.total())
    dropped = sum(map(smiles.count_dropped_characters, passages))
    if dropped:
        log.warning("%d characters are in no SMILES token, and are left out.", dropped)

    pieces = [*smiles.SPECIAL[:-1], *more_special_tokens, *commonest, smiles.UNKNOWN]
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    return smiles.build_backend(pieces)


def _vocab_size_error(options: TokenizerOptions, needed_size: int) -> UserError:
    return UserError(
        f"--vocab-size {options.vocab_size} is too small: the special tokens and this text's "
        f"characters alone take {needed_size}."
    )


# The function for each `--kind`. It returns the backend, and writes that kind's native files.
TRAINERS: dict[str, Callable[[list[str], TokenizerOptions, Path], tokenizers.Tokenizer]] = {
    "wordpiece": _train_wordpiece,
    "bpe": _train_bpe,
    "unigram": _train_unigram,
    "smiles": _train_smiles,
}
