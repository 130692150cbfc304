"""Fitting a planned run into its budget: its size, its GPUs, its layout and its schedule."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from megalm.config import Layout, RunConfig
from megalm.config.parse import parse_overrides
from megalm.config.training import RUN_LENGTHS
from megalm.errors import UserError
from megalm.plan.auto_fsdp import choose_fsdp
from megalm.plan.length import SECONDS_PER_HOUR
from megalm.plan.micro_batch import (
    fits_in_memory,
    memory_of_largest_phase,
    with_largest_micro_batch,
)
from megalm.plan.parameters import parameter_count
from megalm.plan.recipe import continued, rules
from megalm.plan.recipe.batch_and_optimizer import (
    MIN_STEPS,
    best_batch_positions,
    choose_batch_and_optimizer,
)
from megalm.plan.recipe.choices import Choices, pinned_settings
from megalm.plan.recipe.rules import two_digits
from megalm.plan.recipe.sizing import Candidate, Problem, Size, choose_size, iter_candidates
from megalm.plan.search import suggest_layouts
from megalm.plan.speed import Cluster, run_cost

_MIN_USED_SHARE = 0.95
_FIRST_MFU = 0.4  # from which the search for a size and its speed begins
_MAX_SIZING_ROUNDS = 4
# A run's estimated speed may be a third too high, which makes it take so many times as long.
_SLOWEST_TIME_FACTOR = 1.5
_MIN_WARMUP_HOURS = 2 / 60  # under a schedule by the clock, as the first steps are slow
_MAX_WARMUP_SHARE = 0.1
_MIN_16_BIT_WIDTH = 256
_EVALUATIONS = 10
_MIN_STEPS_BETWEEN_SAVES = 10


class Allocation(NamedTuple):
    """Some GPUs for some hours of training."""

    cluster: Cluster
    gpu_gib: float
    hours: float


class _DoesNotFitError(UserError):
    """The model of this width fits the GPUs in no layout that the user's pins allow."""

    def __init__(self, message: str, width: int) -> None:
        super().__init__(message)
        self.width = width


@dataclass(frozen=True)
class Plan:
    """A planned run. `choices` makes its config file."""

    choices: Choices
    size: Size
    flops_budget: float  # for an allocation, what all its GPUs would do at the run's speed
    cluster: Cluster | None = None  # the GPUs that the run uses, which may be fewer than it may
    hours: float | None = None  # that it is expected to train for
    is_memory_limited: bool = False  # whether a larger model was passed over, as it did not fit

    @property
    def config(self) -> RunConfig:
        return self.choices.config(self.size.model.config.model.vocabulary)

    @property
    def parameters(self) -> int:
        return parameter_count(self.size.model.config.model)

    @property
    def limit(self) -> str:
        """The run's limit: "data" if it leaves over 5% of its budget unused, or else "compute"."""
        has_spare_budget = self.size.flops < _MIN_USED_SHARE * self.flops_budget
        return "data" if self.size.is_data_limited and has_spare_budget else "compute"

    @property
    def has_pinned_length(self) -> bool:
        return any(self.choices.pins_any(f"train.{key}") for key in RUN_LENGTHS)

    @property
    def has_pinned_layout(self) -> bool:
        return any(map(self.choices.pins_any, ("parallel.", "train.micro_batch_size")))

    @property
    def may_outlast(self) -> bool:
        """Whether a pinned length would not end within the allocation on slow GPUs."""
        slowest_flops = self.flops_budget / _SLOWEST_TIME_FACTOR
        return bool(self.hours) and self.has_pinned_length and self.size.flops > slowest_flops

    @property
    def epochs(self) -> float:
        """The passes over the data, in which a repeated document counts once."""
        return self.size.tokens / self.size.model.epoch_tokens

    def resized(self, size: Size) -> Self:
        """Return the plan with another length of the same model's run, at the same speed."""
        hours = self.hours and self.hours * size.tokens / self.size.tokens
        return replace(self, size=size, hours=hours)


def plan_for_flops(problem: Problem, flops: float) -> Plan:
    """Plan a run of `flops`, or of fewer if the data is the limit, for any devices."""
    size = choose_size(list(iter_candidates(problem)), flops)
    choices = choose_batch_and_optimizer(size, gpus=1)
    if size.model.config.model.hidden_size < _MIN_16_BIT_WIDTH:
        choices.choose("train.precision", "fp32", "a CPU can train so small a model")
    choices.choose("train.micro_batch_size", "auto", "the largest that fits the devices")
    choices.choose("parallel.fsdp", "auto", "shards the weights if they do not fit")
    return _complete(Plan(choices, size, flops))


def plan_for_allocation(problem: Problem, allocation: Allocation) -> Plan:
    """Plan the run that an allocation buys, on fewer of its GPUs if the data is the limit.

    If the best model does not fit the GPUs, the plan takes a smaller one.
    """
    candidates = list(iter_candidates(problem))
    errors: list[_DoesNotFitError] = []
    while candidates:
        try:
            return replace(_plan_among(candidates, allocation), is_memory_limited=bool(errors))
        except _DoesNotFitError as error:
            errors.append(error)
            candidates = [c for c in candidates if c.config.model.hidden_size < error.width]
    raise errors[-1]


def _plan_among(candidates: list[Candidate], allocation: Allocation) -> Plan:
    """Plan the run of the candidate that suits an allocation best.

    The size follows from the FLOPs, and those from the speed at that size. So this repeats until
    the size settles.
    """
    cluster = allocation.cluster
    seconds = SECONDS_PER_HOUR * allocation.hours
    flops = _FIRST_MFU * 1e12 * cluster.tflops * cluster.gpus * seconds
    size = choose_size(candidates, flops)
    for _ in range(_MAX_SIZING_ROUNDS):
        flops = _flops_at_speed_of(_plan_on_cluster(size, allocation), allocation)
        settled = choose_size(candidates, flops)
        if settled.model is size.model:
            break
        size = settled
    else:
        flops = _flops_at_speed_of(_plan_on_cluster(size, allocation), allocation)

    # The last estimate of the speed gives this model's length.
    size = choose_size([size.model], flops)
    plan = _plan_on_cluster(size, allocation)
    if size.is_data_limited:
        plan = _on_fewest_gpus(plan, allocation)
    else:
        # This length may have another batch, and so another speed.
        flops = _flops_at_speed_of(plan, allocation)
        plan = plan.resized(choose_size([size.model], flops))
    return _complete(replace(plan, flops_budget=flops), allocation.hours)


def _flops_at_speed_of(plan: Plan, allocation: Allocation) -> float:
    """Return the FLOPs that the allocation's hours give at the plan's speed."""
    assert plan.hours
    return plan.size.flops * allocation.hours / plan.hours


def _on_fewest_gpus(plan: Plan, allocation: Allocation) -> Plan:
    """Return the plan on only as many GPUs as its best batch keeps busy, if time allows that."""
    size = plan.size
    if size.model.choices.pins_any("parallel."):
        return plan
    busy_gpus = best_batch_positions(size) / rules.MIN_TOKENS_PER_GPU
    gpus = rules.nearest_power_of_two(busy_gpus)
    while gpus < allocation.cluster.gpus:
        cluster = replace(allocation.cluster, gpus=gpus)
        with suppress(UserError):  # the model or a pinned batch may not suit so few
            on_fewer = _plan_on_cluster(size, allocation._replace(cluster=cluster))
            if on_fewer.hours and _SLOWEST_TIME_FACTOR * on_fewer.hours <= allocation.hours:
                return on_fewer
        gpus *= 2
    return plan


def _plan_on_cluster(size: Size, allocation: Allocation) -> Plan:
    """Return the plan of this size in its fastest layout, with the hours that it would take."""
    cluster = allocation.cluster
    choices = choose_batch_and_optimizer(size, cluster.gpus)
    choices.choose("train.precision", "bf16")
    plan = Plan(choices, size, size.flops, cluster)
    if plan.has_pinned_layout:
        choices.choose("train.micro_batch_size", "auto", "the largest that fits")
        choices.choose("parallel.fsdp", "auto", "shards the weights if they do not fit")
    else:
        pins_recompute = choices.pins_any("train.recompute")
        suggestions = suggest_layouts(
            plan.config, cluster, allocation.gpu_gib, max_count=1, keeps_recompute=pins_recompute
        )
        if not suggestions:
            raise _does_not_fit(plan, allocation)
        reason = f"the fastest layout that fits {cluster.gpus} x {allocation.gpu_gib:g} GiB"
        for key, value in pinned_settings(parse_overrides(suggestions[0].overrides)).items():
            choices.choose(key, value, reason)
            reason = ""
        choices.choose(
            "train.fit_micro_batch", True, "so that it runs on other numbers of GPUs too"
        )

    config = plan.config
    layout = Layout.from_config(config, cluster.gpus)
    if config.parallel.fsdp == "auto":
        config, layout, _ = choose_fsdp(config, layout, allocation.gpu_gib)
    config = with_largest_micro_batch(config, layout, allocation.gpu_gib)
    layout = Layout.from_config(config, cluster.gpus)
    if not fits_in_memory(memory_of_largest_phase(config, layout), allocation.gpu_gib):
        raise _does_not_fit(plan, allocation)
    cost = run_cost(config.with_seq_length(size.model.sample_length), layout, cluster)
    seconds = size.tokens * cost.seconds / cost.tokens
    return replace(plan, hours=seconds / SECONDS_PER_HOUR)


def _does_not_fit(plan: Plan, allocation: Allocation) -> _DoesNotFitError:
    config = plan.config
    message = (
        f"No layout fits a model of {plan.parameters:,} parameters, with a batch of "
        f"{config.train.global_batch_size} x {config.data.seq_length}, on "
        f"{allocation.cluster.gpus} GPU(s) of {allocation.gpu_gib:g} GiB. Check --gpu-memory and "
        "your pins of the model, the batch, the layout and train.recompute."
    )
    return _DoesNotFitError(message, config.model.hidden_size)


def _complete(plan: Plan, most_hours: float | None = None) -> Plan:
    """Add the run's length, its schedule and how often it is evaluated and saved."""
    plan = _with_pinned_steps(plan)
    choices = plan.choices
    size = plan.size
    steps = size.tokens / (plan.config.train.global_batch_size * size.model.sample_tokens)
    has_pinned_length = plan.has_pinned_length
    if steps < MIN_STEPS / 2 and not has_pinned_length:
        cause = "data" if size.is_data_limited else "budget"
        raise UserError(
            f"The {cause} is too small: it gives a run of {steps:.0f} step(s), and a plan needs "
            f"{MIN_STEPS // 2}. Give about {MIN_STEPS / steps:,.0f} times as much, or pin "
            "train.steps."
        )

    warmup_share = rules.WARMUP_STEPS / steps
    if size.model.start:
        warmup_share = max(warmup_share, rules.CONTINUED_WARMUP_SHARE)
    hours = plan.hours
    may_run_out = hours and most_hours and _SLOWEST_TIME_FACTOR * hours > most_hours
    if hours and most_hours and may_run_out and not has_pinned_length:
        hours = float(f"{min(hours, most_hours) if size.is_data_limited else most_hours:.4g}")
        choices.choose("train.hours", hours, f"about {size.tokens:.3g} tokens")
        choices.choose("schedule.hours", hours, "the decay ends as the time does, at any speed")
        warmup_share = max(warmup_share, _MIN_WARMUP_HOURS / hours)
        if "schedule.warmup_steps" in choices.pinned:  # the clock counts no steps
            share = min(two_digits(choices.pinned["schedule.warmup_steps"] / steps), 1)
            choices.choose("schedule.warmup_share", share, "your schedule.warmup_steps")
    elif not has_pinned_length:
        reason = f"{plan.epochs:.2g} epochs, and about {steps:,.0f} steps"
        choices.choose("train.tokens", round(size.tokens), reason)

    if choices.choose("schedule.kind", "wsd", "stable, then linearly down to 0") == "wsd":
        choices.choose("schedule.decay_share", rules.DECAY_SHARE)
    if not choices.pins_any("schedule.final_lr"):
        choices.choose("schedule.final_ratio", 0.0)
    if not choices.pins_any("schedule.warmup_s"):
        share = two_digits(min(warmup_share, _MAX_WARMUP_SHARE))
        choices.choose("schedule.warmup_share", share, f"about {share * steps:,.0f} step(s)")
    if size.model.has_final_masking:
        _choose_final_masking(choices, size)
    if continued.has_embedding_stage(choices, size.model.start):
        continued.choose_embedding_stage(choices, size.tokens)

    every = max(int(two_digits(steps / _EVALUATIONS)), 1)
    choices.choose("eval.every", every, "a tenth of the run")
    choices.choose("checkpoint.every", every * math.ceil(_MIN_STEPS_BETWEEN_SAVES / every))
    choices.choose("checkpoint.every_minutes", 30)
    return plan


def _with_pinned_steps(plan: Plan) -> Plan:
    """Return the plan with the tokens that pinned steps give, as a batch is whole samples.

    Raise `UserError` if those steps take more than the budget.
    """
    size = plan.size
    steps = plan.choices.pinned_number("train.steps")
    if not steps or size.model.pinned_tokens:
        return plan
    step_tokens = plan.config.train.global_batch_size * size.model.sample_tokens
    most_steps = plan.flops_budget / (step_tokens * size.model.token_flops)
    if _MIN_USED_SHARE * steps > most_steps:
        raise UserError(
            f"train.steps: the budget buys only {most_steps:,.0f} steps of {step_tokens:,} tokens. "
            "Pin fewer steps or a shorter data.seq_length."
        )
    return plan.resized(size._replace(tokens=steps * step_tokens))


def _choose_final_masking(choices: Choices, size: Size) -> None:
    """Add a last phase with a lower masking rate."""
    phase = {
        "from_tokens": round((1 - rules.FINAL_MASKING_SHARE) * size.tokens),
        "model": {"masking": {"rate": rules.FINAL_MASKING_RATE}},
    }
    choices.choose("phases", [phase], "less masking towards the end")
