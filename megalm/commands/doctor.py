"""`megalm doctor`."""

from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.errors import TrainingError
from megalm.runtime import launch
from megalm.runtime.libraries import import_megatron


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Under torchrun or srun, the step and the collective span all of the ranks."
    about = "under a launcher: a run.dir that all nodes must share; default: try the current folder"
    parser.add_argument("--run-dir", type=arguments.path, metavar="DIR", help=about)


def run(args: Namespace) -> None:
    try:
        import_megatron()
        from megalm.doctor import examine
    except (ImportError, OSError) as error:
        raise TrainingError(
            f"A library cannot be imported ({error}). `pip check` may name the conflict; a new "
            "environment or the Dockerfile avoids it."
        ) from None

    failed = []
    for finding in examine(args.run_dir):
        if launch.rank() == 0 or finding.state == "FAILED":
            advice = f"\n{'':29}Fix: {finding.fix}" if finding.fix else ""
            print(f"{finding.state:9}{finding.subject:20}{finding.detail}{advice}", flush=True)
        failed += [finding.subject] * (finding.state == "FAILED")
    if subjects := ", ".join(failed):
        raise TrainingError(f"This machine cannot train as it is. What failed: {subjects}.")
