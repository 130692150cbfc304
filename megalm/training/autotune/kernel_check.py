"""Whether a kernel set computes the right thing on this device, and how fast.

It runs the run's first micro-batch through a shallow model of the run's own widths and options, so
what is compiled here is what the run then uses. Only the ranks that share that
micro-batch's layers communicate.
"""

import gc
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched, chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megalm.config import ModelConfig, Precision, RunConfig
from megalm.family.base import build_stage, family_of
from megalm.kernels.base import Kernels
from megalm.kernels.recording import on_host
from megalm.kernels.torch import TorchKernels
from megalm.nn import Batch, Model
from megalm.nn.loss import BatchStatistics
from megalm.parallel.groups import mute_twin, seed_dropout, solitary_groups
from megalm.parallel.shards import shards
from megalm.runtime.devices import DTYPES, current_device, wait_for_device
from megalm.runtime.seeds import derive_seed
from megalm.training.graphs import Graphs, whole_pass
from megalm.training.prepare import Job

# On a tensor's error over its norm. docs/checks.md has the errors of correct kernels.
BOUNDS: dict[Precision, float] = {"fp32": 0.05, "fp16": 0.1, "bf16": 0.2, "fp8": 0.5}
_LOSS_SHARE = 0.1  # of that bound, for a loss
_LOSS_SCALE = 1024.0  # against fp16's underflow
_MOST_VALUES = 1 << 20  # that are compared of one tensor
_REFERENCE_PARTS = 4  # of the micro-batch, as fp32 takes more memory
_SUMMED_PASSES, _TIMED_PASSES = 3, 4
_SEARCHED_BATCHES = 32
_SLIGHT = 1e-9  # a dropout rate that keeps the kernels with dropout, and every value

Results = dict[str, Tensor]
Pass = Callable[[Batch, Tensor, bool], Tensor]


class Mismatch(Exception):
    pass


class KernelCheck:
    """Its methods raise `Mismatch`, or whatever the kernels do."""

    def __init__(self, job: Job, groups: ProcessGroupCollection) -> None:
        self._job, self._groups = job, copy(groups)
        self._groups.intra_dist_opt = solitary_groups().intra_dist_opt
        config, self._bound = job.config, BOUNDS[job.config.train.precision]
        parallel = config.parallel.changed(pipeline=1, expert=1)
        model = _without_routing(config.model.shallow())
        self._config = config.changed(model=model, parallel=parallel)
        self._family = family_of(self._config, job.tokenizer)
        self._samples = self._micro_batch(0)
        (self._batch,) = self._family.collate([self._samples])
        self._weights = BatchStatistics.of([self._batch], self._family.terms).weights(_LOSS_SCALE)

    def rehearse(self, kernels: Kernels) -> None:
        """Without the other ranks, which would wait for ever for one that has crashed."""
        groups = copy(self._groups)
        groups.tp, groups.cp = mute_twin(groups.tp), mute_twin(groups.cp)
        try:
            self._step(self._built(kernels, _without_dropout(self._config), groups), [self._batch])
            wait_for_device()
        finally:
            dist.destroy_process_group(groups.tp)
            dist.destroy_process_group(groups.cp)

    def check(self, kernels: Kernels) -> None:
        compare(self.results(kernels), self.references, self._bound, "the plain path's")

    def results(self, kernels: Kernels) -> Results:
        """The mean of several passes, which shows that the gradients add up."""
        model = self._built(kernels, _without_dropout(self._config))
        sums = self._step(model, [self._batch] * _SUMMED_PASSES)
        return {name: values / _SUMMED_PASSES for name, values in sums.items()}

    @cached_property
    def references(self) -> list[Results]:
        """The plain path's results in fp32. A CPU sums the 16-bit gradients of norms and embeddings
        in 16 bits, so there a tensor may also match the plain path in the run's own precision."""
        plain, config = TorchKernels(use_apex=False), _without_dropout(self._config)
        parts = batched(self._samples, -(-len(self._samples) // _REFERENCE_PARTS))
        unfixed = config.parallel.changed(overlap=False)  # or each is filled up
        family = family_of(config.changed(parallel=unfixed), self._job.tokenizer)
        batches = family.collate(list(parts))
        exact = self._step(self._built(plain, config.with_train(precision="fp32")), batches)
        if current_device().type == "cuda" or config.train.precision == "fp32":
            return [exact]
        return [exact, self.results(plain)]

    def check_graphs(self, kernels: Kernels) -> float:
        """A replay against the same step unrecorded, with dropout, and on other weights, seeds and
        samples than it was recorded with. Returns the seconds that a replay takes."""
        model = self._built(kernels, self._config)
        for layer in model.modules():
            if isinstance(layer, TransformerLayer):
                layer.register_forward_hook(_cut_as_ddp_does)
        graphs = Graphs(model, self._family.terms)
        with graphs.own_stream():
            self._step(model, [self._batch] * 2, graphs.run)
            if graphs.problem:
                raise Mismatch(graphs.problem)
            self._fill(model, seed=1)
            others = [self._other_batch()] * 2
            replayed = self._step(model, others, graphs.run, seed=1)
            unrecorded = self._step(model, others, seed=1)
            compare(replayed, [unrecorded], self._bound, "that of the same step unrecorded")
            return self._seconds(model, graphs.run)

    def seconds(self, kernels: Kernels) -> float:
        """Of an unrecorded pass."""
        model = self._built(kernels, self._config)
        self._step(model, [self._batch] * 2)
        return self._seconds(model, partial(whole_pass, model, self._family.terms))

    def _micro_batch(self, number: int) -> list[Any]:
        mixture, size = self._job.datasets.train, self._config.train.micro_batch_size
        return mixture.sample_many([mixture.draw(number * size + at) for at in range(size)])

    def _other_batch(self) -> Batch:
        """Of the first one's shape, and with other samples if some come soon."""
        choices = chain(map(self._micro_batch, range(1, _SEARCHED_BATCHES)), [self._samples[::-1]])
        batches = (self._family.collate([samples])[0] for samples in choices)
        return next((one for one in batches if one.shape == self._batch.shape), self._batch)

    def _built(
        self, kernels: Kernels, config: RunConfig, groups: ProcessGroupCollection | None = None
    ) -> Model:
        gc.collect()  # the last model's modules refer to each other
        context = self._job.context(groups or self._groups).without_pipeline(config.model.layers)
        context = replace(context, kernels=kernels, precision=config.train.precision)
        seed_dropout(self._groups, 0, 0)  # Transformer Engine's layers look it up
        layout = replace(context.layout, data=1, expert=1)
        model = build_stage(config, replace(context, layout=layout))
        for parameter in model.parameters():
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
            parameter.grad_added_to_main_grad = False
            parameter.register_post_accumulate_grad_hook(_add_as_ddp_does)
        self._fill(model, seed=0)
        return model

    def _fill(self, model: Model, seed: int) -> None:
        """With weights at which every part of a layer matters, and that 16 bits can hold."""
        generator = torch.Generator(current_device())
        for shard in shards(model):
            generator.manual_seed(derive_seed(seed, shard.key, *shard.offset))
            values = torch.randn(shard.data.shape, generator=generator, device=generator.device)
            if shard.role in ("norm", "bias"):
                values = 0.1 * values + (shard.role == "norm")
            else:
                values *= shard.whole_shape[1] ** -0.5
            shard.data.copy_(values.to(DTYPES[self._config.train.precision]))

    def _step(
        self, model: Model, batches: Sequence[Batch], run: Pass | None = None, seed: int = 0
    ) -> Results:
        """The losses, and a sample of each gradient."""
        run = run or partial(whole_pass, model, self._family.terms)
        for parameter in model.parameters():
            parameter.main_grad.zero_()
        seed_dropout(self._groups, seed, 0)
        with torch.autograd.set_multithreading_enabled(False), model.during_step(batches):
            sums = [run(batch, self._weights, not n) for n, batch in enumerate(batches)]
        results = {"the loss": torch.stack(sums).sum(dim=0)}
        for shard in shards(model):
            own: Any = shard.parameter
            is_table = not hasattr(own, "main_grad")
            values = (own.grad if is_table else own.main_grad)[shard.rows].flatten()
            values = values[:: len(values) // _MOST_VALUES | 1].clone()
            is_of_own_tokens = is_table or getattr(own, "sequence_parallel", False)
            if is_of_own_tokens and model.tp_group.size() > 1:
                dist.all_reduce(values, group=model.tp_group)
            rows = f" from row {shard.offset[0]}" if shard.offset[0] else ""
            results[f"the gradient of {shard.key}{rows}"] = values
        if (ranks := model.pg_collection.cp).size() > 1:  # each has those of its own tokens
            for values in results.values():
                dist.all_reduce(values, group=ranks)
        return results

    def _seconds(self, model: Model, run: Pass) -> float:
        batches = [self._batch] * _TIMED_PASSES
        wait_for_device()
        started = time.perf_counter()
        with model.during_step(batches):
            for batch in batches:
                run(batch, self._weights, False)
        wait_for_device()
        return (time.perf_counter() - started) / _TIMED_PASSES


def relative_errors(found: Results, expected: Results) -> Tensor:
    """A gradient whose terms cancel is held against a tenth of the usual norm instead."""
    norms = torch.stack([values.norm() for values in expected.values()])
    errors = torch.stack([(found[name] - values).norm() for name, values in expected.items()])
    return errors / norms.maximum(0.1 * norms[1:].median())


def compare(found: Results, references: Sequence[Results], bound: float, whose: str) -> None:
    errors = torch.stack([relative_errors(found, one) for one in references]).amin(dim=0)
    bounds = torch.full_like(errors, bound)
    bounds[:1] *= _LOSS_SHARE
    failures = (~(errors <= bounds)).tolist()  # NaN fails, and the null GPU reads flags as false
    if any(failures):
        at = failures.index(True)
        raise Mismatch(f"{list(found)[at]} is {float(errors[at]):.1%} off {whose}")


def _without_routing(model: ModelConfig) -> ModelConfig:
    """With only as many experts as are active, or rounding would send some tokens to others."""
    if not model.experts:
        return model
    count = max(model.experts.active, 2)
    return model.changed(experts=model.experts.changed(count=count, active=count))


def _without_dropout(config: RunConfig) -> RunConfig:
    rates = {"dropout": _SLIGHT if config.model.dropout else 0.0, "attention_dropout": 0.0}
    if getattr(config.model, "embedding_dropout", None):
        rates["embedding_dropout"] = 0.0
    return config.changed(model=config.model.changed(**rates))


def _add_as_ddp_does(parameter: Any) -> None:
    if not parameter.grad_added_to_main_grad or getattr(parameter, "zero_out_wgrad", False):
        parameter.main_grad.add_(parameter.grad)
    parameter.grad = None


def _cut_as_ddp_does(_layer: object, _inputs: object, outputs: tuple[Tensor, None]) -> None:
    def cut(*_: object) -> None:
        on_host(lambda: None)

    cut()
    outputs[0].register_hook(cut)
