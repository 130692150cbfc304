"""Using a trained model in one process."""
