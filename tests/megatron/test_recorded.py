"""What a checkpoint's arguments tell, and what they leave to the config."""

import pytest

import megalm
from megalm.checkpoint.megatron.recorded import Recorded
from tests.helpers import write_config


def test_the_form_of_gelu_must_be_that_of_its_kernels(tmp_path):
    config = megalm.load_config(write_config(tmp_path, "gpt"))
    Recorded.of_arguments({"bias_gelu_fusion": False}, tmp_path, config).check(
        config.model, tmp_path, False
    )
    fused = Recorded.of_arguments({"bias_gelu_fusion": True}, tmp_path, config)
    with pytest.raises(megalm.UserError, match="is gelu_tanh there and gelu here"):
        fused.check(config.model, tmp_path, False)


def test_the_config_tells_what_the_arguments_do_not(tmp_path):
    told = "train={init_zero_centered: true, init_rope_interleaved: true}", "model.positions=rope"
    config = megalm.load_config(write_config(tmp_path, "gpt"), told)
    silent = Recorded.of_arguments({"seed": 1}, tmp_path, config)
    assert silent.zero_centered and silent.interleaved
    assert not Recorded.of_arguments({"apply_layernorm_1p": False}, tmp_path, config).zero_centered
