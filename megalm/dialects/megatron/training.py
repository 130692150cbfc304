"""Translates Megatron-LM's flags for the batch, the run's length, the optimizer and its lr.

`flags[name]` gives a flag's value or Megatron-LM's default, and counts the flag as applied; `in`
and `peek` do not count it. `choose` looks the value up in a table. `set` writes megalm's keys into
`flags.translation.native`, and skips a None. `note` adds a remark for the user. `refuse` does not
raise: the refusals are reported together at the end.
"""

import re
from typing import NamedTuple

from megalm.config import RunConfig
from megalm.config.training import TrainConfig
from megalm.dialects.megatron.flags import TrackedFlags
from megalm.limits import MOST_BATCH, MOST_RAMP_SIZES

_DECAY_STYLES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "WSD": "wsd",
    "inverse-square-root": "inverse_power",
}
_WSD_SHAPES = {name: name for name in ("exponential", "linear", "cosine", "minus_sqrt")}
_OPTIMIZERS = {"adam": "adamw", "muon": "muon", "dist_muon": "muon"}
_MUON_TP_MODES = {name: name for name in ("duplicated", "distributed", "auto", "blockwise")}
# Each of these flags exists with the ending `-iters` and with `-samples`.
_LENGTH_FLAGS = ("train", "lr-decay", "lr-warmup", "lr-wsd-decay")
# An entry of `--step-batch-size-schedule`, as in 2.4B:320. It may carry a script's quotes.
_TOKENS_AND_BATCH = re.compile(r"[\"']?(\d+\.?\d*)([KMBT]?):([1-9]\d*)[\"']?")
_MULTIPLIERS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class _BatchSize(NamedTuple):
    """A global batch size, which holds once the run has read `from_sample` samples."""

    from_sample: int
    size: int


# Stands in for batch sizes that were refused, so that other faults can still be found.
_PLACEHOLDER_SIZES = [_BatchSize(from_sample=0, size=1)]


def translate(flags: TrackedFlags, world_size: int, saved_config: RunConfig | None) -> None:
    """Translate the batch sizes, the length, the schedule, the optimizer and the precision.

    `saved_config` is that of the checkpoint whose schedule the flags ask to keep, if any.
    """
    if flags["step-batch-size-schedule"]:
        batch_sizes = _translate_stepped_batch(flags)
    else:
        batch_sizes = _translate_ramped_batch(flags, world_size)
    unit = "iters" if flags["train-iters"] else "samples"
    if flags[f"train-{unit}"]:
        _refuse_other_unit(flags, unit)
        _translate_run_length(flags, batch_sizes)
        _translate_schedule(flags, unit, batch_sizes)
        if saved_config:
            _keep_saved_schedule(flags, saved_config)
    else:
        flags.translation.refusals.append("--train-iters or --train-samples is missing")
    _translate_optimizer(flags)
    _translate_precision(flags)


def _translate_stepped_batch(flags: TrackedFlags) -> list[_BatchSize]:
    """Turn `--step-batch-size-schedule` into phases, and return its batch sizes in order.

    If the flag is malformed, refuse it and return `_PLACEHOLDER_SIZES`.
    """
    name = "step-batch-size-schedule"
    entries = " ".join(flags[name]).replace(",", " ").upper().split()
    batch_sizes = []
    for entry in entries:
        if match := _TOKENS_AND_BATCH.fullmatch(entry):
            tokens = int(float(match[1]) * _MULTIPLIERS[match[2]])
            from_sample = tokens // flags.divisor("seq-length")
            batch_sizes.append(_BatchSize(from_sample, size=int(match[3])))
    batch_sizes.sort()
    thresholds = {batch.from_sample for batch in batch_sizes}
    # An entry that is malformed, or that repeats a threshold, leaves fewer thresholds than entries.
    if 0 not in thresholds or len(thresholds) < len(entries):
        flags.refuse(name, 'expected TOKENS:BATCH from 0 tokens on, as in "0:16 2.4B:320"')
        return _PLACEHOLDER_SIZES
    if flags["rampup-batch-size"]:
        flags.refuse("rampup-batch-size", f"--{name} sets the batch too. Give one of them")
    final_size = batch_sizes[-1].size
    if flags["global-batch-size"] not in (None, final_size):
        flags.refuse("global-batch-size", f"--{name} ends at {final_size}")
    # If one step passes several thresholds, the last of their sizes holds.
    size_from_step = {
        _steps_to_read(batch.from_sample, batch_sizes) + 1: batch.size for batch in batch_sizes[1:]
    }
    phases = [
        {"from_step": step, "train": {"global_batch_size": size}}
        for step, size in size_from_step.items()
    ]
    flags.set({"train.global_batch_size": batch_sizes[0].size, "phases": phases})
    return batch_sizes


def _translate_ramped_batch(flags: TrackedFlags, world_size: int) -> list[_BatchSize]:
    """Translate the global batch size and any `--rampup-batch-size`. Return the sizes in order.

    If the ramp is invalid, refuse it and return `_PLACEHOLDER_SIZES`.
    """
    final_size = flags["global-batch-size"]
    if final_size is None:
        replicas = world_size
        for kind in ("tensor-model", "pipeline-model", "context"):
            replicas //= flags.divisor(f"{kind}-parallel-size")
        final_size = flags["micro-batch-size"] * max(replicas, 1)
        flags.note(f"Assumed: --global-batch-size {final_size}, one micro-batch on each replica")
    flags.set({"train.global_batch_size": final_size})
    ramp = flags["rampup-batch-size"]
    if not ramp:
        return [_BatchSize(from_sample=0, size=final_size or 1)]
    try:
        train = TrainConfig(global_batch_size=final_size, rampup_batch_size=ramp)
    except ValueError:
        why = (
            f"expected the first size, an increment that leads to {final_size}, and the samples. "
            f"The limits are {MOST_RAMP_SIZES:,} sizes and a batch of {MOST_BATCH:,}"
        )
        flags.refuse("rampup-batch-size", why)
        return _PLACEHOLDER_SIZES
    flags.set({"train.rampup_batch_size": list(train.rampup_batch_size or ())})
    # `ramp_batch_size` is None once the ramp is over.
    batch_sizes = [_BatchSize(0, train.ramp_batch_size(0) or final_size)]
    while from_sample := train.next_ramp_samples(batch_sizes[-1].from_sample):
        size = train.ramp_batch_size(from_sample) or final_size
        batch_sizes.append(_BatchSize(from_sample, size))
    return batch_sizes


def _steps_to_read(samples: int, batch_sizes: list[_BatchSize]) -> int:
    """Return the fewest steps that read at least so many samples."""
    ends = [batch.from_sample for batch in batch_sizes[1:]] + [samples]
    steps = 0
    samples_read = 0
    for batch, end in zip(batch_sizes, ends, strict=True):
        remaining = max(min(end, samples) - samples_read, 0)
        steps_at_this_size = (remaining + batch.size - 1) // batch.size
        steps += steps_at_this_size
        samples_read += steps_at_this_size * batch.size
    return steps


def _refuse_other_unit(flags: TrackedFlags, unit: str) -> None:
    """Refuse lengths in samples if the run is counted in iterations, and the other way round."""
    other_unit = "samples" if unit == "iters" else "iters"
    for stem in _LENGTH_FLAGS:
        if flags[f"{stem}-{other_unit}"]:
            flags.refuse(f"{stem}-{other_unit}", f"the run is counted in --train-{unit}")


def _translate_run_length(flags: TrackedFlags, batch_sizes: list[_BatchSize]) -> None:
    """Set `train.steps` from `--train-iters` or `--train-samples`."""
    if flags["train-iters"]:
        steps = flags["train-iters"]
    elif flags["step-batch-size-schedule"]:
        steps = _steps_to_read(flags["train-samples"], batch_sizes)
    else:  # without a stepped batch, Megatron-LM stops after the last whole batch
        first_step_beyond = _steps_to_read(flags["train-samples"] + 1, batch_sizes)
        steps = first_step_beyond - 1
    flags.set({"train.steps": steps, "train.fit_micro_batch": True})


def _translate_schedule(flags: TrackedFlags, unit: str, batch_sizes: list[_BatchSize]) -> None:
    """Translate the learning-rate schedule, in steps if that is exact and otherwise in samples.

    Megatron-LM's schedule counts samples, and takes an iteration for one batch of the final size.

    `unit` is the ending of the flags that give lengths: "iters" or "samples".
    """
    final_size = batch_sizes[-1].size
    samples_per_unit = final_size if unit == "iters" else 1

    def flag_in_samples(stem: str) -> int:
        """Return `--STEM-iters` or `--STEM-samples` in samples, or 0 if it is not given."""
        return (flags[f"{stem}-{unit}"] or 0) * samples_per_unit

    run_samples = flag_in_samples("train")
    schedule_samples = flag_in_samples("lr-decay") or run_samples
    warmup_samples = flag_in_samples("lr-warmup")
    wsd_decay_samples = flag_in_samples("lr-wsd-decay")
    warmup_flag = f"lr-warmup-{unit}"
    warmup_share = flags["lr-warmup-fraction"]
    if warmup_share is not None:
        if warmup_samples:
            flags.refuse("lr-warmup-fraction", f"--{warmup_flag} is given too")
        warmup_samples = warmup_share * schedule_samples
        warmup_flag = "lr-warmup-fraction"
    flags.translation.origins["schedule.warmup_steps"] = f"--{warmup_flag}"
    if warmup_samples >= schedule_samples:
        flags.translation.refusals.append(f"The warmup must be shorter than --lr-decay-{unit}")

    kind = flags.choose("lr-decay-style", _DECAY_STYLES)
    flags.set({"schedule.kind": kind})
    is_exact_in_steps = (
        len(batch_sizes) == 1
        and schedule_samples == run_samples
        and schedule_samples % final_size == 0
        and warmup_samples % final_size == 0
        and kind != "inverse_power"
    )
    if is_exact_in_steps:
        flags.set({"schedule.warmup_steps": int(warmup_samples // final_size)})
    else:
        flags.set({"schedule.samples": schedule_samples, "schedule.warmup_samples": warmup_samples})
    if kind == "wsd":
        if not 0 < wsd_decay_samples <= schedule_samples - warmup_samples:
            why = f"it needs --lr-wsd-decay-{unit}, no longer than what follows the warmup"
            flags.refuse("lr-decay-style", why)
        flags.set({"schedule.decay_share": wsd_decay_samples / schedule_samples})
        flags.set({"schedule.decay_shape": flags.choose("lr-wsd-decay-style", _WSD_SHAPES)})
    if flags["decoupled-lr"] is not None:
        flags.set({"schedule.final_embedding_lr": flags["decoupled-min-lr"]})


def _keep_saved_schedule(flags: TrackedFlags, saved: RunConfig) -> None:
    """Replace the flags' learning rates, curve and weight decay by those of the saved run.

    Refuse the flags if they change the run's length, and the saved curve cannot be restated in
    samples so that it keeps its own length.
    """
    settings = flags.translation.native
    schedule = saved.schedule.model_dump()
    has_other_length = saved.train.steps != settings["train.steps"]
    if saved.schedule.samples is None and has_other_length:
        # The saved curve spans the saved run, and must not stretch to the new length.
        counts_steps = saved.train.steps and saved.schedule.warmup_share is None
        changes_batch = saved.phases or saved.train.rampup_batch_size
        if changes_batch or not counts_steps:
            why = "the saved run's schedule follows its length, which these flags change"
            flags.refuse("use-checkpoint-opt-param-scheduler", why)
            return
        batch_size = saved.train.global_batch_size
        schedule["samples"] = (saved.train.steps or 0) * batch_size
        schedule["warmup_samples"] = saved.schedule.warmup_steps * batch_size
    optimizer_keys = {"lr", "embedding_lr", "head_lr", "weight_decay"}
    optimizer = saved.optimizer.model_dump(include=optimizer_keys)
    settings.update({f"schedule.{key}": value for key, value in schedule.items()})
    settings.update({f"optimizer.{key}": value for key, value in optimizer.items()})
    flags.note(
        "The learning rates, their schedule and the weight decay are the checkpoint's, as "
        "--use-checkpoint-opt-param-scheduler asks"
    )


def _translate_optimizer(flags: TrackedFlags) -> None:
    """Choose AdamW or Muon. Megatron-LM's `adam` decouples the weight decay, and so is AdamW."""
    name = flags.choose("optimizer", _OPTIMIZERS)
    betas = [flags["adam-beta1"], flags["adam-beta2"]]
    flags.set({"optimizer.name": name, "optimizer.betas": betas})
    if name == "muon":
        _translate_muon(flags)


def _translate_muon(flags: TrackedFlags) -> None:
    """Translate Muon's momentum, and refuse the variants of Muon that megalm lacks."""
    flags.set({"optimizer.momentum": flags["muon-momentum"]})
    is_supported = (
        flags["muon-nesterov"]
        and flags["muon-extra-scale-factor"] == 0.2
        and "muon-coefficient-type" in flags  # whose value `FIXED` has checked
    )
    if not is_supported:
        supported = "--muon-nesterov --muon-extra-scale-factor 0.2 --muon-coefficient-type simple"
        flags.refuse("optimizer", f"megalm's Muon is that of {supported}")
    mode = flags.choose("muon-tp-mode", _MUON_TP_MODES)
    splits_experts = flags.peek("expert-tensor-parallel-size") not in (None, ["1"])
    if mode == "blockwise" and (flags["tensor-model-parallel-size"] > 1 or splits_experts):
        why = (
            "it orthogonalises each rank's shard by itself, and megalm the whole matrix, as "
            "--muon-tp-mode duplicated does"
        )
        flags.refuse("muon-tp-mode", why)
    flags.note(
        "Different on purpose: Muon orthogonalises a gated MLP's gate and value apart, where "
        "Megatron-LM takes them as one matrix. Routers, position and token-type tables and BERT's "
        "head stay on AdamW, where Megatron-LM gives them to Muon"
    )


def _translate_precision(flags: TrackedFlags) -> None:
    """Set `train.precision`. `--fp8-format` wins over `--bf16` and `--fp16`."""
    if flags["fp16"] and flags["bf16"]:
        flags.refuse("fp16", "--bf16 is given too")
    if flags["bf16"]:
        precision = "bf16"
    elif flags["fp16"]:
        precision = "fp16"
    else:
        precision = "fp32"
    is_fp8 = flags.choose("fp8-format", {None: False, "hybrid": True, "e4m3": True})
    if is_fp8:
        precision = "fp8"
        flags.note(
            "Approximated: --fp8-format; each tensor is scaled by its own largest value, and the "
            "rest is bf16"
        )
        for name in ("first-last-layers-bf16", "no-fp8-wgrad"):
            if flags[name]:
                why = "megalm's fp8 makes no such exception. Leave out this flag or --fp8-format"
                flags.refuse(name, why)
    flags.set({"train.precision": precision})
