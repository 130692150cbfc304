"""The two failures that end a command with a message instead of a traceback."""


class UserError(Exception):
    """A mistake in the user's config, files or command. The message names the cause and the fix."""


class TrainingError(Exception):
    """A correctly configured run that cannot go on."""


def summary_of(error: Exception) -> str:
    """One line, for an error that is passed over."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
