"""Scoring a model on the tasks' requests, through the evaluator."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from megalm.config import RunConfig
from megalm.data.cache import Cache
from megalm.errors import UserError, summarize_error
from megalm.evaluation.evaluator import Evaluator
from megalm.evaluation.tasks.suite import TaskScores, TaskSuite
from megalm.family.base import Family, TextSampler
from megalm.family.spec import get_spec
from megalm.nn import NO_TARGET
from megalm.runtime.coordinator import Coordinator

log = logging.getLogger(__name__)


class _Piece(NamedTuple):
    """A sample, whose log-probability is a part of the answer to a request."""

    request: int
    sample: Any


def load_suite(config: RunConfig, coordinator: Coordinator) -> TaskSuite | None:
    """Load the config's tasks on rank 0, and return None on the others. Collective."""
    suite = None

    def load() -> None:
        nonlocal suite
        suite = TaskSuite(config.eval, Cache(config.cache_dir))

    coordinator.run_on_rank0(load)
    return suite


class TaskScorer:
    """The tasks' requests as samples of one family. Building one is collective.

    `suite` is from `load_suite`. `loaded` is the saved model, if it is not a run's that is scored.
    A request is cut to `trained_positions` tokens, as lm-eval cuts it for the export, or with
    `has_fixed_size` to the run's length. That is for kernels that take one size of micro-batch.
    """

    def __init__(
        self,
        suite: TaskSuite | None,
        family: Family[Any, Any],
        coordinator: Coordinator,
        trained_positions: int,
        *,
        loaded: Any = None,
        has_fixed_size: bool = False,
    ) -> None:
        self._suite = suite
        self._family = family
        self._has_fixed_size = has_fixed_size
        config = family.config
        self._run_length = config.model.max_sample_tokens(config.data.seq_length)
        try:
            sampler = family.text_sampler(loaded)
        except UserError as error:
            raise UserError(f"eval.tasks: {error}") from None
        longest = self._run_length if has_fixed_size else max(trained_positions, self._run_length)
        self._max_length = min(sampler.max_length, longest)
        sampler = sampler._replace(max_length=self._max_length)

        def tokenize() -> list[list[tuple[np.ndarray, int]]]:
            """Return each request's windows, as their tokens and the number that are scored."""
            assert suite
            framing = get_spec(config.model).framing(family.tokenizer)
            return [
                [(np.array(context + scored, np.int32), len(scored)) for context, scored in windows]
                for windows in suite.windows(framing, sampler.max_length)
            ]

        requests = coordinator.run_on_rank0(tokenize)
        self._request_count = len(requests)
        windows = [(number, *window) for number, part in enumerate(requests) for window in part]

        def make_pieces(window: tuple[int, np.ndarray, int]) -> list[_Piece]:
            request, tokens, scored = window
            return [_Piece(request, sample) for sample in _samples(sampler, tokens, scored)]

        # The ranks share this work, as BLT may need its entropy model for each sample.
        pieces_by_window = coordinator.map(make_pieces, windows)
        self._pieces = [piece for pieces in pieces_by_window for piece in pieces]
        _warn_of_cut_windows([tokens for _, tokens, _ in windows], pieces_by_window)

    def short_samples(self) -> list[Any]:
        """Return the samples that fit the family's own length, for a trial of kernels."""
        samples = (piece.sample for piece in self._pieces)
        return [sample for sample in samples if len(sample.ids) <= self._run_length]

    def answer(
        self, evaluator: Evaluator, tick: Callable[[], None] = lambda: None
    ) -> list[tuple[float, bool]]:
        """Return each request's log-probability, and whether it is greedy. Collective.

        `tick` is called for each step of micro-batches.
        """
        log_probs = np.zeros(self._request_count)
        is_greedy = np.ones(self._request_count, bool)
        for length, pieces in self._pieces_by_length().items():
            samples = [piece.sample for piece in pieces]
            scores = evaluator.for_family(self._family_for(length)).score_samples(samples, tick)
            requests = [piece.request for piece in pieces]
            np.add.at(log_probs, requests, scores.log_probs)
            np.logical_and.at(is_greedy, requests, scores.is_greedy)
        return list(zip(log_probs.tolist(), is_greedy.tolist(), strict=True))

    def scores(self, answers: list[tuple[float, bool]]) -> TaskScores:
        """Return the tasks' scores for these answers on rank 0, and none on the other ranks.

        A metric that fails, as a perplexity does when it overflows, is no reason to end a run.
        """
        if self._suite is None:
            return {}
        try:
            return self._suite.scores(answers)
        except Exception as error:
            log.warning("lm-eval could not compute the tasks' scores. %s", summarize_error(error))
            return {}

    def _pieces_by_length(self) -> dict[int, list[_Piece]]:
        """Return the pieces by their length, rounded up to the run's times a power of 2."""
        by_length = defaultdict(list)
        for piece in self._pieces:
            tokens = len(piece.sample.ids)
            length = self._run_length
            while length < tokens:
                length *= 2
            while length // 2 >= tokens and not self._has_fixed_size:
                length //= 2
            by_length[min(length, self._max_length)].append(piece)
        return by_length

    def _family_for(self, length: int) -> Family[Any, Any]:
        """Return the family whose micro-batches of such samples are about as large as the run's."""
        if self._has_fixed_size:
            return self._family
        config = self._family.config
        run_samples = config.train.micro_batch_size
        samples = run_samples * config.data.seq_length // length
        if length > self._run_length:
            config = config.with_seq_length(length).with_train(micro_batch_size=max(samples, 1))
        else:
            config = config.with_train(micro_batch_size=max(samples, run_samples))
        # With `overlap`, a micro-batch would be padded as if all its samples were full.
        parallel = config.parallel.with_changes(overlap=False)
        return self._family.for_phase(config.with_changes(parallel=parallel))


def _samples(sampler: TextSampler[Any], tokens: np.ndarray, scored: int) -> list[Any]:
    """Return the samples that together score the last `scored` tokens, given those before them.

    That is one sample, with as much context as fits, unless the scored tokens are too many for one.
    """
    if not scored:
        return []
    length = min(len(tokens) - 1, sampler.max_length)
    while length >= scored:
        targets = tokens[-length:].copy()
        targets[: length - scored] = NO_TARGET
        sample = sampler.make_sample(tokens[-length - 1 : -1], targets)
        if sample is not None:
            return [sample]
        length -= max((length - scored) // 4, 1)
    if scored == 1:
        raise UserError("eval.tasks: data.seq_length is too short for any sample. Raise it.")
    later = scored // 2
    return _samples(sampler, tokens[:-later], scored - later) + _samples(sampler, tokens, later)


def _warn_of_cut_windows(
    windows: Sequence[np.ndarray], pieces_by_window: Sequence[Sequence[_Piece]]
) -> None:
    """Warn if a window's last sample does not reach back to the window's first token."""
    lengths_after_cut = []
    for tokens, pieces in zip(windows, pieces_by_window, strict=True):
        if pieces and len(pieces[-1].sample.ids) < len(tokens) - 1:
            lengths_after_cut.append(len(pieces[-1].sample.ids))
    if lengths_after_cut:
        log.warning(
            "%s of the tasks' prompts lose their beginning. The model reads up to %s of their "
            "tokens at once.",
            f"{len(lengths_after_cut):,}",
            f"{max(lengths_after_cut):,}",
        )
