"""Giving a model a new head, and training it for a task with the `Trainer` of `transformers`."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import fmean, pstdev
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from megalm.downstream.batches import model_inputs, pad_rows
from megalm.downstream.encoding import Window
from megalm.downstream.model_loader import ModelLoader, head_modules
from megalm.downstream.task import CLASSIFY, IGNORED_TAG, REGRESS, TAG, Task
from megalm.errors import UserError
from megalm.progress import ProgressDisplay
from megalm.runtime.devices import has_bf16

# A window and its target: a class index, a number, or a class index for each word that it tags.
TrainingSample = tuple[Window, Any]

_PROBLEM_TYPES = {CLASSIFY: "single_label_classification", REGRESS: "regression", TAG: None}
_BERT_BASE_WIDTH = 768
_BERT_BASE_LR = 5e-5
_WANTED_STEPS = 1000
_LEAST_EPOCHS = 3
_MOST_EPOCHS = 20
_HEAD_INIT_STD = 0.02
# For a head without a bias: how many standard deviations the labels' mean may lie from 0.
_MOST_MEAN_IN_STDS = 20


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of one training. The fields' names are keys of the stored report."""

    epochs: int
    lr: float
    batch_size: int

    def __str__(self) -> str:
        return (
            f"{self.epochs} epoch(s) in batches of {self.batch_size}, learning rate {self.lr:.2g}"
        )


def default_epochs(sample_count: int, batch_size: int) -> int:
    """Return enough epochs for about 1,000 steps, but from 3 to 20: a small set needs more."""
    steps_per_epoch = math.ceil(sample_count / batch_size)
    epochs = math.ceil(_WANTED_STEPS / steps_per_epoch)
    return min(max(epochs, _LEAST_EPOCHS), _MOST_EPOCHS)


def default_lr(config: Any) -> float:
    """Return BERT-base's learning rate, scaled down for a wider model and up for a narrower one.

    Adam's best rate falls with the width.
    """
    return _BERT_BASE_LR * _BERT_BASE_WIDTH / config.hidden_size


def build_model_with_head(
    loader: ModelLoader, task: Task, seed: int, *, has_random_weights: bool
) -> Any:
    """Return the model in fp32 with a new head for `task`, and record the task in its config.

    That config is `loader.config`, which is changed in place. With `has_random_weights`, no weight
    is loaded. Raises `UserError` if `transformers` has no such head for this kind of model.
    """
    config = loader.config
    if task.kind == TAG:
        auto_class: Any = hf.AutoModelForTokenClassification
    else:
        auto_class = hf.AutoModelForSequenceClassification
    if type(config) not in auto_class._model_mapping:
        raise UserError(f"transformers has no head to {task.kind} with a {config.model_type}.")

    output_names = ["value"] if task.kind == REGRESS else [str(label) for label in task.classes]
    config.id2label = dict(enumerate(output_names))
    config.label2id = {name: index for index, name in enumerate(output_names)}
    config.problem_type = _PROBLEM_TYPES[task.kind]
    config.label_values = task.classes  # megalm's key, from which `predict` takes their type

    hf.set_seed(seed)
    if has_random_weights:
        return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model = loader.load_model(auto_class, torch.float32, has_new_head=True)
    # A model that was fine-tuned before brings an output layer along, which must not be reused.
    output_layer = _output_layer(model)
    torch.nn.init.normal_(output_layer.weight, std=_HEAD_INIT_STD)
    if output_layer.bias is not None:
        torch.nn.init.zeros_(output_layer.bias)
    return model


def train_model(
    model: Any,
    task_kind: str,
    samples: Sequence[TrainingSample],
    hyperparameters: Hyperparameters,
    *,
    seed: int,
    shows_progress_bar: bool,
) -> None:
    """Train `model` in place, and leave it in evaluation mode.

    A regression is trained on standardized targets. Their mean and scale are then folded into the
    output layer, so that the saved model predicts in the labels' units.
    """
    run_trainer = partial(
        _run_trainer,
        model,
        task_kind,
        hyperparameters=hyperparameters,
        seed=seed,
        shows_progress_bar=shows_progress_bar,
    )
    if task_kind != REGRESS:
        run_trainer(samples)
        return
    output_layer = _output_layer(model)
    values = [value for _, value in samples]
    mean, scale = _mean_and_scale(values, has_bias=output_layer.bias is not None)
    run_trainer([(window, (value - mean) / scale) for window, value in samples])
    with torch.no_grad():
        output_layer.weight.mul_(scale)
        if output_layer.bias is not None:
            output_layer.bias.mul_(scale).add_(mean)


def _mean_and_scale(values: list[float], *, has_bias: bool) -> tuple[float, float]:
    """Return what to subtract from a regression's targets, and what to divide them by.

    An output layer without a bias cannot add a mean back, so then nothing is subtracted. Raises
    `UserError` if the targets lie too far from 0 for that to work.
    """
    mean = fmean(values)
    if not has_bias:
        spread = pstdev(values)
        if abs(mean) > _MOST_MEAN_IN_STDS * spread:
            raise UserError(
                f"The labels lie around {mean:.4g} with a spread of {spread:.2g}, and a decoder's "
                "head has no bias to learn that offset with. Subtract it from them, or fine-tune "
                "an encoder."
            )
        mean = 0.0
    scale = pstdev(values, mean)
    if scale == 0:
        return mean, 1.0
    return mean, scale


def _run_trainer(
    model: Any,
    task_kind: str,
    samples: Sequence[TrainingSample],
    *,
    hyperparameters: Hyperparameters,
    seed: int,
    shows_progress_bar: bool,
) -> None:
    """Train with AdamW, warmup over a tenth of the steps and linear decay, in bf16 if possible."""
    steps = hyperparameters.epochs * math.ceil(len(samples) / hyperparameters.batch_size)
    with (
        TemporaryDirectory() as unused_folder,
        closing(ProgressDisplay(steps, shows_progress_bar)) as display,
    ):
        arguments = _SingleGpuArguments(
            output_dir=unused_folder,
            num_train_epochs=hyperparameters.epochs,
            per_device_train_batch_size=hyperparameters.batch_size,
            learning_rate=hyperparameters.lr,
            warmup_steps=steps // 10,
            weight_decay=0.01,
            seed=seed,
            bf16=has_bf16(),
            save_strategy="no",
            logging_strategy="no",
            logging_nan_inf_filter=False,  # which would wait for the GPU in each step
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = hf.Trainer(
            model,
            arguments,
            data_collator=partial(_collate, model, task_kind),
            train_dataset=samples,
            callbacks=[_ProgressCallback(display)],
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()  # ends the autocast


class _SingleGpuArguments(hf.TrainingArguments):
    """Training arguments that use one GPU. With more, `transformers` would multiply the batch."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class _ProgressCallback(hf.TrainerCallback):
    """The callback that shows the `Trainer`'s steps on megalm's progress display."""

    def __init__(self, display: ProgressDisplay) -> None:
        self._display = display

    def on_step_end(self, _arguments: Any, state: Any, *_args: Any, **_kwargs: Any) -> None:
        self._display.show(state.global_step, f"step {state.global_step}/{state.max_steps}")


def _collate(model: Any, task_kind: str, samples: list[TrainingSample]) -> dict[str, Tensor]:
    """Return a batch's inputs with its `labels`: [batch], or a tagger's [batch, tokens].

    A tagger has a target only at the first token of each word.
    """
    inputs = model_inputs(model, [window for window, _ in samples])
    if task_kind != TAG:
        return inputs | {"labels": torch.tensor([target for _, target in samples])}
    rows = []
    for window, tags in samples:
        row = np.full(len(window.ids), IGNORED_TAG)
        row[window.first_tokens] = tags
        rows.append(row)
    return inputs | {"labels": pad_rows(rows, IGNORED_TAG)}


def _output_layer(model: Any) -> torch.nn.Linear:
    """Return the last linear layer of the model's head, which gives the logits."""
    modules = [module for child in head_modules(model).values() for module in child.modules()]
    linear_layers = [module for module in modules if isinstance(module, torch.nn.Linear)]
    return linear_layers[-1]
