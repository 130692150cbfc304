"""Translates the `args.json` that academic-budget-bert, a DeepSpeed trainer, saves beside a run.

The file holds the trainer's flags, the model under `model_config` and DeepSpeed's settings under
`ds_config`. Each key is applied (`map`, `get`, `choose`), declared harmless (`ignore`),
approximated with a remark (`approximate`) or refused (`refuse`, `allow_only`). A key that is not
named here is refused as unknown. The defaults in the calls are that trainer's.

`map("model.layers", "num_hidden_layers")` copies the file's `num_hidden_layers` to `model.layers`.
`set` writes megalm's keys, and `peek` reads a key without counting it as applied.
`allow_only(key=value)` refuses any other value. A refusal does not raise: it is recorded, and the
translation goes on.
"""

import posixpath
import re

from megalm.config.layer import round_up
from megalm.config.tracked import (
    NO_EFFECT,
    REPORTING_ONLY,
    REQUIRED,
    SPEED_ONLY,
    WANDB_ONLY,
    TrackedConfig,
    Tree,
)
from megalm.dialects import sharding

NAME = "budget-bert"
PROBE_TREES: list[Tree] = [{}]  # see `read_config.Dialect`

# A limit of this size or more stands for no limit.
_ENDLESS_STEPS = 10**12
_ENDLESS_EPOCHS = 10**6
_ENDLESS_HOURS = 10**4
_NOT_RECORDED = "the file never records the optimizer or the schedule"
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh"}
_NORM_POSITIONS = {"pre-ln": "pre", "post-ln": "post"}


def matches(tree: Tree) -> bool:
    """Return whether the tree has the top-level keys of academic-budget-bert's `args.json`."""
    has_other_key = any(key in tree for key in ("ds_config", "model_type", "dataset_path"))
    return "model_config" in tree and has_other_key


def translate(file: TrackedConfig, tree: Tree) -> None:
    """Translate the whole file into `file.translation`."""
    _translate_architecture(file)
    _translate_data(file)
    _translate_precision(file)
    _translate_zero(file.subsection("ds_config"))
    _check_deepspeed_optimizer(file.subsection("ds_config"))
    _translate_optimizer(file)
    ranks = _translate_batch(file)
    _translate_run_length(file, ranks)
    _translate_outputs(file)
    file.note_difference(
        "no micro-batch is skipped at the end of an epoch, the layers do not share their first "
        "MLP matrix at first, and the unused pooler and output bias do not exist"
    )


def _translate_architecture(file: TrackedConfig) -> None:
    """Translate `model_config`, and refuse the flags that select another model."""
    model = file.subsection("model_config")
    model.map("model.layers", "num_hidden_layers", REQUIRED)
    model.map("model.hidden_size", "hidden_size", REQUIRED)
    model.map("model.heads", "num_attention_heads", REQUIRED)
    model.map("model.ffn_size", "intermediate_size", REQUIRED)
    model.map("model.max_positions", "max_position_embeddings", 512)
    model.map("model.token_types", "type_vocab_size", 2)
    model.map("model.dropout", "hidden_dropout_prob", 0.1)
    model.map("model.attention_dropout", "attention_probs_dropout_prob", 0.1)
    model.map("model.init_std", "initializer_range", 0.02)
    model.map("model.embedding_norm", "layernorm_embedding", False)
    vocab_size = model.get("vocab_size", REQUIRED, int)
    model.set(
        {
            "model.family": "bert",
            "model.sentence_order": False,
            "model.norm_eps": 1e-12,
            "model.scale_residual_init": False,
            "model.activation": model.choose("hidden_act", _ACTIVATIONS, "gelu"),
            "model.norm_position": model.choose("encoder_ln_mode", _NORM_POSITIONS, "pre-ln"),
            "model.output_bias": not model.get("sparse_mask_prediction", True),
        }
    )
    if model.get("fused_linear_layer", True):
        model.set({"model.init": "uniform_before_activation"})
    why = f"its trainer rounds {vocab_size} up to 8s"
    model.assume("model.vocab_size", round_up(vocab_size, 8), why)
    model.allow_only(layer_norm_type=("apex", "pytorch"))
    file.allow_only(model_type="bert-mlm", add_nsp=False, deepspeed_transformer_kernel=False)
    file.ignore("they only repeat other keys", "vocab_size no_nsp learning_rate local_rank")
    file.ignore(
        NO_EFFECT,
        "stochastic_mode gelu_checkpoint normalize_invertible attention_dropout_checkpoint "
        "async_worker deepspeed deepspeed_config",
    )


def _translate_data(file: TrackedConfig) -> None:
    """Translate the dataset, the tokenizer, the masking and the seed."""
    file.map("data.blend", "dataset_path", kind=str)
    file.map("tokenizer.name", "tokenizer_name", REQUIRED, str)
    file.map("model.masking.most", "max_predictions_per_seq", kind=int)
    file.map("run.seed", "seed", 42)
    file.set(
        {
            "data.seq_length": file.translation.native["model.max_positions"],
            "model.masking.unit": "token",
            "data.split": "99,1,0" if file.get("do_validation", False) else "100,0,0",
        }
    )
    file.assume("model.masking.rate", 0.15, "the file has no masking rate. It applies to raw text")
    file.ignore(SPEED_ONLY, "num_workers prescale_gradients validation_micro_batch")
    file.ignore("validation goes by eval.every", "validation_epochs* validation_*_proportion")


def _deepspeed_value(file: TrackedConfig, key: str, default: object, kind: type) -> float:
    """Return the value of a key that may be both at the top of the file and in `ds_config`.

    DeepSpeed reads only `ds_config`, so that value wins, with a remark if the two differ.
    """
    flag_value = file.get(key, kind=kind)
    deepspeed_value = file.get(f"ds_config.{key}", kind=kind)
    if deepspeed_value is None:
        return file.get(key, default, kind)
    if flag_value not in (None, deepspeed_value):
        file.note(f"Contradiction: {key} is {flag_value}, and ds_config's {deepspeed_value} holds")
    return deepspeed_value


def _translate_batch(file: TrackedConfig) -> int:
    """Translate the batch sizes, and return the number of ranks that the file was written for."""
    global_batch_size = _deepspeed_value(file, "train_batch_size", REQUIRED, int)
    micro_batch_size = _deepspeed_value(file, "train_micro_batch_size_per_gpu", REQUIRED, int)
    file.set(
        {
            "train.global_batch_size": global_batch_size,
            "train.micro_batch_size": micro_batch_size,
            "train.fit_micro_batch": True,
        }
    )
    samples_per_rank = max(micro_batch_size * file.get("gradient_accumulation_steps", 1), 1)
    return max(int(global_batch_size // samples_per_rank), 1)


def _translate_precision(file: TrackedConfig) -> None:
    """Translate the precision and the loss scale. The flag `fp16` counts only without ds_config."""
    deepspeed = file.subsection("ds_config")
    has_bf16 = deepspeed.get("bf16.enabled", kind=bool)
    has_fp16 = deepspeed.get("fp16.enabled", kind=bool)
    has_amp = deepspeed.get("amp.enabled", kind=bool)
    has_fp16_flag = file.get("fp16", kind=bool)
    if has_bf16 and (has_fp16 or has_amp):
        deepspeed.refuse("bf16.enabled", "fp16 is enabled too, which DeepSpeed refuses")
    if has_bf16:
        precision = "bf16"
    elif has_fp16 or has_amp or (has_fp16_flag and not file.peek("ds_config")):
        precision = "fp16"
    else:
        precision = "fp32"
    file.set({"train.precision": precision})
    if has_fp16_flag and precision != "fp16":
        file.note(f"Contradiction: fp16 is true, and ds_config's {precision} holds")

    scale_power = deepspeed.get("fp16.initial_scale_power", kind=int)
    if scale_power:
        file.set({"optimizer.initial_loss_scale": 2.0 ** min(scale_power, 64)})
    deepspeed.map("optimizer.loss_scale_window", "fp16.loss_scale_window")
    deepspeed.ignore(
        "the loss scale is always dynamic",
        "fp16.*loss_scale fp16.*hysteresis amp.opt_level amp.keep_batchnorm_fp32",
    )
    file.ignore(NO_EFFECT, "fp16_backend fp16_opt scale_cnt_limit early_stop_*")


def _translate_zero(deepspeed: TrackedConfig) -> None:
    """Translate ZeRO's stage, and the size of MiCS's groups, into `parallel.fsdp`."""
    zero = deepspeed.subsection("zero_optimization")
    stage = zero.get("stage", kind=int) or 0
    if not 0 <= stage <= 3:
        zero.refuse("stage", "expected 0, 1, 2 or 3")
    elif stage >= 2:
        sharding.shard_over_all_ranks(zero.translation)
    if stage == 3:
        group_size = zero.get("mics_shard_size", kind=int) or -1  # -1 turns MiCS off
        if group_size > 0:
            sharding.shard_in_groups(zero.translation, group_size, zero.full_key("mics_shard_size"))
    deepspeed.ignore("the optimizer is always sharded", "zero_allow_untested_optimizer")
    zero.ignore(
        SPEED_ONLY,
        "stage3_* *_bucket_size allgather_partitions contiguous_gradients overlap_comm "
        "reduce_scatter round_robin_gradients sub_group_size cpu_offload* offload_optimizer.* "
        "offload_param.* gather_16bit_weights_on_model_save zero_hpz_partition_size "
        "mics_hierarchical_params_gather",
    )
    zero.ignore("only stage 3 uses it", "mics_shard_size")


def _check_deepspeed_optimizer(deepspeed: TrackedConfig) -> None:
    """Refuse an optimizer or a schedule in `ds_config`."""
    for key in ("optimizer", "scheduler"):
        if deepspeed.get_mapping(key):
            deepspeed.refuse(key, "academic-budget-bert builds its own. Use megalm's keys for it")


def _translate_optimizer(file: TrackedConfig) -> None:
    """Translate the learning rate and clipping, and assume the trainer's defaults for the rest."""
    file.map("optimizer.lr", "lr", REQUIRED, float)
    file.set(
        {
            "optimizer.clip": _deepspeed_value(file, "gradient_clipping", 0.0, float),
            "optimizer.betas": [0.9, 0.999],
            "optimizer.eps": 1e-6,
            "optimizer.weight_decay": 0.01,
        }
    )
    file.note(
        "Assumed: AdamW with optimizer.betas=[0.9, 0.999], optimizer.eps=1e-6 and "
        f"optimizer.weight_decay=0.01, its trainer's defaults, as {_NOT_RECORDED}"
    )


def _translate_run_length(file: TrackedConfig, ranks: int) -> None:
    """Translate the limits on epochs, steps and hours, and all that depends on them.

    That is the size of an epoch, the schedule, early stopping and a checkpoint to load. `ranks` is
    the number of ranks that the file was written for.
    """
    epochs = file.get("num_epochs", _ENDLESS_EPOCHS)
    steps = file.get("max_steps", _ENDLESS_STEPS)
    budget_hours = file.get("total_training_time", 24.0)
    hours = min(budget_hours, file.get("early_exit_time_marker", 24.0))
    _translate_epoch_size(file, ranks)

    step_limit = steps if steps < _ENDLESS_STEPS else None
    file.set({"train.steps": step_limit})
    if hours < _ENDLESS_HOURS:
        file.set({"train.hours": hours})
    # A run needs some length, so even endless epochs are kept if there is no other.
    has_other_length = bool(step_limit) or budget_hours < _ENDLESS_HOURS
    if epochs < _ENDLESS_EPOCHS or not has_other_length:
        file.set({"train.epochs": epochs})
    _assume_schedule(file, budget_hours, has_step_limit=bool(step_limit))
    if file.get("max_steps_per_epoch", _ENDLESS_STEPS) < _ENDLESS_STEPS:
        file.refuse("max_steps_per_epoch", "an epoch is always whole. Set max_steps in its place")
    _translate_early_stopping(file)
    _check_loaded_checkpoint(file, epochs)


def _translate_epoch_size(file: TrackedConfig, ranks: int) -> None:
    """Translate how many HDF5 shards make an epoch: one in all, or one for each rank."""
    shards = file.choose("data_loader_type", {"dist": 1, "per_device": ranks}, "dist")
    how = f"an epoch has the samples of {shards} shard(s), drawn from all"
    file.approximate("data_loader_type", how)
    if shards > 1:
        file.set({"data.shards_per_epoch": shards})


def _assume_schedule(file: TrackedConfig, budget_hours: float, *, has_step_limit: bool) -> None:
    """Choose a learning-rate schedule, which the file does not record.

    The trainer's default follows the clock, and makes sense only with a real time budget.
    """
    file.set({"schedule.final_ratio": 0})
    if budget_hours < _ENDLESS_HOURS:
        file.set({"schedule.kind": "linear", "schedule.hours": budget_hours})
        why = f"{_NOT_RECORDED}; its default follows the clock"
        file.assume("schedule.warmup_share", 0.06, why)
        return
    file.set({"schedule.kind": "linear" if has_step_limit else "constant"})
    curve = "linear to 0" if has_step_limit else "flat"
    why = (
        f"{_NOT_RECORDED}. The learning rate is then {curve}: its trainer's default would warm up "
        f"for 6% of {budget_hours:,.0f} hours"
    )
    file.assume("schedule.warmup_steps", 1000, why)


def _translate_early_stopping(file: TrackedConfig) -> None:
    """Translate the rule that ends a run whose validation loss is still high after some time."""
    if file.get("use_early_stopping", False) and file.peek("do_validation"):
        file.map("eval.abort_above", "early_stop_eval_loss", 2.1)
        minutes = file.get("early_stop_time", 720.0)
        file.set({"eval.abort_after_hours": minutes / 60})
        file.approximate("scale_cnt_limit", "a run stops after 50 skipped updates in a row")


def _check_loaded_checkpoint(file: TrackedConfig, epochs: int) -> None:
    """Refuse a checkpoint to resume from, unless its name shows that the run had ended there."""
    folder = file.get("load_training_checkpoint", kind=str)
    tag = file.get("load_checkpoint_id")
    folder_name = posixpath.basename((folder or "").rstrip("/"))
    named_epochs = [int(epoch) for epoch in re.findall(r"epoch_?(\d+)", f"{folder_name} {tag}")]
    if folder and named_epochs and min(named_epochs) >= epochs:
        file.note(
            f"The file records a finished run: load_training_checkpoint names {folder} ({tag}), "
            "at its last epoch. This run starts afresh"
        )
    else:
        file.refuse_checkpoint("load_training_checkpoint")


def _translate_outputs(file: TrackedConfig) -> None:
    """Translate the run's folder, its logging and the export at its end."""
    output_dir = file.get("output_dir", kind=str)
    job_name = file.get("job_name", kind=str) or "run"
    run_id = file.get("current_run_id", kind=str) or ""
    folder_name = f"{job_name}-{run_id}".rstrip("-")
    file.set({"run.dir": posixpath.join(output_dir, folder_name) if output_dir else output_dir})
    file.map("log.every", "print_steps")
    file.approximate("num_epochs_between_checkpoints", "checkpoints go by checkpoint.every")
    file.map("export.at_end", "finetune_checkpoint_at_end")
    file.ignore("`megalm export --step` takes any checkpoint", "finetune_time_markers")
    file.ignore(WANDB_ONLY, "project_name")
    for section in (file, file.subsection("ds_config")):
        section.ignore(REPORTING_ONLY, "steps_per_print log_throughput_every wall_clock_breakdown")
    file.ignore(SPEED_ONLY, "ds_config.prescale_gradients ds_config.gradient_accumulation_steps")
