"""Splits, blends and the order of samples, all by arithmetic on an index."""
