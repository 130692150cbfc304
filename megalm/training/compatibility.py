"""Whether a checkpoint belongs to the run that would start from it."""

from collections.abc import Callable, Iterator
from typing import Any

from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.weights import Weights
from megalm.config import BltConfig, RunConfig
from megalm.config.data import parse_split
from megalm.data.tokenizer import Tokenizer
from megalm.errors import UserError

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
_NEW_RUN = "Restore the old settings, or give the new run another run.dir."


def check_no_other_trainer(config: RunConfig) -> None:
    """Its own trainer would resume from the folder, which a start afresh would only seem to."""
    for pattern in _OTHERS_CHECKPOINTS:
        if found := next(config.run_dir.glob(pattern), None):
            raise UserError(
                f"{found} is another trainer's checkpoint, which is not loaded. Choose another "
                "run.dir. To go on from its weights, export them to Hugging Face's format and name "
                "that folder in train.init_from."
            )


def check_settings(saved: Checkpoint, config: RunConfig, tokenizer: Tokenizer) -> None:
    def is_fixed(key: str) -> bool:
        if key.startswith("model.patching."):  # `check_data` compares the rule that results
            return False
        return key in _SAMPLE_ORDER or (key.startswith("model.") and key not in _REGULARISATION)

    if changes := _changes(saved, config, tokenizer, is_fixed):
        raise UserError(f"Cannot resume from {saved.folder}: {changes}. {_NEW_RUN}")


def with_saved_patching(saved: Checkpoint, config: RunConfig) -> RunConfig:
    """A run that took its threshold from the data keeps it when the data is cut anew."""
    model, patcher = config.model, saved.patcher()
    if not isinstance(model, BltConfig) or patcher is None or model.patching.threshold is not None:
        return config
    if (model.patching.mode, patcher.rule.mode) != ("entropy", "entropy"):
        return config
    longest = model.patching.max_length or patcher.rule.max_length
    rule = patcher.rule.model_copy(update={"max_length": longest})
    return config.model_copy(update={"model": model.model_copy(update={"patching": rule})})


def check_data(saved: Checkpoint, identity: list[dict[str, Any]]) -> None:
    if identity != saved.data:
        raise UserError(
            f"Cannot resume from {saved.folder}: the training data of data.blend was {saved.data} "
            f"and is now {identity}. {_NEW_RUN}"
        )


def check_weights(saved: Weights, config: RunConfig, tokenizer: Tokenizer) -> None:
    def is_fixed(key: str) -> bool:
        if key == "model.max_positions":
            return config.model.has_position_table
        return key.startswith("model.") and not key.startswith(_RECIPE)

    if changes := _changes(saved, config, tokenizer, is_fixed):
        raise UserError(
            f"train.init_from: {saved.folder} holds another model: {changes}. "
            "Give this run the same settings."
        )


def _changes(
    saved: Weights, config: RunConfig, tokenizer: Tokenizer, is_fixed: Callable[[str], bool]
) -> str:
    old, new = _flat(saved.config), _flat(config)
    keys = ["model.family"] if old["model.family"] != new["model.family"] else filter(is_fixed, new)
    changes = [
        f"{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]
    ]
    if tokenizer.fingerprint != saved.tokenizer().fingerprint:
        changes.append(
            f"the tokenizer was {saved.config.tokenizer.name}, and {tokenizer.name} has another "
            "vocabulary"
        )
    return "; ".join(changes)


def _flat(config: RunConfig) -> dict[str, Any]:
    def leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    shares = (f"{float(share):g}" for share in parse_split(config.data.split))
    return dict(leaves(config.model_dump(mode="json"), "")) | {"data.split": ",".join(shares)}
