"""The run's log, which only rank 0 prints."""

import logging
import sys

from megalm.runtime import launch


class _Printer(logging.Handler):
    """Looks up stdout for each line, so that lines appear above a progress bar that took it."""

    to_stderr = False

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        if launch.rank() == 0:
            print(
                label + self.format(record), file=sys.stderr if self.to_stderr else None, flush=True
            )


def print_log(to_stderr: bool = False) -> None:
    """Print what the `megalm` logger says, unless the calling program gave it a handler."""
    _Printer.to_stderr = to_stderr
    logger = logging.getLogger("megalm")
    if not logger.handlers:
        logger.addHandler(_Printer())
        logger.setLevel(logging.INFO)
        logger.propagate = False
