"""Completing a job's config and tokenizer from its data, and from the weights that it loads.

A resumed run keeps what it decided when it was new, and is checked against its resume point. A new
run makes those decisions, some of them by the model in `train.init_from`. The docstring of
`megalm.pretrained` follows that key from the config file to the weights in the model.
"""

from dataclasses import dataclass

from megalm.checkpoint.folder import Checkpoint
from megalm.config import RunConfig
from megalm.data.cache import Cache
from megalm.data.lost_text import check_no_skipped_files
from megalm.data.paths import named_sources
from megalm.data.tokenizer_match import TokenizedSources
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.eos import trained_end_token, with_stop_token
from megalm.data.tokenizers.generation_config import (
    inherit_generation_settings,
    read_generation_config,
)
from megalm.data.tokenizers.load import fetch_tokenizer, prefer_explicit_casing
from megalm.family.base import family_class
from megalm.family.spec import get_spec
from megalm.pretrained.initial_weights import InitialModel, open_initial_model
from megalm.pretrained.resize import with_vocabulary_size
from megalm.runtime.coordinator import Coordinator
from megalm.training.data.datasets import has_other_sources
from megalm.training.resume import compatibility
from megalm.urls import without_secrets


@dataclass(frozen=True)
class ResolvedRun:
    """A run's resolved config, and the tokenizer and initial model that go with it."""

    config: RunConfig
    tokenizer: Tokenizer  # as the run's checkpoints store it
    initial_model: InitialModel | None = None  # only for a new run with `train.init_from`


def resolve_new_run(config: RunConfig, coordinator: Coordinator) -> ResolvedRun:
    """Resolve the config of a run that has no checkpoint yet."""
    tokenizer = fetch_tokenizer(config.tokenizer.name, Cache(config.cache_dir))
    tokenizer = _prepare_tokenizer(tokenizer, config)
    config = _without_stale_end_token(config, tokenizer)
    compatibility.check_no_other_trainer(config)
    compatibility.check_urls_are_not_redacted(config)
    check_no_skipped_files(config)

    initial = open_initial_model(config, coordinator)
    if initial:
        config, tokenizer = initial.apply_defaults(config, tokenizer)
    sources = TokenizedSources(config)
    tokenizer = sources.match_tokenizer(tokenizer, None)
    _set_generation_settings(tokenizer, initial)

    initial_model_config = initial.model_config_for_samples() if initial else None
    family = family_class(config.model)
    model = family.config_for_new_run(config.model, tokenizer, sources, initial_model_config)
    config = _choose_end_token(config.with_changes(model=model), tokenizer, sources, initial)
    if initial:
        config = initial.resolve_config(config, tokenizer)
    else:
        config = config.resolve_defaults(len(tokenizer))
    return ResolvedRun(config, _tokenizer_to_store(tokenizer, config), initial)


def resolve_resumed_run(config: RunConfig, resume_point: Checkpoint) -> ResolvedRun:
    """Resolve the config of a job that goes on from a checkpoint, as an anneal also does.

    Raise `UserError` if the config or the tokenizer differs from the checkpoint's in a way that a
    resumed run may not, and that `train.accept_changes` does not allow.
    """
    saved_config = resume_point.whole_config
    accepted = config.train.accept_changes
    # With the checkpoint's own copy of the tokenizer, a resumed run needs no network.
    keeps_tokenizer = (
        resume_point.config.tokenizer == config.tokenizer and "tokenizer" not in accepted
    )
    if keeps_tokenizer:
        tokenizer = resume_point.tokenizer()
    else:
        tokenizer = fetch_tokenizer(config.tokenizer.name, Cache(config.cache_dir))
        tokenizer = prefer_explicit_casing(tokenizer, resume_point.tokenizer())
    tokenizer = _prepare_tokenizer(tokenizer, config)
    config = _without_stale_end_token(config, tokenizer)
    if "data" in accepted or "tokenizer" in accepted or has_other_sources(resume_point, config):
        tokenizer = TokenizedSources(config).match_tokenizer(tokenizer, resume_point.tokenizer())
    if not keeps_tokenizer:
        inherit_generation_settings(tokenizer, resume_point.tokenizer())

    config = with_vocabulary_size(config, resume_point, tokenizer)
    config = config.with_saved_values(saved_config).resolve_defaults(
        len(tokenizer), saved_config.model
    )
    if config.model.family == saved_config.model.family:  # or else `check_settings` refuses it
        config = _keep_end_token(config, tokenizer, resume_point)
    compatibility.check_settings(resume_point, config, tokenizer)
    check_no_skipped_files(config, _source_names(saved_config))
    model = family_class(config.model).config_for_resumed_run(config.model, resume_point.folder)
    return ResolvedRun(config.with_changes(model=model), _tokenizer_to_store(tokenizer, config))


def _prepare_tokenizer(tokenizer: Tokenizer, config: RunConfig) -> Tokenizer:
    """Add the special tokens that the family needs, and check that the model has room for all."""
    tokenizer = get_spec(config.model).prepare_tokenizer(tokenizer)
    config.check_vocabulary(len(tokenizer))
    return tokenizer


def _set_generation_settings(tokenizer: Tokenizer, initial: InitialModel | None) -> None:
    """Give a new run's tokenizer the chat template and generation settings of its initial model.

    The generation settings are emptied if there is no initial model, or if that model gives only
    its layers.
    """
    if initial is None or initial.gives_only_layers:
        tokenizer.generation_config = {}  # those beside the tokenizer were chosen for another model
    elif initial.tokenizer is None:
        tokenizer.generation_config = read_generation_config(initial.weights.folder)
    else:
        inherit_generation_settings(tokenizer, initial.tokenizer)


def _is_end_token_copied(config: RunConfig) -> bool:
    """Return whether `data.end_token` comes from a run's `config.yaml`, and not from the user.

    That file states the token that suited that run's tokenizer and data, which may have changed.
    """
    return config.origin.run_file is not None and not config.origin.overrides("data.end_token")


def _without_stale_end_token(config: RunConfig, tokenizer: Tokenizer) -> RunConfig:
    """Unset a copied `data.end_token` that is not one of this tokenizer's added tokens."""
    if (
        _is_end_token_copied(config)
        and config.data.end_token not in tokenizer.added_tokens().values()
    ):
        return _with_end_token(config, None)
    return config


def _choose_end_token(
    config: RunConfig, tokenizer: Tokenizer, sources: TokenizedSources, initial: InitialModel | None
) -> RunConfig:
    """Set a new run's `data.end_token` if it is unset, or check a copied one against the data."""
    family = family_class(config.model)
    if config.data.end_token is not None:
        if _is_end_token_copied(config):
            family.check_end_token(config, tokenizer, sources.corpora())
        return config
    trained_token = None
    if initial and isinstance(initial.weights, Checkpoint) and initial.tokenizer:
        trained_token = trained_end_token(initial.weights.config, initial.tokenizer)
    end_token = family.default_end_token(config.model, tokenizer, sources.corpora(), trained_token)
    return _with_end_token(config, end_token)


def _keep_end_token(config: RunConfig, tokenizer: Tokenizer, resume_point: Checkpoint) -> RunConfig:
    """Give a resumed run its checkpoint's `data.end_token`, and check new sources against it.

    The checkpoint's token is taken only if the key is unset and `tokenizer` has that token. A token
    that the user chose for this job is neither replaced nor checked.
    """
    if config.data.end_token and not _is_end_token_copied(config):
        return config
    saved_token = resume_point.config.data.end_token
    if config.data.end_token is None:
        # Another tokenizer may have no such token.
        config = _with_end_token(config, saved_token if saved_token in tokenizer.pieces else None)
    old_sources = _source_names(resume_point.whole_config)
    if _source_names(config) - old_sources:
        new_corpora = TokenizedSources(config).corpora(old_sources)
        family_class(config.model).check_end_token(config, tokenizer, new_corpora)
    return config


def _with_end_token(config: RunConfig, end_token: str | None) -> RunConfig:
    return config.with_changes(data=config.data.with_changes(end_token=end_token))


def _source_names(config: RunConfig) -> set[str]:
    """Return the names of all the config's sources, without credentials, as a run stores them."""
    return {without_secrets(name) for name, _ in named_sources(config)}


def _tokenizer_to_store(tokenizer: Tokenizer, config: RunConfig) -> Tokenizer:
    """Return the tokenizer for the run's checkpoints, whose generation stops at the end token."""
    end_token = config.data.end_token
    return with_stop_token(tokenizer, end_token, "data.end_token") if end_token else tokenizer
