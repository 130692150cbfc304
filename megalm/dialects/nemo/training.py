"""Translates the training settings that NeMo 1.x's BERT and GPT share.

They lie in the model's section, in Lightning's `trainer` and in `exp_manager`. An hparams dump has
only the first of these, so what it lacks is assumed to be as in NeMo's stock recipe.

Each `TrackedConfig` is a section of NeMo's file. `map(megalm_key, nemo_key, default)` copies a
value. `get` reads one, `choose` looks it up in a table, and `peek` reads it without counting it as
applied. `set` writes megalm's keys, and `assume` does so with a remark. `ignore(reason, globs)`
declares keys harmless if nothing has read them, and `approximate` tells the user what megalm does
in a key's place. `refuse` rejects a key, and `allow_only(key=value)` any other value of it. Neither
raises: the refusals are reported together at the end. The defaults in the calls are NeMo's.
`note_difference` tells the user of a deliberate difference from NeMo. `translation` is the result:
`native` has megalm's keys, and `origins` has the NeMo key of each, for error messages.
"""

import posixpath
import re

from megalm.config.tracked import (
    NO_EFFECT,
    REPORTING_ONLY,
    REQUIRED,
    ROUNDING_ONLY,
    SPEED_ONLY,
    WANDB_ONLY,
    TrackedConfig,
    time_limit_settings,
)
from megalm.dialects import sharding

AS_IN_STOCK_RECIPE = "the file leaves it out, and NeMo's stock recipe has that value"

_STOCK_EVAL_EVERY = 100
_STOCK_EVAL_BATCHES = 50
_PRECISIONS = {
    16: "fp16",
    "16-mixed": "fp16",
    "bf16": "bf16",
    "bf16-mixed": "bf16",
    32: "fp32",
    "32-true": "fp32",
}
_RECOMPUTE_GRANULARITIES = {None: None, "selective": "selective", "full": "full"}
_IS_HYBRID = {"full": False, "grad": False, "hybrid": True}  # by `fsdp_sharding_strategy`
_ADAMW_NAMES = ("fused_adam", "distributed_fused_adam", "mcore_distributed_optim", "adamw")
_SCHEDULES = {"CosineAnnealing": "cosine", "WarmupAnnealing": "linear", None: "constant"}
# The entries of Hydra's `defaults` list that bring in no setting that matters.
_HARMLESS_HYDRA_DEFAULT = re.compile(r"(optional |override )?(_self_$|hydra/|tp_overlap@)")


def translate(file: TrackedConfig, model: TrackedConfig) -> None:
    """Translate the training settings of the whole `file`, whose model's section is `model`."""
    trainer = file.subsection("trainer")
    _translate_layout(model, trainer)
    _translate_sharding(model)
    _translate_recompute(model)
    _ignore_speed_and_profiling(model)
    _translate_precision(file, model)
    _translate_run_length(trainer, model)
    _translate_clipping(trainer)
    _refuse_partial_training(trainer, model)
    _translate_optimizer(model.subsection("optim"))
    _translate_schedule(model.subsection("optim.sched"))
    _translate_intervals(trainer)
    _translate_checkpoints(file)
    _translate_initial_weights(file)
    _check_other_outputs(file)
    _translate_time_limit(file)
    _check_hydra_defaults(file)


def _translate_layout(model: TrackedConfig, trainer: TrackedConfig) -> None:
    """Translate the parallel sizes and the batch sizes."""
    tensor = model.map("parallel.tensor", "tensor_model_parallel_size", 1)
    pipeline = model.map("parallel.pipeline", "pipeline_model_parallel_size", 1)
    model.map("parallel.interleave", "virtual_pipeline_model_parallel_size")
    model.map("parallel.sequence", "sequence_parallel")
    micro_batch_size = model.map("train.micro_batch_size", "micro_batch_size", REQUIRED, int)
    model.set({"train.fit_micro_batch": True})
    global_batch_size = model.map("train.global_batch_size", "global_batch_size")
    if global_batch_size:
        trainer.allow_only(accumulate_grad_batches=1)
    else:  # early versions of NeMo derive it
        gpus = _gpus_per_node(model, trainer) * trainer.get("num_nodes", 1)
        replicas = max(gpus // max(tensor * pipeline, 1), 1)
        global_batch_size = micro_batch_size * replicas * trainer.get("accumulate_grad_batches", 1)
        why = "the file's GPUs and accumulation give that"
        model.assume("train.global_batch_size", global_batch_size, why)
    if tensor > 1:
        model.note_difference(
            "the vocabulary is rounded up as at tensor size 1, whatever the layout"
        )
    trainer.ignore(
        "the launcher decides the processes", "devices gpus num_nodes accelerator strategy"
    )


def _gpus_per_node(model: TrackedConfig, trainer: TrackedConfig) -> int:
    """Return the number of GPUs on a node, from which a missing global batch size is derived.

    The default is 1. For a value such as "auto", refuse the missing batch size and return 1.
    """
    devices = trainer.peek("devices") or trainer.peek("gpus") or 1
    count = len(devices) if isinstance(devices, list) else devices
    if not isinstance(count, int) or count < 1:  # such as "auto" or -1
        model.refuse("global_batch_size", "nor does trainer.devices give a number of GPUs")
        return 1
    return count


def _translate_sharding(model: TrackedConfig) -> None:
    """Translate `fsdp` and its strategy into `parallel.fsdp`."""
    if model.get("fsdp", kind=bool):
        if model.choose("fsdp_sharding_strategy", _IS_HYBRID, "full"):
            why = f"{model.full_key('fsdp_sharding_strategy')} gives no size for the groups"
            sharding.shard_in_place_of_hybrid(model.translation, why)
        else:
            sharding.shard_over_all_ranks(model.translation)
    model.ignore("fsdp is false", "fsdp_sharding_strategy")
    model.ignore(ROUNDING_ONLY, "fsdp_grad_reduce_dtype fsdp_set_buffer_dtype")
    model.ignore(SPEED_ONLY, "fsdp_*")


def _translate_recompute(model: TrackedConfig) -> None:
    """Translate activation checkpointing. A method without a granularity means whole layers."""
    recompute = model.choose("activations_checkpoint_granularity", _RECOMPUTE_GRANULARITIES, None)
    method = model.get("activations_checkpoint_method")
    if recompute is None and method:
        recompute = "full"
    model.set({"train.recompute": recompute})


def _ignore_speed_and_profiling(model: TrackedConfig) -> None:
    """Declare as harmless the model's keys that concern only speed, memory or profiling."""
    model.ignore(
        SPEED_ONLY,
        "activations_checkpoint_* num_micro_batches_with_partial_activation_checkpoints "
        "use_cpu_initialization gradient_as_bucket_view grad_allreduce_chunk_size_mb *_fusion "
        "transformer_engine use_flash_attention persist_layer_norm sync_batch_comm "
        "overlap_p2p_comm batch_p2p_comm gc_interval async_grad_allreduce attention_backend "
        "ub_tp_comm_* tp_comm_* sharp dist_ckpt_* cpu_offloading* enable_vboost "
        "deterministic_mode defer_embedding_wgrad_compute wgrad_deferral_limit "
        "nccl_communicator_config_path use_te_rng_tracker enable_cuda_graph use_tp_pp_dp_mapping "
        "validation_param_sync_overlap account_for_*_in_pipeline_split",
    )
    model.ignore(
        REPORTING_ONLY,
        "nsys_profile.* memory_profile.* apex_transformer_log_level enable_megatron_timers "
        "megatron_timer_kwargs.*",
    )


def _translate_precision(file: TrackedConfig, model: TrackedConfig) -> None:
    """Translate the precision, on which up to three keys must agree, and the loss scale."""
    all_keys = ["trainer.precision", model.full_key("precision"), "precision"]
    keys = [key for key in all_keys if file.get(key) is not None]
    precisions = [file.choose(key, _PRECISIONS, 16) for key in keys]
    for key, precision in zip(keys, precisions, strict=True):
        if precision != precisions[0]:
            file.refuse(key, f"{keys[0]} says otherwise")
    if precisions:
        file.set({"train.precision": precisions[0]})
    else:
        file.assume("train.precision", "fp16", AS_IN_STOCK_RECIPE)
    model.map("optimizer.initial_loss_scale", "native_amp_init_scale", 2.0**32)
    model.map("optimizer.loss_scale_window", "native_amp_growth_interval", 1000)
    if model.get("fp8"):
        file.set({"train.precision": "fp8"})
    for key, how in (
        ("fp8", "each tensor is scaled by its own largest value, and the rest is bf16"),
        ("megatron_amp_O2", "weights are always in half precision, with an fp32 master copy"),
        ("fp32_residual_connection", "residuals stay in the run's precision"),
        ("fp16_lm_cross_entropy", "the loss is computed in fp32"),
    ):
        if model.get(key):
            model.approximate(key, how)
    model.ignore(ROUNDING_ONLY, "hysteresis fp8_* reduce_amax tp_only_amax_red use_emha")


def _translate_run_length(trainer: TrackedConfig, model: TrackedConfig) -> None:
    """Translate the batch ramp, and the steps, which the trainer and the schedule may both give."""
    model.map("train.rampup_batch_size", "rampup_batch_size")
    trainer_steps = trainer.get("max_steps", kind=int) or 0
    schedule_steps = model.get("optim.sched.max_steps", kind=int) or 0
    step_limits = [steps for steps in (trainer_steps, schedule_steps) if steps > 0]
    if len(set(step_limits)) > 1:
        model.refuse("optim.sched.max_steps", "the schedule must span trainer.max_steps")
    if step_limits:
        trainer.set({"train.steps": step_limits[0]})
    elif trainer_steps < 0 and (trainer.get("max_epochs", kind=int) or 0) > 0:
        trainer.refuse("max_steps", "NeMo draws its samples for a number of steps. Set one")
    else:
        trainer.assume("train.steps", 100_000, AS_IN_STOCK_RECIPE)
    trainer.ignore("max_steps decides the length", "max_epochs")


def _translate_clipping(trainer: TrackedConfig) -> None:
    """Translate gradient clipping.

    A missing limit means no clipping in a file with a trainer section, which `max_steps` shows. In
    any other file, the stock recipe's limit is assumed.
    """
    clip = trainer.map("optimizer.clip", "gradient_clip_val")
    if clip is None and trainer.peek("max_steps") is None:
        trainer.assume("optimizer.clip", 1.0, AS_IN_STOCK_RECIPE)
    elif clip is None:
        trainer.assume("optimizer.clip", 0, "the trainer's section sets no gradient_clip_val")
    trainer.allow_only(gradient_clip_algorithm="norm")


def _refuse_partial_training(trainer: TrackedConfig, model: TrackedConfig) -> None:
    """Refuse the options that skip some of the training or restart its schedule."""
    trainer.allow_only(limit_train_batches=1.0)
    model.allow_only(skip_train=False, reset_lr=False, reset_lr_steps=False)


def _translate_optimizer(optim: TrackedConfig) -> None:
    """Translate AdamW's settings. Plain Adam is the same optimizer only without weight decay."""
    optim.map("optimizer.lr", "lr", REQUIRED, float)
    weight_decay = optim.map("optimizer.weight_decay", "weight_decay", 0.0)
    optim.set({"optimizer.betas": optim.get("betas") or [0.9, 0.999]})
    optim.map("optimizer.eps", "eps", 1e-8)
    names = _ADAMW_NAMES if weight_decay else (*_ADAMW_NAMES, "adam")
    optim.allow_only(name=names, adam_w_mode=True, bias_correction=True, amsgrad=False)
    optim.ignore(SPEED_ONLY, "bucket_cap_mb overlap_* contiguous_* grad_sync_dtype capturable")


def _translate_schedule(sched: TrackedConfig) -> None:
    """Translate the learning-rate schedule. NeMo's `constant_steps` is a tail at `min_lr`."""
    kind = sched.choose("name", _SCHEDULES, None)
    sched.map("schedule.final_lr", "min_lr", 0.0)
    warmup_share = sched.map("schedule.warmup_share", "warmup_ratio")
    warmup_steps = sched.get("warmup_steps", kind=int)
    if warmup_steps is not None:
        sched.translation.origins["schedule.warmup_steps"] = sched.full_key("warmup_steps")
        if warmup_share is not None:
            sched.refuse("warmup_ratio", "warmup_steps is set too")
    floor_share = sched.get("constant_ratio", kind=float)
    floor_steps = sched.get("constant_steps", kind=int)
    has_floor = bool(floor_steps or floor_share)
    if has_floor and kind != "cosine":
        key = "constant_steps" if floor_steps else "constant_ratio"
        sched.refuse(key, "it needs CosineAnnealing")
    sched.set(
        {
            "schedule.kind": kind,
            "schedule.warmup_steps": warmup_steps or 0,
            "schedule.floor_steps": floor_steps or 0,
            "schedule.floor_share": None if floor_steps else floor_share,
            # NeMo's warmup begins at 0 only with such a tail, and otherwise one step higher.
            "schedule.warmup_from_zero": has_floor,
        }
    )
    sched.allow_only(last_epoch=-1)
    sched.ignore(NO_EFFECT, "monitor reduce_on_plateau")


def _translate_intervals(trainer: TrackedConfig) -> None:
    """Translate how often the run validates, saves and logs. NeMo saves at each validation."""
    eval_every = trainer.get("val_check_interval")
    if not isinstance(eval_every, int):  # a float is a share of an epoch
        eval_every = _STOCK_EVAL_EVERY
        trainer.approximate("val_check_interval", "validation goes by steps here")
        trainer.assume("eval.every", eval_every, AS_IN_STOCK_RECIPE)
    trainer.set({"eval.every": eval_every, "checkpoint.every": eval_every})
    # `set` would skip a None, which here means all batches.
    trainer.translation.native["eval.batches"] = _read_eval_batches(trainer)
    trainer.map("log.every", "log_every_n_steps")


def _read_eval_batches(trainer: TrackedConfig) -> int | None:
    """Return the number of batches in a validation, or None for all.

    In Lightning a float is a share of the data. Any share but 1.0 becomes the stock recipe's count,
    and a limit of 0 becomes one batch.
    """
    limit = trainer.get("limit_val_batches")
    if limit is None:
        trainer.assume("eval.batches", _STOCK_EVAL_BATCHES, AS_IN_STOCK_RECIPE)
        return _STOCK_EVAL_BATCHES
    is_share = isinstance(limit, float)
    if not limit or (is_share and limit != 1):
        trainer.approximate("limit_val_batches", "eval.batches counts whole batches, at least 1")
        return _STOCK_EVAL_BATCHES if limit else 1
    return None if is_share else limit


def _translate_checkpoints(file: TrackedConfig) -> None:
    """Translate the run's folder, and when it saves checkpoints and how many it keeps."""
    manager = file.subsection("exp_manager")
    name = manager.get("name", kind=str) or file.get("name", kind=str) or "default"
    exp_dir = manager.get("exp_dir", kind=str)
    folder = manager.get("explicit_log_dir", kind=str)
    if not folder:
        folder = posixpath.join(exp_dir, name) if exp_dir else exp_dir  # None: megalm's default
    file.set({"run.dir": folder})

    callback = manager.subsection("checkpoint_callback_params")
    callback.map("checkpoint.every", "every_n_train_steps")
    if callback.get("save_top_k") is not None:
        callback.map_checkpoints_to_keep("save_top_k", 3)
        callback.approximate("save_top_k", "the latest checkpoints are kept, not the best")
    if manager.get("create_checkpoint_callback") is False:
        manager.note_difference("a run always saves checkpoints")


def _translate_initial_weights(file: TrackedConfig) -> None:
    """Take a `.nemo` archive as the initial weights, and refuse a Lightning checkpoint."""
    model_section = "cfg" if file.peek("cfg") is not None else "model"
    for section in (file, file.subsection(model_section)):
        section.map("train.init_from", "restore_from_path")
        section.refuse_checkpoint("resume_from_checkpoint")
        section.refuse_checkpoint("restore_from_ckpt")
    file.refuse_checkpoint("exp_manager.resume_from_checkpoint")
    file.refuse_checkpoint("trainer.resume_from_checkpoint")


def _check_other_outputs(file: TrackedConfig) -> None:
    """Refuse early stopping, and declare the other keys of logging and saving as harmless."""
    manager = file.subsection("exp_manager")
    manager.ignore(WANDB_ONLY, "create_wandb_logger wandb_logger_kwargs.*")
    manager.ignore("the same command always resumes", "resume_*")
    manager.allow_only(create_early_stopping_callback=False)
    manager.ignore(
        REPORTING_ONLY,
        "create_*_logger *_logger_kwargs.* log_* step_timing_kwargs.* version use_datetime_version",
    )
    manager.ignore("megalm always does so", "create_preemption_callback")
    file.ignore("checkpoints go to run.dir, which is on a disk", "s3_checkpointing.*")
    manager.ignore("checkpoints are named and chosen by their step", "checkpoint_callback_params.*")
    trainer = file.subsection("trainer")
    trainer.ignore(
        REPORTING_ONLY,
        "logger enable_* checkpoint_callback limit_test_batches num_sanity_val_steps "
        "check_val_every_n_epoch",
    )
    trainer.ignore(SPEED_ONLY, "replace_sampler_ddp use_distributed_sampler benchmark")


def _translate_time_limit(file: TrackedConfig) -> None:
    """Translate the limit on one job's time, after which NeMo saves and exits.

    Two keys can set such a limit. If both do, the shorter one holds.
    """
    limits_in_minutes = []
    for key in ("trainer.max_time", "exp_manager.max_time_per_run"):
        text = file.get(key, kind=str)
        if text is None:
            continue
        if not re.fullmatch(r"\d{1,4}(:\d{1,4}){3}", text):
            file.refuse(key, "expected DD:HH:MM:SS")
            continue
        days, hours, minutes, seconds = map(int, text.split(":"))
        limits_in_minutes.append((days * 24 + hours) * 60 + minutes + seconds / 60)
    if limits_in_minutes:
        file.set(time_limit_settings(min(limits_in_minutes)))


def _check_hydra_defaults(file: TrackedConfig) -> None:
    """Refuse a `defaults` list that takes settings from other files."""
    entries = file.get("defaults") or []
    if not isinstance(entries, list):
        entries = [entries]
    for entry in entries:
        name = next(iter(entry), "") if isinstance(entry, dict) else entry
        if not _HARMLESS_HYDRA_DEFAULT.match(str(name)):
            why = f"{name} takes settings from another file. Give the composed config"
            file.refuse("defaults", why)
    file.ignore("they steer only Hydra", "hydra.*")
