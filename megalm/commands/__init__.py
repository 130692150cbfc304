"""A module for each command with flags of its own. None imports torch before it runs."""
