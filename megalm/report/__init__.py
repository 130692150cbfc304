"""One HTML page of some runs."""
