"""`megalm train`."""

from argparse import Namespace

from megalm import api
from megalm.commands import arguments

add_arguments = arguments.add_config


def run(args: Namespace) -> None:
    api.train(api.load_config_of(args.family, args.config, args.overrides))
