"""Whether a checkpoint belongs to the run that would start from it."""

import logging
from collections.abc import Callable
from typing import Any

from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.weights import NoTokenizer, Weights
from megalm.config import BltConfig, RunConfig
from megalm.config.data import parse_split
from megalm.config.files import leaves
from megalm.data.locating import named_sources
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.optim.schedule import learning_rate
from megalm.training.datasets import Datasets, is_same_data
from megalm.urls import has_lost_secrets

log = logging.getLogger(__name__)

_REGULARISATION = ("model.dropout", "model.embedding_dropout", "model.attention_dropout")
_SAMPLE_ORDER = ("run.seed", "data.seq_length", "data.split", "data.split_order")
# These shape the start or the samples, but not what the weights compute.
_RECIPE = (
    *_REGULARISATION,
    "model.ffn_scale",
    "model.ffn_multiple",
    "model.vocab_multiple",
    "model.gather_sentences",
    "model.longest_sentence",
    "model.rows",
    "model.init",
    "model.scale_residual_init",
    "model.masking",
    "model.short_rows",
    "model.isolate_documents",
    "model.global_init_std",
    "model.patching",
    "model.row_bytes",
    "model.packing",
)
_OTHERS_CHECKPOINTS = (
    "checkpoints/*.ckpt",  # Lightning
    "checkpoints/*/*.ckpt",
    "*rank*.pt",  # Composer
    "checkpoints/*rank*.pt",
    "*/*/*_model_states.pt",  # DeepSpeed
    "[0-9]*/*.distcp",  # Meta
    "checkpoints/[0-9]*/*.distcp",
)
_FOR_ONE_START = ("train.stop_after", "train.rewind_to", "train.accept_changes")
# The sources' names may change, as `check_data` compares their content.
_NOT_THE_RESULT = (
    *_FOR_ONE_START,
    *("run.dir", "run.time", "run.exit", "tokenizer.", "parallel.", "checkpoint.", "eval."),
    *("log.", "export.", "data.blend", "data.validation", "data.test", "data.cache_dir"),
    *("data.workers", "train.kernels", "train.compile", "train.cuda_graphs", "train.recompute"),
    *("train.micro_batch_size", "train.fit_micro_batch"),
)


def check_no_other_trainer(config: RunConfig) -> None:
    """Its own trainer would resume from the folder, which a start afresh would only seem to."""
    for pattern in _OTHERS_CHECKPOINTS:
        if found := next(config.run_dir.glob(pattern), None):
            raise UserError(
                f"{found} is another trainer's checkpoint, which is not loaded. Choose another "
                "run.dir. To go on from its weights, export them to Hugging Face's format and name "
                "that folder in train.init_from."
            )


def check_whole_urls(config: RunConfig) -> None:
    """Only a checkpoint's fingerprints can show that the cache's copy of such a URL is meant."""
    for name, key in named_sources(config.data):
        if has_lost_secrets(name):
            raise UserError(
                f"{key}: {name} is a URL as a run stores it, without its credentials or query. "
                f"Give the whole one in {key}."
            )


def check_nothing_asked(saved: Checkpoint, config: RunConfig, datasets: Datasets) -> None:
    """Of a job that has no step left to take: that the saved run is the one it describes."""
    changes = _changes(saved, config, lambda key: not key.startswith(_NOT_THE_RESULT))
    if not is_same_data(saved.data, datasets.identity):
        changes.append("data.blend gave other training data")
    if saved.held_out and saved.held_out != datasets.held_out:
        changes.append("it held out other data; `megalm eval --data` scores new text")
    if changes:
        raise UserError(
            f"{config.run_dir} is already at step {saved.progress.step}, which it reached with "
            f"other settings: {'; '.join(changes)}. Give the new run another run.dir, or go on "
            "with a longer train.steps."
        )


def check_settings(saved: Checkpoint, config: RunConfig, tokenizer: Tokenizer) -> None:
    def is_models(key: str) -> bool:
        # `check_data` compares the patch rule that results.
        return key.startswith("model.") and not key.startswith(
            ("model.patching.", *_REGULARISATION)
        )

    config = _with_saved_packing(saved, config)
    changes = {
        "model": _changes(saved, config, is_models),
        "tokenizer": _tokenizer_change(saved, tokenizer),
        "data": _changes(saved, config, _SAMPLE_ORDER.__contains__),
    }
    accepted = config.train.accept_changes
    if refused := {kind: own for kind, own in changes.items() if own and kind not in accepted}:
        raise _refusal(saved, refused)
    skip, step = config.train.skip_steps, saved.progress.step
    if skip and skip[0] <= step and skip != saved.config.train.skip_steps:
        raise UserError(
            f"train.skip_steps starts at step {skip[0]}, and {saved.folder} is past that. Go back "
            f"first, by adding train.rewind_to={skip[0] - 1}."
        )


def describe_changes(saved: Checkpoint, config: RunConfig) -> list[str]:
    """Of a run that may resume."""
    changes = _changes(saved, config, lambda key: key not in _FOR_ONE_START)
    at = saved.progress.updates, saved.progress.hours
    old, new = learning_rate(saved.config, *at), learning_rate(config, *at)
    return changes + [f"the rate jumps from {old:.3g} to {new:.3g}"] * (old != new)


def with_saved_patching(saved: Checkpoint, config: RunConfig) -> RunConfig:
    """A run keeps its packing, and a threshold that it took from data that is now cut anew."""
    config = _with_saved_packing(saved, config)
    model, patcher = config.model, saved.patcher()
    if not isinstance(model, BltConfig) or patcher is None or model.patching.threshold is not None:
        return config
    if (model.patching.mode, patcher.rule.mode) != ("entropy", "entropy"):
        return config
    longest = model.patching.max_length or patcher.rule.max_length
    rule = patcher.rule.model_copy(update={"max_length": longest})
    return config.model_copy(update={"model": model.model_copy(update={"patching": rule})})


def with_saved_reading(saved: Checkpoint, config: RunConfig) -> RunConfig:
    """A resumed run reads its raw text as before, unless it is told otherwise."""
    unset = {"language", "text_unit"} - config.data.model_fields_set
    kept = {name: getattr(saved.config.data, name) for name in unset}
    return config.model_copy(update={"data": config.data.model_copy(update=kept)})


def check_data(saved: Checkpoint, identity: list[dict[str, Any]]) -> None:
    if not is_same_data(saved.data, identity):
        change = f"the training data of data.blend was {saved.data} and is now {identity}"
        raise _refusal(saved, {"data": [change]})


def check_weights(saved: Weights, config: RunConfig, tokenizer: Tokenizer) -> None:
    def is_fixed(key: str) -> bool:
        if key == "model.max_positions":
            return config.model.has_position_table
        if key == "model.rope_base":
            return not config.model.has_position_table
        return key.startswith("model.") and not key.startswith(_RECIPE)

    changes = _changes(saved, config, is_fixed)
    try:
        changes += _tokenizer_change(saved, tokenizer)
    except NoTokenizer:
        log.warning("%s holds no tokenizer to compare %s with.", saved.folder, tokenizer.name)
    if changes:
        raise UserError(
            f"train.init_from: {config.train.init_from} holds another model: {'; '.join(changes)}. "
            "Give this run the same settings. From a Hugging Face model, it takes those that are "
            "left out or null."
        )


def _with_saved_packing(saved: Checkpoint, config: RunConfig) -> RunConfig:
    old, new = saved.config.model, config.model
    if not (isinstance(old, BltConfig) and isinstance(new, BltConfig)):
        return config
    kept = {} if "packing" in new.model_fields_set else {"packing": old.saved_packing}
    return config.model_copy(update={"model": new.model_copy(update=kept)})


def _refusal(saved: Checkpoint, changes: dict[str, list[str]]) -> UserError:
    listed = "; ".join(change for own in changes.values() for change in own)
    places = "run.dir and checkpoint.copy_to" if saved.config.checkpoint.copy_to else "run.dir"
    return UserError(
        f"Cannot resume from {saved.folder}: {listed}. Restore the old settings, give the new run "
        f"another {places}, or go on regardless with train.accept_changes={','.join(changes)}."
    )


def _changes(saved: Weights, config: RunConfig, counts: Callable[[str], bool]) -> list[str]:
    old, new = _flat(saved.config), _flat(config)
    if isinstance(saved.config.model, BltConfig):
        old["model.packing"] = saved.config.model.saved_packing
    keys = ["model.family"] if old["model.family"] != new["model.family"] else new
    changed = (key for key in keys if counts(key) and old.get(key) != new[key])
    return [f"{key} was {old.get(key)} and is now {new[key]}" for key in changed]


def _tokenizer_change(saved: Weights, tokenizer: Tokenizer) -> list[str]:
    old = saved.tokenizer()
    if (tokenizer.fingerprint, tokenizer.cuts) == (old.fingerprint, old.cuts):
        return []
    how = (
        "cuts text otherwise"
        if tokenizer.fingerprint == old.fingerprint
        else "has another vocabulary"
    )
    return [f"the tokenizer was {saved.config.tokenizer.name}, and {tokenizer.name} {how}"]


def _flat(config: RunConfig) -> dict[str, Any]:
    shares = (f"{float(share):g}" for share in parse_split(config.data.split))
    tree = config.without_secrets().model_dump(mode="json")
    return dict(leaves(tree)) | {"data.split": ",".join(shares)}
