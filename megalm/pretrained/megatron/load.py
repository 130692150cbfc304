"""Opening a checkpoint of Megatron-LM or NeMo as the model that a config describes.

Such a checkpoint does not record its model in full, so the user's config, `description`, says what
the model is. It is checked against the settings that the checkpoint does record. `is_new_run` is
true for the `train.init_from` of a run, and false for a model that is only evaluated or exported.
"""

import logging
from pathlib import Path
from typing import Any

from megalm.config import RunConfig, StackConfig
from megalm.data.cache import Cache
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import fetch_tokenizer, load_tokenizer
from megalm.errors import UserError
from megalm.family.adapter import POSITION_EMBEDDINGS, WORD_EMBEDDINGS
from megalm.family.spec import get_spec
from megalm.pretrained.megatron.convert import converting_reader
from megalm.pretrained.megatron.distributed import read_distributed
from megalm.pretrained.megatron.rank_files import find_rank_files, read_rank_files
from megalm.pretrained.megatron.save_folder import iteration_folder
from megalm.pretrained.megatron.settings import RecordedSettings, comparable_settings
from megalm.pretrained.megatron.start_token import with_start_token
from megalm.pretrained.megatron.stored_tensors import StoredTensors
from megalm.pretrained.megatron.yaml_settings import arguments_from_yaml
from megalm.pretrained.nemo import NemoArchive
from megalm.pretrained.weights import TensorFiles

log = logging.getLogger(__name__)

# Megatron's `checkpoint_version`, which decides the order of the rows in the fused QKV matrix.
_OLDEST_VERSION = 0
_CURRENT_VERSION = 3


def open_megatron_checkpoint(
    path: Path, description: RunConfig | None, *, is_new_run: bool
) -> TensorFiles:
    """Open a `--save` folder or an iteration folder as the model and tokenizer of `description`.

    Raise `UserError` if `description` is None, or does not fit the checkpoint.
    """
    if description is None:
        raise UserError(
            f"{path} is a checkpoint of Megatron-LM, which holds no tokenizer. Describe its model "
            "with --config FILE, or with --family and the flags that it was trained with."
        )
    model = _single_stack_model(description, path)
    tokenizer = _open_tokenizer(description.tokenizer.name, description, is_new_run=is_new_run)
    folder = iteration_folder(path)
    tensors, state = _read_tensors(folder, model, checkpoint_version=None)
    arguments = state.get("args") or arguments_from_yaml(folder)
    recorded = RecordedSettings.from_arguments(arguments, folder, description)
    recorded.check_model(model, folder, is_new_run=is_new_run)
    if not is_new_run:
        description = with_start_token(description, tokenizer, path)
    return _as_tensor_files(path, folder, description, tokenizer, tensors, recorded)


def open_nemo_archive(
    path: Path, description: RunConfig | None, *, is_new_run: bool
) -> TensorFiles:
    """Open a NeMo archive as the model of `description`, or else as its own config describes it.

    A tokenizer inside the archive takes precedence over that of `description`.
    """
    archive = NemoArchive(path)
    if description is None:
        description = archive.config()
    model = _single_stack_model(description, path)
    tokenizer_name = archive.bundled_tokenizer() or description.tokenizer.name
    tokenizer = _open_tokenizer(tokenizer_name, description, is_new_run=is_new_run)

    archived = archive.config_without_tokenizer()
    if archived.model.family != model.family:
        raise UserError(f"{path} is a {archived.model.family} model, not a {model.family} model.")
    assert isinstance(archived.model, StackConfig)
    # NeMo records no version, but only whether the weights came from the oldest one.
    checkpoint_version = _OLDEST_VERSION if archive.cfg.get("megatron_legacy") else _CURRENT_VERSION
    tensors, _ = _read_tensors(archive.weights_folder(), model, checkpoint_version)
    recorded = RecordedSettings(
        settings=comparable_settings(archived.model),
        zero_centered=bool(archived.train.init_zero_centered),
        interleaved=archived.train.init_rope_interleaved,
    )
    recorded.check_model(model, path, is_new_run=is_new_run)
    if not is_new_run:
        description = with_start_token(description, tokenizer, path)
    return _as_tensor_files(path, path, description, tokenizer, tensors, recorded)


def _single_stack_model(description: RunConfig, path: Path) -> StackConfig:
    """Return the described model. Raise `UserError` for a BLT, which Megatron does not have."""
    model = description.model
    if not isinstance(model, StackConfig):
        raise UserError(
            f"A {model.family} model cannot start from {path}. Convert that with `megalm export`, "
            "and name the result."
        )
    return model


def _open_tokenizer(name: str, config: RunConfig, *, is_new_run: bool) -> Tokenizer:
    """Open a tokenizer, for a new run through `config.cache_dir` if that folder exists already.

    The folder is not created here, because `megalm check` calls this too and must write nothing.
    """
    if is_new_run and config.cache_dir.is_dir():
        return fetch_tokenizer(name, Cache(config.cache_dir))
    return load_tokenizer(name)


def _read_tensors(
    folder: Path, model: StackConfig, checkpoint_version: int | None
) -> tuple[StoredTensors, dict[str, Any]]:
    """Return the weights in either of Megatron's formats, and the state saved beside them.

    Only the format with a file for each rank needs `checkpoint_version`. None takes the files' own.
    """
    if find_rank_files(folder):
        return read_rank_files(folder, model, checkpoint_version)
    return read_distributed(folder)


def _as_tensor_files(
    named_path: Path,
    folder: Path,
    description: RunConfig,
    tokenizer: Tokenizer,
    tensors: StoredTensors,
    recorded: RecordedSettings,
) -> TensorFiles:
    """Check the tokenizer and the tensors against the description, and return the opened weights.

    `named_path` is what the user named, and `folder` is the checkpoint that was chosen there.
    """
    recorded.check_tokenizer(tokenizer, folder)
    tokenizer = get_spec(description.model).prepare_tokenizer(tokenizer)
    config = _with_stored_sizes(description, tensors, tokenizer, folder)
    assert isinstance(config.model, StackConfig)
    read_tensor = converting_reader(tensors, config.model, recorded, folder)
    log.info(
        "Reading only the weights of %s: no optimizer state, step or place in the data.", folder
    )
    return TensorFiles(named_path, config, read_tensor, named_tokenizer=tokenizer)


def _with_stored_sizes(
    config: RunConfig, tensors: StoredTensors, tokenizer: Tokenizer, folder: Path
) -> RunConfig:
    """Return the resolved config, with the vocabulary and the positions that the tensors have.

    Megatron's softmax includes the vocabulary's padding. So the padding rows count as vocabulary,
    unless the config sets a smaller `model.vocab_size`. The result has no phases, and its
    `data.seq_length` is at most the number of learned positions. Raise `UserError` if the
    embeddings are missing, or are too few for the tokenizer.
    """
    if WORD_EMBEDDINGS not in tensors:
        raise UserError(f"{folder} has no {WORD_EMBEDDINGS}, so it is of no model that megalm has.")
    rows = tensors[WORD_EMBEDDINGS].shape[0]
    if len(tokenizer) > rows:
        raise UserError(
            f"The tokenizer {tokenizer.name} has {len(tokenizer):,} ids, and {folder} only "
            f"{rows:,} embeddings. Name the tokenizer that it was trained with."
        )
    if rows > len(tokenizer):
        log.info("%s has %d embeddings for %d tokens.", folder, rows, len(tokenizer))
    config.check_vocabulary(len(tokenizer))

    model = config.model
    sizes = {"vocab_size": min(model.vocab_size or rows, rows)}
    seq_length = config.data.seq_length
    if model.positions == "learned" and POSITION_EMBEDDINGS in tensors:
        sizes["max_positions"] = tensors[POSITION_EMBEDDINGS].shape[0]
        seq_length = min(seq_length, sizes["max_positions"])
    data = config.data.with_changes(seq_length=seq_length)
    config = config.with_changes(model=model.with_changes(**sizes), data=data, phases=())
    return config.resolve_defaults(len(tokenizer))
