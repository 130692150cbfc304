"""The `phases` and `anneal` sections."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_serializer,
    model_validator,
)

from megalm.config.data import CheckedBlend
from megalm.config.progress import Progress
from megalm.config.rope import RopeScaling
from megalm.config.section import EXECUTION, Section, Share
from megalm.config.training import MicroBatch, Trained


class _PhaseSection(Section):
    """A section of a phase. Its keys default to None, which keeps the value that the run has."""

    def changes(self) -> dict[str, Any]:
        """Return the keys that the phase sets, with their values."""
        return {key: value for key, value in vars(self).items() if value is not None}

    @model_serializer(mode="wrap")
    def _dump_only_changes(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        changes = self.changes()
        return {key: value for key, value in dump(self).items() if key in changes and value != {}}


class PhaseData(_PhaseSection):
    """The `data` keys that a phase can change."""

    blend: CheckedBlend | None = None
    """The phase's `data.blend`."""
    seq_length: PositiveInt | None = None
    """The phase's `data.seq_length`."""


class PhaseTrain(_PhaseSection):
    """The `train` keys that a phase can change."""

    global_batch_size: PositiveInt | None = None
    """The phase's `train.global_batch_size`."""
    micro_batch_size: MicroBatch | None = None
    """The phase's `train.micro_batch_size`."""
    only: Trained = None
    """The phase's `train.only`. Here `null` is a change: it has all weights trained."""

    def changes(self) -> dict[str, Any]:
        """Return the keys that the phase sets, and among them an `only` that is set to None."""
        changes = super().changes()
        if "only" in self.model_fields_set:
            changes["only"] = self.only
        return changes


class PhaseMasking(Section):
    """The `model.masking` keys that a phase can change."""

    rate: float = Field(gt=0, le=1)
    """The phase's `model.masking.rate`, for BERT. Held-out text keeps the first phase's. Default:
    none."""


class PhaseModel(_PhaseSection):
    """The `model` keys that a phase can change."""

    rope_base: PositiveFloat | None = None
    """The phase's `model.rope_base`."""
    local_rope_base: PositiveFloat | None = None
    """The phase's `model.local_rope_base`."""
    rope_scaling: RopeScaling | None = None
    """The phase's `model.rope_scaling`, with all of its keys."""
    masking: PhaseMasking | None = None


class Phase(_PhaseSection):
    """One entry of `phases`: when the phase begins, and which keys it changes."""

    from_step: PositiveInt | None = None
    """The first step of a [phase](phases.md), counted from 1. `phases` is a list, so an override
    names a phase by its number, from 0, as in `phases.0.from_step`."""
    from_tokens: PositiveInt | None = None
    """In place of `from_step`: the phase begins once so many tokens have been trained on."""
    data: PhaseData = PhaseData()
    train: PhaseTrain = PhaseTrain()
    model: PhaseModel = PhaseModel()

    @model_validator(mode="after")
    def _check_one_boundary(self) -> Self:
        if (self.from_step is None) == (self.from_tokens is None):
            raise ValueError("a phase needs from_step or from_tokens, and not both")
        return self

    def has_begun(self, progress: Progress) -> bool:
        """Return whether the step after `progress` is in this phase or a later one."""
        if self.from_step:
            return progress.step + 1 >= self.from_step
        return progress.tokens >= (self.from_tokens or 0)


class AnnealConfig(Section):
    """The `anneal` section: a run that branches from a checkpoint and decays the learning rate."""

    checkpoint: Annotated[str | None, EXECUTION] = None
    """The checkpoint to [anneal](phases.md#an-anneal) from, or a run folder for its last one. The
    anneal is a new run in `run.dir`."""
    steps: PositiveInt | None = None
    """The anneal's length in steps. Default: a tenth of the steps before the checkpoint."""
    final_ratio: Share = 0.0
    """The learning rate at the anneal's end, as a share of `anneal.lr`."""
    blend: Annotated[CheckedBlend | None, EXECUTION] = None
    """The anneal's training data, as in `data.blend`. Default: that of the checkpoint's phase."""
    lr: NonNegativeFloat | None = None
    """The learning rate that the anneal starts from. Default: that at the checkpoint."""
    after_phases: NonNegativeInt | None = None
    """How many of `phases` had begun at the checkpoint. Default: set by megalm."""
    after_step: NonNegativeInt | None = None
    """The checkpoint's step. Default: set by megalm."""
    ramp_size: PositiveInt | None = None
    """The batch size at which an unfinished ramp stood at the checkpoint. Default: set by
    megalm."""

    @model_validator(mode="after")
    def _check_checkpoint_is_set(self) -> Self:
        if self.checkpoint is None and (self.steps or self.final_ratio or self.blend or self.lr):
            raise ValueError("an anneal needs anneal.checkpoint")
        return self
