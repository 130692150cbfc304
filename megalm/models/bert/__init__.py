"""BERT: a bidirectional stack that fills masks, and may tell whether two passages were swapped."""
