"""The tables of Megatron-LM's flags, by what becomes of each. Names have no leading dashes.

`MAPPED` flags are applied, `FIXED` ones are accepted with one value, `WITHOUT_EFFECT` ones are
harmless, and all others are refused. `tools/flag_reference.py` writes the manual's page from them.
"""

from typing import Any, NamedTuple

from megalm.config.tracked import NO_EFFECT, REPORTING_ONLY, REQUIRED, ROUNDING_ONLY, SPEED_ONLY


class Flag(NamedTuple):
    """How a flag is parsed, and which native keys it affects."""

    kind: type  # of its value; `bool` takes no value, and `list` any number
    default: Any  # Megatron-LM's
    native_keys: str  # separated by spaces
    is_direct: bool = False  # whether the one native key takes the flag's value unchanged


def _direct(kind: type, default: Any, native_key: str) -> Flag:
    """Return a flag whose value is copied to one native key. Any other needs code to translate."""
    return Flag(kind, default, native_key, is_direct=True)


def _flags(kind: type, native_keys: str, names: str) -> dict[str, Flag]:
    """Return a flag of this kind and without a default for each of the space-separated `names`."""
    return {name: Flag(kind, None, native_keys) for name in names.split()}


# The flags that are translated into native settings.
MAPPED = {
    "num-layers": _direct(int, REQUIRED, "model.layers"),
    "hidden-size": _direct(int, REQUIRED, "model.hidden_size"),
    "num-attention-heads": _direct(int, REQUIRED, "model.heads"),
    "kv-channels": _direct(int, None, "model.head_dim"),
    "ffn-hidden-size": Flag(int, None, "model.ffn_size"),
    "group-query-attention": Flag(bool, None, "model.kv_heads"),
    "num-query-groups": Flag(int, 1, "model.kv_heads"),
    "max-position-embeddings": _direct(int, None, "model.max_positions"),
    "position-embedding-type": Flag(str, "learned_absolute", "model.positions"),
    **_flags(bool, "model.positions", "use-rotary-position-embeddings no-position-embedding"),
    "rotary-interleaved": Flag(bool, None, "train.init_rope_interleaved"),
    "rotary-base": Flag(float, 10000, "model.rope_base"),
    "use-rope-scaling": Flag(bool, None, "model.rope_scaling"),
    "rope-scaling-factor": Flag(float, 8.0, "model.rope_scaling"),
    "rotary-seq-len-interpolation-factor": Flag(float, None, "model.rope_scaling"),
    "no-rope-freq": Flag(int, None, "model.rope_pattern"),
    "window-size": Flag(str, None, "model.window"),
    "window-attn-skip-freq": Flag(int, None, "model.window_pattern"),
    "normalization": _direct(str, "LayerNorm", "model.norm"),
    "norm-epsilon": _direct(float, 1e-5, "model.norm_eps"),
    "apply-layernorm-1p": Flag(bool, None, "train.init_zero_centered"),
    "qk-layernorm": _direct(bool, None, "model.qk_norm"),
    **_flags(
        bool,
        "model.activation",
        "swiglu openai-gelu no-bias-gelu-fusion use-transformer-engine-op-fuser",
    ),
    "disable-bias-linear": Flag(bool, None, "model.bias"),
    "add-qkv-bias": _direct(bool, None, "model.qkv_bias"),
    "untie-embeddings-and-output-weights": Flag(bool, None, "model.tie_embeddings"),
    "hidden-dropout": _direct(float, 0.1, "model.dropout"),
    "attention-dropout": _direct(float, 0.1, "model.attention_dropout"),
    "init-method-std": _direct(float, 0.02, "model.init_std"),
    "num-experts": Flag(int, None, "model.experts.count"),
    "moe-router-topk": Flag(int, 2, "model.experts.active"),
    "moe-ffn-hidden-size": Flag(int, None, "model.experts.ffn_size"),
    "moe-router-pre-softmax": Flag(bool, None, "model.experts.renormalize"),
    "moe-aux-loss-coeff": Flag(float, 0.0, "model.experts.balance"),
    "moe-router-load-balancing-type": Flag(str, "aux_loss", "model.experts.balance"),
    "bert-no-binary-head": Flag(bool, None, "model.sentence_order model.token_types"),
    "mask-prob": Flag(float, 0.15, "model.masking.rate"),
    "short-seq-prob": Flag(float, 0.1, "model.short_rows"),
    **_flags(
        bool,
        "model.isolate_documents",
        "reset-position-ids reset-attention-mask dataloader-inter-document-masking",
    ),
    "eod-mask-loss": Flag(bool, None, "model.rows.score_after_end model.isolate_documents"),
    **_flags(str, "tokenizer.name", "tokenizer-type tokenizer-model vocab-file merge-file"),
    **_flags(int, "tokenizer.name", "vocab-size null-tokenizer-eod-id"),
    "make-vocab-size-divisible-by": Flag(int, 128, "model.vocab_multiple"),
    "no-pad-vocab-size": Flag(bool, None, "model.vocab_multiple"),
    "padded-vocab-size": _direct(int, None, "model.vocab_size"),
    **_flags(list, "data.blend", "data-path train-data-path"),
    "valid-data-path": Flag(list, None, "data.validation"),
    "test-data-path": Flag(list, None, "data.test"),
    "data-args-path": Flag(str, None, "data.blend"),
    "per-split-data-args-path": Flag(str, None, "data.blend data.validation data.test"),
    "mock-data": Flag(bool, None, "data.blend"),
    "split": Flag(str, "969,30,1", "data.split"),
    "seq-length": _direct(int, REQUIRED, "data.seq_length"),
    "data-cache-path": _direct(str, None, "data.cache_dir"),
    "seed": _direct(int, 1234, "run.seed"),
    "micro-batch-size": _direct(int, REQUIRED, "train.micro_batch_size"),
    "global-batch-size": Flag(int, None, "train.global_batch_size"),
    "rampup-batch-size": Flag(list, None, "train.rampup_batch_size"),
    "step-batch-size-schedule": Flag(list, None, "phases"),
    **_flags(int, "train.steps", "train-iters train-samples"),
    "optimizer": Flag(str, "adam", "optimizer.name"),
    "lr": _direct(float, REQUIRED, "optimizer.lr"),
    "min-lr": _direct(float, 0.0, "schedule.final_lr"),
    "decoupled-lr": _direct(float, None, "optimizer.embedding_lr"),
    "decoupled-min-lr": Flag(float, None, "schedule.final_embedding_lr"),
    "weight-decay": _direct(float, 0.01, "optimizer.weight_decay"),
    "clip-grad": _direct(float, 1.0, "optimizer.clip"),
    "adam-beta1": Flag(float, 0.9, "optimizer.betas"),
    "adam-beta2": Flag(float, 0.999, "optimizer.betas"),
    "adam-eps": _direct(float, 1e-8, "optimizer.eps"),
    "muon-momentum": Flag(float, 0.9, "optimizer.momentum"),
    "muon-nesterov": Flag(bool, None, "optimizer.name"),
    "muon-extra-scale-factor": Flag(float, 1.0, "optimizer.name"),
    "muon-tp-mode": Flag(str, "duplicated", "optimizer.name"),
    "use-checkpoint-opt-param-scheduler": Flag(bool, None, "optimizer.lr schedule.samples"),
    "lr-decay-style": Flag(str, "linear", "schedule.kind"),
    **_flags(int, "schedule.samples", "lr-decay-iters lr-decay-samples"),
    "lr-warmup-iters": Flag(int, None, "schedule.warmup_steps schedule.warmup_samples"),
    "lr-warmup-samples": Flag(int, None, "schedule.warmup_steps schedule.warmup_samples"),
    "lr-warmup-fraction": Flag(float, None, "schedule.warmup_steps schedule.warmup_samples"),
    "lr-warmup-init": _direct(float, None, "schedule.initial_lr"),
    **_flags(int, "schedule.decay_share", "lr-wsd-decay-iters lr-wsd-decay-samples"),
    "lr-wsd-decay-style": Flag(str, "exponential", "schedule.decay_shape"),
    **_flags(bool, "train.precision", "fp16 bf16"),
    "fp8-format": Flag(str, None, "train.precision"),
    **_flags(bool, "train.precision", "first-last-layers-bf16 no-fp8-wgrad"),
    "initial-loss-scale": _direct(float, 2**32, "optimizer.initial_loss_scale"),
    "loss-scale-window": _direct(int, 1000, "optimizer.loss_scale_window"),
    "tensor-model-parallel-size": _direct(int, 1, "parallel.tensor"),
    "pipeline-model-parallel-size": _direct(int, 1, "parallel.pipeline"),
    "context-parallel-size": _direct(int, 1, "parallel.context"),
    "expert-model-parallel-size": _direct(int, 1, "parallel.expert"),
    "sequence-parallel": _direct(bool, None, "parallel.sequence"),
    **_flags(bool, "parallel.fsdp", "use-torch-fsdp2 use-megatron-fsdp"),
    "data-parallel-sharding-strategy": Flag(str, "optim_grads_params", "parallel.fsdp"),
    "outer-dp-sharding-strategy": Flag(str, "no_shard", "parallel.fsdp"),
    "num-distributed-optimizer-instances": Flag(int, 1, "parallel.fsdp"),
    "num-layers-per-virtual-pipeline-stage": Flag(int, None, "parallel.interleave"),
    "num-virtual-stages-per-pipeline-rank": _direct(int, None, "parallel.interleave"),
    **_flags(bool, "train.recompute", "recompute-activations checkpoint-activations"),
    **_flags(str, "train.recompute", "recompute-granularity recompute-method"),
    "recompute-num-layers": Flag(int, None, "train.recompute_layers"),
    "save": Flag(str, None, "run.dir"),
    **_flags(str, "train.init_from", "load pretrained-checkpoint"),
    **_flags(bool, "train.init_from", "finetune exit-on-missing-checkpoint"),
    "save-interval": _direct(int, None, "checkpoint.every"),
    "save-retain-interval": _direct(int, None, "checkpoint.keep_every"),
    "exit-duration-in-mins": Flag(float, None, "run.time_limit_minutes run.exit_margin_minutes"),
    "exit-interval": Flag(int, None, "train.stop_after"),
    "distributed-timeout-minutes": _direct(float, 10, "run.timeout_minutes"),
    "no-load-optim": Flag(bool, None, "train.init_from"),
    "eval-interval": _direct(int, 1000, "eval.every"),
    "eval-iters": Flag(int, 100, "eval.batches"),
    "full-validation": Flag(bool, None, "eval.batches"),
    "log-interval": _direct(int, 100, "log.every"),
    "tensorboard-dir": Flag(str, None, "log.tensorboard"),
    "wandb-project": _direct(str, None, "log.wandb_project"),
}

# The other spellings of flags, mostly from older releases, and the name that the tables use.
ALIASES = {
    "encoder-num-layers": "num-layers",
    "encoder-seq-length": "seq-length",
    "layernorm-epsilon": "norm-epsilon",
    "batch-size": "micro-batch-size",
    "model-parallel-size": "tensor-model-parallel-size",
    "use-custom-fsdp": "use-megatron-fsdp",
    "warmup": "lr-warmup-fraction",
    "activations-checkpoint-method": "recompute-method",
    "activations-checkpoint-num-layers": "recompute-num-layers",
    "persistent-save-interval": "save-interval",
    "disable-pad-vocab-size": "no-pad-vocab-size",
    "override-opt_param-scheduler": "override-opt-param-scheduler",
    "use-checkpoint-opt_param-scheduler": "use-checkpoint-opt-param-scheduler",
    "use-checkpoint-lr-scheduler": "use-checkpoint-opt-param-scheduler",
    "muon-use-nesterov": "muon-nesterov",
    "disable-fp8-wgrad": "no-fp8-wgrad",
    "disable-manual-gc-eval": "no-manual-gc-eval",
    "disable-align-grad-reduce": "no-align-grad-reduce",
    "disable-data-sharding": "no-data-sharding",
    "disable-log-loss-scale-to-tensorboard": "no-log-loss-scale-to-tensorboard",
    "override-lr-scheduler": "override-opt-param-scheduler",
    "local_rank": "local-rank",
}

# The flags that are accepted with this value alone.
FIXED: dict[str, Any] = {
    "rotary-percent": 1.0,
    "rope-type": "rope",
    "softmax-type": "vanilla",
    "vocab-extra-ids": 0,
    "weight-decay-incr-style": "constant",
    "moe-layer-freq": 1,
    "moe-router-score-function": "softmax",
    "muon-scale-mode": "spectral",
    "muon-num-ns-steps": 5,
    "muon-coefficient-type": "simple",
    "muon-scalar-optimizer": "adam",
    "exit-signal": "SIGTERM",
}

# The harmless flags, under the reason that the user is given. A name that ends in `=` takes values.
WITHOUT_EFFECT = {
    SPEED_ONLY: """
        attention-backend= transformer-impl= use-flash-attn flash-attention-version=
        use-mcore-models no-masked-softmax-fusion no-bias-swiglu-fusion no-bias-dropout-fusion
        no-rope-fusion no-persist-layer-norm no-gradient-accumulation-fusion
        no-gradient-reduce-div-fusion cross-entropy-loss-fusion cross-entropy-fusion-impl=
        fused-residual-rmsnorm disable-jit-fuser enable-cuda-graph
        external-cuda-graph cuda-graph-impl= cuda-graph-scope= cuda-graph-modules=
        cuda-graph-warmup-steps= optimizer-cuda-graph te-rng-tracker use-distributed-optimizer
        overlap-grad-reduce overlap-param-gather
        overlap-param-gather-with-optimizer-step no-align-grad-reduce no-align-param-gather
        ddp-bucket-size= ddp-num-buckets= ddp-pad-buckets-for-high-nccl-busbw
        ddp-average-in-collective DDP-impl= no-contiguous-buffers-in-local-ddp use-nccl-ub use-sharp
        nccl-communicator-config-path= high-priority-stream-groups= use-tp-pp-dp-mapping
        distributed-backend= disable-gloo-process-groups tp-comm-overlap tp-comm-overlap-cfg=
        tp-comm-overlap-rs-dgrad tp-comm-bootstrap-backend= no-async-tensor-model-parallel-allreduce
        no-scatter-gather-tensors-in-pipeline no-overlap-p2p-communication overlap-p2p-communication
        overlap-p2p-communication-warmup-flush microbatch-group-size-per-virtual-pipeline-stage=
        defer-embedding-wgrad-compute wgrad-deferral-limit= delay-wgrad-compute
        decoder-first-pipeline-num-layers= decoder-last-pipeline-num-layers=
        account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split
        pipeline-model-parallel-layout= cp-comm-type= hierarchical-context-parallel-sizes=
        expert-tensor-parallel-size= moe-grouped-gemm moe-token-dispatcher-type= moe-permute-fusion
        moe-router-fusion moe-enable-deepep moe-layer-recompute overlap-moe-expert-parallel-comm
        recompute-modules= distribute-saved-activations use-cpu-initialization
        init-model-with-meta-device manual-gc manual-gc-interval= no-manual-gc-eval
        empty-unused-memory-level= num-workers= num-dataset-builder-threads= no-mmap-bin-files
        mmap-warmup no-create-attention-mask-in-dataloader dataloader-fast-cache-load
        dataloader-defer-npy-index-mmap eval-micro-batch-size= optimizer-cpu-offload
        optimizer-offload-fraction= overlap-cpu-optimizer-d2h-h2d cpu-offloading-num-layers=
        fsdp-double-buffer fsdp-manual-registration torch-fsdp2-no-reshard-after-forward
        megatron-fsdp-version= megatron-fsdp-enable-fine-grained-param-gather
        megatron-fsdp-max-pool-double-buffer fsdp-db-use-persist-buf-on-alloc-fail
        suggested-communication-unit-size= keep-fp8-transpose-cache create-all-gather-group
        disable-symmetric-registration
        moe-flex-dispatcher-backend= fine-grained-activation-offloading offload-modules=
        no-use-layer-wise-param-layout
    """,
    ROUNDING_ONLY: """
        grad-reduce-in-bf16 accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32
        apply-query-key-layer-scaling no-query-key-layer-scaling fp32-residual-connection
        fp16-lm-cross-entropy disable-bf16-reduced-precision-matmul
        fp8-recipe= fp8-margin= fp8-interval= fp8-amax-history-len=
        fp8-amax-compute-algo= fp8-param-gather
        num-layers-at-start-in-bf16= num-layers-at-end-in-bf16= use-precision-aware-optimizer
        main-grads-dtype= main-params-dtype= exp-avg-dtype= exp-avg-sq-dtype= moe-router-dtype=
        muon-fp32-matmul-prec= deterministic-mode megatron-fsdp-main-params-dtype=
        megatron-fsdp-main-grads-dtype= megatron-fsdp-grad-comm-dtype=
    """,
    "the loss scale of fp16 is always dynamic, and halves at each overflow": """
        loss-scale= min-loss-scale= hysteresis=
    """,
    REPORTING_ONLY: """
        log-throughput log-progress log-params-norm log-num-zeros-in-grad log-energy log-straggler
        log-timers-to-tensorboard log-memory-to-tensorboard log-validation-ppl-to-tensorboard
        log-world-size-to-tensorboard log-batch-size-to-tensorboard log-memory-interval=
        no-log-loss-scale-to-tensorboard no-log-learnig-rate-to-tensorboard logging-level=
        tensorboard-log-interval= tensorboard-queue-size= timing-log-level= timing-log-option=
        no-barrier-with-level-1-timing wandb-exp-name= wandb-save-dir= wandb-entity= no-one-logger
        moe-per-layer-logging record-memory-history memory-snapshot-path= config-logger-dir=
    """,
    "log.profile_steps turns the profiler on": """
        profile profile-step-start= profile-step-end= profile-ranks= use-pytorch-profiler
        nvtx-ranges
    """,
    "checkpoints are megalm's own, always whole, and load in any layout": """
        ckpt-format= dist-ckpt-format= use-dist-ckpt auto-detect-ckpt-format async-save
        use-persistent-ckpt-worker ckpt-fully-parallel-save no-ckpt-fully-parallel-save
        ckpt-fully-parallel-load ckpt-assume-constant-structure dist-ckpt-strictness=
        dist-ckpt-optim-fully-reshardable dist-ckpt-workers= no-save-optim no-save-rng no-load-rng
        async-strategy= async-ckpt-use-cpu-shm verify-integrity
    """,
    "megalm always does so": """
        calculate-per-token-loss exit-signal-handler override-opt-param-scheduler
    """,
    "megalm has its own checks of a run's health": """
        no-check-for-nan-in-loss-and-grad check-for-spiky-loss check-for-large-grads rerun-mode=
        check-weight-hash-across-dp-replicas-interval= test-mode
    """,
    "the order of samples is megalm's": "dataloader-type= no-data-sharding",
    "the launcher decides the processes": "local-rank=",
    NO_EFFECT: """
        data-impl= tiktoken-pattern= tiktoken-num-special-tokens= enable-experimental
        enable-full-sharding-in-hsdp
    """,
}

# The flags that are refused with advice. Any flag that is in no table is refused without it.
REFUSED = {
    "iterations-to-skip": "give train.skip_steps=FIRST-LAST in its place",
    "skip-train": "`megalm eval` scores a model",
    "use-checkpoint-args": "give the model's flags in its place",
    "ckpt-step": "in its place, name that checkpoint's folder in --pretrained-checkpoint",
    "trust-remote-code": "no remote code is run. Leave it out, since a tokenizer.json needs none",
    "spec": "no layer is built from a module's name",
    "yaml-cfg": "give the settings as flags",
    "decrease-batch-size-if-needed": "the global batch stays fixed on any number of GPUs",
}
