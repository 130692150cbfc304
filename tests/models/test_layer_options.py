"""Each layer option in every implementation of the layer, which has it or refuses it."""

import pytest
import torch

from megalm import UserError
from megalm.config import LayerConfig, spec_of
from megalm.config.families import families
from megalm.kernels.torch import TorchKernels
from megalm.models.gpt.config import GptConfig
from megalm.models.gpt.hf.llama import Llama
from megalm.nn import layer
from megalm.nn.fused_layer import FusedLayer
from tests.cuda.comparison import logits_and_gradients
from tests.cuda.variants import LLAMA

# For each option, values that turn it on, with what they are measured against.
CASES = {
    "kv_heads": [(2, {})],
    "activation": [("gelu_tanh", {}), ("swiglu", {})],
    "norm": [("rmsnorm", {})],
    "norm_position": [("post", {"family": "bert", "embedding_norm": False})],
    "bias": [(False, {})],
    "positions": [("rope", {})],
    "rope_base": [(50.0, {"positions": "rope"})],
    "window": [(5, {})],
}
RANDOM = {"dropout", "attention_dropout"}  # compared by their statistics, in tests/fast


def test_every_option_has_a_case():
    assert {*CASES, *RANDOM} == set(LayerConfig().options())


@pytest.mark.parametrize(
    ("option", "value", "rest"), [(key, *case) for key, own in CASES.items() for case in own]
)
def test_an_option_changes_the_result_alike_in_each_implementation(tmp_path, option, value, rest):
    def result(fused, **own):
        model = {"family": "gpt"} | rest | own
        return logits_and_gradients(tmp_path, model, TorchKernels(fuses_layers=fused), "fp32")

    plain = result(False, **{option: value})
    with pytest.raises((AssertionError, ValueError)):
        torch.testing.assert_close(result(False), plain, atol=1e-7, rtol=0)
    if option in FusedLayer.OPTIONS:
        fused = result(True, **{option: value})
        torch.testing.assert_close(fused, plain, atol=2e-5, rtol=1e-4)
    else:
        with pytest.raises(UserError, match=f"model.{option} is"):
            result(True, **{option: value})


@pytest.mark.parametrize(
    ("owner", "name", "called"),
    [(FusedLayer, "OPTIONS", "the compiled torch layer"), (layer, "_OPTIONS", "Megatron's layer")],
)
def test_an_implementation_refuses_what_it_lacks(tmp_path, monkeypatch, owner, name, called):
    monkeypatch.setattr(owner, name, set(getattr(owner, name)) - {"window"})
    kernels = TorchKernels(fuses_layers=True)
    logits_and_gradients(tmp_path, {"family": "gpt"}, kernels, "fp32")
    with pytest.raises(UserError, match=f"model.window is 5, which {called} does not support"):
        logits_and_gradients(tmp_path, {"family": "gpt", "window": 5}, kernels, "fp32")


def test_a_hugging_face_class_refuses_an_option_that_it_does_not_name(monkeypatch):
    spec = spec_of(GptConfig(**LLAMA, kv_heads=2))
    assert spec.hf_class(16).name == "Llama"
    monkeypatch.setattr(Llama, "handled", ())
    with pytest.raises(UserError, match=r"Llama cannot express this model: model\.kv_heads is 2"):
        spec.hf_class(16)


def test_a_family_offers_no_option_that_it_fixes():
    fixed = {
        n: set(LayerConfig.model_fields) - set(s.config_class.model_fields)
        for n, s in families().items()
    }
    assert fixed["gpt"] == {"norm_position"} and "window" in fixed["bert"] & fixed["blt"]
