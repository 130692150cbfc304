"""`train.only` on the null GPU: a frozen run waits as little as any other, and can be released."""

import pytest

from tests.integration.cuda.null_helpers import (
    NULL_GPU_MARKS,
    exhaustive,
    needs_te,
    tiny_run,
    train_on_ranks,
    using,
)

pytestmark = NULL_GPU_MARKS


@pytest.mark.parametrize(
    ("kernels", "precision", "fsdp"),
    [
        ("torch", "fp8", False),
        pytest.param("te", "bf16", False, marks=[needs_te, exhaustive]),
        pytest.param("te", "fp8", True, marks=[needs_te, exhaustive]),
        pytest.param("torch", "bf16", True, marks=exhaustive),
    ],
)
def test_ranks_agree_through_both_stages(tmp_path, kernels, precision, fsdp):
    settings = (
        *tiny_run(tmp_path, "gpt"),
        using(kernels, precision),
        f"parallel.fsdp={fsdp}",
        "phases=[{from_step: 2, train: {only: embeddings}}, {from_step: 5, train: {only: null}}]",
    )
    for steps in train_on_ranks(tmp_path, 2, *settings):
        assert steps[-1].waits == 1
        assert (steps[-1].replays > 0) == (not fsdp)
    assert "train.only was embeddings and is now None" in (tmp_path / "log").read_text()
