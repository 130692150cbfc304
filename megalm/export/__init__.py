"""From weights to a folder that others load: `transformers`' format, or Meta's for BLT."""
