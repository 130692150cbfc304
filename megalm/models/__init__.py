"""The model families. `family.py` says what one provides, and `table.py` lists them."""
