"""The run's log, which only rank 0 prints."""

import logging
import os
import select
import sys
from typing import TextIO

from megalm.errors import UserError
from megalm.runtime import launch
from megalm.urls import without_secrets


class _Printer(logging.Handler):
    """A handler that prints on rank 0, without secrets.

    It looks up `sys.stdout` for each line, so that lines appear above a progress bar that has
    replaced it.
    """

    to_stderr = False

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        stream = sys.stderr if self.to_stderr else sys.stdout
        try:
            if launch.rank() == 0:
                print(label + without_secrets(self.format(record)), file=stream, flush=True)
        except BrokenPipeError:  # Ctrl-C ends `| tee` at once, and the run has yet to save
            _silence(stream)
        except OSError as error:
            raise _write_error(stream, error) from None


def flush_stdout() -> None:
    """Flush standard output, and raise `UserError` if that fails, as on a full disk.

    A closed pipe is no error: further output is dropped.
    """
    try:
        sys.stdout.flush()
    except BrokenPipeError:  # its reader has seen enough
        _silence(sys.stdout)
    except OSError as error:
        raise _write_error(sys.stdout, error) from None


def silence_closed_stdout() -> bool:
    """Return whether standard output is a pipe that has lost its reader, and if so silence it."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    is_closed = bool(poll.poll(0))
    if is_closed:
        _silence(sys.stdout)
    return is_closed


def _write_error(stream: TextIO, error: OSError) -> UserError:
    """Silence a stream that cannot be written, and return the error to raise for it."""
    _silence(stream)
    name = "standard output" if stream is sys.stdout else "standard error"
    return UserError(f"Cannot write to {name}: {error.strerror}.")


def _silence(stream: TextIO) -> None:
    """Drop all further output, which would fail again when Python flushes it at its exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def setup_logging(to_stderr: bool = False) -> None:
    """Print the `megalm` logger's messages, unless the calling program gave it a handler."""
    _Printer.to_stderr = to_stderr
    logger = logging.getLogger("megalm")
    if not logger.handlers:
        logger.addHandler(_Printer())
        logger.setLevel(logging.INFO)
        logger.propagate = False
