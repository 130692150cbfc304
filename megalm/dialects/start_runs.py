"""The settings that a megalm run hands on, read without torch."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm import hub
from megalm.config import RunConfig, parse_config
from megalm.config.data import DataConfig
from megalm.config.files import leaves
from megalm.config.model import BYTE_TOKENIZER
from megalm.config.section import ARCHITECTURE
from megalm.data.tokenizers.files import MANIFEST, SAVED_COPY, is_same_copy
from megalm.errors import UserError

NULL_IS_A_VALUE = {"model.local.window"}


def step_folders(run: Path) -> list[Path]:
    """The newest first."""
    steps = (f for f in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", f.name))
    return sorted(steps, key=lambda folder: -int(folder.name.removeprefix("step_")))


def checkpoint_settings(folder: Path) -> dict[str, Any]:
    """Of a step folder, or of a run's newest one that can be read."""
    problems = []
    for step in [folder] if (folder / "tensors").is_dir() else step_folders(folder):
        try:
            config = _config_of(step / MANIFEST)
        except UserError as error:
            problems.append(str(error))
            continue
        settings = weights_settings(config)
        longest = config.model.max_seq_length() or config.data.seq_length
        settings["data.seq_length"] = min(longest, DataConfig().seq_length)
        is_bytes = config.tokenizer.name == BYTE_TOKENIZER
        return settings | {"tokenizer.name": BYTE_TOKENIZER if is_bytes else _tokenizer_of(step)}
    raise UserError(problems[0] if problems else f"{folder} holds no megalm checkpoint.")


def weights_settings(config: RunConfig) -> dict[str, Any]:
    """Those that decide what the weights compute. How they are trained is a new run's choice."""
    values = dict(leaves(config.model_dump(mode="json")))
    values["model.kv_heads"] = config.model.options()["kv_heads"]  # null if it follows the heads
    keys = [key for key, effect in config.effects() if effect is ARCHITECTURE]
    keys.append("model.hf_class")
    if values.get("model.patching.mode") != "entropy":  # whose rule comes with its entropy model
        keys += [f"model.patching.{key}" for key in ("mode", "size", "max_length")]
    return {
        key: values[key]
        for key in keys
        if key in values and (values[key] is not None or key in NULL_IS_A_VALUE)
    }


def _config_of(manifest: Path) -> RunConfig:
    record = hub.read_json(manifest)
    if not (isinstance(record, dict) and isinstance(record.get("config"), dict)):
        raise UserError(f"{manifest} is damaged: it holds no config.")
    return parse_config(record["config"], str(manifest))


def _tokenizer_of(step: Path) -> str:
    """A copy, as the name that the run was given may be relative, or mean other files by now.
    The run's own copy outlasts its checkpoints."""
    own = step.resolve() / SAVED_COPY
    with suppress(IndexError):
        if is_same_copy(lasting := own.parents[2] / SAVED_COPY, own):
            return str(lasting)
    return str(own)
