"""Loading each step's micro-batches for one data-parallel rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, count, groupby, islice
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from megalm.config.data import DataConfig
from megalm.data.sampling.mixture import Draw, Mixture
from megalm.errors import TrainingError
from megalm.nn import Batch
from megalm.runtime import launch
from megalm.training.faults.stopper import shield_worker_from_signals
from megalm.training.prepare import Job

# What one rank loads for one step. In training, it is a range of the run's sample indices. In
# evaluation, it is the draws of each micro-batch. A draw names a sample, as (number of its source,
# number of earlier draws from that source).
StepRequest = range | Sequence[Sequence[Draw]]
# A function that packs the samples of a step's micro-batches, as `Family.collate` does.
Collate = Callable[[Sequence[Sequence[Any]]], list[Batch]]

_MAX_DEFAULT_WORKERS = 8


class Loader:
    """The loader of one data-parallel rank, which yields a list of micro-batches for each step.

    Every rank of a model replica builds the same batches, so none are sent between ranks.
    `collate` replaces that of the job's family.
    """

    def __init__(self, job: Job, data_rank: int, collate: Collate | None = None) -> None:
        self._config = job.config
        self._collate = collate or job.family.collate
        self._micro_batch_size = job.config.train.micro_batch_size
        self._global_batch_size = job.config.train.global_batch_size
        self._data_rank = data_rank
        self._data_parallel_size = job.layout.data

    def training_batches(
        self, mixture: Mixture[Any], consumed_samples: int, steps: int
    ) -> Iterator[list[Batch]]:
        """Yield the micro-batches of the `steps` that follow the run's first `consumed_samples`.

        A global batch is consecutive samples of the mixture, which are dealt to the ranks in turn.
        """
        size = self._global_batch_size
        first_samples = islice(count(consumed_samples, size), steps)
        requests = (
            range(first + self._data_rank, first + size, self._data_parallel_size)
            for first in first_samples
        )
        return self._load(mixture, requests)

    def evaluation_batches(self, mixture: Mixture[Any]) -> Iterator[list[Batch]]:
        """Yield the micro-batches of an evaluation, which has the same samples each time.

        Each micro-batch holds one source, so that the loss can be reported by source. The last
        step is filled up with empty micro-batches, as all ranks must take the same number.
        """
        draws = mixture.distinct_draws(self._config.eval_samples)
        micro_batches: list[Sequence[Draw]] = []
        for _, source_draws in groupby(draws, key=itemgetter(0)):
            micro_batches += batched(source_draws, self._micro_batch_size)
        micro_batches_per_step = self._global_batch_size // self._micro_batch_size
        missing = -len(micro_batches) % micro_batches_per_step
        micro_batches += [()] * missing
        requests = (
            step[self._data_rank :: self._data_parallel_size]
            for step in batched(micro_batches, micro_batches_per_step)
        )
        return self._load(mixture, requests)

    def _load(
        self, mixture: Mixture[Any], requests: Iterator[StepRequest]
    ) -> Iterator[list[Batch]]:
        """Yield the micro-batches of each request, which worker processes may prepare ahead."""
        workers = worker_count(self._config.data)
        loader = DataLoader(
            _StepDataset(mixture, self._collate, self._micro_batch_size),
            sampler=requests,
            batch_size=None,
            collate_fn=lambda batches: batches,
            num_workers=workers,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=shield_worker_from_signals,
            multiprocessing_context="fork" if workers else None,
            generator=torch.Generator(),  # using the global one would change dropout on the CPU
        )
        return map(_raise_if_error, loader)


def worker_count(data: DataConfig) -> int:
    """Return the number of loader processes of each rank, which is `data.workers` if that is set.

    The default is 0 without a GPU, and otherwise one for each spare core, from 1 to
    `_MAX_DEFAULT_WORKERS`.
    """
    if data.workers is not None:
        return data.workers
    if not torch.cuda.is_available():  # they would only compete with the model
        return 0
    spare_cores = launch.cores_per_rank() - 1
    return min(max(spare_cores, 1), _MAX_DEFAULT_WORKERS)


class _StepDataset(Dataset[list[Batch] | TrainingError]):
    """A torch dataset whose keys are `StepRequest`s and whose items are a step's micro-batches.

    It returns a `TrainingError` instead of raising it, as torch would put the worker's traceback
    into the message.
    """

    def __init__(self, mixture: Mixture[Any], collate: Collate, micro_batch_size: int) -> None:
        self._mixture = mixture
        self._collate = collate
        self._micro_batch_size = micro_batch_size

    def __getitem__(self, request: StepRequest) -> list[Batch] | TrainingError:
        try:
            if isinstance(request, range):
                return self._training_step(request)
            return self._evaluation_step(request)
        except TrainingError as error:
            return error

    def _training_step(self, sample_indices: range) -> list[Batch]:
        draws = map(self._mixture.draw, sample_indices)
        return self._make_batches(list(batched(draws, self._micro_batch_size)))

    def _evaluation_step(self, micro_batches: Sequence[Sequence[Draw]]) -> list[Batch]:
        """Return the batches, each labelled with the number of its source."""
        labelled = []
        for batch, draws in zip(self._make_batches(micro_batches), micro_batches, strict=True):
            source_number = draws[0][0] if draws else 0
            labelled.append(replace(batch, source_number=source_number))
        return labelled

    def _make_batches(self, micro_batches: Sequence[Sequence[Draw]]) -> list[Batch]:
        """Make the samples of all micro-batches at once, which is faster, and collate them."""
        all_draws = [draw for draws in micro_batches for draw in draws]
        samples = iter(self._mixture.sample_many(all_draws))
        grouped_samples = [list(islice(samples, len(draws))) for draws in micro_batches]
        return list(self._collate(grouped_samples))


def _raise_if_error(item: list[Batch] | TrainingError) -> list[Batch]:
    if isinstance(item, TrainingError):
        raise item
    return item
