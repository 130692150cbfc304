"""`RunConfig`, and its sections other than `model` and `data`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from megalm.config.data import DataConfig
from megalm.config.model import rounded_up
from megalm.config.paths import expand_path
from megalm.config.section import BelowOne, Section, Share
from megalm.config.stack import BertConfig, GptConfig
from megalm.errors import UserError
from megalm.models.blt.config import BltConfig
from megalm.urls import tree_without_secrets

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
RUN_LENGTHS = ("steps", "epochs", "hours")
_FP8_MULTIPLE = 16


def _step_range(value: Any) -> tuple[int, int]:
    found = re.fullmatch(r"[\[(]?(\d+)(?:\s*(?:[-,]|\.\.)\s*(\d+))?[\])]?", str(value))
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise ValueError(f"expected the first and last step, as in 1001-1200; got {value!r}")
    return int(found[1]), int(found[2] or found[1])


StepRange = Annotated[tuple[int, int], BeforeValidator(_step_range)]


class RunSection(Section):
    dir: str
    """The [run folder](training.md#the-run-folder). Default: `runs/` and the file's name."""
    seed: NonNegativeInt = 1
    """Decides the initial weights, sample order, masks, dropout and a random split."""
    timeout_minutes: PositiveFloat | None = 10.0
    """A job in which a rank is [dead or stuck](cluster.md#faults) for this long ends; `null` for
    never."""
    time_limit_minutes: PositiveFloat | None = None
    """The job saves and exits with status 0 before this much time has passed. Default: Slurm's."""
    exit_margin_minutes: NonNegativeFloat | None = None
    """By how much it aims to be early. Default: a tenth of the job's time, at most 5."""


class TokenizerConfig(Section):
    name: str
    """A [hub name, folder or file](tokenizers.md). Default: required, unless `train.init_from` is a
    Hugging Face model; BLT: `bytes`."""


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """The run's length, which also shapes the schedule. Of the three, the first that is reached
    ends the run. An override of the steps replaces the file's epochs, and the reverse. Default:
    1000, without the next two."""
    epochs: PositiveFloat | None = None
    """The length in passes over the data; for pre-masked data, in shards."""
    hours: PositiveFloat | None = None
    """The length by the clock, over all of the run's starts."""
    stop_after: PositiveInt | None = None
    """Save and exit with status 0 after this step; the schedule stays as it is."""
    global_batch_size: PositiveInt = 256
    """Rows in a step, over all ranks."""
    micro_batch_size: PositiveInt = 16
    """Rows in one forward pass. It changes memory and speed, not the gradient."""
    fit_micro_batch: bool = False
    """Lower the micro-batch until it divides each rank's rows."""
    precision: Precision = "bf16"
    """`fp32`, `bf16`, `fp16` or [`fp8`](kernels.md#fp8). Gradient sums, master weights and moments
    are always fp32."""
    kernels: Literal["auto", "te", "torch"] = "auto"
    """`auto`, `te` or `torch`; see [Kernels](kernels.md)."""
    compile: bool | None = None
    """Use `torch.compile`. Default: true on a GPU."""
    cuda_graphs: bool | None = None
    """Replay each micro-batch as a [CUDA graph](kernels.md#cuda-graphs). Default: true where the
    run can have them."""
    recompute: Literal["none", "selective", "full"] = "none"
    """`selective` recomputes the attention core; `full`, each whole layer."""
    init_from: str | None = None
    """A run, a checkpoint, a [Hugging Face folder or name](hugging-face.md#importing), or [Meta's
    BLT files](blt.md#metas-files), whose weights a new run starts from."""
    rewind_to: PositiveInt | None = None
    """[Go back](cluster.md#after-a-loss-spike), once, to the last checkpoint at or before this
    step."""
    skip_steps: StepRange | None = None
    """Pass over the data of these steps, as in `1101-1300`."""
    accept_changes: tuple[Literal["model", "tokenizer", "data"], ...] = ()
    """Resume despite [a changed](cluster.md#resuming) `model`, `tokenizer` or `data`."""

    @field_validator("accept_changes", mode="before")
    @classmethod
    def _is_a_list(cls, value: Any) -> Any:
        return re.findall(r"\w+", value.lower()) if isinstance(value, str) else value or ()

    @model_validator(mode="before")
    @classmethod
    def _has_a_length(cls, values: Any) -> Any:
        if isinstance(values, dict) and all(values.get(k) is None for k in RUN_LENGTHS):
            return values | {"steps": 1000}
        return values

    @property
    def most_steps(self) -> int:
        """Once the data is known, only a run that the clock alone ends has no `steps`."""
        return self.steps or 1 << 62

    @property
    def last_step(self) -> int:
        """Of this start."""
        return min(self.stop_after or self.most_steps, self.most_steps)

    def samples_skipped_at(self, step: int) -> int:
        first, last = self.skip_steps or (0, 0)
        return (last - first + 1) * self.global_batch_size if step == first else 0


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 6e-4
    """AdamW's peak rate."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """The decay of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of AdamW's second moment."""
    weight_decay: NonNegativeFloat = 0.01
    """Multiplied by the rate."""
    decay_all: bool | None = None
    """Also decay biases and norms. Default: false; BLT: true."""
    decay_ignores_peak: bool = False
    """Multiply the decay by the rate's share of the peak, not by the rate."""
    clip: NonNegativeFloat = 1.0
    """Limit on the gradient's global norm; 0 for none."""
    initial_loss_scale: float = Field(default=2.0**16, ge=1)
    """For fp16. It halves at each overflow."""
    loss_scale_window: PositiveInt = 1000
    """It doubles after this many clean steps."""


class ScheduleConfig(Section):
    kind: Literal["cosine", "linear", "constant", "wsd", "wsd_inverse", "inverse_power"] = "cosine"
    """`cosine`, `linear`, `constant`, `wsd` (warm-up, stable, linear decay), `wsd_inverse` (Meta's:
    1/rate grows linearly, and stops short of the floor), or `inverse_power` (of the step)."""
    hours: PositiveFloat | None = None
    """The curve follows the clock, and spans this long. If it equals `train.hours`, an override of
    that moves both."""
    warmup_steps: NonNegativeInt = 100
    """A linear ramp from 0, so the first update has rate 0. If it outlasts the run, a warning says
    so."""
    warmup_share: Share | None = None
    """In its place, as a share of the curve."""
    warmup_from_zero: bool = True
    """If false, update *k* has (*k* + 1) / (warm-up + 1) of the peak."""
    final_ratio: Share = 0.1
    """The rate at the end, as a share of the peak."""
    final_lr: NonNegativeFloat | None = None
    """In its place, as a rate."""
    floor_steps: NonNegativeInt = 0
    """The last steps, spent at that rate."""
    floor_share: Share | None = None
    """In their place, as a share of the run."""
    decay_share: float = Field(default=0.1, gt=0, le=1)
    """For the `wsd` kinds, the share of the steps spent decaying."""
    cycle_share: PositiveFloat = 1.0
    """For `cosine` and `wsd_inverse`, one cycle's share of the run."""
    power: PositiveFloat | None = None
    """The exponent of `inverse_power`, or of the progress under `cosine`. Default: 0.5; `cosine`:
    1."""

    @model_validator(mode="after")
    def _keys_belong_to_the_kind(self) -> Self:
        if self.power and self.kind not in ("cosine", "inverse_power"):
            raise ValueError(f"schedule.power does not apply to the kind {self.kind}")
        if self.cycle_share != 1 and self.kind not in ("cosine", "wsd_inverse"):
            raise ValueError(f"schedule.cycle_share does not apply to the kind {self.kind}")
        has_floor = self.floor_steps or self.floor_share
        counts_steps = has_floor or not self.warmup_from_zero or "wsd" in self.kind
        if self.hours and (counts_steps or self.warmup_share is None):
            raise ValueError(
                "with schedule.hours nothing is counted in steps: set schedule.warmup_share, and "
                "use no floor_steps, floor_share, warmup_from_zero=false or wsd kind"
            )
        return self


class ParallelConfig(Section):
    tensor: PositiveInt = 1
    """Must divide the heads, key-value heads and FFN size."""
    pipeline: PositiveInt = 1
    """Ranks that the layers are divided over."""
    sequence: bool = False
    """Also split norms and dropout over the tensor ranks."""
    interleave: PositiveInt = 1
    """Stages on each pipeline rank."""
    stage_layers: tuple[NonNegativeInt, ...] | None = None
    """Layers of each of the pipeline x interleave stages, in forward order. Default: balanced by
    cost."""
    overlap: bool = True
    """Overlap gradient reduction, weight gathering, interleaved transfers and, where it can, the
    [tensor ranks' collectives](kernels.md#tensor-parallelism) with compute."""


class CheckpointConfig(Section):
    every: PositiveInt = 500
    """Steps. The last step is always saved."""
    keep: PositiveInt | None = 3
    """How many of the latest to keep; `null` for all."""
    keep_every: PositiveInt | None = None
    """Also keep the first one at or after each multiple of this."""
    keep_best: bool = True
    """Also keep the one with the lowest validation loss, of those saved at an evaluation."""
    copy_to: str | None = None
    """An fsspec URL to [copy them to](cluster.md#checkpoints) and resume from."""


class EvalConfig(Section):
    every: PositiveInt = 500
    """Steps. The last step is always evaluated, on the test part too."""
    batches: PositiveInt | None = 20
    """The most global batches to score; `null` for the whole part."""
    abort_above: PositiveFloat | None = None
    """A validation loss above this saves the run and ends it with an error."""
    abort_after_hours: NonNegativeFloat = 0.0
    """Until then, any loss is accepted."""


class LogConfig(Section):
    every: PositiveInt = 10
    """Steps. The first and last are always logged."""
    tensorboard: bool = False
    """Also write to `tensorboard/` in the run folder; needs the `[tensorboard]` extra."""
    wandb_project: str | None = None
    """Also log to this W&B project; needs the `[wandb]` extra."""
    peak_tflops: PositiveFloat | None = None
    """One device's dense 16-bit peak, for MFU. Default: known for A100, H100, H200."""
    profile_steps: StepRange | None = None
    """[Trace](kernels.md#profiling) these steps, as in `20-22`."""


class ExportConfig(Section):
    at_end: bool = False
    """[Export](hugging-face.md#exporting) the finished model to `export/` in the run folder."""


class RunConfig(Section):
    """Everything that defines a run. `docs/config.md` is made of the strings under the keys."""

    run: RunSection
    model: Annotated[BertConfig | GptConfig | BltConfig, Field(discriminator="family")]
    tokenizer: TokenizerConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    export: ExportConfig = ExportConfig()

    @model_validator(mode="after")
    def _rows_fit_the_model(self) -> Self:
        length, model = self.data.seq_length, self.model
        if length < model.min_seq_length():
            raise ValueError(
                f"data.seq_length ({length}) leaves no room for text; "
                f"this model needs at least {model.min_seq_length()}"
            )
        if (longest := model.max_seq_length()) and length > longest:
            raise ValueError(f"data.seq_length ({length}) exceeds model.max_positions ({longest})")
        return self

    @model_validator(mode="after")
    def _tokenizer_suits_the_model(self) -> Self:
        if self.model.required_tokenizer not in (None, self.tokenizer.name):
            raise ValueError(
                f"a {self.model.family} model reads {self.model.required_tokenizer}, and "
                f"tokenizer.name is {self.tokenizer.name}; leave it out"
            )
        return self

    @model_validator(mode="after")
    def _widths_suit_fp8(self) -> Self:
        widths = self.model.matrix_widths(self.parallel.tensor)
        odd = [f"{name} is {size}" for name, size in widths.items() if size % _FP8_MULTIPLE]
        if odd and self.train.precision == "fp8":
            raise ValueError(
                f"train.precision=fp8 needs widths that are multiples of {_FP8_MULTIPLE} on each "
                f"tensor rank, and {', '.join(odd)}. Change that, or use bf16"
            )
        return self

    @model_validator(mode="after")
    def _the_schedule_has_a_length(self) -> Self:
        schedule = self.schedule
        is_endless = schedule.kind in ("constant", "inverse_power") and not schedule.warmup_share
        if not (self.train.steps or self.train.epochs or schedule.hours or is_endless):
            raise ValueError("a run of train.hours alone needs schedule.hours, or a constant rate")
        return self

    @property
    def run_dir(self) -> Path:
        return expand_path(self.run.dir, "run.dir")

    @property
    def cache_dir(self) -> Path:
        """By default beside the run folder, so that neighbouring runs share it."""
        if self.data.cache_dir is None:
            return self.run_dir.resolve().parent / ".megalm-cache"
        return expand_path(self.data.cache_dir, "data.cache_dir")

    @property
    def eval_samples(self) -> int | None:
        return self.eval.batches and self.eval.batches * self.train.global_batch_size

    def without_secrets(self) -> Self:
        """As it may be stored or shown."""
        return self.model_validate(tree_without_secrets(self.model_dump(mode="json")))

    def with_train(self, **changes: object) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update=changes)})

    def fitted(self, world_size: int) -> Self:
        """Under `train.fit_micro_batch`, with the largest micro-batch that the layout allows."""
        train, parallel = self.train, self.parallel
        replicas = max(world_size // (parallel.tensor * parallel.pipeline), 1)
        unit = replicas * (parallel.pipeline if parallel.interleave > 1 else 1)
        if not train.fit_micro_batch:
            return self
        sizes = range(min(train.micro_batch_size, train.global_batch_size), 0, -1)
        fitting = (size for size in sizes if train.global_batch_size % (size * unit) == 0)
        return self.with_train(micro_batch_size=next(fitting, 1))

    def check_vocabulary(self, tokenizer_size: int) -> None:
        if (self.model.vocab_size or tokenizer_size) < tokenizer_size:
            advice = "Raise it, or set it to null."
            if self.train.init_from:
                advice = (
                    f"The weights of train.init_from fix that size, and have no rows for added "
                    f"tokens. Use the tokenizer of {self.train.init_from}, or give that model the "
                    f"rows in transformers, with resize_token_embeddings({tokenizer_size}), and "
                    "save it with the new tokenizer."
                )
            raise UserError(
                f"The tokenizer {self.tokenizer.name} has {tokenizer_size} token ids, beyond the "
                f"vocabulary of {self.model.vocab_size} (model.vocab_size). {advice}"
            )

    def resolved(self, tokenizer_size: int, start: Section | None = None) -> Self:
        """This config with the model's defaults filled in, as a run folder stores it.

        `start` is the model whose weights the run starts from.
        """
        model, optimizer = self.model, self.optimizer
        sizes = model.derived_defaults(self.data.seq_length, start)
        sizes["vocab_size"] = model.vocab_size or rounded_up(tokenizer_size, model.vocab_multiple)
        if optimizer.decay_all is None:
            optimizer = optimizer.model_copy(update={"decay_all": model.decays_all})
        filled = {"model": model.model_copy(update=sizes), "optimizer": optimizer}
        return self.model_copy(update=filled)
