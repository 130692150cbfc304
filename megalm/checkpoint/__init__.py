"""Checkpoints: the folder and its manifest, and the tensors in it."""
