"""The `optimizer` and `schedule` sections."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megalm.config.section import KEEP_ON_RESUME, RECIPE, BelowOne, Section, Share


class OptimizerConfig(Section):
    """The `optimizer` section: the update rule, gradient clipping and fp16's loss scale."""

    name: Annotated[Literal["adamw", "muon"], RECIPE] = "adamw"
    """`adamw`, or [`muon`](training.md#muon) for the matrices of attention and MLPs and AdamW for
    the rest."""
    lr: NonNegativeFloat = 6e-4
    """The peak learning rate, of AdamW and Muon alike. A run that continues a model of its own
    family has a [lower default for a wide model](adapting.md#the-learning-rate)."""
    embedding_lr: NonNegativeFloat | None = None
    """The peak learning rate of a BERT's or a GPT's word embeddings. Default: `optimizer.lr`."""
    head_lr: NonNegativeFloat | None = None
    """The peak learning rate of a BERT's or a GPT's untied output matrix. Default:
    `optimizer.embedding_lr`."""
    momentum: BelowOne = 0.95
    """The decay rate of Muon's momentum."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """The decay rates of AdamW's first and second moment."""
    eps: PositiveFloat = 1e-8
    """The epsilon that AdamW adds to the root of its second moment."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay: an update shrinks a decaying weight by this x its learning rate."""
    decay_all: bool | None = None
    """Whether weight decay also applies to biases and norms. Default: false; BLT: true."""
    decay_embeddings: bool = True
    """Whether weight decay applies to the embedding tables, BLT's n-gram tables among them. An
    untied output matrix always decays."""
    decay_ignores_peak: bool = False
    """Makes each update shrink the weights by the weight decay x learning rate / `optimizer.lr`."""
    clip: NonNegativeFloat = 1.0
    """Gradient clipping: the largest global norm that a gradient keeps; 0 for no limit."""
    initial_loss_scale: float = Field(default=2.0**16, ge=1)
    """The factor on the loss at the start of an fp16 run. It halves at each overflow, down to 1."""
    loss_scale_window: PositiveInt = 1000
    """Steps without an overflow after which the loss scale doubles."""

    @model_validator(mode="after")
    def _check_momentum_needs_muon(self) -> Self:
        default_momentum = OptimizerConfig.model_fields["momentum"].default
        if self.name != "muon" and self.momentum != default_momentum:
            raise ValueError(
                "optimizer.momentum applies only with optimizer.name=muon; AdamW's is the first of "
                "optimizer.betas"
            )
        return self


class ScheduleConfig(Section):
    """The `schedule` section: how the learning rate rises and falls during the run."""

    kind: Literal["cosine", "linear", "constant", "wsd", "wsd_inverse", "inverse_power"] = "cosine"
    """How the learning rate falls after the warmup: `cosine`, `linear`, `constant`, `wsd` (stable,
    then by `schedule.decay_shape`), `wsd_inverse` (Meta's `wsd`, whose decay can stop far above the
    final rate), or `inverse_power` (as a negative power of the step)."""
    hours: PositiveFloat | None = None
    """Makes the schedule follow the clock, and span so many hours. If it equals `train.hours`, an
    override of that moves both."""
    samples: PositiveInt | None = None
    """Makes the schedule follow the count of samples, and span so many, whatever the run's length.
    After them the rate stays at its final value."""
    warmup_samples: NonNegativeFloat | None = None
    """The warmup under `schedule.samples`, in samples. Default: `schedule.warmup_share` of them,
    or `schedule.warmup_steps` global batches."""
    initial_lr: NonNegativeFloat = 0.0
    """The learning rate that the warmup rises from."""
    warmup_steps: NonNegativeInt = 100
    """Steps over which the learning rate rises linearly from `schedule.initial_lr` to its peak. A
    [short run](training.md#learning-rate-and-warmup) may take fewer."""
    warmup_share: Share | None = None
    """The warmup as a share of the schedule, 0 to 1, in place of `schedule.warmup_steps`."""
    warmup_deadline: Annotated[float | None, Field(gt=0, le=1), KEEP_ON_RESUME] = None
    """The share of `train.hours` by which the warmup is over, however few steps were made.
    Default: 0.5 in a new run with `train.hours` and without `schedule.hours`."""
    warmup_from_zero: bool = True
    """Whether the first update has the rate `schedule.initial_lr`. If not, update *k*, counted
    from 0, is (*k* + 1) / (warmup + 1) of the way from that rate to the peak."""
    final_ratio: Share = 0.1
    """The final learning rate, which the schedule decays towards, as a share of the peak."""
    final_lr: NonNegativeFloat | None = None
    """The final learning rate itself, in place of `schedule.final_ratio`."""
    final_embedding_lr: NonNegativeFloat | None = None
    """The final learning rate for `optimizer.embedding_lr`. Default: as `schedule.final_lr` or
    `schedule.final_ratio` gives it."""
    floor_steps: NonNegativeInt = 0
    """The steps at the end of the run that stay at the final learning rate. Under `constant`, that
    is the peak."""
    floor_share: Share | None = None
    """The share of the run, 0 to 1, at the final learning rate, in place of `floor_steps`."""
    decay_share: float = Field(default=0.1, gt=0, le=1)
    """For the `wsd` kinds, the share of the schedule in which the learning rate decays: above 0,
    and at most 1."""
    decay_shape: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    """For `wsd`, the curve of the decay: `linear`, `cosine`, `exponential` or `minus_sqrt`."""
    cycle_share: float = Field(default=1.0, ge=1e-9)
    """For `cosine` and `wsd_inverse`, the length of one cycle as a share of the run."""
    power: PositiveFloat | None = None
    """The exponent of the step under `inverse_power`, or of the progress under `cosine`. Default:
    0.5; `cosine`: 1."""

    @model_validator(mode="after")
    def _check_keys_suit_kind(self) -> Self:
        if self.power and self.kind not in ("cosine", "inverse_power"):
            raise ValueError(f"schedule.power does not apply to the kind {self.kind}")
        if self.cycle_share != 1 and self.kind not in ("cosine", "wsd_inverse"):
            raise ValueError(f"schedule.cycle_share does not apply to the kind {self.kind}")
        if self.decay_shape != "linear" and self.kind != "wsd":
            raise ValueError(f"schedule.decay_shape does not apply to the kind {self.kind}")
        return self

    @model_validator(mode="after")
    def _check_keys_suit_unit(self) -> Self:
        """Refuse keys that do not suit what the schedule follows: steps, samples or the clock."""
        if self.warmup_samples is not None and not self.samples:
            raise ValueError("schedule.warmup_samples needs schedule.samples")
        counts_steps = self.floor_steps or self.floor_share or not self.warmup_from_zero
        if self.samples and (self.hours or counts_steps):
            raise ValueError(
                "with schedule.samples use no hours, floor_steps, floor_share or "
                "warmup_from_zero=false"
            )
        cycles_in_steps = self.kind == "wsd_inverse"
        if self.hours and (counts_steps or cycles_in_steps or self.warmup_share is None):
            raise ValueError(
                "with schedule.hours nothing is counted in steps: set schedule.warmup_share, and "
                "use no floor_steps, floor_share, warmup_from_zero=false or kind=wsd_inverse"
            )
        return self
