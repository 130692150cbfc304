"""The distributed optimizer and the learning-rate schedule."""
