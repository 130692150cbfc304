"""A file for each of `transformers`' classes that a BERT can be."""
