"""The work of `megalm eval`: it completes the config, opens the text and calls the evaluator.

The text is either the files that `--data` names, or what the model's run held out (`uses_run_data`
below). The latter needs `loaded.weights` to be a `Checkpoint` of megalm, which records the run's
sources. Any other model, such as one from the Hugging Face Hub, needs `--data`.
"""

import gc
import logging
from collections.abc import Sequence
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from megalm.checkpoint.folder import Checkpoint
from megalm.commands.evaluate.output import Figures, ModelScores
from megalm.commands.evaluate.sources import (
    SourceToScore,
    held_out_sources,
    make_samples,
    sources_from_flags,
)
from megalm.commands.evaluate.unseen import common_documents_of, unseen_sources, writable_cache_dir
from megalm.config import RunConfig, parse_config
from megalm.config.evaluation import EvalConfig
from megalm.config.parse import flatten_settings, merge_into, parse_overrides
from megalm.config.phases import AnnealConfig, Phase, PhaseData
from megalm.config.training import ParallelConfig
from megalm.config.values import without_phase_number
from megalm.data.indexed.spans import Spans
from megalm.data.paths import named_sources
from megalm.data.tokenizer_match import TokenizedSources
from megalm.dialects.megatron.flags import TrackedFlags
from megalm.errors import UserError
from megalm.evaluation.evaluator import Samples
from megalm.evaluation.results import Evaluation
from megalm.evaluation.saved_model import divides_model, evaluation_layout, open_evaluator
from megalm.evaluation.tasks.scorer import TaskScorer, load_suite
from megalm.evaluation.tasks.suite import TaskSuite
from megalm.family.base import Family, build_family, family_class
from megalm.family.spec import get_spec
from megalm.inference.model import LoadedModel
from megalm.runtime.coordinator import Coordinator
from megalm.training.data.held_out import check_sources

log = logging.getLogger(__name__)

# The config keys that say how raw text is read and indexed.
_READING_KEYS = (
    "data.text_key",
    "data.text_unit",
    "data.encoding",
    "data.on_error",
    "data.language",
    "data.end_token",
    "data.max_unknown",
)
# These change how a text is indexed, and so which documents the run's split would hold out.
_ONLY_WITH_DATA_FLAG = (*_READING_KEYS, "model.sentence_order")
# The keys that an override may change. Each family adds some `model` keys.
_CHANGEABLE_KEYS = (
    *_READING_KEYS,
    # These four say where the run's sources are now, if they have moved.
    "data.blend",
    "data.validation",
    "data.test",
    "phases",
    "data.seq_length",
    "data.cache_dir",
    "train.micro_batch_size",
    "eval.tasks",
    "eval.task_path",
    *(f"parallel.{key}" for key in ParallelConfig.model_fields),
)


class EvalOptions(NamedTuple):
    """The flags and overrides of `megalm eval`, which apply to each of its models."""

    split: str | None  # the run's held-out split, if `--split` names one
    data: Sequence[str]  # the sources to score in place of the run's own
    overrides: Sequence[str]
    keeps_trained: bool  # whether to score documents of `data` that a model was trained on

    def overrides_key(self, key: str) -> bool:
        return key in dict(flatten_settings(parse_overrides(self.overrides)))


def overrides_among(megatron_flags: Sequence[str]) -> list[str]:
    """Return those overrides among Megatron-LM's flags that change how a model is scored.

    The flags describe the model, and scoring replaces some keys of that description, such as
    `data.end_token`. So these overrides must be applied again afterwards.
    """
    return [
        word
        for word in TrackedFlags(megatron_flags).overrides
        if any(key in _CHANGEABLE_KEYS for key, _ in flatten_settings(parse_overrides([word])))
    ]


def evaluate_models(
    models: dict[str, LoadedModel], options: EvalOptions, coordinator: Coordinator
) -> dict[str, ModelScores]:
    """Score each model in turn, and remove it from `models` to free its memory. Collective.

    All are scored on the same documents of `options.data`: those that none was trained on. Raises
    `UserError` if a source in it gives no sample, or if a run's held-out split gives none.
    """
    with TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        configs = [_task_config(loaded, options, scratch) for loaded in models.values()]
        suite = load_suite(configs[0], coordinator) if configs[0].eval.tasks else None
        common_documents = None
        if len(models) > 1 and options.data:
            common_documents = _documents_for_all(list(models.values()), options, scratch)
        elif _hold_out_different_text(list(models.values())):
            log.warning("Each model is scored on its own held-out text. To compare, add --data.")

        has_several_models = len(models) > 1
        scores = {}
        for name in list(models):
            loaded = models.pop(name)
            scores[name] = _evaluate_model(
                loaded, options, scratch, coordinator, suite, common_documents
            )
            if has_several_models or len(scores[name].by_source) > 1:
                _log_losses(name, scores[name])
            del loaded
            gc.collect()
        return scores


def _log_losses(name: str, scores: ModelScores) -> None:
    """Log a model's loss on each source now, since the table comes only after all models."""
    log.info("Scored %s", name)
    for source, figures in scores.by_source.items():
        log.info("  %s: loss %.4f", source, figures["loss"])


def _hold_out_different_text(models: Sequence[LoadedModel]) -> bool:
    """Return whether the models' runs may have held out different documents.

    The checkpoints of one run and their mean have not.
    """
    records = [
        (loaded.weights.held_out, loaded.weights.lineage())
        for loaded in models
        if isinstance(loaded.weights, Checkpoint)
    ]
    return any(record != records[0] for record in records)


def _evaluate_model(
    loaded: LoadedModel,
    options: EvalOptions,
    scratch: Path,
    coordinator: Coordinator,
    suite: TaskSuite | None,
    common_documents: Sequence[Spans] | None,
) -> ModelScores:
    """Score one model on the text and the tasks. `common_documents` has those of each source."""
    uses_run_data = _uses_run_data(loaded, options, scratch)
    folder = _folder_of_run_sources(loaded, options.overrides) if uses_run_data else "."
    with chdir(folder):
        config = _config_for_scoring(loaded, options, scratch, uses_run_data)
        layout = evaluation_layout(config, coordinator.size)
        if not divides_model(layout):  # so each rank holds the whole model
            # It is loaded before the slow indexing, as a live run may delete an old checkpoint.
            loaded.load_module()

        family = _build_family(config, loaded, options)
        split = options.split or "validation"
        if uses_run_data:
            assert isinstance(loaded.weights, Checkpoint)
            sources = held_out_sources(loaded.weights, family, split)
        elif common_documents:
            whole = sources_from_flags(options.data, loaded, family)
            pairs = zip(whole, common_documents, strict=True)
            sources = [source._replace(documents=documents) for source, documents in pairs]
        else:
            sources = _sources_of_data_flag(loaded, family, options)
        samples = make_samples(sources, loaded, family, may_skip_empty=uses_run_data)
        if uses_run_data and not samples:
            raise UserError(f"The run's {split} part gives no sample. Name other text with --data.")
        scorer = None
        if config.eval.tasks:
            positions = loaded.weights.trained_positions
            scorer = TaskScorer(suite, family, coordinator, positions, loaded=loaded)

        total: Figures = {}
        by_source = {}
        probe_samples: Samples = scorer.short_samples() if scorer else []
        probe_samples = next(iter(samples.values()), probe_samples)
        with open_evaluator(loaded, family, layout, coordinator, probe_samples) as evaluator:
            if samples:
                evaluation = evaluator.evaluate_samples(samples)
                total = _figures(evaluation, sum(map(len, samples.values())))
                for name, source_evaluation in evaluation.by_source.items():
                    by_source[name] = _figures(source_evaluation, len(samples[name]))
            tasks = scorer.scores(scorer.answer(evaluator)) if scorer else {}
    return ModelScores(total, by_source, tasks, (config.model.family, loaded.tokenizer.fingerprint))


def _uses_run_data(loaded: LoadedModel, options: EvalOptions, scratch: Path) -> bool:
    """Return whether to score what the model's run held out. With tasks, there need be none."""
    if options.data:
        return False
    if options.split or not _task_config(loaded, options, scratch).eval.tasks:
        return True
    weights = loaded.weights
    return isinstance(weights, Checkpoint) and bool((weights.held_out or {}).get("validation"))


def _task_config(loaded: LoadedModel, options: EvalOptions, scratch: Path) -> RunConfig:
    """Return the config that names the tasks, and a cache for them: the run's, if it has one."""
    config = _base_config(loaded, scratch, uses_run_data=False)
    if isinstance(loaded.weights, Checkpoint):
        cache_dir = str(writable_cache_dir(loaded.weights, scratch))
        config = config.with_changes(data=config.data.with_changes(cache_dir=cache_dir))
    task_keys = ("eval", "data.cache_dir")
    overrides = [word for word in options.overrides if word.startswith(task_keys)]
    return _apply_overrides(config, overrides, uses_run_data=False)


def _config_for_scoring(
    loaded: LoadedModel, options: EvalOptions, scratch: Path, uses_run_data: bool
) -> RunConfig:
    """Return the model's config with the overrides."""
    config = _base_config(loaded, scratch, uses_run_data)
    return _apply_overrides(config, options.overrides, uses_run_data)


def _build_family(config: RunConfig, loaded: LoadedModel, options: EvalOptions) -> Family[Any, Any]:
    """Return the model's family, with the end token that suits the sources of `--data`."""
    if options.data and not options.overrides_key("data.end_token"):
        config = _with_end_token(config, loaded, options.data)
    return build_family(config, loaded.tokenizer)


def _sources_of_data_flag(
    loaded: LoadedModel, family: Family[Any, Any], options: EvalOptions
) -> list[SourceToScore]:
    """Return the sources of `--data`, less what the model was trained on unless that is kept."""
    sources = sources_from_flags(options.data, loaded, family)
    if not sources or not isinstance(loaded.weights, Checkpoint) or options.keeps_trained:
        return sources
    by_name = dict(zip(dict.fromkeys(options.data), sources, strict=True))
    moved_names = family.config.sources if options.overrides_key("data.blend") else []
    return unseen_sources(by_name, loaded.weights, family, moved_names)


def _documents_for_all(
    models: Sequence[LoadedModel], options: EvalOptions, scratch: Path
) -> list[Spans]:
    """Return the documents of each source of `--data` that every model may be scored on."""
    sources_by_model = []
    for loaded in models:
        config = _config_for_scoring(loaded, options, scratch, uses_run_data=False)
        family = _build_family(config, loaded, options)
        sources_by_model.append(_sources_of_data_flag(loaded, family, options))
    return [common_documents_of(versions) for versions in zip(*sources_by_model, strict=True)]


def _figures(evaluation: Evaluation, sample_count: int) -> Figures:
    """Return what the command prints of an evaluation, in the order in which it is printed."""
    figures = evaluation.scores.metrics()
    bits_per_byte = figures.pop("bits_per_byte", None)
    figures["perplexity"] = evaluation.perplexity
    if bits_per_byte is not None:
        figures["bits_per_byte"] = bits_per_byte
    figures |= evaluation.accuracies
    figures["samples"] = sample_count
    figures["tokens"] = evaluation.scores.tokens
    figures["targets"] = evaluation.targets
    return figures


def _folder_of_run_sources(loaded: LoadedModel, overrides: Sequence[str]) -> str:
    """Return the folder that the paths of the run's sources are relative to.

    That is the folder where training was launched. It is the current folder instead if the sources
    are no longer found from there, or an override names them anew. Raises `UserError` if they are
    not found here either, or if the model is no checkpoint of megalm and so names no sources.
    """
    checkpoint = loaded.weights
    if not isinstance(checkpoint, Checkpoint):
        raise UserError(f"{checkpoint.folder} names no data. Name a text with --data.")
    config = _apply_overrides(checkpoint.whole_config, overrides, uses_run_data=True)
    has_moved = named_sources(config) != named_sources(checkpoint.whole_config)
    with suppress(OSError, UserError), chdir("." if has_moved else checkpoint.started_in):
        check_sources(config)
        return str(Path.cwd())
    try:
        check_sources(config)
    except UserError as error:
        raise UserError(f"{error} To score another text, name it with --data.") from None
    return "."


def _base_config(loaded: LoadedModel, scratch: Path, uses_run_data: bool) -> RunConfig:
    """Return the model's config for scoring, before the overrides.

    It has no parallelism or tasks, and the masking rate of the run's first phase, as the run's
    evaluations have. Text is indexed in `scratch`, unless the run's own cache can serve.
    """
    config = loaded.config.with_changes(parallel=ParallelConfig(), eval=EvalConfig())
    weights = loaded.weights
    if isinstance(weights, Checkpoint) and weights.phased_config:
        config = config.with_masking_rate(weights.phased_config.model.masking_rate)
        if uses_run_data:
            config = _with_blends_of_all_phases(config, weights.phased_config)
    if uses_run_data and config.cache_dir.is_dir():
        return config
    return config.with_changes(data=config.data.with_changes(cache_dir=str(scratch)))


def _with_blends_of_all_phases(config: RunConfig, phased: RunConfig) -> RunConfig:
    """Return `config` with the blend of every phase in `phased`, which is the run's full config.

    A checkpoint's `config` is that of one phase, but text was held out of all phases' sources. The
    new phases only list those sources, so their steps are arbitrary and they set nothing else.
    """
    phases = [
        Phase(from_step=number, data=PhaseData(blend=phase.data.blend))
        for number, phase in enumerate(phased.phases, 1)
    ]
    return config.with_changes(
        data=config.data.with_changes(blend=phased.data.blend), phases=tuple(phases)
    )


def _apply_overrides(config: RunConfig, overrides: Sequence[str], uses_run_data: bool) -> RunConfig:
    """Return `config` with the overrides. Raise `UserError` for a key that may not change."""
    changes = parse_overrides(overrides)
    spec = get_spec(config.model)
    allowed = [*_CHANGEABLE_KEYS, *(f"model.{key}" for key in spec.eval_keys)]
    for key, _ in flatten_settings(changes):
        key_outside_phase = without_phase_number(key).removeprefix("phases.")
        if key_outside_phase not in allowed:  # `phases.0.data.blend` counts as `data.blend`
            raise UserError(f"megalm eval cannot change {key}. It takes only {', '.join(allowed)}.")
        if key.startswith("phases.") and key_outside_phase.startswith("model."):
            raise UserError(f"megalm eval cannot change {key}. Set {key_outside_phase}.")
        if uses_run_data and key in _ONLY_WITH_DATA_FLAG:
            raise UserError(f"{key} applies only to another text. Name one with --data.")
    changes["model"] = spec.complete_eval_overrides(changes.get("model", {}))
    tree = config.model_dump(mode="json")
    merge_into(changes, tree)
    changed = parse_config(tree, "megalm eval")
    if "fsdp" in changes.get("parallel", {}) and changed.parallel.fsdp == "auto":
        raise UserError(
            "megalm eval cannot decide parallel.fsdp=auto, which goes by the memory of training. "
            "Set it to true, false or the number of ranks in a group."
        )
    return changed


def _with_end_token(config: RunConfig, loaded: LoadedModel, data: Sequence[str]) -> RunConfig:
    """Return the config with the token that ends each document of the sources in `data`.

    A checkpoint of megalm keeps the end token that it was trained with, and `UserError` is raised
    if a preprocessed source does not fit that token. Any other model gets the token that a new run
    on these sources would choose.
    """
    without_sources = config.data.with_changes(blend=None, validation=None, test=None)
    without_phases = config.with_changes(phases=(), anneal=AnnealConfig())
    indexed = []  # those of the sources that are preprocessed already
    for name in data:
        source_config = without_phases.with_changes(data=without_sources.with_changes(blend=name))
        indexed.extend(TokenizedSources(source_config).corpora())
    family = family_class(config.model)
    if isinstance(loaded.weights, Checkpoint):
        family.check_end_token(config, loaded.tokenizer, indexed)
        return config
    learnt_end_token = None  # only a checkpoint records one
    end_token = family.default_end_token(config.model, loaded.tokenizer, indexed, learnt_end_token)
    return config.with_changes(data=config.data.with_changes(end_token=end_token))
