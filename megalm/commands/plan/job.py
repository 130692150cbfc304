"""Making a plan: sampling the data, training any tokenizer, and writing the configs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from megalm.commands.plan.start import ContinuedModel
from megalm.config.data import DataConfig
from megalm.config.model import BYTE_TOKENIZER
from megalm.data.paths import absolute_source
from megalm.data.preprocessing.chat_template import ChatTemplate
from megalm.data.readers.record import ReadOptions
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import load_tokenizer
from megalm.data.tokenizers.train import TokenizerOptions, train_tokenizer
from megalm.errors import UserError
from megalm.family.spec import get_spec
from megalm.optim.warmup import with_adjusted_warmup
from megalm.plan.recipe import continued, rules
from megalm.plan.recipe.architectures import ENTROPY_MODEL
from megalm.plan.recipe.choices import Choices
from megalm.plan.recipe.corpus import CorpusSample, CorpusSize, sample_corpus
from megalm.plan.recipe.planner import Allocation, Plan, plan_for_allocation, plan_for_flops
from megalm.plan.recipe.sizing import Problem, estimate_samples, iter_candidates
from megalm.plan.source_contents import SourceContents
from megalm.plan.source_sizes import tokenized_excerpts
from megalm.plan.speed import H100_TFLOPS, Cluster
from megalm.runtime.outputs import claim_name

_MIN_DOCUMENTS = 4  # to train, validate and test on
_MOST_MOLECULE_TOKENS = 4096
# A job's time for starting and for its last save: so many hours, within these shares of its time.
_OVERHEAD_HOURS = 0.25
_OVERHEAD_SHARES = (0.02, 0.2)
_FORWARD_SHARE = 1 / 3  # of a training step's time


@dataclass(frozen=True)
class Request:
    """The arguments of `megalm plan`. The budget is either `flops`, or `gpus` and `hours`."""

    family: str
    sources: list[str]
    file: Path  # the config to write
    pinned: Mapping[str, Any]  # the overrides, by dotted key
    initial: ContinuedModel | None = None  # the model of `train.init_from`
    replay: Sequence[str] = ()
    replay_share: float | None = None
    tokenizer: str | None = None
    flops: float | None = None
    gpus: int | None = None
    hours: float | None = None
    gpu_gib: float = 80.0
    gpus_per_node: int = 8

    @property
    def tokenizer_folder(self) -> Path:
        return self.file.with_name(f"{self.file.stem}-tokenizer")

    @property
    def entropy_file(self) -> Path:
        return self.file.with_name(f"{self.file.stem}-entropy.yaml")


class Result(NamedTuple):
    """A plan that has been written, with what it was made from."""

    plan: Plan
    entropy_plan: Plan | None  # that of a BLT's entropy model, which is trained first
    sample: CorpusSample
    corpus: CorpusSize
    contents: dict[str, SourceContents]  # the duplicates and short documents, by source

    def to_json(self) -> dict[str, Any]:
        """Return the object that --json prints."""
        plan = self.plan
        return {
            "parameters": plan.parameters,
            "tokens": round(plan.size.tokens),
            "epochs": plan.epochs,
            "flops": plan.size.flops,
            "limit": plan.limit,
            "gpus": plan.cluster.gpus if plan.cluster else None,
            "hours": plan.hours,
            "sources": {name: contents.to_json() for name, contents in self.contents.items()},
        }


def write_plan(request: Request) -> Result:
    """Plan the run and write its files, all or none of them. No existing file is replaced."""
    if request.file.suffix not in (".yaml", ".yml"):
        raise UserError(f"--to {request.file}: the config's name must end in .yaml.")
    with claim_name(request.file, "--to") as output:
        _refuse_existing(request.file, "Name another with --to, or delete it")
        choices = _first_choices(request)
        sample = _sample(request, choices, request.sources)
        tokenizer = _tokenizer(request, choices, sample, output.new)
        if sample.has_conversations:
            ChatTemplate(tokenizer)  # which raises if there is none
            sample = _sample(request, choices, request.sources, tokenizer)
        else:
            sample.decode_indexed(tokenizer)
        start = _start(request, choices, sample, tokenizer)
        problem = _problem(request.family, choices, sample, tokenizer, start)

        entropy_plan = None
        if _needs_entropy_model(request):
            _refuse_existing(request.entropy_file, "Name another config with --to, or delete it")
            entropy_plan = _plan_entropy_model(request, sample, tokenizer)
            _write_config(entropy_plan, output.new / request.entropy_file.name)
            entropy_run = entropy_plan.config.run.dir
            choices.choose("model.patching.entropy_model", entropy_run, "train this one first")
        plan = _plan_within_budget(request, problem, _share_left(request, entropy_plan))
        _write_config(plan, output.new / request.file.name)
        output.move_in(sorted(entry.name for entry in output.new.iterdir()))
    added_tokens = get_spec(plan.config.model).tokens_added_per_document()
    contents = sample.contents(tokenizer, added_tokens)
    return Result(plan, entropy_plan, sample, problem.corpus, contents)


def _refuse_existing(path: Path, advice: str) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} exists, and a run may depend on it. {advice}.")


def _first_choices(request: Request) -> Choices:
    """Return the family and the files. Paths are absolute, so that a job can start anywhere."""
    file = request.file
    pinned = dict(request.pinned)
    if request.initial:
        pinned["train.init_from"] = _absolute_model(pinned["train.init_from"])
    choices = Choices(pinned)
    choices.choose("model.family", request.family)
    choices.choose("run.dir", str(file.absolute().parent / "runs" / file.stem))
    sources = [absolute_source(name) for name in request.sources]
    choices.choose("data.blend", sources if len(sources) > 1 else sources[0])
    choices.inherited["tokenizer.name"] = BYTE_TOKENIZER  # until `_tokenizer` names another
    if request.initial:
        choices.inherited |= request.initial.inherited
        split = request.initial.split_settings([*request.sources, *request.replay])
        for key, value in split.items():
            choices.choose(key, value, "as in the continued run, which read some of this data")
    return choices


def _absolute_model(name: str) -> str:
    """Return the absolute name of a local model or tokenizer, and a hub name as it is."""
    return absolute_source(name) if Path(name).exists() else name


def _sample(
    request: Request, choices: Choices, sources: Sequence[str], tokenizer: Tokenizer | None = None
) -> CorpusSample:
    """Sample sources as the run will read them. This also finds mistakes in the pinned keys."""
    placeholder = CorpusSample(texts=["text"], is_conversation=[False], characters=1e9)
    problem = Problem(request.family, choices, placeholder.size(None), False, tokenizer_size=None)
    if request.initial:
        start = continued.Start(_positions(choices), has_new_tokenizer=False)
        problem = replace(problem, start=start, tokenizer_size=1)
    data: DataConfig = next(iter_candidates(problem)).config.data
    options = ReadOptions.from_config(data)
    return sample_corpus(sources, options, data.on_error == "skip", tokenizer)


def _positions(choices: Choices) -> int | None:
    """Return the longest sequence that the continued model takes, if it has such a limit."""
    return choices.inherited.get("model.max_positions")


def _start(
    request: Request, choices: Choices, sample: CorpusSample, tokenizer: Tokenizer
) -> continued.Start | None:
    """Return the facts of the model that the run continues, and blend in any replayed sources."""
    initial = request.initial
    if initial is None:
        return None
    own_tokenizer = load_tokenizer(initial.tokenizer_name) if request.tokenizer else tokenizer
    has_new_tokenizer = tokenizer.fingerprint != own_tokenizer.fingerprint
    if not has_new_tokenizer and len(tokenizer) <= (initial.vocabulary or 0):
        choices.inherited["model.vocab_size"] = initial.vocabulary
    start = continued.Start(_positions(choices), has_new_tokenizer)
    if not request.replay:
        return start

    # A blend's weights count samples, whose number depends on the run's sequence length.
    problem = _problem(request.family, choices, sample, tokenizer, start)
    config = next(iter_candidates(problem)).config

    def count_samples(name: str) -> float:
        if [name] == request.sources:  # it has been sampled already
            return estimate_samples(config, problem.corpus).samples
        corpus = _sample(request, choices, [name], tokenizer).size(tokenizer)
        return estimate_samples(config, corpus).samples

    new = {absolute_source(name): count_samples(name) for name in request.sources}
    replay = {absolute_source(name): count_samples(name) for name in request.replay}
    for name in new.keys() & replay.keys():
        raise UserError(f"{name} is in both --data and --replay. Name it in only one.")
    share = request.replay_share or continued.affordable_replay_share(
        sum(new.values()), sum(replay.values())
    )
    continued.choose_blend(choices, new, replay, share)
    return replace(start, replay_share=share)


def _problem(
    kind: str,
    choices: Choices,
    sample: CorpusSample,
    tokenizer: Tokenizer | None,
    start: continued.Start | None = None,
) -> Problem:
    """Return what is to be planned. Raise `UserError` if the data has too few documents."""
    corpus = sample.size(tokenizer)
    if corpus.documents < _MIN_DOCUMENTS and not choices.pins_any("data.split"):
        raise UserError(
            f"--data has only {corpus.documents:.0f} different document(s), too few to hold some "
            "out. For plain text, add data.text_unit=paragraph or line."
        )
    problem = Problem(kind, choices, corpus, sample.is_molecules, tokenizer_size=None, start=start)
    if tokenizer is None:
        return problem
    smallest = next(iter_candidates(replace(problem, tokenizer_size=len(tokenizer))))
    spec = get_spec(smallest.config.model)
    return replace(
        problem,
        tokenizer_size=len(spec.prepare_tokenizer(tokenizer)),
        patch_size=spec.patch_size(tokenized_excerpts(sample.texts, tokenizer), None),
    )


def _tokenizer(
    request: Request, choices: Choices, sample: CorpusSample, scratch: Path
) -> Tokenizer:
    """Return the run's tokenizer, and name it in `choices`. A new one is written into `scratch`."""
    if request.initial and not request.tokenizer:  # the run takes it from the model by itself
        choices.inherited["tokenizer.name"] = request.initial.tokenizer_name
        return load_tokenizer(request.initial.tokenizer_name)
    if request.tokenizer or request.family == "blt":
        name = request.tokenizer or BYTE_TOKENIZER
        choices.choose("tokenizer.name", _absolute_model(name))
        return load_tokenizer(name)
    if sample.indexed:
        raise UserError("--data names an indexed dataset. Give its tokenizer with --tokenizer.")
    folder = request.tokenizer_folder
    _refuse_existing(folder, f"To use it again, add --tokenizer {folder}")

    if sample.is_molecules:
        size = choices.pinned_number("model.vocab_size") or _MOST_MOLECULE_TOKENS
        options = TokenizerOptions("smiles", size)
        reason = "each atom, bond and bracket is a token"
    else:
        # A first plan, on a guess of the data's tokens, gives the model that the vocabulary suits.
        draft = _plan_within_budget(request, _problem(request.family, choices, sample, None), 1)
        options = TokenizerOptions("bpe", draft.size.model.config.model.vocabulary)
        reason = "of the size that suits the model (arXiv 2407.13623)"
    tokenizer = train_tokenizer(options, sample.texts, scratch / folder.name)
    choices.choose("tokenizer.name", str(folder.absolute()), f"{len(tokenizer):,} pieces, {reason}")
    return tokenizer


def _needs_entropy_model(request: Request) -> bool:
    """Return whether the run is a BLT that patches by entropy, and no model is named for that."""
    patches_by_entropy = request.pinned.get("model.patching.mode", "entropy") == "entropy"
    names_model = "model.patching.entropy_model" in request.pinned or request.initial
    return request.family == "blt" and patches_by_entropy and not names_model


def _plan_entropy_model(request: Request, sample: CorpusSample, tokenizer: Tokenizer) -> Plan:
    """Plan a BLT's entropy model, which reads the data as the BLT does and holds out the same."""
    shared_keys = ("data.", "log.", "run.seed", "train.precision")
    pinned = {
        key: value
        for key, value in request.pinned.items()
        if key.startswith(shared_keys) and key != "data.seq_length"
    }
    choices = _first_choices(
        replace(request, family="gpt", file=request.entropy_file, pinned=pinned)
    )
    choices.choose("tokenizer.name", BYTE_TOKENIZER)
    problem = _problem(ENTROPY_MODEL, choices, sample, tokenizer)
    return _plan_within_budget(request, problem, rules.ENTROPY_BUDGET_SHARE)


def _share_left(request: Request, entropy_plan: Plan | None) -> float:
    """Return the share of the budget that is left after any entropy model.

    An allocation also pays for that model's pass over all the data, which finds the patches.
    """
    if entropy_plan is None:
        return 1.0
    if not entropy_plan.hours or not request.hours:
        return 1 - rules.ENTROPY_BUDGET_SHARE
    patching_hours = _FORWARD_SHARE * entropy_plan.hours / entropy_plan.epochs
    hours = entropy_plan.hours + patching_hours + _overhead_hours(request.hours)
    if hours > request.hours / 2:
        raise UserError(
            f"Patching all of --data would take about {patching_hours:.2g} of the "
            f"{request.hours:g} hours. Name less data, or add model.patching.mode=space."
        )
    return 1 - hours / request.hours


def _overhead_hours(hours: float) -> float:
    """Return the time of an allocation that goes to starting a job and to its last save."""
    least_share, most_share = _OVERHEAD_SHARES
    return min(max(_OVERHEAD_HOURS, least_share * hours), most_share * hours)


def _plan_within_budget(request: Request, problem: Problem, share: float) -> Plan:
    """Plan a run for a share of the budget."""
    if request.flops:
        return plan_for_flops(problem, share * request.flops)
    assert request.gpus
    assert request.hours
    tflops = problem.choices.pinned_number("log.peak_tflops") or H100_TFLOPS
    cluster = Cluster(request.gpus, request.gpus_per_node, tflops)
    hours = share * (request.hours - _overhead_hours(request.hours))
    return plan_for_allocation(problem, Allocation(cluster, request.gpu_gib, hours))


def _write_config(plan: Plan, file: Path) -> None:
    """Write a plan's config. Raise `UserError` if the user's pins make its schedule impossible."""
    with_adjusted_warmup(plan.config)
    size = plan.size
    limit = plan.limit
    if limit == "data" and size.model.pinned_tokens:
        limit = "pinned length"
    header = (
        f"Written by `megalm plan`: {plan.parameters:,} parameters, {size.tokens:.3g} tokens and "
        f"{size.flops:.3g} FLOPs.\nThe {limit} is the limit."
    )
    file.write_text(plan.choices.to_yaml(header), encoding="utf-8")
