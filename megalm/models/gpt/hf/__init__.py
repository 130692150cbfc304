"""A file for each of `transformers`' classes that a GPT can be."""
