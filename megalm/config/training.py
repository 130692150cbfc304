"""The sections that say how long a run trains, on what ranks, and what it saves and reports."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from megalm.config.section import EXECUTION, ONE_JOB, SAMPLE_ORDER, Section
from megalm.limits import MOST_RAMP_SIZES

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
RUN_LENGTHS = ("steps", "tokens", "epochs", "hours")  # the `train` keys that can end a run
_DEFAULT_STEPS = 1000
_UNLIMITED_STEPS = 1 << 62
# One step, or two with `-`, `,` or `..` between them. Brackets may enclose them.
_STEP_RANGE = re.compile(r"[\[(]?(?P<first>\d+)(?:\s*(?:[-,]|\.\.)\s*(?P<last>\d+))?[\])]?")


def _parse_step_range(value: Any) -> tuple[int, int]:
    """Return the first and the last step of a range such as `1001-1200`."""
    if match := _STEP_RANGE.fullmatch(str(value)):
        first = int(match["first"])
        last = int(match["last"]) if match["last"] else first
        if 0 < first <= last:
            return first, last
    raise ValueError(f"expected the first and last step, as in 1001-1200; got {value!r}")


class AutoMicroBatch(int):
    """The micro-batch size `auto`. Until a size is chosen it counts as 1, which suits any batch."""


def _parse_micro_batch_size(value: Any, validate_as_int: Callable[[Any], int]) -> int:
    if isinstance(value, AutoMicroBatch) or str(value).strip().lower() == "auto":
        return AutoMicroBatch(1)
    try:
        return validate_as_int(value)
    except ValidationError:
        raise ValueError(f"expected a whole number above 0, or auto; got {value!r}") from None


def _parse_fsdp(value: Any) -> bool | int | str:
    """Accept a switch, `auto` or a group's size. 1 is true and 0 is false, as in any switch."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, int) and value >= 0:
        return value if value > 1 else bool(value)
    raise ValueError(f"expected true, false, auto or the number of ranks in a group; got {value!r}")


def _split_ramp_text(value: Any) -> Any:
    """Accept a batch ramp as one text with commas or spaces, as Megatron's flag has it."""
    if isinstance(value, str):
        return re.split(r"[,\s]+", value.strip())
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


MicroBatch = Annotated[
    PositiveInt,
    WrapValidator(_parse_micro_batch_size),
    PlainSerializer(lambda size: "auto" if isinstance(size, AutoMicroBatch) else size),
]
Trained = Annotated[Literal["embeddings"] | None, BeforeValidator(_lower_case)]
StepRange = Annotated[tuple[int, int], BeforeValidator(_parse_step_range)]
Ramp = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(_split_ramp_text)]


class RunSection(Section):
    """The `run` section: the run's folder and seed, and the time limits of a job."""

    dir: Annotated[str, EXECUTION]
    """The [run folder](run-folder.md), which takes the checkpoints and the metrics.
    Default: `runs/` and the file's name."""
    seed: Annotated[NonNegativeInt, SAMPLE_ORDER] = 1
    """The seed of the random weights, the sample order, masks, dropout and a random split."""
    timeout_minutes: Annotated[PositiveFloat | None, EXECUTION] = 10.0
    """Minutes after which a [dead or stuck rank](resume-reference.md#faults) ends the job; `null`
    turns this check off."""
    time_limit_minutes: Annotated[PositiveFloat | None, EXECUTION] = None
    """Minutes that the job may take, if Slurm leaves it no fewer. When they run out during
    training, it saves and exits with status 0. Default: Slurm's."""
    exit_margin_minutes: Annotated[NonNegativeFloat | None, EXECUTION] = None
    """Minutes that the job aims to leave unused before its time limit. Default: a tenth of the
    job's time, at most 5."""


class TrainConfig(Section):
    """The `train` section: the run's length, batch, precision, kernels and initial weights."""

    steps: PositiveInt | None = None
    """The run's length in optimizer steps. Of steps, tokens, epochs and hours, the first that is
    reached ends the run. An override of one of the first three replaces the file's other two.
    Default: 1000, unless another length is set."""
    tokens: PositiveInt | None = None
    """The run's length in the tokens that it trains on, without padding; for BLT, bytes."""
    epochs: PositiveFloat | None = None
    """The run's length in epochs. For pre-masked data, one is `data.shards_per_epoch` shards."""
    hours: PositiveFloat | None = None
    """The run's length in hours of training, summed over all of its jobs. `schedule.hours` makes
    the learning rate follow them."""
    stop_after: Annotated[PositiveInt | None, ONE_JOB] = None
    """Saves and exits with status 0 after this step. The schedule stays that of the whole run."""
    global_batch_size: PositiveInt = 256
    """The number of samples in one optimizer step, over all ranks."""
    rampup_batch_size: Ramp | None = None
    """A [batch ramp](phases.md#a-batch-ramp), as in Megatron: the first size, the increment, and
    the samples over which it rises to `train.global_batch_size`."""
    micro_batch_size: Annotated[MicroBatch, EXECUTION] = 16
    """The number of samples in one forward pass on one replica. Gradient accumulation makes up the
    global batch, so this trades memory for speed. `auto` takes [the largest that is estimated to
    fit](layouts.md#the-micro-batch)."""
    fit_micro_batch: Annotated[bool, EXECUTION] = False
    """Lowers the micro-batch size until it divides each replica's share of the global batch."""
    precision: Precision = "bf16"
    """The arithmetic: `fp32`, or mixed precision in `bf16`, `fp16` or [`fp8`](kernels.md#fp8).
    Gradient sums, master weights and the optimizer's moments are always fp32."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, the squared log of the softmax's denominator, which keeps the
    logits small. It enters the gradient, and not the reported loss."""
    kernels: Annotated[Literal["auto", "te", "torch", "mixed"], EXECUTION] = "auto"
    """The [kernel set](kernels.md): Transformer Engine (`te`), `torch`, `torch`'s compiled layers
    around Transformer Engine's attention (`mixed`), or megalm's choice among those that work
    (`auto`)."""
    compile: Annotated[bool | None, EXECUTION] = None
    """Whether the layers use `torch.compile`. Default: true on a GPU, if compiling works."""
    cuda_graphs: Annotated[bool | None, EXECUTION] = None
    """Replays micro-batches as [CUDA graphs](kernels.md#cuda-graphs), where the run can have them.
    Default: true, unless `train.compile` is false."""
    recompute: Annotated[Literal["none", "selective", "full"], EXECUTION] = "none"
    """[Activation checkpointing](layouts.md#activation-checkpointing), which trades time for
    memory. The backward pass computes again whole layers (`full`), the attention core (`selective`)
    or nothing (`none`)."""
    recompute_layers: Annotated[PositiveInt | None, EXECUTION] = None
    """Under `train.recompute=full`, how many of each stage's first layers are computed again.
    Default: all."""
    init_from: str | None = None
    """The weights that a new run starts from: a run, a checkpoint, a [Hugging Face folder or
    name](initial-weights.md), a [checkpoint of Megatron-LM or
    NeMo](megatron-lm.md#checkpoints), or the files of Meta's BLT code."""
    only: Trained = None
    """`embeddings` trains [the word embeddings and the output layer
    alone](phases.md#the-embeddings-first), and freezes the rest. Default: all weights."""
    init_zero_centered: Annotated[bool | None, EXECUTION] = None
    """For a Megatron checkpoint that records no arguments: whether its norms hold their gains less
    1, as under `--apply-layernorm-1p`. Default: no, but a checkpoint whose gains seem to be
    stored so is refused."""
    init_rope_interleaved: Annotated[bool, EXECUTION] = False
    """For a Megatron checkpoint that records no arguments: whether it was trained with
    `--rotary-interleaved`."""
    init_harmless_args: Annotated[tuple[str, ...], EXECUTION] = ()
    """For a Megatron checkpoint: [recorded arguments](dialects.md#recorded-arguments)
    that megalm does not know, and that you know to leave the model's function alone."""
    rewind_to: Annotated[PositiveInt | None, ONE_JOB] = None
    """[Goes back](cluster.md#loss-spikes), once, to the last checkpoint up to this step."""
    skip_steps: StepRange | None = None
    """Skips the samples of these steps, given as first and last, as in `1101-1300`."""
    accept_changes: Annotated[tuple[Literal["model", "tokenizer", "data"], ...], ONE_JOB] = ()
    """Lets a run [resume](cluster.md#resuming) despite changes, as in `model,tokenizer,data`."""

    @field_validator("init_harmless_args", mode="before")
    @classmethod
    def _split_argument_names(cls, value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(",", " ").split()
        return value or ()

    @field_validator("accept_changes", mode="before")
    @classmethod
    def _split_accepted_changes(cls, value: Any) -> Any:
        if isinstance(value, str):
            return re.findall(r"\w+", value.lower())
        return value or ()

    @model_validator(mode="before")
    @classmethod
    def _add_default_length(cls, values: Any) -> Any:
        if isinstance(values, dict) and all(values.get(key) is None for key in RUN_LENGTHS):
            return values | {"steps": _DEFAULT_STEPS}
        return values

    @model_validator(mode="after")
    def _check_batch_ramp(self) -> Self:
        if self.rampup_batch_size is None:
            return self
        first_size, increment, _ = self.rampup_batch_size
        total_rise = self.global_batch_size - first_size
        if total_rise < 0 or total_rise % increment:
            raise ValueError(
                f"train.rampup_batch_size starts at {first_size} and rises by {increment}, and so "
                f"never is train.global_batch_size ({self.global_batch_size})"
            )
        size_count = total_rise // increment + 1
        if size_count > MOST_RAMP_SIZES:
            raise ValueError(
                f"train.rampup_batch_size goes through {size_count:,} batch sizes, and the limit "
                f"is {MOST_RAMP_SIZES:,}. Raise its increment"
            )
        return self

    @model_validator(mode="after")
    def _check_recompute_layers(self) -> Self:
        if self.recompute_layers and self.recompute != "full":
            raise ValueError("train.recompute_layers needs train.recompute=full")
        return self

    @model_validator(mode="after")
    def _check_mixed_kernels_are_compiled(self) -> Self:
        if self.kernels == "mixed" and self.compile is False:
            raise ValueError(
                "train.kernels=mixed uses compiled layers, so train.compile cannot be false"
            )
        return self

    def ramp_batch_size(self, samples: int) -> int | None:
        """Return the ramp's batch size after so many samples, or None if no ramp is under way."""
        if self.rampup_batch_size is None:
            return None
        first_size, increment, ramp_samples = self.rampup_batch_size
        total_increments = (self.global_batch_size - first_size) // increment
        if total_increments == 0 or samples >= ramp_samples:
            return None
        increments = samples * total_increments // ramp_samples
        return first_size + increments * increment

    def next_ramp_samples(self, samples: int) -> int | None:
        """Return the count of samples at which the batch next rises, or None if it never will."""
        size = self.ramp_batch_size(samples)
        if self.rampup_batch_size is None or not size:
            return None
        first_size, increment, ramp_samples = self.rampup_batch_size
        next_rise = size + increment - first_size
        total_rise = self.global_batch_size - first_size
        return math.ceil(Fraction(next_rise * ramp_samples, total_rise))

    @property
    def max_steps(self) -> int:
        """The value of `steps`, or a number that is never reached if `steps` is not set.

        Once epochs have been turned into steps, `steps` is unset only if tokens or hours end the
        run.
        """
        return self.steps or _UNLIMITED_STEPS

    @property
    def last_step(self) -> int:
        """The last step that this job may take, by `steps` and `stop_after`."""
        if self.stop_after is None:
            return self.max_steps
        return min(self.stop_after, self.max_steps)


class ParallelConfig(Section):
    """The `parallel` section. Data parallelism has no key, as it takes all remaining ranks."""

    tensor: PositiveInt = 1
    """Tensor parallelism: the number of ranks that split each layer's matrices."""
    pipeline: PositiveInt = 1
    """Pipeline parallelism: the number of ranks that the layers are divided over."""
    context: PositiveInt = 1
    """Context parallelism: the number of ranks that split each micro-batch's tokens."""
    expert: PositiveInt = 1
    """Expert parallelism: the number of ranks that each layer's experts are divided over. They are
    taken from the data- and context-parallel ranks."""
    fsdp: Annotated[bool | int | Literal["auto"], BeforeValidator(_parse_fsdp)] = False
    """Full sharding: the data- and context-parallel ranks divide the weights and gradients too. A
    number above 1 shards within groups of that size, adjusted to fit the ranks. `auto` decides by
    the estimate of GPU memory."""
    sequence: bool = False
    """Sequence parallelism: the tensor ranks also split the tokens in norms and dropout. A
    model with experts has it even if this is false."""
    interleave: PositiveInt = 1
    """The number of stages on each pipeline rank, which Megatron calls virtual pipeline stages."""
    stage_layers: tuple[NonNegativeInt, ...] | None = None
    """The number of layers in each of the pipeline x interleave stages, in forward order. Default:
    balanced by cost."""
    overlap: bool = True
    """Overlaps compute with gradient reduction, weight gathering, interleaved transfers and, where
    it can, the [tensor ranks' collectives](speed-reference.md#tensor-parallelism). FSDP's exchanges
    overlap even if this is false."""

    @property
    def replica_ranks(self) -> int:
        """The number of ranks in one replica, which work on the same micro-batch."""
        return self.tensor * self.context * self.pipeline


class CheckpointConfig(Section):
    """The `checkpoint` section: when to save, and which checkpoints to keep."""

    every: PositiveInt = 500
    """Steps between checkpoints. A job that ends without a fault also saves its last step."""
    every_minutes: PositiveFloat | None = None
    """Also saves once so many minutes have passed since the last save, or the job's start."""
    keep: PositiveInt | None = 3
    """Keeps so many of the latest checkpoints; `null` keeps all."""
    keep_every: PositiveInt | None = None
    """Also keeps the first checkpoint at or after each multiple of so many steps."""
    keep_best: bool = True
    """Also keeps the checkpoint with the lowest validation loss, of those at an evaluation."""
    copy_to: str | None = None
    """An fsspec URL that [checkpoints are copied to](cluster.md#checkpoints), and resumed from."""


class LogConfig(Section):
    """The `log` section: which metrics are written, where, and how often."""

    every: PositiveInt = 10
    """Steps between training metrics in the log and in `metrics.jsonl`. Step 1 and the run's last
    step have them too."""
    layer_grad_norms: bool = False
    """Also logs [each layer's gradient norm](run-folder.md#training-metrics), as
    `grad_norm_by_layer`."""
    tensorboard: bool = False
    """Also writes the metrics to `tensorboard/` in the run folder; needs `megalm[tensorboard]`."""
    wandb_project: str | None = None
    """Also sends the metrics to this Weights & Biases project; needs `megalm[wandb]`."""
    peak_tflops: PositiveFloat | None = None
    """One GPU's dense 16-bit peak in TFLOP/s, for the MFU. The speed estimates of `megalm check`
    and `megalm plan` assume an H100 unless you set it. Default: known for the A100, RTX A6000,
    L40S, H20, H100, H200, B200, B300, GB200 and GB300."""
    profile_steps: StepRange | None = None
    """[Profiles](kernels.md#profiling) these steps, given as first and last, as in `20-22`."""


class ExportConfig(Section):
    """The `export` section."""

    at_end: bool = False
    """[Exports](hugging-face.md#exporting) the finished model to `export/` in the run folder."""
