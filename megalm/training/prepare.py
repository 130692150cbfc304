"""Everything that can be checked and built before a process group exists."""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection

from megalm.checkpoint import folder
from megalm.checkpoint.folder import Checkpoint, Progress
from megalm.checkpoint.weights import Weights, find_weights
from megalm.config import Layout, RunConfig
from megalm.config.families import family_of
from megalm.config.paths import expand_path
from megalm.data.cache import Cache
from megalm.data.tokenized import Sources
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.files import fetch_tokenizer, folded_like
from megalm.errors import UserError
from megalm.family.base import Family, StageContext
from megalm.kernels.base import Kernels
from megalm.kernels.choice import Choice, candidates, why_no_graphs, why_these
from megalm.nn.packing import fixed_size
from megalm.runtime.coordinator import ALONE, Coordinator
from megalm.runtime.devices import claim_device
from megalm.training.datasets import Datasets, brief, build_datasets, log_datasets, with_steps
from megalm.training.resume import compatibility


@dataclass(frozen=True)
class Inputs:
    config: RunConfig  # resolved, and with the steps that its epochs take
    given_steps: int | None
    tokenizer: Tokenizer
    family: Family[Any]
    datasets: Datasets
    resume_from: Checkpoint | None
    init_from: Weights | None


@dataclass(frozen=True)
class Job(Inputs):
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
    choice = Choice(first, why_these(config), not why_no_graphs(config, layout, first))
    _check_extras(config)
    return Job(
        layout=layout, candidates=tiers, choice=choice, **vars(_inputs(config, saved, coordinator))
    )


def prepare_data(config: RunConfig) -> None:
    """Fill the cache with all that the run will look for there. It takes no GPU or layout."""
    inputs = _inputs(config, folder.newest_good(folder.saved_folders(config.run_dir)), ALONE)
    log_datasets(inputs.datasets, inputs.config, Progress())


def _inputs(config: RunConfig, saved: Checkpoint | None, coordinator: Coordinator) -> Inputs:
    accepted = config.train.accept_changes
    if saved and saved.config.tokenizer == config.tokenizer and "tokenizer" not in accepted:
        tokenizer = saved.tokenizer()  # a resumed run needs no network
    else:
        tokenizer = fetch_tokenizer(config.tokenizer.name, Cache(config.cache_dir))
        tokenizer = folded_like(tokenizer, saved.tokenizer()) if saved else tokenizer
    if config.model.family == "bert":
        tokenizer = tokenizer.for_bert()
        for role in ("cls", "sep", "mask"):
            tokenizer.require(role, "BERT")
    config.check_vocabulary(len(tokenizer))
    initial = None
    if not saved:
        compatibility.check_no_other_trainer(config)
        compatibility.check_whole_urls(config)
    if not saved and config.train.init_from is not None:
        source = expand_path(config.train.init_from, "train.init_from")
        initial = find_weights(source, coordinator, like=config.model)
    if not saved:
        sources = Sources(config)
        tokenizer = sources.fitted(tokenizer, initial)
        config = sources.with_start(config, tokenizer, initial)
    elif {"data", "tokenizer"} & {*accepted}:
        tokenizer = Sources(config).fitted(tokenizer, saved)
    start = saved or initial
    config = config.resolved(len(tokenizer), start.config.model if start else None)

    if saved:
        compatibility.check_settings(saved, config, tokenizer)
        config = compatibility.with_saved_patching(saved, config)
        config = compatibility.with_saved_reading(saved, config)
    if initial:
        compatibility.check_weights(initial, config, tokenizer)
    family = family_of(config, tokenizer)
    checkpoint = start if isinstance(start, Checkpoint) else None
    datasets = build_datasets(config, tokenizer, family, checkpoint, resumes=bool(saved))
    for component in () if saved else datasets.train.components:
        family.check_coverage(component.samples)
    if saved and "data" not in accepted:
        compatibility.check_data(replace(saved, data=brief(saved.data)), brief(datasets.identity))
    counted = with_steps(config, datasets.train)
    return Inputs(counted, config.train.steps, tokenizer, family, datasets, saved, initial)


def _check_extras(config: RunConfig) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(config.log, key) and importlib.util.find_spec(package) is None:
            raise UserError(f"log.{key} needs a package that is missing: pip install {package}")
