"""`megalm doctor`: print what `megalm.doctor` finds out about this machine."""

from argparse import ArgumentParser, Namespace

from megalm.commands import arguments
from megalm.errors import TrainingError
from megalm.runtime import launch
from megalm.runtime.libraries import import_megatron

_STATE_WIDTH = 9
_SUBJECT_WIDTH = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Under torchrun or srun, the step and the collective span all of the ranks."
    parser.add_argument(
        "--run-dir",
        type=arguments.path,
        metavar="DIR",
        help="under a launcher, check that all nodes share this folder; default: the current one",
    )


def run(args: Namespace) -> None:
    """Print a line for each finding, and raise `TrainingError` if any check failed.

    Rank 0 prints all findings, and the other ranks only their failures.
    """
    try:
        import_megatron()
        from megalm.doctor import examine  # imports torch
    except (ImportError, OSError) as error:
        raise TrainingError(
            f"A library cannot be imported ({error}). `pip check` may name the conflict; a new "
            "environment or the Dockerfile avoids it."
        ) from None

    failed_subjects = []
    for finding in examine(args.run_dir):
        has_failed = finding.state == "FAILED"
        if has_failed:
            failed_subjects.append(finding.subject)
        if has_failed or launch.rank() == 0:
            line = (
                f"{finding.state:{_STATE_WIDTH}}{finding.subject:{_SUBJECT_WIDTH}}{finding.detail}"
            )
            if finding.fix:
                indent = " " * (_STATE_WIDTH + _SUBJECT_WIDTH)
                line += f"\n{indent}Fix: {finding.fix}"
            print(line, flush=True)
    if failed_subjects:
        raise TrainingError(
            f"This machine cannot train as it is. What failed: {', '.join(failed_subjects)}."
        )
