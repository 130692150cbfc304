"""Learning the pieces that a tokenizer lacks for some text.

For every kind of model, the text's words are first cut by the old tokenizer. BPE training then goes
on from those cuts, by joining the commonest pairs of neighbours. A word is a part of the text that
the model cuts by itself, and is written as the vocabulary writes pieces.
"""

import json
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import batched, groupby, islice

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from megalm.data.tokenizers.append_pieces import NewPiece, append_to_backend
from megalm.data.tokenizers.convert import METASPACE, to_fast_backend
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.piece_notation import BYTE_PIECE, piece_notation

_SPACED_CHUNK = re.compile(" *[^ ]+")
_METASPACE_WORD = re.compile(f"[{METASPACE} ]*[^{METASPACE} ]+")

_MIN_COUNT = 2  # a character or a pair that occurs less often gets no piece
_UNCOVERED_SHARE = 1e-4  # the rarest missing characters, up to this share of the text, get none
_MAX_JOINED_PIECES = 16  # a new piece stands for at most this many old ones
_CANDIDATES_PER_PIECE = 2  # more are learnt than asked for, since some turn out to be useless
_BATCH_WORDS = 10_000

# A Unigram piece scores as its two parts together, plus a bonus in this range. That is far less
# than a token costs, so the piece joins old pieces and hardly ever breaks one up. The bonus is
# random because `sentencepiece` and `tokenizers` decide ties differently.
_UNIGRAM_BONUS = (1.0, 2.0)

# The library's trainer starts from characters, so each old piece is given to it as one character.
# From this code point on, none is white space or a surrogate.
_FIRST_SYMBOL = 0x10000


class PieceLearner:
    """The learner of new pieces for one BPE, Unigram or WordPiece tokenizer."""

    def __init__(self, old: FastTokenizer) -> None:
        self._old = old
        self._backend = to_fast_backend(old)
        self._notation = piece_notation(old)
        self._model = json.loads(old.serialize())["model"]
        self._added_pieces = set(old.added_tokens().values())

    def learn(self, passages: Iterable[str], count: int, reserved: Sequence[str]) -> list[NewPiece]:
        """Return up to `count` pieces, the missing characters first, in the order of their ids.

        `reserved` are special tokens that will be added too. No piece is learnt from them.
        """
        words = self._count_words(passages, [*self._added_pieces, *reserved])
        characters = self._missing_characters(words)[:count]
        room = count - len(characters)
        if not room:
            return characters
        runs = self._count_joinable_runs(words, characters)
        merges = _learn_merges(runs, _CANDIDATES_PER_PIECE * room)
        candidates = self._joined_pieces(merges, characters, reserved)
        if self._model["type"] == "BPE":
            # A BPE reaches a piece only through its parts, so none can be left out.
            return [*characters, *islice(candidates, room)]
        return [*characters, *self._first_used(candidates, room, words, characters)]

    # Words

    def _count_words(self, passages: Iterable[str], added_tokens: list[str]) -> Counter[str]:
        """Return how often each word occurs, outside the added tokens.

        The tokenizer's own rules are slow, so they are applied once to each distinct chunk of text
        between spaces.
        """
        longest_first = sorted(added_tokens, key=len, reverse=True)
        added_token = re.compile("|".join(map(re.escape, longest_first)))
        chunks: Counter[str] = Counter()
        for passage in passages:
            for text in added_token.split(passage) if added_tokens else [passage]:
                chunks.update(_SPACED_CHUNK.findall(text))

        words: Counter[str] = Counter()
        for chunk, count in chunks.items():
            if chunk.startswith(" "):
                # The beginning of a text may gain a space, so a word is put before the chunk.
                chunk_words = self._split_into_words(f"a{chunk}")[1:]
            else:
                chunk_words = self._split_into_words(chunk)
            for word in chunk_words:
                words[word] += count
        return words

    def _split_into_words(self, text: str) -> list[str]:
        if normalizer := self._backend.normalizer:
            text = normalizer.normalize_str(text)
        words = [text] if text else []
        if pre_tokenizer := self._backend.pre_tokenizer:
            words = [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]
        if self._notation.kind != "plain":
            return words
        # Llama's tokenizer gives its model a whole text, but has no piece that spans two words.
        return [part for word in words for part in _METASPACE_WORD.findall(word)]

    def _cut_words(
        self, words: Mapping[str, int], new_pieces: Sequence[NewPiece]
    ) -> Iterator[tuple[list[int], int]]:
        """Yield each word's ids and its count, under the old model with `new_pieces` appended."""
        bare_model = tokenizers.Tokenizer(append_to_backend(self._old, new_pieces).model)
        for batch in batched(words, _BATCH_WORDS):
            for word, encoding in zip(batch, bare_model.encode_batch_fast(batch), strict=True):
                yield encoding.ids, words[word]

    # Characters

    def _missing_characters(self, words: Mapping[str, int]) -> list[NewPiece]:
        """Return pieces for the characters that the model lacks, the commonest first."""
        prefix = self._notation.continuation_prefix
        suffix = self._model.get("end_of_word_suffix") or ""
        counts: Counter[str] = Counter()
        for word, count in words.items():
            characters = [word[0], *(prefix + character for character in word[1:])]
            characters[-1] += suffix
            for character in characters:
                counts[character] += count

        known = set(self._old.pieces)
        missing = [(text, count) for text, count in counts.most_common() if text not in known]
        allowance = _UNCOVERED_SHARE * counts.total()
        while missing and missing[-1][1] <= max(allowance, _MIN_COUNT - 1):
            allowance -= missing.pop()[1]

        old_scores = self._unigram_scores()
        character_scores = [score for text, score in old_scores.items() if len(text) == 1]
        score = min(character_scores, default=0.0)
        # White space that a SentencePiece model spells in bytes, such as a newline, stays so.
        return [NewPiece(text, None, score) for text, _ in missing if not text.isspace()]

    def _unigram_scores(self) -> dict[str, float]:
        """Return the score of each old piece, or an empty dict for another kind of model."""
        return dict(self._model["vocab"]) if self._model["type"] == "Unigram" else {}

    # Joined pieces

    def _count_joinable_runs(
        self, words: Mapping[str, int], characters: Sequence[NewPiece]
    ) -> Counter[tuple[str, ...]]:
        """Return how often each run of two or more joinable pieces occurs within a word."""
        pieces = [*self._old.pieces, *(character.text for character in characters)]
        is_joinable = cache(self._is_joinable)
        runs: Counter[tuple[str, ...]] = Counter()
        for ids, count in self._cut_words(words, characters):
            for joinable, group in groupby((pieces[token] for token in ids), key=is_joinable):
                run = tuple(group)
                if joinable and len(run) > 1:
                    runs[run] += count
        return runs

    def _is_joinable(self, piece: str) -> bool:
        """Return whether the piece may become part of a new one.

        Digits may not, so that numbers stay cut as the model has learnt them. SentencePiece's words
        include their punctuation, which its trainer keeps apart from letters, and so does this.
        """
        is_unknown = piece == self._model.get("unk_token")
        if is_unknown or piece in self._added_pieces or BYTE_PIECE.fullmatch(piece):
            return False
        text = self._notation.to_bytes(piece).decode(errors="ignore")
        if self._notation.kind == "plain":
            text = text.removesuffix(self._model.get("end_of_word_suffix") or "").removeprefix(" ")
            return all(unicodedata.category(character)[0] in "LM" for character in text)
        return not any(character.isdigit() for character in text)

    def _joined_pieces(
        self,
        merges: Iterable[tuple[Sequence[str], Sequence[str]]],
        characters: Sequence[NewPiece],
        reserved: Sequence[str],
    ) -> Iterator[NewPiece]:
        """Yield the piece of each merge, unless its text is taken or a part of it was skipped."""
        scores = dict.fromkeys(self._old.pieces, 0.0) | self._unigram_scores()
        scores |= {character.text: character.score for character in characters}
        rng = random.Random(0)
        for left_run, right_run in merges:
            left = self._join(left_run)
            right = self._join(right_run)
            text = self._join([left, right])
            if text in scores or text in reserved or left not in scores or right not in scores:
                continue
            score = scores[left] + scores[right] + rng.uniform(*_UNIGRAM_BONUS)
            scores[text] = float(np.float32(score))  # as a SentencePiece model stores it
            yield NewPiece(text, (left, right), scores[text])

    def _join(self, run: Sequence[str]) -> str:
        prefix = self._notation.continuation_prefix
        return run[0] + "".join(piece.removeprefix(prefix) for piece in run[1:])

    def _first_used(
        self,
        candidates: Iterator[NewPiece],
        count: int,
        words: Mapping[str, int],
        characters: Sequence[NewPiece],
    ) -> list[NewPiece]:
        """Return the first `count` candidates that the extended model uses for some word.

        A piece that was only a step towards a longer one gives its place to the next candidate.
        """
        first_id = len(self._old) + len(characters)
        chosen: list[NewPiece] = []
        while more := list(islice(candidates, count - len(chosen))):
            chosen += more
            cuts = self._cut_words(words, [*characters, *chosen])
            used_ids = {token for ids, _ in cuts for token in ids}
            chosen = [piece for token, piece in enumerate(chosen, first_id) if token in used_ids]
        return chosen


def _learn_merges(
    runs: Mapping[tuple[str, ...], int], count: int
) -> list[tuple[list[str], list[str]]]:
    """Train BPE on runs of pieces, and return up to `count` merges, each as its two runs."""
    pieces = sorted({piece for run in runs for piece in run})
    symbols = {piece: chr(code) for code, piece in enumerate(pieces, _FIRST_SYMBOL)}

    def texts() -> Iterator[str]:
        """Yield each run as often as it occurs, since the trainer takes no counts."""
        for run, occurrences in runs.items():
            word = "".join(symbols[piece] for piece in run) + " "
            for done in range(0, occurrences, _BATCH_WORDS):
                yield word * min(_BATCH_WORDS, occurrences - done)

    def to_run(word: str) -> list[str]:
        return [pieces[ord(symbol) - _FIRST_SYMBOL] for symbol in word]

    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(
        vocab_size=len(pieces) + count,
        min_frequency=_MIN_COUNT,
        max_token_length=_MAX_JOINED_PIECES,
        show_progress=False,
    )
    bpe.train_from_iterator(texts(), trainer)
    merges = json.loads(bpe.to_str())["model"]["merges"]
    return [(to_run(left), to_run(right)) for left, right in merges]
