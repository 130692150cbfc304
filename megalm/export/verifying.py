"""Loading an export as its users will, and comparing it with the model that it came from."""

import gc
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from megalm.checkpoint.weights import Weights
from megalm.config import BertConfig, BltConfig, RunConfig
from megalm.errors import TrainingError
from megalm.export.hf import imported_settings
from megalm.export.ids import trained_ids
from megalm.inference.model import LoadedModel, load_model
from megalm.models.blt.patching.online import OnlinePatcher
from megalm.models.blt.patching.patcher import MODEL_FOLDER

_TOLERANCE = 1e-4  # of the largest logit, or of 1
_LENGTH = 48


def verify(
    weights: Weights, cutter: OnlinePatcher | None, folder: Path, in_transformers: bool
) -> float:
    """The largest difference in the logits of a padded batch. One model is in memory at a time."""
    inputs = _padded_batch(weights.config)
    expected = LoadedModel(weights, cutter).logits(**inputs)
    gc.collect()
    if in_transformers:
        _compare_ids(weights, folder)
        found = _their_logits(folder, weights.config, cutter, inputs)
    else:
        found = load_model(folder).logits(**inputs)
        if (folder / MODEL_FOLDER).is_dir() and cutter and cutter.entropy_model:
            verify(cutter.entropy_model.weights, None, folder / MODEL_FOLDER, False)
    real = inputs["attention_mask"].bool()
    return _compared(found[real], expected[real], "logits")


def _padded_batch(config: RunConfig) -> dict[str, Tensor]:
    model_config, generator = config.model, torch.Generator().manual_seed(0)
    assert model_config.vocab_size
    is_blt = isinstance(model_config, BltConfig)
    reach = (
        model_config.local.window
        if isinstance(model_config, BltConfig)
        else model_config.max_seq_length()
    )
    length = min(reach or _LENGTH, _LENGTH)
    ids = torch.randint(4 * is_blt, model_config.vocab_size, (3, length), generator=generator)
    real = torch.arange(length) < torch.tensor([[length], [(length + 1) // 2], [1 + length // 5]])
    inputs = {"input_ids": ids, "attention_mask": real.long()}
    if isinstance(model_config, BertConfig) and model_config.token_types:
        inputs["token_type_ids"] = torch.randint(
            model_config.token_types, ids.shape, generator=generator
        )
    if is_blt:
        ends = np.union1d(np.cumsum([1, *[3, 1, 5] * length]).clip(max=length + 1), [0])
        inputs["patch_lengths"] = torch.from_numpy(np.diff(ends)).expand(3, -1)
    return inputs


@torch.no_grad()
def _their_logits(
    folder: Path, config: RunConfig, cutter: OnlinePatcher | None, inputs: dict[str, Tensor]
) -> Tensor:
    is_bert = isinstance(config.model, BertConfig)
    auto = transformers.AutoModelForMaskedLM if is_bert else transformers.AutoModelForCausalLM
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading = auto.from_pretrained(folder, output_loading_info=True)
    if missing := loading["missing_keys"]:
        raise _unlike(f"transformers misses {', '.join(sorted(missing))}")
    if cutter and model.config.patch_in_forward:
        _compare_entropies(model.model.patcher, cutter, inputs["input_ids"][0])
    return model(**inputs, **({} if is_bert else {"use_cache": False})).logits


def _compare_entropies(patcher: Any, cutter: OnlinePatcher, ids: Tensor) -> None:
    judge = cutter.entropy_model
    assert judge is not None
    ids = ids[
        None, : min(getattr(judge.weights.config.model, "window", None) or _LENGTH, judge.context)
    ]
    expected = LoadedModel(judge.weights, None).logits(ids)
    _compared(patcher(ids)[2], expected, "entropy model's logits")


def _compare_ids(weights: Weights, folder: Path) -> None:
    is_import = imported_settings(weights) is not None
    if is_import and isinstance(weights.config.model, BltConfig):
        return  # megalm reads its bytes without its tokenizer
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        if is_import and "trust_remote_code" in str(error):
            return  # its files are passed on as they are
        raise _unlike(f"its tokenizer does not load ({error})") from None
    if theirs.is_fast and getattr(theirs.backend_tokenizer.model, "dropout", None):
        theirs.backend_tokenizer.model.dropout = None
    for text, expected in trained_ids(weights, is_import).items():
        if (found := theirs(text, verbose=False)["input_ids"]) != expected:
            at = sum(takewhile(bool, map(int.__eq__, found, expected)))
            raise _unlike(
                f"from token {at} of {text[:60]!r}, its tokenizer gives {found[at : at + 8]}, and "
                f"ours {expected[at : at + 8]}"
            )


def _compared(found: Tensor, expected: Tensor, what: str) -> float:
    difference = float((found - expected).abs().max())
    if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):  # also if it is NaN
        raise _unlike(f"its {what} differ by up to {difference:.2g}")
    return difference


def _unlike(how: str) -> TrainingError:
    return TrainingError(
        f"The export is not the model, under transformers {transformers.__version__}: {how}. "
        "Nothing was written. To keep it regardless, add --no-check."
    )
