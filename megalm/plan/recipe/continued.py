"""The choices of a run that continues a trained model: its blend, its optimizer and its stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megalm.plan.recipe import rules
from megalm.plan.recipe.choices import Choices
from megalm.plan.recipe.corpus import CorpusSize

_MIN_SEQ_LENGTH = 128
_BLEND_PARTS = 1000
_MAX_REPLAY_EPOCHS = 2  # in one epoch of the new data


@dataclass(frozen=True)
class Start:
    """The model that `train.init_from` names, as far as a plan depends on it."""

    positions: int | None  # the longest sequence that it takes, if it has such a limit
    has_new_tokenizer: bool
    replay_share: float = 0.0  # of the run's samples, how many are like its own training data


def affordable_replay_share(new_samples: float, replay_samples: float) -> float:
    """Return the rule's replay share, or a lower one if there is little text to replay.

    That text is then read at most twice for each epoch of the new data.
    """
    most_samples = _MAX_REPLAY_EPOCHS * replay_samples
    return min(rules.REPLAY_SHARE, most_samples / (most_samples + new_samples))


def choose_blend(
    choices: Choices, new: Mapping[str, float], replay: Mapping[str, float], replay_share: float
) -> None:
    """Blend the new sources and the replayed ones, each given with its number of samples."""
    blend: list[Any] = []
    for sources, share in ((new, 1 - replay_share), (replay, replay_share)):
        for name, samples in sources.items():
            weight = _BLEND_PARTS * share * samples / sum(sources.values())
            blend += [float(f"{weight:.3g}"), name]
    choices.choose(
        "data.blend", blend, f"{replay_share:.0%} replay, so that the model forgets less"
    )


def choose_seq_length(
    choices: Choices, start: Start, corpus: CorpusSize, fitting: int | None
) -> None:
    """Set the length: the model's own, unless that is long or a step's tokens are fewer.

    `fitting` is a length that nearly every document fits, for a model whose samples are documents.
    """
    step_tokens = rules.nearest_power_of_two(rules.batch_tokens(corpus.tokens))
    lengths = {
        "all of the model's positions": start.positions,
        "longer ones cost more than they teach": rules.MAX_CONTINUED_LENGTH,
        "a small corpus needs small steps": max(step_tokens // 2, _MIN_SEQ_LENGTH),
        "nearly every document fits": fitting,
    }
    length, reason = min((length, reason) for reason, length in lengths.items() if length)
    choices.choose("data.seq_length", length, reason)


def has_embedding_stage(choices: Choices, start: Start | None) -> bool:
    """Return whether the plan trains the embeddings first, as the rows of new tokens need."""
    is_decided = any(map(choices.pins_any, ("phases", "train.only", "train.epochs")))
    return start is not None and start.has_new_tokenizer and not is_decided


def choose_embedding_stage(choices: Choices, tokens: float) -> None:
    """Freeze all but the embeddings for the first part of a run of so many tokens."""
    choices.choose("train.only", "embeddings", "the new tokens' embeddings are trained first")
    phase = {"from_tokens": round(rules.EMBEDDING_STAGE_SHARE * tokens), "train": {"only": None}}
    choices.choose("phases", [phase], "then the whole model is trained")


def choose_optimizer(choices: Choices, start: Start, width: int) -> None:
    """Set the optimizer and its rates, for a model of this width."""
    choices.choose("optimizer.name", "adamw", "as most published models were trained with")
    reason = "0.2 / the width, and at most 0.0006"
    lr = choices.choose_number("optimizer.lr", rules.continued_lr(width), reason)
    if start.has_new_tokenizer:
        factor = rules.NEW_EMBEDDING_LR_FACTOR
        reason = f"{factor:g} x lr, as the new embeddings are untrained"
        choices.choose("optimizer.embedding_lr", rules.two_digits(factor * lr), reason)
    choices.choose("optimizer.decay_embeddings", False, "so that unseen tokens' rows do not shrink")
