"""Everything that can be checked and built before a process group exists."""

import importlib.util
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection

from megalm.checkpoint import folder
from megalm.checkpoint.folder import Checkpoint, Progress
from megalm.checkpoint.weights import NoTokenizer, Weights, find_weights
from megalm.config import Layout, RunConfig, spec_of
from megalm.config.paths import expand_path
from megalm.config.training import LogConfig
from megalm.data.cache import Cache
from megalm.data.tokenized import Sources
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.files import fetch_tokenizer, folded_like
from megalm.errors import UserError
from megalm.family.base import Family, Start, family_class, family_of
from megalm.kernels.base import Kernels
from megalm.kernels.choice import Choice, candidates, why_no_graphs, why_these
from megalm.nn import StageContext
from megalm.nn.packing import fixed_size
from megalm.runtime.coordinator import ALONE, Coordinator
from megalm.runtime.devices import claim_device
from megalm.training.datasets import Datasets, build_datasets, log_datasets, with_steps
from megalm.training.resume import compatibility

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: RunConfig  # resolved, and with the steps that its epochs take
    given_steps: int | None
    tokenizer: Tokenizer
    family: Family[Any, Any]
    datasets: Datasets
    resume_from: Checkpoint | None
    init_from: Start | None
    layout: Layout
    candidates: list[list[Kernels]]
    choice: Choice  # the first of them, until they have been checked

    @property
    def kernels(self) -> Kernels:
        return self.choice.kernels

    def context(self, groups: ProcessGroupCollection, chunk: int | None = None) -> StageContext:
        train, overlap = self.config.train, self.config.parallel.overlap
        return StageContext(
            groups, self.layout, self.kernels, train.precision, chunk, train.recompute, overlap
        )


def prepare(
    config: RunConfig,
    layout: Layout,
    saved: Checkpoint | None = None,
    coordinator: Coordinator = ALONE,
) -> Job:
    claim_device(config.train.precision, coordinator)
    tiers = candidates(config, layout, fixed_size(config))
    first = tiers[0][0]
    choice = Choice(first, why_these(config.train), not why_no_graphs(config, first))
    _check_extras(config.log)
    config, tokenizer, initial = _resolved(config, saved, coordinator)
    family = family_of(config, tokenizer)
    datasets = _datasets(config, family, saved, initial)
    counted, steps = with_steps(config, datasets.train), config.train.steps
    start: Start | None = initial
    if initial and compatibility.gives_only_layers(initial, config):
        log.info("%s", compatibility.only_layers_note(config))
        start = family.start_from_layers(config, initial)
    return Job(counted, steps, tokenizer, family, datasets, saved, start, layout, tiers, choice)


def prepare_data(config: RunConfig) -> None:
    """Fill the cache with all that the run will look for there. It takes no GPU or layout."""
    saved = folder.newest_good(folder.saved_folders(config.run_dir))
    config, tokenizer, initial = _resolved(config, saved, ALONE)
    datasets = _datasets(config, family_of(config, tokenizer), saved, initial)
    log_datasets(datasets, with_steps(config, datasets.train), Progress())


def _resolved(
    config: RunConfig, saved: Checkpoint | None, coordinator: Coordinator
) -> tuple[RunConfig, Tokenizer, Weights | None]:
    """The whole config, its tokenizer, and the weights that a new run starts from."""
    accepted, family = config.train.accept_changes, family_class(config.model)
    if saved and saved.config.tokenizer == config.tokenizer and "tokenizer" not in accepted:
        tokenizer = saved.tokenizer()  # a resumed run needs no network
    else:
        tokenizer = fetch_tokenizer(config.tokenizer.name, Cache(config.cache_dir))
        tokenizer = folded_like(tokenizer, saved.tokenizer()) if saved else tokenizer
    tokenizer = spec_of(config.model).prepare_tokenizer(tokenizer)
    config.check_vocabulary(len(tokenizer))
    if saved:
        if {"data", "tokenizer"} & {*accepted}:
            tokenizer = Sources(config).fitted(tokenizer, saved.tokenizer())
        config = config.keeping(saved.config).resolved(len(tokenizer), saved.config.model)
        compatibility.check_settings(saved, config, tokenizer)
        model = family.for_resumed_run(config.model, saved.folder)
        return config.changed(model=model), tokenizer, None

    compatibility.check_no_other_trainer(config)
    compatibility.check_whole_urls(config)
    initial = learnt = earlier = None
    if config.train.init_from is not None:
        source = expand_path(config.train.init_from, "train.init_from")
        initial = find_weights(source, coordinator, like=config.model)
        learnt = initial.config.model
        if not compatibility.gives_only_layers(initial, config):
            with suppress(NoTokenizer):
                earlier = initial.tokenizer()
    tokenizer = (sources := Sources(config)).fitted(tokenizer, earlier)
    config = config.changed(model=family.for_new_run(config.model, tokenizer, sources, learnt))
    config = config.resolved(len(tokenizer), learnt)
    if initial:
        compatibility.check_weights(initial, config, tokenizer)
    return config, tokenizer, initial


def _datasets(
    config: RunConfig, family: Family[Any, Any], saved: Checkpoint | None, initial: Weights | None
) -> Datasets:
    if weights := saved or initial:
        family.take_preparation(weights, bool(saved))
    start = initial if isinstance(initial, Checkpoint) else saved
    datasets = build_datasets(config, family, start, bool(saved))
    if saved and "data" not in config.train.accept_changes:
        compatibility.check_data(saved, datasets.identity)
    return datasets


def _check_extras(settings: LogConfig) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(settings, key) and importlib.util.find_spec(package) is None:
            raise UserError(f"log.{key} needs a package that is missing: pip install {package}")
