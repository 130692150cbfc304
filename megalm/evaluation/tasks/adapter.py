"""The two models that lm-eval sees: one tokenizes its requests, and one holds their answers.

Importing this module needs lm-eval.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from lm_eval.api.model import LM, TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from megalm.data.tokenizers.framing import Framing
from megalm.errors import UserError

Window = tuple[list[int], list[int]]  # the ids of a context, and of the continuation that is scored
Answer = tuple[float, bool]  # a log-probability, and whether greedy decoding gives that text


class RequestTokenizer(TemplateLM):
    """Tokenizes requests as lm-eval does for an exported model that reads `max_length` tokens."""

    def __init__(self, framing: Framing, max_length: int) -> None:
        super().__init__()
        self._framing = framing
        self._max_length = max_length

    def windows(self, request: Any) -> list[Window]:
        """Return the windows whose log-probabilities add up to the answer to a request."""
        if request.request_type == "loglikelihood":
            return self.loglikelihood([request], disable_tqdm=True)
        (text,) = request.args
        windows = get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self._max_length, context_len=1
        )
        return list(map(make_disjoint_window, windows))

    @property
    def eot_token_id(self) -> int:
        """The token that stands for an empty context: the BOS, or else the EOS."""
        ids = self._framing.special_ids()
        token = ids["eos"] if ids["bos"] is None else ids["bos"]
        if token is None:
            raise UserError(
                "eval.tasks: a task scores text without a context, for which the tokenizer "
                f"{self._framing.tokenizer.name} has neither a start nor an end token."
            )
        return token

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: object
    ) -> list[int]:
        """Return a text's ids, after the BOS of training unless the text spells that out."""
        (ids,) = self._framing.tokenizer.encode([string])
        bos_ids = self._framing.bos_ids
        if add_special_tokens is False or ids[:1] == bos_ids[:1]:
            return ids
        return [*bos_ids, *ids]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: object) -> list[Window]:
        """Return the windows that `loglikelihood` has made, in place of their scores."""
        return [(context, continuation) for _, context, continuation in requests]

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> NoReturn:
        raise NotImplementedError

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> NoReturn:
        raise NotImplementedError


class AnsweredModel(LM):
    """Gives lm-eval the answers that the evaluator has computed, by the `id` of each request."""

    def __init__(self, answers: Mapping[int, Answer]) -> None:
        super().__init__()
        self._answers = answers

    def loglikelihood(self, requests: Sequence[Any]) -> list[Answer]:
        return [self._answers[id(request)] for request in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [log_prob for log_prob, _ in self.loglikelihood(requests)]

    def generate_until(self, requests: Any) -> NoReturn:
        raise NotImplementedError
