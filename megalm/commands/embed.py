"""`megalm embed`."""

from argparse import ArgumentParser, Namespace

from megalm.commands import downstream, loading


def add_arguments(parser: ArgumentParser) -> None:
    loading.add_run(parser)
    downstream.add_files(parser, "embedding", (".npy", ".parquet"))


def run(args: Namespace) -> None:
    downstream.check_output(args)
    with downstream.alone(args), downstream.job(args, downstream.examples(args, "--input")) as job:
        from megalm.downstream.applying import embed
        from megalm.downstream.pretrained import opened

        with opened(args.model, downstream.choice(args), job.file.parent) as pretrained:
            embed(pretrained, job)
