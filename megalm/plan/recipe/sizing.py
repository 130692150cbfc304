"""Choosing the model's size and the run's tokens, for so many FLOPs and so much data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megalm.config import Layout, RunConfig
from megalm.errors import UserError
from megalm.family.flops import matrix_flops
from megalm.family.spec import get_spec
from megalm.plan.recipe import continued, rules
from megalm.plan.recipe.architectures import ARCHITECTURES, ENTROPY_MODEL
from megalm.plan.recipe.choices import Choices
from megalm.plan.recipe.corpus import CorpusSize
from megalm.plan.source_sizes import SampleEstimate, pack_conversations, training_share
from megalm.plan.work import SampleWork

_SPECIAL_TOKENS_IN_A_SAMPLE = 2
_MIN_SEQ_LENGTH = 64


@dataclass(frozen=True)
class Problem:
    """The inputs of a plan besides its budget: the kind of model, the pins and the data's size."""

    kind: str  # a key of `ARCHITECTURES`
    choices: Choices  # the user's pins, and the keys that name files
    corpus: CorpusSize
    is_molecules: bool
    tokenizer_size: int | None  # None while the vocabulary is still to be chosen
    patch_size: float | None = None  # a BLT's mean bytes in a patch, if that could be measured
    start: continued.Start | None = None  # None for a run from random weights


@dataclass(frozen=True)
class Candidate:
    """A model of one size. Its "tokens" are those of `train.tokens`, so for a BLT bytes."""

    choices: Choices  # with the `model` and `data` keys
    config: RunConfig
    sample_length: int  # a typical sample's, in the unit of `data.seq_length`
    token_flops: float  # of training on one token, on average over the run
    has_final_masking: bool  # whether a last phase lowers the masking rate
    # The run's tokens for one pass over its new training data, with any replay beside them. A
    # repeated document counts once.
    epoch_tokens: float
    pinned_tokens: float | None  # of the run, if the user's pins decide them
    start: continued.Start | None

    @property
    def sample_tokens(self) -> int:
        return self.config.model.typical_sample_tokens(self.sample_length)

    @property
    def scored_share(self) -> float:
        return getattr(get_spec(self.config.model), "scored_share", 1)

    @property
    def tokens_per_position(self) -> float:
        """The bytes in a BLT's patch, and 1 for the other families."""
        return self.sample_tokens / self.sample_length

    @property
    def ideal_tokens(self) -> float:
        """The tokens of fresh data at which this size makes the best use of its FLOPs."""
        weights = self.token_flops * self.tokens_per_position / matrix_flops(1, tokens=1)
        positions = rules.SCORED_TOKENS_PER_WEIGHT * weights / self.scored_share
        return positions * self.tokens_per_position

    def scored_epochs(self, tokens: float) -> float:
        """Return how often a run of so many tokens predicts each token of the data."""
        return self.scored_share * tokens / self.epoch_tokens


class Size(NamedTuple):
    """A model, and the tokens to train it on."""

    model: Candidate
    tokens: float
    is_data_limited: bool

    @property
    def flops(self) -> float:
        return self.tokens * self.model.token_flops


def iter_candidates(problem: Problem) -> Iterator[Candidate]:
    """Yield a model of each width that the user's pins allow, from the smallest.

    Raise `UserError` if they allow none.
    """
    errors = []
    widths = _widths(problem)
    for width in widths:
        try:
            yield _candidate(problem, width)
        except UserError as error:  # pinned heads, say, divide only some widths
            errors.append(error)
    if len(errors) == len(widths):
        raise errors[-1]


def _widths(problem: Problem) -> list[int]:
    """Return the inherited or the pinned width, or else all that suit this kind of model."""
    if problem.start:
        return [problem.choices.inherited["model.hidden_size"]]
    pinned_width = problem.choices.pinned_number("model.hidden_size")
    if pinned_width:
        return [pinned_width]
    max_width = rules.WIDTHS[-1]
    if problem.kind == ENTROPY_MODEL:
        max_width = rules.MAX_ENTROPY_WIDTH
    elif problem.is_molecules:
        max_width = rules.MAX_MOLECULE_WIDTH
    return [width for width in rules.WIDTHS if width <= max_width]


def choose_size(candidates: list[Candidate], flops: float) -> Size:
    """Return the best model and length for at most `flops`.

    Raise `UserError` if a length that the user has pinned takes more.
    """
    if candidates[0].pinned_tokens is None:
        model = min(candidates, key=lambda c: _distance(c.ideal_tokens * c.token_flops, flops))
        tokens = flops / model.token_flops
        if tokens <= _most_tokens(model):
            return Size(model, tokens, is_data_limited=False)

    # The length is given, by the data or by the user, and the model is chosen to suit it.
    sizes = [Size(model, _most_tokens(model), is_data_limited=True) for model in candidates]
    affordable = [size for size in sizes if size.flops <= flops]
    if not affordable:
        raise UserError(
            f"A run of {sizes[0].tokens:.3g} tokens takes {sizes[0].flops:.3g} FLOPs or more, and "
            f"the budget is {flops:.3g}. Pin a shorter run or a smaller model."
        )
    return min(affordable, key=lambda s: _distance(s.model.ideal_tokens, _fresh_tokens(s)))


def _candidate(problem: Problem, width: int) -> Candidate:
    """Return the model of this width. Raise `UserError` if the user's pins do not allow it."""
    choices = problem.choices.copy()
    start = problem.start
    if not start:
        ARCHITECTURES[problem.kind](choices, width, problem.is_molecules)
    if not choices.has_chosen("data.split"):
        _choose_split(choices, problem.corpus)
    _choose_seq_length(choices, problem, width)

    tokenizer_size = problem.tokenizer_size
    if tokenizer_size is None:
        model = choices.config(tokenizer_size=1).model
        by_law = rules.vocabulary(model.layers * model.layer_matrix_weights, width)
        tokenizer_size = choices.pinned_number("model.vocab_size") or by_law
    config = choices.config(tokenizer_size)
    _check_pinned_layout(config)
    _check_pinned_phases(config)
    if problem.patch_size:
        config = config.with_changes(model=config.model.with_patch_size(problem.patch_size))

    spec = get_spec(config.model)
    lengths = problem.corpus.lengths + spec.tokens_added_per_document()
    samples, mean_length = estimate_samples(config, problem.corpus)
    sample_length = round(mean_length)
    sample_tokens = config.model.typical_sample_tokens(sample_length)
    epoch_tokens = training_share(config) * samples * sample_tokens
    if start:
        epoch_tokens /= 1 - start.replay_share
    # An epoch of `train.epochs` reads every copy.
    pinned_tokens = _pinned_tokens(
        choices, sample_tokens, epoch_tokens * problem.corpus.copy_factor
    )

    rules_out_phase = any(map(choices.pins_any, ("phases", "model.masking.rate", "train.epochs")))
    is_new_text_encoder = problem.kind == "bert" and not problem.is_molecules and not start
    has_final_masking = is_new_text_encoder and not rules_out_phase
    token_flops = _token_flops(config, lengths, has_final_masking)
    if continued.has_embedding_stage(choices, start):
        frozen_flops = _token_flops(config.with_train(only="embeddings"), lengths, False)
        token_flops -= rules.EMBEDDING_STAGE_SHARE * (token_flops - frozen_flops)
    return Candidate(
        choices=choices,
        config=config,
        sample_length=sample_length,
        token_flops=token_flops,
        has_final_masking=has_final_masking,
        epoch_tokens=epoch_tokens,
        pinned_tokens=pinned_tokens,
        start=start,
    )


def estimate_samples(config: RunConfig, corpus: CorpusSize) -> SampleEstimate:
    """Return the number and the mean length of the whole corpus's training samples."""
    spec = get_spec(config.model)
    seq_length = config.data.seq_length
    # A conversation is not cut to fill a sample, so such samples are shorter, and there are more.
    stays_whole = corpus.is_conversation & config.model.has_full_sequences
    parts = []
    if stays_whole.any():
        parts.append(pack_conversations(corpus.lengths[stays_whole], seq_length))
    if not stays_whole.all():
        lengths = corpus.lengths[~stays_whole] + spec.tokens_added_per_document()
        count = spec.estimate_sample_count(lengths, seq_length)
        parts.append(SampleEstimate(count, spec.mean_sample_length(lengths, seq_length)))
    samples = sum(part.samples for part in parts)
    positions = sum(part.samples * part.mean_length for part in parts)
    share_sampled = corpus.lengths.sum() / corpus.tokens
    return SampleEstimate(samples / share_sampled, positions / samples)


def _check_pinned_layout(config: RunConfig) -> None:
    """Raise `UserError` if the model does not divide among the ranks of the pinned layout."""
    parallel = config.parallel
    ranks = parallel.tensor * parallel.pipeline * parallel.context * parallel.expert
    if ranks > 1:  # the batch is chosen later, so any that divides stands in for it
        config = config.with_train(
            global_batch_size=ranks, micro_batch_size=1, rampup_batch_size=None
        )
        Layout.from_config(config, ranks)


def _check_pinned_phases(config: RunConfig) -> None:
    """Raise `UserError` for a phase that changes a step's shape, and so its FLOPs and memory."""
    for phase in config.phases:
        if phase.data.seq_length or phase.train.global_batch_size or phase.train.micro_batch_size:
            raise UserError(
                "megalm plan takes no phase that changes data.seq_length or a batch size. Add it "
                "to the written config, and see its cost and layout with megalm check --suggest."
            )


def _token_flops(config: RunConfig, lengths: np.ndarray, has_final_masking: bool) -> float:
    """Return a token's mean FLOPs in a run over documents of these lengths."""
    model = config.model
    if has_final_masking and model.masking_rate:
        fall = model.masking_rate - rules.FINAL_MASKING_RATE
        model = model.with_masking_rate(model.masking_rate - rules.FINAL_MASKING_SHARE * fall)

    # Where attention stays within a document, a token's cost depends on its document's length.
    seq_length = config.data.seq_length
    segment_length = seq_length
    has_short_samples = get_spec(model).mean_sample_length(lengths, seq_length) < seq_length
    if has_short_samples or getattr(model, "isolate_documents", False):
        positions = lengths * seq_length / model.typical_sample_tokens(seq_length)
        segment_length = math.ceil(np.average(positions.clip(max=seq_length), weights=lengths))
    config = config.with_changes(model=model).with_seq_length(segment_length)
    return SampleWork.from_config(config).flops / model.typical_sample_tokens(segment_length)


def _choose_split(choices: Choices, corpus: CorpusSize) -> None:
    """Hold out a share of the documents, in parts of 100,000."""
    whole = 100_000
    held_out = math.ceil(whole * rules.held_out_share(corpus.tokens, corpus.documents))
    split = f"{whole - 2 * held_out},{held_out},{held_out}"
    tokens = corpus.tokens * held_out / whole
    choices.choose("data.split", split, f"about {tokens:,.0f} tokens each to validate and to test")
    choices.choose("data.split_order", "random")


def _choose_seq_length(choices: Choices, problem: Problem, width: int) -> None:
    longest = np.quantile(problem.corpus.lengths, 0.999) + _SPECIAL_TOKENS_IN_A_SAMPLE
    fitting_length = max(2 ** math.ceil(math.log2(longest)), _MIN_SEQ_LENGTH)
    if problem.start:
        fitting = fitting_length if problem.kind == "bert" else None
        continued.choose_seq_length(choices, problem.start, problem.corpus, fitting)
        return
    length = rules.seq_length(width)
    reason = "about twice the width"
    if problem.is_molecules and problem.kind != "blt":
        length = fitting_length
        reason = "nearly every molecule fits"
    elif problem.kind == "bert" and fitting_length < length:
        # A sample is of one document, but its micro-batch must fit the memory at full length.
        length = fitting_length
        reason = "nearly every document fits"
    max_positions = choices.pinned_number("model.max_positions")
    if max_positions and max_positions < length:
        length = max_positions
        reason = "your model.max_positions"
    choices.choose("data.seq_length", length, reason)


def _most_tokens(model: Candidate) -> float:
    """Return the length that the user has pinned, or else the most that the data is worth."""
    epochs = rules.MAX_DECODER_EPOCHS if model.config.model.causal else rules.MAX_ENCODER_EPOCHS
    if model.start:
        epochs = min(epochs, round(rules.MAX_CONTINUED_EPOCHS / model.scored_share))
    return model.pinned_tokens or epochs * model.epoch_tokens


def _pinned_tokens(choices: Choices, sample_tokens: int, epoch_tokens: float) -> float | None:
    """Return the run's tokens if the user's pins decide them. Steps alone decide the batch."""
    pinned = choices.pinned_number
    if pinned("train.tokens"):
        return pinned("train.tokens")
    if pinned("train.epochs"):
        return pinned("train.epochs") * epoch_tokens
    if pinned("train.steps") and pinned("train.global_batch_size"):
        return pinned("train.steps") * pinned("train.global_batch_size") * sample_tokens
    return None


def _fresh_tokens(size: Size) -> float:
    """Return how many tokens of fresh data the run's tokens are worth."""
    epochs = size.model.scored_epochs(size.tokens)
    return size.tokens * rules.fresh_epochs(epochs) / epochs


def _distance(a: float, b: float) -> float:
    return abs(math.log(a / b))
