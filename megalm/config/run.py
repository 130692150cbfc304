"""`RunConfig`, which holds all sections of a config, and the checks that span several sections."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import PrivateAttr, SerializeAsAny, field_validator, model_validator

from megalm.config.data import DataConfig, parse_blend
from megalm.config.evaluation import EvalConfig
from megalm.config.families import family_table
from megalm.config.layer import divisors, round_up
from megalm.config.model import ModelConfig, StackConfig
from megalm.config.optimizer import OptimizerConfig, ScheduleConfig
from megalm.config.paths import expand_path
from megalm.config.phases import AnnealConfig, Phase
from megalm.config.progress import Progress
from megalm.config.section import ARCHITECTURE, EXECUTION, Section, cache_last_call
from megalm.config.training import (
    AutoMicroBatch,
    CheckpointConfig,
    ExportConfig,
    LogConfig,
    ParallelConfig,
    RunSection,
    TrainConfig,
)
from megalm.errors import UserError
from megalm.run_files import CONFIG
from megalm.urls import tree_without_secrets

_FP8_WIDTH_MULTIPLE = 16


@dataclass(frozen=True)
class Origin:
    """A record of where a config's values came from.

    It is not stored with the config, and two configs that differ only in their origin are equal.
    """

    # The dotted keys that overrides set.
    overridden: frozenset[str] = field(default=frozenset(), compare=False)
    # For a config translated from a dialect: the dialect's name for each of megalm's keys.
    dialect_keys: dict[str, str] = field(default_factory=dict, compare=False)
    # For such a config: the keys that the dialect leaves open, whose values are therefore assumed.
    assumed: frozenset[str] = field(default=frozenset(), compare=False)
    # The config's file with links resolved, if a run wrote it. It states that run's defaults too.
    run_file: Path | None = field(default=None, compare=False)
    # The `model` settings that `train.init_from` had when the config was read, by dotted key.
    initial_model_settings: dict[str, Any] | None = field(default=None, compare=False)

    def is_config_of(self, run: Path) -> bool:
        """Return whether the config was read from the `config.yaml` in this run folder."""
        return self.run_file == (run / CONFIG).resolve()

    def overrides(self, key: str) -> bool:
        """Return whether an override sets this key, or a section or list that holds it."""
        return any(key == name or key.startswith(f"{name}.") for name in self.overridden)


class TokenizerConfig(Section):
    """The `tokenizer` section."""

    name: str
    """The tokenizer's [hub name, folder or file](tokenizers.md), or `bytes`. Default: required,
    unless `train.init_from` has one or the family reads only bytes."""


class RunConfig(Section):
    """All the settings that define a run.

    A config is frozen. This one class holds it in three states, each a copy of the one before:

    1. Parsed, from `parse_config`. It is validated, and holds what the user wrote. Settings that
       depend on other things, such as `model.vocab_size`, may still be None.
    2. Resolved, from `resolve_defaults`. The model's sizes are all known. Building a model or
       estimating its memory needs this state, and a run folder stores it. A micro-batch size of
       `auto` is replaced separately, by `plan/micro_batch.py`, once the GPU's memory is known.
    3. A phase's config, from `phase_configs` or `for_next_step`. `phases` is empty and there is no
       batch ramp: their changes are applied to `data`, `train` and `model`. So the code that takes
       a step needs to know nothing of phases. `fit_micro_batch` adapts it to the number of ranks.

    Only the first state has been through validation, as `with_changes` makes the later copies.

    `tools/config_reference.py` builds `docs/config.md` from the strings under the sections' fields.
    """

    run: RunSection
    model: Annotated[SerializeAsAny[ModelConfig], ARCHITECTURE]
    tokenizer: Annotated[TokenizerConfig, EXECUTION]
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    phases: tuple[Phase, ...] = ()
    anneal: AnnealConfig = AnnealConfig()
    parallel: Annotated[ParallelConfig, EXECUTION] = ParallelConfig()
    checkpoint: Annotated[CheckpointConfig, EXECUTION] = CheckpointConfig()
    eval: Annotated[EvalConfig, EXECUTION] = EvalConfig()
    log: Annotated[LogConfig, EXECUTION] = LogConfig()
    export: Annotated[ExportConfig, EXECUTION] = ExportConfig()
    _origin: Origin = PrivateAttr(default=Origin())

    @field_validator("model", mode="before")
    @classmethod
    def _parse_model_as_its_family(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return family_table()[value["family"]].config_class.model_validate(value)

    @field_validator("phases", mode="before")
    @classmethod
    def _check_phases_are_a_list(cls, value: Any) -> Any:
        if not value:
            return ()
        if not isinstance(value, list | tuple):
            raise ValueError(
                "phases is a list: begin each phase with a dash, as in `- from_step: 9001`"
            )
        return value

    @model_validator(mode="after")
    def _check_sequence_lengths(self) -> Self:
        shortest = self.model.min_seq_length()
        longest = self.model.max_seq_length()
        for length in self._sequence_lengths():
            if length < shortest:
                raise ValueError(
                    f"data.seq_length ({length}) leaves no room for text; "
                    f"this model needs at least {shortest}"
                )
            if longest and length > longest:
                raise ValueError(
                    f"data.seq_length ({length}) exceeds model.max_positions ({longest})"
                )
        return self

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        for key in ("from_step", "from_tokens"):
            boundaries = [getattr(phase, key) for phase in self.phases if getattr(phase, key)]
            if boundaries != sorted(set(boundaries)):
                raise ValueError(
                    f"each phase's {key} must be above the last one's; got {boundaries}"
                )
        for phase in self.phases:
            for key in phase.model.changes():
                self._check_phase_can_change(key)
        if self.train.epochs and self.has_phases:
            raise ValueError(
                "train.epochs has no one meaning in a run with phases or a batch ramp; give "
                "train.steps or train.tokens"
            )
        return self

    def _check_phase_can_change(self, key: str) -> None:
        """Raise `ValueError` if the model lacks what this key of a phase's `model` changes."""
        model = self.model
        if key == "masking":
            if model.masking_rate is None:
                raise ValueError(
                    f"a phase changes model.masking.rate, which a {model.family} model lacks"
                )
            return
        if model.positions != "rope":  # the other keys are RoPE's settings
            raise ValueError(f"a phase changes model.{key}, which needs model.positions=rope")
        if key == "local_rope_base" and not model.window_pattern:
            raise ValueError(f"a phase changes model.{key}, which needs model.window_pattern")

    @model_validator(mode="after")
    def _check_required_tokenizer(self) -> Self:
        if self.model.required_tokenizer not in (None, self.tokenizer.name):
            raise ValueError(
                f"a {self.model.family} model reads {self.model.required_tokenizer}, and "
                f"tokenizer.name is {self.tokenizer.name}; leave it out"
            )
        return self

    @model_validator(mode="after")
    def _check_hf_class(self) -> Self:
        name = getattr(self.model, "hf_class", None)  # not every family has this key
        hf_classes = family_table()[self.model.family].hf_classes
        model_types = [hf_class.model_type for hf_class in hf_classes]
        if name and name.lower() not in model_types:
            raise ValueError(f"model.hf_class is {name}; choose among {', '.join(model_types)}")
        return self

    @model_validator(mode="after")
    def _check_embedding_lr(self) -> Self:
        if self.optimizer.embedding_lr is None:
            if self.schedule.final_embedding_lr is not None:
                raise ValueError("schedule.final_embedding_lr needs optimizer.embedding_lr")
        elif not isinstance(self.model, StackConfig):
            raise ValueError(f"a {self.model.family} model has no optimizer.embedding_lr")
        return self

    @model_validator(mode="after")
    def _check_head_lr(self) -> Self:
        if self.optimizer.head_lr is None:
            return self
        if not isinstance(self.model, StackConfig):
            raise ValueError(f"a {self.model.family} model has no optimizer.head_lr")
        if self.model.tie_embeddings:
            raise ValueError(
                "optimizer.head_lr needs model.tie_embeddings=false; a tied output layer follows "
                "optimizer.embedding_lr"
            )
        return self

    @model_validator(mode="after")
    def _check_train_only(self) -> Self:
        freezes = self.train.only or any(phase.train.only for phase in self.phases)
        if freezes and not isinstance(self.model, StackConfig):
            raise ValueError(
                f"a {self.model.family} model has no word embeddings for train.only; leave it out"
            )
        return self

    @model_validator(mode="after")
    def _check_fp8_widths(self) -> Self:
        if self.train.precision != "fp8":
            return self
        widths = self.model.matrix_widths(self.parallel.tensor)
        problems = [
            f"{name} is {width}" for name, width in widths.items() if width % _FP8_WIDTH_MULTIPLE
        ]
        if problems:
            raise ValueError(
                f"train.precision=fp8 needs widths that are multiples of {_FP8_WIDTH_MULTIPLE} on "
                f"each tensor rank, and {', '.join(problems)}. Change that, or use bf16"
            )
        return self

    @model_validator(mode="after")
    def _check_schedule_has_length(self) -> Self:
        train = self.train
        schedule = self.schedule
        has_length = any(
            (train.steps, train.tokens, train.epochs, schedule.hours, schedule.samples)
        )
        is_endless = schedule.kind in ("constant", "inverse_power") and not schedule.warmup_share
        if not has_length and not is_endless:
            raise ValueError(
                "a run of train.hours alone needs schedule.hours, or a constant schedule "
                "whose warmup is in steps"
            )
        return self

    @model_validator(mode="after")
    def _check_end_token(self) -> Self:
        can_choose_end_token = self.model.causal and not self.model.required_tokenizer
        if self.data.end_token and not can_choose_end_token:
            raise ValueError(f"a {self.model.family} model has no data.end_token; leave it out")
        return self

    @model_validator(mode="after")
    def _check_tasks_have_a_causal_model(self) -> Self:
        if self.eval.tasks and not self.model.causal:
            raise ValueError(
                f"eval.tasks needs a model that predicts the next token, and a {self.model.family} "
                "model does not. Leave it out, and score the model with `megalm finetune`"
            )
        return self

    @property
    def origin(self) -> Origin:
        return self._origin

    def with_origin(self, origin: Origin) -> Self:
        config = self.model_copy()
        config._origin = origin
        return config

    @property
    def run_dir(self) -> Path:
        """The run folder, with `~` and environment variables expanded."""
        return expand_path(self.run.dir, "run.dir")

    @property
    def cache_dir(self) -> Path:
        """The data cache's folder. By default it is beside the run's, so that runs share it."""
        if self.data.cache_dir is None:
            return self.run_dir.resolve().parent / ".megalm-cache"
        return expand_path(self.data.cache_dir, "data.cache_dir")

    @property
    def eval_samples(self) -> int | None:
        """The most samples that an evaluation scores, or None if it scores all of them."""
        if self.eval.batches is None:
            return None
        return self.eval.batches * self.train.global_batch_size

    @property
    def has_phases(self) -> bool:
        """Whether any setting changes during the run, through `phases` or a batch ramp."""
        return bool(self.phases or self.train.rampup_batch_size)

    @property
    def sources(self) -> list[str]:
        """The names of the sources that any phase or the anneal trains on, each listed once."""
        blends = [self.data.blend, *(phase.data.blend for phase in self.phases), self.anneal.blend]
        names: list[str] = []
        for blend in blends:
            if blend:
                names += [entry.name for entry in parse_blend(blend)]
        return list(dict.fromkeys(names))

    @property
    def longest_sequence(self) -> int:
        """The largest `data.seq_length` of any phase."""
        return max(self._sequence_lengths())

    def _sequence_lengths(self) -> list[int]:
        later_lengths = [phase.data.seq_length for phase in self.phases if phase.data.seq_length]
        return [self.data.seq_length, *later_lengths]

    def phase_number(self, progress: Progress, at_least: int = 0) -> int:
        """Return how many of `phases` have begun by the step after `progress`.

        That is the step's index into `phase_configs()`. No phase begins before those listed above
        it. `at_least` is a count of phases that are known to have begun, and only shortens the
        search.
        """
        number = at_least
        while number < len(self.phases) and self.phases[number].has_begun(progress):
            number += 1
        return number

    def phase_configs(self) -> list[Self]:
        """Return the config of the first steps, and then the config of each of `phases`.

        None of them has phases or a batch ramp.
        """
        return list(self._build_phase_configs())  # type: ignore[arg-type]

    @cache_last_call
    def _build_phase_configs(self) -> tuple["RunConfig", ...]:
        first = self.with_changes(phases=()).with_train(rampup_batch_size=None)
        configs = [first]
        # A phase keeps what the earlier phases changed, so the changes accumulate.
        changes: dict[str, dict[str, Any]] = {"data": {}, "train": {}, "model": {}}
        for phase in self.phases:
            for section_name, section_changes in changes.items():
                section_changes.update(getattr(phase, section_name).changes())
            configs.append(first._with_phase_changes(changes))
        return tuple(configs)

    def _with_phase_changes(self, changes: dict[str, dict[str, Any]]) -> Self:
        """Return a copy with new values, which `changes` holds by section and then by key."""
        config = self.with_seq_length(changes["data"].get("seq_length", self.data.seq_length))
        model_changes = dict(changes["model"])
        masking = model_changes.pop("masking", None)
        if masking:  # it has only the rate, so it cannot replace the model's whole section
            config = config.with_masking_rate(masking.rate)
        sections = {}
        for section_name, section_changes in (changes | {"model": model_changes}).items():
            if section_changes:
                section = getattr(config, section_name)
                sections[section_name] = section.with_changes(**section_changes)
        return config.with_changes(**sections)

    def for_next_step(self, progress: Progress) -> Self:
        """Return the phase's config for the step after `progress`, with the ramp's batch size."""
        phase = self.phase_configs()[self.phase_number(progress)]
        return self.apply_batch_ramp(phase, progress.samples)

    def ramp_batch_size(self, samples: int) -> int | None:
        """Return the batch size that the ramp allows after so many samples, or None for no limit.

        An anneal is a run that branches from another's checkpoint and decays the learning rate. Its
        batch grows no further than `anneal.ramp_size`, which the ramp had reached there.
        """
        size = self.train.ramp_batch_size(samples)
        size_at_checkpoint = self.anneal.ramp_size
        if not self.train.rampup_batch_size or not size_at_checkpoint:
            return size
        if size is None:
            return size_at_checkpoint
        return min(size, size_at_checkpoint)

    def apply_batch_ramp(self, phase: Self, samples: int) -> Self:
        """Return `phase` with no larger a batch than this run's ramp allows after `samples`."""
        size = self.ramp_batch_size(samples)
        if size and size < phase.train.global_batch_size:
            return phase.with_train(global_batch_size=size)
        return phase

    def with_seq_length(self, seq_length: int) -> Self:
        """Return a copy with another `data.seq_length`, and the `model` keys that follow it."""
        model = self.model.with_seq_length(self.data.seq_length, seq_length)
        return self.with_changes(model=model, data=self.data.with_changes(seq_length=seq_length))

    def with_masking_rate(self, rate: float | None) -> Self:
        """Return a copy with another `model.masking.rate`. None keeps the model as it is."""
        return self.with_changes(model=self.model.with_masking_rate(rate))

    def without_secrets(self) -> Self:
        """Return a copy without the credentials in its URLs, which is safe to store or show."""
        return self.model_validate(tree_without_secrets(self.model_dump(mode="json")))

    def without_anneal_phase(self) -> Self:
        """Return the config without the last phase that an anneal adds for `anneal.blend`.

        The phases that had begun at the anneal's checkpoint stay, as do all those of any other run.
        """
        return self.with_changes(phases=self.phases[: self.anneal.after_phases])

    def with_train(self, **changes: object) -> Self:
        """Return a copy with other values in the `train` section, without validating them."""
        return self.with_changes(train=self.train.with_changes(**changes))

    def with_micro_batches(self, sizes: Sequence[int]) -> Self:
        """Return a copy with these micro-batch sizes, one for each of `phase_configs()`.

        A phase states a size only if it stated one already, or if its size differs from the
        previous phase's.
        """
        phases = []
        for phase, (previous_size, size) in zip(self.phases, pairwise(sizes), strict=True):
            if phase.train.micro_batch_size or size != previous_size:
                train = phase.train.with_changes(micro_batch_size=size)
                phases.append(phase.with_changes(train=train))
            else:
                phases.append(phase)
        return self.with_changes(phases=tuple(phases)).with_train(micro_batch_size=sizes[0])

    def fit_micro_batch(self, world_size: int) -> Self:
        """Apply `train.fit_micro_batch`, if it is set, for a job of `world_size` ranks.

        The copy's micro-batch size is the largest, up to the configured one, that divides each
        replica's share of the global batch. If no size does, it is 1, and `Layout` refuses it.
        """
        train = self.train
        if not train.fit_micro_batch or isinstance(train.micro_batch_size, AutoMicroBatch):
            return self
        # A step's micro-batches divide among the replicas, and for interleaving also by the
        # number of pipeline ranks.
        count_multiple = max(world_size // self.parallel.replica_ranks, 1)
        if self.parallel.interleave > 1:
            count_multiple *= self.parallel.pipeline
        if train.global_batch_size % count_multiple:
            return self.with_train(micro_batch_size=1)
        sizes = divisors(train.global_batch_size // count_multiple)
        largest = max(size for size in sizes if size <= train.micro_batch_size)
        return self.with_train(micro_batch_size=largest)

    def check_vocabulary(self, tokenizer_size: int) -> None:
        """Raise `UserError` if `model.vocab_size` is set, and too small for the tokenizer."""
        if self.model.vocab_size and self.model.vocab_size < tokenizer_size:
            raise UserError(
                f"The tokenizer {self.tokenizer.name} has {tokenizer_size} token ids, beyond the "
                f"vocabulary of {self.model.vocab_size} (model.vocab_size). Raise it, or set it "
                "to null."
            )

    def resolve_defaults(
        self, tokenizer_size: int, initial_model_config: Section | None = None
    ) -> Self:
        """Return the resolved config, in which the defaults that depend on other things are set.

        `initial_model_config` is the `model` section of the run's initial weights, if it has any.
        """
        model = self.model
        defaults = model.derived_defaults(self.data.seq_length, initial_model_config)
        if isinstance(model, StackConfig):  # the positions must suffice for every phase
            defaults_when_longest = model.derived_defaults(
                self.longest_sequence, initial_model_config
            )
            defaults["max_positions"] = defaults_when_longest["max_positions"]
        defaults["vocab_size"] = model.vocab_size or round_up(tokenizer_size, model.vocab_multiple)
        optimizer = self.optimizer
        if optimizer.decay_all is None:
            optimizer = optimizer.with_changes(decay_all=model.decays_all)
        return self.with_changes(model=model.with_changes(**defaults), optimizer=optimizer)
