"""A benchmark case: a workload, who trains it, and any overrides of megalm's config.

It is written `WORKLOAD:TRAINER [key=value ...]`. The trainer is a peer of `peers.py`, or

  megalm         `megalm train` on indexed files
  megalm-fp8     the same in fp8
  megalm-layers  the same with Megatron's plain `TransformerLayer`, each under `torch.compile`
"""

import shlex
from dataclasses import dataclass
from typing import Self

from workloads import WORKLOADS, Workload

OURS = ("megalm", "megalm-fp8", "megalm-layers")


@dataclass(frozen=True)
class Case:
    workload: str
    trainer: str
    overrides: tuple[str, ...] = ()
    is_shrunk: bool = False

    @classmethod
    def parse(cls, text: str, is_shrunk: bool = False) -> Self:
        """Raise `ValueError`, with the choices, if the text is no case."""
        name, *overrides = shlex.split(text) or [""]
        workload, _, trainer = name.partition(":")
        if workload not in WORKLOADS:
            raise ValueError(f"'{text}' names no workload; choose from {', '.join(WORKLOADS)}")
        trainers = [*OURS, *WORKLOADS[workload].peers]
        if trainer not in trainers:
            choices = ", ".join(f"{workload}:{known}" for known in trainers)
            raise ValueError(f"'{text}' names no trainer; choose from {choices}")
        if overrides and trainer not in OURS:
            raise ValueError(f"'{text}': a peer takes no overrides")
        if not all("=" in override for override in overrides):
            raise ValueError(f"'{text}': an override is written key=value")
        return cls(workload, trainer, tuple(overrides), is_shrunk)

    def __str__(self) -> str:
        return shlex.join([self.name, *self.overrides])

    @property
    def name(self) -> str:
        return f"{self.workload}:{self.trainer}"

    @property
    def is_ours(self) -> bool:
        return self.trainer in OURS

    @property
    def work(self) -> Workload:
        work = WORKLOADS[self.workload]
        return work.shrunk() if self.is_shrunk else work

    @property
    def settings(self) -> list[str]:
        """All overrides of the workload's config."""
        implied = {
            "megalm-fp8": ["train.precision=fp8"],
            "megalm-layers": ["train.kernels=torch"],
        }
        return [*implied.get(self.trainer, []), *self.overrides]

    @property
    def kernels(self) -> str:
        """The value of `train.kernels`."""
        return dict(setting.split("=", 1) for setting in self.settings).get("train.kernels", "auto")
