"""From raw text to indexed datasets. Nothing here imports torch."""
