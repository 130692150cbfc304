"""Installed as `megalm.examples`, from where `megalm examples` copies these files."""
