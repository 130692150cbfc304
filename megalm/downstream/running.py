"""A model's answer for each record, in order, from batches of like length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megalm.downstream.encoding import Encoded
from megalm.downstream.examples import Example
from megalm.errors import TrainingError

_WINDOW_RECORDS, _WINDOW_CHARACTERS = 2048, 1 << 20


def windows(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """As many as are held at once."""
    window, characters = list[Example](), 0
    for example in examples:
        window.append(example)
        characters += len(example.text)
        if len(window) == _WINDOW_RECORDS or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window


def padded(rows: Sequence[Sequence[int]], padding: int) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=padding)


def inputs_of(model: Any, batch: Sequence[Encoded]) -> dict[str, Tensor]:
    return {
        "input_ids": padded([own.ids for own in batch], model.config.pad_token_id),
        "attention_mask": padded([[1] * len(own.ids) for own in batch], 0),
    }


def mean_states(outputs: Any, mask: Tensor) -> Tensor:
    states = outputs.last_hidden_state.float().masked_fill(mask[..., None] == 0, 0)
    return states.sum(dim=1) / mask.sum(dim=1, keepdim=True)


def logits(outputs: Any, _: Tensor) -> Tensor:
    return outputs.logits.float()


@torch.inference_mode()
def answers(
    model: Any, encoded: Sequence[Encoded], take: Callable[[Any, Tensor], Tensor], batch_size: int
) -> list[np.ndarray | None]:
    """None for a record without tokens."""
    found: list[np.ndarray | None] = [None] * len(encoded)
    for places in _batches([len(own.ids) for own in encoded], batch_size):
        on_host = inputs_of(model, [encoded[at] for at in places])
        inputs = {name: tensor.to(model.device) for name, tensor in on_host.items()}
        # oneDNN keeps a kernel for each shape, so memory would grow. Only 16 bits need it.
        with torch.backends.mkldnn.flags(model.dtype != torch.float32, allow_tf32=None):
            values = take(model(**inputs), inputs["attention_mask"]).cpu().numpy()
        if not np.isfinite(values).all():
            raise TrainingError(
                "The model gives values that are not finite. Its training may have diverged, which "
                "a lower learning rate mends, or fp16 has overflowed."
            )
        for at, own in zip(places, values, strict=True):
            found[at] = own
    return found


def _batches(lengths: Sequence[int], size: int) -> Iterator[list[int]]:
    """Of places, longest first. A rare long record does not pad a whole batch to its length."""
    batch: list[int] = []
    filled = (at for at, length in enumerate(lengths) if length)
    for at in sorted(filled, key=lambda at: -lengths[at]):
        if batch and (len(batch) == size or 2 * lengths[at] < lengths[batch[0]]):
            yield batch
            batch = []
        batch.append(at)
    if batch:
        yield batch


def predictions(model: Any, encoded: Sequence[Encoded], batch_size: int) -> list[Any]:
    """A class's place, a number, or a place for each word. None where there is no token."""
    config, found = model.config, list[Any]()
    for own, scores in zip(encoded, answers(model, encoded, logits, batch_size), strict=True):
        if scores is None:
            found.append([None] * len(own.firsts) or None)
        elif scores.ndim == 2:
            found.append([None if at is None else int(scores[at].argmax()) for at in own.firsts])
        elif config.problem_type == "multi_label_classification":
            found.append(np.flatnonzero(scores > 0).tolist())
        elif config.problem_type == "regression" or len(scores) == 1:
            values = [float(str(score)) for score in scores]  # without digits beyond fp32's
            found.append(values[0] if len(values) == 1 else values)
        else:
            found.append(int(scores.argmax()))
    return found
