"""From weights to a folder that others load."""
