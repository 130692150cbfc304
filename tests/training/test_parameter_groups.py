"""Tensors with a learning rate or a weight decay of their own."""

import pytest
import torch

from megalm.models.blt.model import Blt
from tests.helpers import saved_tensors, train, write_config


def weights_after_a_step(file, name, *settings):
    run = train(file, "train.steps=1", f"run.dir={file.parent / name}", *settings)
    return {k: v for k, v in saved_tensors(run).items() if k.startswith("weights.")}


@pytest.mark.parametrize("name", ["adamw"])
def test_a_models_factor_scales_the_update_of_its_tensor(tmp_path, monkeypatch, name):
    def factor(key):
        return 0.25 if "global_stack." in key or "ngrams.1." in key else 1.0

    file = write_config(tmp_path, "blt")
    usual = weights_after_a_step(file, "usual")
    slow = weights_after_a_step(file, "slow", f"optimizer.lr={3e-3 / 4}")
    monkeypatch.setattr(Blt, "learning_rate_factor", lambda _, key: factor(key))
    for key, found in weights_after_a_step(file, "mixed").items():
        assert not torch.equal(usual[key], slow[key])
        assert torch.equal(found, (usual if factor(key) == 1 else slow)[key]), key
