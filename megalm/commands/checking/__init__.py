"""The parts of `megalm check`."""
