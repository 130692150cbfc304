"""Using a model through `transformers`: embedding, fine-tuning and predicting."""
