"""Patching all sources of a BLT run by one rule and one entropy model.

A rule says where BLT's patches of bytes end. The entropy rule goes by each byte's entropy, which is
how hard the entropy model, a byte-level GPT, finds that byte to predict.

A source that has no entropies is "scored": it is copied into the cache, and its entropies are
computed and stored beside the copy. A `Patcher` is the record of a rule and an entropy model, whose
fingerprint is a hash of its settings and weights.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from megalm.config import Precision
from megalm.config.paths import expand_path
from megalm.data.cache import Cache
from megalm.data.indexed.bin_idx import copy_bin_idx
from megalm.data.indexed.corpus import Corpus
from megalm.errors import UserError
from megalm.models.blt.config import DEFAULT_PATCH_SIZE, PatchingConfig
from megalm.models.blt.patching import store
from megalm.models.blt.patching.entropy import EntropyModel
from megalm.models.blt.patching.patcher import MODEL_FOLDER, Patcher, patcher_folder
from megalm.models.blt.patching.scoring import (
    CorpusScorer,
    default_scoring_precision,
    scoring_batch_tokens,
)
from megalm.models.blt.patching.store import CorpusPatches
from megalm.models.blt.patching.threshold import NoThresholdError, find_threshold
from megalm.models.blt.patching.workers import WorkerShare

log = logging.getLogger(__name__)

_MODEL_KEY = "model.patching.entropy_model"


def patch_sources(
    corpora: Sequence[Corpus],
    config: PatchingConfig,
    inherited: Patcher | None,
    configured: Patcher | None,
) -> dict[Corpus, CorpusPatches]:
    """Return the patches of each source. Raise `UserError` if they are not all patched alike.

    `inherited` is the patcher of the checkpoint or initial weights that the job loads. `configured`
    holds the entropy model that `model.patching.entropy_model` names. Under the entropy rule, a
    source without entropies is scored first, which raises `UserError` if no suitable entropy model
    is at hand. If a source is scored and `config` has no threshold, `_default_entropy_rule`
    chooses the rule for it.
    """
    rule = config.rule
    model = None if configured is None else _load_entropy_model(configured)
    for corpus in corpora:
        store.check_byte_documents(corpus)
    unscored = []
    if rule.mode == "entropy":
        unscored = [corpus for corpus in corpora if _needs_scoring(corpus, model)]
    patches = {
        corpus: store.open_patches(corpus, rule) for corpus in corpora if corpus not in unscored
    }
    _check_patched_alike(patches)
    if not unscored:
        return patches

    # The entropy model is the config's, or else that of a patched source or the loaded weights.
    source_patchers = [entry.patcher for entry in patches.values()]
    known_patchers = list(source_patchers)
    if inherited is not None:
        known_patchers.append(inherited)
    chosen = configured or _first_with_model(known_patchers)
    if chosen is None:
        raise _no_model_error(unscored[0], has_scored_sources=bool(source_patchers))
    if model is None:
        model = _load_entropy_model(chosen)
    if any(patcher.model_fingerprint != model.fingerprint for patcher in source_patchers):
        raise _no_model_error(unscored[0], has_scored_sources=True)

    precision = default_scoring_precision()
    copies = {
        corpus: copy_with_entropies(corpus, model, str(chosen.model_name), precision)
        for corpus in unscored
    }
    if rule.threshold is None:
        rules_of_model = [
            patcher.rule
            for patcher in known_patchers
            if patcher is chosen or _model_fingerprint(patcher) == model.fingerprint
        ]
        inherits_threshold = inherited is not None and inherited.rule.threshold is not None
        if inherits_threshold and not rules_of_model:
            log.warning(
                "The run finds a new threshold, as that of its initial weights is not known to be "
                "for the model in %s.",
                _MODEL_KEY,
            )
        rule = _default_entropy_rule(rule, rules_of_model, copies[unscored[0]])
    for corpus, copy in copies.items():
        patches[corpus] = store.open_patches(copy, rule)
    _check_patched_alike(patches)
    return patches


def configured_patcher(model_name: str) -> Patcher:
    """Return a patcher that holds only the model that `model.patching.entropy_model` names."""
    return Patcher(PatchingConfig(), model_name, model_folder=expand_path(model_name, _MODEL_KEY))


def copy_with_entropies(
    corpus: Corpus, model: EntropyModel, model_name: str, precision: Precision
) -> Corpus:
    """Return a cached copy of `corpus` that has its entropies and their model beside it.

    The work of a killed job is resumed. A copy that exists is used whatever its precision, as
    `megalm data prepare` may have run on another machine.
    """

    def write(prefix: Path) -> None:
        """Score `corpus`, and write its copy, the entropies and the model at `prefix`."""
        model_folder = patcher_folder(prefix) / MODEL_FOLDER
        model.save(model_folder)
        # One rank runs this alone, and reading the original from a checkpoint would take all ranks.
        # So the saved copy of the model is loaded.
        local_model = EntropyModel(model_folder, precision)
        results_folder = prefix.with_name(f"parts-{precision}")
        results_folder.mkdir(exist_ok=True)
        scorer = CorpusScorer(corpus, local_model, results_folder, WorkerShare())
        scorer.run(scoring_batch_tokens(local_model))
        copy_bin_idx(corpus.prefix, prefix)
        patcher = Patcher(PatchingConfig(), model_name, model.fingerprint, precision=precision)
        with TemporaryDirectory() as cache_folder:
            copy = Corpus(corpus.name, prefix, Cache(Path(cache_folder)))
            store.write_entropies(copy, scorer.read_results(), patcher)
        scorer.remove_results()

    return corpus.cached_corpus("with-entropies", [model.fingerprint], write, resumes=True)


def _first_with_model(patchers: Sequence[Patcher]) -> Patcher | None:
    """Return the first patcher that has a copy of its entropy model, or None if none has."""
    return next((patcher for patcher in patchers if patcher.model_folder), None)


def _load_entropy_model(patcher: Patcher) -> EntropyModel:
    """Load the patcher's entropy model.

    Raise `UserError` if the model cannot be opened, or if its fingerprint is not the recorded one.
    """
    assert patcher.model_folder
    try:
        model = EntropyModel(patcher.model_folder)
    except UserError as error:
        raise UserError(f"Cannot open the entropy model ({_MODEL_KEY}): {error}") from None
    if patcher.model_fingerprint not in (None, model.fingerprint):
        raise UserError(
            f"{patcher.model_folder} is not the entropy model that is recorded beside it, which is "
            f"{patcher.model_name} ({patcher.model_fingerprint}). Name that one in {_MODEL_KEY}."
        )
    return model


def _model_fingerprint(patcher: Patcher) -> str | None:
    """Return the fingerprint of the patcher's entropy model, or None if it cannot be known.

    An export holds its entropy model, but records no fingerprint.
    """
    if patcher.model_fingerprint is None and patcher.model_folder:
        return _load_entropy_model(patcher).fingerprint
    return patcher.model_fingerprint


def _no_model_error(corpus: Corpus, has_scored_sources: bool) -> UserError:
    """Return the error for a source without entropies, when no suitable model is at hand."""
    needed = "an entropy model"
    if has_scored_sources:
        needed = "the model that gave those of the other sources"
    return UserError(
        f"{corpus.name} has no entropies to be patched by, and the run lacks {needed}. Name "
        f"one in {_MODEL_KEY}, run `megalm patch` on the text and name the result, or set "
        "model.patching.mode to space or static."
    )


def _needs_scoring(corpus: Corpus, configured_model: EntropyModel | None) -> bool:
    """Return whether the corpus has no entropies, or has some that `configured_model` did not give.

    The second case is logged as a warning. Without a configured model, any entropies will do.
    """
    stored = store.stored_patcher(corpus)
    if stored is None:
        return True
    if configured_model is None or configured_model.fingerprint == stored.model_fingerprint:
        return False
    log.warning(
        "%s is scored anew, as its entropies are not known to be of %s.", corpus.name, _MODEL_KEY
    )
    return True


def _default_entropy_rule(
    rule: PatchingConfig, earlier_rules: Sequence[PatchingConfig], corpus: Corpus
) -> PatchingConfig:
    """Return the rule to patch by, in place of a `rule` that has no threshold.

    That is the first of `earlier_rules` that has a threshold, with its `monotonic` and `min_rise`.
    Only a `max_length` that `rule` sets overrides it. If no earlier rule has a threshold, return
    `rule` with the one that gives `corpus` patches of the default mean size, and raise `UserError`
    if there is no such threshold.
    """
    for earlier in earlier_rules:
        if earlier.threshold is not None:
            return rule.inherit_rule(earlier)

    def search() -> np.ndarray:
        return np.array([find_threshold(corpus, rule, DEFAULT_PATCH_SIZE)])

    try:
        (threshold,) = corpus.cached_array("threshold", [str(rule), DEFAULT_PATCH_SIZE], search)
    except NoThresholdError as error:
        raise UserError(f"{error} Set model.patching.threshold.") from None
    return rule.with_changes(threshold=float(threshold))


def _check_patched_alike(patches: dict[Corpus, CorpusPatches]) -> None:
    """Raise `UserError` if the sources differ in their rule or their entropy model."""
    descriptions = {}  # of one source for each way of patching
    for corpus, entry in patches.items():
        descriptions[str(entry.patcher.identity)] = f"{corpus.name}: {entry.patcher}."
    if len(descriptions) > 1:
        raise UserError(
            f"The sources are patched differently. {' '.join(descriptions.values())} Run `megalm "
            "patch` on all of them with one --entropy-model and one --threshold, or set "
            f"{_MODEL_KEY} and model.patching.threshold."
        )
