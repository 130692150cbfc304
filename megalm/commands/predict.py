"""`megalm predict`."""

from argparse import ArgumentParser, Namespace

from megalm.commands import arguments, downstream


def add_arguments(parser: ArgumentParser) -> None:
    about = "a folder of megalm finetune, or a Hugging Face model with such a head"
    parser.add_argument("model", type=arguments.path, metavar="DIR", help=about)
    downstream.add_files(parser, "prediction", (".csv", ".tsv", ".jsonl", ".parquet"))


def run(args: Namespace) -> None:
    downstream.check_output(args)
    with downstream.alone(args):
        from megalm.downstream.applying import headless, predict, tags
        from megalm.downstream.pretrained import Pretrained, transformers_folder

        if (folder := transformers_folder(args.model)) is None:
            raise headless(str(args.model))
        pretrained = Pretrained(folder, str(args.model))
        key = getattr(pretrained.config, "text_key", None)
        records = downstream.examples(args, "--input", tags(pretrained), key)
        with downstream.job(args, records) as job:
            predict(pretrained, job)
