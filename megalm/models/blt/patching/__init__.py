"""Giving a corpus its entropies and patches, ahead of training."""
