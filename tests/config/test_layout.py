"""Dividing a config over ranks, and the messages when it does not divide."""

import pytest

from megalm import UserError
from megalm.config import Layout
from tests.config.helpers import tiny_config


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (3, ["parallel.tensor=3"], r"heads \(4\) does not divide by .* fit this model: 1, 2, 4"),
        (4, ["parallel.tensor=4", "model.kv_heads=2"], r"kv_heads \(2\) does not divide"),
        (3, ["parallel.tensor=2"], "needs a multiple of 2 ranks, and there are 3"),
        (3, [], r"global_batch_size \(16\) does not divide .* 3 data-parallel.*another number"),
        (5, ["parallel.pipeline=5"], r"model.layers \(4\) is too few"),
        (2, ["parallel={pipeline: 2, stage_layers: [1, 2]}"], "2 entries that sum to"),
        (1, ["parallel.interleave=2"], "needs parallel.pipeline above 1"),
        (8, ["parallel={pipeline: 2, interleave: 2}"], r"micro-batches of a step \(1 on each"),
    ],
)
def test_a_size_that_does_not_divide_is_named_in_the_error(ranks, overrides, message):
    with pytest.raises(UserError, match=message):
        Layout.from_config(tiny_config(*overrides), ranks)


def test_the_last_stage_gets_no_spare_layer():
    layout = Layout.from_config(tiny_config("model.layers=10", "parallel.pipeline=4"), 4)
    assert layout.stage_layers == (2, 3, 3, 2)
