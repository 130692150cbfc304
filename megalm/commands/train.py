"""`megalm train`."""

from argparse import ArgumentParser, Namespace

from megalm import api
from megalm.commands import arguments


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_config(parser)


def run(args: Namespace) -> None:
    api.train(api.load_config_of(args.family, args.config, args.overrides))
