"""From records to token ids, with a count of what the tokenizer loses."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from megalm.downstream.examples import Example, Tally
from megalm.errors import UserError

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    ids: list[int]
    firsts: list[int | None]  # in tagging, each word's first token; None where it has none


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, by_word: bool = False) -> None:
        if max_length <= (marks := tokenizer.num_special_tokens_to_add()):
            raise UserError(f"--max-length must be above {marks}, which the special tokens take.")
        self._tokenizer, self._max_length, self._by_word = tokenizer, max_length, by_word
        self.truncated = Tally(f"were truncated to {max_length:,} tokens")
        self.unknown = Tally("have unknown tokens, for text that the vocabulary lacks")
        model = tokenizer.backend_tokenizer.model
        own = getattr(model, "unk_token", None)  # a BPE of bytes has none, whatever is declared
        is_declared = not hasattr(model, "unk_token")
        self._unknown = tokenizer.unk_token_id if is_declared else own and model.token_to_id(own)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Words are joined into a text, which gives them the tokens that a pipeline would."""
        words = [own.words if self._by_word else [own.text] for own in examples]
        texts = [" ".join(its) for its in words]
        batch = self._tokenizer(texts, truncation=True, max_length=self._max_length)
        found = []
        for example, its, encoding in zip(examples, words, batch.encodings, strict=True):
            if encoding.overflowing:
                self.truncated.add(example.place)
            if self._unknown in (ids := encoding.ids):
                self.unknown.add(example.place)
            found.append(Encoded(ids, _first_tokens(its, encoding) if self._by_word else []))
        return found

    def report(self) -> None:
        self.truncated.report()
        self.unknown.report()
        tallies = {"were truncated": self.truncated, "have unknown tokens": self.unknown}
        if spared := [f"0 records {flaw}." for flaw, own in tallies.items() if not own.count]:
            log.info("%s", " ".join(spared))


def _first_tokens(words: list[str], encoding: Any) -> list[int | None]:
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    tokens = (
        map(encoding.char_to_token, range(start, start + len(word)))
        for start, word in zip(starts, words, strict=False)
    )
    return [next((token for token in own if token is not None), None) for own in tokens]
