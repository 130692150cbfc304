"""From raw text to a step's samples: tokenizers, indexed files, splits, blends and order."""
