"""Choosing a planned run's batch and optimizer, once its model and its tokens are known."""

import math

from megalm.plan.recipe import continued, rules
from megalm.plan.recipe.choices import Choices
from megalm.plan.recipe.rules import two_digits
from megalm.plan.recipe.sizing import Size

_MAX_DECAY_PER_STEP = 0.1  # of a weight. Only a pinned length far from the rules' reaches it.
_BATCH_BITS = 6  # the significant bits of a batch that follows from pinned steps
MIN_STEPS = 50


def choose_batch_and_optimizer(size: Size, gpus: int) -> Choices:
    """Return the model's choices, with those of the batch and the optimizer."""
    choices = size.model.choices.copy()
    batch_size = choices.choose_number("train.global_batch_size", *_batch_size(size, gpus))
    steps = size.tokens / (batch_size * size.model.sample_tokens)
    if size.model.start:
        continued.choose_optimizer(choices, size.model.start, size.model.config.model.hidden_size)
    else:
        _choose_optimizer(choices, size, steps)
    return choices


def best_batch_positions(size: Size) -> float:
    """Return the best batch in tokens, or for a BLT in patches."""
    return rules.batch_tokens(size.tokens / size.model.tokens_per_position)


def _batch_size(size: Size, gpus: int) -> tuple[int, str]:
    """Return the global batch in samples, which divides among the GPUs, and its reason."""
    model = size.model
    multiple = gpus
    if model.choices.pinned.get("train.micro_batch_size", "auto") != "auto":
        multiple *= model.config.train.micro_batch_size
    pinned_steps = model.choices.pinned_number("train.steps")
    if pinned_steps:
        exact_count = size.tokens / pinned_steps / model.sample_tokens / multiple
        count = round(exact_count) if model.pinned_tokens else _round_down(exact_count)
        return multiple * max(count, 1), "the run's tokens over your steps"
    positions = best_batch_positions(size)
    reason = "0.58 x the run's tokens^0.571, by the Step Law"
    if gpus > 1 and positions < gpus * rules.MIN_TOKENS_PER_GPU:
        positions = gpus * rules.MIN_TOKENS_PER_GPU
        reason = "the least that keeps the GPUs busy"
    positions = min(positions, size.tokens / model.tokens_per_position / MIN_STEPS)
    batch_size = multiple * _round_count(positions / model.sample_length / multiple)
    return batch_size, f"about {batch_size * model.sample_tokens:,} tokens: {reason}"


def _round_down(value: float) -> int:
    """Return a whole number at most 3% lower than the value's, with many factors of 2."""
    count = math.floor(value)
    spare_bits = max(count.bit_length() - _BATCH_BITS, 0)
    return count - count % 2**spare_bits


def _round_count(value: float) -> int:
    """Return the nearest of 1, 2, 3, 4, 6, 8, 12, 16..., which have many divisors."""
    power = rules.nearest_power_of_two(value)
    counts = [count for count in (3 * power // 4, power, 3 * power // 2) if count > 0]
    return min(counts, key=lambda count: abs(math.log(count / value)))


def _choose_optimizer(choices: Choices, size: Size, steps: float) -> None:
    """Set the optimizer, its rates and its weight decay."""
    model = size.model.config.model
    name = choices.choose("optimizer.name", "muon", "needs fewer steps than AdamW")
    if name == "muon":
        by_rule = rules.muon_lr(model.hidden_size)
        reason = "nanochat's 0.02, over 0.2 x sqrt(width)"
    else:
        by_rule = rules.adamw_lr(size.flops)
        reason = "0.3118 x FLOPs^-0.125, by DeepSeek's law"
    lr = choices.choose_number("optimizer.lr", two_digits(by_rule), reason)
    if name == "muon" and not getattr(model, "tie_embeddings", True):
        for key, factor in (
            ("optimizer.embedding_lr", rules.EMBEDDING_LR_FACTOR),
            ("optimizer.head_lr", rules.HEAD_LR_FACTOR),
        ):
            choices.choose(key, two_digits(factor * lr), f"{factor:g} x lr, as in modded-nanogpt")

    tokens_per_weight = rules.SCORED_TOKENS_PER_WEIGHT * size.tokens / size.model.ideal_tokens
    epochs = size.model.scored_epochs(size.tokens)
    decay = rules.weight_decay(lr, steps, tokens_per_weight, epochs)
    reason = "by the Power Lines law"
    if lr * decay > _MAX_DECAY_PER_STEP:
        decay = _MAX_DECAY_PER_STEP / lr
        reason = f"a step takes at most {_MAX_DECAY_PER_STEP:.0%} of a weight"
    choices.choose("optimizer.weight_decay", two_digits(decay), reason)
    choices.choose("optimizer.decay_embeddings", False)
    if model.decays_all:
        choices.choose("optimizer.decay_all", False)
