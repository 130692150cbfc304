"""What a model family provides to the rest of megalm."""
