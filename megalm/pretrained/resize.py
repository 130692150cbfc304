"""Resizing the embeddings of initial weights for another vocabulary, or for more positions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Self

import torch
from torch import Tensor

from megalm.config import RunConfig, StackConfig
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.vocabulary_match import match_vocabularies
from megalm.errors import UserError
from megalm.family.adapter import POSITION_EMBEDDINGS
from megalm.nn import Model
from megalm.nn.stack import VOCABULARY_KEYS
from megalm.parallel.shards import fill_from_whole, model_shards
from megalm.pretrained.weights import NoTokenizer, Weights

# The checkpoint keys of the tensors with a row for each token.

# A function that makes a run's unsharded tensor from that of its initial weights.
Resizer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ResizedWeights:
    """Initial weights, some of whose tensors are resized while they are loaded."""

    weights: Weights
    resizers: Mapping[str, Resizer]  # by checkpoint key; empty if nothing changes
    notes: list[str]  # for the user: which rows are kept, and which are made

    @property
    def missing_keys(self) -> tuple[str, ...]:
        """The keys of the tensors that `load_into` leaves to be initialized at random."""
        return self.weights.missing_keys

    def load_into(self, model: Model) -> None:
        """Load this rank's shards of the weights.

        Each rank with a shard of a resized tensor makes the whole tensor, one tensor at a time.
        """
        self.weights.load_into(model, is_wanted=lambda key: key not in self.resizers)
        local_keys = {shard.key for shard in model_shards(model)}
        for key in sorted(self.resizers):
            if key in local_keys and key not in self.missing_keys:
                (old,) = self.weights.whole_tensors([key])
                fill_from_whole(model, key, self.resizers[key](old))


def resize_for_run(weights: Weights, config: RunConfig, tokenizer: Tokenizer) -> ResizedWeights:
    """Return the weights with a resizer for each tensor whose rows the run changes.

    The weights must have passed `validate.check_same_model`. No tensor is read yet. Raise
    `UserError` if the vocabulary's size changes and the weights have no tokenizer.
    """
    old = weights.config.model
    new = config.model
    resizers: dict[str, Resizer] = {}
    notes = []
    if isinstance(old, StackConfig) and isinstance(new, StackConfig):
        mapping = VocabularyMapping.between(weights, config, tokenizer)
        if mapping is not None:
            resizers |= dict.fromkeys(VOCABULARY_KEYS, mapping.rows)
            notes.append(mapping.describe())
        old_rows = old.max_positions or 0
        new_rows = new.max_positions or 0
        if new.positions == "learned" and new_rows > old_rows:
            resizers[POSITION_EMBEDDINGS] = partial(
                extend_positions, rows=new_rows, causal=new.causal
            )
            added_rows = new_rows - old_rows
            notes.append(f"Positions: {old_rows:,} rows are kept, and {added_rows:,} are made.")
    return ResizedWeights(weights, resizers, notes)


def with_vocabulary_size(config: RunConfig, weights: Weights, tokenizer: Tokenizer) -> RunConfig:
    """Return the config with the `model.vocab_size` of the weights, as a default.

    This keeps their spare rows, which are those beyond the tokenizer's ids. It applies to a run
    with `train.init_from`, for as long as the run uses the weights' tokenizer. `weights` are the
    initial ones, or the resume point of such a run.
    """
    old = weights.config.model
    if config.model.vocab_size or not config.train.init_from or old.family != config.model.family:
        return config
    with suppress(NoTokenizer):
        if weights.tokenizer().fingerprint != tokenizer.fingerprint:
            return config
    vocab_size = old.vocabulary if len(tokenizer) <= old.vocabulary else None
    return config.with_changes(model=config.model.with_changes(vocab_size=vocab_size))


@dataclass(frozen=True)
class VocabularyMapping:
    """The rule that makes each row of a new vocabulary's embeddings from the old rows."""

    # For each new row, the old rows whose mean it is. An empty list stands for all old rows.
    sources: Sequence[Sequence[int]]
    kept_rows: int  # how many of the new rows are copies of the same token's old row

    @classmethod
    def between(cls, weights: Weights, config: RunConfig, tokenizer: Tokenizer) -> Self | None:
        """Return the mapping from the weights' vocabulary to the run's; None if they are equal.

        Raise `UserError` if the sizes differ and the weights have no tokenizer to match tokens by.
        """
        old_rows = weights.config.model.vocabulary
        new_rows = config.model.vocabulary
        try:
            old_tokenizer = weights.tokenizer()
        except NoTokenizer as error:
            if new_rows == old_rows:
                return None
            raise UserError(
                f"train.init_from: this run has a vocabulary of {new_rows} and the initial weights "
                f"one of {old_rows}. Only their tokenizer can tell which rows to keep, and {error}"
            ) from None

        if old_tokenizer.pieces == tokenizer.pieces and len(old_tokenizer) <= old_rows:
            # Only the number of spare rows can differ.
            if new_rows == old_rows:
                return None
            kept_rows = min(old_rows, new_rows)
            return cls([[row] if row < kept_rows else [] for row in range(new_rows)], kept_rows)

        matched = match_vocabularies(old_tokenizer, tokenizer, old_rows)
        spare_rows = [()] * (new_rows - len(tokenizer))
        return cls([*matched.old_ids, *spare_rows], matched.shared_count)

    def rows(self, old: Tensor) -> Tensor:
        """Return the new tensor, [new rows, ...] in fp32, for the old one, [old rows, ...]."""
        table = old.float().reshape(len(old), -1)
        ids = torch.tensor(list(chain.from_iterable(self.sources)), dtype=torch.long)
        offsets = torch.tensor([0, *accumulate(map(len, self.sources))])
        means = torch.nn.functional.embedding_bag(ids, table, offsets[:-1], mode="mean")
        # The mean of all rows gives the mean logit, and so takes little probability from others.
        has_no_source = offsets.diff() == 0
        means[has_no_source] = table.mean(dim=0)
        return means.view(-1, *old.shape[1:])

    def describe(self) -> str:
        """Return a note for the user that counts the rows of each kind."""
        without_source = sum(1 for source_rows in self.sources if not source_rows)
        from_pieces = len(self.sources) - self.kept_rows - without_source
        note = (
            f"Vocabulary: {self.kept_rows:,} tokens keep their embeddings, and {from_pieces:,} new "
            "ones get the mean of their old pieces."
        )
        if without_source:
            note += f" {without_source:,} more have no old pieces, and get the mean of all tokens."
        return note


def extend_positions(trained: Tensor, rows: int, causal: bool) -> Tensor:
    """Extend learned position embeddings from [trained rows, hidden] to [rows, hidden].

    A decoder's table is repeated, and an encoder's is extrapolated. `benchmarks/positions.py`
    compares these methods with others.
    """
    count = rows - len(trained)
    added = repeat_positions(trained, count) if causal else _extrapolate_positions(trained, count)
    return torch.cat([trained.float(), added.float()])


def repeat_positions(trained: Tensor, count: int) -> Tensor:
    """Return `count` rows that repeat the table from its first row."""
    return trained[torch.arange(count) % len(trained)]


def _extrapolate_positions(trained: Tensor, count: int) -> Tensor:
    """Return `count` rows that continue an encoder's table.

    Its columns are mostly waves, so one rotation of the principal components leads from each row
    to the next. Applying that rotation further tells neighbours apart, and repeats no row.
    """
    # The rows at both ends also stand for the class and separator tokens, so they are not fitted.
    length = len(trained)
    skipped_first = length // 16
    skipped_last = length // 32
    inner = trained[skipped_first : length - skipped_last].double()
    mean = inner.mean(dim=0)
    scores, singular_values, directions = torch.linalg.svd(inner - mean, full_matrices=False)
    # With all components, the rotation would be a cycle through the trained rows. So at most
    # three quarters of them are kept, and no more than five for every eight rows.
    rank = min(5 * length // 8, 3 * len(singular_values) // 4)
    scores = scores[:, :rank]  # [inner rows, rank]

    # Orthogonal Procrustes gives the rotation that best takes each row to the next.
    left, _, right = torch.linalg.svd(scores[:-1].T @ scores[1:])
    rotation = left @ right
    continued = [scores[-1]]
    for _ in range(skipped_last + count):
        continued.append(continued[-1] @ rotation)
    new_scores = torch.stack(continued[-count:])  # [count, rank]
    return (new_scores * singular_values[:rank]) @ directions[:rank] + mean
