"""The two failures that end a command with a message instead of a traceback."""

from megalm.urls import without_secrets


class _Message(Exception):
    def __init__(self, message: object = "") -> None:
        super().__init__(without_secrets(str(message)))


class UserError(_Message):
    """A mistake in the user's config, files or command. The message names the cause and the fix."""


class TrainingError(_Message):
    """A correctly configured run that cannot go on."""


def summary_of(error: Exception) -> str:
    """One line, for an error that is passed over."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
