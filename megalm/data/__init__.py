"""From raw text to the rows of a step: tokenizers, indexed files, splits, blends and order."""
