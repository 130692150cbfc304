"""`megalm train`."""

from argparse import Namespace

from megalm import api
from megalm.commands import arguments

add_arguments = arguments.add_config_or_flags


def run(args: Namespace) -> None:
    config, report = arguments.read_run(args)
    api.log_report(report, args.config or "The command")
    api.train(config)
