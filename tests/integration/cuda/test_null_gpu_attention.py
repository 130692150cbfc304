"""Each micro-batch gets the attention kernel that suits it and the GPU, here the null GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megalm.kernels.segments import KeyValueCache, Segments
from megalm.kernels.torch import TorchKernels
from megalm.kernels.triton import attention as triton_attention
from megalm.nn.packing import padded_segment_lengths, padded_size
from megalm.training.kernel_selection import passed_checks
from tests.integration.cuda.null_helpers import NULL_GPU_MARKS, needs_te
from tests.models.helpers import single_rank_model

pytestmark = NULL_GPU_MARKS

HEADS = 2
HEAD_CHANNELS = 64
SEQ_LENGTH = 512
MODEL = {"family": "gpt", "layers": 1, "hidden_size": 128, "heads": HEADS, "vocab_size": 64}
# Compute capabilities.
A100 = (8, 0)
H100 = (9, 0)
B200 = (10, 0)


class BackendRecorder(TorchDispatchMode):
    """The mode that notes which of torch's attention backends are called under it."""

    def __init__(self):
        super().__init__()
        self.backends = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = str(operator)
        if "attention" in name:
            self.backends |= {kind for kind in ("cudnn", "flash", "efficient") if kind in name}
        return operator(*args, **(kwargs or {}))


def bf16_model(directory, kernels=None, **model_changes):
    return single_rank_model(
        directory, MODEL | model_changes, SEQ_LENGTH, kernels=kernels, precision="bf16"
    )


@pytest.mark.parametrize(
    ("lengths", "changes", "capability", "expected"),
    [
        ([512] * 4, {}, H100, "cudnn"),
        ([512] * 4, {"kv_heads": 1}, H100, "cudnn"),
        ([512] * 4, {}, A100, "flash"),
        ([512] * 4, {"attention_dropout": 0.125}, H100, "cudnn"),
        ([512] * 4, {"attention_dropout": 0.1}, H100, "triton"),
        ([512] * 4, {"attention_dropout": 0.1}, B200, "flash"),
        ([512] * 4, {"window": 100}, A100, "triton"),
        ([500, 300], {}, H100, "triton"),
        ([500, 300], {}, A100, "flash"),
        ([45] * 200 + [512], {"attention_dropout": 0.1}, H100, "triton"),
    ],
)
def test_the_kernel_suits_the_batch(tmp_path, monkeypatch, lengths, changes, capability, expected):
    with bf16_model(tmp_path, TorchKernels(uses_triton=True), **changes) as (_, model):
        attention = model.decoder.layers[0].self_attention.core_attention
    recorder = BackendRecorder()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(
        triton_attention, "banded_attention", lambda *_: recorder.backends.add("triton")
    )
    tokens = padded_size(sum(lengths))
    padded_lengths = padded_segment_lengths(lengths, tokens, SEQ_LENGTH).tolist()
    segments = Segments.of(padded_lengths, SEQ_LENGTH, torch.device("cuda"))
    q = torch.empty(tokens, HEADS, HEAD_CHANNELS, dtype=torch.bfloat16, device="cuda")
    k = q[:, : changes.get("kv_heads", HEADS)]

    with recorder:
        attention(q, k, k, None, packed_seq_params=segments)
    assert recorder.backends == {expected}


@torch.no_grad()
def test_generating_avoids_cudnn_which_would_plan_for_every_length(tmp_path):
    ids = torch.zeros(200, dtype=torch.long, device="cuda")
    cache = KeyValueCache()
    with bf16_model(tmp_path) as (_, model), BackendRecorder() as recorder:
        model.continued_logits(ids, cache)
        model.continued_logits(ids[:1], cache)
    assert recorder.backends == {"flash"}


@needs_te
@pytest.mark.parametrize(("rate", "uses_cudnn"), [(0.1, False), (0.125, True)])
def test_the_engine_avoids_cudnn_for_a_dropout_rate_that_it_would_round(tmp_path, rate, uses_cudnn):
    """The null GPU computes nothing, so the rate that is measured on it is always wrong."""
    from megalm.kernels.te import TEKernels  # which needs Transformer Engine

    kernels = TEKernels(compiles=False)
    with bf16_model(tmp_path, kernels, attention_dropout=rate):
        assert ("with cuDNN attention" in kernels.describe()) == uses_cudnn
        assert ("would round the dropout" in kernels.describe()) != uses_cudnn


def test_a_cudnn_older_than_torchs_does_not_end_the_job(monkeypatch):
    """Importing Transformer Engine can load the system's cuDNN instead of torch's."""
    monkeypatch.setitem(torch.backends.cudnn._init.__globals__, "__cudnn_version", None)
    monkeypatch.setattr(torch._C._cudnn, "getRuntimeVersion", lambda: (9, 1, 0))
    monkeypatch.setattr(torch._C._cudnn, "getVersionInt", lambda: 90100)
    assert 90100 in passed_checks._machine_fingerprint.__wrapped__()
