"""The run's log, which only rank 0 prints."""

import logging

from megalm.runtime import launch


class _Printer(logging.Handler):
    """Looks up stdout for each line, so that lines appear above a progress bar that took it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        if launch.rank() == 0:
            print(label + self.format(record), flush=True)


def print_log() -> None:
    """Send the `megalm` logger to stdout, unless the calling program gave it a handler."""
    logger = logging.getLogger("megalm")
    if not logger.handlers:
        logger.addHandler(_Printer())
        logger.setLevel(logging.INFO)
        logger.propagate = False
