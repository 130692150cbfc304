"""Checking what a config names: its files, its initial weights, and the run that it anneals."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from megalm.checkpoint.manifest import (
    Manifest,
    candidate_folders,
    checkpoint_folders,
    newest_intact_folder,
    newest_intact_manifest,
)
from megalm.config import RunConfig
from megalm.config.layer import round_up
from megalm.config.paths import expand_path
from megalm.data.lost_text import check_no_skipped_files
from megalm.data.paths import NO_DATA, check_source, named_sources
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import load_tokenizer
from megalm.errors import TrainingError, UserError
from megalm.family.spec import get_spec
from megalm.optim.anneal import resolve_anneal
from megalm.optim.warmup import with_adjusted_warmup


def with_anneal(config: RunConfig) -> RunConfig:
    """Return an anneal's config as its next job would complete it, and any other unchanged.

    An anneal is a run that branches from `anneal.checkpoint` and decays the learning rate. Its
    length and first rate may come from that checkpoint, or from its own once it has saved one.
    Raises `UserError` if there is no checkpoint to begin from.
    """
    if config.anneal.checkpoint is None:
        return config
    with suppress(UserError):  # `missing_files` has a note for a run.dir that cannot be found
        latest = newest_intact_manifest(checkpoint_folders(config.run_dir))
        if latest and latest.config.anneal.checkpoint == config.anneal.checkpoint:
            return resolve_anneal(config, latest, begins_anneal=False)
    path = expand_path(config.anneal.checkpoint, "anneal.checkpoint")
    folder = newest_intact_folder(candidate_folders(path))
    if folder is None:
        raise UserError(f"anneal.checkpoint: {path} holds no megalm checkpoint.")
    return resolve_anneal(config, Manifest.read(folder), begins_anneal=True)


def with_warmup(config: RunConfig) -> RunConfig:
    """Return the config with the warmup that its next job would use, shortened if need be.

    Under `train.epochs` the number of steps is not known yet, so the config is unchanged.
    """
    if config.train.epochs:
        return config
    return with_adjusted_warmup(config, _saved_config(config))


def missing_files(config: RunConfig) -> list[str]:
    """Return a note for each source or path of the config that cannot be found.

    These are not errors, as the files or environment variables may exist where the job runs.
    """
    data = config.data
    checks: list[Callable[[], object]] = [
        partial(check_source, name, key, data.is_legacy(name))
        for name, key in named_sources(config)
    ]
    paths = {
        "run.dir": config.run.dir,
        "data.cache_dir": data.cache_dir,
        "train.init_from": config.train.init_from,
    }
    checks += [partial(expand_path, path, key) for key, path in paths.items() if path]
    if _saved_config(config) is None:
        checks.append(partial(check_no_skipped_files, config, offline=True))

    notes = [] if data.blend else [NO_DATA]
    for check in checks:
        try:
            check()
        except UserError as error:
            notes.append(str(error))
    return list(dict.fromkeys(notes))


def with_vocabulary(config: RunConfig) -> tuple[RunConfig, Tokenizer | None, list[str]]:
    """Find the size of the vocabulary, from the initial weights or the tokenizer.

    Return the config, the tokenizer (None if it does not load), and notes for the user. If the size
    was found, the config has it as `model.vocab_size`, and has its derived defaults filled in.
    Raise `UserError` for initial weights that `megalm train` would refuse.
    """
    vocab_size, notes = _check_initial_weights(config)
    tokenizer = None
    try:
        tokenizer = load_tokenizer(config.tokenizer.name, download=vocab_size is None)
        token_count = len(get_spec(config.model).prepare_tokenizer(tokenizer))
        config.check_vocabulary(token_count)
        if vocab_size is None:
            vocab_size = round_up(token_count, config.model.vocab_multiple)
    except UserError as error:
        notes.append(str(error))
    if vocab_size:
        config = config.with_changes(model=config.model.with_changes(vocab_size=vocab_size))
        config = config.resolve_defaults(vocab_size)
    return config, tokenizer, notes


def _saved_config(config: RunConfig) -> RunConfig | None:
    """Return the config of the latest checkpoint in `run.dir`, or None if there is none."""
    with suppress(UserError):
        latest = newest_intact_manifest(checkpoint_folders(config.run_dir))
        if latest:
            return latest.whole_config
    return None


def _check_initial_weights(config: RunConfig) -> tuple[int | None, list[str]]:
    """Check the weights that `train.init_from` names, if the next job would use them.

    Return `model.vocab_size`, which the weights may decide (None if it is still unknown), and notes
    for the user. Opening the weights needs torch, which this command does not import, so a
    subprocess does it. Raise `UserError` if it refuses them, and `TrainingError` if it crashes.
    """
    vocab_size = config.model.vocab_size
    name = config.train.init_from
    if name is None or config.anneal.checkpoint:
        return vocab_size, []
    try:
        expand_path(name, "train.init_from")
    except UserError:  # the job's script may set the variable, and `missing_files` has a note
        return vocab_size, []
    with suppress(UserError):
        if checkpoint_folders(config.run_dir):
            note = f"{config.run_dir} has checkpoints, so train.init_from is not used."
            return vocab_size, [note]

    process = subprocess.run(
        [sys.executable, "-m", "megalm.commands.initial_weights_check"],
        input=config.model_dump_json(),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    if process.returncode:
        raise TrainingError(f"train.init_from: opening {name} failed, as shown above.")
    result = json.loads(process.stdout.splitlines()[-1])
    if "refusal" in result:
        raise UserError(result["refusal"])
    return result["vocab_size"], list(result["notes"])
