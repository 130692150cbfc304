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

from megalm.config.blt import BltConfig
from megalm.config.data import DataConfig
from megalm.config.models import BertConfig, GptConfig
from megalm.config.paths import expand_path
from megalm.config.section import BelowOne, Section, Share
from megalm.config.shape import rounded_up
from megalm.errors import UserError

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
    seed: NonNegativeInt = 1
    timeout_minutes: PositiveFloat | None = 10.0
    time_limit_minutes: PositiveFloat | None = None
    exit_margin_minutes: NonNegativeFloat | None = None


class TokenizerConfig(Section):
    name: str


class TrainConfig(Section):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    hours: PositiveFloat | None = None
    stop_after: PositiveInt | None = None
    global_batch_size: PositiveInt = 256
    micro_batch_size: PositiveInt = 16
    fit_micro_batch: bool = False
    precision: Precision = "bf16"
    kernels: Literal["auto", "te", "torch"] = "auto"
    compile: bool | None = None
    cuda_graphs: bool = False
    recompute: Literal["none", "selective", "full"] = "none"
    init_from: str | None = None
    rewind_to: PositiveInt | None = None
    skip_steps: StepRange | None = None
    accept_changes: tuple[Literal["model", "tokenizer", "data"], ...] = ()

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
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.01
    decay_all: bool | None = None
    decay_ignores_peak: bool = False
    clip: NonNegativeFloat = 1.0
    initial_loss_scale: float = Field(default=2.0**16, ge=1)
    loss_scale_window: PositiveInt = 1000


class ScheduleConfig(Section):
    kind: Literal["cosine", "linear", "constant", "wsd", "wsd_inverse", "inverse_power"] = "cosine"
    hours: PositiveFloat | None = None
    warmup_steps: NonNegativeInt = 100
    warmup_share: Share | None = None
    warmup_from_zero: bool = True
    final_ratio: Share = 0.1
    final_lr: NonNegativeFloat | None = None
    floor_steps: NonNegativeInt = 0
    floor_share: Share | None = None
    decay_share: float = Field(default=0.1, gt=0, le=1)
    cycle_share: PositiveFloat = 1.0
    power: PositiveFloat | None = None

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
    pipeline: PositiveInt = 1
    sequence: bool = False
    interleave: PositiveInt = 1
    stage_layers: tuple[NonNegativeInt, ...] | None = None
    overlap: bool = True


class CheckpointConfig(Section):
    every: PositiveInt = 500
    keep: PositiveInt | None = 3
    keep_every: PositiveInt | None = None
    keep_best: bool = False
    copy_to: str | None = None


class EvalConfig(Section):
    every: PositiveInt = 500
    batches: PositiveInt | None = 20
    abort_above: PositiveFloat | None = None
    abort_after_hours: NonNegativeFloat = 0.0


class LogConfig(Section):
    every: PositiveInt = 10
    tensorboard: bool = False
    wandb_project: str | None = None
    peak_tflops: PositiveFloat | None = None
    profile_steps: StepRange | None = None


class RunConfig(Section):
    """Everything that defines a run. `docs/config.md` describes each key."""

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

    @model_validator(mode="after")
    def _rows_fit_the_model(self) -> Self:
        length, model = self.data.seq_length, self.model
        if length < model.shortest_row():
            raise ValueError(
                f"data.seq_length ({length}) leaves no room for text; "
                f"this model needs at least {model.shortest_row()}"
            )
        if (longest := model.longest_row()) and length > longest:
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
            raise UserError(
                f"The tokenizer {self.tokenizer.name} has {tokenizer_size} token ids, beyond the "
                f"vocabulary of {self.model.vocab_size} (model.vocab_size). Raise it, or set it to "
                "null."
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
