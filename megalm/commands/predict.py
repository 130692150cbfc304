"""`megalm predict`: write the input's records with a fine-tuned model's predictions."""

from argparse import ArgumentParser, Namespace

from megalm.commands import arguments, downstream
from megalm.downstream.examples import ReadRules
from megalm.downstream.model_folder import find_transformers_folder
from megalm.errors import UserError
from megalm.runtime.libraries import without_garbage_collection

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=arguments.path,
        metavar="DIR",
        help="a folder of megalm finetune, or a Hugging Face model with such a head",
    )
    downstream.add_inference_arguments(parser, default_column="prediction", suffixes=_SUFFIXES)
    parser.add_argument(
        "--probabilities",
        action="store_true",
        help="add a column for each class, with its probability",
    )
    parser.add_argument(
        "--split-at-spaces",
        action="store_true",
        help="a tagger's words are what lies between spaces, with any punctuation in them",
    )


def run(args: Namespace) -> None:
    """Read the model's config first, as its head decides how the input is read, and predict."""
    name = str(args.model)
    with downstream.single_process(args), downstream.claim_output_file(args, _SUFFIXES) as file:
        folder = find_transformers_folder(args.model)
        with without_garbage_collection():  # these import torch and transformers
            from megalm.downstream.heads import TaskHead, no_head_error
            from megalm.downstream.model_loader import ModelLoader
            from megalm.downstream.predict import predict, split_at_spaces, split_at_word_boundaries
        if folder is None:  # such as a run, which has only a language-modelling head
            raise no_head_error(name)
        loader = ModelLoader(folder, name)
        head = TaskHead(loader.config, name, gives_probabilities=args.probabilities)
        if args.split_at_spaces and not head.is_tagger:
            raise UserError(f"--split-at-spaces is for a tagger, and {name} is not one.")
        rules = ReadRules(
            may_be_conll=head.is_tagger, default_keys=head.text_keys, text_count=head.text_count
        )
        job = downstream.make_inference_job(args, rules, file)
        split_words = split_at_spaces if args.split_at_spaces else split_at_word_boundaries
        predict(loader, head, job, split_words)
    downstream.print_record_count(args, job)
