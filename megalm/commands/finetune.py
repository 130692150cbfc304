"""`megalm finetune`: train a model to classify, regress or tag, and print its held-out scores."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megalm import hub
from megalm.commands import arguments, downstream, model_flags
from megalm.downstream.examples import PAIR_KEY, ReadRules
from megalm.downstream.labels import DECIMAL_MARKS, LabelledExample, LabelOptions, read_labelled
from megalm.downstream.model_folder import prepare_model_folder
from megalm.downstream.task import CLASSIFY, REGRESS, TAG, TASK_KINDS, Task, build_task
from megalm.downstream.temporary_export import RunChoice
from megalm.errors import UserError
from megalm.export.output_dir import check_output_dir, staging_folder
from megalm.limits import MOST_REPEATS, MOST_SEED
from megalm.run_files import EXPORT_STAMP
from megalm.runtime.libraries import without_garbage_collection
from megalm.runtime.outputs import claim_folder

if TYPE_CHECKING:  # imports scikit-learn, which is slow and optional
    from megalm.downstream.split import FinetuneData

_PACKAGE_BY_MODULE = {"accelerate": "accelerate", "sklearn": "scikit-learn", "seqeval": "seqeval"}
_SCORE_TITLES = {"f1": "F1", "roc_auc": "ROC-AUC", "r2": "R²", "rmse": "RMSE"}
_DEFAULT_VALIDATION_SHARE = 0.2
_SEED_LIMIT = 2**32  # NumPy takes only seeds below this
_MOST_CLASSES_SHOWN = 30
_COLUMN_WIDTH = 11


class _LabelledFiles(NamedTuple):
    """The labelled records of `--train` and `--validation`, before they are split."""

    train: list[LabelledExample]
    validation: list[LabelledExample]
    task: Task  # with the targets of `train` and then of `validation`
    left_out_count: int  # records without a label or a text


def add_arguments(parser: ArgumentParser) -> None:
    model_flags.add_model(parser, may_be_blt=False)
    parser.add_argument(
        "--train",
        required=True,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="files, globs, folders or URLs",
    )
    _add_label_arguments(parser)
    parser.add_argument(
        "--to",
        type=arguments.path,
        required=True,
        metavar="DIR",
        help="the folder for the fine-tuned model",
    )
    _add_validation_arguments(parser)
    _add_training_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    downstream.add_common_arguments(parser, default_batch_size=16)


def _add_label_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--label",
        metavar="COLUMN",
        help="the column of the labels; default: label, labels, tags, ner_tags or upos",
    )
    na_group = parser.add_mutually_exclusive_group()
    na_group.add_argument(
        "--keep-na", action="store_const", const=True, help="NA, ? and the like are classes"
    )
    na_group.add_argument(
        "--drop-na",
        action="store_const",
        const=False,
        dest="keep_na",
        help="NA, ? and the like are missing labels",
    )
    parser.add_argument(
        "--decimal",
        type=str.lower,
        choices=DECIMAL_MARKS,
        help="the labels' decimal mark, where 1.200 or 1,200 could also be thousands",
    )
    parser.add_argument(
        "--exact-labels",
        action="store_true",
        help="each spelling is a class of its own, such as CO and Co, 1.1 and 1.10, or a|b",
    )
    parser.add_argument(
        "--task",
        type=str.lower,
        choices=TASK_KINDS,
        help="what the model learns to do; default: by the labels",
    )


def _add_validation_arguments(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--validation",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="the records to score; default: a share of --train",
    )
    group.add_argument(
        "--validation-share",
        type=float,
        default=_DEFAULT_VALIDATION_SHARE,
        metavar="SHARE",
        help=f"the share of the distinct texts to hold out; default: {_DEFAULT_VALIDATION_SHARE}",
    )


def _add_training_arguments(parser: ArgumentParser) -> None:
    repeats = arguments.count_up_to(MOST_REPEATS)
    parser.add_argument(
        "--seed",
        type=arguments.number(int, 0, MOST_SEED),
        default=0,
        help="the seed of the split and of the first training; default: 0",
    )
    parser.add_argument(
        "--seeds",
        type=repeats,
        default=1,
        metavar="N",
        help="train N times, each with another seed; default: 1",
    )
    parser.add_argument(
        "--epochs",
        type=repeats,
        help="the number of epochs; default: 3 to 20, by the number of records",
    )
    parser.add_argument(
        "--lr",
        type=arguments.number(float, 1e-12),
        help="the peak learning rate; default: 5e-5 x 768 / hidden size",
    )
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help="train the same model from random weights, as a baseline",
    )


def run(args: Namespace) -> None:
    """Check the flags, the output and the labels, which is quick, and then fine-tune and report."""
    _check_packages_and_flags(args)
    with downstream.single_process(args), claim_folder(args.to, "--to") as output:
        check_output_dir(output, args.model / hub.CONFIG, overwrites=args.overwrite)
        labelled = _read_labelled_files(args)
        with staging_folder(output) as folder:
            report = _finetune(args, labelled, folder)
    if args.json:
        print(json.dumps(report))
    else:
        print(*_report_lines(report), f"Wrote {args.to}", sep="\n")


def _check_packages_and_flags(args: Namespace) -> None:
    """Raise `UserError` if an optional package is missing, or a flag is out of its range."""
    missing = [package for module, package in _PACKAGE_BY_MODULE.items() if not find_spec(module)]
    if missing:
        raise UserError(
            f"megalm finetune needs megalm's finetune extra. Run: pip install {' '.join(missing)}"
        )
    if not 0 < args.validation_share < 1:
        raise UserError(
            f"--validation-share must lie between 0 and 1, as {_DEFAULT_VALIDATION_SHARE} does."
        )
    if args.seed + args.seeds > _SEED_LIMIT:
        raise UserError(f"--seed must be below {_SEED_LIMIT - args.seeds + 1}.")


def _read_labelled_files(args: Namespace) -> _LabelledFiles:
    """Read and check the labelled records, which needs none of the slow imports."""
    options = LabelOptions(keeps_na=args.keep_na, decimal=args.decimal, is_exact=args.exact_labels)
    rules = ReadRules(may_be_conll=args.task in (None, TAG))
    examples = downstream.open_examples(args, "--train", rules)
    train, left_out_count = read_labelled(examples, args.label, options)
    validation: list[LabelledExample] = []
    if args.validation:
        rules = replace(rules, text_count=train[0].example.text_count)
        examples = downstream.open_examples(args, "--validation", rules)
        validation, left_out_of_validation = read_labelled(examples, args.label, options)
        left_out_count += left_out_of_validation
    task = build_task(train + validation, args.task, options)
    return _LabelledFiles(train, validation, task, left_out_count)


def _finetune(args: Namespace, labelled: _LabelledFiles, folder: Path) -> dict[str, Any]:
    """Fine-tune the model, save it in `folder`, and return the report of its scores."""
    choice = RunChoice(args.step)
    with prepare_model_folder(args.model, choice, folder) as wait_for_folder:
        with without_garbage_collection():  # these import torch, while a run is being exported
            from megalm.downstream.finetune import FinetuneOptions, finetune
            from megalm.downstream.model_loader import ModelLoader
        data = _split_records(args, labelled)
        loader = ModelLoader(wait_for_folder(), str(args.model))
        _store_text_keys(loader.config, args, is_pair=labelled.train[0].example.text_count == 2)
        options = FinetuneOptions(
            seeds=range(args.seed, args.seed + args.seeds),
            epochs=args.epochs,
            lr=args.lr,
            batch_size=args.batch_size,
            max_length=args.max_length,
            has_random_weights=args.random_weights,
            shows_progress_bar=not args.json,
        )
        return finetune(loader, data, options, folder)


def _split_records(args: Namespace, labelled: _LabelledFiles) -> "FinetuneData":
    """Hold out `--validation`, or else a share of `--train`."""
    # This imports scikit-learn.
    from megalm.downstream.split import FinetuneData, indices_not_in_validation, split_by_share

    records = labelled.train + labelled.validation
    task = labelled.task
    left_out_count = labelled.left_out_count
    if labelled.validation:
        train_indices = indices_not_in_validation(labelled.train, labelled.validation)
        held_out_indices = list(range(len(labelled.train), len(records)))
        left_out_count += len(labelled.train) - len(train_indices)
    else:
        classes = task.targets if task.kind == CLASSIFY else None
        train_indices, held_out_indices = split_by_share(
            labelled.train, args.validation_share, args.seed, classes
        )
    return FinetuneData(records, task, train_indices, held_out_indices, left_out_count)


def _store_text_keys(config: Any, args: Namespace, *, is_pair: bool) -> None:
    """Record in the model's config which columns held the texts, so that `predict` tries them."""
    # Without `--text-key`, the first column is detected (None), and a second has its usual name.
    keys = args.json_keys or [None, PAIR_KEY]
    config.text_key = keys[0]
    config.text_pair_key = keys[1] if is_pair else None


def _report_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield the report as text: each overall score beside its baseline, and then the classes."""
    baseline_name = "mean" if report["task"] == REGRESS else "majority"
    seed_count = len(report["seeds"])
    over_seeds = f", over {seed_count} seeds" if seed_count > 1 else ""
    yield f"On {report['held_out_records']:,} held-out records{over_seeds}:"
    for name, baseline in report["baseline"].items():
        title = _SCORE_TITLES.get(name, name)
        if name == "f1":
            title += f" of {report['f1_of']}"
        spread = f" ± {report[f'{name}_std']:.2g}" if seed_count > 1 else ""
        yield f"  {title} {report[name]:.4g}{spread} ({baseline_name} baseline: {baseline:.4g})"
    if report.get("classes"):
        yield from _class_table_lines(report["classes"])


def _class_table_lines(classes: dict[str, dict[str, float]]) -> Iterator[str]:
    """Yield a table of the scores of the classes, commonest first."""
    by_support = sorted(classes, key=lambda label: -classes[label]["support"])
    labels = by_support[:_MOST_CLASSES_SHOWN]
    score_names = [name for name in classes[labels[0]] if name != "support"]
    titles = [*(_SCORE_TITLES.get(name, name) for name in score_names), "held out"]
    label_width = max(map(len, labels))
    header = "".join(f"{title:>{_COLUMN_WIDTH}}" for title in titles)
    yield f"  {'':{label_width}}{header}"
    for label in labels:
        row = classes[label]
        scores = "".join(f"{row[name]:>{_COLUMN_WIDTH}.3f}" for name in score_names)
        yield f"  {label:<{label_width}}{scores}{row['support']:>{_COLUMN_WIDTH},}"
    if len(labels) < len(classes):
        yield f"  The other {len(classes) - len(labels)} are in the folder's {EXPORT_STAMP}."
