"""Resumes a run on real Transformer Engine layers without a GPU, and saves it in another folder.

    python -m tests.integration.cuda.te_on_cpu te|mixed CONFIG OTHER_RUN_DIR [key=value ...]

The layers can be built on a CPU, but their kernels need a GPU, so no step is taken. This is a
separate program because Megatron must be imported with Transformer Engine visible.
"""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
import transformer_engine.pytorch as te

import megalm
from megalm.checkpoint.folder import find_checkpoint
from megalm.config import Layout
from megalm.kernels import te_attention
from megalm.kernels.choice import KernelChoice
from megalm.kernels.te import MixedKernels
from megalm.parallel.groups import process_groups
from megalm.runtime import launch
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.watchdog import Watchdog
from megalm.training.checkpointer import CheckpointCopier, Checkpointer
from megalm.training.prepare import prepare
from megalm.training.train_module import TrainModule


def main(kernel_set, file, other_run_dir, *overrides):
    config = megalm.load_config(file, [*overrides, "train.kernels=te"])
    layout = Layout.from_config(config, launch.world_size())
    job = prepare(config, layout, find_checkpoint(config.run_dir))
    if kernel_set == "mixed":
        job = replace(job, kernel_choice=KernelChoice(MixedKernels(), reason=""))

    with process_groups(job.layout) as groups, _building_on_cpu(job.family):
        train_module = TrainModule(job, groups)
        modules = [module for model in train_module.models for module in model.modules()]
        has_te_linear = any(isinstance(module, te.Linear) for module in modules)
        assert has_te_linear == (job.kernels.name == "te")
        assert any(isinstance(module, te.DotProductAttention) for module in modules)

        other_config = megalm.load_config(file, [*overrides, f"run.dir={other_run_dir}"])
        other_job = replace(job, config=other_config.resolve_defaults(len(job.tokenizer)))
        _save(other_job, train_module)
        print(job.kernels.describe(), train_module.optimizer.describe())


@contextmanager
def _building_on_cpu(family):
    """Make the family's layers believe in an H100 with cuDNN, and put their weights on the CPU."""
    real_build_model = family.build_model

    def build_model(*arguments):
        with patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: "cpu",
            get_device_capability=lambda: (9, 0),
        ):
            return real_build_model(*arguments)

    with ExitStack() as patches:
        patches.enter_context(patch.object(type(family), "build_model", staticmethod(build_model)))
        patches.enter_context(patch.object(te_attention, "why_not_cudnn", lambda *_: None))
        # Each of megalm's modules holds a separate reference to `current_device`.
        for name, module in list(sys.modules.items()):
            if name.startswith("megalm.") and "current_device" in vars(module):
                on_cpu = patch.object(module, "current_device", lambda: torch.device("cpu"))
                patches.enter_context(on_cpu)
        yield


def _save(job, train_module):
    coordinator = Coordinator.for_all_ranks()
    watchdog = Watchdog(coordinator, None)
    checkpointer = Checkpointer(job, coordinator, watchdog, CheckpointCopier(None))
    checkpointer.start_save(train_module, phase=job, validation_loss=None)
    checkpointer.commit_or_discard(is_good=True)
    checkpointer.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
