"""Filling in the settings that a config leaves out from the model that `train.init_from` names.

This runs while the config is read, before it is validated, and imports no torch. Settings are
passed around by their dotted keys, as in `{"model.layers": 12}`. The config's own are `stated`, and
those of the initial weights are `offered`. The package's docstring shows the later steps.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import PositiveInt, TypeAdapter, ValidationError

from megalm import hub, run_files
from megalm.checkpoint.manifest import (
    candidate_folders,
    checkpoint_folders,
    newest_intact_manifest,
)
from megalm.config import RunConfig
from megalm.config.data import DataConfig
from megalm.config.layer import LayerConfig
from megalm.config.model import BYTE_TOKENIZER
from megalm.config.optimizer import OptimizerConfig
from megalm.config.parse import flatten_settings, merge_into, nest_dotted_keys, parse_config
from megalm.config.paths import expand_path
from megalm.config.section import ARCHITECTURE
from megalm.config.tracked import Tree
from megalm.data.tokenizers.load import TOKENIZER_FOLDER, have_same_files
from megalm.errors import UserError
from megalm.family.hf_config import find_hf_class, model_settings
from megalm.family.spec import spec_classes
from megalm.plan.recipe.rules import continued_lr
from megalm.pretrained.detect import DetectedModel, WeightsFormat, detect_format
from megalm.pretrained.nemo import NemoArchive

DottedSettings = dict[str, Any]

# These describe how a model is trained, which a new run decides for itself.
_NOT_INHERITED = (
    "model.dropout",
    "model.embedding_dropout",
    "model.attention_dropout",
    "model.row_bytes",
)
# The keys for which a config's null is a setting, such as "no window". For all other keys, null
# means "take it from the initial weights".
_NULL_IS_A_VALUE = {"model.local.window"}
_LR = "optimizer.lr"
_PATCHING = "model.patching."
_ROPE_SCALING = "model.rope_scaling."
_MAX_POSITIONS = "model.max_positions"
_VOCAB_SIZE = "model.vocab_size"
_WIDTH = "model.hidden_size"


class _NotThereYet(UserError):
    """The error for initial weights that are missing now, but may exist when the job starts."""


class Inheritance(NamedTuple):
    """The result of `inherit_settings`."""

    remarks: list[str]  # for the user: what was taken, or why nothing was
    # The `model_settings_only` of the initial weights, if their files were read. The job checks
    # that the weights which it opens later still have these.
    initial_model_settings: DottedSettings | None = None


def inherit_settings(tree: Tree) -> Inheritance:
    """Add to a config's tree, in place, the initial weights' settings that the tree leaves out.

    Raise `UserError` if the weights cannot be read, or are of a family that the run cannot start
    from. Weights that do not exist yet get only a remark, if the config names its family and
    tokenizer by itself.
    """
    stated = {key: value for key, value in flatten_settings(tree) if value not in (None, {})}
    name = stated.get("train.init_from")
    if not isinstance(name, str):
        return Inheritance(remarks=[])
    try:
        offered, initial_model_settings = _offered_settings(name, stated)
    except UserError as error:
        names_key = str(error).startswith("train.init_from")
        message = str(error) if names_key else f"train.init_from: {error}"
        if isinstance(error, _NotThereYet) and _names_family_and_tokenizer(stated):
            return Inheritance([message])
        raise UserError(message) from None
    remarks = []
    if "model.family" in offered:
        offered = _settings_for_family(offered, name, stated)
    else:
        remarks.append(f"{name} is no run or Hugging Face model, so no settings are taken from it.")
    taken = _settings_left_out(offered, tree, stated)
    if _MAX_POSITIONS in taken:  # a run with longer sequences gets more positions
        taken[_MAX_POSITIONS] = max([taken[_MAX_POSITIONS], *_stated_seq_lengths(stated)])
    merge_into(nest_dotted_keys(taken), tree)

    if _LR in taken:
        remarks.append(f"{_LR} is {taken.pop(_LR):g}, the default for continuing this model.")
    if taken:
        listed = ", ".join(f"{key}={value}" for key, value in taken.items())
        remarks.insert(0, f"Taken from {name}: {listed}.")
    return Inheritance(remarks, initial_model_settings)


def weights_settings(config: RunConfig) -> DottedSettings:
    """Return the settings that decide what a model's weights compute, and not how they train.

    `model.hf_class` and BLT's patching, unless it goes by entropy, are included. A key whose value
    is null is left out, except for those in `_NULL_IS_A_VALUE`.
    """
    values = dict(flatten_settings(config.model_dump(mode="json")))
    values["model.kv_heads"] = config.model.options()["kv_heads"]  # null if it equals the heads
    # The schema marks each key whose change would make the weights compute something else.
    keys = [key for key, effect in config.key_effects() if effect is ARCHITECTURE]
    keys.append("model.hf_class")
    # BLT's rule for patching by entropy comes with its entropy model instead.
    if values.get("model.patching.mode") != "entropy":
        keys += ["model.patching.mode", "model.patching.size", "model.patching.max_length"]
    return {
        key: values[key]
        for key in keys
        if key in values and (values[key] is not None or key in _NULL_IS_A_VALUE)
    }


def model_settings_only(settings: DottedSettings) -> DottedSettings:
    """Return the `model` keys among the settings, except for the size of the vocabulary."""
    return {
        key: value
        for key, value in settings.items()
        if key.startswith("model.") and key != _VOCAB_SIZE
    }


def _offered_settings(
    name: str, stated: DottedSettings
) -> tuple[DottedSettings, DottedSettings | None]:
    """Return the settings that the initial weights `name` offer, and a record for a later check.

    The record is `initial_model_settings`: the `model` settings as they were read from the
    weights' files, or None if those files were not read.

    A run that already has a checkpoint takes the settings from its own `config.yaml` instead,
    because the initial weights may be gone by now, or may have been trained further with other
    settings. A run that has begun but has no checkpoint does so only if the weights cannot be read.
    """
    run_dir = stated.get("run.dir")
    settings = _settings_of_begun_run(run_dir, name, needs_checkpoint=True)
    if settings:
        return settings, None
    try:
        settings = read_initial_settings(name, stated)
        initial_model_settings = model_settings_only(settings)
        settings |= _lower_default_lr(settings or _described_width(stated))
    except UserError:
        settings = _settings_of_begun_run(run_dir, name, needs_checkpoint=False)
        initial_model_settings = None
        if not settings:
            raise
    # The vocabulary's size is inherited only if the run keeps the weights' tokenizer. That is
    # decided later, by `resize.with_vocabulary_size`.
    settings.pop(_VOCAB_SIZE, None)
    return settings, initial_model_settings


def _lower_default_lr(settings: DottedSettings) -> DottedSettings:
    """Return the rate for continuing the model of these settings, if below the usual default."""
    width = settings.get(_WIDTH)
    if not width or continued_lr(width) >= OptimizerConfig().lr:
        return {}
    return {_LR: continued_lr(width)}


def _described_width(stated: DottedSettings) -> DottedSettings:
    """Return the config's own `model.hidden_size`, for initial weights that offer no settings.

    The result is empty if the family or the width is invalid, which the config's parser reports.
    """
    spec = spec_classes().get(_stated_family(stated))
    if spec is None:
        return {}
    field = spec.config_class.model_fields["hidden_size"]
    try:
        width = TypeAdapter(PositiveInt).validate_python(stated.get(_WIDTH, field.default))
    except ValidationError:
        return {}
    return {_WIDTH: width}


def _names_family_and_tokenizer(stated: DottedSettings) -> bool:
    """Return whether the config says enough to be read before its initial weights exist."""
    spec = spec_classes().get(_stated_family(stated))
    if spec is None:
        return False
    return "tokenizer.name" in stated or bool(spec.config_class.required_tokenizer)


def _stated_family(stated: DottedSettings) -> str:
    return str(stated.get("model.family")).lower()


def _settings_for_family(
    offered: DottedSettings, name: str, stated: DottedSettings
) -> DottedSettings:
    """Return the offered settings that apply to the config's family.

    A BLT that starts from a GPT takes only the settings of the layers. Raise `UserError` for any
    other difference of family.
    """
    family = _stated_family(stated)
    spec = spec_classes().get(family)
    if spec and offered["model.family"] in spec.accepts_layers_from:
        layer_keys = LayerConfig.model_fields.keys() & spec.config_class.model_fields.keys()
        prefixes = tuple(f"model.{key}." for key in layer_keys)
        return {key: value for key, value in offered.items() if f"{key}.".startswith(prefixes)}
    if "model.family" in stated and offered["model.family"] != family:
        raise UserError(
            f"train.init_from: {name} is a {offered['model.family']} model, and model.family is "
            f"{family}."
        )
    return offered


def _settings_left_out(
    offered: DottedSettings, tree: Tree, stated: DottedSettings
) -> DottedSettings:
    """Return the offered settings that the config does not decide by itself."""
    stated_as_null = {key for key, _ in flatten_settings(tree)} & _NULL_IS_A_VALUE
    # A section with a stated key must not be overwritten by an offered leaf of the section's name.
    stated_sections = {key.rpartition(".")[0] for key in stated}
    decided = stated.keys() | stated_as_null | stated_sections

    skipped_prefixes = list(_NOT_INHERITED)
    # The keys of RoPE's scaling belong together, as do those of BLT's patching. So a config that
    # states a type of scaling, or any key of patching, inherits nothing of that section.
    if f"{_ROPE_SCALING}rope_type" in stated or f"{_ROPE_SCALING}type" in stated:
        skipped_prefixes.append(_ROPE_SCALING)
    if any(key.startswith(_PATCHING) for key in stated):
        skipped_prefixes.append(_PATCHING)
    # An offered value may be a whole section, such as `model.rope_scaling`.
    offered_leaves = flatten_settings(nest_dotted_keys(offered))
    return {
        key: value
        for key, value in offered_leaves
        if key not in decided and not key.startswith(tuple(skipped_prefixes))
    }


def _stated_seq_lengths(stated: DottedSettings) -> list[int]:
    """Return each `data.seq_length` that the config or one of its phases states."""
    lengths = [stated.get("data.seq_length")]
    phases = stated.get("phases")
    if isinstance(phases, list):
        for phase in phases:
            if isinstance(phase, dict):
                lengths.append(dict(flatten_settings(phase)).get("data.seq_length"))
    return [length for length in lengths if isinstance(length, int)]


def read_initial_settings(name: str, stated: DottedSettings) -> DottedSettings:
    """Return the settings in the files of the initial weights `name`.

    The result is empty for a Megatron-LM checkpoint, Meta's files and a saved byte model. Raise
    `_NotThereYet` if no model is found under that name.
    """
    try:
        path = expand_path(name, "train.init_from")
        is_on_hub = hub.is_hub_name(path)
        local_path = hub.config_file(path).parent if is_on_hub else path
    except UserError as error:
        raise _NotThereYet(str(error)) from None
    if not local_path.exists():
        raise _NotThereYet(f"{path} does not exist.")

    detected = detect_format(local_path)
    match detected.format:
        case WeightsFormat.CHECKPOINT:
            try:
                return _checkpoint_settings(detected.path)
            except UserError as error:
                raise _NotThereYet(str(error)) from None
        case WeightsFormat.NEMO:
            return _nemo_settings(NemoArchive(path), stated.get("tokenizer.name"))
        case WeightsFormat.TRANSFORMERS:
            tokenizer_name = str(Path(name).parent) if path.is_file() else name
            return _transformers_settings(detected, tokenizer_name)
        case WeightsFormat.UNKNOWN if not is_on_hub:  # from the Hub, only config.json was fetched
            raise _NotThereYet(f"{path} holds no {hub.CONFIG} and no megalm checkpoint.")
        case _:
            return {}


def _checkpoint_settings(path: Path) -> DottedSettings:
    """Return the settings of a step folder, or of a run's newest checkpoint."""
    manifest = newest_intact_manifest(candidate_folders(path))
    if manifest is None:
        raise UserError(f"{path} holds no megalm checkpoint.")
    config = manifest.config
    settings = weights_settings(config)
    longest = config.model.max_seq_length() or config.data.seq_length
    settings["data.seq_length"] = _default_seq_length(longest)
    if config.tokenizer.name == BYTE_TOKENIZER:
        settings["tokenizer.name"] = BYTE_TOKENIZER
    else:
        settings["tokenizer.name"] = _saved_tokenizer_path(manifest.folder)
    return settings


def _saved_tokenizer_path(step_folder: Path) -> str:
    """Return the path of a saved copy of a checkpoint's tokenizer.

    The name in its config may be relative, or may mean other files by now. An identical copy in
    the run folder is preferred, since it outlasts the checkpoint.
    """
    checkpoint_copy = step_folder.resolve() / TOKENIZER_FOLDER
    with suppress(IndexError):  # the step folder need not lie in a run
        run_dir = checkpoint_copy.parents[2]  # from RUN/checkpoints/STEP/tokenizer
        run_copy = run_dir / TOKENIZER_FOLDER
        if have_same_files(run_copy, checkpoint_copy):
            return str(run_copy)
    return str(checkpoint_copy)


def _transformers_settings(detected: DetectedModel, tokenizer_name: str) -> DottedSettings:
    """Return the settings that a `transformers` config.json translates to, but not patching."""
    raw_config = detected.raw_config
    origin = str(detected.config_file)
    translated = model_settings(raw_config, origin)
    _, hf_class = find_hf_class(raw_config, origin)
    translated = translated | hf_class.inherited_settings(raw_config)
    settings = {
        key: value
        for key, value in flatten_settings(nest_dotted_keys(translated))
        if not key.startswith(_PATCHING)
    }
    if not spec_classes()[settings["model.family"]].config_class.required_tokenizer:
        settings["tokenizer.name"] = tokenizer_name
        settings["data.seq_length"] = _default_seq_length(settings[_MAX_POSITIONS])
    return settings


def _nemo_settings(archive: NemoArchive, stated_tokenizer: str | None) -> DottedSettings:
    config = archive.config(stated_tokenizer)
    return weights_settings(config) | {
        "tokenizer.name": config.tokenizer.name,
        "data.seq_length": _default_seq_length(config.data.seq_length),
    }


def _default_seq_length(longest: int) -> int:
    """Return the usual default of `data.seq_length`, or less if the model cannot take that."""
    return min(longest, DataConfig().seq_length)


def _settings_of_begun_run(run_dir: Any, name: str, *, needs_checkpoint: bool) -> DottedSettings:
    """Return the settings in the `config.yaml` of a run that started from the weights `name`.

    The result is empty if `run_dir` holds no such run, or, with `needs_checkpoint`, if that run has
    no checkpoint to resume from.
    """
    try:
        run = expand_path(str(run_dir), "run.dir")
        if needs_checkpoint and not checkpoint_folders(run):
            return {}
        config = parse_config(yaml.safe_load((run / run_files.CONFIG).read_bytes()), str(run))
    except (UserError, OSError, yaml.YAMLError, AttributeError):
        return {}
    if config.train.init_from != name:
        return {}
    settings = weights_settings(config) | {
        "tokenizer.name": config.tokenizer.name,
        "data.seq_length": config.data.seq_length,
    }
    if _lower_default_lr(settings):  # the run keeps its rate, whichever default it began under
        settings[_LR] = config.optimizer.lr
    return settings
